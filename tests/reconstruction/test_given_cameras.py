from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from PIL import Image

from macsplat_ns.data.scenes import Frame
from macsplat_ns.errors import InputError
from macsplat_ns.network.backbone import Backbone
from macsplat_ns.network.building import build_network
from macsplat_ns.network.settings import METHODS
from macsplat_ns.reconstruction.capture import Photo
from macsplat_ns.reconstruction.given_cameras import NOTHING_SHARED, WRONG_CAMERA, check_cameras
from macsplat_ns.sfm.images import SfmImage
from macsplat_ns.sfm.pairing import match_candidates
from tests.sfm.test_posing import CAMERAS, photograph, stranger, turned


@pytest.fixture(scope="module")
def views():
    return [photograph(camera) for camera in CAMERAS[:4]]


def check(views, cameras, backbone=None):
    """By matches alone, unless a backbone is given."""
    images = [SfmImage(replace(v, camera=c), f"{n}.jpg") for n, (v, c) in enumerate(zip(views, cameras, strict=True))]
    photos = [Photo(i.name, Frame(Path(i.name), i.view.camera), "exact", Image.new("L", (1, 1))) for i in images]
    return check_cameras(
        photos, images, match_candidates([i.features for i in images]), backbone or Mock(Backbone, needs_poses=False)
    )


@pytest.mark.parametrize("pixels", [0, -4, 4])
def test_cameras_that_are_a_few_pixels_off_are_accepted(views, pixels):
    assert not check(views[:2], [CAMERAS[0], turned(CAMERAS[1], pixels / float(CAMERAS[1].focal[0]), 0.0, 0.0)])


@pytest.mark.parametrize(("zoom", "cause"), [(0.5, "seem to be half"), (2.0, "seem to be twice"), (0.1, "not in mm")])
def test_a_wrong_focal_length_is_named(views, zoom, cause):
    factors = torch.tensor([[zoom, 1, 1], [1, zoom, 1], [1, 1, 1]])
    with pytest.raises(InputError, match=cause):
        check(views, [replace(camera, intrinsics=camera.intrinsics * factors) for camera in CAMERAS[:4]])


def test_swapped_poses_are_named(views):
    with pytest.raises(InputError, match=r"1\.jpg and 2\.jpg seem to be swapped"):
        check(views[:3], [CAMERAS[0], CAMERAS[2], CAMERAS[1]])


def test_a_tilted_camera_is_left_out_or_refused_but_not_called_a_convention(views):
    cameras = [*CAMERAS[:3], turned(CAMERAS[3], 0.15, 0.0, 0.0)]
    assert check(views, cameras) == {3: WRONG_CAMERA}
    with pytest.raises(InputError, match=r"what 0\.jpg, 1\.jpg show is not where"):
        check(views[2:], cameras[2:])


def test_a_photo_of_another_scene_is_left_out(views):
    backbone = build_network(replace(METHODS["mac-splat-lite"], fusion=False)).backbone
    assert check([*views[:2], stranger(views[2])], CAMERAS[:3], backbone) == {2: NOTHING_SHARED}
