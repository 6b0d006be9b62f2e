"""Nothing lies under the ground. Stereo rarely sees the ground itself, but it sees what stands on it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from macsplat_ns.depth.depth_map import DepthMap
from macsplat_ns.geometry.cameras import Camera
from macsplat_ns.geometry.gaussians import Gaussians
from macsplat_ns.geometry.maps import box_mean, sample_bilinear, sample_nearest
from macsplat_ns.geometry.views import View

FIRM_CONFIDENCE = 0.67
# Of the cells around one, the share that must be firm for it to set the ground's level, and to stay though it is lower.
SETS_LEVEL, STAYS = 0.9, 0.5
LOWEST = 0.995  # a quantile of the firm cells' heights, since a few are wrong
SLACK = 1.05  # the lowest measured point is usually a little above the ground
SWEEP_SIDE, SWEEP_SAMPLES = 240, 1500  # pixels, and cells of all the photos together
SWEEP_REACH, SWEEP_STEPS = (0.05, 0.05, 0.5), 7  # two tilts in radians, and the log of the cameras' height
# Gaps in colour: the cap, and what it counts as to be unseen, to stray by the whole reach and to bury all that is firm.
WORST_GAP, UNSEEN_GAP, STRAYING_GAP, BURYING_GAP = 0.15, 0.06, 0.003, 1.0


@dataclass(frozen=True)
class Ground:
    """One plane, or several to choose from."""

    down: Float[Tensor, "*batch 3"]
    level: Float[Tensor, "*batch"]
    """Its points' dot product with `down`."""

    def inverse_depth(self, camera: Camera, rays: Float[Tensor, "*cells 3"]) -> Float[Tensor, "..."]:
        """Negative above the horizon, and 0 for a camera that is under the ground."""
        clearance = self.level - self.down @ camera.position
        return rays @ camera.rotation.T @ self.down.movedim(-1, 0) / clearance.where(clearance > 0, torch.inf)

    def lifted(self, depth: DepthMap) -> DepthMap:
        """With the guesses that lie under it on it."""
        is_under, inverse = self.hides(depth)
        return replace(
            depth,
            inverse_depth=inverse.where(is_under, depth.inverse_depth),
            normals=(self.down @ depth.camera.rotation).where(is_under[..., None], depth.normals),
            verified=depth.verified & ~is_under,
        )

    def sunk(self, blobs: Gaussians) -> Gaussians:
        """Round Gaussians that would poke through it, as fog, lie wholly under it."""
        under, radii = blobs.means @ self.down - self.level, blobs.scales[:, 0]
        return replace(
            blobs, means=blobs.means + ((3 * radii - under).clamp_min(0) * (under > -radii))[:, None] * self.down
        )

    def hides(self, depth: DepthMap) -> tuple[Bool[Tensor, "height width"], Float[Tensor, "height width"]]:
        """Which guesses, and its own inverse depth."""
        inverse = self.inverse_depth(depth.camera, depth.camera.rays())
        return (depth.inverse_depth < inverse) & (_firmness(depth) < STAYS), inverse


def find_ground(
    views: Mapping[int, View],
    depths: Mapping[int, DepthMap],
    neighbours: Mapping[int, Sequence[int]],
    down: Float[Tensor, "3"],
) -> Ground | None:
    """At about the level of the lowest measured surface."""
    points = [d.compute_points()[_firmness(d) > SETS_LEVEL] for d in depths.values()]
    if not len(heights := (firm := torch.cat(points)) @ down):
        return None
    centre = torch.stack([view.camera.position for view in views.values()]).mean(0)
    clearance = SLACK * (heights.kthvalue(max(1, round(LOWEST * len(heights)))).values - centre @ down)
    if clearance <= 0:
        return None
    level_axes = torch.linalg.svd(down[None]).Vh[1:]

    def moved(by: Float[Tensor, "*batch 3"]) -> Ground:
        tilted = F.normalize(down + by[..., :2] @ level_axes, dim=-1)
        return Ground(tilted, tilted @ centre + clearance * by[..., 2].exp())

    best, reach, rays = torch.zeros(3), torch.tensor(SWEEP_REACH), {}
    for index, depth in depths.items():
        hidden = depth.camera.rays()[moved(best).hides(depth)[0]]
        if len(hidden):
            rays[index] = hidden
    stride = sum(map(len, rays.values())) // SWEEP_SAMPLES + 1
    rays = {index: found[::stride] for index, found in rays.items()}
    firm = firm[:: len(firm) // (4 * SWEEP_SAMPLES) + 1]
    small = {index: view.resized(view.camera.scaled(SWEEP_SIDE).size) for index, view in views.items()}
    # Real ground slopes, and its markings are too far apart from photo to photo for windows to find them.
    steps = torch.cartesian_prod(*[torch.linspace(-1, 1, SWEEP_STEPS)] * 3)
    for fineness in (1, 2, 4, 8) if rays else ():
        grounds = moved(tried := best + steps * reach / fineness)
        gaps = torch.cat([_colour_gaps(grounds, small[i], rays[i], small[j]) for i in rays for j in neighbours[i]])
        buried = (firm @ grounds.down.T - grounds.level > (SLACK - 1) * clearance).float().mean(0)
        best = tried[(gaps.mean(0) + BURYING_GAP * buried + STRAYING_GAP * (tried / reach).square().sum(1)).argmin()]
    return moved(best)


def _colour_gaps(
    grounds: Ground, view: View, rays: Float[Tensor, "cells 3"], other: View
) -> Float[Tensor, "cells grounds"]:
    camera, inverse = view.camera, grounds.inverse_depth(view.camera, rays)
    own = sample_bilinear(view.image, rays[:, :2] * camera.focal + camera.principal_point)
    points = camera.position + (rays @ camera.rotation.T)[:, None] / inverse.clamp_min(1e-6)[..., None]
    pixels, depth = other.camera.project(points)
    gaps = (sample_bilinear(other.image, pixels) - own[:, None]).abs().mean(-1).clamp_max(WORST_GAP)
    gaps = gaps.where(other.camera.contains(pixels, depth) & sample_nearest(other.valid, pixels), UNSEEN_GAP)
    return gaps.where(inverse > 0, WORST_GAP)


def _firmness(depth: DepthMap) -> Float[Tensor, "height width"]:
    return box_mean((depth.verified & (depth.confidence > FIRM_CONFIDENCE)).float(), 9)
