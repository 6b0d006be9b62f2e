"""Which pairs of photos are matched: a bounded number for each, so that the work grows with the photos' count."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
from jaxtyping import Float
from scipy.spatial import KDTree

from macsplat_ns.geometry.cameras import Camera
from macsplat_ns.geometry.views import Pair
from macsplat_ns.progress import in_parallel
from macsplat_ns.sfm.features import Features, Matches, match

CLEAR_RATIO = 0.8
ALL_PAIRS_UP_TO = 18  # photos
SEQUENCE_STEPS = (1, 2, 4, 8)
RETRIEVED, NEAREST_CAMERAS = 6, 4
WORDS, VOCABULARY_SAMPLE, VOCABULARY_ROUNDS = 64, 20_000, 5


def match_candidates(features: Sequence[Features], cameras: Sequence[Camera] = ()) -> dict[Pair[int], Matches]:
    pairs = candidate_pairs(features, cameras)
    found = in_parallel(
        lambda pair: match(features[pair[0]], features[pair[1]], ratio=CLEAR_RATIO), pairs, "Matching photos"
    )
    return dict(zip(pairs, found, strict=True))


def candidate_pairs(features: Sequence[Features], cameras: Sequence[Camera] = ()) -> list[Pair[int]]:
    """Photos that follow each other, that look alike or, if cameras are given, that look the same way from nearby."""
    count = len(features)
    if count <= ALL_PAIRS_UP_TO:
        return list(combinations(range(count), 2))
    pairs = {(index, index + step) for step in SEQUENCE_STEPS for index in range(count - step)}
    summaries = _summaries(features)
    likeness = summaries @ summaries.T
    # Without the pairs that are already taken, a video's frame also finds those of a later visit.
    for a, b in (*pairs, *((index, index) for index in range(count))):
        likeness[a, b] = likeness[b, a] = -np.inf
    partners = (-likeness).argsort(1, kind="stable")[:, :RETRIEVED]
    if cameras:
        partners = np.hstack([partners, _nearest_cameras(cameras)])
    pairs |= {(min(a, b), max(a, b)) for a, others in enumerate(partners.tolist()) for b in others if a != b}
    return sorted(pairs)


def _summaries(features: Sequence[Features]) -> Float[np.ndarray, "photos size"]:
    """VLAD vectors, over a vocabulary that k-means learns from these very photos."""
    random, each = np.random.default_rng(0), VOCABULARY_SAMPLE // len(features)
    sample = np.concatenate([random.permutation(own.descriptors)[:each] for own in features])
    if len(sample) < WORDS:
        return np.zeros((len(features), 1))
    words = random.permutation(sample)[:WORDS]
    for _ in range(VOCABULARY_ROUNDS):
        words = _unit(_members(sample, words) @ sample)
    summaries = []
    for own in features:
        members = _members(own.descriptors, words)
        summaries.append(_unit(members @ own.descriptors - members.sum(1, keepdims=True) * words).ravel())
    return _unit(np.stack(summaries) - np.mean(summaries, 0))


def _members(
    descriptors: Float[np.ndarray, "count 128"], words: Float[np.ndarray, "words 128"]
) -> Float[np.ndarray, "words count"]:
    return np.eye(len(words), dtype=np.float32)[:, (descriptors @ words.T).argmax(1)]


def _unit(vectors: Float[np.ndarray, "count size"]) -> Float[np.ndarray, "count size"]:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-9)


def _nearest_cameras(cameras: Sequence[Camera]) -> np.ndarray:
    """A step across the whole capture counts as much as turning round."""
    positions = np.array([camera.position.tolist() for camera in cameras])
    directions = np.array([camera.rotation[:, 2].tolist() for camera in cameras])
    spread = np.median(np.linalg.norm(positions - np.median(positions, 0), axis=1))
    places = np.hstack([positions / max(spread, 1e-12), directions])
    return np.asarray(KDTree(places).query(places, NEAREST_CAMERAS + 1)[1])
