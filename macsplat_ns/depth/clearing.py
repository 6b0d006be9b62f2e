"""A guess must not hide what another photo shows. Dropping it would spoil its own photo, so it moves along its ray."""

from collections.abc import Mapping
from dataclasses import replace

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from macsplat_ns.depth.depth_map import DepthMap
from macsplat_ns.geometry.cameras import Camera, baseline, midway
from macsplat_ns.geometry.maps import box_max, box_mean, resize, resize_mask, sample_bilinear, sample_nearest
from macsplat_ns.geometry.views import View
from macsplat_ns.geometry.visibility import DEPTH_TOLERANCE

SIDE = 160
OTHER_COLOUR, SPOILING_SHARE = 0.15, 0.3  # the share is of the cells around one
STRETCHES = (1.0, 1.1, 1.25, 1.5, 2.0, 3.0, 5.0, 0.85, 0.7, 0.55, 0.4, 0.3, 0.2)
MOVING_COST, NEARING_COST = 0.1, 0.2  # in photos that object: for each unit of log depth, and to come nearer
OWN_OBJECTION, FLOATING_OBJECTION, NEAREST = 0.8, 3.0, 3
REGION, LARGE = 7, 31  # cells along a side: that move together, and of a large thing


def stretches_that_clear(
    views: Mapping[int, View], depths: Mapping[int, DepthMap], skies: Mapping[int, Bool[Tensor, "_ _"]]
) -> dict[int, Float[Tensor, "_ _"]]:
    """For each photo, a coarse map of the factors on its depth to which the fewest other photos object.

    Only what was measured, or is sky, may object. Guesses that object to guesses do more harm than good.
    """
    witnesses, guesses, sure_points = {}, {}, {}
    for index, view in views.items():
        view = view.resized(size := view.camera.scaled(SIDE).size)
        is_sure = resize_mask(depths[index].verified, size)
        is_sure |= resize_mask(skies[index], size) if index in skies else False
        depth = 1 / resize(depths[index].inverse_depth[..., None], size)[..., 0]
        witnesses[index] = View(view.image, view.camera, view.valid & is_sure, depth)
        guesses[index], sure_points[index] = view.valid & ~is_sure, view.camera.unproject(depth)[view.valid & is_sure]
    stretches = {}
    for index, view in witnesses.items():
        others = [other for other in witnesses if other != index]
        nearest = _nearest_surface(view.camera, [sure_points[other] for other in others])
        stretches[index] = _best_stretches(view, guesses[index], [witnesses[other] for other in others], nearest)
    return stretches


def _best_stretches(
    view: View, is_guess: Bool[Tensor, "height width"], others: list[View], nearest: Float[Tensor, "height width"]
) -> Float[Tensor, "height width"]:
    assert view.depth is not None
    stretches, position = torch.tensor(STRETCHES), view.camera.position
    offsets = view.camera.unproject(view.depth) - position
    objections = torch.zeros(*view.camera.size, len(stretches))
    objections[is_guess, 0] = _objections(position + offsets[is_guess], view.image[is_guess], others)
    spoils = is_guess & (box_mean((objections[..., 0] > 0).float(), 5) > SPOILING_SHARE)
    points = position + offsets[spoils][:, None] * stretches[:, None]
    objections[spoils] = _objections(points, view.image[spoils][:, None], others)
    # Its own photo objects if it goes behind what the others are sure of.
    hidden_past = nearest[spoils] / view.depth[spoils]
    objections[spoils] += OWN_OBJECTION * (stretches > hidden_past[:, None])
    # Near its camera a point is out of every other photo, but would float in a view from between them.
    # That is right for a large thing, such as a tree beside one camera, and never for a scrap.
    is_large = box_mean((box_mean(spoils.float(), LARGE) > 0.5).float(), 2 * LARGE + 1) > 0
    could_float = ~is_large[spoils][:, None] & (stretches < 1)
    for other in sorted(others, key=lambda other: baseline(view.camera, other.camera))[:NEAREST]:
        between = midway(view.camera, other.camera)
        objections[spoils] += FLOATING_OBJECTION * (between.contains(*between.project(points)) & could_float)
    share = box_mean(spoils[..., None].float(), REGION).clamp_min(1e-3)
    costs = box_mean(objections * spoils[..., None], REGION) / share
    costs += MOVING_COST * stretches.log().abs() + NEARING_COST * (stretches < 1)
    return stretches[costs.argmin(-1)].where(box_mean(spoils.float(), 5) > 0, 1)  # with its fringe


def _nearest_surface(camera: Camera, clouds: list[Float[Tensor, "_ 3"]]) -> Float[Tensor, "height width"]:
    nearest, (pixels, depth) = torch.full(camera.size, torch.inf), camera.project(torch.cat(clouds))
    x, y = pixels[inside := camera.contains(pixels, depth)].long().unbind(1)
    nearest.view(-1).scatter_reduce_(0, y * camera.size[1] + x, depth[inside], "amin")
    return -box_max(-nearest, 3)


def stretched(depth: DepthMap, stretches: Float[Tensor, "_ _"]) -> DepthMap:
    factors = F.interpolate(stretches[None, None], depth.inverse_depth.shape)[0, 0].masked_fill(depth.verified, 1)
    return replace(depth, inverse_depth=depth.inverse_depth / factors)


def _objections(points: Float[Tensor, "*batch 3"], colours: Tensor, others: list[View]) -> Float[Tensor, "*batch"]:
    """How many photos show another colour behind each point."""
    count = torch.zeros(points.shape[:-1])
    for other in others:
        assert other.depth is not None
        pixels, depth = other.camera.project(points)
        is_before = other.camera.contains(pixels, depth) & sample_nearest(other.valid, pixels)
        is_before &= depth < (1 - DEPTH_TOLERANCE) * sample_nearest(other.depth, pixels)
        count += is_before & ((sample_bilinear(other.image, pixels) - colours).abs().mean(-1) > OTHER_COLOUR)
    return count
