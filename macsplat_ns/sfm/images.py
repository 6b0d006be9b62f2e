"""A view as structure from motion sees it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import cv2
import numpy as np
from jaxtyping import Bool, Float

from macsplat_ns.geometry.camera_rows import POSE, Row, row_of
from macsplat_ns.geometry.views import View
from macsplat_ns.sfm.features import Features, detect, grey_of

Calibration = Literal["exact", "exif", "unknown"]
"""What a view's intrinsics are worth: they stand, their focal length is a good start, or it is a mere guess."""

# A photo squeezed along each of four directions looks as it would from about 55 degrees to the side.
SLANTS = [
    np.diag([0.55, 1]) @ np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    for angle in np.radians([0, 45, 90, 135])
]


@dataclass(frozen=True)
class SfmImage:
    """Each part that matching needs is made when it is first asked for."""

    view: View
    name: str = "a photo"
    """For messages."""
    calibration: Calibration = "exact"
    cells: int = 4096
    """About how many patches cover it."""
    lens_guess: Row | None = None
    """A better start than the view's intrinsics, once other photos have told something of its lens."""

    @cached_property
    def row(self) -> Row:
        """What is believed of its intrinsics, at the origin."""
        row = row_of(self.view.camera) if self.lens_guess is None else self.lens_guess.copy()
        row[POSE] = 0
        return row

    @cached_property
    def lens_key(self) -> tuple[Calibration, int, int, float]:
        """The same for photos that look as if one camera took them."""
        short, long = sorted(self.view.camera.size)
        return self.calibration, short, long, round(float(self.view.camera.focal.log().mean()), 3)

    @property
    def spacing(self) -> int:
        return max(2, round(math.sqrt(self.view.valid.numel() / self.cells)))

    @cached_property
    def features(self) -> Features:
        return detect(self.view)

    @cached_property
    def slanted_features(self) -> list[Features]:
        return [detect(self.view, slant=slant) for slant in SLANTS]

    @cached_property
    def planes(self) -> Float[np.ndarray, "height width 3"]:
        grey = grey_of(self.view)
        derivative = np.array([[1, -8, 0, 8, -1]], np.float32) / 12
        return np.dstack([grey, cv2.filter2D(grey, -1, derivative), cv2.filter2D(grey, -1, derivative.T)])

    @cached_property
    def enlarged(self) -> Float[np.ndarray, "rows columns"]:
        from macsplat_ns.sfm.patch_kernels import ENLARGEMENT  # numba is slow to import

        return cv2.resize(self.planes[..., 0], None, fx=ENLARGEMENT, fy=ENLARGEMENT, interpolation=cv2.INTER_LANCZOS4)

    @cached_property
    def clear(self) -> Bool[np.ndarray, "height width"]:
        """Where a whole patch is valid."""
        from macsplat_ns.sfm.patch_kernels import RADIUS

        valid, square = self.view.valid.cpu().numpy().astype(np.uint8), np.ones((2 * RADIUS + 1,) * 2, np.uint8)
        return cv2.erode(valid, square, borderType=cv2.BORDER_CONSTANT, borderValue=[0]) > 0
