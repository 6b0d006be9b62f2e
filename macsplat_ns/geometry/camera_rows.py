"""Cameras as rows of numbers that a solver can change.

The lens is a division model: a pixel at (x, y) focal lengths from the principal point, with q = x^2 + y^2, looks along
(x, y, 1 + a q + (b - a^2 / 5) q^2). With b = 0, a is near OpenCV's k1 for a mild lens, and -1/3 is an ideal fisheye.
"""

from dataclasses import replace

import cv2
import numpy as np
import torch
from jaxtyping import Float, Int

from macsplat_ns.geometry.cameras import Camera, pinhole

# The rotation vector and position of world_from_camera, log fx, the principal point, fy / fx, and the lens's a and b.
TURN, POSITION, LOG_FOCAL, CENTRE, ASPECT, RADIAL = slice(0, 3), slice(3, 6), 6, slice(7, 9), 9, slice(10, 12)
POSE, LENS, ROW_LENGTH = slice(0, 6), slice(6, 12), 12
MIN_AXIAL = 0.05  # rays stay in front of the camera

Row = Float[np.ndarray, "12"]
Rows = Float[np.ndarray, "cameras 12"]
TwoRows = Float[np.ndarray, "2 12"]
Matrix = Float[np.ndarray, "3 3"]
Pixels = Float[np.ndarray, "count 2"]


def row_of(camera: Camera) -> Row:
    fx, fy, cx, cy = camera.pinhole_numbers()
    rotation, position = (part.cpu().double().numpy() for part in (camera.rotation, camera.position))
    return moved(np.array([0, 0, 0, 0, 0, 0, np.log(fx), cx, cy, fy / fx, 0, 0]), rotation, position)


def camera_of(row: Row, like: Camera) -> Camera:
    """With the size and device of `like`."""
    world_from_camera = np.eye(4)
    world_from_camera[:3] = np.column_stack([rotation_of(row), row[POSITION]])
    (fx, _, cx), (_, fy, cy), _ = intrinsics_of(row).tolist()
    return replace(
        like,
        world_from_camera=torch.from_numpy(world_from_camera).to(like.world_from_camera),
        intrinsics=pinhole(fx, fy, cx, cy).to(like.intrinsics),
    )


def indices_of(*cameras: int) -> Int[np.ndarray, "cameras 12"]:
    """Where these cameras' numbers are, once the rows have been flattened."""
    return ROW_LENGTH * np.array(cameras)[:, None] + np.arange(ROW_LENGTH)


def rotation_of(row: Row) -> Matrix:
    return cv2.Rodrigues(row[TURN])[0]


def intrinsics_of(row: Row) -> Matrix:
    focal, (cx, cy) = np.exp(row[LOG_FOCAL]), row[CENTRE]
    return np.array([[focal, 0, cx], [0, focal * row[ASPECT], cy], [0, 0, 1]])


def moved(row: Row, world_from_camera: Matrix, position: Float[np.ndarray, "3"]) -> Row:
    return np.concatenate([cv2.Rodrigues(world_from_camera)[0].ravel(), position, row[LENS]])


def zoomed(row: Row, factor: float) -> Row:
    """With another focal length, and the same distortion in pixels."""
    row = row.copy()
    row[LOG_FOCAL] += np.log(factor)
    row[RADIAL] *= factor**2, factor**4
    return row


def focals_of(rows: Float[np.ndarray, "*batch 12"]) -> Float[np.ndarray, "*batch 2"]:
    return np.exp(rows[..., LOG_FOCAL, None]) * rows[..., ASPECT, None] ** np.arange(2)


def axial_terms(rows: Float[np.ndarray, "*batch 12"]) -> tuple[np.ndarray, np.ndarray]:
    """The lens's factors on q and on q^2."""
    first = rows[..., RADIAL.start, None]
    return first, rows[..., RADIAL.start + 1, None] - first**2 / 5


def directions_of(row: Row, pixels: Pixels) -> Float[np.ndarray, "count 3"]:
    """The pixels' rays in the camera's own frame. Their x and y are those of the photo, in focal lengths."""
    offsets, (first, second) = (pixels - row[CENTRE]) / focals_of(row), axial_terms(row)
    squares = np.square(offsets).sum(1)
    return np.column_stack([offsets, (1 + squares * (first + squares * second)).clip(MIN_AXIAL)])


def slopes_of(row: Row, pixels: Pixels) -> Pixels:
    """The x / z and y / z of the pixels' rays, in the camera's own frame."""
    directions = directions_of(row, pixels)
    return directions[:, :2] / directions[:, 2:]


def pinhole_pixels(row: Row, pixels: Pixels) -> Float[np.ndarray, "count 3"]:
    """Where a pinhole would show them: homogeneous, and scaled so that distances from lines stay near the photo's."""
    return directions_of(row, pixels) @ intrinsics_of(row).T


def rays_of(row: Row, pixels: Pixels) -> Float[np.ndarray, "count 3"]:
    """In the world, each reaching a depth of 1."""
    return homogeneous(slopes_of(row, pixels)) @ rotation_of(row).T


def homogeneous(pixels: Pixels) -> Float[np.ndarray, "count 3"]:
    return np.column_stack([pixels, np.ones(len(pixels))])
