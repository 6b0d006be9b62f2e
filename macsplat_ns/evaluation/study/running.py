"""Doing a study's jobs. Results are filed by what they depend on, so no job is done twice in one output folder."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from macsplat_ns import slurm
from macsplat_ns.errors import InputError
from macsplat_ns.evaluation.foreign import NoRendersError
from macsplat_ns.evaluation.running import METRICS_FILE, evaluate
from macsplat_ns.evaluation.study import tables, tracking
from macsplat_ns.evaluation.study.dependencies import Dependencies, dependencies_of
from macsplat_ns.evaluation.study.grid import draw_grid
from macsplat_ns.evaluation.study.jobs import Job, TablePlan, Training, flag_words
from macsplat_ns.evaluation.study.upgrading import adopt_result, adopt_table
from macsplat_ns.evaluation.tables import comparison_table
from macsplat_ns.formats.writing import Output
from macsplat_ns.network.weights.trained import newest_checkpoint, step_of

LOG_FILE = "train.log"
LOG_LINES_SHOWN = 15
POLL_SECONDS = 2.0
ENDINGS = (".md", ".json", "-tables.md", "-tables.csv", "-tables.tex", "-grid.png")


@dataclass(frozen=True)
class Work:
    """A job, and where its results are filed."""

    job: Job
    dependencies: Dependencies
    run: Path | None
    scores: Path

    def metrics(self) -> dict[str, Any] | None:
        path = self.scores / METRICS_FILE
        return json.loads(path.read_bytes()) if path.exists() else None


@dataclass(frozen=True)
class Summary:
    """The study's own files. Copies of the study take turns at them."""

    name: str
    output: Path
    plans: Sequence[TablePlan]

    @property
    def destination(self) -> Output:
        return Output(self.output, f"study-{self.name}", overwrite=True)  # resuming rewrites them

    def path(self, ending: str) -> Path:
        return self.output / f"{self.name}{ending}"

    def lock(self) -> FileLock:
        return FileLock(self.output / "scores" / f".{self.name}.lock")

    def read_index(self) -> dict[str, Any]:
        if not self.destination.record.exists():
            adopt_table(self.destination, self.path(".json"), self.path(".md"))
        self.destination.check([self.path(ending).name for ending in ENDINGS])
        return json.loads(self.path(".json").read_bytes()) if self.path(".json").exists() else {}

    def write(self, works: Sequence[Work]) -> str:
        """From all that any copy has finished. Returns the comparison of the runs."""
        with self.lock():
            index, done = self.read_index(), [(work, found) for work in works if (found := work.metrics())]
            results: dict[str, list[dict[str, Any]]] = {}
            for work, metrics in done:
                results.setdefault(work.job.name, []).append(metrics)
            comparison = comparison_table(results) if done else ""
            # A stopped study leaves a table, but never one with fewer results than the table that it replaces.
            if not done or sum(work.job.label in index for work in works) > sum(w.job.label in index for w, _ in done):
                return comparison
            for work, _ in done:
                folders = {"run": work.run and f"runs/{work.run.name}", "scores": f"scores/{work.scores.name}"}
                index[work.job.label] = folders | {"depends_on": work.dependencies.values}
            built = tables.build_tables(self.plans, [(work.job, metrics) for work, metrics in done])
            texts = {
                ".md": f"{comparison}\n",
                ".json": json.dumps(index, indent=1),
                "-tables.md": tables.as_markdown(built),
                "-tables.csv": tables.as_csv(built),
                "-tables.tex": tables.as_latex(built),
            }
            with self.destination.staged() as new:
                for ending, text in texts.items():
                    (new / self.path(ending).name).write_bytes(text.encode(errors="replace"))
                if grid := draw_grid([(work.job, metrics, work.scores) for work, metrics in done]):
                    grid.save(new / self.path("-grid.png").name)
            return comparison


def run_study(
    name: str, jobs: Sequence[Job], output: Path, overwrite: bool = False, plans: Sequence[TablePlan] = ()
) -> str:
    """Returns what to print. Any number of copies can run at once: each takes the jobs that no other has."""
    summary, works = Summary(name, output := output.absolute(), plans), []
    with summary.lock():
        summary.read_index()  # refuse what is in the way before the data is read
    planned = list(zip(jobs, dependencies_of(jobs), strict=True))
    with summary.lock():
        index = summary.read_index()
        for job, dependencies in planned:
            changes = job.label in index and changes_since(index[job.label], output, job, dependencies)
            if changes and not overwrite:
                raise InputError(
                    f"{summary.path('.json')} has a result for {job.label} that is out of date: {changes}. "
                    "Choose another --output, or pass --overwrite."
                )
    for job, dependencies in planned:
        run = job.training and dependencies.of_training().folder_in(output / "runs")
        works.append(Work(job, dependencies, run, dependencies.folder_in(output / "scores")))

    pending, idle_rounds = list(works), 0
    while pending:
        idle_rounds += 1
        for work in list(pending):
            was_scored = (work.scores / METRICS_FILE).exists()
            try:
                do_job(name, work, f"[{jobs.index(work.job) + 1}/{len(jobs)}] {work.job.label}")
            except Timeout:
                continue
            except NoRendersError as error:
                works.remove(work)
                if not any(other.job.run == work.job.run for other in works):
                    raise
                print(f"  Left out: {error}", flush=True)
            pending.remove(work)
            idle_rounds = 0
            if not was_scored:
                summary.write(works)
        if idle_rounds == 2:
            if slurm.is_in_array():  # waiting would hold a GPU for nothing
                return f"Other jobs have the last {len(pending)} runs, and the last to finish writes the tables."
            print(f"Waiting for {len(pending)} runs that other processes have.", flush=True)
        if idle_rounds:
            time.sleep(POLL_SECONDS)
    comparison, written = summary.write(works), (summary.path(ending) for ending in ENDINGS[2:])
    others = ", ".join(path.name for path in written if path.exists())
    return f"\n{comparison}\n\nWrote {summary.path('.md')}, and beside it {others}"


def do_job(study: str, work: Work, heading: str) -> None:
    """Raises Timeout if another process has its training or its scoring. Finished work learns of new settings too."""
    job, run, scores, config = work.job, work.run, work.scores, None
    with FileLock(scores / ".lock", blocking=False):
        work.dependencies.write(scores)
        is_scored = (scores / METRICS_FILE).exists()
        with FileLock(run / ".lock", blocking=False) if run else nullcontext():
            print(heading, flush=True)
            if job.training is not None and run is not None:
                work.dependencies.of_training().write(run)
                environment = tracking.training_environment(study, job, run)
                config = None if is_scored else train(job.training, run, environment)
        if not is_scored:
            evaluate(replace(job.evaluation, load_config=config), scores, overwrite=True)
        if job.wandb_project is not None:
            with FileLock(run / ".lock") if run else nullcontext():  # a log takes one writer at a time
                tracking.log_scores(study, job, run, scores, work.metrics() or {})


def changes_since(entry: dict[str, Any], output: Path, job: Job, now: Dependencies) -> str | None:
    """In words, if the index's entry has a result that no longer holds for the job."""
    if not ((scores := output / "scores" / Path(entry["scores"]).name) / METRICS_FILE).exists():
        return None
    if (then := Dependencies.read(scores)) is None:
        return adopt_result(entry, output, job, now) if "settings" in entry else None
    return then.changes(now)


def train(training: Training, folder: Path, environment: Mapping[str, str] | None = None) -> Path:
    """Returns the finished run's config.yml."""
    step, checkpoint = furthest_checkpoint(folder)
    if checkpoint is not None and step + 1 >= training.settings["max-num-iterations"]:
        return checkpoint.parents[1] / "config.yml"
    flags = training.flags | {"output-dir": folder.parent, "experiment-name": folder.name}
    if checkpoint is not None:
        flags |= {"load-dir": checkpoint.parent, "load-step": step}
    command = [
        sys.executable,
        "-P",
        "-m",
        "nerfstudio.scripts.train",
        training.settings["method-name"],
        *flag_words(flags),
    ]
    print(f"  Training from step {step + 1}. The log is {folder / LOG_FILE}", flush=True)
    failed = run_to_end(command, folder / LOG_FILE, {**os.environ, **(environment or {})})
    if failed or (checkpoint := furthest_checkpoint(folder)[1]) is None:
        lines = (folder / LOG_FILE).read_text("utf-8", errors="replace").splitlines()[-LOG_LINES_SHOWN:]
        raise InputError("\n".join([f"ns-train failed. {folder / LOG_FILE} ends with:", *lines]))
    return checkpoint.parents[1] / "config.yml"


def run_to_end(command: Sequence[str], log_path: Path, environment: Mapping[str, str]) -> int:
    """Returns its status. Whatever stops this process first has `ns-train` save and stop."""
    with log_path.open("ab") as log:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)
    try:
        return process.wait()
    except BaseException:
        process.terminate()  # not SIGINT, which after the terminal's own would mean "do not save"
        with suppress(OSError):  # the same Ctrl-C may have ended the output's reader
            print("\n  Waiting for ns-train to save. Repeat the command to resume.", flush=True)
        process.wait()
        raise


def furthest_checkpoint(folder: Path) -> tuple[int, Path | None]:
    """With its step. Each resumed attempt has a folder of its own."""
    newest = filter(None, map(newest_checkpoint, folder.glob("*/*/")))
    return max(((step_of(path), path) for path in newest), default=(-1, None))
