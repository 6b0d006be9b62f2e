"""Taking over a study of version 0.1, which recorded neither its own files nor its inputs' contents."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from macsplat_ns.data.datasets import find_scenes
from macsplat_ns.errors import InputError
from macsplat_ns.evaluation.lists import lists_in
from macsplat_ns.evaluation.running import METRICS_FILE
from macsplat_ns.evaluation.study.dependencies import SHIPPED, WEIGHT_SETTINGS, Dependencies, relevant
from macsplat_ns.evaluation.study.fingerprints import weight_files
from macsplat_ns.evaluation.study.jobs import Job
from macsplat_ns.evaluation.tables import comparison_table
from macsplat_ns.formats.writing import Output

SHIPPED_THEN = "918743e52eba7aa4047da01cce6b702c7dcfd8c6ff339e185b7640d7a1838aef"


def adopt_table(destination: Output, index: Path, table: Path) -> None:
    """The index is known by its form, and the table by being that of the listed scores."""
    own, results = set(), {}
    with suppress(OSError, ValueError, TypeError, LookupError, AttributeError):
        entries = json.loads(index.read_bytes())
        if entries and all(entry.keys() == {"run", "scores", "settings"} for entry in entries.values()):
            own.add(index.name)
            for label, entry in entries.items():
                scores = index.parent / "scores" / Path(entry["scores"]).name / METRICS_FILE
                results.setdefault(label.rpartition(", seed ")[0], []).append(json.loads(scores.read_bytes()))
                if table.read_bytes() == f"{comparison_table(results)}\n".encode(errors="replace"):
                    own.add(table.name)
    if own:
        destination.adopt(sorted(own))


def adopt_result(entry: dict[str, Any], output: Path, job: Job, now: Dependencies) -> str | None:
    """Record what the job's earlier result depends on, if its inputs are older than it. Otherwise say what differs."""
    scores = output / "scores" / Path(entry["scores"]).name
    run = entry["run"] and output / "runs" / Path(entry["run"]).name
    then = Dependencies(relevant(entry["settings"]), ["data"] if run else [])
    if changed := then.changes(Dependencies(relevant(job.settings), now.chosen)):
        return changed
    made = min(path.stat().st_mtime for path in [scores / METRICS_FILE, *(run.glob("*/*/config.yml") if run else ())])
    written = output.resolve()
    for path in inputs_of(job):
        # What a study writes may lie among its data.
        is_output = path.is_relative_to(written) or written.is_relative_to(path)
        if not is_output and path.exists() and path.stat().st_mtime > made:
            return f"{path} is newer"
    if now.values.get(SHIPPED, SHIPPED_THEN) != SHIPPED_THEN:
        return f"{SHIPPED} changed"
    if run:
        now.of_training().write(run)
    now.write(scores)
    return None


def inputs_of(job: Job) -> set[Path]:
    """With their folders, whose dates tell of additions and removals."""
    settings = job.settings
    paths = {file for name in WEIGHT_SETTINGS if settings.get(name) for file in weight_files(settings[name])}
    if lists := job.evaluation.lists:
        paths.update(lists_in(lists) if lists.is_dir() else [lists])
    for data in {job.evaluation.data, Path(settings.get("data", job.evaluation.data))}:
        paths.update(data.rglob("*"), [data])
        for source in find_scenes(data).sources:  # their files can be elsewhere, or behind links
            with suppress(InputError):
                paths.update(path for frame in source.scene.frames for path in frame.paths if path)
    return paths
