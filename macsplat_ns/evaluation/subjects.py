"""Which part of the data may be scored. A run records what it learned from, so that it is never scored on that."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path

from macsplat_ns.data.datasets import Listing, Splits, find_scenes, read_splits
from macsplat_ns.data.readers.files import some_of
from macsplat_ns.data.sources import SceneSource
from macsplat_ns.errors import InputError
from macsplat_ns.evaluation.cases import frame_names
from macsplat_ns.evaluation.settings import EvaluationSettings
from macsplat_ns.formats.writing import write_whole
from macsplat_ns.objective.settings import ObjectiveSettings

RECORD_FILE = "trained_on.json"


@dataclass(frozen=True)
class RunRecord:
    """Kept beside config.yml. It holds no paths, so it stays true when the data moves, grows or is given in part."""

    training: list[str]
    held_out: list[str]
    held_out_frames: list[str]
    """Of a single scene, which is then in both lists."""
    objective: ObjectiveSettings

    @cached_property
    def parts(self) -> tuple[set[str], set[str]]:
        """`training` and `held_out`, for looking up tens of thousands of names."""
        return set(self.training), set(self.held_out)

    @staticmethod
    def of(splits: Splits, objective: ObjectiveSettings) -> "RunRecord":
        training, held_out = ([source.name for source in part] for part in (splits.training, splits.held_out))
        names = frame_names(splits.held_out[0].scene) if splits.held_out_frames else []
        return RunRecord(training, held_out, [names[index] for index in splits.held_out_frames], objective)

    def write(self, run_folder: Path) -> None:
        write_whole(run_folder / RECORD_FILE, json.dumps(asdict(self), indent=1).encode())

    @staticmethod
    def read(run_folder: Path) -> "RunRecord | None":
        if not (path := run_folder / RECORD_FILE).exists():
            return None
        try:
            fields = json.loads(path.read_bytes())
            return RunRecord(**fields | {"objective": ObjectiveSettings(**fields["objective"])})
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"{path} is not as ns-train wrote it ({error}).") from error


@dataclass(frozen=True)
class Subject:
    description: str
    sources: Sequence[SceneSource]
    targets: tuple[int, ...] = ()
    """Of a single scene that was trained on: the only frames that may be targets."""
    listing: Listing = field(default_factory=Listing)
    """The scenes that should be there."""

    @staticmethod
    def held_out(splits: Splits) -> "Subject":
        part = f"{len(splits.held_out_frames)} frames" if splits.held_out_frames else "scenes"
        return Subject(
            f"the {part} held out from training", splits.held_out, splits.held_out_frames, splits.test_listing
        )


def choose_subject(settings: EvaluationSettings, run: RunRecord | None) -> Subject:
    found = find_scenes(settings.data)
    names = {source: name_in(run, source) for source in found.sources} if run else {}
    learned = [name for name in names.values() if run and name in run.parts[0]]
    if settings.scenes == "all":
        return Subject("all the data" + (", with what the run trained on" if learned else ""), found.sources)
    if run and learned:
        sources = tuple(source for source in found.sources if names[source] in run.parts[1])
        frames = frame_names(sources[0].scene) if sources and run.held_out_frames else []
        targets = tuple(index for index, name in enumerate(frames) if name in run.held_out_frames)
        if not sources or (run.held_out_frames and not targets):
            raise InputError(
                f"The run trained on {some_of(learned)}, and {settings.data} has nothing that it held out. "
                "If only the names are the same, pass --scenes all."
            )
        listed = tuple(dict.fromkeys([*run.held_out, *found.test_listing.missing]))
        present = set(names.values())
        listing = Listing(listed, tuple(name for name in listed if name not in present))
        return Subject.held_out(Splits((), sources, targets, listing))
    # A run that has lost its record may have trained on this data.
    if settings.scenes == "held-out" or (settings.load_config and not run):
        return Subject.held_out(read_splits(settings.data))
    if found.held_out and settings.lists is None:
        return Subject("the data set's test scenes", found.held_out, listing=found.test_listing)
    return Subject("all the data", found.sources, listing=found.test_listing)


def name_in(run: RunRecord, source: SceneSource) -> str:
    """`ns-train` follows a link to its data, so a run may know the scene by the name of the link's target."""
    known = source.key or any(source.name in part for part in run.parts)
    return source.name if known else replace(source, path=source.path.resolve()).name
