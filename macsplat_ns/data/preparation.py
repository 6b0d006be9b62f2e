"""Views kept in the cache, for frames that are slow to load, and filling the cache ahead of training."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
import torch
from filelock import FileLock

from macsplat_ns.data.cache import Arrays, cache_root, digest, file_stamp, read_arrays, write_arrays
from macsplat_ns.data.loading import DEPTH_UNIT, load_photo, load_view
from macsplat_ns.data.mesh_depth import load_mesh
from macsplat_ns.data.overlap import DEFAULT_OVERLAP
from macsplat_ns.data.scenes import Frame, Scene
from macsplat_ns.data.sources import SceneSource
from macsplat_ns.data.undistortion import view_camera
from macsplat_ns.errors import InputError, SampleError
from macsplat_ns.formats.chunks import is_embedded
from macsplat_ns.geometry.views import View
from macsplat_ns.progress import in_parallel

LARGE_PHOTO_PIXELS = 1_000_000
RESERVE_GIGABYTES = 5  # of the cache's disk stay free, so that it never costs a run its checkpoints
JPEG = (cv2.IMWRITE_JPEG_QUALITY, 95, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444)

FRAMES_IN_A_SAMPLE = 3


def load_square(scene: Scene, frame: Frame, size: int, exact: bool) -> View:
    """The frame's centre square. Its colours come from a JPEG copy at that size, unless they must be `exact`."""
    path = stored_path(scene, frame, size)
    try:
        if path is None or (exact and frame.mesh_path is None):
            return load_view(frame, (size, size))
        view = _decode(read_arrays(path) or store_view(path, frame, size), frame, size)
        return replace(view, image=load_photo(frame, (size, size))[0]) if exact else view
    except InputError as error:  # one of the frame's own files; a fault of the cache's disk is an OSError
        raise SampleError(str(error)) from error


def stored_path(scene: Scene, frame: Frame, size: int) -> Path | None:
    """Named after all that the view is made from. None if the frame is quick to load as it is."""
    camera = frame.camera
    if is_embedded(frame.image_path):  # chunks are streamed, however large
        return None
    if scene.cache is None or (frame.mesh_path is None and math.prod(camera.size) < LARGE_PHOTO_PIXELS):
        return None
    files = [(path, file_stamp(path)) for path in frame.paths]
    name = digest(files, frame.lens, camera.size, camera.world_from_camera.numpy(), camera.intrinsics.numpy())
    return scene.cache / f"views-{size}" / f"{name}.npz"


def store_view(path: Path, frame: Frame, size: int) -> Arrays:
    """What is returned does not depend on whether the disk had room for it."""
    arrays = _encode(load_view(frame, (size, size)))
    if has_room(path.parent):
        write_arrays(path, arrays)
    return arrays


def has_room(folder: Path) -> bool:
    folder.mkdir(parents=True, exist_ok=True)
    return shutil.disk_usage(folder).free > RESERVE_GIGABYTES * 10**9


def _encode(view: View) -> Arrays:
    pixels = cv2.cvtColor((255 * view.image).round().byte().numpy(), cv2.COLOR_RGB2BGR)
    arrays = {"photo": cv2.imencode(".jpg", pixels, JPEG)[1]}
    if not view.valid.all():
        arrays["valid"] = cv2.imencode(".png", view.valid.byte().numpy())[1]
    if view.depth is not None:
        steps = (view.depth / DEPTH_UNIT).round().numpy()
        if steps.max() < 2**16:
            arrays["depth"] = cv2.imencode(".png", steps.astype(np.uint16))[1]
        else:
            arrays["far_depth"] = steps
    return arrays


def _decode(arrays: Arrays, frame: Frame, size: int) -> View:
    maps = {key: data if data.ndim > 1 else cv2.imdecode(data, cv2.IMREAD_UNCHANGED) for key, data in arrays.items()}
    image = torch.from_numpy(cv2.cvtColor(maps["photo"], cv2.COLOR_BGR2RGB)).float().div_(255)
    valid = torch.from_numpy(maps["valid"] > 0 if "valid" in maps else np.ones((size, size), bool))
    steps = maps.get("depth", maps.get("far_depth"))
    depth = None if steps is None else torch.from_numpy(steps.astype(np.float32)).mul_(DEPTH_UNIT)
    return View(image, view_camera(frame, (size, size)), valid, depth)


@dataclass(frozen=True)
class Prepared:
    frames: int
    usable_frames: int
    """Those that can be a context view at the default overlap."""
    stored_bytes: int
    faults: Sequence[str]
    """One message for each frame that cannot be read."""


def prepare_scene(source: SceneSource, size: int) -> Prepared:
    """Measure the overlap and store the views, leaving what is already done. A bad scene raises InputError."""
    scene = source.scene
    assert scene.cache is not None
    folder = scene.cache / f"views-{size}"
    with FileLock(folder.with_suffix(".lock")):
        faults = _store_views(scene, folder, size)
    readable = np.array([index not in faults for index in range(len(scene.frames))])
    if faults and readable.sum() < FRAMES_IN_A_SAMPLE:
        raise InputError(
            f"{len(faults)} of its {len(readable)} frames cannot be read, which leaves too few for a sample. "
            f"The first: {faults[min(faults)]}"
        )
    usable = int(source.candidates(DEFAULT_OVERLAP, readable, readable).pairs.any(1).sum())
    stored_bytes = sum(path.stat().st_size for path in scene.cache.rglob("[!.]*") if path.is_file())
    return Prepared(len(scene.frames), usable, stored_bytes, list(faults.values()))


def _store_views(scene: Scene, folder: Path, size: int) -> dict[int, str]:
    """The faults, by frame. Frames that are too quick to load to be worth storing are read all the same."""
    frames = list(scene.frames)
    paths = [stored_path(scene, frame, size) for frame in frames]
    for outdated in set(folder.glob("*")).difference(paths):
        outdated.unlink(missing_ok=True)
    unread = [index for index, path in enumerate(paths) if path is None or not path.exists()]
    for mesh_path in filter(None, {frames[index].mesh_path for index in unread}):
        load_mesh(mesh_path)  # once, and not in every thread

    def store(index: int) -> str | None:
        path = paths[index]
        if path is not None and not has_room(folder):
            raise OSError(
                f"The disk of {cache_root()} has under {RESERVE_GIGABYTES} GB free. "
                "Make room, or set MACSPLAT_CACHE to a folder on another disk."
            )
        try:
            if path is None:
                load_view(frames[index], (size, size))
            else:
                store_view(path, frames[index], size)
        except InputError as error:
            return str(error)
        return None

    faults = zip(unread, in_parallel(store, unread, f"Storing the views of {scene.name}"), strict=True)
    return {index: fault for index, fault in faults if fault is not None}
