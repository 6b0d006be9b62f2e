"""Which samples are scored: those of a list, DTU's standard ones, or seeded ones in the paper's four splits."""

from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import islice
from pathlib import Path

import numpy as np

from macsplat_ns.data.datasets import Listing, Splits
from macsplat_ns.data.overlap import DEFAULT_OVERLAP, FRAME_DISTANCES
from macsplat_ns.data.readers.files import some_of
from macsplat_ns.data.sampling import Sampler, Selection
from macsplat_ns.data.sources import SCENES_KEPT, SceneSource
from macsplat_ns.errors import InputError
from macsplat_ns.evaluation.cases import DTU, OVERLAPS, Case, Protocol, Split, frame_names
from macsplat_ns.evaluation.lists import Row, SampleList, coverage_size, dtu_scan, lists_in, read_lists
from macsplat_ns.evaluation.subjects import Subject
from macsplat_ns.evaluation.tables import split_title

DTU_CONTEXT = (33, 31, 43)
DTU_TARGETS = (32, 24, 23, 44)
VIDEO = "video"


def choose_protocol(
    subject: Subject, data: Path, lists: Path | None, samples_per_scene: int, context_views: int = 2
) -> Protocol:
    """Published lists that lie in the data's root are used without being named. A list has its own context views."""
    if lists is None and not lists_in(data):
        return seeded_protocol(subject, samples_per_scene, context_views)
    lists = lists or data
    folders = lists if lists.is_dir() else lists.parent, data
    return listed_protocol(subject, read_lists(lists), [folder / "coverage" for folder in folders])


def seeded_protocol(subject: Subject, samples_per_scene: int, context_views: int) -> Protocol:
    origins = {name: f"seeded, overlap ≥ {at}, up to {samples_per_scene} a scene" for name, at in OVERLAPS.items()}
    origins[DTU] = f"standard test: views {DTU_CONTEXT[:context_views]} to {DTU_TARGETS}"
    origins[VIDEO] = "seeded, {} to {} frames apart, up to {} a scene".format(*FRAME_DISTANCES, samples_per_scene)
    splits, notes = {name: Split(name, origin, []) for name, origin in origins.items()}, []
    for source in subject.sources:
        try:
            if not subject.targets and (standard := dtu_cases(source, context_views)):
                splits[DTU].cases.extend(standard)
                continue
            overlaps = {VIDEO: DEFAULT_OVERLAP} if source.scene.is_video else OVERLAPS
            found = {
                name: seeded_cases(source, subject.targets, at, samples_per_scene, context_views)
                for name, at in overlaps.items()
            }
        except InputError as error:
            notes.append(f"Left out {source.name}: {error}")
            continue
        for name, cases in found.items():
            splits[name].cases.extend(cases)
        if empty := [split_title(name) for name, cases in found.items() if not cases]:
            notes.append(f"{source.name} has no pair and target that overlap enough for {', '.join(empty)}.")
    if missing := subject.listing.missing:
        notes.append(f"{len(missing)} listed scenes are not on disk: {some_of(missing)}")
    return Protocol(subject.description, [split for split in splits.values() if split.cases], notes, subject.listing)


def dtu_cases(source: SceneSource, context_views: int) -> list[Case]:
    """Empty unless it is a DTU scan with all the test's views."""
    places = numbered_places(source) if source.scene.dataset == "dtu" else {}
    if context_views > len(DTU_CONTEXT) or not places.keys() >= {*DTU_CONTEXT[:context_views], *DTU_TARGETS}:
        return []
    context = tuple(places[view] for view in DTU_CONTEXT[:context_views])
    return [Case(source, context, places[target], is_dtu_test=True) for target in DTU_TARGETS]


def numbered_places(source: SceneSource) -> dict[int, int]:
    return {frame.number: index for index, frame in enumerate(source.scene.frames) if frame.number is not None}


def seeded_cases(
    source: SceneSource, targets: tuple[int, ...], overlap: float, limit: int, context_views: int
) -> list[Case]:
    contexts = ~np.isin(np.arange(len(source.scene.frames)), targets)
    if not source.candidates(overlap, contexts, ~contexts if targets else contexts).pairs.any():
        return []
    sampler = Sampler(Splits((), (source,), targets), overlap, context_count=context_views)
    return [case_of(source, each) for each in islice(sampler.all_held_out(source), limit)]


def case_of(source: SceneSource, selection: Selection) -> Case:
    *context, target = map(source.scene.frames.index, (*selection.context, selection.targets[0]))
    return Case(source, tuple(context), target)


def listed_protocol(subject: Subject, lists: Sequence[SampleList], coverage_folders: Sequence[Path]) -> Protocol:
    """A scene that a list does not fit is refused whole: its other rows would name the wrong frames too."""
    exact = {source.name: source for source in subject.sources}
    sources = {dtu_scan(name): source for name, source in exact.items()} | exact
    notes, refused, absent = [], set(), set()

    @lru_cache(SCENES_KEPT)
    def places(source: SceneSource) -> dict[int | str, int]:
        return {**numbered_places(source), **{name: index for index, name in enumerate(frame_names(source.scene))}}

    @cache
    def check_numbering(source: SceneSource) -> None:
        paths = (folder / f"{source.name}.json" for folder in coverage_folders)
        if (path := next(filter(Path.is_file, paths), None)) is None:
            notes.append("Where there is no coverage/SCENE.json, a list's indices were checked only for their range.")
        elif (then := coverage_size(path, source.name)) != (now := source.scene.numbered_count):
            raise InputError(f"{path} is for {then} frames, and the scene numbers {now}.")

    def resolve(row: Row, listed: SampleList) -> Case | None:
        frames = row.frames
        if (source := exact.get(row.key or row.scene) or sources.get(row.scene)) is None:
            absent.add(row.scene)
        if source is None or source in refused:
            return None
        try:
            if unknown := [frame for frame in frames if frame not in places(source)]:
                raise InputError(f"{listed.path.name} names frame {unknown[0]}, which the scene does not have.")
            if listed.split != DTU and not source.scene.is_video and isinstance(frames[0], int):
                check_numbering(source)
        except InputError as error:
            refused.add(source)
            notes.append(f"Refused {source.name}: {error}")
            return None
        *context, target = (places(source)[frame] for frame in frames)
        allowed = not subject.targets or target in subject.targets
        return Case(source, tuple(context), target, listed.split == DTU, row.key) if allowed else None

    resolved = [[resolve(row, listed) for row in listed.rows][:: listed.stride] for listed in lists]
    splits = [
        Split(listed.split, listed.origin, [case for case in cases if case and case.source not in refused])
        for listed, cases in zip(lists, resolved, strict=True)
    ]
    if given_away := {case for split in splits for case in split.cases if case.target in case.context}:
        notes.append(f"{len(given_away)} listed samples have a context photo as their target, which raises the scores.")
    if absent:
        notes.append(f"{len(absent)} listed scenes are not among {subject.description}: {some_of(sorted(absent))}")
    names = {row.scene for listed in lists for row in listed.rows}
    return Protocol(subject.description, splits, notes, Listing(tuple(sorted(names)), tuple(sorted(absent))))
