"""Lens distortion: a first guess from matches, and converting between the solver's model and OpenCV's."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from macsplat_ns.geometry.camera_rows import CENTRE, LOG_FOCAL, RADIAL, Pixels, Row, directions_of, zoomed
from macsplat_ns.geometry.cameras import Lens
from macsplat_ns.geometry.solvers import fundamental_matrix
from macsplat_ns.geometry.views import Pair
from macsplat_ns.sfm.features import Matches
from macsplat_ns.sfm.images import SfmImage
from macsplat_ns.sfm.patches import firm_matches, grow_both_ways

SAMPLES = 32
# Of half the diagonal: 1.6 pixels in 1280 x 960, and under half that on average. Many tools misread a fisheye.
GOOD_FIT = 2e-3
# The distortion's first factor, with distances in half diagonals. The last sees 170 degrees from corner to corner.
BARRELS = np.linspace(0, -0.72, 10)
FISHEYE_BARREL, FISHEYE_FACTOR = -0.2, -0.3  # a lens past the first has about the second, in focal lengths
MAX_FISHEYE_ZOOM = 1.3  # on the focal length that was believed
WITNESS_PAIRS, WITNESS_MATCHES, LEAST_MATCHES = 3, 500, 100
MATCH_ERROR = 0.3  # pixels
CLEAR_GAIN = 0.75  # of the misfit without distortion. Ordinary lenses reach 0.83 by chance.


def with_guessed_lenses(images: Sequence[SfmImage], matches: Mapping[Pair[int], Matches]) -> list[SfmImage]:
    """A solver finds mild distortion by itself. Strong distortion must be known before any pose can be."""
    witnesses: dict[tuple, list[Pair[int]]] = {}
    for a, b in sorted(matches, key=lambda pair: -len(matches[pair])):
        if images[a].lens_key == images[b].lens_key and images[a].calibration != "exact":
            witnesses.setdefault(images[a].lens_key, []).append((a, b))
    barrels = {}
    for key, pairs in witnesses.items():
        # The very best pairs of a long capture hardly differ, and so show nothing of the lens.
        pairs = pairs[:: max(1, len(pairs) // (4 * WITNESS_PAIRS))][:WITNESS_PAIRS]
        misfits = sum((_misfits((images[a], images[b]), matches[a, b]) for a, b in pairs), np.zeros(len(BARRELS)))
        if misfits.min() < CLEAR_GAIN * misfits[0]:
            barrels[key] = float(BARRELS[misfits.argmin()])
    return [_with_barrel(image, barrels[image.lens_key]) if image.lens_key in barrels else image for image in images]


def _with_barrel(image: SfmImage, barrel: float) -> SfmImage:
    row, reach = image.row.copy(), np.hypot(*image.view.camera.size) / 2
    row[RADIAL.start] = barrel * (np.exp(row[LOG_FOCAL]) / reach) ** 2
    if barrel > FISHEYE_BARREL:
        return replace(image, lens_guess=row)
    # What EXIF says of a fisheye is the focal length of a pinhole that is about as wide.
    row = zoomed(row, min(float(np.sqrt(FISHEYE_FACTOR / row[RADIAL.start])), MAX_FISHEYE_ZOOM))
    return replace(image, lens_guess=row, calibration="unknown")


def _misfits(images: Pair[SfmImage], seeds: Matches) -> Float[np.ndarray, " barrels"]:
    """Under each distortion, how badly the pair's patches fit the best of all epipolar geometries."""
    found, misfits = firm_matches(grow_both_ways(images, seeds)), np.zeros(len(BARRELS))
    if len(found) < LEAST_MATCHES:
        return misfits
    found = found[:: len(found) // WITNESS_MATCHES + 1]
    reach = np.hypot(*images[1].view.camera.size) / 2
    for place, barrel in enumerate(BARRELS):
        own, other = (_rays(*side, barrel) for side in zip(images, (found.pixels, found.matched), strict=True))
        first, second = (reach * rays[:, :2] / rays[:, 2:] for rays in (own, other))
        if (fitted := fundamental_matrix(first, second, 2 * MATCH_ERROR)) is None:
            return np.zeros(len(BARRELS))
        lines = (own * [reach, reach, 1]) @ fitted[0].T * [reach, reach, 1]
        # Measured in the photo, where the line is a curve.
        gradients = lines[:, :2] + 2 * barrel * lines[:, 2:] * other[:, :2]
        errors = reach * (lines * other).sum(1) / np.linalg.norm(gradients, axis=1).clip(1e-30)
        misfits[place] = np.log1p(np.minimum(np.abs(errors) / MATCH_ERROR, 10) ** 2).sum()
    return misfits


def _rays(image: SfmImage, pixels: Pixels, barrel: float) -> Float[np.ndarray, "count 3"]:
    row = image.row.copy()
    row[LOG_FOCAL], row[RADIAL] = np.log(np.hypot(*image.view.camera.size) / 2), (barrel, 0)
    return directions_of(row, pixels)


def lens_of(row: Row, size: tuple[int, int]) -> Lens:
    """OpenCV's k1 and k2 if they can follow the row's distortion into the corners, and else its fisheye."""
    if not row[RADIAL].any():
        return Lens()
    centred, reach = row.copy(), np.linspace(0, np.hypot(*size) / 2, SAMPLES + 1)[1:]
    centred[CENTRE] = 0
    radii, _, axial = directions_of(centred, reach[:, None] * [1, 0]).T
    (k1, k2), error = _odd_polynomial(radii / axial, radii, 2)
    if error < GOOD_FIT * radii[-1]:
        return Lens(k1, k2)
    return Lens(*_odd_polynomial(np.arctan2(radii, axial), radii, 4)[0], fisheye=True)


def with_lens(row: Row, lens: Lens, size: tuple[int, int]) -> Row:
    """The row with the distortion that is nearest to the lens's k1 and k2."""
    corner = np.hypot(*size) / 2 / np.exp(row[LOG_FOCAL])
    ideal = np.linspace(0, min(1.2 * corner, 1.5) if lens.fisheye else 1.2 * corner, SAMPLES + 1)[1:]
    radii = ideal * (1 + lens.k1 * ideal**2 + lens.k2 * ideal**4)
    is_inside = (radii <= corner) & np.logical_and.accumulate(np.diff(radii, prepend=0) > 0)
    radii, slopes = radii[is_inside], (np.tan(ideal) if lens.fisheye else ideal)[is_inside]
    (first, second), _ = _odd_polynomial(radii, radii**2 / slopes, 2)
    row = row.copy()
    row[RADIAL] = first, second + first**2 / 5
    return row


def _odd_polynomial(
    inputs: Float[np.ndarray, " count"], outputs: Float[np.ndarray, " count"], terms: int
) -> tuple[list[float], float]:
    """The k for which x (1 + k1 x^2 + k2 x^4 + ...) is nearest the outputs, and its largest error."""
    powers = inputs[:, None] ** (3 + 2 * np.arange(terms))
    coefficients = np.linalg.lstsq(powers, outputs - inputs, rcond=None)[0]
    return coefficients.tolist(), float(np.abs(inputs + powers @ coefficients - outputs).max(initial=0))
