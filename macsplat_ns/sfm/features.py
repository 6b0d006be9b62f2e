"""RootSIFT features, and matches that say how one photo is warped into the other around each of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from jaxtyping import Bool, Float

from macsplat_ns.geometry.cameras import Camera
from macsplat_ns.geometry.views import View

DETECTION_SIDE = 400  # small photos give more features once they are enlarged
MAX_FEATURES = 2000
MIN_CONTRAST = 0.008
DISTINCT_RATIO = 0.9


@dataclass(frozen=True)
class Features:
    pixels: Float[np.ndarray, "count 2"]
    frames: Float[np.ndarray, "count 2 2"]
    """From a feature's own axes to the photo's."""
    descriptors: Float[np.ndarray, "count 128"]

    def carried(self, own: Camera, other: Camera) -> "Features":
        """From one view of a photo to another."""
        zoom = float(other.focal[0] / own.focal[0])
        return Features(carried_pixels(self.pixels, own, other), zoom * self.frames, self.descriptors)


@dataclass(frozen=True)
class Matches:
    pixels: Float[np.ndarray, "count 2"]
    matched: Float[np.ndarray, "count 2"]
    """In the other photo."""
    warps: Float[np.ndarray, "count 2 2"]
    """From a small step in the one photo to the same step in the other."""

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: Any) -> "Matches":
        return Matches(self.pixels[index], self.matched[index], self.warps[index])

    def reversed(self) -> "Matches":
        return Matches(self.matched, self.pixels, np.linalg.inv(self.warps))


def join(parts: Sequence[Matches]) -> Matches:
    return Matches(*map(np.concatenate, zip(*((part.pixels, part.matched, part.warps) for part in parts), strict=True)))


def carried_pixels(pixels: Float[np.ndarray, "count 2"], own: Camera, other: Camera) -> Float[np.ndarray, "count 2"]:
    """From one view of a photo to another."""
    before, after = np.array(own.pinhole_numbers()), np.array(other.pinhole_numbers())
    return (pixels - before[2:]) / before[:2] * after[:2] + after[2:]


def grey_of(view: View) -> Float[np.ndarray, "height width"]:
    """Black where the view is not valid."""
    return cv2.cvtColor((view.image * view.valid[..., None]).detach().float().cpu().numpy(), cv2.COLOR_RGB2GRAY)


def detect(view: View, side: int = DETECTION_SIDE, slant: Float[np.ndarray, "2 2"] | None = None) -> Features:
    """Features of the photo, enlarged if its area is under `side` squared, and squeezed by `slant`."""
    grey, valid = grey_of(view), view.valid.cpu().numpy().astype(np.uint8)
    warp = np.clip(side / np.sqrt(grey.size), 1, 3) * (np.eye(2) if slant is None else slant)
    corners = np.array([[0, 0], [1, 0], [0, 1], [1, 1]]) * grey.shape[::-1] @ warp.T
    shift, size = -corners.min(0), np.ceil(np.ptp(corners, axis=0)).astype(int).tolist()
    matrix = np.column_stack([warp, shift])
    levels = (255 * grey.clip(0, 1)).round().astype(np.uint8)
    points, descriptors = cv2.SIFT.create(
        MAX_FEATURES, 3, MIN_CONTRAST, 10, 1.6, enable_precise_upscale=True
    ).detectAndCompute(
        cv2.warpAffine(levels, matrix, size, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE),
        cv2.warpAffine(valid, matrix, size, flags=cv2.INTER_NEAREST),
    )
    if not points:
        return Features(np.zeros((0, 2)), np.zeros((0, 2, 2)), np.zeros((0, 128), np.float32))
    x, y, radius, angle = np.array([(*point.pt, point.size, np.radians(point.angle)) for point in points]).T
    frames = np.moveaxis(radius * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]), -1, 0)
    unwarp = np.linalg.inv(warp)
    roots = np.sqrt(descriptors / descriptors.sum(1, keepdims=True).clip(1))
    return Features((np.column_stack([x, y]) - shift) @ unwarp.T + 0.5, unwarp @ frames, roots)


def match(
    own: Features, other: Features, allowed: Bool[np.ndarray, "_ _"] | None = None, ratio: float = DISTINCT_RATIO
) -> Matches:
    """Mutual nearest neighbours that are nearer than the runner-up by `ratio`, the most distinct first."""
    if len(own.pixels) == 0 or len(other.pixels) == 0:
        return Matches(np.zeros((0, 2)), np.zeros((0, 2)), np.zeros((0, 2, 2)))
    likeness = own.descriptors @ other.descriptors.T
    if allowed is not None:
        likeness *= allowed
    everyone, nearest = np.arange(len(likeness)), likeness.argmax(1)
    best = likeness[everyone, nearest]
    is_mutual = best == likeness.max(0)[nearest]
    likeness[everyone, nearest] = 0
    ratios = np.sqrt((1 - best).clip(1e-6) / (1 - likeness.max(1)).clip(1e-6))
    kept = ratios.argsort()
    kept = kept[is_mutual[kept] & (ratios[kept] < ratio)]
    warps = other.frames[nearest[kept]] @ np.linalg.inv(own.frames[kept])
    return Matches(own.pixels[kept], other.pixels[nearest[kept]], warps)
