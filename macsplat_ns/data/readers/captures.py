"""People's own captures: photos with a nerfstudio transforms.json, a COLMAP model or LLFF's cameras."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from macsplat_ns.data.loading import photo_size
from macsplat_ns.data.readers.files import FileFinder, folder_name, photos_of, some_of
from macsplat_ns.data.scenes import Frame, Scene
from macsplat_ns.errors import InputError
from macsplat_ns.formats.colmap import count_images, is_colmap_model, read_colmap
from macsplat_ns.formats.llff import read_llff
from macsplat_ns.formats.transforms_json import FrameEntry, read_transforms, write_transforms
from macsplat_ns.geometry.cameras import Camera

CAMERA_FILE = "transforms.json"
MAX_REMOTENESS = 10_000  # the distance to the origin, over the size of the capture
BLENDER_FILE = "transforms_train.json"
LLFF_FILE = "poses_bounds.npy"
SPARSE_FOLDERS = ("sparse", "colmap/sparse", "distorted/sparse")
REDUCTIONS = ("", "_2", "_4", "_8")  # images_2/ holds images/ at half the size

log = logging.getLogger(__name__)


def is_capture(path: Path) -> bool:
    return camera_file(path).suffix.lower() == ".json" and camera_file(path).is_file()


def camera_file(path: Path) -> Path:
    """Of a capture's folder, or else the path itself."""
    return next((path / name for name in (CAMERA_FILE, BLENDER_FILE) if (path / name).is_file()), path)


def read_capture(path: Path) -> Scene:
    """Read a capture's folder or its JSON file. Frames keep the file's order."""
    json_path, finder = camera_file(path).absolute(), FileFinder()
    folder = json_path.parent

    def locate(name: str) -> Path:
        first, slash, rest = name.removeprefix("./").partition("/")
        for reduction in REDUCTIONS:
            if found := finder.find(folder / f"{first}{reduction}{slash}{rest}"):
                return found
        raise ValueError(f"{folder / name} does not exist")

    transforms, frames = read_transforms(json_path, lambda name: photo_size(locate(name))), []
    for index, entry in enumerate(transforms.frames):
        try:
            depth_path, mask_path = (
                locate(name) if name else None for name in (entry.depth_file_path, entry.mask_path)
            )
            frames.append(Frame(locate(entry.file_path), entry.camera, entry.lens, depth_path, mask_path))
        except ValueError as error:
            raise InputError(f"{json_path}, frame {index} ({entry.file_path}): {error}.") from error
    points = _read_points(folder / transforms.ply_file_path) if transforms.ply_file_path else None
    unused = {finder.find(folder / name) for name in transforms.depth_paths} - {frame.depth_path for frame in frames}
    scene = Scene(folder_name(folder), _fitted(frames, json_path), points_world=points)
    return replace(scene, unused_depth=tuple(sorted(filter(None, unused))))


def is_colmap_project(folder: Path) -> bool:
    return bool(_colmap_models(folder))


def read_colmap_project(folder: Path, photo_folders: Sequence[Path] = ()) -> Scene:
    """The photos of its largest model that still exist, in order of name. `photo_folders` are looked in last."""
    models = _colmap_models(folder := Path(os.path.normpath(folder.absolute())))
    model_folder = max(models, key=count_images) if len(models) > 1 else models[0]
    model, finder = read_colmap(model_folder), FileFinder()
    roots = [model_folder, *model_folder.parents[:3]]
    # The 3DGS scripts leave the raw photos in input/, and undistorted ones, which this model does not fit, in images/.
    is_raw = any(root.name == "distorted" and (root.parent / "input").is_dir() for root in roots)
    names = ["input"] if is_raw else [f"images{reduction}" for reduction in REDUCTIONS]
    for photos in filter(Path.is_dir, [*(root / name for root in roots for name in names), *photo_folders]):
        paths = [finder.find(photos / entry.file_path) for entry in model.frames]
        if any(paths):
            break
    else:
        listed = some_of([entry.file_path for entry in model.frames])
        raise InputError(f"{model_folder} lists {listed}, but the project has no {names[0]}/ with any of them.")

    frames, missing = [], []
    for entry, path in zip(model.frames, paths, strict=True):
        if path is None:
            missing.append(entry.file_path)
            continue
        mask = photos.parent / "masks" / entry.file_path
        mask_path = finder.find(mask.with_name(f"{mask.name}.png")) or finder.find(mask.with_suffix(""))
        frames.append(Frame(path, entry.camera, entry.lens, mask_path=mask_path))
    if missing:
        log.warning("%s is read without %s, which %s does not have.", model_folder, some_of(missing), photos)
    return Scene(folder_name(folder), _fitted(frames, model_folder), points_world=model.points_world)


def is_llff_scene(path: Path) -> bool:
    return (path if path.name == LLFF_FILE else path / LLFF_FILE).is_file()


def read_llff_scene(path: Path) -> Scene:
    """Its file names no photos, so none may be missing."""
    path = (path if path.name == LLFF_FILE else path / LLFF_FILE).absolute()
    cameras = read_llff(path)
    photos = next(filter(None, (photos_of(path.parent / f"images{reduction}") for reduction in REDUCTIONS)), [])
    if len(photos) != len(cameras):
        raise InputError(
            f"{path} has {len(cameras)} cameras, but images/ beside it has {len(photos)} photos. "
            "They are paired in order of name, so their numbers must be the same."
        )
    frames = [Frame(photo, camera) for photo, camera in zip(photos, cameras, strict=True)]
    return Scene(folder_name(path.parent), _fitted(frames, path))


def write_capture(
    json_path: Path, frames: Sequence[Frame], ply_file_path: str | None = None, extra: Mapping[str, Any] | None = None
) -> None:
    """Write the frames' cameras and lenses. Their files stay where they are, named from the JSON's folder.

    `ply_file_path` names sparse points from that folder too, and `extra` holds further keys for the top of the file.
    """
    json_path.parent.mkdir(parents=True, exist_ok=True)

    def relative(path: Path) -> str:
        # Both folders are resolved because ".." leaves a symbolic link by its target's parent.
        return Path(os.path.relpath(path.parent.resolve() / path.name, json_path.parent.resolve())).as_posix()

    def describe(frame: Frame) -> FrameEntry:
        depth_path, mask_path = (relative(path) if path else None for path in (frame.depth_path, frame.mask_path))
        return FrameEntry(relative(frame.image_path), frame.camera, frame.lens, depth_path, mask_path)

    points = {"ply_file_path": ply_file_path} if ply_file_path else {}
    write_transforms(json_path, [describe(frame) for frame in frames], {**points, **(extra or {})})


def _colmap_models(folder: Path) -> list[Path]:
    """Of a project, of its sparse/, or of one model's own folder."""
    named = [folder] if folder_name(folder) == "sparse" or is_colmap_model(folder) else []
    for sparse in (*(folder / name for name in SPARSE_FOLDERS), *named):
        if models := list(filter(is_colmap_model, [*sorted(sparse.glob("[0-9]*")), sparse])):
            return models
    return []


def _fitted(frames: Sequence[Frame], listed_in: Path) -> tuple[Frame, ...]:
    _check_precision(frames, listed_in)
    return tuple(replace(frame, camera=_at_photo_size(frame)) for frame in frames)


def _at_photo_size(frame: Frame) -> Camera:
    """Photos are often shrunk after they were posed. One that is damaged or cropped is refused when it is loaded."""
    height, width = frame.camera.size
    with suppress(InputError):
        stored = photo_size(frame.image_path)
        for rows, columns in (stored, stored[::-1]):  # the camera may be that of the photo turned upright
            if abs(rows * width - columns * height) <= height + width:  # each side may be rounded by a pixel
                return frame.camera.resized((rows, columns))
    return frame.camera


def _check_precision(frames: Sequence[Frame], listed_in: Path) -> None:
    """Map coordinates would be rounded to about half a metre, here and in every splat file."""
    positions = torch.stack([frame.camera.position for frame in frames])
    reach, spread = float(positions.abs().max()), float((positions - positions[0]).abs().max())
    if reach > MAX_REMOTENESS * max(spread, 1):
        raise InputError(
            f"The cameras in {listed_in} are {reach:,.0f} units from the origin, too far for the 32-bit numbers of a "
            "splat to tell them apart. Subtract one offset from all their positions."
        )


def _read_points(path: Path) -> Float[Tensor, "count 3"] | None:
    if not path.is_file():
        log.warning("%s does not exist, so the capture is read without its points.", path)
        return None
    from trimesh.exchange.ply import load_ply  # slow to import, and few captures need it

    try:
        with path.open("rb") as file:
            points = np.array(load_ply(file, skip_materials=True).get("vertices", ()), dtype=np.float32).reshape(-1, 3)
    except (OSError, ValueError, LookupError) as error:
        raise InputError(f'{path} is not a readable PLY file ({error}). Mend it or remove "ply_file_path".') from error
    return torch.from_numpy(points[np.isfinite(points).all(1)])
