"""Telling whether a command has been run before, so that one line serves the first start and every requeue."""

import json
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from macsplat_ns import slurm
from macsplat_ns.evaluation.study.dependencies import relevant
from macsplat_ns.evaluation.study.jobs import digest, flattened
from macsplat_ns.formats.writing import write_whole
from macsplat_ns.network.weights.trained import newest_checkpoint, step_of

if TYPE_CHECKING:
    from macsplat_ns.plugin.trainer import MacSplatTrainerConfig

LAUNCH_FILE = "launch.json"
CLOCK_TIME = re.compile(r"\d{4}-\d\d-\d\d_\d{6}")  # what nerfstudio makes of a --timestamp that was not given


@dataclass(frozen=True)
class Launch:
    settings: str
    """A digest of the command's flags, but for those that only say what is shown or where the ranks meet."""
    job: str | None
    is_named: bool
    """Whether the command chose the run's folder."""
    was_interrupted: bool = False
    """Whether a scheduler's signal has ever stopped the run."""

    @staticmethod
    def of(config: "MacSplatTrainerConfig") -> "Launch":
        is_named = not CLOCK_TIME.fullmatch(config.timestamp)
        same_for_all = {"machine.machine-rank": 0, "timestamp": is_named and config.timestamp}
        return Launch(digest(relevant(dict(flattened(config))) | same_for_all), slurm.job_id(), is_named)

    @staticmethod
    def read(folder: Path) -> "Launch | None":
        try:
            return Launch(**json.loads((folder / LAUNCH_FILE).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def write(self, folder: Path) -> None:
        write_whole(folder / LAUNCH_FILE, json.dumps(asdict(self), indent=1).encode())

    def earlier_run(self, config: "MacSplatTrainerConfig") -> tuple[Path, "Launch"] | None:
        """The newest run that this launch repeats. Someone who types a command again after Ctrl-C gets a new one."""
        for folder in sorted(config.get_base_dir().parent.glob("*/"), reverse=True):
            then = Launch.read(folder)
            if then is None or then.settings != self.settings:
                continue
            if (checkpoint := newest_checkpoint(folder / config.relative_model_dir)) is None:
                continue
            is_unfinished = step_of(checkpoint) + 1 < config.max_num_iterations
            if self.is_named or (self.job and self.job == then.job) or (then.was_interrupted and is_unfinished):
                return folder, replace(self, was_interrupted=then.was_interrupted)
        return None


def note_interruption(folder: Path) -> None:
    if launch := Launch.read(folder):
        replace(launch, was_interrupted=True).write(folder)
