"""The dense prediction transformer head (arXiv 2103.13413), from four token grids to a value for each pixel."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from macsplat_ns.network.mast3r.sizes import Sizes
from macsplat_ns.network.mast3r.winograd import Conv3x3

Hooks = tuple[Float[Tensor, "_ _ _"], ...]
"""One view's four grids of (rows, columns, channels): the encoder's, two from within the decoder, and its last."""
Map = Float[Tensor, "1 width rows columns"]


def upsampling() -> nn.Upsample:
    return nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True)


class ResidualUnit(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = Conv3x3(width, width)
        self.conv2 = Conv3x3(width, width)

    def forward(self, values: Map) -> Map:
        return values + self.conv2(F.relu(self.conv1(F.relu(values)), inplace=True))


class Refinement(nn.Module):
    """Adds one level to the result of the coarser ones, and doubles the resolution."""

    def __init__(self, width: int, is_coarsest: bool) -> None:
        super().__init__()
        if not is_coarsest:
            self.resConfUnit1 = ResidualUnit(width)
        self.resConfUnit2 = ResidualUnit(width)
        self.out_conv = nn.Conv2d(width, width, 1)
        self.upsample = upsampling()

    def forward(self, level: Map, coarser: Float[Tensor, "1 width _ _"] | None) -> Float[Tensor, "1 width _ _"]:
        if coarser is not None:
            # Halving an odd grid rounds up, so doubling it again overshoots.
            level = coarser[:, :, : level.shape[2], : level.shape[3]] + self.resConfUnit1(level)
        # A 1 x 1 convolution commutes with upsampling, and costs a quarter as much before it.
        return self.upsample(self.out_conv(self.resConfUnit2(level)))


class Dpt(nn.Module):
    def __init__(self, sizes: Sizes, channels: int) -> None:
        super().__init__()
        width, levels = sizes.dpt_width, sizes.level_widths
        hook_widths = (sizes.encoder_width, *[sizes.decoder_width] * 3)
        resamplers = (
            nn.ConvTranspose2d(levels[0], levels[0], 4, stride=4),
            nn.ConvTranspose2d(levels[1], levels[1], 2, stride=2),
            nn.Identity(),
            nn.Conv2d(levels[3], levels[3], 3, stride=2, padding=1),
        )
        self.act_postprocess = nn.ModuleList(
            nn.Sequential(nn.Conv2d(hook_width, level_width, 1), resampler)
            for hook_width, level_width, resampler in zip(hook_widths, levels, resamplers, strict=True)
        )
        self.scratch = nn.ModuleDict()
        for number, level_width in enumerate(levels, start=1):
            self.scratch[f"layer{number}_rn"] = Conv3x3(level_width, width, bias=False)
            self.scratch[f"refinenet{number}"] = Refinement(width, is_coarsest=number == 4)
        self.head = nn.Sequential(
            Conv3x3(width, width // 2),
            upsampling(),
            Conv3x3(width // 2, sizes.dpt_last_width),
            nn.ReLU(inplace=True),
            nn.Conv2d(sizes.dpt_last_width, channels, 1),
        )

    def forward(self, hooks: Hooks) -> Float[Tensor, "height width channels"]:
        refined = None
        # Points and scales are exponential in the output, which half precision would leave too coarse.
        with torch.autocast(hooks[0].device.type, enabled=False):
            for number in (4, 3, 2, 1):
                # Permuting leaves the channels last in memory, where convolutions are fastest.
                grid = hooks[number - 1][None].permute(0, 3, 1, 2).float()
                level = self.scratch[f"layer{number}_rn"](self.act_postprocess[number - 1](grid))
                refined = self.scratch[f"refinenet{number}"](level, refined)
            return self.head(refined)[0].permute(1, 2, 0)
