"""From a frame's files to a pinhole view of a given size."""

import math
from pathlib import Path

import cv2
import numpy as np
import torch
from jaxtyping import Bool, Float, Shaped, UInt8
from PIL import Image
from torch import Tensor

from macsplat_ns.data.mesh_depth import render_depth
from macsplat_ns.data.scenes import Frame
from macsplat_ns.data.undistortion import Lookup, photo_lookup, view_camera, view_scale
from macsplat_ns.errors import InputError
from macsplat_ns.formats.photos import Decoded, open_photo, opened
from macsplat_ns.geometry.cameras import Camera, Lens
from macsplat_ns.geometry.views import View

DEPTH_UNIT = 1e-3
SATURATED_DEPTH = 65535  # the largest 16-bit value, which many sensors write where they measure nothing
FISHEYE_OVERSAMPLING = 2  # undistorting shrinks a fisheye's centre and stretches its rim


def load_view(frame: Frame, size: tuple[int, int], fit: bool = False, decoded: Decoded | None = None) -> View:
    """Undistort the photo, scale it until it covers `size` (height, width), and keep the centre.

    With `fit`, the whole photo lies inside `size` instead. The margin repeats its border, and is not valid.
    """
    camera = view_camera(frame, size, fit)
    image, valid = load_photo(frame, size, fit, decoded)
    depth = (
        torch.from_numpy(load_depth_at_camera(frame, camera)) * valid if frame.depth_path or frame.mesh_path else None
    )
    return View(image, camera, valid, depth)


def load_photo(
    frame: Frame, size: tuple[int, int], fit: bool = False, decoded: Decoded | None = None
) -> tuple[Float[Tensor, "height width 3"], Bool[Tensor, "height width"]]:
    """The image of `load_view` and its valid pixels, without the cost of depth. `decoded` stands for its file."""
    camera = view_camera(frame, size, fit)
    lookup = photo_lookup(frame, camera)
    pixels, valid = _load_pixels(frame, camera, view_scale(frame, size, fit), decoded), _inside(lookup)
    if pixels.shape[-1] == 4:
        valid &= pixels[..., 3] >= 128
    if frame.mask_path:
        with opened(frame.mask_path) as mask:
            values = np.asarray(mask.convert("L"))
        check_proportions(frame.mask_path, values, frame)
        valid &= _nearest(values, lookup) > 0
    return torch.from_numpy(pixels[..., :3] / np.float32(255)), torch.from_numpy(valid)


def load_depth(frame: Frame, size: tuple[int, int]) -> Float[Tensor, "height width"]:
    """The depth of `load_view`, without the cost of the photo and its mask. All 0 if the frame has none."""
    camera = view_camera(frame, size)
    return torch.from_numpy(load_depth_at_camera(frame, camera) * _inside(photo_lookup(frame, camera)))


def photo_size(path: Path) -> tuple[int, int]:
    with opened(path) as photo:
        return photo.height, photo.width


def _inside(lookup: Lookup) -> Shaped[np.ndarray, "height width"]:
    inside = (lookup >= 0) & (lookup < 1)
    return inside[..., 0] & inside[..., 1]


def _nearest(values: Shaped[np.ndarray, "rows columns"], lookup: Lookup) -> Shaped[np.ndarray, "height width"]:
    rows, columns = values.shape
    x, y = (lookup[..., 0] * columns).clip(0, columns - 1), (lookup[..., 1] * rows).clip(0, rows - 1)
    return values[y.astype(np.intp), x.astype(np.intp)]


def _load_pixels(
    frame: Frame, camera: Camera, scale: float, decoded: Decoded | None
) -> UInt8[np.ndarray, "height width channels"]:
    """The view as RGB, or as RGBA over black. `scale` takes the photo's pixels to the view's."""
    factor = FISHEYE_OVERSAMPLING if frame.lens.fisheye and scale < 1 else 1
    rows, columns = (math.ceil(side * min(1, scale * factor)) for side in frame.camera.size)
    photo = decoded or open_photo(frame.image_path, frame.camera.size, at_least=(rows, columns))
    picture = photo.picture.convert("RGBa") if photo.picture.mode == "RGBA" else photo.picture
    if frame.lens == Lens():
        return _centred(
            picture, photo.extent, (scale * frame.camera.size[0], scale * frame.camera.size[1]), camera.size
        )
    # Remapping does not antialias, so shrink first.
    (height, width), whole = camera.size, (0, 0, photo.extent[1], photo.extent[0])
    shrunk = np.asarray(picture.resize((columns, rows), Image.Resampling.LANCZOS, whole))
    lookup = photo_lookup(frame, camera.resized((factor * height, factor * width)))
    x, y = lookup[..., 0] * columns - 0.5, lookup[..., 1] * rows - 0.5
    pixels = cv2.remap(shrunk, x, y, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
    large = Image.frombytes(picture.mode, (factor * width, factor * height), pixels.tobytes())
    return np.asarray(large.resize((width, height), Image.Resampling.LANCZOS))


def _centred(
    picture: Image.Image, extent: tuple[float, float], scaled: tuple[float, float], size: tuple[int, int]
) -> UInt8[np.ndarray, "height width channels"]:
    """The picture at the size `scaled`, with its sides cut or repeated to reach `size`."""
    margins = np.ceil((np.subtract(size, scaled) / 2).round(6)).clip(0, np.subtract(size, 1) // 2).astype(int)
    inner = size - 2 * margins
    top, left = (np.array(extent) * (1 - inner / scaled).clip(min=0) / 2).tolist()
    window = (left, top, extent[1] - left, extent[0] - top)
    pixels = np.asarray(picture.resize((int(inner[1]), int(inner[0])), Image.Resampling.LANCZOS, window))
    return np.pad(pixels, [(margin, margin) for margin in (*margins, 0)], mode="edge")


def load_depth_at_camera(frame: Frame, camera: Camera) -> Float[np.ndarray, "height width"]:
    """Resample the frame's depth for `camera`, an undistorted view of the frame."""
    if frame.depth_path:
        values = read_depth(frame.depth_path)
        check_proportions(frame.depth_path, values, frame)
        return mask_missing_depth(_nearest(values, photo_lookup(frame, camera))) * np.float32(DEPTH_UNIT)
    return render_depth(frame.mesh_path, camera) if frame.mesh_path else np.zeros(camera.size, np.float32)


def mask_missing_depth(values: Shaped[np.ndarray, "rows columns"]) -> Float[np.ndarray, "rows columns"]:
    """Return a float32 copy with 0 for each negative, non-finite or saturated value."""
    depth = np.array(values, np.float32)
    depth[~np.isfinite(depth) | (depth < 0) | (depth == SATURATED_DEPTH)] = 0
    return depth


def read_depth(path: Path) -> Shaped[np.ndarray, "rows columns"]:
    try:
        if path.suffix.lower() == ".npy":
            values = np.load(path, mmap_mode="r").squeeze()
        else:
            with Image.open(path, formats=["PPM"]) if path.suffix.lower() == ".pfm" else opened(path) as file:
                values = np.asarray(file)
    except (OSError, ValueError, EOFError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read: {error}.") from error
    if values.ndim != 2 or values.itemsize == 1:
        raise InputError(f"{path} is not a depth map: it must have one channel of millimetres, in 16 bits or more.")
    return values


def check_proportions(path: Path, values: Shaped[np.ndarray, "rows columns"], frame: Frame) -> None:
    """Depth and masks may be coarser than their photo, as a phone's depth is, but must show the same picture."""
    (rows, columns), (height, width) = values.shape, frame.camera.size
    if not math.isclose(columns * height, rows * width, rel_tol=0.02):
        raise InputError(f"{path} is {columns} x {rows} pixels, which does not fit its {width} x {height} photo.")
