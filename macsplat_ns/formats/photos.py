"""Photos as people have them, decoded to 8-bit sRGB."""

import functools
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import av
import numpy as np
from av.error import FFmpegError
from PIL import Image, ImageCms, ImageSequence, UnidentifiedImageError
from pillow_heif import register_heif_opener

from macsplat_ns.errors import InputError
from macsplat_ns.formats.chunks import is_embedded, read_embedded
from macsplat_ns.formats.colour import nclx_to_srgb
from macsplat_ns.formats.exif import ExifFocal, read_focal, read_turn
from macsplat_ns.formats.geotags import Geotags, read_geotags

MAX_PIXELS = 120_000_000
JPEG_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".jpe")
HEIF_SUFFIXES = (".heic", ".heif", ".hif")
PHOTO_SUFFIXES = (*JPEG_SUFFIXES, ".png", *HEIF_SUFFIXES, ".avif", ".webp", ".tif", ".tiff", ".bmp", ".mpo")
RAW_SUFFIXES = (".dng", ".cr2", ".cr3", ".nef", ".nrw", ".arw", ".raf", ".orf", ".rw2", ".pef", ".srw", ".gpr")
DNG_VERSION_TAG = 50706
PANORAMA = re.compile(r"ProjectionType\W+(equirectangular|cylindrical)")  # in XMP, as an attribute or an element
DECODERS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "AVIF", "HEIF")  # not all of Pillow's, one of which runs PostScript

register_heif_opener()

# Pillow warns of odd EXIF and of its own pixel limit. A filter for one block only would not be safe in threads.
warnings.filterwarnings("ignore", module="PIL")


@dataclass(frozen=True)
class Decoded:
    picture: Image.Image
    """In mode RGB, or RGBA if any of it is transparent. It carries no metadata."""
    extent: tuple[float, float]
    """The height and width that the whole frame has in `picture`. A reduced JPEG may end in part of a pixel."""
    pending_turn: Image.Transpose | None = None
    """What the EXIF orientation still asks for."""
    focal: ExifFocal | None = None
    """Of a photo that was opened without a camera's size."""
    geotags: Geotags = field(default_factory=Geotags)
    """Likewise."""


def open_photo(path: Path, size: tuple[int, int] | None = None, at_least: tuple[int, int] | None = None) -> Decoded:
    """Upright, unless its pixels as stored have the `size` that its camera gives: COLMAP and nerfstudio pose those.

    With `at_least`, a JPEG may be decoded at 1/2, 1/4 or 1/8 of its size, which is far faster.
    """
    with opened(path) as file:
        if size is not None and (file.height, file.width) == size:
            # A HEIC's draft would be its thumbnail.
            reduced = file.draft(None, (at_least[1], at_least[0])) if at_least and file.format != "HEIF" else None
            height, width = (reduced[1][3], reduced[1][2]) if reduced else size
            return Decoded(to_srgb(file), (float(height), float(width)), read_turn(file))
        photo = upright_photo(file)
    if size is not None and photo.extent != size:
        raise InputError(
            f"{path} is {photo.picture.width} x {photo.picture.height} pixels, but its camera says "
            f"{size[1]} x {size[0]}. Use the photo that was calibrated, or scale w, h and the intrinsics to match."
        )
    return photo


def upright_photo(source: Image.Image) -> Decoded:
    picture = turned(to_srgb(source), read_turn(source))
    return Decoded(
        picture, (float(picture.height), float(picture.width)), focal=read_focal(source), geotags=read_geotags(source)
    )


def stereo_views(path: Path) -> list[Image.Image]:
    """The pictures of an MPO file, with their metadata and without its previews."""
    with opened(path) as file:
        size = file.size
        return [view.copy() for view in ImageSequence.Iterator(file) if view.size == size]


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """Any picture file, not yet decoded. A failure to decode it within the block is an InputError too."""
    if path.suffix.lower() in RAW_SUFFIXES:
        raise InputError(_raw(path))
    try:
        with Image.open(io.BytesIO(read_embedded(path)) if is_embedded(path) else path, formats=DECODERS) as file:
            check_pixel_count(str(path), file.height, file.width)
            if DNG_VERSION_TAG in getattr(file, "tag_v2", ()):  # Pillow would read its thumbnail
                raise InputError(_raw(path))
            if PANORAMA.search(str(file.info.get("xmp"))):
                raise InputError(f"{path} is a 360-degree picture or a panorama. Export ordinary views from it.")
            yield file
    except Image.DecompressionBombError as error:
        raise InputError(_too_large(str(path))) from error
    except UnidentifiedImageError as error:
        raise InputError(
            f"{path} cannot be read: it is damaged, or not a JPEG, PNG, HEIC, AVIF, WebP or TIFF."
        ) from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, FFmpegError) as error:
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise InputError(f"{path} cannot be read: {cause.rstrip('.')}.") from error


def check_pixel_count(name: str, height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise InputError(_too_large(name))


def turned(picture: Image.Image, turn: Image.Transpose | None) -> Image.Image:
    return picture if turn is None else picture.transpose(turn)


def to_srgb(source: Image.Image) -> Image.Image:
    """As `Decoded.picture`."""
    source.load()
    profile = source.info.get("icc_profile")
    nclx = None if profile else _read_nclx(source)
    if source.mode.startswith("I") or source.mode == "F":  # Pillow would clip these instead of scaling them
        white = 1 if source.mode == "F" else 65535
        source = Image.fromarray((np.asarray(source, np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8))
    alpha = source.convert("RGBA").getchannel("A") if source.has_transparency_data else None
    colour = source if source.mode in ("CMYK", "L", "RGB") else source.convert("RGB")
    transform = _transform(profile, colour.mode) if profile else None
    picture = transform.apply(colour) if transform else colour.convert("RGB")
    if nclx:
        picture = nclx_to_srgb(picture, *nclx)
    if alpha is not None and alpha.getextrema() != (255, 255):
        picture.putalpha(alpha)
    picture.info = {}
    return picture


def _read_nclx(source: Image.Image) -> tuple[int, int] | None:
    """The numbers of its primaries and its transfer curve."""
    if source.format == "AVIF" and (name := getattr(source, "filename", None)):  # Pillow does not tell them
        with Path(name).open("rb") as file, av.open(file, "r", format="mov") as container:
            codec = container.streams.video[0].codec_context
            return codec.color_primaries, codec.color_trc
    nclx = source.info.get("nclx_profile")
    return (nclx["color_primaries"], nclx["transfer_characteristics"]) if nclx else None


@functools.lru_cache(maxsize=8)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is damaged or for other channels, which browsers ignore too."""
    try:
        return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None


def _raw(path: Path) -> str:
    return f"{path} is a camera's RAW file. Develop it to a JPEG or a TIFF first."


def _too_large(name: str) -> str:
    return f"{name} has more than {MAX_PIXELS // 10**6} megapixels, which is the limit. Scale it down first."
