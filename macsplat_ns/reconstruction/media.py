"""Which of the user's files are photos or videos in their own right."""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from macsplat_ns.data.readers.files import some_of
from macsplat_ns.errors import InputError
from macsplat_ns.formats.photos import HEIF_SUFFIXES, JPEG_SUFFIXES, PHOTO_SUFFIXES, RAW_SUFFIXES
from macsplat_ns.formats.video import VIDEO_SUFFIXES, video_seconds
from macsplat_ns.formats.writing import written_files

OTHER_SUFFIXES = (".gif", ".jxl", ".jp2", ".exr", ".hdr", ".psd", ".ppm", ".pgm", ".tga", ".insp", ".avi", ".mts")
UNREAD_SUFFIXES = (*RAW_SUFFIXES, *OTHER_SUFFIXES)
DEPTH_NAME = re.compile(r"(.*[._-])?depth([._-]?\d+)?\.(png|tiff?|exr|pgm)", re.IGNORECASE)
LIVE_PHOTO_SECONDS = 5

log = logging.getLogger(__name__)


def is_media(path: Path) -> bool:
    return path.suffix.lower() in (*PHOTO_SUFFIXES, *VIDEO_SUFFIXES, *UNREAD_SUFFIXES) and path.is_file()


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def media_in(folder: Path) -> list[Path]:
    """In order of name, without hidden files and our own results."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a photo, a video, a folder of them or a camera file.")
    results = written_files(folder)
    found = (path for path in folder.iterdir() if is_media(path) and not path.name.startswith("."))
    return sorted((path for path in found if path.name not in results), key=lambda path: path.name.casefold())


def companions(paths: Sequence[Path]) -> set[Path]:
    """The files that only accompany a photo. The user is told of them."""
    suffixes: dict[Path, set[str]] = {}
    for path in paths:
        suffixes.setdefault(_shot(path), set()).add(path.suffix.lower())
    twins = [path for path in paths if _is_twin(path, suffixes[_shot(path)])]
    depths = [path for path in paths if DEPTH_NAME.fullmatch(path.name)]
    for kind, found in (("other copies of the same shots", twins), ("depth maps", depths)):
        if found:
            log.warning("Passing over %s: %s.", kind, some_of([path.name for path in found]))
    return {*twins, *depths}


def _shot(path: Path) -> Path:
    return path.with_name(path.stem.casefold())


def _is_twin(path: Path, suffixes: set[str]) -> bool:
    """`suffixes` are those of all files with its stem."""
    suffix = path.suffix.lower()
    if suffix in HEIF_SUFFIXES:
        return not suffixes.isdisjoint(JPEG_SUFFIXES)
    if suffix in JPEG_SUFFIXES:
        return ".mpo" in suffixes  # stereo cameras also save the left view alone
    if suffixes.isdisjoint(PHOTO_SUFFIXES):
        return False
    if is_video(path):
        with suppress(InputError):
            return video_seconds(path) <= LIVE_PHOTO_SECONDS
        return True
    return suffix in RAW_SUFFIXES
