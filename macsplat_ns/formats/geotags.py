"""Where a photo was taken, and how far a drone's camera looked down. Damaged tags say nothing."""

import math
import re
import struct
from dataclasses import dataclass, field

from PIL import ExifTags, Image

GPS = ExifTags.GPS
GIMBAL_PITCH = re.compile(r"GimbalPitchDegree\W+?([-+]?\d+(?:\.\d+)?)")  # in XMP, as an attribute or an element


@dataclass(frozen=True)
class Geotags:
    place: tuple[float, float] | None = field(default=None, repr=False)
    """Latitude and longitude in degrees. It is private, so it goes into no file and no message."""
    pitch: float | None = None
    """In degrees above the horizon."""


def read_geotags(source: Image.Image) -> Geotags:
    pitch = GIMBAL_PITCH.search(str(source.info.get("xmp")))
    return Geotags(_place(source), float(pitch[1]) if pitch else None)


def _place(source: Image.Image) -> tuple[float, float] | None:
    def angle(tag: int, side: int) -> float:
        degrees, minutes, seconds = map(float, tags[tag])
        return (degrees + minutes / 60 + seconds / 3600) * (-1 if tags[side] in ("S", "W") else 1)

    try:
        tags = source.getexif().get_ifd(ExifTags.IFD.GPSInfo)
        place = angle(GPS.GPSLatitude, GPS.GPSLatitudeRef), angle(GPS.GPSLongitude, GPS.GPSLongitudeRef)
    except (KeyError, OSError, ValueError, SyntaxError, TypeError, ZeroDivisionError, struct.error):
        return None
    return place if any(place) and all(map(math.isfinite, place)) else None  # zeros stand for no fix
