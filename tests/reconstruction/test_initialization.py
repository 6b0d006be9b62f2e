import math
from dataclasses import replace

import pytest
import roma
import torch
import torch.nn.functional as F

from macsplat_ns.depth.depth_map import DepthMap
from macsplat_ns.geometry.cameras import Camera, pinhole, pixel_centres
from macsplat_ns.geometry.gaussians import colour_from_sh
from macsplat_ns.geometry.views import View
from macsplat_ns.optimization.views import TrainingView
from macsplat_ns.reconstruction.hole_filling import fill_holes
from macsplat_ns.reconstruction.initialization import InitializationOptions, compute_density, initialize_gaussians
from macsplat_ns.render.renderer import render
from tests.reconstruction.walls import WALL_DEPTH, create_depth_map, override_depth
from tests.worlds import random_similarity

SIZE = (100, 300)
CAMERA = Camera(torch.eye(4), pinhole(300.0, 300.0, 150.0, 50.0), SIZE)
OPTIONS = InitializationOptions()


def create_view(image=None):
    return View(torch.full((*SIZE, 3), 0.5) if image is None else image, CAMERA, torch.ones(SIZE, dtype=torch.bool))


def create_gaussians(view, depth_map=None, count=None):
    depth_map = depth_map or create_depth_map(view)
    density = compute_density(view, depth_map, OPTIONS)
    count = int(density.sum()) if count is None else count
    return initialize_gaussians({0: view}, {0: depth_map}, {0: density}, count, OPTIONS)


def compute_axes(gaussians):
    """Return each Gaussian's unit axes as rows, from the shortest to the longest."""
    axes = roma.unitquat_to_rotmat(roma.quat_wxyz_to_xyzw(F.normalize(gaussians.quats, dim=1))).mT
    return axes.take_along_dim(gaussians.scales.argsort(1)[..., None], 1)


def test_density_follows_detail_and_both_regions_are_covered():
    view = create_view()
    view.image[:, :100] = torch.rand(100, 100, 3)
    gaussians = create_gaussians(view)
    x = CAMERA.project(gaussians.means)[0][:, 0]
    assert (x < 100).sum() > 20 * (x > 200).sum() > 0
    assert render(gaussians, CAMERA).alpha[8:-8, 8:-8].min() > 0.4


@pytest.mark.parametrize("count", [500, 5000])
def test_the_budget_is_met_and_favors_strong_detail(count):
    image = 0.5 + (torch.rand(*SIZE, 3) - 0.5) * torch.linspace(0.03, 0.3, 300)[:, None]
    gaussians = create_gaussians(create_view(image), count=count)
    assert len(gaussians.means) == pytest.approx(count, rel=0.01)
    cumulative_density = (torch.linspace(0.03, 0.3, 300) ** OPTIONS.detail_exponent).cumsum(0)
    expected_median = int((cumulative_density < cumulative_density[-1] / 2).sum())
    assert expected_median > 170
    assert CAMERA.project(gaussians.means)[0][:, 0].median() == pytest.approx(expected_median, abs=5)


def test_a_large_budget_gives_at_most_one_gaussian_for_each_pixel():
    assert len(create_gaussians(create_view(), count=10**8).means) == math.prod(SIZE)


def test_gaussians_lie_flat_on_a_slanted_surface():
    normal = F.normalize(torch.tensor([0.5, -0.3, 0.8]), dim=0)
    world_from_camera = random_similarity()
    view = replace(create_view(torch.rand(*SIZE, 3)), camera=world_from_camera.camera(CAMERA))
    grid = view.camera.resized((50, 150))
    depth_map = DepthMap.from_depth(grid, 2 / (grid.rays() @ normal), torch.ones(grid.size))
    depth_map = replace(depth_map, normals=normal.expand(*grid.size, 3))
    gaussians = world_from_camera.inverse().gaussians(create_gaussians(view, depth_map, 3000))
    assert (gaussians.means @ normal - 2).abs().max() < 1e-3
    assert (compute_axes(gaussians)[:, 0] @ normal).abs().min() > 0.999


@pytest.mark.parametrize("degrees", [0, 30, 90, 135])
def test_gaussians_are_elongated_along_edges(degrees):
    sine = math.sin(math.radians(degrees))
    cosine = math.cos(math.radians(degrees))
    stripes = 0.5 + 0.4 * (0.7 * pixel_centres(SIZE) @ torch.tensor([-sine, cosine])).sin()
    gaussians = create_gaussians(create_view(stripes[..., None].repeat(1, 1, 3)))
    _, median_scales, largest_scales = gaussians.scales.sort(1).values.T
    assert (compute_axes(gaussians)[:, 2] @ torch.tensor([cosine, sine, 0])).abs().quantile(0.1) > 0.98
    assert (largest_scales / median_scales).median() > OPTIONS.edge_elongation


def test_no_gaussian_lies_between_two_surfaces_or_takes_a_masked_pixels_color():
    view = create_view()
    view.image[30:50, 60:80] = 1
    view.valid[30:50, 60:80] = False
    gaussians = create_gaussians(view, override_depth(create_depth_map(view), 4.0, 1.0, (slice(None), slice(151, 300))))
    assert set(gaussians.means[:, 2].round(decimals=3).tolist()) == {WALL_DEPTH, 4.0}
    assert (colour_from_sh(gaussians.sh[:, 0]) - 0.5).abs().max() < 1e-4


def test_unverified_depth_starts_coarse_and_translucent():
    view = create_view(0.4 + 0.2 * torch.rand(*SIZE, 3))
    verified, unverified = (create_gaussians(view, create_depth_map(view, confidence)) for confidence in (1.0, 0.02))
    assert len(unverified.means) < len(verified.means)
    assert unverified.opacities.max() < verified.opacities.min()


def test_a_fully_masked_view_gives_no_gaussians():
    view = create_view()
    view.valid.fill_(False)
    assert not len(create_gaussians(view, count=100).means)


@pytest.mark.parametrize("max_count", [0, 100, 10_000])
def test_holes_are_filled_once_at_the_surrounding_depth_and_within_the_limit(max_count):
    view = create_view(torch.rand(*SIZE, 3))
    wall = create_gaussians(view)
    added = fill_holes(wall[wall.means[:, 0] < 0.6], [TrainingView(view)] * 2, max_count, OPTIONS)
    assert min(max_count, 2000) / 4 <= len(added.means) <= min(max_count, int((wall.means[:, 0] >= 0.6).sum()))
    assert (added.means[:, 0] > 0.55).all()
    assert ((added.means[:, 2] - WALL_DEPTH).abs() < 0.02).all()
