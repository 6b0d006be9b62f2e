"""Cutting a subject out of a photo: from a backdrop that is plain, or from one that stands still in other photos."""

from collections.abc import Sequence

import cv2
import numpy as np
from jaxtyping import Bool, Float

Lab = Float[np.ndarray, "height width 3"]
"""CIELAB, with a lightness from 0 to 100. Lengths below are in pixels of a picture of `SIDE`."""
Map = Float[np.ndarray, "height width"]
Mask = Bool[np.ndarray, "height width"]

SIDE = 640
RIM = 0.06  # of the short side
CLEAR_RIM = 0.9  # the share of the rim that must be backdrop
LEAST_DETAIL, MOST_NOISE = 0.25, 1.0  # in colour
SAME_COLOUR, OTHER_HUE = 4.0, 7.0
NO_LIGHT = np.array([-16, 0, 0], np.float32)  # more light moves a colour straight away from this
SHADOW = 0.55  # of the backdrop's lightness, at the darkest
MIN_SHARE, MAX_SHARE = 0.01, 0.7  # of the photo, that a subject fills
MIN_PART = 0.05  # of the subject's largest part
MIN_TEXTURED_RIM = 0.02
HALO = 10  # how far an edge disturbs the smoothness beside it
PATCH = 9
SAME_PATCH = 0.7  # in correlation


def lab_of(image: Float[np.ndarray, "height width 3"]) -> Lab:
    return cv2.cvtColor(cv2.GaussianBlur(image.clip(0, 1), (0, 0), 1.0), cv2.COLOR_RGB2Lab)


def before_plain_backdrop(lab: Lab) -> Mask | None:
    """The subject, if a smooth backdrop surrounds it. Its soft shadows are backdrop too."""
    rim, detail = _rim(lab), _detail(lab)
    is_smooth = detail < np.clip(3 * np.median(detail[rim]), LEAST_DETAIL, MOST_NOISE)
    if is_smooth[rim].mean() < CLEAR_RIM:
        return None
    outside = _joined_to(rim, _opened(is_smooth, 2))
    backdrop = _smooth_fit(lab, outside)
    is_same = np.linalg.norm(lab - backdrop, axis=-1) < SAME_COLOUR
    is_tinted = _hue_change(lab, backdrop) > OTHER_HUE
    is_shade = ~is_tinted & (lab[..., 0] > SHADOW * backdrop[..., 0]) & (lab[..., 0] < backdrop[..., 0] + SAME_COLOUR)
    if (is_same | is_shade)[rim].mean() < CLEAR_RIM:
        return None
    is_gap = _opened(is_smooth & (np.linalg.norm(lab - backdrop, axis=-1) < SAME_COLOUR / 2), 2)
    is_backdrop = (outside & (is_same | is_shade)) | is_gap
    is_subject = _opened(~is_backdrop & ~is_same & ~is_shade, 1) | (_eroded(~is_backdrop, HALO) & ~is_same)
    return _settled(lab, is_subject, is_backdrop)


def stands_still(lab: Lab, other: Lab) -> bool:
    """Whether the photos' rims have texture, and the same."""
    lab, other = (cv2.pyrDown(cv2.pyrDown(each)) for each in (lab, other))  # a backdrop is often out of focus
    rim, (correlation, is_textured) = _rim(lab), _correlation(lab, other)
    is_textured &= rim
    return bool(
        is_textured.sum() > MIN_TEXTURED_RIM * rim.sum() and (correlation[is_textured] > SAME_PATCH).mean() > 0.75
    )


def before_still_backdrop(lab: Lab, others: Sequence[Lab]) -> Mask | None:
    """The subject, as what differs from other photos that were taken from the same tripod."""
    rim, agreeing, confirming = _rim(lab), np.zeros(lab.shape[:2]), np.zeros(lab.shape[:2])
    for other in others:
        exposure = np.median((lab[rim][:, 0] + 16) / (other[rim][:, 0] + 16))
        other = exposure * (other - NO_LIGHT) + NO_LIGHT
        correlation, is_textured = _correlation(lab, other)
        difference = np.linalg.norm(lab - other, axis=-1) - _slope(lab)  # a tripod may shift by a pixel
        is_same = (difference < SAME_COLOUR) & ((correlation > SAME_PATCH) | ~is_textured | (difference < 1))
        is_shade = (correlation > SAME_PATCH) & is_textured & (_hue_change(lab, other) < OTHER_HUE / 2)
        agreeing += is_same | is_shade
        confirming += is_shade
    is_still = _opened(agreeing >= max(1, len(others) / 4), 2)
    is_backdrop = _joined_to(rim | _opened(confirming >= max(2, len(others) / 2), 2), is_still)
    is_subject = ~is_backdrop
    if len(others) == 1:
        # What the subject hides in the other photo differs too, but has the colours of the backdrop round it.
        is_beside = is_backdrop & ~_eroded(is_backdrop, 2 * HALO)
        is_subject &= _commonness(lab, ~is_backdrop) > _commonness(lab, is_beside) / 2
    return _settled(lab, _opened(is_subject, 3), _eroded(is_backdrop, 1))


def is_surrounded(mask: Mask) -> bool:
    return bool(MIN_SHARE < mask.mean() < MAX_SHARE and mask[_rim(mask)].mean() < 1 - CLEAR_RIM)


def _settled(lab: Lab, is_subject: Mask, is_backdrop: Mask) -> Mask | None:
    """What is neither goes to the side from which no strong edge parts it."""
    seeds = np.where(is_backdrop, 1, np.where(_main_parts(_eroded(is_subject, 1)), 2, 0)).astype(np.int32)
    levels = (lab * (2.55, 2, 2) + (0, 128, 128)).clip(0, 255).astype(np.uint8)
    # OpenCV gives up the outermost pixels.
    sides = cv2.watershed(np.pad(levels, [(1, 1), (1, 1), (0, 0)], "edge"), np.pad(seeds, 1, "edge"))[1:-1, 1:-1]
    mask = _main_parts(sides == 2)
    return mask if MIN_SHARE < mask.mean() < MAX_SHARE else None


def _smooth_fit(lab: Lab, is_known: Mask) -> Lab:
    """A quartic, which can follow vignetting and a sweep of light, but not a shadow."""
    y, x = (np.linspace(-1, 1, side) for side in is_known.shape)
    rows, columns = (8 * each for each in np.nonzero(is_known[::8, ::8]))
    is_term = np.add.outer(range(5), range(5)).ravel() <= 4
    terms = np.polynomial.polynomial.polyvander2d(y[rows], x[columns], [4, 4]) * is_term
    colours, weights, fit = lab[rows, columns], np.ones(len(rows)), np.zeros((25, 3))
    for _ in range(5):
        fit = np.linalg.solve(terms.T * weights @ terms + 1e-3 * np.eye(25), terms.T * weights @ colours)
        weights = 1 / (1 + np.square(terms @ fit - colours).sum(1))
    return np.moveaxis(np.polynomial.polynomial.polygrid2d(y, x, fit.reshape(5, 5, 3)), 0, -1).astype(np.float32)


def _hue_change(lab: Lab, lit: Lab) -> Map:
    """What less light does not explain."""
    light = ((lab[..., :1] + 16) / (lit[..., :1] + 16).clip(min=1)).clip(max=1)
    return np.linalg.norm(lab[..., 1:] - light * lit[..., 1:], axis=-1)


def _commonness(lab: Lab, region: Mask) -> Map:
    """The share of the region that has about each pixel's colour."""
    bins = (np.add(lab, (0, 128, 128)) / (2 * SAME_COLOUR)).astype(int).clip(0, 31) @ np.array([32 * 32, 32, 1])
    return (np.bincount(bins[region], minlength=32**3) / max(1, region.sum()))[bins]


def _correlation(lab: Lab, other: Lab) -> tuple[Map, Mask]:
    """Of the lightness of each pixel's patches, and whether either has enough texture to tell."""
    first, second = (each[..., 0] - cv2.blur(each[..., 0], (PATCH, PATCH)) for each in (lab, other))
    shared, own, others = (cv2.blur(each, (PATCH, PATCH)) for each in (first * second, first**2, second**2))
    return shared / np.sqrt((own * others).clip(min=1e-6)), np.maximum(own, others) > MOST_NOISE**2


def _detail(lab: Lab) -> Map:
    """Edges and texture, but not gradients."""
    fine = lab - cv2.GaussianBlur(lab, (0, 0), 2.0)
    return np.sqrt(cv2.GaussianBlur(np.einsum("ijk,ijk->ij", fine, fine), (0, 0), 1.0))


def _slope(lab: Lab) -> Map:
    across, down = (cv2.Sobel(lab, cv2.CV_32F, *order, scale=1 / 8) for order in ((1, 0), (0, 1)))
    return np.sqrt(np.einsum("ijk,ijk->ij", across, across) + np.einsum("ijk,ijk->ij", down, down))


def _rim(picture: Lab | Mask) -> Mask:
    rim, width = np.ones(picture.shape[:2], bool), max(1, round(RIM * min(picture.shape[:2])))
    rim[width:-width, width:-width] = False
    return rim


def _joined_to(start: Mask, mask: Mask) -> Mask:
    _, parts = cv2.connectedComponents(mask.astype(np.uint8), connectivity=4)
    return np.isin(parts, parts[start & mask]) & mask


def _main_parts(mask: Mask) -> Mask:
    parts = np.asarray(cv2.connectedComponents(mask.astype(np.uint8))[1], np.int32)
    areas = np.bincount(parts[mask], minlength=1)
    return (areas >= MIN_PART * areas.max())[parts] & mask


def _eroded(mask: Mask, radius: int) -> Mask:
    return cv2.erode(mask.astype(np.uint8), _disc(radius)) > 0


def _opened(mask: Mask, radius: int) -> Mask:
    return cv2.morphologyEx(mask.astype(np.uint8), cv2.MORPH_OPEN, _disc(radius)) > 0


def _disc(radius: int) -> np.ndarray:
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1,) * 2)
