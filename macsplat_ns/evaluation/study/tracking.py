"""A study's runs in Weights & Biases: each has its own name and its scores, and the study is their group."""

import json
import logging
import os
import uuid
from pathlib import Path
from typing import Any

from macsplat_ns.evaluation.published import IMAGE_METRICS
from macsplat_ns.evaluation.study.jobs import Job
from macsplat_ns.formats.writing import write_whole

IDENTITY_FILE, DONE_FILE = "wandb.json", ".wandb-done"


def identity(study: str, job: Job, folder: Path) -> dict[str, str]:
    """As `wandb.init` takes it. The folder keeps it, so that every attempt and score joins one log."""
    if not (path := folder / IDENTITY_FILE).exists():
        name = f"{job.run}, seed {job.seed}" if job.training else job.name
        known = {"id": uuid.uuid4().hex[:16], "name": name, "group": os.environ.get("WANDB_RUN_GROUP", study)}
        write_whole(path, json.dumps(known).encode())
    return json.loads(path.read_bytes())


def training_environment(study: str, job: Job, run: Path) -> dict[str, str]:
    if job.wandb_project is None:
        return {}
    known = identity(study, job, run)
    return {"WANDB_RUN_ID": known["id"], "WANDB_NAME": known["name"], "WANDB_RUN_GROUP": known["group"]}


def log_scores(study: str, job: Job, run: Path | None, scores: Path, metrics: dict[str, Any]) -> None:
    """Once, to the run's summary. Runs that only score one training in another way share its log."""
    if job.wandb_project is None or (scores / DONE_FILE).exists():
        return
    import wandb  # slow to import

    known, project = identity(study, job, run or scores), os.environ.get("WANDB_PROJECT", job.wandb_project)
    names = [name + mode for mode in ("", "_in_mask") for name in IMAGE_METRICS]
    is_own = known["name"] in (f"{job.run}, seed {job.seed}", job.name)
    prefix = f"{'scores' if is_own else job.run}/{metrics['protocol']['data_name']}"
    summary = {
        f"{prefix}/{split}/{name}": part[name]
        for split, part in ({"all": metrics} | metrics["splits"]).items()
        for name in names
        if name in part
    }
    folder = os.environ.get("WANDB_DIR", scores)
    try:
        with wandb.init(
            id=known["id"],
            name=known["name"],
            group=known["group"],
            project=project,
            dir=folder,
            resume="allow",
            settings=wandb.Settings(silent=True),
        ) as log:
            log.summary.update(summary)
        write_whole(scores / DONE_FILE, b"")
    except wandb.Error as error:
        logging.getLogger(__name__).warning("W&B did not take the scores. Repeat the command to send them: %s", error)
    finally:
        wandb.teardown()  # or the next ns-train would inherit this process's service, and end it
