"""Choosing context frames and their targets, and loading them, for training, evaluation and the viewer."""

import itertools
import logging
import zlib
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Int

from macsplat_ns.data.datasets import Splits
from macsplat_ns.data.overlap import (
    DEFAULT_OVERLAP,
    MIN_PARALLAX,
    Candidates,
    FrameMask,
    VideoCandidates,
    context_pairs,
)
from macsplat_ns.data.preparation import load_square
from macsplat_ns.data.scenes import Frame, Scene
from macsplat_ns.data.sources import SceneSource
from macsplat_ns.errors import InputError
from macsplat_ns.geometry.transforms import rotation_by
from macsplat_ns.geometry.views import Sample, View
from macsplat_ns.network.memo import digest

FULL_WEIGHT_FRAMES = 30  # a scene with fewer usable frames is drawn less, in proportion, lest it be memorised
MOST_TRIES = 200  # at finding further context views in one scene
PREVIEW_COUNT = 10
PREVIEW_PARALLAX = 10.0  # degrees; up to here a wider pair looks better, and beyond it only overlap counts

PREFETCH_THREADS = 4
SAMPLES_AHEAD = 8


@dataclass(frozen=True)
class Selection:
    """A sample before its pixels are loaded."""

    scene: Scene
    context: tuple[Frame, ...]
    targets: tuple[Frame, ...]
    exact: bool = True
    """Whether colours must come from the photos themselves. Training takes the cache's copies, which load faster."""
    pose_noise: float = 0.0
    """Degrees by which each camera is turned, about each axis and at random, once its photo is loaded."""


def load_sample(selection: Selection, size: int) -> Sample:
    """The selection's centre squares, `size` pixels a side."""

    def load(frame: Frame) -> View:
        view = load_square(selection.scene, frame, size, selection.exact)
        return with_pose_noise(view, selection.pose_noise) if selection.pose_noise else view

    context, targets = tuple(map(load, selection.context)), tuple(map(load, selection.targets))
    return Sample(context, targets, selection.scene.trust_metres)


def with_pose_noise(view: View, degrees: float) -> View:
    """A photo always gets the same error, as it would from a poor calibration."""
    turn = np.random.default_rng(list(digest(view.image))).normal(0, np.radians(degrees), 3)
    world_from_camera = view.camera.world_from_camera.clone()
    world_from_camera[:3, :3] @= rotation_by(torch.from_numpy(turn)).float()
    return view.posed(world_from_camera)


class Sampler:
    """Each context sees at least `overlap` of the other, and one of them sees at least as much of each target.

    Further context views each make such a pair with an earlier one. A video goes by its frames' distances instead.
    """

    def __init__(
        self,
        splits: Splits,
        overlap: float = DEFAULT_OVERLAP,
        target_count: int = 3,
        targets_between: bool = False,
        context_count: int = 2,
    ) -> None:
        if not 0 < overlap < 1 or target_count < 1:
            raise InputError(
                f"Overlap must lie between 0 and 1, and a sample needs a target; got {overlap} and {target_count}."
            )
        self.splits, self.overlap, self.target_count = splits, overlap, target_count
        self.targets_between, self.context_count = targets_between, context_count
        self._sources = {source.name: source for source in (*splits.held_out, *splits.training)}
        self.skipped: dict[tuple[str, bool], str] = {}
        """Why a scene gives no samples, by its name and whether they were for evaluation."""

    @property
    def scene_names(self) -> list[str]:
        """Held-out scenes first."""
        return list(self._sources)

    def training(self, seed: int, index: int, progress: float = 1.0) -> Selection:
        """The run's `index`-th sample, at that share of the run. It does not depend on what was asked for before."""
        random, sources = np.random.default_rng([seed % 2**64, index]), self.splits.training
        barren, tries = set(), Counter()
        # Drawing evenly and then rejecting weighs scenes by size without reading them all first.
        while len(barren) < len(sources):
            source = sources[random.integers(len(sources))]
            if tries[source] >= MOST_TRIES or (candidates := self._candidates_of(source, evaluating=False)) is None:
                barren.add(source)
                continue
            is_video = isinstance(candidates, VideoCandidates)
            pairs = candidates.pairs_at(progress) if is_video else candidates.pairs
            usable = np.flatnonzero(pairs.any(1))
            if not is_video and random.random() >= len(usable) / FULL_WEIGHT_FRAMES:
                continue
            first = int(random.choice(usable))
            second = int(random.choice(np.flatnonzero(pairs[first])))
            targets = candidates.targets(first, second)
            if self.targets_between and not is_video:
                farther = source.overlap.parallax[[first, second]][:, targets].max(0)
                targets = targets[farther.argsort(kind="stable")[: self.target_count + 1]]
            targets = random.permutation(targets)
            if context := self._widened(source, candidates, [first, second], int(targets[0]), random):
                targets = targets[~np.isin(targets, context)][: self.target_count]
                return replace(_select(source.scene, context, targets), exact=False)
            tries[source] += 1
        raise self._no_samples("training")

    def _widened(
        self, source: SceneSource, candidates: Candidates, context: list[int], target: int, random: np.random.Generator
    ) -> list[int] | None:
        """The pair and further context views, which see the target if any does. None if there are too few."""
        while len(context) < self.context_count:
            if isinstance(candidates, VideoCandidates):
                free = self._training_frames(source)
                free[: min(context)] = free[max(context) :] = False
            else:
                free = candidates.pairs[context].any(0)
            free[[*context, target]] = False
            if not free.any():
                return None
            useful = free & candidates.covers[:, target]
            context = [*context, int(random.choice(np.flatnonzero(useful if useful.any() else free)))]
        return context

    def trains_on_depth(self) -> bool:
        """Whether any pair that training can draw has true depth in both of its frames."""
        for source in self.splits.training:
            try:
                has_depth = np.array([frame.has_depth for frame in source.scene.frames])
            except InputError as error:
                self._skip(source, False, str(error))
                continue
            candidates = self._candidates_of(source, evaluating=False) if has_depth.any() else None
            if candidates is not None and candidates.pairs[has_depth][:, has_depth].any():
                return True
        return False

    def evaluation(self, limit: int) -> list[Selection]:
        """Up to `limit` different samples of one target, from each held-out scene in turn. Always the same ones."""
        queue, selections = deque(self.all_held_out(source) for source in self.splits.held_out), []
        while queue and len(selections) < limit:
            remaining = queue.popleft()
            if selection := next(remaining, None):
                selections.append(selection)
                queue.append(remaining)
        if not queue and not selections:
            raise self._no_samples("held-out")
        return selections

    def previews(self, scene_name: str) -> list[Selection]:
        """Good pairs from all over a scene, each with its best-covered targets, if it has any."""
        source = self._sources[scene_name]
        try:
            overlap, contexts = source.overlap, self._training_frames(source)
            candidates = source.candidates(self.overlap, contexts, np.ones_like(contexts))
        except InputError as error:
            self._skip(source, source not in self.splits.training, str(error))
            return []
        pairs = candidates.pairs if source.scene.is_video else context_pairs(overlap, self.overlap, contexts)
        merit = pairs * np.minimum(overlap.seen, overlap.seen.T) * overlap.parallax.clip(max=PREVIEW_PARALLAX)
        selections = []
        for stretch in np.array_split(np.flatnonzero(pairs.any(1)), PREVIEW_COUNT):
            if merit[stretch].any():
                first = int(stretch[merit[stretch].max(1).argmax()])
                second = int(merit[first].argmax())
                merit[first, second] = merit[second, first] = 0
                targets = candidates.targets(first, second)
                best = np.argsort(-overlap.seen[first, targets] - overlap.seen[second, targets], kind="stable")
                selections.append(_select(source.scene, [first, second], targets[best[: self.target_count]]))
        return selections

    def all_held_out(self, source: SceneSource) -> Iterator[Selection]:
        """Every sample of the scene, shuffled. No pair returns with another target until all have had a turn."""
        candidates, seed = self._candidates_of(source, evaluating=True), zlib.crc32(ascii(source.name).encode())
        if candidates is None:
            return
        scene = source.scene
        pairs = np.random.default_rng(seed).permutation(np.argwhere(np.triu(candidates.pairs)).astype(np.uint16))
        for turn in itertools.count():
            exhausted = True
            for pair in pairs:
                random = np.random.default_rng([seed, *pair])
                first, second = random.permutation(pair).tolist()
                if turn < len(targets := random.permutation(candidates.targets(first, second))):
                    exhausted = False
                    if context := self._widened(source, candidates, [first, second], int(targets[turn]), random):
                        yield _select(scene, context, targets[turn : turn + 1])
            if exhausted:
                return

    def _candidates_of(self, source: SceneSource, evaluating: bool) -> Candidates | None:
        if (source.name, evaluating) in self.skipped:
            return None
        try:
            contexts = self._training_frames(source)
            targets = ~contexts if evaluating and self.splits.held_out_frames else contexts
            candidates = source.candidates(self.overlap, contexts, targets)
        except InputError as error:
            return self._skip(source, evaluating, str(error))
        return (
            candidates if candidates.pairs.any() else self._skip(source, evaluating, f"It has no {self._requirement}.")
        )

    def _skip(self, source: SceneSource, evaluating: bool, reason: str) -> None:
        if (source.name, evaluating) not in self.skipped:
            self.skipped[source.name, evaluating] = reason
            count = len({name for name, _ in self.skipped})
            logging.getLogger(__name__).warning(
                "Skipping %s (%d of %d scenes so far): %s", source.name, count, len(self._sources), reason
            )

    def _training_frames(self, source: SceneSource) -> FrameMask:
        return ~np.isin(np.arange(len(source.scene.frames)), self.splits.held_out_frames)

    @property
    def _requirement(self) -> str:
        frames = "three" if self.context_count == 2 else self.context_count + 1
        return f"{frames} frames that overlap by {self.overlap}, two of them with {MIN_PARALLAX:g} degrees of parallax"

    def _no_samples(self, split: str) -> InputError:
        return InputError(
            f"No {split} scene can be read and has {self._requirement}. Mend the faults that are named above, "
            "lower the overlap, or add photos."
        )


def _select(scene: Scene, context: list[int], targets: Int[np.ndarray, "count"]) -> Selection:
    return Selection(scene, tuple(scene.frames[i] for i in context), tuple(scene.frames[i] for i in targets))


Pending = tuple[Selection, Future[Sample]]


def prefetch(selections: Iterable[Selection], size: int) -> Iterator[Pending]:
    """Load in the background, in order. A sample that fails raises only when asked for, so the rest still follow."""
    # The pool needs no closing: its threads wait on nothing but the next few samples, and end when it is dropped.
    pool, pending = ThreadPoolExecutor(PREFETCH_THREADS, thread_name_prefix="prefetch"), deque()
    for selection in selections:
        pending.append((selection, pool.submit(load_sample, selection, size)))
        if len(pending) > SAMPLES_AHEAD:
            yield pending.popleft()
    yield from pending
