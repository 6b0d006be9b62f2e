"""Which photos the user means, and what is known of their cameras. Only videos and stereo files are decoded here."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
from PIL import Image
from torch import Tensor

from macsplat_ns.data.readers.captures import (
    CAMERA_FILE,
    camera_file,
    is_capture,
    is_colmap_project,
    read_colmap_project,
)
from macsplat_ns.data.readers.files import describe_contents
from macsplat_ns.data.readers.layouts import is_scene, read_scene
from macsplat_ns.data.scenes import Frame
from macsplat_ns.errors import InputError
from macsplat_ns.formats.camera_files import checked_camera, read_json, rigid
from macsplat_ns.formats.photos import stereo_views
from macsplat_ns.formats.writing import written_files
from macsplat_ns.geometry.cameras import Camera
from macsplat_ns.network.opening import PathLike
from macsplat_ns.reconstruction.key_frames import Moment, check_duration, choose_key_frames
from macsplat_ns.reconstruction.media import UNREAD_SUFFIXES, companions, is_media, is_video, media_in
from macsplat_ns.reconstruction.names import PREVIEW_FILE
from macsplat_ns.sfm.graph import Units

MAX_PHOTOS = 500
GIVEN_CAMERAS = "The given cameras"
UNLISTED = "the given cameras do not include it"
UNREAD = "its format is not one that we read, so convert it to a JPEG or an MP4"
NO_ROOM = f"the limit of {MAX_PHOTOS} photos leaves no room for its frames"

Pixels = np.ndarray | Tensor | Image.Image
Photos = PathLike | Sequence[PathLike | Pixels] | np.ndarray | Tensor
Intrinsics = Sequence[Any] | np.ndarray | Tensor


@dataclass(frozen=True)
class Source:
    name: str
    """For messages: a file's path, perhaps with a moment of it, or an array's place in the list."""
    stem: str
    """For its copy."""
    content: Path | Pixels | Moment
    frame: Frame | None = None
    """Its given camera, lens, mask and depth."""
    intrinsics: tuple[float, float, float, float] | None = None
    """fx, fy, cx and cy of the upright photo, given without a pose."""
    posed_by: str = GIVEN_CAMERAS
    """For messages about `frame`."""


def find_sources(
    photos: Photos, cameras: PathLike | Sequence[Camera] | None = None, intrinsics: Intrinsics | None = None
) -> tuple[list[Source], dict[str, str]]:
    """The photos to use, and why each of the others is left out."""
    contents, sources, left_out = _contents(photos), [], {}
    if len(contents) != 1 or not isinstance(path := contents[0], Path) or is_media(path):
        contents = _without_results(contents)
    elif cameras is None and _holds_cameras(path):
        sources, contents = _scene_sources(path)
    elif not (contents := media_in(path)):
        raise InputError(
            f"{path} holds no photos, and no camera file that we read. {describe_contents(path)} "
            "Its subfolders are not searched, so name the one with the photos."
        )
    else:
        left_out = {str(file): UNREAD for file in contents if file.suffix.lower() in UNREAD_SUFFIXES}
    files = [item for item in contents if isinstance(item, Path)]
    passed_over = companions(files)
    left_out = {name: reason for name, reason in left_out.items() if Path(name) not in passed_over}
    if is_posed := cameras is not None or bool(sources):
        left_out |= {str(file): UNLISTED for file in files if is_video(file) and file not in passed_over}
    unused = passed_over | set(map(Path, left_out))
    others, crowded_out = _sources([item for item in contents if not (isinstance(item, Path) and item in unused)])
    sources += others if cameras is None else _with_cameras(others, cameras)
    left_out |= crowded_out | {source.name: UNLISTED for source in sources if is_posed and source.frame is None}
    sources = [source for source in sources if source.name not in left_out]
    _check_count(sources, left_out)
    if intrinsics is not None:
        if is_posed:
            raise InputError("The given cameras already have intrinsics, so leave out --intrinsics.")
        rows = _parse_intrinsics(intrinsics, len(sources))
        sources = [replace(source, intrinsics=tuple(row)) for source, row in zip(sources, rows, strict=True)]
    return sources, left_out


def read_camera_units(photos: Photos, cameras: PathLike | Sequence[Camera] | None) -> Units:
    """Return the units that the given cameras' file states, as an earlier result's does, or else "given"."""
    origin = _contents(photos)[0] if cameras is None else cameras
    if isinstance(origin, str | os.PathLike) and is_capture(path := _existing(origin)):
        units = read_json(camera_file(path)).get("units")
        if units in get_args(Units):
            return units
    return "given"


def _contents(photos: Photos) -> list[Path | Pixels]:
    is_single = isinstance(photos, str | os.PathLike | Image.Image) or getattr(photos, "ndim", 4) < 4
    listed: Any = [photos] if is_single else photos
    return [_existing(item) if isinstance(item, str | os.PathLike) else item for item in listed]


def _without_results(contents: Sequence[Path | Pixels]) -> list[Path | Pixels]:
    """A shell's `*.jpg` also names the preview of a result that was written beside the photos."""
    results = set()
    for folder in {item.parent for item in contents if isinstance(item, Path)}:
        if PREVIEW_FILE in (written := written_files(folder)):
            results |= {folder / name for name in written}
    return [item for item in contents if not (isinstance(item, Path) and item in results)]


def _existing(path: PathLike) -> Path:
    if not (path := Path(path).expanduser()).exists():
        raise InputError(f"{path} does not exist.")
    return path


def _holds_cameras(path: Path) -> bool:
    """Not if they are those of an earlier result that was written beside the photos."""
    if path.is_dir() and CAMERA_FILE in written_files(path):
        media = media_in(path)
        return len(media) < 2 and not any(is_video(file) or file.suffix.lower() == ".mpo" for file in media)
    return is_scene(path)


def _sources(contents: Sequence[Path | Pixels]) -> tuple[list[Source], dict[str, str]]:
    """Videos share the room that the photos leave. Those that get none are returned as left out."""
    videos = {place: item for place, item in enumerate(contents) if isinstance(item, Path) and is_video(item)}
    found = {place: _stills(item, place + 1) for place, item in enumerate(contents) if place not in videos}
    room = (MAX_PHOTOS - sum(map(len, found.values()))) // max(len(videos), 1)
    if room > 0:
        check_duration([*videos.values()])
        found |= {place: _key_frames(video, room) for place, video in videos.items()}
    left_out = {str(video): NO_ROOM for place, video in videos.items() if place not in found}
    return [source for place in sorted(found) for source in found[place]], left_out


def _stills(item: Path | Pixels, number: int) -> list[Source]:
    if not isinstance(item, Path):
        return [Source(f"photo {number}", "photo", item)]
    if item.suffix.lower() == ".mpo":
        return [Source(f"{item} (view {n})", f"{item.stem}_{n}", view) for n, view in enumerate(stereo_views(item), 1)]
    return [Source(str(item), item.stem, item)]


def _key_frames(video: Path, most: int) -> list[Source]:
    return [
        Source(f"{video} at {moment.seconds:.3f} s", f"{video.stem}_{round(1000 * moment.seconds):06}ms", moment)
        for moment in choose_key_frames(video, most)
    ]


def _scene_sources(path: Path) -> tuple[list[Source], list[Path]]:
    """And the photos beside them that have no camera, such as those that COLMAP could not place."""
    scene = read_scene(path)
    frames = scene.frames
    used = {file.resolve() for files in (scene.unused_depth, *(f.paths for f in frames)) for file in files if file}
    folders = {frame.image_path.parent.resolve() for frame in frames}
    beside = [
        photo for folder in sorted(folders) if folder.is_relative_to(path.resolve()) for photo in media_in(folder)
    ]
    posed = [Source(str(frame.image_path), frame.image_path.stem, frame.image_path, frame) for frame in frames]
    posed = [replace(source, posed_by=_cameras_in(path)) for source in posed]
    return posed, [photo for photo in beside if photo.resolve() not in used]


def _with_cameras(sources: list[Source], cameras: PathLike | Sequence[Camera]) -> list[Source]:
    if isinstance(cameras, str | os.PathLike):
        if is_colmap_project(path := _existing(cameras)) and not is_capture(path):
            folders = sorted({source.content.parent for source in sources if isinstance(source.content, Path)})
            listed = read_colmap_project(path, folders).frames
        else:
            listed = read_scene(path).frames
        sources = [replace(source, posed_by=_cameras_in(path)) for source in sources]
        frames = _match_frames(sources, listed)
    elif len(cameras) == len(sources):
        frames = [Frame(Path(s.name), _checked(camera, s.name)) for s, camera in zip(sources, cameras, strict=True)]
    else:
        raise InputError(f"There are {len(sources)} photos, but {len(cameras)} cameras.")
    return [replace(source, frame=frame) for source, frame in zip(sources, frames, strict=True)]


def _cameras_in(path: Path) -> str:
    return f"The cameras in {camera_file(path).absolute()}"


def _checked(camera: Camera, name: str) -> Camera:
    """As strictly as one from a file."""
    try:
        world_from_camera = rigid(np.array(camera.world_from_camera.tolist()), "world_from_camera")
        return checked_camera(world_from_camera, *camera.pinhole_numbers(), camera.size)
    except ValueError as error:
        raise InputError(f"The camera of {name} cannot be right: {error}.") from error


def _match_frames(sources: Sequence[Source], frames: Sequence[Frame]) -> list[Frame | None]:
    """Return, for each source, the first frame of the same file or, for a copy, the only frame with its stem."""
    frames_by_file: dict[tuple[int, int], Frame] = {}
    frames_by_stem: dict[str, Frame | None] = {}
    for frame in frames:
        frames_by_file.setdefault(_get_file_id(frame.image_path), frame)
        stem = frame.image_path.stem.casefold()
        frames_by_stem[stem] = None if stem in frames_by_stem else frame
    matched = []
    for source in sources:
        if not isinstance(path := source.content, Path):
            raise InputError("A camera file names files. Give arrays their cameras as a list.")
        matched.append(frames_by_file.get(_get_file_id(path)) or frames_by_stem.get(path.stem.casefold()))
    return matched


def _get_file_id(path: Path) -> tuple[int, int]:
    """Return the device and inode numbers, which `Path.samefile` compares."""
    status = path.stat()
    return status.st_dev, status.st_ino


def _check_count(sources: Sequence[Source], left_out: dict[str, str]) -> None:
    if len(sources) > MAX_PHOTOS:
        advice = ", and pass their camera file to --cameras" if sources[0].frame else ""
        raise InputError(f"There are {len(sources)} photos, and the limit is {MAX_PHOTOS}. Name some of them{advice}.")
    if len(sources) < 2:
        found = f"{sources[0].name} is the only one" if sources else "there are none"
        reasons = "".join(f" {name} was left out: {reason}." for name, reason in list(left_out.items())[:3])
        raise InputError(f"At least two photos are needed, taken from different places, and {found}.{reasons}")


def _parse_intrinsics(intrinsics: Intrinsics, count: int) -> list[list[float]]:
    values = np.asarray(intrinsics, float)
    if values.shape[-2:] == (3, 3):
        values = values[..., [0, 1, 0, 1], [0, 1, 2, 2]]
    if values.size not in (4, 4 * count):
        raise InputError("--intrinsics takes FX FY CX CY in pixels: once, or for each photo.")
    return np.broadcast_to(values.reshape(-1, 4), (count, 4)).tolist()
