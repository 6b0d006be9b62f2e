"""From fused depth maps to Gaussians, within a budget: surfels whose density follows the image's detail.

Each photo's pixels are ordered along a Hilbert curve, which is cut into runs of equal total density. A run is a compact
region, and becomes one Gaussian. The curve also keeps neighbors together in memory, which the rasterizer needs.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from macsplat_ns.depth.depth_map import DepthMap
from macsplat_ns.geometry.gaussians import Gaussians, concatenate, sh_from_colour
from macsplat_ns.geometry.maps import box_mean, sample_bilinear
from macsplat_ns.geometry.transforms import rotate_quats
from macsplat_ns.geometry.views import View
from macsplat_ns.network.lite.decoder import lying_on
from macsplat_ns.threads import side_by_side

CURVE_SIZE = 64  # the side in pixels of each square that one Hilbert curve fills


@dataclass(frozen=True)
class InitializationOptions:
    reference_detail: float = 0.07
    """A pixel with this much detail gets one Gaussian. Detail is the magnitude of a band-pass filter's response."""
    detail_exponent: float = 0.4
    min_density: float = 1 / 128
    """In Gaussians per pixel."""
    depth_edge_density: float = 1 / 8
    """The least density where the depth is discontinuous."""
    unverified_density_factor: float = 0.3
    verified_opacity: float = 0.7
    unverified_opacity: float = 0.4
    scale: float = 0.55
    """A Gaussian's standard deviation, over the side of a square with its region's area."""
    thickness: float = 0.3
    """Its scale along the normal, over that along the surface."""
    edge_elongation: float = 1.7
    """A Gaussian on a straight edge is stretched by this factor along it, and shrunk by it across."""
    max_slant: float = 4.0
    """The limit on the stretch of a Gaussian whose surface is seen obliquely."""
    max_planar_slant: float = 16.0
    """The same where the normals around it agree, as on the ground."""


def measure_detail(view: View, options: InitializationOptions) -> Float[np.ndarray, "height width"]:
    """Return the Gaussians that each pixel would need if its depth were verified."""
    image = view.image.numpy()
    response = cv2.GaussianBlur(image, (0, 0), 0.6) - cv2.GaussianBlur(image, (0, 0), 1.5)
    energy = cv2.GaussianBlur(cv2.transform(response * response, np.full((1, 3), 1 / 3)), (0, 0), 1.5)
    return cv2.pow(np.divide(energy, options.reference_detail**2), options.detail_exponent / 2)


def compute_density(
    view: View, depth_map: DepthMap, options: InitializationOptions
) -> Float[np.ndarray, "height width"]:
    """Return the Gaussians that each pixel needs, which is 0 where `depth_map` has no confidence."""
    density = measure_detail(view, options)
    inverse_depth = depth_map.inverse_depth.numpy()
    curvature = np.abs(cv2.Laplacian(inverse_depth, cv2.CV_32F)) / inverse_depth
    floor = np.where(curvature > 0.03, options.depth_edge_density, options.min_density).astype(np.float32)
    factor = np.where(depth_map.verified.numpy(), 1, options.unverified_density_factor).astype(np.float32)
    maps = np.dstack([floor, factor, (depth_map.confidence > 0).numpy()])
    floor, factor, is_selected = cv2.split(cv2.resize(maps, density.shape[::-1], interpolation=cv2.INTER_NEAREST))
    return np.maximum(density * factor, floor).clip(max=1) * is_selected * view.valid.numpy()


def initialize_gaussians(
    views: Mapping[int, View],
    depth_maps: Mapping[int, DepthMap],
    densities: Mapping[int, Float[np.ndarray, "_ _"]],
    count: int,
    options: InitializationOptions,
) -> Gaussians:
    """Return about `count` Gaussians, distributed by `densities`, and at most one for each pixel."""
    factor = count / max(sum(float(density.sum()) for density in densities.values()), 1)

    def create_for_view(index: int) -> Gaussians:
        regions = _partition_image(
            views[index], densities[index] * np.float32(factor), options.min_density * min(factor, 1)
        )
        return _create_surfels(views[index], depth_maps[index], *regions, options)

    return concatenate(side_by_side(create_for_view, densities))


def _partition_image(
    view: View, density: Float[np.ndarray, "height width"], gap_density: float
) -> tuple[Float[Tensor, "count 2"], Float[Tensor, " count"], Float[Tensor, "count 3"]]:
    """Return the centroid, area and mean color of each region. No region spans a gap of 1 / `gap_density` pixels."""
    height, width = density.shape
    pixels = _get_curve_order(height, width)
    density = density.ravel()[pixels]
    labels = np.cumsum(density.clip(gap_density / 2, 1), dtype=np.float64).astype(np.int32)
    is_selected = density > 0
    pixels = pixels[is_selected]
    starts = np.flatnonzero(np.diff(labels[is_selected], prepend=-1))
    areas = np.diff(starts, append=len(pixels)).astype(np.float32)
    values = np.column_stack([pixels % width + 0.5, pixels // width + 0.5, view.image.numpy().reshape(-1, 3)[pixels]])
    means = torch.from_numpy(np.add.reduceat(values, starts) / areas[:, None]).float()
    return means[:, :2], torch.from_numpy(areas), means[:, 2:]


def _create_surfels(
    view: View,
    depth_map: DepthMap,
    centroids: Float[Tensor, "count 2"],
    areas: Float[Tensor, " count"],
    colors: Float[Tensor, "count 3"],
    options: InitializationOptions,
) -> Gaussians:
    """Back-project each region onto the plane that `depth_map` has at its centroid."""
    camera = view.camera
    grid = depth_map.camera
    columns, rows = (centroids * (grid.focal / camera.focal)).long().unbind(1)
    cells = rows.clamp_max(grid.size[0] - 1) * grid.size[1] + columns.clamp_max(grid.size[1] - 1)
    is_planar = box_mean(depth_map.normals, 5).square().sum(-1) > 0.9995
    cell_values = [depth_map.inverse_depth, (depth_map.normals * grid.rays()).sum(-1), is_planar, depth_map.verified]
    values = torch.dstack([*cell_values, depth_map.normals]).flatten(0, 1)[cells]
    inverse_depth, cell_facing, is_planar, is_verified = values[:, :4].T
    normals = values[:, 4:]

    rays = F.pad((centroids - camera.principal_point) / camera.focal, (0, 1), value=1.0)
    facing = (normals * rays).sum(1)
    depth = 1 / (inverse_depth * (facing / cell_facing).nan_to_num(1).clamp(0.98, 1.02))
    max_slant = torch.where(is_planar > 0, options.max_planar_slant, options.max_slant)
    slant = 1 / facing.clamp_max(1.5).maximum(1 / max_slant)

    # The covariance on the plane, in axes that run down its slope and across it.
    heading = torch.atan2(normals[:, 1], normals[:, 0])
    edge_cosine, edge_sine = _measure_edge_direction(view, centroids).T * (2 * math.log(options.edge_elongation))
    cosine = edge_cosine * (2 * heading).cos() + edge_sine * (2 * heading).sin()
    sine = edge_sine * (2 * heading).cos() - edge_cosine * (2 * heading).sin()
    log_ratio = torch.hypot(cosine, sine).clamp_min(1e-6)
    down_variance = slant.square() * (log_ratio.cosh() + log_ratio.sinh() * cosine / log_ratio)
    across_variance = log_ratio.cosh() - log_ratio.sinh() * cosine / log_ratio
    covariance = slant * log_ratio.sinh() * sine / log_ratio
    half_difference = (down_variance - across_variance) / 2
    major_scale = ((down_variance + across_variance) / 2 + torch.hypot(half_difference, covariance)).sqrt()
    half_angle = torch.atan2(covariance, half_difference)[:, None] / 4
    quats = lying_on(normals)
    quats = half_angle.cos() * quats + half_angle.sin() * quats.flip(1) * torch.tensor([-1, 1, -1, 1])

    size = options.scale * areas.sqrt() * depth / camera.focal.mean()
    scales = torch.stack([major_scale, slant / major_scale, torch.full_like(slant, options.thickness)], 1)
    return Gaussians(
        means=(rays * depth[:, None]) @ camera.rotation.T + camera.position,
        scales=size[:, None] * scales,
        quats=rotate_quats(quats, camera.rotation),
        opacities=torch.where(is_verified > 0, options.verified_opacity, options.unverified_opacity),
        sh=sh_from_colour(colors)[:, None],
    )


def _measure_edge_direction(view: View, pixels: Float[Tensor, "count 2"]) -> Float[Tensor, "count 2"]:
    """Return the cosine and sine of twice the edge's angle, times its coherence, from the structure tensor."""
    gray = cv2.cvtColor(view.image.numpy(), cv2.COLOR_RGB2GRAY)
    dx = cv2.Sobel(gray, cv2.CV_32F, 1, 0, scale=1 / 8)
    dy = cv2.Sobel(gray, cv2.CV_32F, 0, 1, scale=1 / 8)
    tensor = cv2.GaussianBlur(cv2.merge([dy * dy - dx * dx, -2 * dx * dy, dx * dx + dy * dy]), (0, 0), 1.5)
    sampled = sample_bilinear(torch.from_numpy(tensor), pixels)
    return sampled[:, :2] / (sampled[:, 2:] + 1e-4)


@lru_cache(maxsize=2)
def _get_curve_order(height: int, width: int) -> Int[np.ndarray, " pixels"]:
    """Return the image's flat pixel indices along Hilbert curves, each of which ends beside the next one's start."""
    curve = np.zeros((1, 2), np.int32)
    size = 1
    while size < CURVE_SIZE:
        transposed = curve[:, ::-1]
        quadrants = transposed, curve + np.array([0, size]), curve + size, (2 * size - 1, size - 1) - transposed
        curve = np.concatenate(quadrants, dtype=np.int32)
        size *= 2
    rows = []
    for top in range(0, height, CURVE_SIZE):
        x = (np.arange(0, width, CURVE_SIZE, dtype=np.int32)[:, None] + curve[:, 0]).ravel()
        y = np.resize(top + curve[:, 1], len(x))
        row = (y * width + x)[(x < width) & (y < height)]
        rows.append(row[::-1] if len(rows) % 2 else row)
    return np.concatenate(rows)
