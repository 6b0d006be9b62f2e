"""Depth map fusion: one geometric consistency test removes floaters, and leaves each surface to its best view."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from macsplat_ns.depth.depth_map import DepthMap
from macsplat_ns.geometry.maps import box_max, box_mean, resize, resize_mask
from macsplat_ns.geometry.views import View
from macsplat_ns.progress import track
from macsplat_ns.threads import iterate_parallel

OVERLAP_SAMPLE_COUNT = 700  # points, which decide whether two views are compared at all


@dataclass(frozen=True)
class FusionOptions:
    grid_size: int = 320
    """The long side of the maps that are compared."""
    free_space_tolerance: float = 0.05
    """A point violates a view's free space if it is this fraction nearer than that view's surface."""
    duplicate_tolerance: float = 0.02
    """Two views show the same surface if their depths differ by less than this fraction."""
    unverified_tolerance: float = 0.2
    """The same for an unverified depth, if the colors agree too."""
    color_tolerance: float = 0.1
    """Two pixels differ in color if their channels do by this much on average."""
    floater_vote_ratio: float = 1.5
    """A point is removed if the confidence against it is this many times that for it."""
    quality_cells: int = 8
    """Views are ranked on a grid of this many cells a side. Ranking by pixel would interleave their surfaces."""
    views_per_surface: int = 1
    """A point is removed if this many better views show its surface."""


@dataclass(frozen=True)
class FusionView:
    """A downsampled depth map with what the consistency test reads, flattened to one row for each pixel."""

    depth_map: DepthMap
    points: Float[Tensor, "pixels 3"]
    colors: Float[Tensor, "pixels 3"]
    depth: Float[Tensor, " pixels"]
    free_depth: Float[Tensor, " pixels"]
    """The nearest depth around each pixel, up to which the view saw through space."""
    confidence: Float[Tensor, " pixels"]
    verified: Bool[Tensor, " pixels"]
    quality: Float[Tensor, " pixels"]
    """Regional confidence times pixels per unit of length."""

    @staticmethod
    def from_depth_map(depth_map: DepthMap, view: View, options: FusionOptions) -> "FusionView":
        depth_map = depth_map.downsample(options.grid_size)
        size = depth_map.camera.size
        regional = resize(depth_map.confidence[..., None], (options.quality_cells, options.quality_cells), "area")
        return FusionView(
            depth_map=depth_map,
            points=depth_map.compute_points().flatten(0, 1),
            colors=resize(view.image, size, "area").flatten(0, 1),
            depth=1 / depth_map.inverse_depth.flatten(),
            free_depth=1 / box_max(depth_map.inverse_depth, 3).flatten(),
            confidence=depth_map.confidence.flatten(),
            verified=depth_map.verified.flatten(),
            quality=(resize(regional, size)[..., 0] * depth_map.inverse_depth * view.camera.focal.mean()).flatten(),
        )


@dataclass(frozen=True)
class Reprojection:
    """The points of a reference view that fall in a source view, compared with what that shows there."""

    reference_pixels: Int[Tensor, " count"]
    source_pixels: Int[Tensor, " count"]
    depth: Float[Tensor, " count"]
    """Of the points, in the source view."""
    depth_error: Float[Tensor, " count"]
    """Relative to the source's surface, and negative in front of it."""


def reproject_points(reference: FusionView, source: FusionView, stride: int = 1) -> Reprojection:
    """Compare every `stride`-th point of `reference` with `source`. This is the geometric consistency test."""
    camera = source.depth_map.camera
    height, width = camera.size
    matrix = camera.intrinsics @ camera.rotation.T
    x, y, depth = torch.addmm(-(matrix @ camera.position)[:, None], matrix, reference.points[::stride].T)
    is_inside = (x >= 0) & (x < (width - 0.01) * depth) & (y >= 0) & (y < (height - 0.01) * depth)
    inside = (is_inside & (reference.confidence[::stride] > 0)).nonzero()[:, 0]
    depth = depth[inside]
    pixels = (y[inside] / depth).long() * width + (x[inside] / depth).long()
    return Reprojection(stride * inside, pixels, depth, depth / source.depth[pixels] - 1)


def fuse_depth(
    depth_maps: Mapping[int, DepthMap], views: Mapping[int, View], options: FusionOptions
) -> dict[int, DepthMap]:
    """Return the maps with no confidence left in floaters, nor where other views show the same surface better."""
    indices = list(depth_maps)
    fusion_views = [FusionView.from_depth_map(depth_maps[index], views[index], options) for index in indices]

    def apply_to_views[T](
        function: Callable[[FusionView, list[FusionView], FusionOptions], T], description: str
    ) -> list[T]:
        results = iterate_parallel(lambda reference: function(reference, fusion_views, options), fusion_views)
        return list(track(results, len(indices), description))

    fusion_views = apply_to_views(_remove_floaters, "Removing floaters")
    masks = apply_to_views(_select_pixels, "Fusing depth")
    fused = {}
    for index, mask in zip(indices, masks, strict=True):
        depth_map = depth_maps[index]
        fused[index] = replace(depth_map, confidence=depth_map.confidence * resize_mask(mask, depth_map.camera.size))
    return fused


def _remove_floaters(reference: FusionView, views: list[FusionView], options: FusionOptions) -> FusionView:
    support = reference.confidence.clone()
    violations = torch.zeros_like(support)
    for source, reprojection in _iterate_overlaps(reference, views):
        pixels = reprojection.source_pixels
        confidence = source.confidence[pixels]
        is_consistent = reprojection.depth_error.abs() < options.free_space_tolerance
        support.index_add_(0, reprojection.reference_pixels, confidence * is_consistent)
        is_violation = reprojection.depth < (1 - options.free_space_tolerance) * source.free_depth[pixels]
        # A view that gave a thin object its background's depth still shows the object's color there.
        color_error = (source.colors[pixels] - reference.colors[reprojection.reference_pixels]).abs().mean(1)
        is_violation &= (color_error > options.color_tolerance) | ~reference.verified[reprojection.reference_pixels]
        violations.index_add_(0, reprojection.reference_pixels, confidence * is_violation)
    is_floater = violations > options.floater_vote_ratio * support + 0.1
    return replace(reference, confidence=reference.confidence.masked_fill(is_floater, 0))


def _select_pixels(
    reference: FusionView, views: list[FusionView], options: FusionOptions
) -> Bool[Tensor, "height width"]:
    """Return where `reference` is to create Gaussians."""
    size = reference.depth_map.camera.size
    better_views = torch.zeros_like(reference.depth)
    is_explained = torch.zeros_like(reference.verified)
    for source, reprojection in _iterate_overlaps(reference, views):
        pixels = reprojection.source_pixels
        is_better = source.quality[pixels] > reference.quality[reprojection.reference_pixels]
        is_better &= (source.confidence[pixels] > 0) & (reprojection.depth_error.abs() < options.duplicate_tolerance)
        # A view counts by its pixels on the surface, so that distant views do not replace a close-up.
        zoom = source.depth_map.camera.focal.mean() / reference.depth_map.camera.focal.mean()
        zoom = zoom * reference.depth[reprojection.reference_pixels] / reprojection.depth
        better_views.index_add_(0, reprojection.reference_pixels, is_better * zoom.square())

        # An unverified pixel needs no depth if another view's verified surface hides it or has its color, or if a
        # better view has a guess of its color nearby.
        inverse = reproject_points(source, reference)
        color_error = (source.colors[inverse.reference_pixels] - reference.colors[inverse.source_pixels]).abs().mean(1)
        is_match = (color_error < options.color_tolerance) | (inverse.depth_error < options.free_space_tolerance)
        is_repeated = (color_error < options.color_tolerance / 2) & (
            inverse.depth_error.abs() < options.unverified_tolerance
        )
        is_repeated &= source.quality[inverse.reference_pixels] > reference.quality[inverse.source_pixels]
        is_explained[inverse.source_pixels[is_match & source.verified[inverse.reference_pixels] | is_repeated]] = True
    is_explained = (box_mean(is_explained.view(size).float(), 3) > 0.7) & ~reference.verified.view(size)
    is_selected = better_views.view(size) <= options.views_per_surface - 0.5
    if options.views_per_surface == 1:  # the views overlap, so that no crack opens where one takes over from another
        is_selected = box_mean(is_selected.float(), 3) > 0.3
    return is_selected & ~is_explained & (reference.confidence.view(size) > 0)


def _iterate_overlaps(reference: FusionView, views: list[FusionView]) -> Iterator[tuple[FusionView, Reprojection]]:
    stride = len(reference.depth) // OVERLAP_SAMPLE_COUNT | 1
    for source in views:
        if source is not reference and len(reproject_points(reference, source, stride).depth):
            yield source, reproject_points(reference, source)
