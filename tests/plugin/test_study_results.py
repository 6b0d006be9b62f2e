"""A study redoes what its settings, data and weights have outdated, and nothing else."""

import json
import shutil
from pathlib import Path
from unittest.mock import MagicMock

import pytest
from filelock import FileLock
from PIL import Image

from macsplat_ns.cli import main
from macsplat_ns.evaluation.study.jobs import digest, plan_jobs, read_study
from macsplat_ns.evaluation.tables import comparison_table
from macsplat_ns.plugin.methods import training_settings

WEIGHTS = "pipeline.model.network.weights"
PROTOCOL = dict.fromkeys(("method", "data_name", "scored", "lpips_network"), "x")
METRICS = {"psnr": 20, "count": 1, "failed": 0, "protocol": PROTOCOL}


@pytest.fixture
def study(rooms, tmp_path, monkeypatch):
    """Runs a study whose training and scoring are stand-ins, and returns which of the two were done afresh."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(rooms, "rooms")
    Path("start.ckpt").write_text("first")
    Path("mine.yaml").write_text("runs: {full: null}")
    done = []

    def train(_, folder, environment):
        if not (config := folder / "mac-splat/then/config.yml").exists():
            done.append("trained")
            config.parent.mkdir(parents=True)
            config.write_text(json.dumps(environment))
        return config

    def evaluate(_, folder, overwrite):
        done.append("scored")
        (folder / "metrics.json").write_text(json.dumps(METRICS))
        return METRICS

    def run(*more, data="rooms"):
        done.clear()
        main(["study", "mine.yaml", "--data", data, "--output", "out", "--train", f"{WEIGHTS}=start.ckpt", *more])
        return done

    for function in (train, evaluate):
        monkeypatch.setattr(f"macsplat_ns.evaluation.study.running.{function.__name__}", function)
    return run


def flip_photo(room):
    photo = Path(f"rooms/data/{room}/dslr/resized_undistorted_images/DSC00002.JPG")
    Image.open(photo).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(photo)


def change_camera():
    path = Path("rooms/data/room_000/dslr/nerfstudio/transforms_undistorted.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"fl_x": 99}))


def with_defaults(monkeypatch, defaults):
    def settings(method, flags):
        known = {flag: value for flag, value in flags.items() if flag not in defaults}
        return training_settings(method, known) | {flag: flags.get(flag, value) for flag, value in defaults.items()}

    monkeypatch.setattr("macsplat_ns.plugin.methods.training_settings", settings)


def write_study_of_version_0_1():
    (job,) = plan_jobs(
        read_study("mine.yaml", 1, {WEIGHTS: "start.ckpt"}, {}), "mac-splat", Path("rooms"), training_settings
    )
    run, scores = Path("out/runs", digest(job.training.settings)), Path("out/scores", digest(job.settings))
    for path, text in ((run / "mac-splat/then/config.yml", ""), (scores / "metrics.json", json.dumps(METRICS))):
        path.parent.mkdir(parents=True)
        path.write_text(text)
    entry = {"run": str(run.absolute()), "scores": str(scores.absolute()), "settings": job.settings}
    Path("out/mine.json").write_text(json.dumps({"full, seed 0": entry}))
    Path("out/mine.md").write_text(comparison_table({"full": [METRICS]}) + "\n", "utf-8")


@pytest.mark.parametrize(
    ("change", "named", "redone"),
    [
        (lambda: flip_photo("room_000"), ": data changed", ["trained", "scored"]),
        (change_camera, ": data changed", ["trained", "scored"]),
        (lambda: flip_photo("room_002"), ": evaluate data changed", ["scored"]),
        (lambda: Path("start.ckpt").write_text("other"), "weights changed", ["trained", "scored"]),
    ],
)
def test_changed_files_outdate_what_was_made_from_them(study, change, named, redone):
    assert study() == ["trained", "scored"]
    change()
    with pytest.raises(SystemExit, match=named):
        study()
    assert study("--overwrite") == redone


def test_a_copy_of_the_data_and_another_log_outdate_nothing(study, tmp_path):
    study()
    shutil.copytree("rooms", "elsewhere", copy_function=shutil.copy)
    assert study("steps-per-save=7", "logging.steps-per-log=3", data="elsewhere") == []
    assert str(tmp_path) not in Path("out/mine.json").read_text()


def test_a_new_setting_counts_once_its_value_changes(study, monkeypatch):
    study()
    with_defaults(monkeypatch, {"novelty": "0"})
    assert study("novelty=1", "--overwrite") == ["trained", "scored"]
    assert study("--overwrite") == []
    with_defaults(monkeypatch, {"novelty": "2"})
    assert study("--overwrite") == ["trained", "scored"]


def test_a_stopped_study_keeps_the_fuller_table(study, monkeypatch):
    study("--seeds", "2")
    table, jobs = Path("out/mine.md").read_bytes(), iter([METRICS | {"psnr": 30}])

    def evaluate(_, folder, overwrite):
        (folder / "metrics.json").write_text(json.dumps(next(jobs)))

    monkeypatch.setattr("macsplat_ns.evaluation.study.running.evaluate", evaluate)
    with pytest.raises(StopIteration):
        study("max-num-iterations=5", "--seeds", "2", "--overwrite")
    assert Path("out/mine.md").read_bytes() == table


def test_a_job_of_an_array_leaves_what_another_has_and_takes_the_rest(study, monkeypatch, capsys):
    monkeypatch.setattr("macsplat_ns.evaluation.study.running.POLL_SECONDS", 0)
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "1")
    study()
    (first,) = Path("out/runs").iterdir()
    shutil.rmtree(first / "mac-splat")
    next(Path("out/scores").glob("*/metrics.json")).unlink()
    with FileLock(first / ".lock"):
        assert study("--seeds", "3") == ["trained", "scored"] * 2
    assert "Other jobs have the last 1 runs" in capsys.readouterr().out and not (first / "mac-splat").exists()
    assert study("--seeds", "3") == ["trained", "scored"] and "| full | 3 " in Path("out/mine.md").read_text("utf-8")


def test_each_run_has_its_own_log_in_the_studys_group_with_its_scores(study, monkeypatch):
    monkeypatch.setattr("wandb.init", init := MagicMock())
    monkeypatch.setitem(METRICS, "splits", {})
    for _ in range(2):
        study("vis=wandb", "--seeds", "2")
    logs = [call.kwargs for call in init.call_args_list]
    assert [(log["name"], log["group"]) for log in logs] == [("full, seed 0", "mine"), ("full, seed 1", "mine")]
    trained_as = {json.loads(path.read_text())["WANDB_RUN_ID"] for path in Path("out/runs").glob("*/*/*/config.yml")}
    assert trained_as == {log["id"] for log in logs} and len(trained_as) == 2
    init.return_value.__enter__.return_value.summary.update.assert_called_with({"scores/x/all/psnr": 20})


def test_a_study_of_version_0_1_is_taken_over(study, monkeypatch):
    write_study_of_version_0_1()
    with_defaults(monkeypatch, {"novelty": "0"})
    assert study() == []
    assert study("--evaluate", "refine=1", "--overwrite") == ["scored"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: flip_photo("room_000"), r"DSC00002\.JPG is newer"),
        (lambda: Path("out/mine.md").write_text("My notes"), r"would replace your mine\.md"),
    ],
)
def test_a_study_of_version_0_1_is_not_taken_on_trust(study, change, message):
    write_study_of_version_0_1()
    change()
    with pytest.raises(SystemExit, match=message):
        study()


def test_scores_of_an_earlier_optimizer_are_outdated_and_kept(study):
    study("--evaluate", "refine=1")
    (earlier_scores,) = Path("out/scores").glob("*/depends_on.json")
    dependencies = json.loads(earlier_scores.read_text())
    dependencies["chosen"].remove("evaluate optimizer-version")
    del dependencies["values"]["evaluate optimizer-version"]
    earlier_scores.write_text(json.dumps(dependencies))
    earlier_directory = earlier_scores.parent.rename("out/scores/earlier")
    assert study("--evaluate", "refine=1") == ["scored"]
    assert (earlier_directory / "metrics.json").exists()


def test_a_study_file_and_scores_that_name_refine_mac_weight_still_open(study, caplog):
    study()
    (path,) = Path("out/scores").glob("*/depends_on.json")
    dependencies = json.loads(path.read_text())
    dependencies["chosen"].append("evaluate refine-mac-weight")
    dependencies["values"]["evaluate refine-mac-weight"] = 0.0
    path.write_text(json.dumps(dependencies))
    Path("mine.yaml").write_text("runs: {full: {evaluate: {refine-mac-weight: 0}}}")
    assert study() == []
    assert "The run full sets refine-mac-weight, which is ignored" in caplog.text
