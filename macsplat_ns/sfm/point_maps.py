"""One set of cameras for the point maps of several pairs, each of which has its own frame and scale.

Every point should lie on its pixel's ray, and two maps of one photo should agree on its distance.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from macsplat_ns.geometry.camera_rows import (
    CENTRE,
    LOG_FOCAL,
    POSE,
    POSITION,
    ROW_LENGTH,
    Pixels,
    Row,
    Rows,
    indices_of,
    moved,
    rays_of,
    rotation_of,
)
from macsplat_ns.geometry.cameras import pixel_centres
from macsplat_ns.geometry.least_squares import Term, minimise
from macsplat_ns.geometry.solvers import GRID_POINTS, INLIER_ERROR, estimate_focal, locate, surer_half
from macsplat_ns.geometry.views import Pair
from macsplat_ns.sfm.features import Matches
from macsplat_ns.sfm.graph import LEFT_OUT, Refusal, SparseModel, choose_pairs, connect, matches_that_fit
from macsplat_ns.sfm.images import SfmImage
from macsplat_ns.sfm.pairing import match_candidates
from macsplat_ns.sfm.priors import free_numbers, lens_priors, placed_camera, unposed_rows, zooms_to_try

MIN_MATCHES = 20
POINT_SPREAD = 0.01  # as a share of the point's distance
MAP_WORTH = 4000.0  # in independent points, so that a map counts the same at any size
FOCAL_RANGE = (0.2, 10.0)  # in long sides


@dataclass(frozen=True)
class PairPoints:
    """What a network such as MASt3R makes of two photos. The points are in the first camera's frame."""

    points: Pair[Float[Tensor, "_ _ 3"]]
    confidence: Pair[Float[Tensor, "_ _"]]
    matches: int
    """The number of descriptor matches above the backbone's `overlap_threshold`."""


def cameras_from_point_maps(
    images: Sequence[SfmImage],
    predict: Callable[[int, int], PairPoints],
    matches: Mapping[Pair[int], Matches] | None = None,
) -> SparseModel:
    """`predict` is asked for just enough pairs to join the photos, and once for each."""

    def relate(a: int, b: int) -> PairPoints | Refusal:
        found = predict(a, b)
        return found if found.matches >= MIN_MATCHES else "unrelated"

    matches = matches or match_candidates([image.features for image in images])
    edges, _ = connect(images, matches, relate, edges_per_photo=0)
    rows, placed = align(images, edges), sorted({index for pair in edges for index in pair})
    cameras = {index: placed_camera(images[index], rows[index]) for index in placed}
    return SparseModel(
        cameras=cameras,
        matches=matches_that_fit(matches, cameras),
        pairs=choose_pairs({pair: float(found.matches) for pair, found in edges.items()}),
        unplaced={index: LEFT_OUT["unrelated"] for index in range(len(images)) if index not in placed},
        units="metres",
    )


@dataclass(frozen=True)
class PointMap:
    """One photo's points on a grid, in the frame of its pair's first camera."""

    pair: Pair[int]
    index: int
    points: Float[np.ndarray, "count 3"]
    pixels: Pixels
    is_sure: Bool[np.ndarray, " count"]
    reads: Int[np.ndarray, "25"]
    """The unknowns that place it: the first camera's row, its own camera's row, and the pair's log scale."""

    def from_camera(self, values: Float[np.ndarray, "25"], chosen: Bool[np.ndarray, " count"]) -> np.ndarray:
        """From its camera to the chosen points, along the world's axes but in the pair's units, which cannot shrink."""
        first, own = values[:ROW_LENGTH], values[ROW_LENGTH:-1]
        return self.points[chosen] @ rotation_of(first).T + (first[POSITION] - own[POSITION]) * np.exp(-values[-1])


def align(images: Sequence[SfmImage], geometry: Mapping[Pair[int], PairPoints]) -> Rows:
    """The cameras of pairs that join up, at the pairs' mean scale."""
    rows, maps = unposed_rows(images), []
    for count, (pair, found) in enumerate(geometry.items()):
        for index, points, confidence in zip(pair, found.points, found.confidence, strict=True):
            view = images[index].view
            whole = points, confidence * view.valid, pixel_centres(view.camera.size)
            points, confidence, pixels = map(_block_medians, whole)
            reads = np.append(indices_of(pair[0], index), rows.size + count)
            maps.append(PointMap(pair, index, points, pixels, surer_half(points, confidence), reads))
        if images[pair[0]].calibration == "unknown":
            rows[pair[0], LOG_FOCAL] = _first_log_focal(images[pair[0]], found.points[0])
    placed = sorted({each.index for each in maps})
    start = _chain(images, rows, maps)

    free = free_numbers(images, placed)
    free[:, CENTRE] = False  # the network takes the principal point to be central
    terms = [_on_rays(each, start) for each in maps] + lens_priors(images, placed)
    for index in placed:
        terms += [_same_distance(*two) for two in pairwise(each for each in maps if each.index == index)]
    values, _ = minimise(start, np.append(free, np.arange(len(geometry)) > 0), terms)

    rows, log_scales = values[: rows.size].reshape(rows.shape), values[rows.size :]
    rows[:, POSITION] *= np.exp(-log_scales.mean())
    for index in placed:
        if images[index].calibration != "exact":
            rows[index, LOG_FOCAL] = _plausible(images[index], float(rows[index, LOG_FOCAL]))
    return rows


def _block_medians(values: Float[Tensor, "height width *channels"]) -> Float[np.ndarray, "count *channels"]:
    """A few thousand values that have less noise and fewer outliers than the pixels'."""
    side = math.ceil(math.sqrt(values.shape[0] * values.shape[1] / GRID_POINTS))
    blocks = values.unfold(0, side, side).unfold(1, side, side).flatten(-2).flatten(0, 1)
    return np.median(blocks.cpu().double().numpy(), axis=-1)


def _first_log_focal(image: SfmImage, points: Float[Tensor, "height width 3"]) -> float:
    """Points that are nearly beside the camera would outweigh all the others, so they are left out."""
    slopes = (points[..., :2] / points[..., 2:]).norm(dim=-1)
    is_plain = image.view.valid & (slopes < 2 * slopes.nanmedian())
    focal = estimate_focal(points.where(is_plain[..., None], torch.nan))
    return _plausible(image, float(np.log(max(focal, 1))))


def _plausible(image: SfmImage, log_focal: float) -> float:
    return float(np.clip(log_focal, *np.log(np.multiply(FOCAL_RANGE, max(image.view.camera.size)))))


def _chain(images: Sequence[SfmImage], rows: Rows, maps: Sequence[PointMap]) -> Float[np.ndarray, " unknowns"]:
    """Unknowns to start from: each pair is solved alone, and hung from a photo that has been placed."""
    values = np.append(rows, np.zeros(len(maps) // 2))
    rows = values[: rows.size].reshape(rows.shape)
    waiting = list(zip(maps[::2], maps[1::2], strict=True))
    placed: dict[int, PointMap | None] = {min(each.index for each in maps): None}
    while waiting:
        first, second = waiting.pop(next(i for i, two in enumerate(waiting) if placed.keys() & {*two[0].pair}))
        image, sure = images[second.index], second.is_sure
        error, at_origin = INLIER_ERROR * max(image.view.camera.size), rows[second.index].copy()
        at_origin[POSE] = 0
        second_ref, _ = locate(second.points[sure], second.pixels[sure], at_origin, 2 * error, zooms_to_try(image))
        turn, step = rotation_of(second_ref), second_ref[POSITION]
        known, new = (first, second) if first.index in placed else (second, first)
        scale = 1.0
        if (earlier := placed[known.index]) is not None and (both := known.is_sure & earlier.is_sure).any():
            here = np.linalg.norm(known.points[both] - step * (known is second), axis=1)
            there = np.linalg.norm(earlier.from_camera(values[earlier.reads], both), axis=1)
            scale = float(np.exp(values[earlier.reads[-1]]) * np.median(there / here))
        values[first.reads[-1]] = np.log(scale)
        if known is first:
            rows[new.index] = _stepped(rows[known.index], second_ref, turn, scale * step)
        else:
            rows[new.index] = _stepped(rows[known.index], rows[new.index], turn.T, -scale * step @ turn)
        placed |= {known.index: earlier or known, new.index: new}
    return values


def _stepped(known: Row, lens: Row, turn: Float[np.ndarray, "3 3"], step: Float[np.ndarray, "3"]) -> Row:
    return moved(lens, rotation_of(known) @ turn, known[POSITION] + rotation_of(known) @ step)


def _on_rays(own: PointMap, start: Float[np.ndarray, " unknowns"]) -> Term:
    pixels = own.pixels[own.is_sure]
    spreads = POINT_SPREAD * np.linalg.norm(own.from_camera(start[own.reads], own.is_sure), axis=1).clip(1e-9)

    def residuals(values: Float[np.ndarray, "25"]) -> Float[np.ndarray, "count 3"]:
        rays = rays_of(values[ROW_LENGTH:-1], pixels)
        return np.cross(own.from_camera(values, own.is_sure), rays) / (spreads * np.linalg.norm(rays, axis=1))[:, None]

    return Term(own.reads, residuals, MAP_WORTH / max(len(pixels), 1))


def _same_distance(one: PointMap, other: PointMap) -> Term:
    both = one.is_sure & other.is_sure

    def residuals(values: Float[np.ndarray, "2 25"]) -> Float[np.ndarray, "count 1"]:
        first, second = (
            np.log(np.linalg.norm(each.from_camera(own, both), axis=1, keepdims=True).clip(1e-9)) + own[-1]
            for each, own in zip((one, other), values, strict=True)
        )
        return (first - second) / POINT_SPREAD

    return Term(np.stack([one.reads, other.reads]), residuals, MAP_WORTH / max(int(both.sum()), 1))
