"""Validation of the user's depth maps against depth triangulated from feature matches."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float

from macsplat_ns.data.loading import load_depth_at_camera, mask_missing_depth, read_depth
from macsplat_ns.data.readers.files import some_of
from macsplat_ns.errors import InputError
from macsplat_ns.geometry.camera_rows import POSITION, Pixels, Row, rays_of, row_of
from macsplat_ns.geometry.epipolar import parallax
from macsplat_ns.reconstruction.capture import Photo
from macsplat_ns.sfm.graph import SparseModel

NEIGHBOR_COUNT = 3
MIN_SAMPLE_COUNT = 20
MIN_TRIANGULATION_ANGLE = 1.0  # degrees
# The tolerance on log depth is SENSOR_TOLERANCE + POSE_TOLERANCE / triangulation angle.
SENSOR_TOLERANCE = 0.05
POSE_TOLERANCE = 0.3  # degrees
MIN_INLIER_FRACTION = 0.5
MIN_SENTINEL_RATIO = 3.0  # of a map's maximum to its second largest value

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DepthResiduals:
    log_ratios: Float[np.ndarray, " count"]
    """log(triangulated depth / given depth) at each matched pixel."""
    tolerances: Float[np.ndarray, " count"]

    def find_inliers(self, log_scale: float) -> Bool[np.ndarray, " count"]:
        return np.abs(self.log_ratios - log_scale) < self.tolerances


def align_given_depth(photos: Mapping[int, Photo], graph: SparseModel) -> tuple[dict[int, Photo], bool]:
    """Rewrite the photos' depth copies in the cameras' units, and drop those that contradict the matches.

    Return the photos, and whether they have depth that fits unscaled, as millimeters do with cameras in meters.
    """
    with_depth = {index: photo for index, photo in photos.items() if photo.frame.depth_path}
    if not with_depth:
        return dict(photos), False
    neighbors = graph.neighbours(NEIGHBOR_COUNT)
    residuals = {}
    for index, photo in with_depth.items():
        _remove_far_sentinel(photo)
        residuals[index] = _compute_residuals(photos, graph, index, neighbors[index])
    pooled = _concatenate_residuals(residuals.values())
    log_scale = float(np.median(pooled.log_ratios)) if len(pooled.log_ratios) else 0.0
    aligned = dict(photos)
    for index, photo in _find_inconsistent_maps(photos, residuals, log_scale).items():
        aligned[index] = replace(photo, frame=replace(photo.frame, depth_path=None))
    if pooled.find_inliers(log_scale).sum() < MIN_SAMPLE_COUNT:
        log.warning(
            "Too few feature matches can be triangulated to verify the scale of the depth in %s. "
            "It is read as millimetres, with cameras in metres.",
            _format_depth_names(with_depth),
        )
        return aligned, True
    if abs(log_scale) < np.median(pooled.tolerances):
        return aligned, True

    scale = float(np.exp(log_scale))
    log.warning(
        "The depth in %s has %.4g steps per camera unit, not 1000, according to triangulated matches. "
        "It is multiplied by %.4g, and the splat is in the cameras' units.",
        _format_depth_names(with_depth),
        1000 / scale,
        scale,
    )
    for photo in aligned.values():
        if path := photo.frame.depth_path:
            np.save(path, scale * mask_missing_depth(read_depth(path)))
    return aligned, False


def _remove_far_sentinel(photo: Photo) -> None:
    """Set a depth copy's maximum to 0 if it is an isolated "no depth" code, such as 65.535 or Blender's 1e10."""
    path = photo.frame.depth_path
    assert path is not None
    depth = mask_missing_depth(read_depth(path))
    is_maximum = depth == depth.max()
    second_largest = float(depth[~is_maximum].max(initial=0))
    if 0 < MIN_SENTINEL_RATIO * second_largest < float(depth.max()):
        depth[is_maximum] = 0
        np.save(path, depth)


def _compute_residuals(
    photos: Mapping[int, Photo], graph: SparseModel, index: int, neighbors: list[int]
) -> DepthResiduals:
    """Compare the depth map of photo `index` with its matches in `neighbors`."""

    def pack_camera(photo_index: int) -> Row:
        """Combine the matches' intrinsics with the photo's refined pose."""
        world_from_camera = photos[photo_index].frame.camera.world_from_camera
        return row_of(replace(graph.cameras[photo_index], world_from_camera=world_from_camera))

    depth_map = load_depth_at_camera(photos[index].frame, graph.cameras[index])
    reference = pack_camera(index)
    parts = []
    for neighbor in neighbors:
        source = pack_camera(neighbor)
        is_stored_forward = (index, neighbor) in graph.matches
        matches = graph.matches[index, neighbor] if is_stored_forward else graph.matches[neighbor, index].reversed()
        rows, columns = matches.pixels[:, ::-1].astype(int).clip(0, np.subtract(depth_map.shape, 1)).T
        given = depth_map[rows, columns]
        triangulated = _triangulate_depth(reference, source, matches.pixels, matches.matched)
        angles = parallax(reference, source, matches.pixels, matches.matched)
        is_usable = (given > 0) & (triangulated > 0) & (angles > MIN_TRIANGULATION_ANGLE)
        log_ratios = np.log(triangulated[is_usable] / given[is_usable])
        parts.append(DepthResiduals(log_ratios, SENSOR_TOLERANCE + POSE_TOLERANCE / angles[is_usable]))
    return _concatenate_residuals(parts)


def _concatenate_residuals(parts: Collection[DepthResiduals]) -> DepthResiduals:
    log_ratios = np.concatenate([np.zeros(0), *(part.log_ratios for part in parts)])
    tolerances = np.concatenate([np.zeros(0), *(part.tolerances for part in parts)])
    return DepthResiduals(log_ratios, tolerances)


def _triangulate_depth(
    reference: Row, source: Row, reference_pixels: Pixels, source_pixels: Pixels
) -> Float[np.ndarray, " count"]:
    """Return the depth along z at which each reference ray is closest to its source ray."""
    source_rays = rays_of(source, source_pixels)
    normals = np.cross(rays_of(reference, reference_pixels), source_rays)
    moments = np.cross(source[POSITION] - reference[POSITION], source_rays)
    return (moments * normals).sum(1) / np.square(normals).sum(1).clip(1e-30)


def _find_inconsistent_maps(
    photos: Mapping[int, Photo], residuals: Mapping[int, DepthResiduals], log_scale: float
) -> dict[int, Photo]:
    """Return the photos whose depth does not fit at `log_scale`. Raise InputError unless they are a minority."""
    tested = {index: item for index, item in residuals.items() if len(item.log_ratios) >= MIN_SAMPLE_COUNT}
    inconsistent = {
        index: photos[index]
        for index, item in tested.items()
        if item.find_inliers(log_scale).mean() < MIN_INLIER_FRACTION
    }
    if not inconsistent:
        return {}
    problem = f"The depth in {_format_depth_names(inconsistent)} disagrees with triangulated matches"
    if 2 * len(inconsistent) >= len(tested):
        raise InputError(
            f"{problem}, and no common scale factor corrects it. Each depth map must hold its own photo's depth along "
            "z, not disparity or relative depth. Correct the maps, or remove them from the camera file."
        )
    log.warning("%s, so it is ignored.", problem)
    return inconsistent


def _format_depth_names(photos: Mapping[int, Photo]) -> str:
    return some_of([photo.depth_name for photo in photos.values()])
