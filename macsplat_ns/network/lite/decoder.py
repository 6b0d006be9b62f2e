"""The lite method's Gaussian decoder: a small U-Net over the stereo cues, with the tokens at its coarsest level."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from macsplat_ns.geometry.gaussians import SH_CONSTANT, rotate_sh
from macsplat_ns.geometry.transforms import rotate_quats
from macsplat_ns.network.backbone import GaussianDecoder, RawGaussians, ViewGeometry
from macsplat_ns.network.gaussian_head import raw_offsets
from macsplat_ns.network.lite.features import COLOUR_CHANGES, CUE_COUNT, DESCRIPTOR_CHANNELS

WIDTHS = (24, 40, 64, 80)
OUTPUTS = (2, 1, 2, 1, 3, 4, 1, COLOUR_CHANGES)
# An untrained decoder gives discs on the surface that just close the gaps between pixels.
START_SCALES = (0.2, 0.2, 0.2)  # pixel widths
# Smaller discs would score a little better, behind the renderer's blur, and look like a sieve when enlarged.
LEAST_SCALES = (0.43, 0.43, 0.1)
MAX_STRETCH = 4.0


class StereoDecoder(GaussianDecoder):
    def __init__(self, sh_degree: int) -> None:
        super().__init__()
        self.stem = convolution(CUE_COUNT, WIDTHS[0], side=1)
        self.down = nn.ModuleList(
            nn.Sequential(convolution(fine, coarse, stride=2), convolution(coarse, coarse))
            for fine, coarse in pairwise(WIDTHS)
        )
        self.join = nn.Sequential(
            convolution(WIDTHS[-1] + CUE_COUNT, WIDTHS[-1], side=1), convolution(WIDTHS[-1], WIDTHS[-1], dilation=2)
        )
        self.narrow = nn.ModuleList(nn.Conv2d(coarse, fine, 1) for fine, coarse in pairwise(WIDTHS))
        self.up = nn.ModuleList(convolution(width, width) for width in WIDTHS[:-1])
        self.out = nn.Linear(WIDTHS[0] + CUE_COUNT, sum(OUTPUTS) + 3 * (sh_degree + 1) ** 2)
        self.out.weight.data *= 1e-3  # nearly zero, but gradients pass through it from the first step
        nn.init.zeros_(self.out.bias)

    def forward(self, index: int, geometry: ViewGeometry) -> RawGaussians:
        cues, guides, _, tokens = geometry.features
        levels = [self.stem(as_batch(cues))]
        for down in self.down:
            levels.append(down(levels[-1]))
        # The tokens' other channels are descriptors, which say where a point is and not what it is.
        features = self.join(torch.cat([levels.pop(), as_batch(tokens[..., DESCRIPTOR_CHANNELS:])], 1))
        for skip, narrow, up in reversed(list(zip(levels, self.narrow, self.up, strict=True))):
            features = up(skip + F.interpolate(narrow(features), skip.shape[-2:], mode="bilinear"))
        changes = self.out(torch.cat([features[0].permute(1, 2, 0), cues], -1))
        return from_pixel_terms(changes, guides, geometry)


def from_pixel_terms(
    changes: Float[Tensor, "height width channels"], guides: Float[Tensor, "height width 20"], geometry: ViewGeometry
) -> RawGaussians:
    """The decoder works along its own camera's rays and on the surface, in pixel widths, so one serves both views."""
    sideways, along_ray, smoothing, size, log_scales, turn, opacity, mix, sh = changes.split(
        [*OUTPUTS, changes.shape[-1] - sum(OUTPUTS)], -1
    )
    normals, to_smooth, colour_changes = guides.split([3, 2, 3 * COLOUR_CHANGES], -1)
    camera = geometry.camera_ref
    rays, depth = camera.rays(), camera.project(geometry.points_ref)[1][..., None]
    pixel_width = depth / camera.focal.mean()

    stretch = 1 / (normals * rays).sum(-1, keepdim=True).clamp(1 / MAX_STRETCH, 1.5)
    footprint = pixel_width * F.pad(stretch, (0, 2), value=1.0)
    scales = torch.hypot(
        bounded(size + 0.5 * log_scales, 4.0).exp() * depth.new_tensor(START_SCALES), depth.new_tensor(LEAST_SCALES)
    )
    farther = bounded(0.005 * along_ray.clamp(-5, 5).sinh(), 0.2) + (
        bounded(smoothing, 1.0) * bounded(to_smooth, 0.4)
    ).sum(-1, keepdim=True).clamp_min(-0.5)
    offsets = pixel_width * F.pad(bounded(sideways, 4.0), (0, 1)) + depth * farther * rays
    # Scaling ready-made changes, such as sharpening, is learned far sooner than the filters themselves.
    colour = (2 * mix[..., None] * colour_changes.unflatten(-1, (-1, 3))).sum(-2, keepdim=True)
    sh = 0.05 * sh.unflatten(-1, (-1, 3))
    sh = torch.cat([sh[..., :1, :] + colour / SH_CONSTANT, sh[..., 1:, :]], -2)
    return RawGaussians(
        offsets=raw_offsets(offsets @ camera.rotation.T),
        log_scales=(scales * footprint).log(),
        quats=rotate_quats(lying_on(normals) + 0.2 * turn, camera.rotation),
        sh_residual=rotate_sh(sh, camera.rotation),
        opacity_logits=2 * opacity[..., 0],
    )


def lying_on(normals: Float[Tensor, "*batch 3"]) -> Float[Tensor, "*batch 4"]:
    """The rotation that takes z to the normal, and x down the slope."""
    heading, tilt = torch.atan2(normals[..., 1], normals[..., 0]) / 2, normals[..., 2].clamp(-1, 1).acos() / 2
    cos, sin = heading.cos(), heading.sin()
    return torch.stack([cos * tilt.cos(), -sin * tilt.sin(), cos * tilt.sin(), sin * tilt.cos()], -1)


def bounded(values: Float[Tensor, "*shape"], limit: float) -> Float[Tensor, "*shape"]:
    """At this method's learning rate, offsets and scales run away unless held in."""
    return limit * (values / limit).tanh()


def convolution(inputs: int, outputs: int, side: int = 3, stride: int = 1, dilation: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, side, stride, side // 2 * dilation, dilation)
    nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(layer, nn.SiLU())


def as_batch(values: Float[Tensor, "height width channels"]) -> Float[Tensor, "1 channels height width"]:
    return values[None].permute(0, 3, 1, 2)
