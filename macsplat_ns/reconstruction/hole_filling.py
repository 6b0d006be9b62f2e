"""New Gaussians for the parts of photos that the scene does not cover, at a depth inpainted from around them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from macsplat_ns.depth.depth_map import DepthMap
from macsplat_ns.geometry.cameras import Camera
from macsplat_ns.geometry.gaussians import Gaussians, concatenate
from macsplat_ns.geometry.maps import box_mean, fill_smoothly
from macsplat_ns.optimization.views import TrainingView
from macsplat_ns.progress import track
from macsplat_ns.reconstruction.initialization import InitializationOptions, compute_density, initialize_gaussians
from macsplat_ns.render.renderer import render_views

RENDER_SIZE = 256
MAX_HOLE_ALPHA = 0.15  # unverified surfaces start translucent, and are no holes
MIN_HOLE_FRACTION = 0.005  # of a photo. The Gaussians around a smaller hole grow over it.


def render_depth_maps(gaussians: Gaussians, cameras: Sequence[Camera]) -> Iterator[DepthMap]:
    """Yield small maps whose confidence is the rendered alpha. Uncovered pixels get an inpainted depth."""
    cameras = [camera.scaled(min(RENDER_SIZE, max(camera.size))) for camera in cameras]
    for camera, rendering in zip(cameras, render_views(gaussians, cameras), strict=True):
        alpha = rendering.alpha.cpu()
        is_covered = (alpha > MAX_HOLE_ALPHA)[..., None]
        inverse_depth = (1 / rendering.depth.cpu()[..., None]).where(is_covered, 0)
        yield DepthMap.from_depth(camera, 1 / fill_smoothly(inverse_depth, is_covered.float())[..., 0], alpha)


def fill_holes(
    gaussians: Gaussians, views: Sequence[TrainingView], max_count: int, options: InitializationOptions
) -> Gaussians:
    """Return about `max_count` new Gaussians at most. Each view adds only what the views before it left uncovered."""
    added = gaussians[:0].to("cpu")
    added = replace(added, sh=added.sh[:, :1])
    depth_maps = render_depth_maps(gaussians, [view.camera for view in views])
    for view, depth_map in zip(track(views, len(views), "Filling holes"), depth_maps, strict=True):
        alpha = depth_map.confidence + next(render_views(added, [depth_map.camera])).alpha
        is_hole = (box_mean((alpha < MAX_HOLE_ALPHA).float(), 3) > 0.5) & view.to_view(max(depth_map.camera.size)).valid
        if is_hole.float().mean() < MIN_HOLE_FRACTION or not depth_map.confidence.any():
            continue
        photo = view.to_compensated_view()
        depth_map = replace(depth_map, confidence=is_hole.float())
        density = compute_density(photo, depth_map, options)
        count = min(int(density.sum()), (max_count - len(added.means)) // 2)
        if count > 0:
            added = concatenate([added, initialize_gaussians({0: photo}, {0: depth_map}, {0: density}, count, options)])
    return added
