from dataclasses import replace

import pytest
import roma
import torch

from macsplat_ns.geometry.cameras import pixel_centres
from macsplat_ns.geometry.gaussians import concatenate
from macsplat_ns.geometry.transforms import Similarity
from macsplat_ns.optimization.densification import subsample_gaussians
from macsplat_ns.optimization.options import OptimizationOptions
from macsplat_ns.optimization.trainer import Trainer, compute_pixel_sizes
from macsplat_ns.optimization.views import TrainingView
from macsplat_ns.render.renderer import render
from tests.reconstruction.walls import (
    PATCH,
    WALL_DEPTH,
    create_depth_map,
    create_gaussian_map,
    create_wall_view,
    override_depth,
)

FULL_RESOLUTION = OptimizationOptions(initial_resolution=1.0)
FROZEN_GAUSSIANS = replace(
    FULL_RESOLUTION,
    mean_lr=0.0,
    log_scale_lr=0.0,
    quaternion_lr=0.0,
    opacity_logit_lr=0.0,
    color_lr=0.0,
    color_slope_lr=0.0,
    densification_progress=(),
)


def run_trainer(gaussians, views, step_count, options=FULL_RESOLUTION, max_gaussians=None):
    trainer = Trainer(gaussians, views, step_count, max_gaussians or len(gaussians.means), options)
    for _ in range(step_count):
        trainer.run_step(views)
    return trainer.get_gaussians()


def create_wall(*views):
    return concatenate([create_gaussian_map(view) for view in views])


def fit_wall(views, step_count, **keywords):
    return run_trainer(create_wall(*views), list(map(TrainingView, views)), step_count, **keywords)


def compute_error(gaussians, view):
    return float((render(gaussians, view.camera).colour - view.image)[4:-4, 4:-4].square().mean())


def test_a_held_out_view_improves():
    first = create_wall_view()
    second = create_wall_view(0.25, size=(48, 32))
    floater_depth = override_depth(create_depth_map(first), 1.0, 1.0)
    initial = concatenate([create_gaussian_map(first, floater_depth), create_gaussian_map(second)])
    fitted = run_trainer(initial, [TrainingView(first), TrainingView(second)], 24)
    held_out = create_wall_view(0.125)
    assert compute_error(fitted, held_out) < compute_error(initial, held_out) / 2


def test_a_wrong_depth_is_corrected():
    views = [create_wall_view(x) for x in (0.0, -0.5, 0.5, -1.0, 1.0)]
    wide_view = create_wall_view(size=(32, 72))
    wrong_depth = override_depth(create_depth_map(wide_view), 1.08 * WALL_DEPTH, 1.0, ...)
    initial = concatenate([create_gaussian_map(wide_view, wrong_depth)])
    fitted = run_trainer(initial, list(map(TrainingView, views)), 150)
    depth_error = (render(fitted, views[0].camera).depth / WALL_DEPTH - 1).abs().median()
    assert depth_error < 0.04


def test_an_enlarged_view_has_no_gaps():
    view = create_wall_view()
    fitted = fit_wall([view, view], 60)
    assert render(fitted, view.camera.resized((128, 128))).alpha[4:-4, 4:-4].min() > 0.8


def test_scales_keep_their_minimum_and_needles_are_shortened():
    view = create_wall_view()
    wall = create_wall(view)
    needles = replace(wall, scales=wall.scales * torch.tensor([20, 0.05, 0.05]), opacities=wall.opacities / 4)
    fitted = run_trainer(needles, [TrainingView(view)], 20, max_gaussians=2000)
    _, median_scales, largest_scales = fitted.scales.sort(1).values.T
    assert fitted.scales.min() >= 0.999 * FULL_RESOLUTION.min_scale * WALL_DEPTH / view.camera.focal.mean()
    assert (largest_scales / median_scales).max() <= 1.001 * FULL_RESOLUTION.max_elongation


def test_the_scene_keeps_the_mean_exposure():
    views = [create_wall_view(0.0), create_wall_view(1.0)]
    exposed = [
        TrainingView(replace(view, image=gain * view.image)) for view, gain in zip(views, (0.92, 1.08), strict=True)
    ]
    fitted = run_trainer(create_wall(*views), exposed, 60)
    for unshared in (create_wall_view(x, size=(16, 8)) for x in (-0.5, 1.5)):
        color = render(fitted, unshared.camera, torch.full((3,), 0.5)).colour
        assert abs(color.mean() / unshared.image.mean() - 1) < 0.03


def test_a_wrong_exposure_is_corrected():
    view = create_wall_view()
    wall = create_wall(view, view, view)
    view = replace(view, image=render(wall, view.camera).colour)
    views = [TrainingView(replace(view, image=gain * view.image)) for gain in (0.95, 1.05)]
    run_trainer(wall, views, 80, FROZEN_GAUSSIANS)
    dark, bright = (each.to_compensated_view().image.mean() for each in views)
    assert float(bright / dark) == pytest.approx(1, abs=0.02)


def test_only_an_estimated_camera_moves_and_its_error_falls():
    first = create_wall_view(0.125, size=(48, 48))
    second = create_wall_view()
    slanted_points = first.camera.unproject(1.7 + pixel_centres((48, 48)) @ torch.tensor([0.01, 0.004]))
    wall = replace(create_gaussian_map(first), means=slanted_points, opacities=torch.full((48, 48), 0.95))
    wall = concatenate([wall])
    wrong = Similarity(roma.rotvec_to_rotmat(torch.tensor([0.01, 0, 0])), torch.zeros(3)).camera(second.camera)
    misaligned = replace(second, image=render(wall, second.camera).colour, camera=wrong)
    fixed = TrainingView(first)
    estimated = TrainingView(misaligned, is_pose_fixed=False)
    run_trainer(wall, [fixed, estimated], 24, FROZEN_GAUSSIANS)

    points = create_gaussian_map(second).means[4:-4, 4:-4]
    true_pixels = second.camera.project(points)[0]
    before, after = ((camera.project(points)[0] - true_pixels).norm() for camera in (wrong, estimated.camera))
    assert fixed.camera.world_from_camera.equal(create_wall_view(0.125).camera.world_from_camera)
    assert after < 0.6 * before
    assert estimated.camera.intrinsics.equal(wrong.intrinsics)


@pytest.mark.parametrize("is_mask_empty", [False, True])
def test_the_colors_of_masked_pixels_have_no_effect(is_mask_empty):
    view = create_wall_view()
    other = create_wall_view(0.25)
    valid = view.valid.clone()
    valid[11:20, 11:20] = False

    def fit_with_fill_color(fill_color):
        masked = replace(view, image=view.image.masked_fill(~valid[..., None], fill_color), valid=valid)
        views = [TrainingView(masked, is_mask_empty=is_mask_empty), TrainingView(other)]
        return run_trainer(create_wall(view, other), views, 4, OptimizationOptions())

    torch.testing.assert_close(fit_with_fill_color(0.0).tensors(), fit_with_fill_color(1.0).tensors())


@pytest.mark.parametrize("is_mask_empty", [False, True])
def test_only_an_empty_mask_removes_the_gaussians_in_it(is_mask_empty):
    view = create_wall_view()
    view.valid[8:24, 8:24] = False
    fitted = run_trainer(create_wall(view), [TrainingView(view, is_mask_empty=is_mask_empty)], 200)
    alpha = render(fitted, view.camera).alpha[PATCH]
    if is_mask_empty:
        assert alpha.max() < 0.3
    else:
        assert alpha.min() > 0.7


def test_a_step_updates_only_the_gaussians_that_its_view_shows():
    visible = create_wall_view()
    initial = create_wall(visible, create_wall_view(5.0))
    fitted = run_trainer(initial, [TrainingView(visible)], 1, replace(FULL_RESOLUTION, densification_progress=()))
    is_changed = (fitted.sh[:, 0] - initial.sh[:, 0]).abs().amax(1) > 1e-5
    assert is_changed[: 32 * 32].all()
    assert not is_changed[32 * 32 :].any()
    assert fitted.means[32 * 32 :].equal(initial.means[32 * 32 :])


def test_a_scene_without_gaussians_stays_empty():
    view = create_wall_view()
    assert not len(run_trainer(create_wall(view)[:0], [TrainingView(view)], 6, max_gaussians=100).means)


def test_view_dependent_color_is_fitted_and_interpolated():
    views = [create_wall_view(x, size=(32, 64)) for x in (0.0, 1.0)]
    glare = torch.tensor([0.12, -0.12]).repeat_interleave(16)[:, None, None]  # which exposure cannot explain
    training_views = [TrainingView(views[0]), TrainingView(replace(views[1], image=views[1].image + glare))]
    fitted = run_trainer(create_wall(views[0]), training_views, 300)

    def measure_glare(x):
        view = create_wall_view(x, size=(32, 64))
        rendering = render(fitted, view.camera)
        return float(((rendering.colour / rendering.alpha[..., None] - view.image) / glare)[2:-2, 20:44].mean())

    assert measure_glare(0.0) < 0.3 < measure_glare(0.5) < 0.7 < measure_glare(1.0)


def test_the_result_is_independent_of_the_thread_count():
    views = [create_wall_view(x, size=(100, 150), focal=100.0) for x in (0.0, 0.2)]  # several tiles and tasks
    original_count = torch.get_num_threads()
    results = []
    try:
        for thread_count in (1, 3):
            torch.set_num_threads(thread_count)
            training_views = [TrainingView(view, is_pose_fixed=False) for view in views]
            fitted = run_trainer(create_wall(*views), training_views, 6, max_gaussians=33_000)
            results.append([*fitted.tensors(), training_views[1].camera.world_from_camera, training_views[1].exposure])
    finally:
        torch.set_num_threads(original_count)
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_densification_fills_the_budget_and_never_exceeds_it():
    step_count = 20
    views = [TrainingView(create_wall_view(size=(96, 96), focal=96.0))]
    trainer = Trainer(create_wall(create_wall_view()), views, step_count, 1500, FULL_RESOLUTION)
    for _ in range(step_count):
        trainer.run_step(views)
        assert len(trainer.get_gaussians().means) <= 1500
    assert len(trainer.get_gaussians().means) > 1400


def test_subsampling_keeps_the_limit_and_the_coverage():
    view = create_wall_view()
    subsampled = subsample_gaussians(create_wall(view), 300)
    assert len(subsampled.means) == 300
    assert render(subsampled, view.camera).alpha[2:-2, 2:-2].mean() > 0.8
    assert not len(subsample_gaussians(subsampled, 0).means)


def test_pixel_sizes_come_from_the_finest_camera_that_contains_the_point():
    cameras = [create_wall_view().camera, create_wall_view(focal=128.0).camera]
    points = torch.tensor([[0.0, 0, 2], [0.8, 0, 2], [0, 0, -1]])
    torch.testing.assert_close(compute_pixel_sizes(points, cameras), torch.tensor([2 / 128, 2 / 32, 1 / 128]))
