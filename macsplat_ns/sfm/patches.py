"""Dense matches to a fraction of a pixel, grown from sparse ones."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from macsplat_ns.geometry.camera_rows import CENTRE, LOG_FOCAL, TwoRows, axial_terms
from macsplat_ns.geometry.epipolar import epipolar_lines
from macsplat_ns.geometry.views import Pair
from macsplat_ns.sfm.features import Matches, join
from macsplat_ns.sfm.images import SfmImage

EPIPOLAR_BAND = 1.5  # pixels
FIRM_SPREAD = 0.35
# A patch's noise is (1 - correlation) over this many independent pixels.
INDEPENDENT_PIXELS = 12.0
NOISE_GRADIENT = 0.3
BEST_PRECISION = 0.04  # pixels


@dataclass(frozen=True)
class Patches:
    """Matches of the cells of one photo's grid."""

    matches: Matches
    whitening: Float[np.ndarray, "count 2 2"]
    """From an error in the other photo to standard deviations. Along an edge it is nearly zero."""

    def __len__(self) -> int:
        return len(self.matches)

    def __getitem__(self, index: Any) -> "Patches":
        return Patches(self.matches[index], self.whitening[index])

    def firm(self) -> Matches:
        """Those that are fixed in both directions."""
        return self.matches[np.linalg.svd(self.whitening, compute_uv=False)[:, 1] > 1 / FIRM_SPREAD]


def grow_patches(own: SfmImage, other: SfmImage, seeds: Matches, rows: TwoRows | None = None) -> Patches:
    """Give the most distinct seeds first. With cameras, only matches near their epipolar lines live."""
    from macsplat_ns.sfm.patch_kernels import grow

    height, width = own.clear.shape
    pixels = np.dstack(np.meshgrid(np.arange(0, width, own.spacing), np.arange(0, height, own.spacing))) + 0.5
    lines, lens = np.zeros((*pixels.shape[:2], 3)), np.zeros(4)
    if rows is not None:
        lines = epipolar_lines(rows[0], rows[1], pixels.reshape(-1, 2)).reshape(lines.shape) / EPIPOLAR_BAND
        lines[..., 2] += 0.5 * lines[..., :2].sum(-1)
        lens[:2] = rows[1, CENTRE] - 0.5
        lens[2:] = np.concatenate(axial_terms(rows[1])) * np.exp(-rows[1, LOG_FOCAL] * np.array([2, 4]))
    table = np.column_stack([seeds.pixels - 0.5, seeds.matched - 0.5, seeds.warps.reshape(-1, 4)])
    found = grow(own.planes, own.clear, other.enlarged, other.clear, own.spacing, table, lines, lens)
    pixels, found = pixels[found[..., 6] > 0], found[found[..., 6] > 0]
    warps, unlikeness = found[:, 2:6].reshape(-1, 2, 2), (1 - found[:, 6:7]).clip(1e-4)
    looseness, axes = np.linalg.eigh(found[:, [7, 8, 8, 9]].reshape(-1, 2, 2))
    # Noise has gradients too, which make an edge seem to be fixed along its length.
    firmness = (1 / looseness - NOISE_GRADIENT * unlikeness).clip(1e-4)
    spread = np.sqrt(unlikeness / INDEPENDENT_PIXELS / firmness + BEST_PRECISION**2)
    whitening = (axes.swapaxes(1, 2) / spread[..., None]) @ np.linalg.inv(warps)
    return Patches(Matches(pixels, found[:, :2] + 0.5, warps), whitening)


def grow_both_ways(images: Pair[SfmImage], seeds: Matches, rows: TwoRows | None = None) -> Pair[Patches]:
    first, second = images
    forward = grow_patches(first, second, seeds, rows)
    seeds = join([seeds, forward.matches]).reversed()
    return forward, grow_patches(second, first, seeds, None if rows is None else rows[::-1])


def firm_matches(patches: Pair[Patches]) -> Matches:
    return join([patches[0].firm(), patches[1].firm().reversed()])
