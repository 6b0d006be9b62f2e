"""A small network that mends stereo's depth where the photos did not decide it.

It works on a lattice of cells. Each cell attends to the cells that seem to be well measured parts of its own surface,
wherever in the photo they are, and fits a plane to them. A gate then chooses among stereo's depth, a few such planes
and a free guess, knowing what the other photo says of each.
"""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int, Shaped
from torch import Tensor, nn

from macsplat_ns.depth.stereo import StereoDepth, normals
from macsplat_ns.geometry.cameras import pixel_centres
from macsplat_ns.geometry.epipolar import camera_transfer, disparity_rate
from macsplat_ns.geometry.maps import resize, sample_bilinear
from macsplat_ns.geometry.views import Pair, View
from macsplat_ns.network.lite.decoder import as_batch, convolution
from macsplat_ns.network.lite.features import CUE_COUNT, describe_pixels

LATTICE_SIDE = 96
USUAL_SIDE = 256  # errors are in pixels of a photo of this size
WIDTHS = (24, 32, 48, 64, 64)
CELL_WIDTH, GATE_WIDTH, LIKENESS_WIDTH = 48, 24, 12
SOURCES_SIDE = 28  # the cells that can be attended to
START_REACHES = (0.07, 0.2, 0.6)  # of each plane's attention, in halves of the photo's long side
PLANE_COUNT = len(START_REACHES)
CHOICE_COUNT = PLANE_COUNT + 2
EVIDENCE_COUNT = 9
FARTHEST = 12  # times the median depth
DOUBTFUL, DOUBTFUL_FARTHEST, CALMING_SIDE = 2.0, 0.85, 5  # in pixels, of stereo's least inverse depth, and in cells


class Choices(NamedTuple):
    """For each of some cells. The first choice is stereo's own."""

    planes: Float[Tensor, "cells choices 3"]
    """Inverse depth, and its change to the next column and to the next row of the lattice."""
    weights: Float[Tensor, "cells choices"]
    doubt: Float[Tensor, " cells"]
    """The expected log(1 + error) of their blend."""

    @property
    def inverse(self) -> Float[Tensor, " cells"]:
        return (self.planes[..., 0] * self.weights).sum(-1)


class DepthMender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = convolution(CUE_COUNT + 10, WIDTHS[0], side=1)
        self.down = nn.ModuleList(convolution(fine, coarse, stride=2) for fine, coarse in pairwise(WIDTHS))
        self.across = nn.ModuleList(convolution(width, width) for width in WIDTHS[1:])
        self.narrow = nn.ModuleList(nn.Conv2d(coarse, fine, 1) for fine, coarse in pairwise(WIDTHS[1:]))
        self.up = nn.ModuleList(convolution(width, width) for width in WIDTHS[1:-1])
        self.cell = nn.Sequential(nn.Linear(WIDTHS[0] + WIDTHS[1], CELL_WIDTH), nn.SiLU())
        # For each plane: a cell's likeness, its worth as a source, its reach, and its dislike of slopes.
        self.attention = nn.Linear(CELL_WIDTH + 4, PLANE_COUNT * (LIKENESS_WIDTH + 3))
        self.guess = nn.Linear(CELL_WIDTH, 1)
        self.prejudice = nn.Linear(CELL_WIDTH, CHOICE_COUNT * GATE_WIDTH)
        self.evidence = nn.Linear(EVIDENCE_COUNT, GATE_WIDTH)
        self.gate = nn.Linear(GATE_WIDTH, 2)

    def forward(self, views: Pair[View], depths: Pair[StereoDepth], cells: Int[Tensor, " cells"]) -> Choices:
        """For the first view, which is on the lattice like the second. `cells` counts in row-major order."""
        view, own = views[0], depths[0]
        size, half_side = view.camera.size, max(view.camera.size) / 2
        # Relief is an affine function of inverse depth, so a plane is still a plane.
        median, speed = own.inverse.median(), error_rate(views, own.inverse)
        unit = (own.inverse - median).abs().mean() + 0.02 * median
        relief = ((own.inverse - median) / unit)[..., None]
        places = (pixel_centres(size, cells.device) - relief.new_tensor(size[::-1]) / 2) / half_side
        overall = torch.stack([unit / median * 4, unit * speed / 16, half_side / view.camera.focal.mean() * 2]).log()
        cues = describe_pixels(views, depths)[0]
        extras = [relief.asinh(), places, own.normals, view.valid[..., None], overall.expand(*size, 3)]
        fine, coarse = self.encode(torch.cat([cues, *extras], -1))
        plain = torch.cat([places, relief, own.measured[..., None], 4 * view.image - 2], -1).flatten(0, 1)

        def read(cells: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            facts = plain[cells]
            context = sample_bilinear(coarse, (facts[:, :2] * half_side + facts.new_tensor(size[::-1]) / 2) / 2)
            features = self.cell(torch.cat([fine.flatten(0, 1).index_select(0, cells), context], -1))
            terms = self.attention(torch.cat([features, facts[:, 2:3].asinh(), facts[:, 4:]], -1))
            return features, facts[:, :4], terms.unflatten(-1, (PLANE_COUNT, -1)).transpose(0, 1)

        sources = picked(torch.arange(len(plain)).view(size), view.camera.scaled(SOURCES_SIDE).size)
        features, facts, terms = read(cells)
        fitted, quality = fit_planes(facts[:, :2], terms, *read(sources.flatten().to(cells.device))[1:])
        level = F.pad(torch.stack([facts[:, 2:3], self.guess(features).clamp(-4, 4).sinh()], 1), (0, 2))
        in_relief = torch.cat([level, fitted], 1)
        inverse = (median + unit * in_relief[..., :1]).clamp(
            (median / FARTHEST).minimum(own.inverse.min()), 1.5 * own.inverse.max()
        )

        with torch.no_grad():
            change = (inverse - inverse[:, :1]) * speed
            shape = [change.asinh() / 2, change.abs().log1p() / 2, in_relief[..., :1].asinh()]
            evidence = [*shape, F.pad(quality, (0, 0, 2, 0)), seen_by_other(views, depths[1], cells, inverse)]
        hidden = self.prejudice(features).unflatten(-1, (CHOICE_COUNT, -1)) + self.evidence(torch.cat(evidence, -1))
        logits, doubts = self.gate(F.silu(hidden)).unbind(-1)
        weights = (4 * logits).softmax(-1)
        planes = torch.cat([inverse, in_relief[..., 1:] * unit / half_side], -1)
        return Choices(planes, weights, F.softplus(4 * (weights.detach() * doubts).sum(-1)))

    def encode(
        self, cues: Float[Tensor, "rows columns cues"]
    ) -> tuple[Float[Tensor, "rows columns _"], Float[Tensor, "_ _ _"]]:
        """Each cell's own features, and at half the size those of a U-Net that sees the whole photo."""
        levels = [self.stem(as_batch(cues))]
        for down, across in zip(self.down, self.across, strict=True):
            smaller = down(levels[-1])
            levels.append(smaller + across(smaller))
        features = levels.pop()
        for skip, narrow, up in reversed(list(zip(levels[1:], self.narrow, self.up, strict=True))):
            features = skip + F.interpolate(narrow(features), skip.shape[-2:], mode="bilinear")
            features = features + up(features)
        return levels[0][0].permute(1, 2, 0), features[0].permute(1, 2, 0)

    @torch.no_grad()
    def mend(self, views: Pair[View], depths: Pair[StereoDepth]) -> StereoDepth:
        """The first view's depth at its own size. Only guesses change, and `spread` becomes the expected error."""
        (view, own), (small, small_depths) = (views[0], depths[0]), pair_on_lattice(views, depths)
        size, lattice = view.camera.size, small[0].camera.size
        choices = self(small, small_depths, torch.arange(lattice[0] * lattice[1], device=own.inverse.device))
        others = (choices.planes * choices.weights[..., None])[:, 1:].sum(1)
        centres = pixel_centres(lattice, others.device).flatten(0, 1)
        cells = torch.cat([others, centres, choices.weights[:, :1], choices.doubt[:, None]], -1).unflatten(0, lattice)
        inverse, slopes, centres, kept, doubt = picked(cells, size).split([1, 2, 2, 1, 1], -1)
        shrink = inverse.new_tensor([lattice[1] / size[1], lattice[0] / size[0]])
        inverse = inverse + (slopes * (pixel_centres(size, inverse.device) * shrink - centres)).sum(-1, keepdim=True)
        facing = normals(view.camera, inverse[..., 0], slopes * shrink)
        inverse = (inverse[..., 0] + kept[..., 0] * own.inverse).clamp_min(0.5 * choices.planes[..., 0].min())
        # On real photos its doubtful guesses are speckled and too far, so they are calmed and held near stereo's range.
        error = doubt[..., 0].expm1()
        farthest = DOUBTFUL_FARTHEST * small_depths[0].inverse.quantile(0.02)
        padded = F.pad(choices.inverse.view(1, *lattice), [CALMING_SIDE // 2] * 4, mode="replicate")
        calm = F.unfold(padded, CALMING_SIDE).median(0).values.view(*lattice, 1)
        inverse = inverse.where(error < DOUBTFUL, resize(calm, size)[..., 0].maximum(farthest))
        return own._replace(
            inverse=own.inverse.where(own.measured, inverse),
            normals=own.normals.where(own.measured[..., None], F.normalize(facing.lerp(own.normals, kept), dim=-1)),
            spread=error * max(size) / USUAL_SIDE,
        )


def fit_planes(
    places: Float[Tensor, "cells 2"],
    terms: Float[Tensor, "planes cells terms"],
    source_facts: Float[Tensor, "sources 4"],
    source_terms: Float[Tensor, "planes sources terms"],
) -> tuple[Float[Tensor, "cells planes 3"], Float[Tensor, "cells planes 2"]]:
    """Planes by weighted least squares, and how well each fits and was measured.

    A source's facts are its place, its relief and whether it was measured. Its weight falls with its squared distance
    in place and in likeness, which expands to a dot product, so one attention gives all the moments.
    """
    likeness, _, reach, flatness = terms.split([LIKENESS_WIDTH, 1, 1, 1], -1)
    their_likeness, worth, _, _ = source_terms.split([LIKENESS_WIDTH, 1, 1, 1], -1)
    x, y, z, measured = source_facts.T
    falloff = reach.clamp(-3, 3).exp() / (2 * reach.new_tensor(START_REACHES)[:, None, None] ** 2)
    queries = torch.cat([2 * likeness, 2 * falloff * places, -falloff, torch.ones_like(falloff)], -1)
    bias = 2 * (worth + measured[:, None]) - their_likeness.square().sum(-1, keepdim=True)
    keys = torch.cat([their_likeness, torch.stack([x, y, x * x + y * y], -1).expand(len(bias), -1, -1), bias], -1)
    values = torch.stack([x, y, z, x * x, x * y, y * y, x * z, y * z, z * z, measured], -1)
    values = F.pad(values, (0, keys.shape[-1] - values.shape[-1])).repeat(len(keys), 1, 1)  # for the fused kernel
    moments = F.scaled_dot_product_attention(queries[None], keys[None], values[None], scale=1.0)[0]

    x, y, z, xx, xy, yy, xz, yz, zz, measured = moments[..., :10].permute(2, 0, 1).contiguous()
    ridge = 1e-4 + 1e-3 * flatness[..., 0].clamp(-4, 6).exp()
    xx, xy, yy, xz, yz = xx - x * x + ridge, xy - x * y, yy - y * y + ridge, xz - x * z, yz - y * z
    determinant = (xx * yy - xy * xy).clamp_min(1e-8)
    across, down = (yy * xz - xy * yz) / determinant, (xx * yz - xy * xz) / determinant
    here = z + across * (places[:, 0] - x) + down * (places[:, 1] - y)
    misfit = (zz - z * z - across * xz - down * yz).clamp_min(1e-4).log() / 4 + 1
    return torch.stack([here, across, down], -1).transpose(0, 1), torch.stack([misfit, measured], -1).transpose(0, 1)


def seen_by_other(
    views: Pair[View], theirs: StereoDepth, cells: Int[Tensor, " cells"], inverse: Float[Tensor, "cells choices 1"]
) -> Float[Tensor, "cells choices 4"]:
    """Whether each point is inside the other photo, its gap in colour, and how far in front of the surface there."""
    view, other = views
    transfer, centres = camera_transfer(view.camera, other.camera), pixel_centres(view.camera.size, cells.device)
    at_infinity = centres.flatten(0, 1)[cells] @ transfer[:, :2].T + transfer[:, 2]
    moved = at_infinity[:, None] + inverse * transfer[:, 3]
    pixels = moved[..., :2] / moved[..., 2:].clamp_min(1e-6)
    inside = other.camera.contains(pixels, moved[..., 2])
    there = sample_bilinear(torch.dstack([other.image, theirs.inverse, theirs.measured]), pixels)
    gap = (there[..., :3] - view.image.flatten(0, 1)[cells, None]).abs().mean(-1)
    in_front = (10 * (1 - there[..., 3] * moved[..., 2] / inverse[..., 0])).tanh()
    found = [torch.ones_like(gap), 2 * (6 * gap).tanh(), in_front, in_front.relu() * 2 * there[..., 4]]
    return torch.stack(found, -1) * inside[..., None]


def error_rate(views: Pair[View], inverse: Float[Tensor, "height width"]) -> Float[Tensor, ""]:
    """How many pixels a typical point moves in the other photo, at the usual size, for each unit of inverse depth."""
    own, other = views[0].camera.scaled(8), views[1].camera.scaled(USUAL_SIDE)
    return disparity_rate(own, other, inverse.median().expand(own.size)).median().clamp(1e-3, 1e6)


def pair_on_lattice(views: Pair[View], depths: Pair[StereoDepth]) -> tuple[Pair[View], Pair[StereoDepth]]:
    (view, own), (other, theirs) = map(on_lattice, views, depths)
    return (view, other), (own, theirs)


def on_lattice(view: View, depth: StereoDepth) -> tuple[View, StereoDepth]:
    """Depths are picked and not averaged, so that none lies between two surfaces."""
    size = view.camera.scaled(LATTICE_SIDE).size
    small = replace(view.resized(size), depth=None if view.depth is None else picked(view.depth, size))
    depth = depth._replace(spread=depth.spread * USUAL_SIDE / max(view.camera.size))
    return small, StereoDepth(*(picked(values, size) for values in depth))


def picked(values: Shaped[Tensor, "height width *channels"], size: tuple[int, int]) -> Shaped[Tensor, "_ _ *channels"]:
    """At each new pixel's centre."""
    for axis, side in enumerate(size):
        places = (torch.arange(side, device=values.device) + 0.5) * values.shape[axis] / side
        values = values.index_select(axis, places.long())
    return values
