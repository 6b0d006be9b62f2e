"""Correspondence filtering: the pixels that show one surface in both photos, and how far to trust each."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from jaxtyping import Float
from torch import Tensor

from macsplat_ns.geometry.maps import sample_nearest
from macsplat_ns.geometry.neighbours import reciprocal_neighbours
from macsplat_ns.geometry.views import Pair, View
from macsplat_ns.network.backbone import Descriptors, ViewGeometry

MAX_MATCHES = 4096
MIN_OVERLAP = 0.1  # views that share less still have nearest neighbours, and most of those are wrong
# A match is right if true depth carries it to within this share of the image's long side: 5 px at 512.
PRECISION_RADIUS = 0.01


@dataclass(frozen=True)
class Correspondences:
    pixels: Float[Tensor, "2 matches 2"]
    """(x, y) in the first view and in the second."""
    weights: Float[Tensor, "matches"]
    rejected_share: float = 0.0
    """Of the reciprocal neighbours, those that were too doubtful or masked."""

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def effective_count(self) -> float:
        """How many equally weighted matches would carry as much information."""
        return float(self.weights.sum().square() / self.weights.square().sum().clamp_min(1e-30))


@torch.no_grad()  # or the loss could fall by doubting the hard matches
def filter_correspondences(
    descriptors: Sequence[Descriptors], views: Sequence[View], threshold: float
) -> Correspondences:
    """Of exactly two views."""
    pixels = torch.stack(reciprocal_neighbours(descriptors[0].vectors, descriptors[1].vectors)) + 0.5
    first, second = (
        sample_nearest(described.confidence * view.valid, at)
        for described, view, at in zip(descriptors, views, pixels, strict=True)
    )
    weights = first * second
    kept = ((weights > threshold) & weights.isfinite()).nonzero()[:, 0]
    rejected_share = 1 - len(kept) / max(len(weights), 1)
    if len(kept) > MAX_MATCHES:
        kept = kept[weights[kept].topk(MAX_MATCHES).indices]
    return Correspondences(pixels[:, kept], weights[kept], rejected_share)


@torch.no_grad()
def overlapping_pairs(geometry: Sequence[ViewGeometry]) -> list[Pair[int]]:
    """By the backbone's points. If no pair overlaps enough, the one that overlaps most."""

    def share_inside(own: int, other: int) -> float:
        camera = geometry[other].camera_ref
        return float(camera.contains(*camera.project(geometry[own].points_ref)).float().mean())

    pairs = itertools.combinations(range(len(geometry)), 2)
    overlaps = {(a, b): min(share_inside(a, b), share_inside(b, a)) for a, b in pairs}
    least = min(MIN_OVERLAP, max(overlaps.values()))
    return [pair for pair, overlap in overlaps.items() if overlap >= least]


def match_pairs(
    descriptors: Sequence[Descriptors], views: Sequence[View], pairs: Sequence[Pair[int]], threshold: float
) -> dict[Pair[int], Correspondences]:
    return {
        (a, b): filter_correspondences((descriptors[a], descriptors[b]), (views[a], views[b]), threshold)
        for a, b in pairs
    }


def match_metrics(matches: Mapping[Pair[int], Correspondences], views: Sequence[View]) -> dict[str, float]:
    """Means over the pairs."""
    metrics = {
        "matches": fmean(len(found) for found in matches.values()),
        "matches_effective": fmean(found.effective_count for found in matches.values()),
        "matches_rejected": fmean(found.rejected_share for found in matches.values()),
    }
    precisions = [match_precision(found, (views[a], views[b])) for (a, b), found in matches.items()]
    known = [precision for precision in precisions if precision is not None]
    return metrics | ({"match_precision": fmean(known)} if known else {})


def match_precision(matches: Correspondences, views: Pair[View]) -> float | None:
    """The share of right matches among those with a true depth, if there are any."""
    first, second = views
    if first.depth is None:
        return None
    known = sample_nearest(first.depth, matches.pixels[0]) > 0
    if not known.any():
        return None
    true_pixels, _ = second.camera.project(first.camera.unproject(first.depth))
    expected = torch.stack([sample_nearest(axis, matches.pixels[0]) for axis in true_pixels.unbind(-1)], -1)
    right = (expected - matches.pixels[1]).norm(dim=-1) < PRECISION_RADIUS * max(second.camera.size)
    return float(right[known].float().mean())
