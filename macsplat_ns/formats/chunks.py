"""pixelSplat's .torch chunks, in which most of the field keeps RealEstate10K, ACID, DL3DV and DTU.

A photo is never unpacked. Its path, CHUNK.torch/OFFSET+LENGTH/NAME, says which bytes of the chunk to read.
"""

import functools
import json
import mmap
import pickle
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float

from macsplat_ns.errors import InputError
from macsplat_ns.formats.camera_files import check_frame_count, checked_camera, read_json, rigid
from macsplat_ns.geometry.cameras import Camera

SUFFIX, INDEX_FILE = ".torch", "index.json"
CHUNK_BYTES = 10**8
SPAN = re.compile(r"(\d+)\+(\d+)")


@dataclass(frozen=True)
class ChunkedScene:
    timestamps: list[int]
    rows: Float[np.ndarray, "frames 18"]
    """fx, fy, cx and cy as shares of the photo's sides, two zeros, and camera_from_world's first three rows."""
    spans: list[tuple[int, int]]
    """Where each photo's bytes start in the chunk, and how many they are."""


def scenes_in_chunks(path: Path) -> list[tuple[Path, str]]:
    """The chunk and key of each scene in a chunk, or in a folder of them. An index.json saves opening them all."""
    chunks = [path] if path.suffix == SUFFIX and path.is_file() else sorted(path.glob(f"*{SUFFIX}"))
    if not (chunks and (index_path := chunks[0].with_name(INDEX_FILE)).is_file()):
        return [(chunk, key) for chunk in chunks for key in read_chunk(chunk)]
    index, by_name = read_json(index_path), {chunk.name: chunk for chunk in chunks}
    if not (isinstance(index, dict) and all(isinstance(name, str) for name in index.values())):
        raise InputError(f"{index_path} must give the name of each scene's chunk.")
    found = [(by_name[name], key) for key, name in index.items() if name in by_name]
    return sorted(found, key=lambda scene: scene[0].name)


def read_chunk(chunk: Path) -> dict[str, ChunkedScene]:
    """By key. No photo is read, and no code in the file is run."""
    try:
        status = chunk.stat()
        return _read_chunk(chunk, status.st_size, status.st_mtime_ns)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise InputError(f"{chunk} is not a chunk of scenes: it is damaged, or holds more than plain data.") from error
    except (LookupError, AttributeError, TypeError, ValueError) as error:
        raise InputError(
            f"{chunk} must list scenes, each with a key and as many timestamps as cameras and images ({error})."
        ) from error


@functools.lru_cache(maxsize=2)
def _read_chunk(chunk: Path, *_stamp: int) -> dict[str, ChunkedScene]:
    entries = torch.load(chunk, map_location="cpu", weights_only=True, mmap=True)
    images = [image for entry in entries for image in entry["images"] if image.numel()]
    if not images or not all(image.dtype == torch.uint8 and image.is_contiguous() for image in images):
        raise ValueError("its images are not the bytes of picture files")
    # The tensors lie in one mapping of the file, so finding the first of them there places all the rest.
    first = min(images, key=torch.Tensor.data_ptr)
    with chunk.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        start = first.data_ptr() - contents.find(first.numpy().tobytes())
    scenes = {}
    for entry in entries:
        check_frame_count(chunk, len(entry["images"]))
        spans = [(max(image.data_ptr() - start, 0), image.numel()) for image in entry["images"]]
        timestamps, rows = torch.as_tensor(entry["timestamps"]).long().tolist(), entry["cameras"].numpy().astype(float)
        if len(timestamps) != len(spans) or rows.shape != (len(spans), 18) or not spans:
            raise ValueError(f"{entry['key']} does not")
        scenes[str(entry["key"])] = ChunkedScene(timestamps, rows, spans)
    return scenes


def embedded_path(chunk: Path, span: tuple[int, int], name: str) -> Path:
    return chunk / f"{span[0]}+{span[1]}" / name


def is_embedded(path: Path) -> bool:
    return path.parent.parent.suffix == SUFFIX and SPAN.fullmatch(path.parent.name) is not None


def file_of(path: Path) -> Path:
    """The file on disk that holds the photo."""
    return path.parents[1] if is_embedded(path) else path


def read_embedded(path: Path) -> bytes:
    offset, length = map(int, path.parent.name.split("+"))
    with file_of(path).open("rb") as file:
        file.seek(offset)
        return file.read(length)


def camera_from_row(row: Float[np.ndarray, "18"], size: tuple[int, int], unit: float = 1.0) -> Camera:
    """`unit` is the length of the row's unit in the camera's. A row that is no camera raises ValueError."""
    world_from_camera = rigid(row[6:].reshape(3, 4), "the pose").double().inverse().float().contiguous()
    world_from_camera[:3, 3] *= unit
    fx, fy, cx, cy = (row[:4] * (*size[::-1], *size[::-1])).tolist()
    return checked_camera(world_from_camera, fx, fy, cx, cy, size)


def chunk_entry(key: str, cameras: Sequence[Camera], photos: Sequence[bytes]) -> dict[str, Any]:
    """A photo that is given several times is stored once."""
    rows = []
    for camera in cameras:
        intrinsics = torch.tensor(camera.pinhole_numbers()) / torch.tensor(2 * camera.size[::-1])
        camera_from_world = camera.world_from_camera.double().inverse()[:3].float()
        rows.append(torch.cat([intrinsics, torch.zeros(2), camera_from_world.flatten()]))
    stored = {photo: torch.frombuffer(bytearray(photo), dtype=torch.uint8) for photo in set(photos)}
    images = [stored[photo] for photo in photos]
    return {
        "key": key,
        "url": "",
        "timestamps": torch.arange(len(rows)),
        "cameras": torch.stack(rows),
        "images": images,
    }


def write_chunks(folder: Path, entries: Iterable[dict[str, Any]]) -> None:
    """With their index.json. Only one chunk is in memory at a time."""
    folder.mkdir(parents=True, exist_ok=True)
    index, pending, size = {}, [], 0

    def flush() -> None:
        name = f"{len(set(index.values())):06d}{SUFFIX}"
        with (folder / name).open("wb") as file:
            torch.save(pending, file)
        index.update({entry["key"]: name for entry in pending})
        pending.clear()

    for entry in entries:
        pending.append(entry)
        size += sum({image.data_ptr(): image.numel() for image in entry["images"]}.values())
        if size >= CHUNK_BYTES:
            flush()
            size = 0
    if pending:
        flush()
    (folder / INDEX_FILE).write_bytes(json.dumps(index).encode())
