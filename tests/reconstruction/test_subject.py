"""A subject is cut from a backdrop that is plain or still, and nothing else is."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from rich.progress import Progress

import macsplat_ns
from macsplat_ns.geometry.cameras import Camera, pinhole
from macsplat_ns.reconstruction.capture import read_photos
from macsplat_ns.reconstruction.sources import find_sources
from macsplat_ns.reconstruction.subject import find_subject
from tests.reconstruction.room import photograph
from tests.reconstruction.test_api import lite

SIZE = (240, 320)
Y, X = np.indices(SIZE)
QUIET = Progress(disable=True)


def texture(seed):
    return cv2.resize(np.random.default_rng(seed).uniform(0.1, 0.9, (30, 40, 3)), SIZE[::-1])


def outline(index):
    """A ring, as of a mug's handle."""
    distance = np.hypot((X - 160) / (45 + 5 * index), (Y - 110) / 70)
    return (distance < 1) & (distance > 0.35)


def studio(index):
    """A vignette, and a soft shadow under the subject."""
    light = 1 - ((X - 140) / 400) ** 2 - 0.3 * np.exp(-(((X - 170) / 60) ** 2) - ((Y - 185) / 14) ** 2)
    return light[..., None] * (0.8, 0.8, 0.85) + np.random.default_rng(index).normal(0, 0.004, (*SIZE, 3))


def subject_of(pictures, folder):
    return find_subject(read_photos(find_sources(pictures)[0], 10**6, folder, QUIET), folder, QUIET)


def before(backdrop):
    return [np.where(outline(index)[..., None], texture(index), backdrop(index)) for index in range(4)]


@pytest.mark.parametrize(
    ("kind", "backdrop"), [("plain", studio), ("still", lambda index: (1 - 0.04 * index) * texture(9))]
)
def test_the_masks_follow_the_subject(tmp_path, kind, backdrop):
    subject = subject_of(before(backdrop), tmp_path)
    assert subject.backdrop == kind
    for index, photo in enumerate(subject.photos):
        valid, truth = photo.view(SIZE).valid.numpy(), outline(index)
        assert (valid & truth).sum() > 0.93 * truth.sum()
        assert (valid & ~truth).sum() < (0.01 if kind == "plain" else 0.15) * truth.sum()
    assert subject.backdrop_colour.numpy() == pytest.approx(np.median(backdrop(1), (0, 1)), abs=0.05)


def test_a_close_up_has_the_rays_of_its_photo(tmp_path):
    subject = subject_of([np.dstack([texture(index), outline(index)]) for index in range(2)], tmp_path)
    whole, close_up = subject.photos[1], subject.close_ups[1]
    assert subject.backdrop == "cut out" and close_up.frame.camera.size[1] < SIZE[1] / 2
    left, top = (whole.frame.camera.principal_point - close_up.frame.camera.principal_point).int().tolist()
    assert torch.equal(close_up.view(close_up.frame.camera.size).image, whole.view(SIZE).image[top:-top, left:-left])
    assert torch.equal(subject.whole_frame(1, close_up.frame).camera.intrinsics, whole.frame.camera.intrinsics)


@pytest.mark.parametrize(
    "pictures",
    [
        before(lambda index: np.roll(texture(9), 5 * index, 1)),
        before(lambda index: np.where(Y[..., None] < 150, studio(index), np.roll(texture(9), 5 * index, 1))),
        [np.where((np.hypot(X - 60 * i, Y - 120) < 35)[..., None], texture(i), texture(9)) for i in (1, 2, 3, 4)],
        before(studio)[:3],
        [np.dstack([texture(index), np.hypot(X - 160, Y - 120) < 100]) for index in range(4)],
    ],
    ids=["a carpet that moves", "sky over ground", "a passer-by", "too few to go round", "a lens's rim"],
)
def test_an_ordinary_scene_has_no_subject(tmp_path, pictures):
    assert subject_of(pictures, tmp_path) is None


def test_a_step_sideways_before_a_distant_background_does_not_go_round(tmp_path):
    subject = subject_of(before(lambda _: texture(9))[:2], tmp_path)
    first = Camera(torch.eye(4), pinhole(300.0, 300.0, 160.0, 120.0), SIZE)
    stepped = replace(first, world_from_camera=torch.eye(4) + torch.diag(torch.ones(1), 3))
    assert not subject.is_circled_by([first, stepped])
    assert subject.is_circled_by([photograph(index, SIZE).camera for index in (0, 1)])


def test_a_still_backdrop_neither_captures_the_cameras_nor_leaves_gaussians(caplog):
    views, backdrop = [photograph(index, SIZE) for index in (0, 1)], texture(9) * (1, 0, 1)
    is_near = [(view.camera.unproject(view.depth) - torch.tensor([0, 0, 0.6])).norm(dim=-1) < 0.7 for view in views]
    photos = [np.where(near[..., None], view.image, backdrop) for view, near in zip(views, is_near, strict=True)]
    scene = macsplat_ns.reconstruct(photos, model=lite(192), refine=0, intrinsics=views[0].camera.intrinsics)
    assert "before a still backdrop" in caplog.text
    found, true = (a.rotation.T @ b.rotation for a, b in (scene.cameras, [view.camera for view in views]))
    assert (found - true).abs().max() < 0.02 and scene.cameras[0].size == SIZE
    for camera, near in zip(scene.cameras, is_near, strict=True):
        alpha = scene.render(camera).alpha.numpy()
        is_clear = cv2.dilate(near.byte().numpy(), np.ones((15, 15))) == 0
        assert alpha[is_clear].mean() < 0.01 and alpha[near].mean() > 0.75
