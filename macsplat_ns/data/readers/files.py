"""Finding the files that a camera file names."""

import os
from collections.abc import Sequence
from pathlib import Path

from macsplat_ns.formats.photos import PHOTO_SUFFIXES

ENDINGS = ("", *PHOTO_SUFFIXES, ".npy")


class FileFinder:
    """Forgives a missing extension and other letter case, and lists each folder at most once."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, Path]] = {}

    def find(self, path: Path) -> Path | None:
        if path.is_file():
            return path
        if path.parent not in self._listings:
            files = sorted(file for file in path.parent.glob("*") if file.is_file())
            self._listings[path.parent] = {file.name.lower(): file for file in files}
        listing = self._listings[path.parent]
        return next((listing[name] for end in ENDINGS if (name := path.name.lower() + end) in listing), None)


def folder_name(folder: Path) -> str:
    """A name for "." and ".." too. A symbolic link keeps its own."""
    return Path(os.path.normpath(folder.absolute())).name


def photos_of(folder: Path) -> list[Path]:
    """In order of name."""
    return sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() in PHOTO_SUFFIXES)


def describe_contents(folder: Path) -> str:
    """A sentence for a message about a layout that is not known."""
    entries = sorted(folder.glob("[!.]*"), key=lambda path: (path.suffix.lower() in PHOTO_SUFFIXES, path.name))
    return f"It has {some_of([path.name + '/' * path.is_dir() for path in entries]) or 'nothing in it'}."


def some_of(names: Sequence[str]) -> str:
    """The first few, for a message."""
    return ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")
