"""Two photos' relative pose, and the patches that agree with it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Float
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from macsplat_ns.geometry.camera_rows import (
    LOG_FOCAL,
    POSE,
    POSITION,
    TURN,
    Row,
    TwoRows,
    homogeneous,
    indices_of,
    moved,
    pinhole_pixels,
    rays_of,
    slopes_of,
    zoomed,
)
from macsplat_ns.geometry.epipolar import epipolar_errors, epipolar_lines, transfer
from macsplat_ns.geometry.least_squares import Term, minimise
from macsplat_ns.geometry.solvers import relative_pose
from macsplat_ns.geometry.views import Pair
from macsplat_ns.sfm.bundle import PATCH_WORTH, Tracks, adjust, agreeing, noise_of
from macsplat_ns.sfm.features import Features, Matches, join, match
from macsplat_ns.sfm.graph import Refusal
from macsplat_ns.sfm.images import SfmImage
from macsplat_ns.sfm.patches import EPIPOLAR_BAND, Patches, firm_matches, grow_both_ways
from macsplat_ns.sfm.priors import free_numbers, lens_priors, unposed_rows, zooms_to_try

MIN_PATCHES = 30
RIVALS = 3
MAX_STARTS, STARTS_PER_DIRECTION = 10, 2
TRIAL_CELLS, TRIAL_STEPS, TRIAL_NOISE = 400, 8, 2.0
SEQUENCE_EVIDENCE, MIN_EVIDENCE, AMPLE_EVIDENCE = 40, 55, 300  # unrelated photos reach about 30
NEAR_MISS, SEARCHES = 0.4, 3  # a pose within this factor of the least evidence is searched again, while that helps
EVIDENCE_SPACING = 4  # cells that are closer than this share so many pixels that each counts less
CHECK_ERROR = 0.5  # pixels
MIN_PARALLAX = 0.006  # as a share of the long side
# Unless the subject is flat, wrong poses this far from the true one reach about three quarters of its evidence.
RIVAL_SHARE, RIVAL_ANGLE = 0.9, np.radians(45)
TIED_COST = 5.0  # squared standard deviations
REVERSED_COST, REVERSED_ANGLE = 10.0, np.radians(135)
SIDEWAYS_SHARE = 0.8
TWIN_SHARE = 0.3  # of a twin pose's patches, that the other pose may fail to explain
FLAT_SHARE, TWIN_ANGLE = 0.9, np.radians(10)  # of the patches on one plane, and between that plane's two poses

SAMPLE, PLANE_TRIALS = 400, 500
TIGHT_ERROR, LOOSE_ERROR, PLANE_ERROR = 0.3, 1.0, 2.0  # pixels
LEAST_ZOOM = 0.1  # of log focal length: an adjustment finds a smaller one by itself
SAME_ROTATION, SAME_DIRECTION = 0.02, 0.1  # radians, roughly


@dataclass(frozen=True)
class Link:
    rows: TwoRows
    patches: Pair[Patches]
    """Of each photo's cells in the other."""
    noise: float
    """The factor on their spreads."""
    twin: "Link | None" = None
    """Another pose that fits as well. Only a third photo can tell them apart."""

    @cached_property
    def firm(self) -> Matches:
        return firm_matches(self.patches)

    @cached_property
    def sideways(self) -> float:
        """The mean sine of the angle between the camera's step and its rays to what both photos show."""
        rays = rays_of(self.rows[0], self.patches[0].matches.pixels)
        return float(np.mean(np.linalg.norm(np.cross(rays, _step(self.rows)), axis=1) / np.linalg.norm(rays, axis=1)))


class Trial(NamedTuple):
    """A pose, roughly adjusted to the patches that grew from some seeds."""

    rows: TwoRows
    cost: float
    seeds: Matches
    patches: Pair[Patches]


def link(images: Pair[SfmImage], in_sequence: bool = False) -> Link | Refusal:
    """Photos that follow each other in a longer capture probably overlap, so less evidence will do."""
    first, second = images
    seeds = match(images[0].features, images[1].features)
    trials = _trials(images, seeds)
    # A flat subject fits two poses equally well, however many patches it has.
    tied = [each for each in trials if each.cost < trials[0].cost + TIED_COST]
    twins = [each for each in trials if _is_twin(each, trials[0])]
    rivals = _rivals(images, trials[:1])
    if max((evidence for _, evidence in rivals), default=0) >= AMPLE_EVIDENCE:
        rivals += _rivals(images, twins[:1])
    else:
        slanted = [match(features, images[1].features) for features in first.slanted_features]
        slanted += [match(images[0].features, features) for features in second.slanted_features]
        # With few matches the pose that fits best may be wrong, and only its patches' spreading shows that.
        again = _trials(images, join([seeds, *slanted]))
        rivals += _rivals(images, trials[1:RIVALS] + again[:RIVALS])
        for _ in range(SEARCHES):
            best, evidence = max(rivals, key=itemgetter(1), default=(None, 0))
            if best is None or not NEAR_MISS * MIN_EVIDENCE < evidence < MIN_EVIDENCE / NEAR_MISS:
                break
            rivals += _rivals(images, [_with_slanted_seeds(images, best)])
            if rivals[-1][1] <= evidence:
                break
    if max((evidence for _, evidence in rivals), default=0) < (SEQUENCE_EVIDENCE if in_sequence else MIN_EVIDENCE):
        return "unrelated"
    close = _best_supported(rivals)
    found, *others = [each for each in close if each.sideways >= SIDEWAYS_SHARE * max(c.sideways for c in close)]
    if _parallax_beyond_turning(images, found) < MIN_PARALLAX * max(second.clear.shape):
        return "turned"
    if max(evidence for _, evidence in rivals) < AMPLE_EVIDENCE:
        # Like things, such as the houses of a street, give two sets of matches that would each be enough.
        others += [each for each, evidence in rivals if evidence * _share_unexplained(each, found) >= MIN_EVIDENCE]
    # A third photo can choose between two poses for the same patches, but not between two sets of patches.
    if any(_differ(each.rows, found.rows) and _share_unexplained(each, found) > TWIN_SHARE for each in others):
        return "ambiguous"
    twin = next((each for each in (*close, *others) if _differ(each.rows, found.rows)), None)
    return replace(found, twin=twin or _near_twin(images, found, tied))


def link_posed(images: Pair[SfmImage], rows: TwoRows, seeds: Matches) -> Link | None:
    """Of two photos whose cameras are known."""
    patches = grow_both_ways(images, seeds, rows)
    if min(map(len, patches)) < MIN_PATCHES:
        return None
    noise = noise_of(patches[0], rows)
    patches = agreeing(patches, rows, noise)
    return Link(rows, patches, noise) if min(map(len, patches)) else None


def match_along_lines(features: Pair[Features], rows: TwoRows, band: float) -> Matches:
    distances = epipolar_lines(rows[0], rows[1], features[0].pixels) @ pinhole_pixels(rows[1], features[1].pixels).T
    return match(*features, np.abs(distances) < band)


def _trials(images: Pair[SfmImage], seeds: Matches) -> list[Trial]:
    """One for each different pose, the best fitting first."""
    patches = grow_both_ways(images, seeds)
    if len(firm := firm_matches(patches)) < MIN_PATCHES:
        return []
    sightings = {(0, 1): patches[0], (1, 0): patches[1]}
    tracks = [Tracks(own, sightings, TRIAL_CELLS).term(TRIAL_NOISE) for own in range(2)]
    starts = sorted(_hypotheses(images, firm, seeds), key=lambda rows: sum(t.cost(rows.ravel()) for t in tracks))
    # Many starts are the same pose at another zoom. The best few of each direction are enough.
    kept = []
    for rows in starts:
        if sum(not _differ(rows, other, TWIN_ANGLE) for other in kept) < STARTS_PER_DIRECTION:
            kept.append(rows)
    adjusted = [adjust(images, rows, sightings, TRIAL_NOISE, TRIAL_CELLS, TRIAL_STEPS) for rows in kept[:MAX_STARTS]]
    trials = []
    for rows, cost in sorted(adjusted, key=itemgetter(1)):
        if not any(np.allclose(rows[1, TURN], each.rows[1, TURN], atol=SAME_ROTATION) for each in trials):
            trials.append(Trial(rows, cost, seeds, patches))
    return trials


def _is_twin(trial: Trial, best: Trial) -> bool:
    """A shallow scene looks much like itself turned inside out, seen with the opposite step and a longer lens."""
    margin = REVERSED_COST if _differ(trial.rows, best.rows, REVERSED_ANGLE) else TIED_COST
    return trial.cost < best.cost + margin and _differ(trial.rows, best.rows)


def _rivals(images: Pair[SfmImage], trials: list[Trial]) -> list[tuple[Link, float]]:
    links = filter(None, (_spread_along_lines(images, trial) for trial in trials))
    return [(each, _evidence(each, images)) for each in links]


def _with_slanted_seeds(images: Pair[SfmImage], found: Link) -> Trial:
    """Under a pose, the slanted copies' features need only be distinct along their epipolar lines."""
    first, second = images
    sides = [(each, second.features) for each in first.slanted_features]
    sides += [(first.features, each) for each in second.slanted_features]
    seeds = join([found.firm, *(match_along_lines(each, found.rows, 2 * EPIPOLAR_BAND) for each in sides)])
    return Trial(found.rows, 0.0, seeds, found.patches)


def _best_supported(rivals: list[tuple[Link, float]]) -> list[Link]:
    """The best first, and those that the photos cannot tell from it."""
    ranked = sorted(rivals, key=itemgetter(1), reverse=True)
    return [each for each, evidence in ranked if evidence > RIVAL_SHARE * ranked[0][1]]


def _near_twin(images: Pair[SfmImage], found: Link, tied: list[Trial]) -> Link | None:
    """The more squarely a step goes towards a plane, the nearer its two poses are to each other."""
    others = [each for each in tied if _differ(each.rows, found.rows, TWIN_ANGLE)]
    return _spread_along_lines(images, others[0]) if others and is_flat(found.firm, CHECK_ERROR) else None


def is_flat(matches: Matches, error: float = PLANE_ERROR) -> bool:
    _, is_on_plane = cv2.findHomography(matches.pixels, matches.matched, cv2.RANSAC, error)
    return bool(is_on_plane.mean() >= FLAT_SHARE)


def _share_unexplained(rival: Link, found: Link) -> float:
    """Of the rival's patches, those that the found cameras cannot account for."""
    return 1 - sum(map(len, agreeing(rival.patches, found.rows, found.noise))) / sum(map(len, rival.patches))


def _step(rows: TwoRows) -> Float[np.ndarray, "3"]:
    """Its direction, if the first camera is at the origin."""
    return rows[1, POSITION] / np.linalg.norm(rows[1, POSITION])


def _differ(rows: TwoRows, others: TwoRows, angle: float = RIVAL_ANGLE) -> bool:
    return bool(_step(rows) @ _step(others) < np.cos(angle))


def _spread_along_lines(images: Pair[SfmImage], trial: Trial) -> Link | None:
    """Cameras tell repeated patterns apart, and let in features that were not distinct enough alone."""
    rows, _, seeds, patches = trial
    guided = match_along_lines((images[0].features, images[1].features), rows, 2 * EPIPOLAR_BAND)
    forward, backward = agreeing(patches, rows, TRIAL_NOISE)
    patches = grow_both_ways(images, join([seeds, forward.matches, backward.matches.reversed(), guided]), rows)
    if min(map(len, patches)) < MIN_PATCHES:
        return None
    rows, _ = adjust(images, rows, {(0, 1): patches[0], (1, 0): patches[1]}, noise_of(patches[0], rows))
    noise = noise_of(patches[0], rows)
    return Link(rows, agreeing(patches, rows, noise), noise)


def _evidence(found: Link, images: Pair[SfmImage]) -> float:
    """How many patches lie on their epipolar lines, and were found again from the other photo."""
    if min(map(len, found.patches)) < MIN_PATCHES:
        return 0.0
    own, back = found.patches[0].matches, found.patches[1].matches.reversed()
    nearest = back[KDTree(back.pixels).query(own.pixels)[1]]
    expected = own.matched + np.einsum("nij,nj->ni", own.warps, nearest.pixels - own.pixels)
    errors = np.maximum(
        np.linalg.norm(expected - nearest.matched, axis=1),
        epipolar_errors(found.rows[0], found.rows[1], own.pixels, own.matched),
    )
    return float((errors < CHECK_ERROR).sum() * min(images[0].spacing / EVIDENCE_SPACING, 1))


def _parallax_beyond_turning(images: Pair[SfmImage], found: Link) -> float:
    """How many pixels a tenth of the scene still moves, once the best turn of the camera is taken away."""
    matches, rows = found.firm[:: len(found.firm) // TRIAL_CELLS + 1], found.rows.copy()
    rows[:, POSE] = 0
    rays = rays_of(rows[0], matches.pixels), rays_of(rows[1], matches.matched)
    rows[1, TURN] = Rotation.align_vectors(*rays)[0].as_rotvec()

    def leftover(rows: TwoRows) -> Float[np.ndarray, "count 2"]:
        turned = pinhole_pixels(rows[0], matches.pixels) @ transfer(rows[0], rows[1])[:, :3].T
        seen = pinhole_pixels(rows[1], matches.matched)
        return turned[:, :2] / turned[:, 2:] * seen[:, 2:] - seen[:, :2]

    free = free_numbers(images, [0, 1])
    free[:, POSITION] = False
    rows, _ = minimise(rows, free, [Term(indices_of(0, 1), leftover, PATCH_WORTH), *lens_priors(images, [0, 1])])
    return float(np.quantile(np.linalg.norm(leftover(rows), axis=1), 0.9))


def _hypotheses(images: Pair[SfmImage], dense: Matches, sparse: Matches) -> Iterator[TwoRows]:
    """Cameras to start an adjustment from: the first at the origin, and the second at a distance of 1."""
    given = unposed_rows(images)
    dense, sparse = dense[np.random.default_rng(0).permutation(len(dense))[:SAMPLE]], sparse[:SAMPLE]
    for zooms in _zooms(images, dense):
        first, second = map(zoomed, given, zooms)
        tried = []
        for rotation, shift in _poses(first, second, dense, sparse):
            if not (np.isfinite([*rotation, shift]).all() and shift.any()):
                continue
            position = -rotation.T @ shift / np.linalg.norm(shift)
            if not any(
                np.allclose(rotation, turn, atol=SAME_ROTATION) and np.allclose(position, place, atol=SAME_DIRECTION)
                for turn, place in tried
            ):
                tried.append((rotation, position))
                yield np.stack([first, moved(second, rotation.T, position)])


def _zooms(images: Pair[SfmImage], matches: Matches) -> list[Pair[float]]:
    if not images[0].calibration == images[1].calibration == "unknown":
        return [(first, second) for first in zooms_to_try(images[0]) for second in zooms_to_try(images[1])]
    # One lens, or else a zoom that accounts for how much larger things look in the second photo.
    growth = float(np.sqrt(np.median(np.linalg.det(matches.warps))))
    zoomed_in = [(1.0, growth), (1 / growth, 1.0)] if abs(np.log(growth)) > LEAST_ZOOM else []
    return [*((zoom, zoom) for zoom in zooms_to_try(images[0])), *zoomed_in]


def _poses(first: Row, second: Row, dense: Matches, sparse: Matches) -> Iterator[Pair[np.ndarray]]:
    """Rotations and translations of second_from_first."""
    pixel = float(np.exp(-second[LOG_FOCAL]))
    for matches, error in ((dense, TIGHT_ERROR), (dense, LOOSE_ERROR), (sparse, LOOSE_ERROR)):
        slopes = slopes_of(first, matches.pixels), slopes_of(second, matches.matched)
        if pose := relative_pose(*slopes, error * pixel):
            yield pose
    # A plane fits two poses, and RANSAC stops at either.
    slopes = slopes_of(first, dense.pixels), slopes_of(second, dense.matched)
    homography, _ = cv2.findHomography(*slopes, cv2.RANSAC, PLANE_ERROR * pixel, maxIters=PLANE_TRIALS)
    if homography is not None:
        _, rotations, shifts, normals = cv2.decomposeHomographyMat(homography, np.eye(3))
        for rotation, shift, normal in zip(rotations, shifts, normals, strict=True):
            if np.median(homogeneous(slopes[0]) @ normal) >= 0:
                # A camera that only turned has no shift, and then any will do.
                yield rotation, shift.ravel() if shift.any() else np.ones(3)
