"""Bundle adjustment. A point is a cell of one photo's grid, and its depth is solved anew for every trial of cameras."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from macsplat_ns.geometry.camera_rows import (
    CENTRE,
    LOG_FOCAL,
    MIN_AXIAL,
    POSITION,
    RADIAL,
    ROW_LENGTH,
    TURN,
    Matrix,
    Pixels,
    Row,
    Rows,
    TwoRows,
    axial_terms,
    focals_of,
    homogeneous,
    indices_of,
    rotation_of,
)
from macsplat_ns.geometry.least_squares import Term, minimise
from macsplat_ns.geometry.views import Pair
from macsplat_ns.sfm.images import SfmImage
from macsplat_ns.sfm.patches import Patches
from macsplat_ns.sfm.priors import free_numbers, lens_priors, shared_lenses

OUTLIER_ERROR = 5.0
MEDIAN_OF_NORMAL = 0.67
# Neighbouring patches overlap, and a lens's flaws are common to all of them, so they are worth few independent ones.
PATCH_WORTH, MAX_PHOTO_WORTH = 0.1, 30.0
TAIL = 1.5
SCALE_SPREAD = 0.2
MAX_USEFUL_ERROR = 900.0

Sightings = Mapping[Pair[int], Patches]
"""By the photo whose cells they are, and then the photo in which those were found."""


class Unprojection(NamedTuple):
    """Pixels' slopes, and how they change."""

    slopes: Pixels
    by_pixel: Float[np.ndarray, "count 2 2"]
    by_lens: Float[np.ndarray, "count 2 6"]


class Tracks:
    """The cells of one photo, each with all the places where other photos show it. At most `limit` are kept."""

    def __init__(self, own: int, sightings: Sightings, limit: int | None = None) -> None:
        seen = {other: patches for (index, other), patches in sightings.items() if index == own}
        self.cameras = [own, *seen]
        pixels = np.concatenate([patches.matches.pixels for patches in seen.values()])
        matched = np.concatenate([patches.matches.matched for patches in seen.values()])
        whitening = np.concatenate([patches.whitening for patches in seen.values()])
        partners = np.repeat(np.arange(len(seen)), [len(patches) for patches in seen.values()])
        keys = cell_keys(pixels)
        chosen = np.flatnonzero(np.isin(keys, np.random.default_rng(0).permutation(np.unique(keys))[:limit]))
        chosen = chosen[keys[chosen].argsort(kind="stable")]
        firsts = np.unique(keys[chosen], return_index=True)[1]
        self.share_kept = len(chosen) / max(len(keys), 1)
        self.pixels, self.starts, self.partners = (
            pixels[chosen][firsts],
            np.append(firsts, len(chosen)),
            partners[chosen],
        )
        self.matched, self.whitening = matched[chosen], whitening[chosen]
        self._latest: tuple[Rows, tuple] | None = None  # a solver asks about the same rows three times

    def triangulate(self, rows: Rows) -> tuple[Float[np.ndarray, " cells"], Float[np.ndarray, "sightings 2"]]:
        """Inverse depths, and errors in standard deviations. The rows are those of `self.cameras`."""
        return self._solved(rows)[:2]

    def term(self, noise: float) -> Term:
        weight = min(PATCH_WORTH / max(self.share_kept, 1e-9), MAX_PHOTO_WORTH / max(len(self.pixels), 1))
        return Term(
            indices_of(*self.cameras),
            lambda rows: self.triangulate(rows)[1] / noise,
            weight,
            TAIL,
            lambda rows: self.derivatives(rows, TAIL * noise) / noise,
        )

    def derivatives(self, rows: Rows, tail: float) -> Float[np.ndarray, "sightings 2 numbers"]:
        """Of the errors, by the rows' numbers, while each cell's depth follows them."""
        inverse_depths, errors, whitening, own, seen = self._solved(rows)
        count, partners = len(errors), self.partners + 1
        cells = np.repeat(np.arange(len(self.pixels)), np.diff(self.starts))
        rotations, inverse = np.stack([rotation_of(row) for row in rows]), inverse_depths[cells, None]
        rays, steps = homogeneous(own.slopes[cells]) @ rotations[0].T, (rows[0] - rows[partners])[:, POSITION]
        towards, into_partner = rays + inverse * steps, rotations[partners].swapaxes(1, 2)
        local = into_partner @ towards[..., None]
        depths = local[:, 2:].clip(1e-6)
        by_point = whitening @ (into_partner[:, :2] - local[:, :2] / depths * into_partner[:, 2:]) / depths
        # A point behind its partner, or at the cap on errors, does not come nearer by small steps.
        by_point *= (local[:, 2:] > 1e-3) & (np.abs(errors).max(1) < MAX_USEFUL_ERROR)[:, None, None]
        turns = np.stack([_turn_derivative(row) for row in rows])

        of_own = np.cross(rays[:, None], by_point) @ turns[0], inverse[..., None] * by_point
        of_partner = np.cross(by_point, towards[:, None]) @ turns[partners], -of_own[1]
        result = np.zeros((count, 2, len(rows), ROW_LENGTH))
        result[:, :, 0] = np.dstack([*of_own, by_point @ rotations[0, :, :2] @ own.by_lens[cells]])
        result[np.arange(count), :, partners] = np.dstack([*of_partner, -whitening @ seen.by_lens])
        result[np.arange(count), :, partners, LOG_FOCAL] += errors  # they are measured in the partner's pixels
        result = result.reshape(count, 2, rows.size)

        by_depth = by_point @ steps[..., None] * (inverse[..., None] > 0)
        weighted = by_depth.swapaxes(1, 2) / (tail**2 + np.square(errors).sum(1))[:, None, None]
        pull, firmness = (np.add.reduceat(weighted @ each, self.starts[:-1]) for each in (result, by_depth))
        result -= by_depth * (pull / (firmness + 1e-30))[cells]
        return result

    def _solved(self, rows: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray, Unprojection, Unprojection]:
        """Inverse depths, errors, the whitening of slopes, and the cells' and sightings' slopes."""
        from macsplat_ns.sfm.bundle_kernels import triangulate  # numba is slow to import

        if self._latest is None or not np.array_equal(self._latest[0], rows):
            own, seen = _unprojected(rows[:1], self.pixels), _unprojected(rows[self.partners + 1], self.matched)
            (a, b), (c, d) = seen.by_pixel.transpose(1, 2, 0)
            whitening = self.whitening @ (np.array([[d, -b], [-c, a]]) / (a * d - b * c)).transpose(2, 0, 1)
            frames = [np.column_stack([rotation_of(rows[0]), (rows[0] - row)[POSITION]]) for row in rows[1:]]
            transfers = np.stack([rotation_of(row).T @ frame for row, frame in zip(rows[1:], frames, strict=True)])
            solved = triangulate(own.slopes, transfers, self.starts, self.partners, seen.slopes, whitening)
            self._latest = rows.copy(), (*solved, whitening, own, seen)
        return self._latest[1]


def _unprojected(rows: Float[np.ndarray, "#count 12"], pixels: Pixels) -> Unprojection:
    focals, (first, second) = focals_of(rows), axial_terms(rows)
    offsets = (pixels - rows[:, CENTRE]) / focals
    squares = offsets[:, :1] ** 2 + offsets[:, 1:] ** 2
    axial = np.maximum(1 + squares * (first + squares * second), MIN_AXIAL)
    slopes = offsets / axial
    # Past this rate, the lens would fold over.
    rate = np.minimum(2 * first + 4 * second * squares, 0.9 * axial / (squares + 1e-9))
    by_offset = (np.eye(2) - (rate * slopes)[:, :, None] * offsets[:, None]) / axial[..., None]
    by_axial = -slopes / axial
    by_pixel, by_lens = by_offset / focals[:, None], np.zeros((len(pixels), 2, 6))
    by_lens[..., 0], by_lens[..., 1:3] = by_axial * (axial - rate * squares), -by_pixel
    by_lens[..., 4], by_lens[..., 5] = by_axial * squares * (1 - 0.4 * first * squares), by_axial * squares**2
    return Unprojection(slopes, by_pixel, by_lens)


def _turn_derivative(row: Row) -> Matrix:
    """From a change in the rotation vector to the small turn that it makes, about the world's axes."""
    (x, y, z), angle = row[TURN], max(np.linalg.norm(row[TURN]), 1e-4)
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    return np.eye(3) + (1 - np.cos(angle)) / angle**2 * cross + (angle - np.sin(angle)) / angle**3 * cross @ cross


def cell_keys(pixels: Float[np.ndarray, "count 2"]) -> Float[np.ndarray, " count"]:
    """One number for each cell, which rises in the order that patches come in."""
    return pixels @ np.array([1, 2.0**16])


def errors_of(patches: Patches, rows: TwoRows) -> Float[np.ndarray, " count"]:
    """How far each patch is from any point in front of both cameras, in standard deviations."""
    return np.linalg.norm(Tracks(0, {(0, 1): patches}).triangulate(rows)[1], axis=1)


def noise_of(patches: Patches, rows: TwoRows) -> float:
    """By how much the patches' errors exceed their spreads, as blur, gloss and a rolling shutter make them do."""
    return max(float(np.median(errors_of(patches, rows))) / MEDIAN_OF_NORMAL, 0.5)


def agreeing(patches: Pair[Patches], rows: TwoRows, noise: float) -> Pair[Patches]:
    forward, backward = patches
    limit = OUTLIER_ERROR * noise
    return forward[errors_of(forward, rows) < limit], backward[errors_of(backward, rows[::-1]) < limit]


def adjust(
    images: Sequence[SfmImage],
    rows: Rows,
    sightings: Sightings,
    noise: float = 1.0,
    limit: int | None = None,
    steps: int = 30,
    with_lenses: bool = False,
    held: Collection[int] = (),
    may_zoom: bool = False,
    same_zoom: float | None = None,
) -> tuple[Rows, float]:
    """The cameras that best fit the sightings and the priors, and their cost.

    `noise` widens every patch's spread. `held` cameras stay. Lenses of one camera whose log focal lengths are
    within `same_zoom` become one.
    """
    placed = sorted({index for pair in sightings for index in pair}, key=lambda index: (index not in held, index))
    terms = [Tracks(own, sightings, limit).term(noise) for own in sorted({own for own, _ in sightings})]
    terms += lens_priors(images, placed, may_zoom)
    if placed[1] not in held:
        terms.append(_hold_scale(rows, placed))
    free, leaders = free_numbers(images, placed), None
    free[:, RADIAL] = free[:, LOG_FOCAL, None] & (with_lenses | rows[:, RADIAL].any(1, keepdims=True))
    free[[*held]] = False
    if same_zoom is not None:
        rows, leaders = shared_lenses(images, rows, placed, held, same_zoom)
        free &= free.flat[leaders]
    return minimise(rows, free, terms, steps, leaders)


def _hold_scale(rows: Rows, placed: Sequence[int]) -> Term:
    """Photos say nothing of scale, and a solver that is free to change it wastes its steps on that."""
    farthest = max(placed, key=lambda index: np.linalg.norm((rows[index] - rows[placed[0]])[POSITION]))
    reads = indices_of(placed[0], farthest)[:, POSITION]
    size = np.linalg.norm(np.diff(rows.flat[reads], axis=0))
    return Term(reads, lambda ends: np.array([[np.linalg.norm(ends[1] - ends[0]) / size - 1]]) / SCALE_SPREAD)
