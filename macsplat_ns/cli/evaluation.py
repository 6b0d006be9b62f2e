"""Commands that score networks."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

import tyro

from macsplat_ns.errors import InputError
from macsplat_ns.evaluation.settings import EvaluationSettings
from macsplat_ns.network.settings import Method


def evaluate(
    settings: Annotated[EvaluationSettings, tyro.conf.arg(name="")],
    output: Path,
    save_ply: bool = False,
    save_samples: tuple[int, ...] = (),
    save_renders: bool = False,
    overwrite: bool = False,
) -> None:
    """Score a training run, pretrained weights, reconstruct or another method on a data set, and write a report.

    Args:
        output: The folder to write metrics.json and report.html in.
        save_ply: Also write each sample's Gaussians, render, depth and error to splats/, numbered as in metrics.json.
        save_samples: The same, for only the samples with these numbers, from 0.
        save_renders: Also write every render to renders/, as --renders and other methods' scripts read them.
        overwrite: Replace an earlier evaluation in the output folder.
    """
    from macsplat_ns.evaluation import running

    metrics = running.evaluate(settings, output, save_ply, overwrite, save_samples, save_renders)
    protocol = metrics["protocol"]
    print(running.summary_table(metrics))
    print(f"Scored {protocol['scored']}, over the full image. LPIPS is {protocol['lpips_network']}.")
    if settings.reconstruct:
        print(f"Each render's exposure was matched to its photo, by {protocol['exposure']}.")
    if protocol["missing_scenes"]:
        print(f"{protocol['missing_scenes']} of {protocol['listed_scenes']} listed scenes are missing.")
    print(f"Wrote {output / running.METRICS_FILE} and {output / running.REPORT_FILE}")


def export_samples(
    data: Path,
    output: Path,
    scenes: Literal["auto", "held-out", "all"] = "auto",
    lists: Path | None = None,
    context_views: int | None = None,
    samples_per_scene: int = EvaluationSettings.samples_per_scene,
    image_size: int = 512,
    overwrite: bool = False,
) -> None:
    """Write the samples that `evaluate` scores as pixelSplat's chunks and index, for other methods to run on.

    Args:
        data: A data set's root, a folder of scenes, or one scene.
        output: The folder to write test/ and evaluation_index.json in.
        scenes: As for evaluate. A study scores the held-out ones.
        lists: As for evaluate. An earlier metrics.json gives exactly its samples.
        context_views: As for evaluate.
        samples_per_scene: As for evaluate.
        image_size: The photos' side. Those of DTU and of videos are always 256 px.
        overwrite: Replace an earlier export in the output folder.
    """
    from macsplat_ns.evaluation import running

    choice = {"context_views": context_views, "samples_per_scene": samples_per_scene, "image_size": image_size}
    count, notes = running.export_samples(
        EvaluationSettings(data, scenes=scenes, lists=lists, **choice), output, overwrite
    )
    print(*notes, f"Wrote {count} samples to {output}", sep="\n")


def study(
    file: str,
    /,
    data: Path,
    method: Method = "mac-splat",
    output: Path = Path("outputs/studies"),
    test: tuple[Path, ...] = (),
    renders: tuple[str, ...] = (),
    seeds: int | None = None,
    train: tuple[str, ...] = (),
    evaluate: tuple[str, ...] = (),
    overwrite: bool = False,
) -> None:
    """Train and score the runs of a study over several seeds, and compare them. Repeat the command to resume.

    Several copies of the command, such as the jobs of a Slurm array, share its work.

    Args:
        file: A study's .yaml file, or the name of one in this package, such as paper or ablations.
        data: What to train on. Its held-out part is scored.
        method: The method of every run.
        output: Studies that share this folder share their identical runs.
        test: Further data sets on which every run is scored, such as DTU.
        renders: Other methods to put in the tables, as NAME=FOLDER. See evaluate's --renders.
        seeds: How many seeds each run gets, whatever the file says.
        train: ns-train's flags for all runs, as FLAG=VALUE, such as max-num-iterations=200.
        evaluate: The flags of `mac-splat evaluate` for all runs, as FLAG=VALUE, such as samples-per-scene=3.
        overwrite: Redo the runs whose settings, data or weight files have changed, and put them in the table.
    """
    from macsplat_ns.evaluation.study.jobs import flags_from_words, read_study

    plan = read_study(file, seeds, flags_from_words(train), flags_from_words(evaluate), renders)
    if find_spec("nerfstudio") is None:
        raise InputError("A study needs nerfstudio, which pip cannot install here. Install with tools/install.py.")
    from macsplat_ns.evaluation.study.jobs import plan_jobs
    from macsplat_ns.evaluation.study.running import run_study
    from macsplat_ns.plugin.methods import training_settings

    jobs = plan_jobs(plan, method, data, training_settings, test)
    print(run_study(Path(file).stem, jobs, output, overwrite, plan.tables))


COMMANDS = {"evaluate": evaluate, "export-samples": export_samples, "study": study}
