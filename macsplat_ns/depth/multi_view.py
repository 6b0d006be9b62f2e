"""Multi-view PatchMatch stereo, from each view's depth prior to a depth map that its neighbors verify."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from macsplat_ns.depth.depth_map import DepthMap
from macsplat_ns.depth.search import (
    EXPLORE,
    GROW,
    LOOSE_ROUNDS,
    POLISH,
    SQUARE,
    SURE,
    TRIM,
    Level,
    Prior,
    Restraint,
    ViewSearch,
    search_level,
)
from macsplat_ns.depth.stereo import depth_of
from macsplat_ns.geometry.cameras import pixel_centres
from macsplat_ns.geometry.maps import resampled, resize, resize_mask
from macsplat_ns.geometry.views import View
from macsplat_ns.progress import track
from macsplat_ns.threads import side_by_side

COARSEST_CELLS, LARGE_SIDE = 160, 800
NEUTRAL, SMOOTHNESS = 0.88, 0.24  # as in `Level`
FIRST, MIDDLE, LAST = (
    [EXPLORE, SQUARE, GROW, SQUARE, SQUARE, GROW, SQUARE, GROW],
    [GROW, POLISH, POLISH],
    [POLISH, TRIM],
)
FAR, NEAR = 0.9, 1.5  # the room past the network's own range of inverse depths
FROM_NETWORK = Restraint(0.45, 0.15, (0.05, 4.0))  # looser than from nothing, since most planes are already right
MAX_UNKNOWN_CONFIDENCE = 0.005  # a prior with less knows nothing of the pixel
MIN_PRIOR_WEIGHT = 0.35  # in a view with one neighbor
MIN_CONFIDENCE = 0.05
PRIOR_CONFIDENCE_FACTOR = 0.5  # an unverified pixel keeps this fraction of its prior's confidence
# A network's bend, in log depth: its usual size, the noise of a measurement, and the gap that means another surface.
BEND, BEND_NOISE, MAX_BEND = 0.04, 0.004, 0.15
BEND_CELLS, BEND_LENGTH = 20, 0.4  # along a side, and the share of it over which a bend keeps its sign


def estimate_depth(
    views: Mapping[int, View],
    priors: Mapping[int, DepthMap],
    neighbors: Mapping[int, Sequence[int]],
    axes: Float[Tensor, "axes 3"],
    max_cells: int,
) -> dict[int, DepthMap]:
    """Run PatchMatch from coarse to fine, starting from the `priors`, which decide wherever the photos cannot.

    The views are on the CPU, with sides that `pad_to_pyramid` has rounded up. `axes` are the scene's vertical and the
    normals of its walls, as far as they are known. The finest levels, whose cells are 2 x 2 pixels at best, are
    skipped if they would have more than `max_cells` in all.
    """
    priors = {index: _resample_prior(priors[index], view) for index, view in views.items()}
    searches = {index: _start(views[index], prior, axes) for index, prior in priors.items()}
    for index, search in searches.items():
        search.neighbours = [searches[other] for other in neighbors[index]]
        # The more photos can be compared, the less an unconfident prior is worth beside them.
        weights = priors[index].confidence.clamp(MIN_PRIOR_WEIGHT / max(len(search.neighbours), 1), 1)
        search.prior = Prior(search.planes, weights.numpy())
    side = max(max(view.camera.size) for view in views.values())
    levels = _levels(side)
    pixel_count = sum(view.valid.numel() for view in views.values())
    while len(levels) > 2 and pixel_count > max_cells * (levels[-1].shrink * levels[-1].stride) ** 2:
        levels.pop()
    for level in levels:
        rounds = track(level.rounds, len(level.rounds), f"Measuring depth at 1/{level.shrink * level.stride} size")
        search_level(list(searches.values()), level, rounds)
        if level is levels[0]:
            for index, search in searches.items():
                if not priors[index].verified.any():  # a sensor's depth has no smooth error
                    _straighten_prior(search)

    grid_views = {search: search.view.resized(search.grid.size) for search in searches.values()}

    def create_depth_map(index: int) -> DepthMap:
        search = searches[index]
        view = grid_views[search]
        stereo = depth_of(search, view, {other: grid_views[other] for other in search.neighbours})
        prior_confidence = resize(priors[index].confidence[..., None], view.camera.size)[..., 0]
        confidence = (-stereo.cost).exp() * stereo.measured
        confidence = confidence.maximum(PRIOR_CONFIDENCE_FACTOR * prior_confidence.clamp(MIN_CONFIDENCE, 1))
        is_measured = resize_mask(priors[index].verified, view.camera.size)
        verified = (stereo.measured | is_measured) & view.valid
        return DepthMap(view.camera, stereo.inverse, stereo.normals, confidence * view.valid, verified)

    return dict(zip(views, side_by_side(create_depth_map, views), strict=True))


def pad_to_pyramid(view: View) -> View:
    """Add an invalid margin below and to the right, so that the view can be halved down to the coarsest level."""
    height, width = view.camera.size
    cell_size = 2 ** max(2, round(math.log2(max(height, width) / COARSEST_CELLS)))
    bottom = -height % cell_size
    right = -width % cell_size
    image = torch.from_numpy(cv2.copyMakeBorder(view.image.numpy(), 0, bottom, 0, right, cv2.BORDER_REPLICATE))
    camera = replace(view.camera, size=(height + bottom, width + right))
    return View(image, camera, F.pad(view.valid, (0, right, 0, bottom)))


def _resample_prior(prior: DepthMap, view: View) -> DepthMap:
    """Return `prior` with the field of view of `view`. Pixels with almost no confidence, mostly sky, move far away."""
    grid = view.camera.scaled(max(prior.camera.size))
    values = torch.dstack([prior.inverse_depth, prior.confidence, prior.verified])
    inverse_depth, confidence, verified = resampled(values, prior.camera, grid).unbind(-1)
    is_known = confidence >= min(MAX_UNKNOWN_CONFIDENCE, 0.05 * float(confidence.median()))
    inverse_depth = inverse_depth.where(is_known, 0.7 * inverse_depth[is_known].min())
    return replace(DepthMap.from_depth(grid, 1 / inverse_depth, confidence), verified=verified > 0.5)


def _levels(side: int) -> list[Level]:
    halvings = max(0, round(math.log2(side / 2 / COARSEST_CELLS)))
    levels = [Level(2**halvings, 2, FIRST, NEUTRAL, SMOOTHNESS)]
    for left in reversed(range(max(halvings, 1))):
        is_large = side >> left > LARGE_SIDE
        levels.append(Level(2**left, 2, LAST if is_large else MIDDLE, NEUTRAL, SMOOTHNESS, 2 if is_large else 4))
    return levels


def _start(view: View, prior: DepthMap, axes: Float[Tensor, "axes 3"]) -> ViewSearch:
    far, near = np.quantile(prior.inverse_depth.numpy(), [0.002, 0.998]).tolist()
    search = ViewSearch(view, FAR * far, NEAR * near, restraint=FROM_NETWORK)
    search.axes[: len(axes)] = axes @ view.camera.rotation
    search.planes = _planes_of(prior.inverse_depth)
    search.sureness = 0.5 * prior.confidence.clamp(0, 1).numpy()
    search.rounds = LOOSE_ROUNDS  # the planes are mostly right already
    return search


def _planes_of(inverse: Float[Tensor, "rows columns"]) -> Float[np.ndarray, "rows columns 3"]:
    """Of the slopes to either side, the gentler, so that none crosses a step in depth."""
    slopes = []
    for axis in (1, 0):
        steps = inverse.diff(dim=axis)
        first, last = steps.narrow(axis, 0, 1), steps.narrow(axis, -1, 1)
        before, after = torch.cat([first, steps], axis), torch.cat([steps, last], axis)
        slopes.append(before.where(before.abs() < after.abs(), after))
    return torch.stack([inverse, *slopes], -1).numpy()


def _straighten_prior(search: ViewSearch) -> None:
    """A network knows surfaces that stereo cannot see, but bends them. What stereo does see takes the bend out."""
    assert search.prior is not None
    believed = torch.from_numpy(search.prior.planes[..., 0]).clamp_min(1e-6)
    gap = (torch.from_numpy(search.planes[..., 0]).clamp_min(1e-6) / believed).log()
    weights = (torch.from_numpy(search.sureness > SURE) & (gap.abs() < MAX_BEND)).float()
    search.prior = search.prior._replace(planes=_planes_of(believed * _smooth_fit(gap, weights).exp()))


def _smooth_fit(
    values: Float[Tensor, "rows columns"], weights: Float[Tensor, "rows columns"]
) -> Float[Tensor, "rows columns"]:
    """By Gaussian process regression, which carries a trend on past the weighted part."""
    sums, shares = (
        resize(torch.stack([values * weights, weights], -1), (BEND_CELLS, BEND_CELLS), "area").flatten(0, 1).T
    )
    places = pixel_centres((BEND_CELLS, BEND_CELLS)).flatten(0, 1) / BEND_CELLS
    distances = torch.cdist(places, places) / BEND_LENGTH
    covariance = (BEND**2 * (1 + (1 + distances) * (-distances).exp())).double()
    noise = torch.diag(BEND_NOISE**2 / shares.clamp_min(1e-6))
    fitted = covariance @ torch.linalg.solve(covariance + noise, (sums / shares.clamp_min(1e-6)).double())
    grid = fitted.float().view(1, 1, BEND_CELLS, BEND_CELLS)
    return F.interpolate(grid, values.shape, mode="bicubic")[0, 0]
