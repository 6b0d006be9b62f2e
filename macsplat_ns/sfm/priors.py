"""What is believed of the images' intrinsics before the photos are compared."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Bool, Float, Int

from macsplat_ns.geometry.camera_rows import (
    CENTRE,
    LOG_FOCAL,
    POSE,
    RADIAL,
    ROW_LENGTH,
    Row,
    Rows,
    camera_of,
    indices_of,
)
from macsplat_ns.geometry.cameras import Camera
from macsplat_ns.geometry.least_squares import Term
from macsplat_ns.sfm.images import SfmImage

# Standard deviations: of log focal length, and of the principal point as a share of the long side.
FOCAL_SPREAD = {"exif": 0.02, "unknown": 0.5}
CENTRE_SPREAD = 0.015
RADIAL_SPREADS = 0.03, 0.005
RADIAL_DOUBTS = np.array([1.0, 0.15])  # more, as shares of the distortion that is expected
SAME_CAMERA_SPREAD = 0.001
STABILISER_SPREAD = 0.004  # it shifts each photo's principal point, but two photos cannot tell that from a turn
SAME_CAMERA_TAIL = {"exif": 6.0, "unknown": 2.0}  # without EXIF, photos of one size may well differ in zoom
PRIOR_TAIL = 6.0
UNKNOWN_ZOOMS = (1.0, 0.6, 1.7, 3.0)
STRONG_BARREL = -0.2  # matches show such a distortion in pixels, but not the focal length that goes with it


def unposed_rows(images: Sequence[SfmImage]) -> Rows:
    """The given intrinsics, at the origin."""
    return np.stack([image.row for image in images])


def placed_camera(image: SfmImage, row: Row) -> Camera:
    camera = camera_of(row, image.view.camera)
    return replace(camera, intrinsics=image.view.camera.intrinsics) if image.calibration == "exact" else camera


def zooms_to_try(image: SfmImage) -> tuple[float, ...]:
    """Factors on the given focal length, of which one should be near enough for a solver to start from."""
    is_open = image.lens_guess is None or image.row[RADIAL.start] < STRONG_BARREL
    return UNKNOWN_ZOOMS if image.calibration == "unknown" and is_open else (1.0,)


def free_numbers(images: Sequence[SfmImage], placed: Sequence[int]) -> Bool[np.ndarray, "cameras 12"]:
    """What may change of the placed cameras. The first of them holds the frame still."""
    free = np.zeros((len(images), ROW_LENGTH), dtype=bool)
    for index in placed:
        free[index, POSE] = index != placed[0]
        free[index, LOG_FOCAL] = free[index, CENTRE] = images[index].calibration != "exact"
    return free


def lens_priors(images: Sequence[SfmImage], placed: Sequence[int], may_zoom: bool = False) -> list[Term]:
    """Intrinsics are near the given ones, and photos that look as if one camera took them probably share them.

    That holds focal lengths so firmly that a solver cannot part them, unless it is told that photos `may_zoom`.
    """
    terms, firsts, shift = [], {}, STABILISER_SPREAD if len(placed) > 2 else SAME_CAMERA_SPREAD
    for index in placed:
        image, own = images[index], indices_of(index)[0]
        if image.calibration == "exact":
            continue
        side, tail = float(max(image.view.camera.size)), SAME_CAMERA_TAIL[image.calibration]
        zoom = FOCAL_SPREAD["unknown"] if may_zoom and image.calibration == "unknown" else SAME_CAMERA_SPREAD
        # A photo turned on its side has the same focal length, but its principal point has turned with it.
        first = firsts.setdefault(image.lens_key, index)
        upright = firsts.setdefault((image.lens_key, image.view.camera.size), index)
        for part, other, spread, alike in (
            ([LOG_FOCAL], first, FOCAL_SPREAD[image.calibration], zoom),
            (RADIAL, first, np.add(RADIAL_SPREADS, RADIAL_DOUBTS * abs(image.row[RADIAL.start])), SAME_CAMERA_SPREAD),
            (CENTRE, upright, side * CENTRE_SPREAD, side * shift),
        ):
            if other == index:
                terms.append(near(own[part], image.row[part], spread))
            else:
                terms.append(_alike(own[part], indices_of(other)[0][part], alike, tail))
    return terms


def shared_lenses(
    images: Sequence[SfmImage], rows: Rows, placed: Collection[int], held: Collection[int], tolerance: float
) -> tuple[Rows, Int[np.ndarray, "cameras 12"]]:
    """Photos of one camera whose log focal lengths are within `tolerance` share one, and their distortion.

    The second result says whose each number now is.
    """
    leaders, firsts, usual = indices_of(*range(len(rows))), [], np.median(rows[[*placed], LOG_FOCAL])
    for index in sorted(placed, key=lambda index: (index not in held, abs(rows[index, LOG_FOCAL] - usual))):
        image = images[index]
        if image.calibration == "exact":
            continue
        alike = [i for i in firsts if images[i].lens_key == image.lens_key]
        alike = [i for i in alike if abs(rows[i, LOG_FOCAL] - rows[index, LOG_FOCAL]) < tolerance]
        if alike:
            leaders[index, LOG_FOCAL], leaders[index, RADIAL] = leaders[alike[0], LOG_FOCAL], leaders[alike[0], RADIAL]
        else:
            firsts.append(index)
    return rows.flat[leaders], leaders


def near(reads: Int[np.ndarray, " count"], expected: Float[np.ndarray, " count"], spread: float | np.ndarray) -> Term:
    return Term(reads, lambda values: (values - expected)[None] / spread, tail=PRIOR_TAIL)


def _alike(reads: Int[np.ndarray, " count"], others: Int[np.ndarray, " count"], spread: float, tail: float) -> Term:
    return Term(np.stack([reads, others]), lambda values: np.diff(values, axis=0) / spread, tail=tail)
