"""Gaussians as blocks of bytes that static/loading.js puts into textures.

A Gaussian is a float32 centre and twelve uint16s, each of which stands for `OFFSETS + steps * n`. A block stores the
first byte of all its Gaussians, then the second, and so on, which compresses well. Blocks of higher harmonics follow.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from macsplat_ns.formats.ply_rows import LOG_SCALES, MEANS, QUATS, SH_CONSTANTS, Rows, columns, higher_harmonics

BLOCK = 32 * 4096  # whole rows of the page's textures
SH_CONSTANT = 0.5 / math.sqrt(math.pi)
MAX_HARMONIC = 4.0
# The quaternion, the log scales, the opacity, the colour, and the entry in the palette of harmonics.
WIDTHS = (4, 3, 1, 3, 1)
OFFSETS = np.repeat(np.array([-1, -32, 0, -8, 0], np.float32), WIDTHS)
FINE_STEPS = np.repeat(np.array([1 / 32767, 1 / 1024, 1 / 65535, 1 / 4096, 1], np.float32), WIDTHS)
COARSE_STEPS = np.repeat(np.array([1 / 127, 1 / 16, 1 / 255, 1 / 255, 1], np.float32), WIDTHS)
CENTRE_STEPS_PER_SIGMA = 8
PALETTE_GROUPS, ENTRIES_PER_GROUP = 128, 256


@dataclass(frozen=True)
class Packing:
    rows: Rows
    is_coarse: bool = False
    palette: Float[np.ndarray, "entries values"] | None = None
    """Higher harmonics that the Gaussians share. Without it, each has its own."""
    entries: Int[np.ndarray, " count"] | None = None

    @property
    def steps(self) -> Float[np.ndarray, "12"]:
        return COARSE_STEPS if self.is_coarse else FINE_STEPS

    @property
    def harmonics_count(self) -> int:
        if self.palette is not None:
            return len(self.palette)
        return len(self.rows) if higher_harmonics(self.rows) else 0

    @property
    def block_count(self) -> int:
        return math.ceil(len(self.rows) / BLOCK) + math.ceil(self.harmonics_count / BLOCK)

    def describe(self) -> dict[str, Any]:
        return {
            "count": len(self.rows),
            "block": BLOCK,
            "blockCount": self.block_count,
            "offsets": OFFSETS.tolist(),
            "steps": self.steps.tolist(),
            "coefficients": len(higher_harmonics(self.rows)) // 3,
            "harmonicsCount": self.harmonics_count,
            "maxHarmonic": MAX_HARMONIC,
            "hasPalette": self.palette is not None,
        }

    @np.errstate(all="ignore")
    def block(self, index: int) -> bytes:
        first_of_harmonics = math.ceil(len(self.rows) / BLOCK)
        if index < first_of_harmonics:
            return self._gaussians(slice(index * BLOCK, (index + 1) * BLOCK))
        start = (index - first_of_harmonics) * BLOCK
        return self._harmonics(slice(start, start + BLOCK))

    def _gaussians(self, part: slice) -> bytes:
        rows = self.rows[part]
        means, quats, log_scales = (columns(rows, *names) for names in (MEANS, QUATS, LOG_SCALES))
        # Only the quaternion's direction matters, so its largest part becomes 1 and the others gain precision.
        quats /= np.take_along_axis(quats, np.abs(quats).argmax(1)[:, None], 1)
        opacities = 1 / (1 + np.exp(-columns(rows, "opacity")))
        colours = 0.5 + SH_CONSTANT * columns(rows, *SH_CONSTANTS)
        entries = np.zeros_like(opacities) if self.entries is None else self.entries[part, None]
        values = np.hstack([quats, log_scales.clip(min=OFFSETS[4]), opacities, colours, entries], dtype=np.float32)
        is_broken = ~(np.isfinite(values).all(1) & np.isfinite(means).all(1))
        values[is_broken], means[is_broken] = 0, 0  # transparent
        if self.is_coarse:
            sigmas = np.exp(np.median(values[:, 4:7], 1, keepdims=True))
            # Large Gaussians are kept as exactly as most, or they would change places with small ones in depth.
            grid = 2 ** np.floor(np.log2(sigmas.clip(max=np.median(sigmas)) / CENTRE_STEPS_PER_SIGMA))
            means = (means / grid).round() * grid
        bits = np.ascontiguousarray(means, "<f4").view("<u4")
        bits[1:] = bits[1:] ^ bits[:-1]  # neighbours share their leading bits
        numbers = np.ascontiguousarray(((values - OFFSETS) / self.steps).round().clip(0, 65535), "<u2")
        return np.hstack([bits.view(np.uint8), numbers.view(np.uint8)]).T.tobytes()

    def _harmonics(self, part: slice) -> bytes:
        values = _harmonics_of(self.rows[part]) if self.palette is None else self.palette[part]
        # Most are small, so the bytes hold square roots.
        return (127 * np.sign(values) * np.sqrt(np.abs(values) / MAX_HARMONIC)).round().astype(np.int8).T.tobytes()


def compact(rows: Rows) -> Packing:
    """Lossy, for a file to send."""
    rows = rows[_z_order(columns(rows, *MEANS))]
    if not higher_harmonics(rows) or len(rows) <= PALETTE_GROUPS * ENTRIES_PER_GROUP:
        return Packing(rows, is_coarse=True)
    harmonics = _harmonics_of(rows)
    palette = np.zeros((PALETTE_GROUPS, ENTRIES_PER_GROUP, harmonics.shape[1]), np.float32)
    entries = np.zeros(len(rows), int)
    _, groups = _k_means(harmonics, PALETTE_GROUPS)  # in two levels, which is 85 times less work than in one
    for group in np.unique(groups):
        palette[group], within = _k_means(harmonics[groups == group], ENTRIES_PER_GROUP)
        entries[groups == group] = group * ENTRIES_PER_GROUP + within
    return Packing(rows, True, palette.reshape(-1, harmonics.shape[1]), entries)


def _harmonics_of(rows: Rows) -> Float[np.ndarray, "count values"]:
    return np.nan_to_num(columns(rows, *higher_harmonics(rows))).clip(-MAX_HARMONIC, MAX_HARMONIC)


def _z_order(points: Float[np.ndarray, "count 3"]) -> Int[np.ndarray, " count"]:
    """An order that keeps neighbours together. It goes by ranks, which a far backdrop cannot squeeze."""
    spread = sum(((np.arange(1 << 16) >> bit) & 1) << (3 * bit) for bit in range(16))
    codes = np.zeros(len(points), np.int64)
    for axis in range(3):
        codes[points[:, axis].argsort()] |= np.take(spread, (np.arange(len(points)) << 16) // len(points)) << axis
    return codes.argsort()


def _k_means(
    points: Float[np.ndarray, "count values"], size: int
) -> tuple[Float[np.ndarray, "size values"], Int[np.ndarray, " count"]]:
    def nearest(some: Float[np.ndarray, "some values"]) -> Int[np.ndarray, " some"]:
        half_squares = np.square(centres).sum(1) / 2
        parts = (some[start : start + 4096] for start in range(0, len(some), 4096))
        return np.concatenate([(part @ centres.T - half_squares).argmax(1) for part in parts])

    sample = points[np.random.default_rng(0).permutation(len(points))[: 32 * size]]
    centres = sample[np.arange(size) % len(sample)]
    for _ in range(5):
        labels = nearest(sample)
        sums, counts = np.zeros_like(centres), np.bincount(labels, minlength=size)
        np.add.at(sums, labels, sample)
        centres[counts > 0] = sums[counts > 0] / counts[counts > 0, None]
    return centres, nearest(points)
