"""The Gaussian head: one Gaussian for each pixel, placed near the backbone's point."""

import math

import torch
from jaxtyping import Float
from torch import Tensor

from macsplat_ns.geometry.gaussians import Gaussians, sh_from_colour
from macsplat_ns.network.backbone import RawGaussians

MAX_SCALE = 0.5
OFFSET_SLOPE = math.exp(-6)


def activate_offsets(raw: Float[Tensor, "*batch 3"]) -> Float[Tensor, "*batch 3"]:
    """Splatt3R's activation: millimetres near zero, and exponentially more further out."""
    # Bounding the length below, not the divisor alone, keeps the true slope at exactly zero.
    length = raw.norm(dim=-1, keepdim=True).clamp_min(1e-8)
    return raw * (OFFSET_SLOPE * torch.expm1(length) / length)


def raw_offsets(offsets: Float[Tensor, "*batch 3"]) -> Float[Tensor, "*batch 3"]:
    """The inverse of `activate_offsets`."""
    length = offsets.norm(dim=-1, keepdim=True).clamp_min(1e-10)
    return offsets * (torch.log1p(length / OFFSET_SLOPE) / length)


def place_gaussians(
    raw: RawGaussians,
    points_ref: Float[Tensor, "height width 3"],
    image: Float[Tensor, "height width 3"],
    max_scale: float = MAX_SCALE,
) -> Gaussians:
    own_colour = sh_from_colour(image)[..., None, :]
    return Gaussians(
        means=points_ref + activate_offsets(raw.offsets),
        scales=raw.log_scales.clamp_max(math.log(max_scale)).exp(),
        quats=raw.quats / (raw.quats.norm(dim=-1, keepdim=True) + 1e-8),
        opacities=raw.opacity_logits.sigmoid(),
        sh=torch.cat([raw.sh_residual[..., :1, :] + own_colour, raw.sh_residual[..., 1:, :]], -2),
    )
