"""The optional correspondence loss: InfoNCE on the fused descriptors, over true matches."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from macsplat_ns.geometry.cameras import pixel_centres
from macsplat_ns.geometry.maps import sample_bilinear
from macsplat_ns.geometry.views import Pair, View
from macsplat_ns.geometry.visibility import sees
from macsplat_ns.network.backbone import Descriptors

TEMPERATURE = 0.07
STRIDE = 8


def correspondence_loss(descriptors: Pair[Descriptors], views: Pair[View]) -> Float[Tensor, ""]:
    """Zero for a pair without true depth, which has no true matches."""
    first, second = (
        F.normalize(sample_bilinear(described.vectors, pixels), dim=-1)
        for described, pixels in zip(descriptors, true_matches(views), strict=True)
    )
    logits = first @ second.T / TEMPERATURE
    both_ways = logits.log_softmax(0).trace() + logits.log_softmax(1).trace()
    return -both_ways / (2 * max(len(logits), 1))


def true_matches(views: Pair[View]) -> Float[Tensor, "2 matches 2"]:
    first, second = views
    if first.depth is None or second.depth is None:
        return first.image.new_zeros(2, 0, 2)
    points_world = first.camera.unproject(first.depth)
    shared = first.valid & (first.depth > 0) & sees(second.camera, second.depth * second.valid, points_world)
    pixels = torch.stack([pixel_centres(first.camera.size, shared.device), second.camera.project(points_world)[0]])
    return pixels[:, ::STRIDE, ::STRIDE][:, shared[::STRIDE, ::STRIDE]]
