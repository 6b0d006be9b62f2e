"""Short names for the contents of data and weights. They survive a move or a copy, and no edit."""

import hashlib
from pathlib import Path

import numpy as np

from macsplat_ns.data.cache import cached, digest, file_stamp, scene_folder
from macsplat_ns.data.datasets import find_scenes, read_splits
from macsplat_ns.data.sources import SceneSource, pack_scene
from macsplat_ns.errors import InputError
from macsplat_ns.evaluation.lists import lists_in
from macsplat_ns.formats.chunks import file_of, is_embedded, read_embedded
from macsplat_ns.formats.writing import file_digest
from macsplat_ns.network.weights.files import WEIGHT_SUFFIXES
from macsplat_ns.progress import in_parallel


def of_training_data(data: Path) -> str:
    """The held-out scenes count by name alone, because a run only records them."""
    splits = read_splits(data)
    held_out = [source.name for source in splits.held_out]
    return digest([of_scene(source) for source in splits.training], held_out, splits.held_out_frames)


def of_scored_data(data: Path, held_out_only: bool) -> str:
    found = find_scenes(data)
    sources = read_splits(data).held_out if held_out_only else found.sources
    held_out = [source.name for source in found.held_out]
    return digest([of_scene(source) for source in sources], held_out, found.test_listing, of_lists(data))


def of_scene(source: SceneSource) -> str:
    try:
        scene = source.scene
    except InputError:  # it is left out, until someone mends it
        return source.name
    files = list(
        dict.fromkeys(path for frame in scene.frames for path in frame.paths if path and file_of(path).is_file())
    )

    def read() -> dict[str, np.ndarray]:
        return {"digests": np.array(list(in_parallel(of_file, files, f"Reading {source.name}")))}

    # A data set is read once. Later, its files' sizes and dates tell whether to read a scene again.
    stamps = digest([(str(path), file_stamp(file_of(path))) for path in files])
    contents = cached(scene_folder(source.path, source.key) / f"contents-{stamps}.npz", read)["digests"]
    cameras = [array for name, array in pack_scene(scene).items() if name != "paths"]
    return digest(source.name, [path.name for path in files], contents, *cameras)


def of_lists(path: Path) -> str:
    """A list's name decides its split."""
    return digest([(file.name, of_file(file)) for file in (lists_in(path) if path.is_dir() else [path])])


def of_renders(folder: Path) -> str:
    files = sorted([*folder.glob("*/color/*.png"), *folder.glob("*.ply")])
    digests = in_parallel(of_file, files, f"Reading {folder.name}")
    return digest([file.relative_to(folder).as_posix() for file in files], list(digests))


def of_weights(source: str) -> str:
    """A hub name stands for itself, because what was downloaded under it is never updated."""
    files = weight_files(source)
    return digest([of_file(file) for file in files]) if files else source


def weight_files(source: str) -> list[Path]:
    """With the config.json that gives their sizes."""
    if (path := Path(source).expanduser()).is_dir():
        files = [*sorted(file for file in path.iterdir() if file.suffix in WEIGHT_SUFFIXES), path / "config.json"]
    else:
        files = [path, path.with_name("config.json")] if path.is_file() else []
    return [file for file in files if file.is_file()]


def of_file(path: Path) -> str:
    try:
        return hashlib.sha256(read_embedded(path)).hexdigest() if is_embedded(path) else file_digest(path)
    except PermissionError:  # whatever needs the file will say so
        return "unreadable"
