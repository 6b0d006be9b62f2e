"""Exposure compensation: one gain for each photo and channel, from the colors of verified points."""

from collections.abc import Mapping

import torch
from jaxtyping import Float
from torch import Tensor

from macsplat_ns.depth.depth_map import DepthMap
from macsplat_ns.geometry.maps import sample_bilinear, sample_nearest
from macsplat_ns.geometry.views import View

THUMBNAIL_SIZE = 128
SAMPLE_GRID_SIZE = 48
MIN_SHARED_POINTS = 20
BLACK_LEVEL = 0.02  # added before taking logarithms


def estimate_gains(thumbnails: Mapping[int, View], depth_maps: Mapping[int, DepthMap]) -> dict[int, Float[Tensor, "3"]]:
    """Return each photo's gains over the geometric mean of all. Only some of the photos need a depth map.

    Each pair of photos gives the median log ratio of the points that both show, and least squares reconciles the
    pairs. A pair's weight falls with the spread of its ratios, which is large where the points are occluded.
    """
    positions = {index: position for position, index in enumerate(thumbnails)}
    laplacian = 1e-3 * torch.eye(len(positions), dtype=torch.float64)
    log_ratio_sums = torch.zeros(len(positions), 3, dtype=torch.float64)
    for reference_index, depth_map in depth_maps.items():
        depth_map = depth_map.downsample(SAMPLE_GRID_SIZE)
        points = depth_map.compute_points()[depth_map.verified]
        reference = thumbnails[reference_index]
        reference_colors = sample_bilinear(reference.image, reference.camera.project(points)[0]) + BLACK_LEVEL
        for source_index, source in thumbnails.items():
            pixels, depth = source.camera.project(points)
            is_shared = source.camera.contains(pixels, depth) & sample_nearest(source.valid, pixels)
            if source_index == reference_index or is_shared.sum() < MIN_SHARED_POINTS:
                continue
            log_ratios = ((sample_bilinear(source.image, pixels) + BLACK_LEVEL) / reference_colors)[is_shared].log()
            median = log_ratios.median(0).values
            weight = len(log_ratios) * (0.02 / (0.02 + float((log_ratios - median).abs().median()))) ** 4
            pair = torch.tensor([positions[source_index], positions[reference_index]])
            signs = torch.tensor([1.0, -1.0])
            laplacian[pair[:, None], pair] += weight * signs.outer(signs)
            log_ratio_sums[pair] += weight * signs.outer(median)
    return dict(zip(thumbnails, torch.linalg.solve(laplacian, log_ratio_sums).exp().float(), strict=True))
