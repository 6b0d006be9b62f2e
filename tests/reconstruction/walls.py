"""Views of a textured wall at z = WALL_DEPTH, with depth maps and pixel-aligned Gaussians."""

from dataclasses import replace

import torch

from macsplat_ns.depth.depth_map import DepthMap
from macsplat_ns.geometry.cameras import Camera, pinhole
from macsplat_ns.geometry.gaussians import Gaussians, sh_from_colour
from macsplat_ns.geometry.views import View

WALL_DEPTH = 2.0
PATCH = slice(12, 20), slice(12, 20)


def create_wall_view(x=0.0, size=(32, 32), focal=32.0):
    world_from_camera = torch.eye(4)
    world_from_camera[0, 3] = x
    camera = Camera(world_from_camera, pinhole(focal, focal, size[1] / 2, size[0] / 2), size)
    points = camera.unproject(torch.full(size, WALL_DEPTH))
    image = 0.5 + 0.3 * (points[..., :2] @ torch.tensor([[11.0, 0, 7], [0, 12, -8]])).sin()
    return View(image, camera, torch.ones(size, dtype=torch.bool))


def create_depth_map(view, confidence=1.0):
    """Return the wall's true depth. It is verified if `confidence` is at least 0.1."""
    size = view.camera.size
    depth_map = DepthMap.from_depth(view.camera, torch.full(size, WALL_DEPTH), torch.full(size, confidence))
    return replace(depth_map, verified=depth_map.confidence >= 0.1)


def override_depth(depth_map, depth, confidence, region=PATCH):
    """Return a copy of `depth_map` with `depth` and `confidence` in `region`."""
    inverse_depth = depth_map.inverse_depth.clone()
    inverse_depth[region] = 1 / depth
    confidences = depth_map.confidence.clone()
    confidences[region] = confidence
    return replace(depth_map, inverse_depth=inverse_depth, confidence=confidences, verified=confidences >= 0.1)


def create_gaussian_map(view, depth_map=None):
    """Return one isotropic Gaussian for each pixel, on the wall unless `depth_map` is given."""
    size = view.camera.size
    return Gaussians(
        means=(depth_map or create_depth_map(view)).compute_points(),
        scales=torch.full((*size, 3), 0.6 * WALL_DEPTH / float(view.camera.focal[0])),
        quats=torch.tensor([1.0, 0, 0, 0]).repeat(*size, 1),
        opacities=torch.full(size, 0.7),
        sh=sh_from_colour(view.image)[..., None, :],
    )
