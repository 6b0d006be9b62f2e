"""What the page shows: a splat, with the cameras and photos of the result that it lies in."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from macsplat_ns.errors import InputError
from macsplat_ns.formats.crop import three_numbers
from macsplat_ns.formats.ply_rows import Rows, read_rows

CAMERA_FILE = "transforms.json"
PHOTO_TYPES = {".jpg": "image/jpeg", ".png": "image/png"}
Z_UP = "Vertical Axis: z"  # nerfstudio's comment
BACKGROUND = re.compile(r"Background: #([0-9a-f]{6})")  # ours, in a cropped copy
MAX_ROLL = np.radians(10)


@dataclass(frozen=True)
class Viewpoint:
    world_from_camera: Float[np.ndarray, "3 4"]
    optics: dict[str, float]
    """The intrinsics and the lens, by their names in transforms.json."""
    photo: Path | None


@dataclass(frozen=True)
class Scene:
    splat: Path
    name: str
    rows: Rows
    comments: list[str]
    viewpoints: tuple[Viewpoint, ...] = ()
    result_background: tuple[float, ...] = (0.0, 0.0, 0.0)

    @property
    def background(self) -> tuple[float, ...]:
        chosen = [found[1] for found in map(BACKGROUND.fullmatch, self.comments) if found]
        return tuple(value / 255 for value in bytes.fromhex(chosen[-1])) if chosen else self.result_background

    @property
    def down(self) -> Float[np.ndarray, "3"]:
        """What the photos are level about: an axis of the world, if one fits. SuperSplat takes y to be down."""
        if not self.viewpoints:
            return np.array([0.0, 0, -1] if Z_UP in self.comments else [0.0, 1, 0])
        rights, downs = np.array([each.world_from_camera[:, :2] for each in self.viewpoints]).transpose(2, 0, 1)
        mean = downs.mean(0) if np.linalg.norm(downs.mean(0)) > 0.1 else downs[0]
        mean = mean / np.linalg.norm(mean)
        axes = np.eye(3)[[1, *np.argsort(-np.abs(mean))]]  # y first, as that is where levelling puts it
        for axis in (*axes, np.linalg.eigh(rights.T @ rights)[1][:, 0]):
            if abs(mean @ axis) > 0.5 and np.median(np.abs(rights @ axis)) < np.sin(MAX_ROLL):
                return np.sign(mean @ axis) * axis
        return mean


def open_scene(splat: Path) -> Scene:
    """Any .ply. One in a result's folder, such as a cropped copy, gets that result's cameras and background."""
    splat = splat.parent.resolve() / splat.name
    scene = Scene(splat, splat.stem, *read_rows(splat))
    if not len(scene.rows):
        raise InputError(f"{splat} holds no Gaussians.")
    if not (notes := _result_notes(path := splat.with_name(CAMERA_FILE))):
        return scene
    try:
        viewpoints = tuple(_viewpoint(notes | frame, splat.parent) for frame in notes["frames"])
        background = tuple(three_numbers(notes["background"], "background").tolist())
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not as `mac-splat reconstruct` writes it: {error!r}.") from error
    return replace(scene, name=splat.parent.name, viewpoints=viewpoints, result_background=background)


def _result_notes(path: Path) -> dict[str, Any] | None:
    """Another program's cameras need not be in the frame of a splat that lies beside them."""
    try:
        notes = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error
    return notes if isinstance(notes, dict) and "units" in notes else None


def _viewpoint(fields: dict[str, Any], folder: Path) -> Viewpoint:
    world_from_camera = np.array(fields["transform_matrix"], float).reshape(-1, 4)[:3] * (1, -1, -1, 1)
    optics = {key: float(fields[key]) for key in ("fl_x", "fl_y", "cx", "cy", "w", "h")}
    optics |= {key: float(fields.get(key, 0)) for key in ("k1", "k2", "k3", "k4", "p1", "p2")}
    optics["fisheye"] = float(fields.get("camera_model") == "OPENCV_FISHEYE")
    if world_from_camera.shape != (3, 4) or not np.isfinite(world_from_camera.sum() + sum(optics.values())):
        raise ValueError("a camera is not finite")
    # A result may come from a stranger, and name any file or link to it.
    photo = (folder / fields["file_path"]).resolve()
    is_own = photo.is_relative_to(folder) and photo.suffix.lower() in PHOTO_TYPES and photo.is_file()
    return Viewpoint(world_from_camera, optics, photo if is_own else None)
