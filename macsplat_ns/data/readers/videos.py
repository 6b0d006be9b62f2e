"""RealEstate10K, ACID and DL3DV: pixelSplat's chunks, and DL3DV as it is downloaded. Frames are in order of time."""

import re
from dataclasses import replace
from pathlib import Path

from macsplat_ns.data.loading import photo_size
from macsplat_ns.data.readers.captures import CAMERA_FILE, read_capture
from macsplat_ns.data.readers.dtu import dtu_scene, naming
from macsplat_ns.data.readers.files import FileFinder, folder_name
from macsplat_ns.data.scenes import Frame, Scene
from macsplat_ns.errors import InputError
from macsplat_ns.formats.camera_files import read_json
from macsplat_ns.formats.chunks import camera_from_row, embedded_path, read_chunk
from macsplat_ns.formats.transforms_json import read_transforms

DTU_KEY = re.compile(r"scan\d+(_train\w*)?")
DTU_UNIT = 0.2  # metres
DL3DV_NAME = re.compile(r"[0-9a-f]{64}")
DL3DV_PHOTOS = ("images_4", "images_8", "images_2", "images")  # the first is the size that the field uses


def read_chunked_scene(chunk: Path, key: str) -> Scene:
    """DTU's intrinsics stay as stored, with their converter's error."""
    if (stored := read_chunk(chunk).get(key)) is None:
        raise InputError(f"{chunk} has no scene called {key}.")
    is_dtu = DTU_KEY.fullmatch(key) is not None
    numbers = stored.timestamps if is_dtu else range(len(stored.spans))
    ending = "png" if is_dtu else "jpg"
    paths = [embedded_path(chunk, span, f"{n:06d}.{ending}") for n, span in zip(numbers, stored.spans, strict=True)]
    size, frames = photo_size(paths[0]), []
    for number, row, path in sorted(zip(numbers, stored.rows, paths, strict=True), key=lambda each: each[0]):
        with naming(chunk, f"{number} of {key}"):
            frames.append(Frame(path, camera_from_row(row, size, DTU_UNIT if is_dtu else 1.0), number=number))
    if is_dtu:
        return replace(dtu_scene(chunk, frames), name=key)
    return Scene(key, tuple(frames), "chunks", numbered_count=len(frames))


def is_dl3dv_scene(folder: Path) -> bool:
    """By its name, or by having only reduced photos. nerfstudio's own captures keep the full-size ones too."""
    inner = _inner(folder)
    present = [name for name in DL3DV_PHOTOS if (inner / name).is_dir()]
    is_like = DL3DV_NAME.fullmatch(folder_name(folder)) is not None or "images" not in present
    return is_like and bool(present) and (inner / CAMERA_FILE).is_file()


def read_dl3dv_scene(folder: Path) -> Scene:
    """Its camera file names and describes the full-size photos, whichever were downloaded."""
    inner = _inner(folder.absolute())
    document = read_json(inner / CAMERA_FILE)
    if not (isinstance(document, dict) and {"w", "h"} <= document.keys()):  # someone's own capture
        return read_capture(inner)
    entries = sorted(read_transforms(inner / CAMERA_FILE).frames, key=lambda entry: entry.file_path)
    if Path(entries[0].file_path).parent.name != "images":
        return read_capture(inner)
    photos, finder = next(inner / name for name in DL3DV_PHOTOS if (inner / name).is_dir()), FileFinder()
    paths = []
    for entry in entries:
        # Leaving a frame out would shift the numbers by which the test indices name the others.
        if (path := finder.find(photos / Path(entry.file_path).name)) is None:
            raise InputError(f"{photos} lacks {Path(entry.file_path).name}, which {inner / CAMERA_FILE} lists.")
        paths.append(path)
    size, (height, width) = photo_size(paths[0]), entries[0].camera.size
    if abs(size[1] * height / width - size[0]) > 2:
        raise InputError(
            f"{paths[0]} is {size[1]} x {size[0]} pixels, which does not fit its {width} x {height} camera."
        )
    frames = tuple(
        Frame(path, entry.camera.resized(size), entry.lens, number=number)
        for number, (entry, path) in enumerate(zip(entries, paths, strict=True))
    )
    return Scene(folder_name(folder), frames, "dl3dv", numbered_count=len(frames))


def _inner(folder: Path) -> Path:
    """The benchmark's scenes are one level further down."""
    return folder if (folder / CAMERA_FILE).is_file() else folder / "nerfstudio"
