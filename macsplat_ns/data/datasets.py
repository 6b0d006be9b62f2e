"""Finding the scenes at a path, and keeping part of them from training."""

import hashlib
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from macsplat_ns.data.overlap import DEFAULT_OVERLAP, FrameMask
from macsplat_ns.data.readers.dtu import TEST_SCANS, is_dtu_scan, is_test_scan, rectified_scans
from macsplat_ns.data.readers.files import describe_contents, some_of
from macsplat_ns.data.readers.layouts import LOOKED_FOR, is_scene
from macsplat_ns.data.readers.scannetpp import HELD_OUT_LIST, TRAINING_LIST
from macsplat_ns.data.readers.videos import DTU_KEY
from macsplat_ns.data.sources import SceneSource
from macsplat_ns.errors import InputError
from macsplat_ns.formats.camera_files import read_json, read_text
from macsplat_ns.formats.chunks import scenes_in_chunks

# Where a root may keep its scenes: Splatt3R's, ScanNet++'s, pixelNeRF's, and anyone's.
SCENE_FOLDERS = ("processed", "data", "DTU", ".")
DL3DV_BATCH = re.compile(r"\d+K")

SCENES_PER_HELD_OUT = 5
FRAMES_PER_HELD_OUT = 8


@dataclass(frozen=True)
class Listing:
    """The scenes that a list names, and those of them that are not there."""

    names: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()


@dataclass(frozen=True)
class DataSet:
    root: Path
    """The folder that was given, or the one that holds the file that was."""
    sources: tuple[SceneSource, ...]
    """Every scene on disk."""
    training: tuple[SceneSource, ...] = ()
    held_out: tuple[SceneSource, ...] = ()
    """As the data itself divides them, by folders, lists or DTU's test scans. Either may be empty."""
    test_listing: Listing = Listing()
    """What should be held out."""


def find_scenes(path: Path) -> DataSet:
    """A data set's root, a folder of scenes, or one scene. Listed scenes that are missing are reported."""
    path = path.absolute()
    root = path if path.is_dir() else path.parent
    if is_scene(path):
        return DataSet(root, (SceneSource(path),))
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if sources := next(filter(None, (_scenes_in(path / name) for name in SCENE_FOLDERS)), None):
        training, held_out = (), ()
    else:
        batches = [batch for batch in sorted(path.glob("*K")) if DL3DV_BATCH.fullmatch(batch.name)]
        training, held_out = _scenes_in(path / "train"), _scenes_in(path / "test")
        sources = (*training, *held_out, *(source for batch in batches for source in _scenes_in(batch)))
    if not sources:
        raise InputError(
            f"Found no scenes in {path}. {describe_contents(path)} "
            f"Looked for {LOOKED_FOR}: in that folder, in each of its subfolders, and in "
            "those of processed/, data/, DTU/, train/, test/, 1K/ and Rectified/. Looked for .torch chunks too."
        )
    listing = Listing()
    if not (training and held_out):
        training, held_out, listing = _own_split(root, sources)
    tested = {source.name for source in held_out}
    return DataSet(root, sources, tuple(source for source in training if source.name not in tested), held_out, listing)


def video_index(folder: Path) -> Path | None:
    """pixelSplat's test index, or one like it, that was put in a data set's root."""
    return min((path for path in folder.glob("evaluation_index*.json") if "dtu" not in path.name), default=None)


def _own_split(
    root: Path, sources: tuple[SceneSource, ...]
) -> tuple[tuple[SceneSource, ...], tuple[SceneSource, ...], Listing]:
    """Scenes for training, the held-out ones, which overrule those, and what should be held out."""
    training, _ = _listed(root, TRAINING_LIST, sources)
    held_out, listing = _listed(root, HELD_OUT_LIST, sources)
    if training or held_out:
        return training, held_out, listing
    if (index_path := video_index(root)) and isinstance(index := read_json(index_path), dict):
        held_out = tuple(source for source in sources if source.name in index)
    elif all(DTU_KEY.fullmatch(source.key) if source.key else is_dtu_scan(source.path) for source in sources):
        held_out = tuple(source for source in sources if is_test_scan(source.name))
        listing = _dtu_listing(held_out) if held_out else listing
    return sources if held_out else (), held_out, listing


def _dtu_listing(test_scans: Sequence[SceneSource]) -> Listing:
    present = {int(re.findall(r"scan(\d+)", source.name)[0]) for source in test_scans}
    names = {number: f"scan{number}" for number in sorted(TEST_SCANS)}
    return Listing(tuple(names.values()), tuple(name for number, name in names.items() if number not in present))


def _scenes_in(folder: Path) -> tuple[SceneSource, ...]:
    scenes = rectified_scans(folder) or [child for child in sorted(folder.glob("[!.]*")) if _is_scene_folder(child)]
    return tuple(map(SceneSource, scenes)) or tuple(SceneSource(*scene) for scene in scenes_in_chunks(folder))


def _is_scene_folder(path: Path) -> bool:
    try:
        return path.is_dir() and is_scene(path)
    except OSError as error:
        logging.getLogger(__name__).warning("Skipping %s: %s.", path, error.strerror)
        return False


def _listed(root: Path, name: str, sources: Sequence[SceneSource]) -> tuple[tuple[SceneSource, ...], Listing]:
    # The lists are beside data/ and within raw/, whichever of the two or their parent was given.
    places = (root, root / "raw", *{"data": [root.parent], "processed": [root.parent / "raw"]}.get(root.name, []))
    list_path = next((place / name for place in places if (place / name).is_file()), None)
    if list_path is None:
        return (), Listing()
    lines = (line.strip() for line in read_text(list_path).splitlines())
    names, present = list(dict.fromkeys(filter(None, lines))), {source.name: source for source in sources}
    present = {name.lower(): source for name, source in present.items()} | present
    found = {name: present.get(name) or present.get(name.lower()) for name in names}
    if missing := [name for name in names if found[name] is None]:
        logging.getLogger(__name__).warning(
            "%d of the %d scenes in %s are not on disk: %s", len(missing), len(names), list_path, some_of(missing)
        )
    return tuple(dict.fromkeys(filter(None, found.values()))), Listing(tuple(names), tuple(missing))


@dataclass(frozen=True)
class Splits:
    training: tuple[SceneSource, ...]
    held_out: tuple[SceneSource, ...]
    held_out_frames: tuple[int, ...] = ()
    """With a single scene, which is then in both lists: the indices of the frames that training never sees."""
    test_listing: Listing = field(default_factory=Listing)


def read_splits(path: Path) -> Splits:
    """Split a data set's root, a folder of scenes, or one scene. The result depends on nothing but the data."""
    found = find_scenes(path)
    training, held_out = found.training, found.held_out
    if training and held_out:
        return Splits(training, held_out, test_listing=found.test_listing)
    if training or held_out:
        logging.getLogger(__name__).warning("%s has scenes of only one split, so some of them are held out.", path)
    return replace(_hold_out_scenes(training or held_out or found.sources), test_listing=found.test_listing)


def _hold_out_scenes(sources: Sequence[SceneSource]) -> Splits:
    if len(sources) == 1:
        return _hold_out_frames(sources[0])
    # Ranking by hash spreads the choice over the names, and changes it little when scenes are added.
    ranked = sorted(sources, key=lambda source: hashlib.sha256(source.name.encode(errors="replace")).digest())
    # Each side gets one scene that is known to give samples. The others stay unread.
    first = next(filter(_gives_samples, ranked), ranked[0])
    last = next(filter(_gives_samples, reversed(ranked[ranked.index(first) + 1 :])), first)
    if first is last:
        return _hold_out_frames(first, others=[source for source in sources if source is not first])
    others = [source for source in ranked if source not in (first, last)]
    held_out = {first, *others[: max(0, round(len(sources) / SCENES_PER_HELD_OUT) - 1)]}
    return Splits(
        tuple(source for source in sources if source not in held_out),
        tuple(source for source in sources if source in held_out),
    )


def _hold_out_frames(source: SceneSource, others: Sequence[SceneSource] = ()) -> Splits:
    if others:
        names = ", ".join(other.name for other in others)
        logging.getLogger(__name__).warning("Skipping scenes with no three frames that make a sample: %s", names)
    indices = np.arange(len(source.scene.frames))
    stride = min(FRAMES_PER_HELD_OUT, len(indices))
    # Start from the middle, where a frame has neighbours on both sides, and shift until both sides give samples.
    choices = [indices % stride == (stride // 2 + shift) % stride for shift in range(stride)]
    for held_out in choices:
        if _has_samples(source, ~held_out, ~held_out) and _has_samples(source, ~held_out, held_out):
            return Splits((source,), (source,), tuple(indices[held_out].tolist()))
    raise InputError(
        f"{source.path} cannot give samples for both training and evaluation from its {len(indices)} frames. "
        "A single scene needs at least four photos that overlap and were taken from different positions."
    )


def _gives_samples(source: SceneSource) -> bool:
    try:
        everything = np.ones(len(source.scene.frames), dtype=bool)
        return _has_samples(source, everything, everything)
    except InputError as error:
        logging.getLogger(__name__).warning("Cannot use %s: %s", source.name, error)
        return False


def _has_samples(source: SceneSource, contexts: FrameMask, targets: FrameMask) -> bool:
    # At the default overlap, not the run's, so that evaluating at another never moves training data into the test.
    return bool(source.candidates(DEFAULT_OVERLAP, contexts, targets).pairs.any())
