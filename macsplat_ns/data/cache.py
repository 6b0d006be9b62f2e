"""Prepared data on disk. It lies outside the data set, and any of it may be deleted at any time."""

import hashlib
import os
import uuid
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import numpy as np
from filelock import FileLock
from platformdirs import user_cache_path

from macsplat_ns.formats.writing import replacing

VERSION = 1  # raise it when the same sources would be prepared differently
Arrays = dict[str, np.ndarray]


def cache_root() -> Path:
    return Path(os.environ.get("MACSPLAT_CACHE") or user_cache_path("mac-splat")).expanduser().absolute()


def scene_folder(path: Path, key: str | None = None) -> Path:
    """The place for what is prepared from the scene at `path`. Links to one scene share it."""
    path = path.resolve()
    return cache_root() / "scenes" / f"{path.name[:50]}-{digest(str(path), key)}"


def digest(*values: object) -> str:
    """A short name for plain values and arrays."""
    state = hashlib.sha256(bytes([VERSION]))
    for value in values:
        state.update(value.tobytes() if isinstance(value, np.ndarray) else ascii(value).encode())
    return state.hexdigest()[:16]


def file_stamp(path: Path | None) -> tuple[int, int] | None:
    """It changes when the file does."""
    if path is not None:
        with suppress(OSError):
            status = path.stat()
            return status.st_size, status.st_mtime_ns
    return None


def cached(path: Path, make: Callable[[], Arrays]) -> Arrays:
    """The arrays at `path`. If they are missing or damaged, one process makes them while any others wait."""
    if (arrays := read_arrays(path)) is None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if (arrays := read_arrays(path)) is None:
                write_arrays(path, arrays := make())
    return arrays


def read_arrays(path: Path) -> Arrays | None:
    try:
        with path.open("rb") as file, np.load(file) as archive:
            return dict(archive)
    except (FileNotFoundError, zipfile.BadZipFile, ValueError, EOFError):
        return None


def write_arrays(path: Path, arrays: Arrays) -> None:
    with cache_file(path) as file:
        np.savez(file, **arrays)  # pyright: ignore[reportArgumentType]


@contextmanager
def cache_file(path: Path) -> Iterator[IO[bytes]]:
    """Several processes may write it at once, and someone may delete its folder meanwhile."""
    with suppress(FileNotFoundError), replacing(path, path.with_name(f".{uuid.uuid4().hex}")) as file:
        yield file
