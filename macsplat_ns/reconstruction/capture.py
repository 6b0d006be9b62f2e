"""Reading photos, one at a time. The result keeps upright, full-size sRGB copies of them, without metadata."""

import math
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float
from PIL import Image
from rich.progress import Progress
from torch import Tensor

from macsplat_ns.data.loading import FISHEYE_OVERSAMPLING, check_proportions, load_view, read_depth
from macsplat_ns.data.scenes import Frame
from macsplat_ns.data.undistortion import view_scale
from macsplat_ns.errors import InputError, report_full_temporary_directory
from macsplat_ns.formats.camera_files import checked_camera
from macsplat_ns.formats.exif import FILM_DIAGONAL
from macsplat_ns.formats.geotags import Geotags
from macsplat_ns.formats.photos import (
    JPEG_SUFFIXES,
    Decoded,
    check_pixel_count,
    open_photo,
    opened,
    turned,
    upright_photo,
)
from macsplat_ns.formats.video import read_frames
from macsplat_ns.geometry.cameras import Camera, pinhole
from macsplat_ns.geometry.views import View
from macsplat_ns.reconstruction.key_frames import Moment
from macsplat_ns.reconstruction.sources import GIVEN_CAMERAS, Pixels, Source
from macsplat_ns.sfm.images import Calibration

MIN_SIDE, MAX_SIDE = 32, 4000  # a longer photo is shrunk
LEAST_KEPT_PIXELS = 1024**2  # enough for the network and for finding cameras
KEPT_PIXELS_IN_ALL = 32_000_000  # in memory. Larger views of many photos are read from their copies.
GUESSED_EQUIVALENT = 35  # millimetres on 35 mm film: between a phone's main lens and a normal one
SMALL_PIXELS = 2_000_000  # above this, a lossless copy would be slow to write
# How two thumbnails of one photo may differ, overall and at any one place, as shares of their contrast.
SAME_OVERALL, SAME_ANYWHERE = 0.02, 0.15
CLOCKWISE_QUARTERS = {Image.Transpose.ROTATE_270: 1, Image.Transpose.ROTATE_180: 2, Image.Transpose.ROTATE_90: 3}


class Scratch:
    """A private folder that lasts as long as this object."""

    @report_full_temporary_directory()
    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="mac-splat-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


@dataclass(frozen=True)
class Photo:
    name: str
    """For messages."""
    frame: Frame
    """Its copy, with those of its mask and depth, and its camera at full size."""
    calibration: Calibration
    picture: Image.Image
    """No larger than the work needs, and the smaller the more photos there are."""
    posed_by: str = GIVEN_CAMERAS
    """For messages about a given camera."""
    geotags: Geotags = field(default_factory=Geotags)
    depth_name: str = ""
    """The path of the user's depth file, for messages."""

    def view(self, size: tuple[int, int]) -> View:
        """Undistorted and whole, with the user's depth if any. A margin repeats the border, and is not valid."""
        oversampling = FISHEYE_OVERSAMPLING if self.frame.lens.fisheye else 1
        needed = max(self.frame.camera.size) * min(1, oversampling * view_scale(self.frame, size, fit=True))
        kept = Decoded(self.picture, (float(self.picture.height), float(self.picture.width)))
        return load_view(self.frame, size, fit=True, decoded=kept if needed <= max(kept.extent) + 1 else None)

    def posed(self, world_from_camera: Float[Tensor, "4 4"]) -> "Photo":
        camera = replace(self.frame.camera, world_from_camera=world_from_camera)
        return replace(self, frame=replace(self.frame, camera=camera))

    def size_within(self, pixels: int) -> tuple[int, int]:
        return size_within(self.frame.camera, pixels)


def evenly[T](items: Sequence[T], most: int) -> list[T]:
    return [items[round(place)] for place in np.linspace(0, len(items) - 1, min(len(items), most))]


def size_within(camera: Camera, pixels: int) -> tuple[int, int]:
    """Of a photo that is shrunk to this many pixels, if it has more."""
    long_side = max(camera.size) * min(1, math.sqrt(pixels / math.prod(camera.size)))
    return camera.scaled(min(round(long_side), MAX_SIDE)).size


def read_photos(sources: Sequence[Source], pixels: int, folder: Path, progress: Progress) -> list[Photo]:
    """For views of up to this many pixels. The copies go into `folder`."""
    stems = [source.stem for source in sources]
    if len({stem.casefold() for stem in stems}) < len(stems):
        stems = [f"{number:02}_{stem}" for number, stem in enumerate(stems, 1)]
    pixels = min(max(pixels, LEAST_KEPT_PIXELS), KEPT_PIXELS_IN_ALL // len(sources))
    jobs = zip(sources, _decode_each(sources), stems, strict=True)
    jobs = progress.track(jobs, len(sources), description="Reading photos")
    return [_read(source, decoded, pixels, folder, stem) for source, decoded, stem in jobs]


def without_duplicates(photos: Sequence[Photo]) -> tuple[list[Photo], dict[str, str]]:
    """The first of each set of photos that look the same, and why each of the others is left out."""
    shrunk = (photo.picture.resize((32, 32), Image.Resampling.BILINEAR) for photo in photos)
    thumbnails = np.stack([np.asarray(picture.convert("F")).ravel() for picture in shrunk])
    thumbnails -= thumbnails.mean(1, keepdims=True)
    kept, twins = [], {}
    for index, thumbnail in enumerate(thumbnails):
        differences, contrast = thumbnails[kept] - thumbnail, thumbnail.std()
        is_same = differences.std(1) < SAME_OVERALL * contrast
        is_same &= np.abs(differences).max(1) < SAME_ANYWHERE * contrast  # a small subject may have turned
        if is_same.any():
            twins[photos[index].name] = photos[kept[is_same.argmax()]].name
        else:
            kept.append(index)
    if len(kept) < 2:
        raise InputError(f"{photos[0].name} and {photos[1].name} are the same photo. Move the camera between photos.")
    left_out = {name: f"it is the same photo as {Path(twin).name}" for name, twin in twins.items() if name != twin}
    return [photos[index] for index in kept], left_out


@report_full_temporary_directory()
def _read(source: Source, photo: Decoded, pixels: int, folder: Path, stem: str) -> Photo:
    # A mirrored photo stays as its camera saw it.
    quarters = CLOCKWISE_QUARTERS.get(photo.pending_turn, 0) if photo.pending_turn else 0
    turn = photo.pending_turn if quarters else None
    picture = turned(photo.picture, turn)
    path = save_copy(picture, folder / "images", stem, was_jpeg=source.name.lower().endswith(JPEG_SUFFIXES))
    if source.frame is None:
        camera, calibration = _unposed_camera(photo, source)
        frame = Frame(path, camera)
    else:
        frame, calibration = Frame(path, source.frame.camera, source.frame.lens), "exact"
        for _ in range(quarters):
            frame = _turned_clockwise(frame)
        if source.frame.mask_path:
            with opened(source.frame.mask_path) as file:
                mask = turned(Image.fromarray(np.asarray(file.convert("L")) > 0), turn)
            frame = replace(frame, mask_path=save_copy(mask, folder / "masks", stem))
        if source.frame.depth_path:
            depth = np.rot90(read_depth(source.frame.depth_path), -quarters)
            check_proportions(source.frame.depth_path, depth, frame)
            (folder / "depth").mkdir(exist_ok=True)
            np.save(depth_path := folder / "depth" / f"{stem}.npy", depth)
            frame = replace(frame, depth_path=depth_path)
    height, width = size_within(frame.camera, pixels * (FISHEYE_OVERSAMPLING**2 if frame.lens.fisheye else 1))
    picture = picture.resize((width, height), Image.Resampling.LANCZOS, reducing_gap=3)
    depth_name = str(source.frame.depth_path or "") if source.frame else ""
    return Photo(source.name, frame, calibration, picture, source.posed_by, photo.geotags, depth_name)


def _decode_each(sources: Sequence[Source]) -> Iterator[Decoded]:
    """The frames of a video are read in one pass."""
    for video, group in groupby(sources, lambda source: getattr(source.content, "video", None)):
        group = list(group)
        stills = (source.content for source in group if not isinstance(source.content, Moment))
        timestamps = (source.content.timestamp for source in group if isinstance(source.content, Moment))
        yield from map(_decode, group, read_frames(video, timestamps) if video else stills)


def _decode(source: Source, content: Path | Pixels) -> Decoded:
    size = source.frame.camera.size if source.frame else None
    if isinstance(content, Path):
        photo = open_photo(content, size)
    else:
        photo = upright_photo(_as_picture(source.name, content))
        if size not in (None, photo.extent):
            raise InputError(f"{source.name} has the size {photo.picture.size[::-1]}, but its camera says {size}.")
    if min(photo.extent) < MIN_SIDE:
        raise InputError(f"{source.name} is too small: each side needs at least {MIN_SIDE} pixels.")
    return photo


def _as_picture(name: str, pixels: Pixels) -> Image.Image:
    if isinstance(pixels, Image.Image):
        check_pixel_count(name, pixels.height, pixels.width)
        return pixels
    values = pixels.numpy(force=True) if isinstance(pixels, Tensor) else np.asarray(pixels)
    if values.ndim < 2 or values.shape[2:] not in ((), (3,), (4,)):
        raise InputError(
            f"{name} has the shape {values.shape}. An array must be (height, width), with 3 or 4 channels."
        )
    check_pixel_count(name, *values.shape[:2])
    if values.dtype == np.uint16:
        values = values / np.float32(65535)
    if values.dtype.kind == "f" and ((values > -0.01) & (values < 1.01)).all():
        values = (values.clip(0, 1) * 255).round().astype(np.uint8)
    if values.dtype != np.uint8:
        raise InputError(f"{name} must hold uint8, uint16, or floats from 0 to 1.")
    return Image.fromarray(values)


@report_full_temporary_directory()
def save_copy(picture: Image.Image, folder: Path, stem: str, was_jpeg: bool = False) -> Path:
    folder.mkdir(exist_ok=True)
    is_small = picture.width * picture.height <= SMALL_PIXELS
    if picture.mode != "RGB" or (is_small and not was_jpeg):
        picture.save(path := folder / f"{stem}.png", compress_level=1)
    else:
        picture.save(path := folder / f"{stem}.jpg", quality=100 if is_small else 95, subsampling=0)
    return path


def _unposed_camera(photo: Decoded, source: Source) -> tuple[Camera, Calibration]:
    width, height = photo.picture.size
    if source.intrinsics is not None:
        try:
            return checked_camera(torch.eye(4), *source.intrinsics, (height, width)), "exact"
        except ValueError as error:
            raise InputError(f"--intrinsics does not fit {source.name}: {error}.") from error
    focal = photo.focal.pixels if photo.focal else GUESSED_EQUIVALENT / FILM_DIAGONAL * math.hypot(height, width)
    camera = Camera(torch.eye(4), pinhole(focal, focal, width / 2, height / 2), (height, width))
    return camera, "exif" if photo.focal and not photo.focal.is_cropped else "unknown"


def _turned_clockwise(frame: Frame) -> Frame:
    """The same rays, for the photo turned by a quarter."""
    camera, lens = frame.camera, frame.lens
    (fx, fy, cx, cy), (height, width) = camera.pinhole_numbers(), camera.size
    world_from_turned = camera.world_from_camera[:, [1, 0, 2, 3]] * torch.tensor([-1, 1, 1, 1])
    camera = Camera(world_from_turned, pinhole(fy, fx, height - cy, cx), (width, height))
    return replace(frame, camera=camera, lens=replace(lens, p1=lens.p2, p2=-lens.p1))
