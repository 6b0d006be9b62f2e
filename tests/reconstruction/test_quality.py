"""Held-out quality through `reconstruct()`, on a generated room."""

from dataclasses import replace
from functools import cache

import cv2
import numpy as np
import pytest
import torch

import macsplat_ns
from macsplat_ns.evaluation.metrics import psnr
from macsplat_ns.geometry.cameras import pixel_centres
from macsplat_ns.geometry.maps import box_mean, sample_bilinear
from macsplat_ns.geometry.views import View
from macsplat_ns.reconstruction.options import PRESETS
from macsplat_ns.reconstruction.pipeline import fit_views
from tests.reconstruction.room import held_out_psnr, photograph, reconstructed
from tests.reconstruction.stand_in import stand_in

WALL_HEIGHT = 1.1


@cache
def lite():
    return macsplat_ns.open_network("mac-splat-lite")


@cache
def lite_scene(used):
    return reconstructed([photograph(index) for index in used], lite())


@pytest.mark.parametrize(("used", "least"), [((0, 2), 26.2), ((0, 2, 4), 28.2)])
def test_a_view_between_the_photos_is_right(used, least):
    views, targets = [photograph(index) for index in used], [photograph(index - 1) for index in used[1:]]
    score = held_out_psnr(lite_scene(used), targets, views)
    assert score > least


def test_the_shipped_weights_need_no_dino():
    assert lite().semantics is None


def test_the_splat_has_the_photos_detail_and_no_gaps_when_enlarged():
    scene, view = lite_scene((0, 2)), photograph(0)
    colour = scene.render(view.camera).colour.clamp(0, 1)
    fine = [image - box_mean(image, 3) for image in (colour, view.image)]
    assert psnr(colour, view.image, view.valid) > 32
    assert torch.cosine_similarity(*(each.flatten() for each in fine), 0) > 0.8
    assert scene.render(view.camera.resized((768, 1024))).alpha[8:-8, 8:-8].quantile(0.001) > 0.85


def test_quality_sets_the_size_and_small_photos_are_not_enlarged(monkeypatch):
    views = [photograph(index) for index in (0, 2)]
    sizes = []

    def record_sizes(training_views, *arguments, **keywords):
        sizes.append({view.camera.size for view in training_views.values()})
        return fit_views(training_views, *arguments, **keywords)

    monkeypatch.setattr("macsplat_ns.reconstruction.pipeline.fit_views", record_sizes)
    monkeypatch.setitem(PRESETS, "draft", replace(PRESETS["draft"], max_pixels=288 * 384))
    best = reconstructed(views, lite(), quality="best", refine=1)
    draft = reconstructed(views, lite(), quality="draft", refine=1)
    assert sizes == [{(384, 512)}, {(288, 384)}]
    assert len(draft.gaussians.means) < 0.75 * len(best.gaussians.means)


def test_held_out_psnr_on_photos_over_800_pixels():
    views = [photograph(index, (624, 832)) for index in (0, 2)]
    score = held_out_psnr(reconstructed(views, lite()), [photograph(1, (624, 832))], views)
    assert score > 27.4


def test_a_lenses_distortion_is_found_and_written():
    def through_lens(wide):
        camera = wide.camera.resized((384, 512))
        pixels = camera.rays()[..., :2].reshape(-1, 1, 2).double().numpy()
        slopes = cv2.undistortPoints(pixels, np.eye(3), np.array([-0.12, 0, 0, 0])).reshape(384, 512, 2)
        lookup = torch.tensor(slopes).float() * 0.85 * wide.camera.focal + wide.camera.principal_point
        return View(sample_bilinear(wide.image, lookup), camera, torch.ones(384, 512, dtype=torch.bool))

    views = [through_lens(photograph(index, (576, 768))) for index in (0, 2, 4)]
    scene = reconstructed(views, lite(), is_posed=False, refine=0)
    for frame in scene.frames:  # the true lens is in the slopes of the camera that made the lookup
        k1 = frame.lens.k1 * float(views[0].camera.focal[0] / frame.camera.focal[0]) ** 2
        assert k1 == pytest.approx(-0.12, abs=0.02)


@pytest.mark.parametrize(("used", "is_posed"), [((0, 2), True), ((0, 2), False), ((0, 2, 4, 6, 8), True)])
def test_mast3rs_faults_cost_little(used, is_posed):
    views = [photograph(index, wall_height=WALL_HEIGHT) for index in used]
    targets = [photograph(index - 1, wall_height=WALL_HEIGHT) for index in used[1:]]
    faulty = stand_in(views, has_faults=True)
    rivals = [stand_in(views, has_faults=False), lite()] if len(used) == 2 else [stand_in(views, has_faults=False)]
    scores = [held_out_psnr(reconstructed(views, model, is_posed), targets, views) for model in (faulty, *rivals)]
    assert scores[0] > max(scores[1:]) - 1
    assert len(faulty.backbone.network.passes) < len(used)


def test_the_single_pass_puts_mast3rs_points_on_the_written_cameras_rays():
    views = [photograph(index) for index in (0, 2)]
    scene = reconstructed(views, stand_in(views, has_faults=True), refine=0)
    for part, view in zip(scene.gaussians.means.chunk(2), views, strict=True):
        camera = view.camera.resized((192, 256))
        torch.testing.assert_close(camera.project(part)[0], pixel_centres(camera.size).flatten(0, 1), atol=0.01, rtol=0)
