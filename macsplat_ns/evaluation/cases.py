"""The samples of a test, before their pixels are loaded."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from macsplat_ns.data.datasets import Listing
from macsplat_ns.data.preparation import load_square
from macsplat_ns.data.scenes import Frame, Scene
from macsplat_ns.data.sources import SceneSource
from macsplat_ns.formats.chunks import is_embedded
from macsplat_ns.geometry.views import Sample, View
from macsplat_ns.objective.settings import LpipsNetwork, ObjectiveSettings

OVERLAPS = {"close": 0.9, "medium": 0.7, "wide": 0.5, "very_wide": 0.3}
"""The paper's splits. Each is a lower bound, not a bin, so a sample can be in several."""
DTU = "dtu"
FIELD_SIZE = 256  # of the targets in the tests on DTU and on videos
DTU_WINDOW = 1024 / 1200  # of a whole 4:3 photo's height: what is left after MVSNet's crop, which the test is cut from


@dataclass(frozen=True)
class Case:
    """Context frames and a target, by their places in the scene."""

    source: SceneSource
    context: tuple[int, ...]
    target: int
    is_dtu_test: bool = False
    listed_as: str | None = field(default=None, compare=False)
    """Its entry's key, if it came from an index."""
    is_full_size: bool = False
    """Whether the context is the rest of a capture, and the target is scored at its own size."""

    @property
    def key(self) -> str:
        """What other methods' files are named after. Samples with one context can share it."""
        key = self.listed_as or "_".join([self.source.name, *(str(self.number(index)) for index in self.context)])
        return re.sub(r"^\.|[^\w.+-]", "_", key)

    def number(self, index: int) -> int:
        """What an index calls that frame."""
        number = self.source.scene.frames[index].number
        return number if self.is_dtu_test and number is not None else index

    @property
    def overlap(self) -> float | None:
        """The least share of one context view that another sees. None for a whole capture."""
        if self.is_full_size:
            return None
        seen = self.source.overlap.seen
        return float(min(seen[pair] for pair in itertools.permutations(self.context, 2)))

    def target_size(self, image_size: int) -> int:
        if self.is_full_size:
            return max(self.source.scene.frames[self.target].camera.size)
        return FIELD_SIZE if self.is_dtu_test or self.source.scene.is_video else image_size


@dataclass(frozen=True)
class Split:
    name: str
    origin: str
    """Where its samples came from, in words."""
    cases: list[Case]


@dataclass(frozen=True)
class Protocol:
    scored: str
    """Which part of the data, in words."""
    splits: list[Split]
    notes: list[str] = field(default_factory=list)
    """What was left out, and why."""
    listing: Listing = field(default_factory=Listing)
    """The scenes that should have been scored, if anything lists them."""

    @property
    def cases(self) -> list[Case]:
        """A sample that is in several splits is here once."""
        return list(dict.fromkeys(case for split in self.splits for case in split.cases))

    def scored_with(self, losses: ObjectiveSettings, lpips_network: LpipsNetwork | None = None) -> ObjectiveSettings:
        """With that LPIPS network. By default it is VGG on videos, as their protocol has it, and else the losses'."""
        is_on_videos = any(split.cases[0].source.scene.is_video for split in self.splits if split.cases)
        network = lpips_network or ("vgg" if is_on_videos else losses.lpips_network)
        return losses if network == losses.lpips_network else replace(losses, lpips_network=network, lpips_weights=None)


def grouped(cases: Iterable[Case], key: Callable[[Case], Any]) -> list[list[Case]]:
    groups = defaultdict(list)
    for case in cases:
        groups[key(case)].append(case)
    return list(groups.values())


def by_context(cases: Iterable[Case]) -> list[list[Case]]:
    return grouped(cases, lambda case: (case.source, case.context, case.is_dtu_test))


def load_cases(cases: Sequence[Case], image_size: int) -> Sample:
    """Cases that share a context, as one sample with a target for each."""
    scene = cases[0].source.scene

    def load(index: int, size: int) -> View:
        frame = scene.frames[index]
        margin = dtu_margin(frame, size) if cases[0].is_dtu_test else 0
        return trimmed(load_square(scene, frame, size + 2 * margin, exact=True), margin)

    context = tuple(load(index, image_size) for index in cases[0].context)
    targets = tuple(load(case.target, case.target_size(image_size)) for case in cases)
    return Sample(context, targets, scene.trust_metres)


def dtu_margin(frame: Frame, size: int) -> int:
    """What to trim from a whole photo, so that every copy of DTU gives the same window."""
    height, width = frame.camera.size
    return round(size * (1 / DTU_WINDOW - 1) / 2) if 4 * height == 3 * width else 0


def trimmed(view: View, margin: int) -> View:
    side = len(view.image) - 2 * margin
    window, camera = (
        (slice(margin, margin + side),) * 2,
        view.camera.cropped(float(margin), float(margin), (side, side)),
    )
    return View(view.image[window], camera, view.valid[window], None if view.depth is None else view.depth[window])


def frame_names(scene: Scene) -> list[str]:
    """File names, with as much of their folders as tells them apart."""
    if is_embedded(scene.frames[0].image_path):
        return [frame.image_path.name for frame in scene.frames]
    root = Path(os.path.commonpath([frame.image_path.parent for frame in scene.frames]))
    return [frame.image_path.relative_to(root).as_posix() for frame in scene.frames]
