"""Lists of test samples: Splatt3R's, MAC-Splat's, the indices of pixelSplat and its followers, and our own results."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from macsplat_ns.data.datasets import video_index
from macsplat_ns.errors import InputError
from macsplat_ns.evaluation.cases import DTU, OVERLAPS
from macsplat_ns.network.settings import MAX_CONTEXT_VIEWS

SPLATT3R_STRIDE = 10
OVERLAP_BINS = {"small_overlap": (0.05, 0.3), "medium_overlap": (0.3, 0.55), "large_overlap": (0.55, 0.8)}
"""NoPoSplat's."""


@dataclass(frozen=True)
class Row:
    scene: str
    frames: tuple[int | str, ...]
    """The context, and last the target. A frame is its published number, or its file name."""
    key: str | None = None

    @staticmethod
    def checked(row: Any, key: Any = None) -> "Row":
        scene, *frames = row
        is_typed = all(isinstance(frame, int | str) for frame in frames) and isinstance(key, str | None)
        if not (
            is_typed and isinstance(row, list) and isinstance(scene, str) and 2 < len(frames) <= MAX_CONTEXT_VIEWS + 1
        ):
            raise ValueError(f"it has the row {row}")
        return Row(scene, tuple(frames), key)


@dataclass(frozen=True)
class SampleList:
    path: Path
    split: str
    rows: list[Row]
    stride: int = 1
    """Every row must fit its scene, but only every `stride`-th is scored."""

    @property
    def origin(self) -> str:
        return self.path.name + (f", every {self.stride}th row" if self.stride > 1 else "")


def lists_in(folder: Path) -> list[Path]:
    """One for each of the paper's splits that has any, with MAC-Splat's own form first. Or else a video index."""
    choices = ([folder / f"test_set_{at}_{at}{end}.json" for end in ("_new2", "")] for at in OVERLAPS.values())
    lists = [found for paths in choices if (found := next(filter(Path.is_file, paths), None))]
    return lists or list(filter(None, [video_index(folder)]))


def read_lists(path: Path) -> list[SampleList]:
    if not (files := lists_in(path) if path.is_dir() else [path]):
        raise InputError(f"{path} holds no test list, such as test_set_0.9_0.9.json or evaluation_index_re10k.json.")
    return [found for file in files for found in read_list(file)]


def read_list(path: Path) -> list[SampleList]:
    split = next((name for name, at in OVERLAPS.items() if path.stem.startswith(f"test_set_{at}_{at}")), path.stem)
    with reading(path, "a list of samples, each with two or more context frames and a target"):
        content = json.loads(path.read_bytes())
        if isinstance(content, list):
            return [SampleList(path, split, [Row.checked(row) for row in content], SPLATT3R_STRIDE)]
        if "samples" in content:
            return own_lists(path, content)
        entries = {key: entry for key, entry in content.items() if entry is not None}
        is_dtu, rows = all(re.match(r"scan\d", key) for key in entries), defaultdict(list)
        for key, entry in entries.items():
            scene = dtu_scan(key) if is_dtu else key.rsplit("_pair_", 1)[0]
            name = DTU if is_dtu else overlap_bin(entry["overlap"]) if "overlap" in entry else split
            rows[name] += [Row.checked([scene, *entry["context"], target], key) for target in entry["target"]]
        return [SampleList(path, name, rows[name]) for name in dict.fromkeys([*OVERLAP_BINS, *rows]) if name in rows]


def overlap_bin(overlap: float | str) -> str:
    if isinstance(overlap, str):
        return f"{overlap}_overlap"
    return next((name for name, (low, high) in OVERLAP_BINS.items() if low <= overlap <= high), "other_overlap")


def own_lists(path: Path, metrics: dict[str, Any]) -> list[SampleList]:
    rows: dict[str, list[Row]] = {split: [] for split in metrics["splits"]}
    for sample in metrics["samples"]:
        for split in sample["splits"]:
            rows[split].append(Row.checked([sample["scene"], *sample["context"], sample["target"]], sample.get("key")))
    return [SampleList(path, split, found) for split, found in rows.items()]


def dtu_scan(name: str) -> str:
    """Makes scan1 of scan1_train_00 and of dtu_scan1. Any other name stays as it is."""
    found = re.search(r"scan(\d+)", name, re.IGNORECASE)
    return f"scan{int(found[1])}" if found else name


def coverage_size(path: Path, scene: str) -> int:
    """How many frames the scene had when the published lists were made."""
    with reading(path, f"Splatt3R's coverage of {scene}"):
        return len(json.loads(path.read_bytes())[scene])


@contextmanager
def reading(path: Path, expected: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as {expected} ({type(error).__name__}: {error}).") from error
