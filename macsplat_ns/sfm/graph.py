"""The view graph: which photos overlap, their cameras, and which pairs to predict Gaussians from."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from jaxtyping import Float
from scipy.cluster.hierarchy import DisjointSet

from macsplat_ns.errors import SampleError
from macsplat_ns.geometry.camera_rows import RADIAL, Row, TwoRows, row_of
from macsplat_ns.geometry.cameras import Camera, baseline
from macsplat_ns.geometry.epipolar import epipolar_errors, parallax
from macsplat_ns.geometry.views import Pair
from macsplat_ns.progress import track
from macsplat_ns.sfm.features import Matches
from macsplat_ns.sfm.images import SfmImage

HALF_WORTH_PARALLAX = 7.0  # degrees
GIVEN_CAMERA_ERROR = 0.01  # as a share of the long side
LEAST_WORTH = 0.15  # of a neighbour, beside a photo's best
MAX_FAILURES = 3  # of one photo, before no more tries are spent on it
MAX_BRIDGES = 8  # tries at joining two groups
SEQUENCE_WORTH = 30  # in matches
MEDIAN_DEPTH = 2.0
MAX_NAMES = 12  # in a message

Units = Literal["given", "metres", "arbitrary"]
"""Metres are a network's estimate. In arbitrary units, the median depth is 2."""

Refusal = Literal["unrelated", "turned", "ambiguous"]
LEFT_OUT: dict[Refusal, str] = {
    "unrelated": "it shows too little of what the placed photos show",
    "turned": "it was taken from the same spot as the photos that it overlaps, so it has no depth",
    "ambiguous": "two quite different positions fit it equally well",
}


@dataclass(frozen=True)
class SparseModel:
    cameras: dict[int, Camera]
    """By index of image, at its view's size. In the given frame if there is one, else in the first placed camera's."""
    pairs: tuple[tuple[int, int], ...]
    """The pairs to predict Gaussians from, best first. Every placed image is in at least one."""
    matches: dict[Pair[int], Matches]
    """Of the pairs that may overlap, which are a bounded number for each photo, in their views' pixels."""
    unplaced: dict[int, str]
    """Why each of the other images has no camera, as a clause."""
    units: Units
    distortions: dict[int, Float[np.ndarray, "2"]] = field(default_factory=dict)
    """As a camera's row has them, where the views were found to have any."""
    settled: frozenset[int] = frozenset()
    """Cameras that so many photos fix that they need no refining."""

    def row(self, index: int) -> Row:
        row = row_of(self.cameras[index])
        row[RADIAL] = self.distortions.get(index, 0)
        return row

    def neighbours(self, count: int) -> dict[int, list[int]]:
        """For each placed photo, up to this many that are worth measuring it against, the best first."""
        ranked = ranked_partners(pair_worths(self.cameras, self.matches))
        found = {index: [] for index in self.cameras}
        for index, others in ranked.items():
            found[index] = [other for other, worth in others[:count] if worth >= LEAST_WORTH * others[0][1]]
        return found


def ranked_partners(worth: Mapping[Pair[int], float]) -> dict[int, list[tuple[int, float]]]:
    """For each photo, its partners and their pairs' worth, the best first."""
    ranked = {}
    for a, b in sorted(worth, key=worth.__getitem__, reverse=True):
        ranked.setdefault(a, []).append((b, worth[a, b]))
        ranked.setdefault(b, []).append((a, worth[a, b]))
    return ranked


def connect[Edge](
    images: Sequence[SfmImage],
    matches: Mapping[Pair[int], Matches],
    relate: Callable[[int, int], Edge | Refusal],
    edges_per_photo: int,
    joined: Sequence[Collection[int]] = (),
) -> tuple[dict[Pair[int], Edge], dict[int, Refusal]]:
    """The edges of the largest group of photos that join up, and why photos that do overlap gave none.

    The pairs with the most matches are tried first. A photo gets more than `edges_per_photo` only to join two groups.
    The groups in `joined` need no edges within them.
    """

    def promise(pair: Pair[int]) -> float:
        """A few matches are had by chance, and then it says more that two photos were taken one after the other."""
        gap = min(pair[1] - pair[0], len(images) + 1 - (pair[1] - pair[0]))  # a full turn ends where it began
        return len(matches[pair]) + SEQUENCE_WORTH / gap**2

    edges, refusals, groups = {}, {}, DisjointSet(range(len(images)))
    successes, failures = np.zeros((2, len(images)))
    group_of, bridges = {index: min(group) for group in joined for index in group}, Counter()
    for index, first in group_of.items():
        successes[index] = edges_per_photo
        groups.merge(index, first)
    pairs = sorted(matches, key=lambda pair: -promise(pair))
    pairs = [pair for pair in pairs if not groups.connected(*pair)]
    for a, b in track(pairs, len(pairs), "Linking photos"):
        wanting = [index for index in (a, b) if successes[index] < edges_per_photo or not groups.connected(a, b)]
        is_by_chance = promise((a, b)) < SEQUENCE_WORTH
        is_hopeless = any(
            failures[index] >= MAX_FAILURES and (is_by_chance or not successes[index]) for index in (a, b)
        )
        is_long_shot = is_by_chance and groups.connected(a, b)
        if a in group_of and b in group_of:
            # One edge may be wrong, and large groups that share nothing have very many pairs.
            bridges[between := frozenset([group_of[a], group_of[b]])] += 1
            is_wanted = bridges[between] <= (edges_per_photo if groups.connected(a, b) else MAX_BRIDGES)
        else:
            is_wanted = not is_hopeless and any(failures[index] < MAX_FAILURES for index in wanting)
        if is_long_shot or not is_wanted:
            continue
        found = relate(a, b)
        if not isinstance(found, str):
            edges[a, b] = found
            successes[[a, b]] += 1
            groups.merge(a, b)
        elif found == "unrelated":
            failures[[a, b]] += 1
        else:
            refusals[a] = refusals[b] = found
    if not edges and not joined:
        raise why_none_connect(images, refusals)
    largest = max(groups.subsets(), key=len)
    return {pair: found for pair, found in edges.items() if pair[0] in largest}, refusals


def join_up(pairs: Iterable[Pair[int]], photos: Iterable[int]) -> bool:
    groups = DisjointSet(photos)
    for pair in pairs:
        groups.merge(*pair)
    return groups.n_subsets == 1


def pair_worth(rows: TwoRows, matches: Matches) -> float:
    """The overlap, as a count of matches, of which those with little parallax count little."""
    squares = parallax(rows[0], rows[1], matches.pixels, matches.matched) ** 2
    return float((squares / (squares + HALF_WORTH_PARALLAX**2)).sum())


def choose_pairs(worth: Mapping[Pair[int], float]) -> tuple[Pair[int], ...]:
    """Few pairs, best first, that give every photo one worth at least half of its best."""
    pairs_of: dict[int, list[Pair[int]]] = {}
    for pair in worth:
        for index in pair:
            pairs_of.setdefault(index, []).append(pair)
    best = {index: max(map(worth.__getitem__, pairs)) for index, pairs in pairs_of.items()}
    chosen, waiting = [], set(best)
    for neediest in sorted(best, key=lambda index: (best[index], index)):
        if neediest not in waiting:
            continue
        served = {pair: {i for i in waiting & {*pair} if 2 * worth[pair] >= best[i]} for pair in pairs_of[neediest]}
        own = [pair for pair in served if neediest in served[pair]]
        chosen.append(max(own, key=lambda pair: sum((1 + worth[pair]) / (1 + best[i]) for i in served[pair])))
        waiting -= served[chosen[-1]]
    return tuple(sorted(chosen, key=worth.__getitem__, reverse=True))


def pair_worths(cameras: Mapping[int, Camera], matches: Mapping[Pair[int], Matches]) -> dict[Pair[int], float]:
    """Where nothing matches, cameras that look the same way are the best guess."""
    rows = {index: row_of(camera) for index, camera in cameras.items()}
    return {
        (a, b): float(1 + cameras[a].rotation[:, 2] @ cameras[b].rotation[:, 2])
        + pair_worth(np.stack([rows[a], rows[b]]), found)
        for (a, b), found in matches.items()
    }


def matches_that_fit(matches: Mapping[Pair[int], Matches], cameras: Mapping[int, Camera]) -> dict[Pair[int], Matches]:
    """Of each two cameras that are apart, the matches that lie near their epipolar lines."""
    kept = {}
    for (a, b), found in matches.items():
        if a in cameras and b in cameras and baseline(cameras[a], cameras[b]) > 0:
            errors = epipolar_errors(row_of(cameras[a]), row_of(cameras[b]), found.pixels, found.matched)
            kept[a, b] = found[errors < GIVEN_CAMERA_ERROR * max(cameras[b].size)]
    return kept


def keep_given_cameras(
    images: Sequence[SfmImage], matches: Mapping[Pair[int], Matches], unplaced: Mapping[int, str] | None = None
) -> SparseModel:
    unplaced = dict(unplaced or {})
    cameras = {index: image.view.camera for index, image in enumerate(images) if index not in unplaced}
    if not (matches := matches_that_fit(matches, cameras)):
        names = list_names(images)
        raise SampleError(f"The cameras of {names} are in the same place, so they give the scene no depth.")
    return SparseModel(cameras, choose_pairs(pair_worths(cameras, matches)), matches, unplaced, "given")


def list_names(images: Sequence[SfmImage]) -> str:
    if len(images) > MAX_NAMES:
        return f"{', '.join(image.name for image in images[:3])} and {len(images) - 3} more"
    return f"{', '.join(image.name for image in images[:-1])} and {images[-1].name}"


def why_none_connect(images: Sequence[SfmImage], refusals: dict[int, Refusal]) -> SampleError:
    names = list_names([images[index] for index in sorted(refusals)]) if refusals else ""
    if "ambiguous" in refusals.values():
        return SampleError(
            f"Two quite different camera positions fit {names} equally well, as happens when what both show is flat or "
            "repeats itself. Add a third photo, from a step higher or to the side, or use the method mac-splat."
        )
    if refusals:
        return SampleError(
            f"The camera only turned, or hardly moved, between {names}, so stereo finds no depth. "
            "Take a step sideways between photos, or use the method mac-splat. If the subject turned before a still "
            "background, turn it in smaller steps, and keep it clear of the photos' edges."
        )
    return SampleError(
        f"Found no surface in common between {list_names(images)}. Photos must show much of the same scene, with "
        "some texture, from similar directions."
    )
