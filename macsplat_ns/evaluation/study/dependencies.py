"""What a run or a score depends on, and finding the folder in which that work is already done."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

from macsplat_ns.errors import InputError
from macsplat_ns.evaluation.study import fingerprints
from macsplat_ns.evaluation.study.jobs import REMOVED_EVALUATE_FLAG, SCORING, Job, digest
from macsplat_ns.formats.writing import write_whole
from macsplat_ns.network.building import SHIPPED_WEIGHTS

DEPENDENCIES_FILE = "depends_on.json"
NETWORK = "pipeline.model.network."
WEIGHT_SETTINGS = (
    *(f"{NETWORK}weights", f"{NETWORK}semantics", "pipeline.model.objective.lpips-weights"),
    *(f"{SCORING}weights", f"{SCORING}semantics", f"{SCORING}lpips-weights"),
)
SHIPPED = "the package's weights"
FILES = ("data", f"{SCORING}data", f"{SCORING}lists", f"{SCORING}renders", SHIPPED, *WEIGHT_SETTINGS)
# The beginnings of the settings that only decide what is shown or saved on the way.
INCIDENTAL = (
    *("vis", "viewer.", "logging.", "project-name", "steps-per-", "save-only-latest-checkpoint"),
    *("machine.dist-url", "pipeline.datamanager.eval-samples-", f"{SCORING}device"),
)


@dataclass(frozen=True)
class Dependencies:
    values: dict[str, Any]
    """Defaults included, so that changing one in the code is noticed. FILES appear as their fingerprints."""
    chosen: list[str]
    """The names of those that are not at their defaults."""

    def differences(self, new: "Dependencies") -> list[str]:
        """A setting that only one side knows, because a release added or removed it, counts only if it was chosen."""
        names = (self.values.keys() & new.values.keys()) | {*self.chosen, *new.chosen}
        names.discard(SCORING + REMOVED_EVALUATE_FLAG)
        return sorted(name for name in names if self.values.get(name, ...) != new.values.get(name, ...))

    def changes(self, new: "Dependencies") -> str:
        """The first few differences, in words."""
        then, now = self.values, new.values
        return "; ".join(
            f"{name} changed" if name in FILES else f"{name} was {then.get(name)} and is now {now.get(name)}"
            for name in self.differences(new)[:5]
        )

    def of_training(self) -> "Dependencies":
        values = {name: value for name, value in self.values.items() if not name.startswith(SCORING)}
        return Dependencies(values, [name for name in self.chosen if name in values])

    def folder_in(self, parent: Path) -> Path:
        """The folder of the same work, finished or not, or else a new one."""
        for folder in sorted(parent.glob("*/")):
            if (stored := Dependencies.read(folder)) and not stored.differences(self):
                return folder
        return parent / digest(self.values)

    def write(self, folder: Path) -> None:
        write_whole(folder / DEPENDENCIES_FILE, json.dumps(asdict(self), indent=1).encode())

    @staticmethod
    def read(folder: Path) -> "Dependencies | None":
        if not (path := folder / DEPENDENCIES_FILE).exists():
            return None
        try:
            return Dependencies(**json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise InputError(f"{path} is not as `mac-splat study` wrote it ({error}). Remove its folder.") from error


def dependencies_of(jobs: Sequence[Job]) -> list[Dependencies]:
    # The jobs share their data and weights, so each is read once.
    training_data, scored_data = cache(fingerprints.of_training_data), cache(fingerprints.of_scored_data)
    weights, renders, found = cache(fingerprints.of_weights), cache(fingerprints.of_renders), []
    for job in jobs:
        values, scoring = relevant(job.settings), job.evaluation
        values |= {name: weights(values[name]) for name in WEIGHT_SETTINGS if values.get(name)}
        values[f"{SCORING}data"] = scored_data(scoring.data, scoring.scenes == "held-out")
        if scoring.lists is not None:
            values[f"{SCORING}lists"] = fingerprints.of_lists(scoring.lists)
        if scoring.renders is not None:
            values[f"{SCORING}renders"] = renders(scoring.renders)
        if job.training is not None:
            values["data"] = training_data(job.training.settings["data"])
        if starts_from_shipped_weights(job):
            values[SHIPPED] = fingerprints.of_file(SHIPPED_WEIGHTS)
        found.append(Dependencies(values, [name for name in job.chosen if name in values]))
    return found


def relevant(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if not name.startswith(INCIDENTAL)}


def starts_from_shipped_weights(job: Job) -> bool:
    if job.training is None:
        scoring = job.evaluation
        return scoring.method == "mac-splat-lite" and not (scoring.weights or scoring.point_cloud or scoring.renders)
    settings = job.training.settings
    is_lite = settings[f"{NETWORK}backbone"] == "stereo"
    return is_lite and settings[f"{NETWORK}weights"] is None and not settings[f"{NETWORK}fresh-head"]
