"""View selection: the reference views, which get a depth map, and the photos that are held out for validation."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from macsplat_ns.geometry.camera_rows import row_of
from macsplat_ns.geometry.cameras import Camera, baseline
from macsplat_ns.geometry.epipolar import parallax
from macsplat_ns.sfm.graph import SparseModel, keep_given_cameras
from macsplat_ns.sfm.images import SfmImage
from macsplat_ns.sfm.pairing import match_candidates
from macsplat_ns.threads import side_by_side

MIN_REFERENCE_VIEWS = 8
MAX_REFERENCE_VIEWS = 48
SAMPLES = 6  # points along a photo's side
# A point costs 1, as if it were not seen at all, to a view that sees it at this angle or at this fraction of its size.
MAX_ANGLE = math.radians(35)
MAX_ZOOM = 4
MAX_COVERAGE_COST = 0.3  # a photo whose points cost less on average needs no depth map of its own
VALIDATION_INTERVAL = 8  # one photo in this many is held out
MAX_HELD_OUT = 8


def select_held_out(sparse_model: SparseModel) -> list[int]:
    """Return evenly spaced photos that the others cover, and none if there are fewer than VALIDATION_INTERVAL."""
    indices = list(sparse_model.cameras)
    count = min(len(indices) // VALIDATION_INTERVAL, MAX_HELD_OUT)
    if not count:
        return []
    costs = _compute_coverage_costs(sparse_model.cameras, _estimate_distances(sparse_model))
    costs[range(len(indices)), range(len(indices))] = 1
    held_out = []
    for window in torch.arange(len(indices)).tensor_split(count):
        unseen_fractions = (costs[:, window].amin(0) >= 1).float().mean(1)
        off_center = (window - window.float().mean()).abs() / len(window)
        position = int(window[(unseen_fractions + 0.1 * off_center).argmin()])
        costs[position] = 1
        held_out.append(indices[position])
    return held_out


def select_reference_views(
    sparse_model: SparseModel, load_image: Callable[[int], SfmImage], held_out: Collection[int] = ()
) -> SparseModel:
    """Return the model of the reference views alone. They are matched anew, since each was matched with few photos."""
    references = find_covering_views(sparse_model, held_out)
    if len(references) == len(sparse_model.cameras):
        return sparse_model
    images = side_by_side(load_image, references)
    features = side_by_side(lambda image: image.features, images)
    model = keep_given_cameras(images, match_candidates(features, [image.view.camera for image in images]))
    return replace(
        sparse_model,
        cameras={references[position]: camera for position, camera in model.cameras.items()},
        pairs=tuple((references[a], references[b]) for a, b in model.pairs),
        matches={(references[a], references[b]): matches for (a, b), matches in model.matches.items()},
    )


def find_covering_views(sparse_model: SparseModel, held_out: Collection[int] = ()) -> list[int]:
    """Greedily pick the view that lowers the others' coverage costs most, until all are below MAX_COVERAGE_COST."""
    cameras = {index: camera for index, camera in sparse_model.cameras.items() if index not in held_out}
    indices = list(cameras)
    if len(indices) <= MIN_REFERENCE_VIEWS:
        return indices
    costs = _compute_coverage_costs(cameras, _estimate_distances(sparse_model))
    remaining = torch.ones_like(costs[0])
    selected = []
    while len(selected) < MAX_REFERENCE_VIEWS:
        if len(selected) >= MIN_REFERENCE_VIEWS and remaining.mean(1).max() <= MAX_COVERAGE_COST:
            break
        # The power favors the photos that are covered worst over the many that are nearly covered.
        totals = remaining.minimum(costs).mean(2).pow(3).sum(1)
        totals[selected] = torch.inf
        selected.append(int(totals.argmin()))
        remaining = remaining.minimum(costs[selected[-1]])
    return [indices[position] for position in sorted(selected)]


def _compute_coverage_costs(
    cameras: Mapping[int, Camera], distances: Mapping[int, float]
) -> Float[Tensor, "views photos samples"]:
    """Return the cost of each photo's points to each view: 0 if it sees them alike, and 1 if not at all."""
    grid = SAMPLES, SAMPLES
    points = torch.stack(
        [camera.resized(grid).unproject(torch.full(grid, distances[i])) for i, camera in cameras.items()]
    )
    points, positions = points.flatten(1, 2), torch.stack([camera.position for camera in cameras.values()])
    directions = F.normalize(points - positions[:, None], dim=-1)
    pixel_widths = torch.tensor([distances[i] / float(camera.focal.mean()) for i, camera in cameras.items()])[:, None]
    rows = []
    for camera in cameras.values():
        pixels, depth = camera.project(points)
        angle = (F.normalize(points - camera.position, dim=-1) * directions).sum(-1).clamp(-1, 1).acos()
        zoom = (depth / camera.focal.mean() / pixel_widths).clamp_min(1).log() / math.log(MAX_ZOOM)
        rows.append((angle / MAX_ANGLE + zoom).clamp_max(1).where(camera.contains(pixels, depth), 1))
    return torch.stack(rows)


def _estimate_distances(graph: SparseModel) -> dict[int, float]:
    """From each camera to what it shares with others. One that shares nothing gets the scene's, or else its span."""
    found: dict[int, list[float]] = {index: [] for index in graph.cameras}
    for (a, b), matches in graph.matches.items():
        if len(matches):
            first, second = graph.cameras[a], graph.cameras[b]
            angle = float(np.median(parallax(row_of(first), row_of(second), matches.pixels, matches.matched)))
            if angle > 1:
                distance = baseline(first, second) / (2 * math.sin(math.radians(angle) / 2))
                found[a].append(distance)
                found[b].append(distance)
    span = float(torch.stack([camera.position for camera in graph.cameras.values()]).std(0).norm())
    overall = [distance for distances in found.values() for distance in distances] or [2 * span]
    return {index: float(np.median(distances or overall)) for index, distances in found.items()}
