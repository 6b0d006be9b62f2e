"""The names that users meet. It imports nothing heavy, so that --help can."""

from pathlib import Path
from typing import Literal

from macsplat_ns.errors import InputError

Quality = Literal["draft", "normal", "best"]
Export = Literal["html", "spz", "sog", "colmap", "depth", "video"]

SPLAT_FILE = "splat.ply"
POINTS_FILE = "points.ply"
PREVIEW_FILE = "preview.jpg"
VIDEO_FILE = "flight.mp4"


def find_splat(source: Path) -> Path:
    """A result's own splat, or else the file that was named."""
    if source.is_dir() and not (source / SPLAT_FILE).is_file():
        raise InputError(f"{source} is not a folder that `mac-splat reconstruct` wrote: it has no {SPLAT_FILE} in it.")
    return source / SPLAT_FILE if source.is_dir() else source
