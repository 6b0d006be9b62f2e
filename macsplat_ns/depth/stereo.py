"""Each view's depth, and where it was measured."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from macsplat_ns.geometry.cameras import Camera, pixel_centres
from macsplat_ns.geometry.epipolar import disparity_rate
from macsplat_ns.geometry.maps import box_mean, resize, sample_nearest
from macsplat_ns.geometry.views import View

if TYPE_CHECKING:
    from macsplat_ns.depth.search import ViewSearch

AGREEMENT = 2.0  # pixels between the two views' answers
LEAST_SURENESS = 0.1
CAMERA_STEPS = 8192  # to a radian or a baseline, so rounding moves a point by hundredths of a pixel


class StereoDepth(NamedTuple):
    inverse: Float[Tensor, "height width"]
    normals: Float[Tensor, "height width 3"]
    """In the camera's own frame, pointing away from it."""
    measured: Bool[Tensor, "height width"]
    """Where the photos match and the two views agree. Elsewhere, planes were continued."""
    cost: Float[Tensor, "height width"]
    """Of the match: 0 is perfect, about 0.5 a plain surface, and 1 chance."""
    spread: Float[Tensor, "height width"]
    """How far independent searches disagreed, in pixels of the other view."""


def estimate_depths(views: Sequence[View]) -> tuple[StereoDepth, ...]:
    """From nothing but the views, which are on the CPU and about one unit apart."""
    from macsplat_ns.depth.search import search_planes  # numba is slow to import

    found = dict(zip(search_planes([rounded(view) for view in views]), views, strict=True))
    return tuple(depth_of(own, view, {other: found[other] for other in own.neighbours}) for own, view in found.items())


def depth_of(search: "ViewSearch", view: View, neighbours: Mapping["ViewSearch", View]) -> StereoDepth:
    """The views have the size of the searches' grids."""

    def inverse_of(search: "ViewSearch") -> Float[Tensor, "_ _"]:
        farthest, nearest = search.restraint.bounds
        return torch.from_numpy(search.planes[..., 0].clip(farthest * search.far, nearest * search.near))

    inverse, speed = inverse_of(search), search.towards(search.neighbours[0]).speed
    slopes, sureness, mismatch = map(torch.from_numpy, (search.planes[..., 1:], search.sureness, search.mismatch))
    agreed = torch.stack([agree(view, other, inverse, inverse_of(theirs)) for theirs, other in neighbours.items()])
    measured = (box_mean(sureness, 5) > LEAST_SURENESS) & agreed.any(0)
    cost = box_mean(mismatch.square().clamp_max(1), 5)
    spread = resize(torch.from_numpy(search.spread * speed)[..., None], view.camera.size)[..., 0]
    return StereoDepth(inverse, normals(view.camera, inverse, slopes), measured, cost, spread)


def rounded(view: View) -> View:
    """The search magnifies the last digits of a camera, and those depend on the world's frame and units."""
    world_from_camera = (view.camera.world_from_camera * CAMERA_STEPS).round() / CAMERA_STEPS
    return view.posed(world_from_camera)


def normals(
    camera: Camera, inverse: Float[Tensor, "height width"], slopes: Float[Tensor, "height width 2"]
) -> Float[Tensor, "height width 3"]:
    """On a plane, inverse depth is the ray's dot product with the normal over the distance."""
    at_principal_point = inverse - (slopes * (pixel_centres(camera.size) - camera.principal_point)).sum(-1)
    return F.normalize(torch.cat([slopes * camera.focal, at_principal_point[..., None]], -1), dim=-1)


def agree(
    view: View, other: View, inverse: Float[Tensor, "height width"], other_inverse: Float[Tensor, "rows columns"]
) -> Bool[Tensor, "height width"]:
    pixels, depth = other.camera.project(view.camera.unproject(1 / inverse))
    speed = disparity_rate(other.camera, view.camera, other_inverse)
    gap = (sample_nearest(other_inverse, pixels) - 1 / depth).abs() * sample_nearest(speed, pixels)
    return (gap < AGREEMENT) & other.camera.contains(pixels, depth) & view.valid & sample_nearest(other.valid, pixels)
