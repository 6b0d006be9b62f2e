"""What Slurm tells a job about itself."""

import os
from collections.abc import Sequence


def job_id() -> str | None:
    """It stays the same when the job is requeued."""
    return os.environ.get("SLURM_JOB_ID")


def was_requeued() -> bool:
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def is_in_array() -> bool:
    return "SLURM_ARRAY_TASK_ID" in os.environ


def own_share[T](items: Sequence[T]) -> Sequence[T]:
    """This task's part of its array's work. In an array with gaps no task knows its place, so each gets all."""
    try:
        own, first, last, count = (int(os.environ[f"SLURM_ARRAY_TASK_{n}"]) for n in ("ID", "MIN", "MAX", "COUNT"))
        tasks = range(first, last + 1, int(os.environ.get("SLURM_ARRAY_TASK_STEP", 1)))
        return items[tasks.index(own) :: count] if len(tasks) == count else items
    except (KeyError, ValueError):
        return items
