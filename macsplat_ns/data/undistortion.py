"""The pinhole camera of a view, and where its pixels lie in the photo."""

import functools

import cv2
import numpy as np
from jaxtyping import Float

from macsplat_ns.data.scenes import Frame
from macsplat_ns.geometry.cameras import Camera, Lens, pinhole

MIN_FOCAL_SHARE = 0.5  # of a fisheye's own; no pinhole can show all of a lens that nears 180 degrees
Lookup = Float[np.ndarray, "height width 2"]
"""Where each pixel of a view lies in its photo, as fractions of the photo's width and height."""


def view_camera(frame: Frame, size: tuple[int, int], fit: bool = False) -> Camera:
    """The undistorted photo, scaled until it covers `size` or else `fit`s inside it, and centred."""
    camera = _undistorted(frame)
    scale = view_scale(frame, size, fit)
    intrinsics = camera.intrinsics * camera.intrinsics.new_tensor([[scale], [scale], [1]])
    top, left = ((scale * old - new) / 2 for old, new in zip(camera.size, size, strict=True))
    return Camera(camera.world_from_camera, intrinsics, size).cropped(top, left, size)


def view_scale(frame: Frame, size: tuple[int, int], fit: bool) -> float:
    return (min if fit else max)(new / old for new, old in zip(size, frame.camera.size, strict=True))


def photo_lookup(frame: Frame, camera: Camera) -> Lookup:
    """Frames with one calibration share the array, so it must not be changed."""
    height, width = frame.camera.size
    fractions = frame.camera.intrinsics.double().numpy() / [[width], [height], [1]]
    intrinsics = camera.intrinsics.double().numpy() - [[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]]  # OpenCV's pixel centres
    return _lookup(frame.lens, fractions.tobytes(), intrinsics.tobytes(), camera.size)


@functools.lru_cache(maxsize=4)
def _lookup(lens: Lens, photo_matrix: bytes, view_matrix: bytes, size: tuple[int, int]) -> Lookup:
    photo, view = (np.frombuffer(matrix).reshape(3, 3) for matrix in (photo_matrix, view_matrix))
    make_maps = cv2.fisheye.initUndistortRectifyMap if lens.fisheye else cv2.initUndistortRectifyMap
    return np.dstack(make_maps(photo, coefficients(lens), np.eye(3), view, size[::-1], cv2.CV_32F))


def coefficients(lens: Lens) -> Float[np.ndarray, "count"]:
    """In OpenCV's order."""
    return np.array([lens.k1, lens.k2, *((lens.k3, lens.k4) if lens.fisheye else (lens.p1, lens.p2, lens.k3))])


def _undistorted(frame: Frame) -> Camera:
    """A fisheye gets the camera that ScanNet++'s toolkit gives it: centred, and as wide as leaves no margin."""
    camera, (height, width) = frame.camera, frame.camera.size
    if not frame.lens.fisheye:
        return camera
    estimate = cv2.fisheye.estimateNewCameraMatrixForUndistortRectify(
        camera.intrinsics.double().numpy(), coefficients(frame.lens), (width, height), np.eye(3), balance=0.0
    )
    fx, fy = np.fmax(estimate.diagonal()[:2], MIN_FOCAL_SHARE * camera.focal.numpy()).tolist()
    return Camera(camera.world_from_camera, pinhole(fx, fy, width / 2, height / 2), camera.size)
