"""Splatt3R's Gaussian decoder: a DPT for each view, and the meaning of its channels."""

import math

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from macsplat_ns.geometry.views import Pair
from macsplat_ns.network.backbone import GaussianDecoder, RawGaussians, ViewGeometry
from macsplat_ns.network.mast3r.dpt import Dpt
from macsplat_ns.network.mast3r.sizes import Sizes

# Splatt3R's (gain, bias) for the last layer of a new head, for each group of channels.
INITIAL_OUTPUTS = ((0.001, 0.001), (0.00003, -7.0), (1.0, 0.0), (1.0, 0.0), (1.0, -2.0))


def channel_groups(coefficients: int) -> list[int]:
    """Offsets, log scales, an xyzw quaternion, each colour's SH coefficients in turn, and the opacity logit."""
    return [3, 3, 4, 3 * coefficients, 1]


def count_coefficients(channels: int) -> int:
    return (channels - sum(channel_groups(0))) // 3


class Splatt3rDecoder(GaussianDecoder):
    def __init__(self, dpts: Pair[nn.Module]) -> None:
        """Each module takes its view's hooks and gives (height, width, channels), as `channel_groups` lists them."""
        super().__init__()
        self.dpts = nn.ModuleList(dpts)

    def forward(self, index: int, geometry: ViewGeometry) -> RawGaussians:
        return split_channels(self.dpts[index](geometry.features))


def split_channels(raw: Float[Tensor, "height width channels"]) -> RawGaussians:
    offsets, log_scales, xyzw, sh, opacity_logits = raw.split(channel_groups(count_coefficients(raw.shape[-1])), -1)
    return RawGaussians(
        offsets=offsets,
        log_scales=log_scales,
        quats=xyzw.roll(1, -1),
        sh_residual=sh.unflatten(-1, (3, -1)).mT,
        opacity_logits=opacity_logits[..., 0],
    )


def fresh_dpt(sizes: Sizes, coefficients: int) -> Dpt:
    """An untrained head, whose Gaussians start small, faint and on the backbone's points."""
    groups = channel_groups(coefficients)
    dpt = Dpt(sizes, sum(groups))
    weights, biases = (parameter.detach().split(groups) for parameter in dpt.head[-1].parameters())
    for weight, bias, (gain, initial_bias) in zip(weights, biases, INITIAL_OUTPUTS, strict=True):
        bound = gain * math.sqrt(6 / (sizes.dpt_last_width + len(weight)))
        weight.uniform_(-bound, bound)
        bias.fill_(initial_bias)
    return dpt


def with_coefficients(rows: Float[Tensor, "channels *rest"], coefficients: int) -> Float[Tensor, "new_channels *rest"]:
    """The last layer's weight or bias for another SH degree: further coefficients are zero, and surplus ones go."""
    *geometry, sh, opacity = rows.split(channel_groups(count_coefficients(len(rows))))
    by_colour = sh.unflatten(0, (3, -1)).movedim(1, -1)
    by_colour = F.pad(by_colour, (0, coefficients - by_colour.shape[-1]))
    return torch.cat([*geometry, by_colour.movedim(-1, 1).flatten(0, 1), opacity])
