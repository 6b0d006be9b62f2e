"""Depth priors: what is known of each view's depth before multi-view stereo."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

from macsplat_ns.depth.depth_map import DepthMap
from macsplat_ns.geometry.maps import fill_smoothly
from macsplat_ns.geometry.views import View
from macsplat_ns.sfm.graph import SparseModel

MIN_CONFIDENCE_IN_HOLES = 0.4  # where a sensor has no depth, a less confident fallback is replaced by interpolation


@runtime_checkable
class DepthPrior(Protocol):
    def predict_depth(self, views: Mapping[int, View], sparse_model: SparseModel) -> dict[int, DepthMap]:
        """Return a map for each view, at the view's size and in the units of its camera."""
        ...


@dataclass(frozen=True)
class SensorPrior:
    """The depth that came with the photos, and the `fallback` for photos and pixels that have none."""

    fallback: DepthPrior

    def predict_depth(self, views: Mapping[int, View], sparse_model: SparseModel) -> dict[int, DepthMap]:
        depth_maps = self.fallback.predict_depth(views, sparse_model)
        return {index: apply_sensor_depth(depth_map, views[index]) for index, depth_map in depth_maps.items()}


def apply_sensor_depth(depth_map: DepthMap, view: View) -> DepthMap:
    """Replace the depth with the view's own wherever it has one, and mark those pixels as verified."""
    if view.depth is None or not view.depth.any():
        return depth_map
    is_measured = view.depth > 0
    is_known = is_measured | (depth_map.confidence > MIN_CONFIDENCE_IN_HOLES)
    inverse_depth = (1 / view.depth).where(is_measured, depth_map.inverse_depth)
    inverse_depth = fill_smoothly(inverse_depth[..., None], is_known[..., None].float())[..., 0]
    confidence = depth_map.confidence.masked_fill(is_measured, 1)
    return replace(depth_map, inverse_depth=inverse_depth, confidence=confidence, verified=is_measured)
