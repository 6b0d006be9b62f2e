"""Cameras from 3D points and the pixels that show them, or from the pixels of two photos."""

import math
from collections.abc import Iterable

import cv2
import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from macsplat_ns.geometry.camera_rows import (
    LOG_FOCAL,
    Matrix,
    Pixels,
    Row,
    camera_of,
    homogeneous,
    moved,
    row_of,
    slopes_of,
    zoomed,
)
from macsplat_ns.geometry.cameras import Camera, pixel_centres
from macsplat_ns.geometry.least_squares import Term, minimise

GRID_POINTS = 4096
MIN_POINTS = 6
# As a share of the image's long side: 5 pixels in 512.
INLIER_ERROR = 0.01
FOCAL_ITERATIONS = 10
CLEARLY_MORE = 1.2
RANSAC_TRIALS, RANSAC_CONFIDENCE = 1000, 0.9999
RANSAC_FOCAL = 1000.0  # slopes are scaled by it, since OpenCV's tolerances expect pixels
RANSAC_INTRINSICS = np.diag([RANSAC_FOCAL, RANSAC_FOCAL, 1])


def solve_camera(
    points_world: Float[Tensor, "height width 3"],
    confidence: Float[Tensor, "height width"],
    intrinsics: Float[Tensor, "3 3"],
) -> Camera:
    """The camera that sees each point at its own pixel, fitted robustly to the surer half of a grid of them.

    Pixels of zero confidence are never used. Points that fix no camera at all give one at the world's origin.
    """
    start = Camera(torch.eye(4).to(intrinsics), intrinsics, (points_world.shape[0], points_world.shape[1]))
    stride = math.ceil(math.sqrt(confidence.numel() / GRID_POINTS))
    points, sureness, pixels = (
        values.detach()[stride // 2 :: stride, stride // 2 :: stride].flatten(0, 1).cpu().double().numpy()
        for values in (points_world, confidence, pixel_centres(start.size))
    )
    chosen = surer_half(points, sureness)
    row, _ = locate(points[chosen], pixels[chosen], row_of(start), INLIER_ERROR * max(start.size))
    return Camera(camera_of(row, start).world_from_camera, intrinsics, start.size)


def surer_half(
    points: Float[np.ndarray, "count 3"], sureness: Float[np.ndarray, " count"]
) -> Bool[np.ndarray, " count"]:
    usable = np.isfinite(points).all(1) & (sureness > 0)
    return usable & (sureness >= np.median(sureness[usable])) if usable.any() else usable


def locate(
    points_world: Float[np.ndarray, "count 3"],
    pixels: Pixels,
    start: Row,
    error: float,
    zooms: Iterable[float] = (1.0,),
) -> tuple[Row, int]:
    """The camera that sees the most points within `error` of their pixels, and how many. If there is none, `start`.

    It has the intrinsics of `start`, with the first `zoom` on its focal length unless another is clearly better.
    """
    best = start, 0
    if len(pixels) < MIN_POINTS:
        return best
    # The solver's tolerances are absolute, so give it points of about unit spread.
    centre = np.median(points_world, axis=0)
    spread = np.median(np.linalg.norm(points_world - centre, axis=1))
    if spread == 0:
        return best
    for row in (zoomed(start, zoom) for zoom in zooms):
        turn, shift, count = _absolute_pose(
            (points_world - centre) / spread, slopes_of(row, pixels), error * math.exp(-row[LOG_FOCAL])
        )
        if count > CLEARLY_MORE * best[1]:
            best = moved(row, turn.T, centre - spread * turn.T @ shift), count
    return best


def _absolute_pose(
    points: Float[np.ndarray, "count 3"], slopes: Pixels, error: float
) -> tuple[Matrix, Float[np.ndarray, "3"], int]:
    """The rotation and translation of camera_from_world, and how many points they put within `error`."""
    is_found, _, turn, shift, _ = cv2.solvePnPRansac(
        points, RANSAC_FOCAL * slopes, RANSAC_INTRINSICS.copy(), np.zeros(4), params=_ransac(error)
    )
    if not is_found or not np.isfinite([turn, shift]).all():
        return np.eye(3), np.zeros(3), 0

    def errors(pose: Float[np.ndarray, "6"], chosen: np.ndarray | slice = slice(None)) -> Pixels:
        local = points[chosen] @ cv2.Rodrigues(pose[:3])[0].T + pose[3:]
        return (local[:, :2] / local[:, 2:].clip(1e-9) - slopes[chosen]) / error

    pose = np.append(turn, shift)
    is_inlier = np.linalg.norm(errors(pose), axis=1) < 1
    if is_inlier.any():
        term = Term(np.arange(6), lambda pose: errors(pose, is_inlier), tail=0.5)
        pose, _ = minimise(pose, np.ones(6, dtype=bool), [term])
    return cv2.Rodrigues(pose[:3])[0], pose[3:], int((np.linalg.norm(errors(pose), axis=1) < 1).sum())


def relative_pose(slopes: Pixels, other_slopes: Pixels, error: float) -> tuple[Matrix, Float[np.ndarray, "3"]] | None:
    """The rotation and unit translation of other_from_own that most matches fit, to within `error`."""
    if len(slopes) < MIN_POINTS:
        return None
    pixels, lens = (RANSAC_FOCAL * slopes, RANSAC_FOCAL * other_slopes), np.zeros(4)
    essential, mask = cv2.findEssentialMat(*pixels, RANSAC_INTRINSICS, RANSAC_INTRINSICS, lens, lens, _ransac(error))
    if essential is None or not np.isfinite(essential).all():
        return None
    rays, other_rays = (homogeneous(each[mask.ravel() > 0]) for each in (slopes, other_slopes))

    def count_in_front(pose: tuple[Matrix, Float[np.ndarray, "3"]]) -> int:
        turned = rays @ pose[0].T
        normals = np.cross(turned, other_rays)
        return int(np.all([(normals * np.cross(own, pose[1])).sum(1) > 0 for own in (turned, other_rays)], 0).sum())

    *turns, shift = cv2.decomposeEssentialMat(essential)
    return max(((turn, sign * shift.ravel()) for turn in turns for sign in (1, -1)), key=count_in_front)


def fundamental_matrix(
    pixels: Pixels, matched: Pixels, error: float
) -> tuple[Matrix, Bool[np.ndarray, " count"]] | None:
    """The one that most matches fit to within `error`, and which those are."""
    try:
        matrix, mask = cv2.findFundamentalMat(pixels, matched, cv2.USAC_DEFAULT, error, 0.999, RANSAC_TRIALS)
    except cv2.error:  # its test for a dominant plane fails an assertion on some flat scenes
        matrix, mask = cv2.findFundamentalMat(pixels, matched, cv2.FM_RANSAC, error, 0.999, RANSAC_TRIALS)
    return None if matrix is None else (matrix, mask.ravel() > 0)


def _ransac(error: float) -> cv2.UsacParams:
    settings = cv2.UsacParams()
    settings.threshold, settings.maxIterations = RANSAC_FOCAL * error, RANSAC_TRIALS
    settings.confidence = RANSAC_CONFIDENCE
    return settings


def estimate_focal(points_camera: Float[Tensor, "height width 3"]) -> float:
    """The focal length in pixels, for square pixels and a central principal point, by Weiszfeld's algorithm."""
    height, width, _ = points_camera.shape
    # DUSt3R, whose estimate this is, has pixel centres at whole numbers.
    centre = points_camera.new_tensor([width / 2, height / 2])
    pixels = pixel_centres((height, width), points_camera.device) - 0.5 - centre
    slopes = (points_camera[..., :2] / points_camera[..., 2:]).nan_to_num(0, 0, 0)
    agreement, power = (slopes * pixels).sum(-1), slopes.square().sum(-1)
    focal = agreement.sum() / power.sum()
    for _ in range(FOCAL_ITERATIONS):
        weights = 1 / (pixels - focal * slopes).norm(dim=-1).clamp_min(1e-8)
        focal = (weights * agreement).sum() / (weights * power).sum()
    return float(focal.nan_to_num(0).clamp_min(0))
