"""What a photo's EXIF says of its orientation and focal length. Damaged tags say nothing."""

import math
import struct
from dataclasses import dataclass
from numbers import Real
from typing import Any

from PIL import ExifTags, Image

Tag = ExifTags.Base
FILM_DIAGONAL = math.hypot(36, 24)
PLAUSIBLE_EQUIVALENTS = 8, 2000  # in millimetres on 35 mm film
WIDE_PROPORTIONS = 1.7  # a photo this wide is a strip of its sensor
LARGE_SENSOR_CROP = 1.7  # sensors up to this crop factor are 3:2, and most smaller ones are 4:3
MILLIMETRES_IN_UNIT = {2: 25.4, 3: 10.0, 4: 1.0}
UPRIGHT_FROM_STORED = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class ExifFocal:
    pixels: float
    is_cropped: bool
    """Whether the photo's proportions have changed since it was taken, which makes `pixels` a guess."""


def read_turn(source: Image.Image) -> Image.Transpose | None:
    """Ask once it is decoded: the TIFF and HEIC decoders turn the pixels themselves, and drop the tag."""
    return UPRIGHT_FROM_STORED.get(_tags(source).get(Tag.Orientation, 1))


def read_focal(source: Image.Image) -> ExifFocal | None:
    """For the photo at its present size. Resizing and cropping often leave the tags as they were."""
    tags, (short, long) = _tags(source), sorted(source.size)

    def number(tag: int) -> float:
        value = tags.get(tag)
        return float(value) if isinstance(value, Real) and float(value) > 0 else 0.0

    taken = sorted([number(Tag.ExifImageWidth), number(Tag.ExifImageHeight)])
    taken_short, taken_long = taken if all(taken) else (short, long)
    diagonal = math.hypot(taken_short, taken_long)
    equivalent = number(Tag.FocalLengthIn35mmFilm)
    if equivalent and taken_long > WIDE_PROPORTIONS * taken_short:
        is_large = equivalent < LARGE_SENSOR_CROP * number(Tag.FocalLength)
        diagonal = math.hypot(taken_long, taken_long * (2 / 3 if is_large else 3 / 4))
    if not equivalent and all(taken):  # many system cameras give the true focal length and the pixel pitch instead
        unit = MILLIMETRES_IN_UNIT.get(int(number(Tag.FocalPlaneResolutionUnit)), 25.4)
        equivalent = number(Tag.FocalLength) * number(Tag.FocalPlaneXResolution) / unit * FILM_DIAGONAL / diagonal
    if not PLAUSIBLE_EQUIVALENTS[0] <= equivalent <= PLAUSIBLE_EQUIVALENTS[1]:
        return None
    scales = short / taken_short, long / taken_long
    # A crop to other proportions most often keeps one side whole.
    return ExifFocal(equivalent / FILM_DIAGONAL * diagonal * max(scales), not math.isclose(*scales, rel_tol=0.02))


def _tags(source: Image.Image) -> dict[int, Any]:
    try:
        exif = source.getexif()
        return {Tag.Orientation: exif.get(Tag.Orientation), **exif.get_ifd(ExifTags.IFD.Exif)}
    except (OSError, ValueError, SyntaxError, TypeError, struct.error):
        return {}
