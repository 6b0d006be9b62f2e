"""Reciprocal matching against the authors' matcher."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.measuring import DEVICE, Bench, Timing, isolated, timed
from benchmarks.peers import use_peers
from benchmarks.table import Claim, Line, faster
from macsplat_ns.geometry.cameras import pixel_centres
from macsplat_ns.geometry.maps import resize, sample_bilinear
from macsplat_ns.geometry.neighbours import SEED_SPACING, reciprocal_neighbours
from macsplat_ns.network.mast3r.network import DESCRIPTOR_LENGTH


def matching(bench: Bench) -> Iterator[Line]:
    side = 128 if bench.small else 512
    ours, theirs = isolated(_ours, side), isolated(_authors, side)
    yield Line(
        f"Reciprocal matching, {side} px, against the authors'",
        ours,
        theirs,
        cpu_target=faster(ours, theirs, 4),
        agreement=Claim(
            f"{len(ours.output)} and {len(theirs.output)} matches, compared one by one",
            np.array_equal(ours.output, theirs.output),
        ),
    )


def _descriptors(side: int) -> list[Tensor]:
    """A smooth field and a noisy, warped copy. They are rounded so that every dot product is exact in float32."""
    first = resize(torch.randn(side // 8, side // 8, DESCRIPTOR_LENGTH), (side, side))
    pixels = pixel_centres((side, side))
    second = sample_bilinear(first, 0.9 * pixels + 0.04 * side * (1 + (6 * pixels.flip(-1) / side).sin()))
    noisy = (each + 0.05 * torch.randn_like(each) for each in (first, second))
    return [((2048 * F.normalize(each, dim=-1)).round() / 2048).contiguous().to(DEVICE) for each in noisy]


def _ours(side: int) -> Timing:
    first, second = _descriptors(side)
    return timed(lambda: reciprocal_neighbours(first, second), 1, keep=lambda xy: torch.cat(xy, 1).cpu().numpy())


def _authors(side: int) -> Timing:
    use_peers()
    from mast3r.fast_nn import fast_reciprocal_NNs

    first, second = _descriptors(side)
    options = {"device": DEVICE, "dist": "dot", "block_size": 2**13}
    return timed(lambda: fast_reciprocal_NNs(first, second, SEED_SPACING, **options), 1, keep=np.hstack)
