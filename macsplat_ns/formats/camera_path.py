"""Cameras to render from: a path from our viewer or nerfstudio's, or a transforms.json, whose photos need not exist."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from macsplat_ns.errors import InputError
from macsplat_ns.formats.camera_files import checked_camera, read_json, rigid
from macsplat_ns.formats.crop import Crop, parse_crop, three_numbers
from macsplat_ns.formats.photos import check_pixel_count
from macsplat_ns.formats.transforms_json import read_transforms
from macsplat_ns.formats.video import FRAMES_PER_SECOND
from macsplat_ns.geometry.cameras import Camera, swap_opengl_axes

MAX_FRAME_RATE = 1000


@dataclass(frozen=True)
class CameraPath:
    cameras: list[Camera]
    rate: int
    """How many of them a video shows in a second."""
    crop: Crop | None
    background: tuple[float, ...] | None


def read_camera_path(path: Path) -> CameraPath:
    document = read_json(path)
    try:
        if "camera_path" in document:
            cameras = [_viewer_camera(document, entry) for entry in document["camera_path"]]
        else:
            cameras = [frame.camera for frame in read_transforms(path).frames]
        if not cameras:
            raise ValueError('"camera_path" is empty')
        frame_rate = document.get("fps", FRAMES_PER_SECOND)
        if not (isinstance(frame_rate, int | float) and 0 < frame_rate <= MAX_FRAME_RATE):
            raise ValueError(f'"fps" must be a positive number up to {MAX_FRAME_RATE}, not {frame_rate!r}')
        check_pixel_count(f"A camera in {path}", *max((camera.size for camera in cameras), key=math.prod))
        crop = parse_crop(document["crop"]) if document.get("crop") else None
        background = crop.background if crop else None  # nerfstudio keeps one only with a crop
        if "camera_path" in document and "background" in document:
            background = tuple(three_numbers(document["background"], "background"))
        return CameraPath(cameras, max(1, round(frame_rate)), crop, background)
    except (ValueError, KeyError, TypeError, ArithmeticError) as error:
        raise InputError(f"{path} cannot be read as a viewer's camera path or a transforms.json: {error}.") from error


def _viewer_camera(document: dict[str, Any], entry: dict[str, Any]) -> Camera:
    height, width = int(document["render_height"]), int(document["render_width"])
    if document.get("camera_type", "perspective") != "perspective":
        raise ValueError("only perspective cameras can be rendered")
    if not 0 < entry["fov"] < 180:
        raise ValueError(f'"fov" must be between 0 and 180 degrees, not {entry["fov"]}')
    focal = height / 2 / math.tan(math.radians(entry["fov"]) / 2)
    matrix = rigid(np.array(entry["camera_to_world"], float).reshape(4, 4), '"camera_to_world"')
    return checked_camera(swap_opengl_axes(matrix), focal, focal, width / 2, height / 2, (height, width))
