"""What the readers of camera files share: their limits, and their checks."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from macsplat_ns.errors import InputError
from macsplat_ns.geometry.cameras import Camera, pinhole

MAX_FRAMES = 10_000  # in one scene, whose overlap takes memory as the square of this
MAX_FILE_MEGABYTES = 32
MAX_INTRINSIC = 1e9
RIGID_TOLERANCE = 5e-3  # admits rotations that were rounded to three decimals


def check_file_size(path: Path, megabytes: int = MAX_FILE_MEGABYTES) -> None:
    if not path.is_file():
        raise InputError(f"{path} does not exist, or is not a file.")
    if (size := path.stat().st_size) > megabytes * 10**6:
        raise InputError(f"{path} has {size / 1e6:,.0f} MB, and the limit for such a file is {megabytes:,} MB.")


def check_frame_count(path: Path, count: int) -> None:
    if count > MAX_FRAMES:
        raise InputError(f"{path} has more than {MAX_FRAMES:,} frames, the limit for one scene. Thin or split it.")


def read_text(path: Path) -> str:
    check_file_size(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise InputError(f"{path} must be saved as UTF-8 text: {error}.") from error


def read_json(path: Path) -> Any:
    check_file_size(path)
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error


def rigid(matrix: Float[np.ndarray, "rows 4"], name: str) -> Float[Tensor, "4 4"]:
    """The transform, whose last row may be left out. A ValueError calls it `name` if it is not rigid."""
    full = np.eye(4, dtype=np.float32)
    with np.errstate(all="ignore"):
        full[: len(matrix)] = matrix
        rotation = full[:3, :3]
        error = max(np.abs(rotation.T @ rotation - np.eye(3)).max(), np.abs(full[3] - (0, 0, 0, 1)).max())
    if not np.isfinite(full).all():
        raise ValueError(f"{name} is not finite")
    if not error <= RIGID_TOLERANCE or np.linalg.det(rotation) < 0:
        raise ValueError(f"{name} is not rigid: it is scaled, sheared, mirrored or transposed")
    return torch.from_numpy(full)


def checked_camera(
    world_from_camera: Float[Tensor, "4 4"], fx: float, fy: float, cx: float, cy: float, size: tuple[int, int]
) -> Camera:
    """The camera, or a ValueError that says why its intrinsics cannot be right."""
    if not all(1 <= value < MAX_INTRINSIC for value in (fx, fy, *size)):
        raise ValueError("the focal lengths, width and height must be in pixels, so finite and at least 1")
    if not (0 < cx < size[1] and 0 < cy < size[0]):
        raise ValueError(f"the principal point ({cx:g}, {cy:g}) lies outside the {size[1]} x {size[0]} image")
    return Camera(world_from_camera, pinhole(fx, fy, cx, cy), size)
