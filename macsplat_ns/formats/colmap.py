"""COLMAP's sparse models. We read and write them ourselves: pycolmap cannot share a process with torch, and a
damaged file should get a message that names it.
"""

import math
import os
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from jaxtyping import Float
from scipy.spatial.transform import Rotation
from torch import Tensor

from macsplat_ns.errors import InputError
from macsplat_ns.formats.camera_files import MAX_FRAMES, check_file_size, check_frame_count, checked_camera, rigid
from macsplat_ns.formats.transforms_json import COEFFICIENTS, FrameEntry
from macsplat_ns.geometry.cameras import Lens

MAX_MODEL_MEGABYTES = 4000  # for each file, most of which is keypoints that we skip
# The lens models that we support: the number that binary files give each, and its parameters.
MODELS = {
    "SIMPLE_PINHOLE": (0, "f cx cy"),
    "PINHOLE": (1, "fx fy cx cy"),
    "SIMPLE_RADIAL": (2, "f cx cy k1"),
    "RADIAL": (3, "f cx cy k1 k2"),
    "OPENCV": (4, "fx fy cx cy k1 k2 p1 p2"),
    "OPENCV_FISHEYE": (5, "fx fy cx cy k1 k2 k3 k4"),
    "FULL_OPENCV": (6, "fx fy cx cy k1 k2 p1 p2 k3 d1 d2 d3"),  # if the denominator's d1 to d3 are 0
    "SIMPLE_RADIAL_FISHEYE": (8, "f cx cy k1"),
    "RADIAL_FISHEYE": (9, "f cx cy k1 k2"),
}
Record = Sequence[Any]
"""The fields of a line of a text file, up to its keypoints or its track."""


@dataclass(frozen=True)
class ColmapModel:
    frames: tuple[FrameEntry, ...]
    """In order of name."""
    points_world: Float[Tensor, "count 3"]


def is_colmap_model(folder: Path) -> bool:
    return (folder / "images.bin").is_file() or (folder / "images.txt").is_file()


def count_images(folder: Path) -> int:
    return sum(1 for _ in _records(_images_path(folder), _binary_image))


def read_colmap(folder: Path) -> ColmapModel:
    """The points' file may be absent."""
    images_path = _images_path(folder)
    cameras_path, points_path = images_path.with_stem("cameras"), images_path.with_stem("points3D")
    images = list(islice(_records(images_path, _binary_image), MAX_FRAMES + 1))
    check_frame_count(images_path, len(images))
    if not images:
        raise InputError(f"{images_path} has no registered images.")
    cameras = {str(record[0]): record[1:] for record in _records(cameras_path, _binary_camera)}
    frames = []
    for image in images:
        try:
            frames.append(_parse_frame(image, cameras))
        except (ValueError, OverflowError) as error:
            raise InputError(f"{images_path} with {cameras_path.name}, frame {image[-1]}: {error}.") from error
    return ColmapModel(tuple(sorted(frames, key=lambda frame: frame.file_path)), _read_points(points_path))


def write_colmap(
    folder: Path,
    frames: Sequence[FrameEntry],
    points_world: Float[Tensor, "count 3"],
    colours: Float[Tensor, "count 3"],
) -> None:
    """A binary model with a camera for each frame. `file_path` is the name within images/; colours are in [0, 1]."""
    cameras, images = [], []
    for number, frame in enumerate(frames, 1):
        camera, (model_id, keys) = frame.camera.to("cpu"), MODELS[_model_for(frame.lens)]
        (fx, fy, cx, cy), (height, width) = camera.pinhole_numbers(), camera.size
        values = {"fx": fx, "fy": fy, "cx": cx, "cy": cy, **asdict(frame.lens)}
        parameters = [values.get(key, 0.0) for key in keys.split()]
        cameras.append(struct.pack(f"<IiQQ{len(parameters)}d", number, model_id, width, height, *parameters))
        rotation = camera.rotation.double().T
        x, y, z, w = Rotation.from_matrix(rotation.numpy()).as_quat().tolist()
        pose = struct.pack("<I7dI", number, w, x, y, z, *(-rotation @ camera.position.double()).tolist(), number)
        images.append(pose + os.fsencode(frame.file_path) + struct.pack("<xQ", 0))  # it has no keypoints
    levels = (255 * colours.clamp(0, 1)).round().byte().tolist()
    points = [
        struct.pack("<Q3d3BdQ", number, *point, *colour, -1, 0)  # with no error and no track
        for number, (point, colour) in enumerate(zip(points_world.tolist(), levels, strict=True), 1)
    ]
    folder.mkdir(parents=True, exist_ok=True)
    for name, records in (("cameras", cameras), ("images", images), ("points3D", points)):
        (folder / f"{name}.bin").write_bytes(struct.pack("<Q", len(records)) + b"".join(records))


def _images_path(folder: Path) -> Path:
    """Binary files are preferred, as COLMAP prefers them."""
    return folder / ("images.bin" if (folder / "images.bin").is_file() else "images.txt")


def _model_for(lens: Lens) -> str:
    if lens.fisheye:
        return "OPENCV_FISHEYE"
    return "PINHOLE" if lens == Lens() else "FULL_OPENCV" if lens.k3 else "OPENCV"


def _parse_frame(image: Record, cameras: dict[str, Record]) -> FrameEntry:
    if len(image) != 10:
        raise ValueError("an image needs an id, a quaternion, a translation, a camera id and a name")
    if (camera := cameras.get(str(image[8]))) is None:
        raise ValueError(f"camera {image[8]} is not listed")
    model, width, height, *parameters = camera
    if (model := model.upper()) not in MODELS:
        raise ValueError(f"the lens model {model} is not supported; use one of {', '.join(MODELS)}")
    keys, numbers = MODELS[model][1].split(), [float(parameter) for parameter in parameters]
    if len(numbers) != len(keys) or not all(map(math.isfinite, numbers)):
        raise ValueError(f"the lens model {model} needs {len(keys)} finite parameters")
    values = dict(zip(keys, numbers, strict=True))
    if any(values.get(key) for key in ("d1", "d2", "d3")):
        raise ValueError("the lens model FULL_OPENCV is supported only with k4, k5 and k6 at 0")

    w, x, y, z, *translation = (float(field) for field in image[1:8])
    scale = w * w + x * x + y * y + z * z  # kept, so that a quaternion of the wrong length is refused
    rotation = scale * torch.tensor(Rotation.from_quat([x, y, z, w]).as_matrix()).T
    matrix = torch.column_stack([rotation, -rotation @ rotation.new_tensor(translation)]).numpy()
    fx, fy = (values["f" if "f" in values else key] for key in ("fx", "fy"))
    return FrameEntry(
        image[9].replace("\\", "/"),
        checked_camera(rigid(matrix, "the pose"), fx, fy, values["cx"], values["cy"], (int(height), int(width))),
        Lens(**{key: values[key] for key in COEFFICIENTS if key in values}, fisheye="FISHEYE" in model),
    )


def _read_points(path: Path) -> Float[Tensor, "count 3"]:
    records = _records(path, _binary_point) if path.exists() else ()
    try:
        points = np.fromiter(((float(x), float(y), float(z)) for _, x, y, z, *_ in records), (np.float64, 3))
    except ValueError as error:
        raise InputError(f"{path} has a line that is not a point: {error}.") from error
    points_world = torch.from_numpy(points).float()
    return points_world[points_world.isfinite().all(1)]


def _records(path: Path, read_binary: Callable[[IO[bytes]], Record]) -> Iterator[Record]:
    check_file_size(path, MAX_MODEL_MEGABYTES)
    try:
        if path.suffix == ".bin":
            with path.open("rb") as file:
                for _ in range(*_unpack(file, "Q")):
                    yield read_binary(file)
        else:
            with path.open(encoding="utf-8-sig", errors="surrogateescape") as text:
                lines = (line for line in map(str.strip, text) if line and not line.startswith("#"))
                yield from _text_images(lines) if path.stem == "images" else map(str.split, lines)
    except (OSError, ValueError, OverflowError, struct.error) as error:
        raise InputError(f"{path} cannot be read as part of a COLMAP model: {error}.") from error


def _text_images(lines: Iterator[str]) -> Iterator[Record]:
    """Editors add and drop blank lines, so keypoints are told by their form: triples of numbers."""
    for line in lines:
        if not (re.fullmatch(r"[-+.e\d\s]*", line) and len(line.split()) % 3 == 0):
            yield line.split(maxsplit=9)


def _binary_camera(file: IO[bytes]) -> Record:
    camera_id, model_id, width, height = _unpack(file, "IiQQ")
    for name, (number, keys) in MODELS.items():
        if number == model_id:
            return camera_id, name, width, height, *_unpack(file, f"{len(keys.split())}d")
    raise ValueError(f"camera {camera_id} has lens model {model_id}, which is none of {', '.join(MODELS)}")


def _binary_image(file: IO[bytes]) -> Record:
    fields, name = _unpack(file, "I7dI"), b"".join(iter(lambda: _unpack(file, "c")[0], b"\0"))
    file.seek(24 * _unpack(file, "Q")[0], os.SEEK_CUR)
    return *fields, os.fsdecode(name)


def _binary_point(file: IO[bytes]) -> Record:
    *fields, track_length = _unpack(file, "Q3d3BdQ")
    file.seek(8 * track_length, os.SEEK_CUR)
    return fields


def _unpack(file: IO[bytes], layout: str) -> tuple[Any, ...]:
    size = struct.calcsize(f"<{layout}")
    if len(data := file.read(size)) < size:
        raise ValueError("it ends too soon")
    return struct.unpack(f"<{layout}", data)
