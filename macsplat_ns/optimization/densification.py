"""Adaptive density control: prune faint Gaussians, and split those with the largest error along their longest axis."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from macsplat_ns.geometry.gaussians import Gaussians
from macsplat_ns.optimization.kernels import ERROR_SUM, PIXEL_SIZE, VIEW_COUNT
from macsplat_ns.optimization.options import OptimizationOptions
from macsplat_ns.optimization.state import OptimizerState
from macsplat_ns.render.tables import GROUP_SIZE, MEAN, OPACITY, QUATERNION, SCALE

# Each child lies this many standard deviations from its parent's mean, and has this fraction of its scale there.
CHILD_OFFSET = 0.65
CHILD_SCALE = 0.7
CHILD_OPACITY = 0.8  # of its parent's, since the two overlap


def densify_gaussians(state: OptimizerState, target_count: int, options: OptimizationOptions) -> OptimizerState:
    """Return a state with at most `target_count` Gaussians, unless more than that survive pruning.

    Children stay beside their parent in the table, so that each group of it stays compact in space.
    """
    metadata = state.metadata
    is_kept = (state.attributes[:, OPACITY] >= options.prune_opacity).flatten()
    sizes = (state.attributes[:, SCALE:QUATERNION].amax(1) / metadata[:, PIXEL_SIZE]).flatten()
    errors = (metadata[:, ERROR_SUM] / metadata[:, VIEW_COUNT].clamp_min(1)).flatten()
    scores = errors.where(is_kept & (sizes * CHILD_SCALE > options.min_scale), 0)
    split_count = min(target_count - int(is_kept.sum()), int(scores.count_nonzero()))
    copy_counts = is_kept.long()
    copy_counts[scores.topk(max(split_count, 0), sorted=False).indices] = 2

    state = state.select_gaussians(torch.repeat_interleave(copy_counts))
    state.metadata[:, [ERROR_SUM, VIEW_COUNT]] = 0
    second_children = copy_counts.cumsum(0)[copy_counts == 2] - 1
    groups = second_children // GROUP_SIZE
    geometry = state.attributes[groups, MEAN : OPACITY + 1, second_children % GROUP_SIZE]
    longest_scales, axis_indices = geometry[:, SCALE:QUATERNION].max(1, keepdim=True)
    axes = torch.zeros_like(geometry[:, :3]).scatter_(1, axis_indices, 1.0)
    offsets = _rotate_vectors(geometry[:, QUATERNION:OPACITY], axes) * (CHILD_OFFSET * longest_scales)
    geometry[:, SCALE:QUATERNION] *= 1 + (CHILD_SCALE - 1) * axes
    geometry[:, OPACITY] *= CHILD_OPACITY
    for children, sign in ((second_children - 1, -1), (second_children, 1)):
        groups = children // GROUP_SIZE
        lanes = children % GROUP_SIZE
        state.attributes[groups, MEAN : OPACITY + 1, lanes] = geometry + F.pad(sign * offsets, (0, OPACITY + 1 - SCALE))
    return state


def _rotate_vectors(quats: Float[Tensor, "count 4"], vectors: Float[Tensor, "count 3"]) -> Float[Tensor, "count 3"]:
    w, xyz = F.normalize(quats, dim=1).tensor_split([1], 1)
    return vectors + 2 * torch.linalg.cross(xyz, w * vectors + torch.linalg.cross(xyz, vectors))


def subsample_gaussians(gaussians: Gaussians, max_count: int) -> Gaussians:
    """Return at most `max_count` of the Gaussians, evenly spaced in the list and enlarged to cover the same area."""
    count = len(gaussians.means)
    if count <= max_count:
        return gaussians
    kept = gaussians[torch.arange(max_count, device=gaussians.means.device) * count // max(max_count, 1)]
    return replace(kept, scales=kept.scales * math.sqrt(count / max(max_count, 1)))
