"""Standing a scene upright, and giving it metres, when no given camera does."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from macsplat_ns.geometry.cameras import Camera
from macsplat_ns.geometry.transforms import Similarity
from macsplat_ns.reconstruction.capture import Photo, evenly
from macsplat_ns.sfm.verticals import EDGE_SIDE, down_from_cameras, down_from_edges, down_from_gimbal, down_from_orbit
from macsplat_ns.threads import side_by_side

EDGE_PHOTOS, EDGE_PIXELS = 12, EDGE_SIDE**2 * 3 // 4
EDGE_STRICTNESS = 0.4  # even a few vertical edges say more than how the camera was held
EARTH_RADIUS = 6_371_000  # metres
MIN_FIXES = 5
LEAST_GPS_ERROR = 1.0  # metres. A slow drift fits the cameras well, so it cannot be measured.
MAX_SCALE_ERROR = 0.1  # even if all of the fixes' error were in their scale
KEPT_FIXES = 0.8


def find_down(photos: Sequence[Photo], is_subject: bool) -> Float[Tensor, "3"]:
    """In the frame of the photos' cameras. A subject's own edges say little: it may lean, or have been laid down."""
    cameras = [photo.frame.camera for photo in photos]
    down = down_from_gimbal(cameras, [photo.geotags.pitch for photo in photos])
    if down is None and not is_subject:
        views = side_by_side(lambda photo: photo.view(photo.size_within(EDGE_PIXELS)), evenly(photos, EDGE_PHOTOS))
        down = down_from_edges(views, EDGE_STRICTNESS)
    if down is None:
        down = down_from_orbit(cameras)
    return down_from_cameras(cameras) if down is None else down


def level_frame(first: Camera, down: Float[Tensor, "3"]) -> Similarity:
    """To a frame at the first camera with y down and z ahead of it, which SuperSplat shows upright."""
    right = F.normalize(first.rotation[:, 0] - down * (first.rotation[:, 0] @ down), dim=0)
    rotation = torch.stack([right, down, torch.linalg.cross(right, down)])
    return Similarity(rotation, -rotation @ first.position)


def metres_per_unit(level_cameras: Sequence[Camera], places: Sequence[tuple[float, float] | None]) -> float | None:
    """By GPS, if that is good enough. Only this one number is kept: the result has no place and no heading."""
    fixes = {place: camera for place, camera in zip(places, level_cameras, strict=True) if place}  # a stale one repeats
    if len(fixes) < MIN_FIXES:
        return None
    # Points of the map are complex numbers, so a turn with a scale is one factor. Altitudes are too poor to help.
    latitudes, longitudes = np.radians([*fixes]).T
    true = EARTH_RADIUS * (np.unwrap(longitudes) * np.cos(latitudes.mean()) + 1j * latitudes)
    ours = np.array([complex(camera.position[0], camera.position[2]) for camera in fixes.values()])
    terms = np.column_stack([ours, np.ones_like(ours)])
    kept, count = np.arange(len(fixes)), max(MIN_FIXES, round(KEPT_FIXES * len(fixes)))
    while True:
        fit = np.linalg.lstsq(terms[kept], true[kept], rcond=None)[0]
        misses = np.abs(terms[kept] @ fit - true[kept])
        if len(kept) == count:
            break
        kept = np.delete(kept, misses.argmax())
    error = max(np.sqrt(np.square(misses).sum() / (count - 2)), LEAST_GPS_ERROR)
    return float(abs(fit[0])) if error < MAX_SCALE_ERROR * abs(fit[0]) * ours[kept].std() else None
