from dataclasses import replace

import pytest
import roma
import torch

from macsplat_ns.data.loading import load_view
from macsplat_ns.data.sampling import load_sample
from macsplat_ns.depth.stereo import estimate_depths
from macsplat_ns.errors import InputError
from macsplat_ns.geometry.cameras import Camera, baseline, pinhole
from macsplat_ns.geometry.maps import sample_bilinear
from macsplat_ns.geometry.views import View
from macsplat_ns.network.lite.backbone import StereoBackbone, with_depth_noise
from macsplat_ns.objective.correspondence_filtering import filter_correspondences, match_precision
from macsplat_ns.sfm.refinement import mended
from tests.recipe import DEVICES


def depth_errors(views):
    geometry = StereoBackbone()(views)
    scale = baseline(*(view.camera for view in views)) / baseline(*(each.camera_ref for each in geometry))
    depths = [scale * each.camera_ref.project(each.points_ref)[1] for each in geometry]
    return geometry, [(depth / view.depth - 1)[view.valid].abs() for depth, view in zip(depths, views, strict=True)]


@pytest.mark.parametrize("device", DEVICES)
def test_it_finds_a_rooms_depth_and_matches(room_selection, device):
    views = load_sample(room_selection, 256).to(device).context
    geometry, errors = depth_errors(views)
    assert all(error.median() < 0.02 for error in errors)
    depths = torch.cat([each.camera_ref.project(each.points_ref)[1] for each in geometry])
    assert depths.median().item() == pytest.approx(2, abs=1e-3)
    descriptors = tuple(StereoBackbone().describe(index, each) for index, each in enumerate(geometry))
    matches = filter_correspondences(descriptors, views, 0.05)
    assert len(matches) > 400 and match_precision(matches, views) > 0.9


def test_portrait_pairs_with_landscape(room_selection):
    first, second = room_selection.context
    _, errors = depth_errors((load_view(first, (192, 160)), load_view(second, (160, 192))))
    assert all(error.median() < 0.04 for error in errors)


@pytest.mark.parametrize("fault", ["blank", "masked", "facing away", "straight ahead"])
def test_hopeless_pairs_stay_finite(small_sample, fault):
    first, second = small_sample.context
    ahead = first.camera.world_from_camera.clone()
    ahead[:3, 3] += 0.3 * ahead[:3, 2]
    second = {
        "blank": replace(second, image=0 * second.image),
        "masked": replace(second, valid=torch.zeros_like(second.valid)),
        "facing away": replace(
            first, camera=replace(first.camera, world_from_camera=ahead * torch.tensor([-1, 1, -1, 1]))
        ),
        "straight ahead": replace(first, camera=replace(first.camera, world_from_camera=ahead)),
    }[fault]
    for each in StereoBackbone()((first, second)):
        assert all(values.isfinite().all() for values in (each.points_ref, *each.features))


def test_one_place_is_refused(small_sample):
    with pytest.raises(InputError, match="same place"):
        StereoBackbone()((small_sample.context[0],) * 2)


def test_the_order_of_the_photos_changes_nothing(small_sample):
    depths = StereoBackbone().measure(small_sample.context)
    swapped = StereoBackbone().measure(small_sample.context[::-1])
    assert torch.equal(depths[0].inverse, swapped[1].inverse) and torch.equal(depths[1].inverse, swapped[0].inverse)


def wall_views():
    """A patterned wall that leans away, with a plain stripe down it, from two cameras one unit apart."""
    normal, pattern = torch.tensor([0.6, 0.0, 0.8]), torch.rand(48, 48, 3)
    pattern[:, 22:26] = 0.5
    views = []
    for x in (0.0, 1.0):
        world_from_camera = torch.eye(4)
        world_from_camera[0, 3] = x
        camera = Camera(world_from_camera, pinhole(128.0, 128.0, 64.0, 64.0), (128, 128))
        depth = (4 - camera.position @ normal) / (camera.rays() @ normal)
        image = sample_bilinear(pattern, 5 * camera.unproject(depth)[..., :2] + 24)
        views.append(View(image, camera, torch.ones(128, 128, dtype=torch.bool), depth))
    return tuple(views), normal


def test_a_plane_goes_on_through_plain_and_unshared_parts():
    views, normal = wall_views()
    depth, _ = estimate_depths(views)
    error = (depth.inverse * views[0].depth - 1).abs()
    plain, unshared = views[0].image.std(-1) < 1e-4, torch.arange(128).expand(128, 128) < 12
    assert error[depth.measured].median() < 0.003 and (depth.normals @ normal).median() > 0.99
    assert plain.sum() > 1000 and error[plain].median() < 0.01
    assert not depth.measured[unshared].any() and error[unshared].median() < 0.1  # a level guess is 0.25 off


def test_cameras_that_are_a_little_off_are_mended_and_share_the_change():
    (first, second), _ = wall_views()
    tipped = second.camera.world_from_camera.clone()
    tipped[:3, :3] = roma.rotvec_to_rotmat(torch.tensor([0.016, 0, 0]))  # two pixels, across the epipolar lines
    fitted = mended((first, replace(second, camera=replace(second.camera, world_from_camera=tipped))))
    turns = [roma.rotmat_to_rotvec(view.camera.rotation)[0].item() for view in fitted]
    assert sum(turns) == pytest.approx(0.016, abs=1e-4) and 0.003 < turns[0] < 0.01
    assert mended((first, second))[1] is second


def test_depth_noise_is_smooth_repeatable_and_of_the_size_asked(small_sample):
    view, backbone = small_sample.context[0], StereoBackbone()
    depth = backbone.measure(small_sample.context)[0]
    error = (with_depth_noise(depth, view, 0.03).inverse / depth.inverse).log()
    assert error.square().mean().sqrt().item() == pytest.approx(0.03, rel=1e-3) and error.diff().abs().max() < 0.02
    assert torch.equal(with_depth_noise(depth, view, 0.03).inverse, with_depth_noise(depth, view, 0.03).inverse)
