"""What two cameras say about pixels that show the same point."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from macsplat_ns.geometry.camera_rows import (
    POSITION,
    Matrix,
    Pixels,
    Row,
    intrinsics_of,
    pinhole_pixels,
    rays_of,
    rotation_of,
    row_of,
)
from macsplat_ns.geometry.cameras import Camera, pixel_centres


def transfer(own: Row, other: Row) -> Float[np.ndarray, "3 4"]:
    """Takes a pixel and its inverse depth, as (x, y, 1, 1 / z), to the other camera's homogeneous pixel."""
    projection = intrinsics_of(other) @ rotation_of(other).T
    unprojection = rotation_of(own) @ np.linalg.inv(intrinsics_of(own))
    return projection @ np.column_stack([unprojection, own[POSITION] - other[POSITION]])


def camera_transfer(own: Camera, other: Camera) -> Float[Tensor, "3 4"]:
    return torch.from_numpy(transfer(row_of(own), row_of(other))).to(own.intrinsics)


def disparity_rate(
    own: Camera, other: Camera, inverse_depth: Float[Tensor, "height width"]
) -> Float[Tensor, "height width"]:
    """How many pixels each pixel moves in the other camera, for each unit of inverse depth."""
    matrix = camera_transfer(own, other)
    pixels, epipole = pixel_centres(own.size, inverse_depth.device), matrix[:, 3]
    moved = pixels @ matrix[:, :2].T + matrix[:, 2] + inverse_depth[..., None] * epipole
    z = moved[..., 2:].clamp_min(1e-6)
    return ((epipole[:2] - moved[..., :2] / z * epipole[2]) / z).norm(dim=-1)


def fundamental(own: Row, other: Row) -> Matrix:
    """Takes a homogeneous pixel to the line in the other image on which its match lies."""
    matrix = transfer(own, other)
    return np.cross(matrix[:, 3], matrix[:, :3].T).T


def epipolar_lines(own: Row, other: Row, pixels: Pixels) -> Float[np.ndarray, "count 3"]:
    """Scaled so that their product with the other's `pinhole_pixels` is a distance."""
    lines = pinhole_pixels(own, pixels) @ fundamental(own, other).T
    return lines / np.linalg.norm(lines[:, :2], axis=1, keepdims=True).clip(1e-30)


def epipolar_errors(own: Row, other: Row, pixels: Pixels, matched: Pixels) -> Float[np.ndarray, " count"]:
    return np.abs((epipolar_lines(own, other, pixels) * pinhole_pixels(other, matched)).sum(1))


def parallax(own: Row, other: Row, pixels: Pixels, matched: Pixels) -> Float[np.ndarray, " count"]:
    """The angle between each match's two rays, in degrees."""
    rays, other_rays = rays_of(own, pixels), rays_of(other, matched)
    return np.degrees(np.arctan2(np.linalg.norm(np.cross(rays, other_rays), axis=1), (rays * other_rays).sum(1)))
