"""nerfstudio's transforms.json, which ScanNet++ uses too. Its OpenGL camera axes go no further than this file."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from torch import Tensor

from macsplat_ns.errors import InputError
from macsplat_ns.formats.camera_files import check_frame_count, checked_camera, read_json, rigid
from macsplat_ns.geometry.cameras import Camera, Lens, swap_opengl_axes

FISHEYE_MODEL = "OPENCV_FISHEYE"
LENS_MODELS = ("OPENCV", FISHEYE_MODEL, "PINHOLE", "SIMPLE_PINHOLE", "RADIAL", "SIMPLE_RADIAL")
COEFFICIENTS = ("k1", "k2", "k3", "k4", "p1", "p2")  # in the order of nerfstudio's distortion_params

SizeOf = Callable[[str], tuple[int, int]]


@dataclass(frozen=True)
class FrameEntry:
    """One frame as the file lists it. Paths have forward slashes, and have not been looked up."""

    file_path: str
    camera: Camera
    lens: Lens
    depth_file_path: str | None = None
    mask_path: str | None = None
    is_bad: bool | None = None
    """ScanNet++'s mark for a blurred photo, if the file gives one."""


@dataclass(frozen=True)
class Transforms:
    frames: tuple[FrameEntry, ...]
    ply_file_path: str | None
    depth_paths: tuple[str, ...]
    """Instant-NGP's depth files, in whatever unit. Those in millimetres are also their frames' `depth_file_path`."""


def read_transforms(path: Path, size_of: SizeOf | None = None) -> Transforms:
    """`size_of` measures the photo of a frame that has no "w" or "h"."""
    document = read_json(path)
    frames = document.get("frames") if isinstance(document, dict) else None
    if not (frames and isinstance(frames, list) and all(isinstance(frame, dict) for frame in frames)):
        raise InputError(f'{path} needs "frames": a list with one object for each photo.')
    check_frame_count(path, len(frames))
    entries = []
    for index, frame in enumerate(frames):
        try:
            own = {key: value for key, value in frame.items() if value is not None}
            entries.append(_parse_frame(document | own, size_of))
        except ValueError as error:
            raise InputError(f"{path}, frame {index} ({frame.get('file_path') or 'unnamed'}): {error}.") from error
    depth_paths = tuple(filter(None, (_parse_path(frame, "depth_path") for frame in frames)))
    return Transforms(tuple(entries), _parse_path(document, "ply_file_path"), depth_paths)


def write_transforms(path: Path, frames: Sequence[FrameEntry], extra: Mapping[str, Any] | None = None) -> None:
    """`extra` holds further keys for the top of the file."""
    entries = [_describe_frame(frame) for frame in frames]
    # nerfstudio reads the lens model only at the top. Our reader lets each frame's own override it.
    document = {"camera_model": entries[0]["camera_model"], **(extra or {}), "frames": entries}
    path.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")


def _parse_frame(fields: dict[str, Any], size_of: SizeOf | None) -> FrameEntry:
    file_path = _parse_path(fields, "file_path")
    if file_path is None:
        raise ValueError('"file_path" is missing')
    if not fields.keys() & {"fl_x", "fl_y", "camera_angle_x", "camera_angle_y"}:
        raise ValueError('"fl_x" is missing; give it or "camera_angle_x", in the frame or at the top of the file')
    if size_of and not fields.keys() >= {"h", "w"}:
        fields = _with_size(fields, *size_of(file_path))
    height, width = _parse_number(fields, "h"), _parse_number(fields, "w")
    cx, cy = (_parse_number({"cx": width / 2, "cy": height / 2} | fields, key) for key in ("cx", "cy"))
    fx, fy = _parse_focal(fields, "x", width), _parse_focal(fields, "y", height)
    fx, fy = (fy if fx is None else fx) or 0.0, (fx if fy is None else fy) or 0.0
    is_millimetres = fields.get("integer_depth_scale") == 0.001
    return FrameEntry(
        file_path,
        checked_camera(_parse_world_from_camera(fields), fx, fy, cx, cy, (round(height), round(width))),
        _parse_lens(fields),
        _parse_path(fields, "depth_file_path") or (_parse_path(fields, "depth_path") if is_millimetres else None),
        _parse_path(fields, "mask_path"),
        None if fields.get("is_bad") is None else str(fields["is_bad"]).lower() in ("true", "1"),
    )


def _with_size(fields: dict[str, Any], height: int, width: int) -> dict[str, Any]:
    """One given side says at which scale the intrinsics are."""
    scales = [_parse_number(fields, key) / side for key, side in (("h", height), ("w", width)) if key in fields]
    scale = scales[0] if scales else 1
    return {"h": height * scale, "w": width * scale} | fields


def _parse_focal(fields: dict[str, Any], axis: str, side: float) -> float | None:
    if f"fl_{axis}" in fields:
        return _parse_number(fields, f"fl_{axis}")
    if (key := f"camera_angle_{axis}") not in fields:
        return None
    if not 0 < (angle := _parse_number(fields, key)) < math.pi:
        raise ValueError(f'"{key}" must be in radians, between 0 and pi, not {angle:g}')
    return side / 2 / math.tan(angle / 2)


def _parse_path(fields: dict[str, Any], key: str) -> str | None:
    return str(fields.get(key) or "").strip().replace("\\", "/") or None


def _parse_number(fields: dict[str, Any], key: str) -> float:
    if key not in fields:
        raise ValueError(f'"{key}" is missing; give it in the frame or at the top of the file')
    try:
        if math.isfinite(number := float(fields[key])):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f'"{key}" must be a finite number, not {fields[key]!r}')


def _parse_world_from_camera(fields: dict[str, Any]) -> Float[Tensor, "4 4"]:
    try:
        matrix = np.array(fields["transform_matrix"], dtype=np.float64)
    except (KeyError, TypeError, ValueError, OverflowError):
        matrix = np.empty(0)
    if matrix.shape not in ((3, 4), (4, 4)):
        raise ValueError('"transform_matrix" must be given, as 4 rows of 4 numbers')
    return swap_opengl_axes(rigid(matrix, '"transform_matrix"'))


def _parse_lens(fields: dict[str, Any]) -> Lens:
    model = str(fields.get("camera_model") or "OPENCV").strip().upper()
    if model not in LENS_MODELS:
        raise ValueError(f"the lens model {model} is not supported; use one of {', '.join(LENS_MODELS)}")
    if isinstance(listed := fields.get("distortion_params"), list):
        fields = fields | dict(zip(COEFFICIENTS, listed, strict=False))
    coefficients = {key: _parse_number(fields, key) for key in COEFFICIENTS if fields.get(key) is not None}
    lens = Lens(**coefficients, fisheye=model == FISHEYE_MODEL or fields.get("is_fisheye") is True)
    for key in ("p1", "p2") if lens.fisheye else ("k4",):
        if coefficients.get(key):
            raise ValueError(f'"{key}" is not supported with the lens model {model}, and must be 0')
    return lens


def _describe_frame(frame: FrameEntry) -> dict[str, Any]:
    camera, coefficients = frame.camera, asdict(frame.lens)
    (fx, fy, cx, cy), (height, width) = camera.pinhole_numbers(), camera.size
    optional = {"depth_file_path": frame.depth_file_path, "mask_path": frame.mask_path, "is_bad": frame.is_bad}
    return {
        "file_path": frame.file_path,
        **{key: value for key, value in optional.items() if value},
        "camera_model": FISHEYE_MODEL if coefficients.pop("fisheye") else "OPENCV",
        **{"fl_x": fx, "fl_y": fy, "cx": cx, "cy": cy, "w": width, "h": height},
        **coefficients,
        "transform_matrix": swap_opengl_axes(camera.world_from_camera).tolist(),
    }
