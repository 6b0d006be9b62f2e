"""Pose refinement: for found cameras against the photos' detail, and for given ones that are a few pixels off."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from operator import itemgetter

import numpy as np
from jaxtyping import Float
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import reverse_cuthill_mckee

from macsplat_ns.geometry.camera_rows import (
    LOG_FOCAL,
    POSE,
    POSITION,
    TURN,
    Rows,
    camera_of,
    indices_of,
    rotation_of,
    row_of,
)
from macsplat_ns.geometry.cameras import Camera, Lens, baseline
from macsplat_ns.geometry.epipolar import epipolar_errors
from macsplat_ns.geometry.least_squares import minimise
from macsplat_ns.geometry.transforms import Similarity
from macsplat_ns.geometry.views import Pair, View
from macsplat_ns.progress import track
from macsplat_ns.sfm.bundle import Sightings, Tracks, adjust, noise_of
from macsplat_ns.sfm.features import Matches, carried_pixels, detect
from macsplat_ns.sfm.graph import SparseModel, join_up
from macsplat_ns.sfm.images import SfmImage
from macsplat_ns.sfm.lenses import lens_of
from macsplat_ns.sfm.patches import Patches, grow_patches
from macsplat_ns.sfm.priors import near, placed_camera, shared_lenses, unposed_rows
from macsplat_ns.sfm.two_view import match_along_lines
from macsplat_ns.threads import side_by_side

GRID_CELLS, ROUGH_CELLS, ADJUSTED_CELLS = 1024, 300, 1500
NEIGHBOURS = 3
ROUNDS = 3  # the first round's noise is mostly the cameras' error
STEPS = 6
SAME_ZOOM = 0.04  # of log focal length. Focusing changes it by less.
MIN_PATCHES = 30
# As shares of the long side: the largest error that is looked for, and the usual one.
MAX_ERROR, USUAL_ERROR = 0.03, 0.003
GOOD_FIT = 0.4  # pixels
MIN_GAIN = 1.5
SAMPLED_PAIRS = 24  # that tell whether many given cameras need mending
KEPT_VIEWS = 10

Detail = Callable[[int], View]
"""A larger view of the photo with this index."""


def refine_estimated(images: Sequence[SfmImage], detail: Detail, graph: SparseModel) -> dict[int, tuple[Camera, Lens]]:
    """The graph's cameras, at its views' size, and their lenses."""
    rows = unposed_rows(images)
    rows[[*graph.cameras]] = [graph.row(index) for index in graph.cameras]
    pairs = [pair for pair in _neighbouring_pairs(graph) if not graph.settled.issuperset(pair)]
    sightings = _detailed_sightings(images, detail, graph, pairs)
    # A photo that no patch ties to the others would be left behind as they move.
    among_settled = [(min(graph.settled), index) for index in graph.settled]
    if sightings and join_up([*sightings, *among_settled], graph.cameras):
        rows = _adjusted(images, rows, sightings, graph.settled)
    else:
        rows, _ = shared_lenses(images, rows, graph.cameras, graph.settled, SAME_ZOOM)
    return {i: (placed_camera(images[i], rows[i]), lens_of(rows[i], graph.cameras[i].size)) for i in graph.cameras}


def _adjusted(images: Sequence[SfmImage], rows: Rows, sightings: Sightings, held: Collection[int]) -> Rows:
    """Photos that look as if one camera took them end with one lens, unless they clearly differ in zoom."""
    adjusted = partial(adjust, images, sightings=sightings, limit=ADJUSTED_CELLS, with_lenses=True, held=held)
    placed = {index for pair in sightings for index in pair}
    for _ in range(ROUNDS - 1):
        rows, _ = adjusted(rows, noise=_noise(sightings, rows), steps=STEPS)
    noise = _noise(sightings, rows)
    finish = partial(adjusted, noise=noise, same_zoom=SAME_ZOOM)
    results = [finish(rows, steps=STEPS)]
    # A photo can settle at the wrong zoom and a distance that makes up for it, so both ways are tried.
    if _lens_count(results[0][0], placed) > len({images[index].lens_key for index in placed}):
        results.append(finish(_at_one_zoom(images, rows, sightings, held), steps=5 * STEPS))
    elif len(placed) > 2 and any(images[index].calibration == "unknown" for index in placed):
        apart, _ = adjusted(rows, noise=noise, limit=ROUGH_CELLS, steps=3 * STEPS, may_zoom=True)
        if _lens_count(shared_lenses(images, apart, placed, held, SAME_ZOOM)[0], placed) > _lens_count(
            results[0][0], placed
        ):
            results.append(finish(apart, steps=5 * STEPS))
    return min(results, key=itemgetter(1))[0]


def _lens_count(rows: Rows, placed: Collection[int]) -> int:
    return len({rows[index, LOG_FOCAL] for index in placed})


def _at_one_zoom(images: Sequence[SfmImage], rows: Rows, sightings: Sightings, held: Collection[int]) -> Rows:
    """Each photo steps back as far as it must for its subject to stay as large."""
    result, _ = shared_lenses(images, rows, {index for pair in sightings for index in pair}, held, np.inf)
    for own in {own for own, _ in sightings}:
        tracks = Tracks(own, sightings)
        depth = 1 / max(float(np.median(tracks.triangulate(rows[tracks.cameras])[0])), 1e-3)
        result[own, POSITION] -= np.expm1((result - rows)[own, LOG_FOCAL]) * depth * rotation_of(rows[own])[:, 2]
    return result


def refine_given(images: Sequence[SfmImage], detail: Detail, graph: SparseModel) -> list[Camera]:
    """The images' cameras, mended if they must be."""
    given, pairs = [image.view.camera for image in images], _neighbouring_pairs(graph)
    sample = pairs[:: len(pairs) // SAMPLED_PAIRS + 1]
    sightings, first = _detailed_sightings(images, detail, graph, sample), min(graph.cameras)
    good_fit = GOOD_FIT * float(given[first].focal[0] / detail(first).camera.focal[0])
    if sightings and _misfit(np.stack([row_of(camera) for camera in given]), sightings) <= good_fit:
        return given
    others = _detailed_sightings(images, detail, graph, [pair for pair in pairs if pair not in sample])
    return _mend(given, {**sightings, **others}, good_fit)


def mended(views: Pair[View]) -> Pair[View]:
    """The same for one pair, as the network sees it."""
    first, second = cameras = views[0].camera, views[1].camera
    if baseline(first, second) == 0:
        return views
    features = detect(views[0], side=0), detect(views[1], side=0)
    seeds = match_along_lines(features, np.stack([row_of(first), row_of(second)]), MAX_ERROR * max(second.size))
    patches = grow_patches(SfmImage(views[0], cells=GRID_CELLS), SfmImage(views[1]), seeds)
    fitted = _mend(cameras, {(0, 1): patches} if len(patches.firm()) >= MIN_PATCHES else {})
    return views if fitted[0] is first else (replace(views[0], camera=fitted[0]), replace(views[1], camera=fitted[1]))


def carried(placed: Camera, small: Camera, large: Camera) -> Camera:
    """What became of `large`, if `placed` is what became of `small`, which is the same camera at another size."""
    zoom = (large.focal / small.focal).tolist()
    change = (placed.intrinsics - small.intrinsics) * placed.intrinsics.new_tensor([*zoom, 1])[:, None]
    return Camera(placed.world_from_camera, large.intrinsics + change, large.size)


def _neighbouring_pairs(graph: SparseModel) -> list[Pair[int]]:
    """In an order in which a photo's pairs come soon after each other."""
    pairs = {(min(a, b), max(a, b)) for a, others in graph.neighbours(NEIGHBOURS).items() for b in others}
    if len(graph.cameras) <= KEPT_VIEWS:
        return sorted(pairs)
    count = max(graph.cameras) + 1
    ranks = reverse_cuthill_mckee(
        csr_matrix((np.ones(len(pairs)), np.transpose(sorted(pairs))), (count, count))
    ).argsort()
    return sorted(pairs, key=lambda pair: sorted(ranks[[*pair]]))


def _detailed_sightings(
    images: Sequence[SfmImage], detail: Detail, graph: SparseModel, pairs: Collection[Pair[int]]
) -> Sightings:
    """Patches spread in the small views, where they reach farther, and are aligned again in the large ones.

    They are returned in the small views' pixels.
    """
    detailed, sightings = lru_cache(KEPT_VIEWS)(lambda index: replace(images[index], view=detail(index))), {}

    def sighted(pair: Pair[int], larger: Pair[SfmImage], seeds: Matches) -> Patches | None:
        small, large = [images[index].view.camera for index in pair], [image.view.camera for image in larger]
        found = grow_patches(images[pair[0]], images[pair[1]], seeds).matches
        patches = grow_patches(*larger, _carried_matches(found, small, large))
        if len(patches.firm()) < MIN_PATCHES:
            return None
        zoom = float(large[1].focal[0] / small[1].focal[0])
        return Patches(_carried_matches(patches.matches, large, small), zoom * patches.whitening)

    for a, b in track(pairs, len(pairs), "Refining the cameras"):
        larger, seeds = (detailed(a), detailed(b)), graph.matches[a, b]
        found = side_by_side(sighted, [(a, b), (b, a)], [larger, larger[::-1]], [seeds, seeds.reversed()])
        sightings |= {pair: patches for pair, patches in zip([(a, b), (b, a)], found, strict=True) if patches}
    return sightings


def _carried_matches(matches: Matches, before: Sequence[Camera], after: Sequence[Camera]) -> Matches:
    own_zoom, other_zoom = (float(new.focal[0] / old.focal[0]) for old, new in zip(before, after, strict=True))
    here, there = map(carried_pixels, (matches.pixels, matches.matched), before, after)
    return Matches(here, there, matches.warps * other_zoom / own_zoom)


def _misfit(rows: Rows, sightings: Sightings) -> float:
    """The usual epipolar error, in pixels."""
    firm = {pair: patches.firm() for pair, patches in sightings.items()}
    return float(
        np.mean([np.median(epipolar_errors(rows[a], rows[b], m.pixels, m.matched)) for (a, b), m in firm.items()])
    )


def _noise(sightings: Sightings, rows: Rows) -> float:
    return float(np.median([noise_of(patches, rows[[*pair]]) for pair, patches in sightings.items()]))


def _mend(given: Sequence[Camera], sightings: Sightings, good_fit: float = GOOD_FIT) -> list[Camera]:
    """The smallest change that fits the photos, shared among the cameras. If they already fit, the very same ones."""
    if not sightings:
        return list(given)
    first, second = next(iter(sightings))
    first_from_world = Similarity.into_camera(given[first], 1 / baseline(given[first], given[second]))
    rows = np.stack([row_of(first_from_world.camera(camera)) for camera in given])
    if not good_fit < (before := _misfit(rows, sightings)) < MAX_ERROR * max(given[second].size):
        return list(given)
    tracks = [Tracks(own, sightings, ADJUSTED_CELLS) for own in sorted({own for own, _ in sightings})]
    depth = 1 / max(float(np.median(tracks[0].triangulate(rows[tracks[0].cameras])[0])), 0.1)
    free, priors = np.zeros(rows.shape, dtype=bool), []
    for index, camera in enumerate(given):
        reads, angle = indices_of(index)[0], USUAL_ERROR * max(camera.size) / float(camera.focal[0])
        priors += [
            near(reads[TURN], rows[index, TURN], angle),
            near(reads[POSITION], rows[index, POSITION], angle * depth),
        ]
        free[index, POSE] = True
    for _ in range(ROUNDS):
        noise = _noise(sightings, rows)
        rows, _ = minimise(rows, free, [*(each.term(noise) for each in tracks), *priors], steps=STEPS)
    if MIN_GAIN * _misfit(rows, sightings) > before:
        return list(given)
    rows[:, POSITION] = _at_spread_of(rows[:, POSITION], [first_from_world.camera(camera) for camera in given])
    world_from_first = first_from_world.inverse()
    return [
        replace(world_from_first.camera(camera_of(row, camera)), intrinsics=camera.intrinsics)
        for row, camera in zip(rows, given, strict=True)
    ]


def _at_spread_of(positions: Float[np.ndarray, "cameras 3"], given: Sequence[Camera]) -> Float[np.ndarray, "cameras 3"]:
    """Photos say nothing of scale, so the given one stands."""
    before, middle = np.array([camera.position.tolist() for camera in given]), positions.mean(0)
    return middle + (positions - middle) * np.linalg.norm(before - before.mean(0)) / np.linalg.norm(positions - middle)
