"""The ground, the sky and the blurred layers behind the surfaces: what a scene is taken to have around it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from macsplat_ns.depth.clearing import stretched, stretches_that_clear
from macsplat_ns.depth.depth_map import DepthMap
from macsplat_ns.depth.ground import find_ground
from macsplat_ns.depth.sky import find_skies, with_sky_far
from macsplat_ns.geometry.gaussians import Gaussians, concatenate
from macsplat_ns.geometry.maps import box_mean, resize_mask
from macsplat_ns.geometry.views import View
from macsplat_ns.network.backdrop import backdrop, hidden_background, sky_dome
from macsplat_ns.optimization.views import TrainingView
from macsplat_ns.reconstruction.capture import evenly
from macsplat_ns.reconstruction.hole_filling import render_depth_maps
from macsplat_ns.sfm.verticals import down_from_cameras

MAX_BACKDROP_VIEWS = 8
VISIBLE_RADIUS = 2.5  # of a blob, in standard deviations
RADIUS_LEVELS = 7
BACKDROP_REACH = 1.3  # farther back, it would stain the background with the subject's colour
DOME_SHARE = 0.2  # of the dome's radius. That share reaches a little past the farthest measured surface.


class Surroundings:
    def __init__(
        self,
        views: Mapping[int, View],
        depths: Mapping[int, DepthMap],
        neighbours: Mapping[int, Sequence[int]],
        axes: Float[Tensor, "axes 3"],
        clears_free_space: bool = True,
    ) -> None:
        # How the cameras were held is enough for a horizon, but not for a plane that is seen edge-on.
        self.down = axes[0] if len(axes) else down_from_cameras([view.camera for view in views.values()])
        self.ground = find_ground(views, depths, neighbours, self.down) if len(axes) else None
        self.skies = find_skies(views, self.down)
        self.stretches = {index: torch.ones(1, 1) for index in views}
        if clears_free_space:
            self.stretches = stretches_that_clear(views, self.around(depths), self.skies)

    def around(self, depths: Mapping[int, DepthMap]) -> dict[int, DepthMap]:
        """With the sky far away, and no guess under the ground or before what another photo is sure of."""
        return {
            index: self._under_sky(index, stretched(self._on_ground(depth), self.stretches[index]))
            for index, depth in depths.items()
        }

    def _on_ground(self, depth: DepthMap) -> DepthMap:
        return depth if self.ground is None else self.ground.lifted(depth)

    def _under_sky(self, index: int, depth: DepthMap) -> DepthMap:
        return with_sky_far(depth, self.skies[index]) if index in self.skies else depth

    def create_backdrop(
        self, gaussians: Gaussians, views: Mapping[int, TrainingView], reference_indices: Sequence[int]
    ) -> Gaussians:
        """Return blurred layers that continue the surfaces of `gaussians` where none of the `views` sees them."""
        cameras = [view.camera for view in views.values()]
        depth_maps = dict(zip(views, render_depth_maps(gaussians, cameras), strict=True))
        surfaces = {}
        for index in evenly(reference_indices, MAX_BACKDROP_VIEWS):
            view = views[index].to_compensated_view(max(depth_maps[index].camera.size))
            surfaces[index] = replace(view, depth=1 / depth_maps[index].inverse_depth)
        layers = concatenate(self._create_layers(surfaces))
        for depth_map in depth_maps.values():
            layers = layers[~_find_exposed(layers, depth_map)]
        return replace(layers, sh=F.pad(layers.sh, (0, 0, 0, gaussians.sh.shape[1] - 1)))

    def _create_layers(self, surfaces: Mapping[int, View]) -> tuple[Gaussians, ...]:
        parts = backdrop([*surfaces.values()], 1, BACKDROP_REACH) + hidden_background([*surfaces.values()])
        if self.ground is not None:
            parts = tuple(map(self.ground.sunk, parts))
        skies = []
        for index in sorted(self.skies.keys() & surfaces.keys()):
            view = surfaces[index]
            is_all_sky = box_mean(resize_mask(self.skies[index], view.camera.size).float(), 3) == 1
            skies.append(replace(view, valid=view.valid & is_all_sky))
        if not any(view.valid.any() for view in skies):
            return parts
        dome, centre = sky_dome(skies, self.down), torch.stack([view.camera.position for view in skies]).mean(0)

        def is_on_sky(blobs: Gaussians) -> Bool[Tensor, " count"]:
            """There, a blur of roofs or branches would be a smudge."""
            offsets = blobs.means - centre
            return (offsets @ self.down < 0) & (offsets.norm(dim=1) > DOME_SHARE * (dome.means[0] - centre).norm())

        return *(part[~is_on_sky(part)] for part in parts), dome


def _find_exposed(blobs: Gaussians, depth_map: DepthMap) -> Bool[Tensor, " count"]:
    """Return which of the isotropic `blobs` would be drawn over some surface that `depth_map` shows."""
    camera = depth_map.camera
    pixels, depth = camera.project(blobs.means)
    radii = VISIBLE_RADIUS * blobs.scales[:, 0] * camera.focal.mean() / depth
    nearest_pixels = pixels.clamp(torch.zeros(2), torch.tensor(camera.size[::-1]) - 1.0)
    is_in_view = (depth > 0) & ((pixels - nearest_pixels).norm(dim=1) < radii)
    # Level k holds the farthest depth within 2 ** k pixels.
    surface_depth = (1 / depth_map.inverse_depth).numpy()
    kernels = [np.ones((2 ** (level + 1) + 1,) * 2, np.uint8) for level in range(RADIUS_LEVELS)]
    farthest = torch.from_numpy(np.stack([cv2.dilate(surface_depth, kernel) for kernel in kernels]))
    levels = radii.clamp_min(1).log2().round().clamp_max(RADIUS_LEVELS - 1).long()
    x, y = nearest_pixels.long().unbind(1)
    return is_in_view & (depth < farthest[levels, y, x])
