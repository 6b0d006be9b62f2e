import math
from dataclasses import replace

import pytest
import torch

import macsplat_ns
from macsplat_ns.data.loading import load_view
from macsplat_ns.geometry.maps import resampled
from macsplat_ns.geometry.views import View
from macsplat_ns.network.backbone import ViewGeometry
from macsplat_ns.optimization.views import TrainingView
from macsplat_ns.reconstruction.network_prior import ViewPrediction, _select_regions, split_pair
from macsplat_ns.reconstruction.options import ReconstructionOptions
from macsplat_ns.reconstruction.pipeline import fit_views
from tests.reconstruction.room import photograph, reconstructed
from tests.reconstruction.walls import (
    WALL_DEPTH,
    create_depth_map,
    create_gaussian_map,
    create_wall_view,
    override_depth,
)
from tests.worlds import random_similarity


@pytest.fixture(scope="module")
def views(room_selection):
    frames = *room_selection.context, room_selection.targets[0]
    return [load_view(frame, size) for frame, size in zip(frames, [(64, 64), (48, 64), (64, 48)], strict=True)]


@pytest.mark.parametrize("tiny_network", ["mac-splat-lite"], indirect=True)
def test_the_single_pass_of_a_small_pair_is_the_networks_prediction(tiny_network, views):
    pair = [replace(view, image=(255 * view.image).round() / 255, valid=view.valid | True) for view in views[:2]]
    with torch.no_grad():
        expected = tiny_network(pair).gaussians_world()
    scene = reconstructed(pair, tiny_network, refine=0)
    torch.testing.assert_close(scene.gaussians.tensors(), expected.tensors(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("tiny_network", ["mac-splat-lite"], indirect=True)
@pytest.mark.parametrize("steps", [0, 2])
def test_given_cameras_and_the_network_are_unchanged(tiny_network, views, steps):
    scene = reconstructed(views[:2], tiny_network, refine=steps)
    assert all(parameter.grad is None for parameter in tiny_network.parameters())
    for camera, view in zip(scene.cameras, views[:2], strict=True):
        assert camera.world_from_camera.equal(view.camera.world_from_camera)


@pytest.mark.parametrize("tiny_network", ["mac-splat-lite"], indirect=True)
def test_three_photos_merge_alike_in_any_frame_and_units(tiny_network, views):
    scale = 0.001  # the whole room is then nearer than the renderer draws
    new_from_old = random_similarity(scale)
    new_from_old = replace(new_from_old, translation=scale * new_from_old.translation)
    plain = reconstructed(views, tiny_network, refine=3).gaussians
    views = [replace(view, camera=new_from_old.camera(view.camera)) for view in views]
    moved = reconstructed(views, tiny_network, refine=3).gaussians
    back = new_from_old.inverse().gaussians(moved)
    assert len(back.means) == pytest.approx(len(plain.means), rel=0.02)
    torch.testing.assert_close(back.means.mean(0), plain.means.mean(0), atol=0.03, rtol=0)
    torch.testing.assert_close(back.scales.median(), plain.scales.median(), atol=0, rtol=0.02)
    assert len(plain.means) < sum(view.valid.sum() for view in views)  # though it includes the backdrop


@pytest.mark.parametrize("tiny_network", ["mac-splat-lite"], indirect=True)
def test_given_intrinsics_stand_through_optimisation(tiny_network):
    views = [photograph(index, (144, 192)) for index in (0, 1)]
    tiny_network.settings = replace(tiny_network.settings, image_size=144)
    scene = reconstructed(views, tiny_network, is_posed=False, intrinsics=views[0].camera.intrinsics, refine=2)
    assert all(camera.intrinsics.equal(views[0].camera.intrinsics) for camera in scene.cameras)
    assert all(frame.lens.k1 == 0 for frame in scene.frames)


@pytest.mark.parametrize("tiny_network", ["mac-splat"], indirect=True)
def test_photos_of_odd_shapes_and_masks_go_through_every_stage(tiny_network):
    wide, tall = photograph(0, (96, 128)), photograph(1, (131, 77))
    strip = wide.camera.resized((1357, 1810)).cropped(650.0, 0.0, (60, 1810))
    wide = View(resampled(wide.image, wide.camera, strip), strip, torch.ones(60, 1810, dtype=torch.bool))
    masked = torch.dstack([tall.image, torch.arange(77).expand(131, 77) < 40])
    scene = macsplat_ns.reconstruct([wide.image, masked], cameras=[strip, tall.camera], model=tiny_network, refine=2)
    assert len(scene.gaussians.finite().means) == len(scene.gaussians.means) > 1000


@pytest.mark.parametrize("steps", [0, 2])
def test_fully_masked_photos_are_refused(tiny_network, views, steps):
    photos = [torch.dstack([view.image, torch.zeros(view.camera.size)]) for view in views[:2]]
    cameras = [view.camera for view in views[:2]]
    with pytest.raises(macsplat_ns.InputError):
        macsplat_ns.reconstruct(photos, cameras=cameras, model=tiny_network, refine=steps)


def test_fitting_tolerates_a_fully_masked_view():
    views = {index: create_wall_view(0.25 * index, size=(48, 64)) for index in range(3)}
    priors = {index: create_depth_map(view) for index, view in views.items()}
    views[2].valid.fill_(False)
    priors[2].confidence.zero_()
    priors[2].verified.fill_(False)
    training_views = {index: TrainingView(view) for index, view in views.items()}
    neighbors = {0: [1, 2], 1: [0, 2], 2: [0, 1]}
    scene = fit_views(training_views, priors, neighbors, ReconstructionOptions(step_count=6), torch.device("cpu"))
    assert min(scene.report.psnr[:2]) > 20
    assert math.isnan(scene.report.psnr[2])


@pytest.mark.parametrize("tiny_network", ["mac-splat"], indirect=True)
@pytest.mark.parametrize("steps", [0, 4])
def test_max_gaussians_limits_the_result(tiny_network, views, steps):
    scene = reconstructed(views, tiny_network, refine=steps, max_gaussians=1000)
    assert 500 < len(scene.gaussians.means) <= 1000


def test_a_split_pair_is_in_each_cameras_frame_and_the_worlds_units():
    network_views = create_wall_view(0.0), create_wall_view(0.3)
    maps = tuple(map(create_gaussian_map, network_views))
    geometry = tuple(
        ViewGeometry(gaussians.means, torch.ones(32, 32), view.camera, ())
        for gaussians, view in zip(maps, network_views, strict=True)
    )
    world_from_network = random_similarity(3.0)
    world_views = tuple(replace(view, camera=world_from_network.camera(view.camera)) for view in network_views)
    for prediction, view in zip(split_pair(maps, geometry, world_views), world_views, strict=True):
        torch.testing.assert_close(prediction.gaussians.means, 3 * WALL_DEPTH * view.camera.rays(), atol=1e-3, rtol=0)


def test_each_region_comes_from_the_more_confident_pair():
    view = create_wall_view()
    predictions = []
    for depth, columns in ((3.0, slice(0, 8)), (1.0, slice(24, 32))):
        depth_map = override_depth(create_depth_map(view), depth, 0.02, (slice(None), columns))
        predictions.append(ViewPrediction(create_gaussian_map(view, depth_map), depth_map.confidence))
    merged = _select_regions(*predictions)
    torch.testing.assert_close(merged.gaussians.means[..., 2], torch.full((32, 32), WALL_DEPTH))
    assert (merged.confidence == 1).all()


@pytest.mark.parametrize("tiny_network", ["mac-splat-lite"], indirect=True)
@pytest.mark.parametrize("steps", [0, 2])
def test_non_finite_predictions_are_dropped_and_corrupt_no_others(tiny_network, views, steps, monkeypatch):
    expected_count = len(reconstructed(views[:2], tiny_network, refine=steps).gaussians.means)
    predict_gaussians = tiny_network.gaussians

    def predict_non_finite(index, *arguments):
        gaussians = predict_gaussians(index, *arguments)
        field, value = ((gaussians.means, torch.nan), (gaussians.scales, torch.inf))[index]
        field[20:40, 20:40] = value
        return gaussians

    monkeypatch.setattr(tiny_network, "gaussians", predict_non_finite)
    scene = reconstructed(views[:2], tiny_network, refine=steps)
    assert len(scene.gaussians.finite().means) == len(scene.gaussians.means) > 0.8 * expected_count
    assert torch.tensor(scene.report.psnr).isfinite().all()
