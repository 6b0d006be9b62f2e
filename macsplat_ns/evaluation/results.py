"""Scoring a whole protocol, and the summary that `ns-eval` and `mac-splat evaluate` both write."""

import logging
import os
import re
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from macsplat_ns.errors import SampleError
from macsplat_ns.evaluation.cases import Case, Protocol, Split, by_context, frame_names, grouped
from macsplat_ns.evaluation.metrics import Metrics, average, intervals
from macsplat_ns.evaluation.scoring import Score
from macsplat_ns.progress import track


@typing.runtime_checkable
class AnyScorer(typing.Protocol):
    """The interface of the three scorers. Importing the one for `reconstruct` would slow every nerfstudio command."""

    @property
    def image_size(self) -> int: ...

    def description(self) -> dict[str, Any]: ...

    def alignment(self, trust_metres: bool) -> str: ...

    def score_cases(self, cases: Sequence[Case]) -> list[Score]: ...


@dataclass(frozen=True)
class Results:
    scorer: AnyScorer
    protocol: Protocol
    metrics: dict[Case, Metrics]
    """In the order of scoring. A sample that is in several splits is here once."""
    failures: dict[Case, str]
    notes: list[str]

    def summary(self) -> dict[str, Any]:
        splits = {split.name: found for split in self.protocol.splits if (found := self.split_summary(split))}
        protocol = {
            "scored": self.protocol.scored,
            "listed_scenes": len(self.protocol.listing.names),
            "missing_scenes": len(self.protocol.listing.missing),
            "image_size": self.scorer.image_size,
            "context_views": sorted({len(case.context) for case in self.metrics}),
            **self.scorer.description(),
            "notes": [without_folders(note) for note in self.notes],
        }
        return self.means(list(self.metrics)) | {"protocol": protocol, "splits": splits}

    def split_summary(self, split: Split) -> dict[str, Any]:
        if not (cases := [case for case in split.cases if case in self.metrics]):
            return {}
        alignments = {self.scorer.alignment(case.source.scene.trust_metres) for case in cases}
        return self.means(cases) | {
            "list": split.origin,
            "dataset": " and ".join(sorted({case.source.scene.dataset or "other" for case in cases})),
            "resolution": cases[0].target_size(self.scorer.image_size),
            "alignment": " and ".join(sorted(alignments)),
        }

    def means(self, cases: Sequence[Case]) -> dict[str, Any]:
        scenes = [[self.metrics[case] for case in group] for group in grouped(cases, lambda case: case.source)]
        return average([self.metrics[case] for case in cases], with_spread=True) | {
            "count": len(cases),
            "failed": sum(case in self.failures for case in cases),
            "scenes": len(scenes),
            "intervals": intervals(scenes),
        }

    def samples(self) -> list[dict[str, Any]]:
        """Frames go by file name, so that `--lists` can score the same samples again, whatever has moved."""
        members = {split.name: set(split.cases) for split in self.protocol.splits}
        names = lru_cache(1)(lambda source: frame_names(source.scene))
        return [
            {
                "scene": case.source.name,
                "key": case.key,
                "context": [names(case.source)[index] for index in case.context],
                "target": names(case.source)[case.target],
                "splits": [name for name, cases in members.items() if case in cases],
                "overlap": case.overlap,
                "failure": without_folders(self.failures[case]) if case in self.failures else None,
            }
            | metrics
            for case, metrics in self.metrics.items()
        ]


def score_protocol(
    scorer: AnyScorer, protocol: Protocol, keep: Callable[[int, Case, Score], None] | None = None
) -> Results:
    """`keep` is shown each score with its place among the samples, while its pictures and Gaussians still exist."""
    metrics, failures, notes = {}, {}, list(protocol.notes)
    pairs = by_context(protocol.cases)
    for cases in track(pairs, len(pairs), "Evaluating"):
        try:
            scores = scorer.score_cases(cases)
        except SampleError as error:  # a damaged photo, which is not the network's failure
            notes.append(f"Left out samples of {cases[0].source.name}: {error}")
            continue
        for case, score in zip(cases, scores, strict=True):
            if "psnr" not in score.metrics:
                notes.append(f"Left out samples of {case.source.name} whose target is wholly masked.")
                continue
            if keep is not None:
                keep(len(metrics), case, score)
            metrics[case] = score.metrics
            if score.failure is not None:
                failures[case] = score.failure
    notes = list(dict.fromkeys(notes))
    if not metrics:
        raise SampleError("\n".join(["There is no sample to score.", *notes]))
    for note in notes:
        logging.getLogger(__name__).warning(note)
    return Results(scorer, protocol, metrics, failures, notes)


def without_folders(message: str) -> str:
    """With each absolute path cut to its file's name. Results are shared, and folders give away their user's name."""
    while found := re.search(r"(?<![\w.:/])/(?=\S)", message):
        before, rest = message[: found.start()], message[found.start() :]
        folders = [rest[: slash.end()] for slash in re.finditer("/", rest)]
        # Only the disk can tell whether a space is part of the path.
        folder = [each for each in folders if " " not in each or os.path.isdir(each)][-1]  # noqa: PTH112
        message = before + rest.removeprefix(folder)
    return message
