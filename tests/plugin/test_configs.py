"""Studies, from their files to their table."""

import json
import signal
import subprocess
import zipfile
from pathlib import Path

import pytest

from macsplat_ns.cli import main
from macsplat_ns.errors import InputError
from macsplat_ns.evaluation.study.jobs import SHIPPED, digest, plan_jobs, read_study
from macsplat_ns.evaluation.study.running import train
from macsplat_ns.evaluation.tables import comparison_table
from macsplat_ns.plugin.methods import training_settings

MAC_WEIGHT = "pipeline.model.objective.mac-weight"


def jobs_of(study, method="mac-splat", seeds=1, **train):
    return plan_jobs(read_study(str(study), seeds, train, {}), method, Path(), training_settings)


def written(folder, text, name="mine"):
    (folder / f"{name}.yaml").write_text(text)
    return folder / f"{name}.yaml"


def stand_in_for_ns_train(folder, monkeypatch, code):
    (script := folder / "ns-train.py").write_text(f"import os, signal, sys, time\n{code}")
    start = subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda words, **options: start([words[0], script, *words[1:]], **options))


@pytest.mark.parametrize("method", ["mac-splat", "mac-splat-lite"])
def test_the_shipped_studies_share_their_full_run_and_differ_in_every_other(method):
    assert (Path(__file__).parents[2] / "configs").resolve() == SHIPPED.resolve()
    jobs = [job for path in SHIPPED.glob("*.yaml") for job in jobs_of(path.stem, method)]
    by_name = {job.run: job for job in jobs}
    same_as_full = method == "mac-splat"  # the run with the paper's weight
    assert len({digest(job.settings) for job in jobs}) == len(by_name) - same_as_full < len(jobs)
    assert by_name["weaker-mac"].settings[MAC_WEIGHT] == by_name["full"].settings[MAC_WEIGHT] / 4 > 0


def test_seeds_and_flags_come_from_the_nearest_place(tmp_path):
    path = written(
        tmp_path,
        "seeds: 2\ntrain: {max-num-iterations: 5, pipeline.model.network.image-size: 64}\n"
        "runs: {a: null, b: {seeds: 1, train: {max_num_iterations: {times: 2}}}, c: {train: false}}",
    )
    jobs = jobs_of(path, seeds=None, **{"max-num-iterations": "7"})
    found = [(job.run, job.seed, job.settings.get("max-num-iterations")) for job in jobs]
    assert found == [("a", 0, 7), ("b", 0, 14), ("c", 0, None), ("a", 1, 7)]
    assert jobs[2].evaluation.image_size == 64 and jobs[3].training.flags["machine.seed"] == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("run: {}", "Unknown key run .* Did you mean runs"),
        ("runs: {a: {trian: {}}}", "Unknown key trian"),
        ("runs: {a: {train: {mac-weight: 0}}}", f"Did you mean {MAC_WEIGHT}"),
        ("runs: {a: {train: {max-num-iterations: many}}}", "does not accept"),
        ("runs: {a: {train: {machine.seed: 3}}}", "sets ns-train's machine.seed itself"),
        ("runs: {a: {evaluate: {refien: 3}}}", "Did you mean refine"),
        ("runs: {a: {seeds: 0}}", "from 1 up"),
        ("runs:\n  a:\n  b:\n  a:", "line 4 repeats the key a"),
        ("runs: {a: {evaluate: {match-threshold: .nan}}}", "from 0 up, not nan"),
        ("runs: [a]", "Expected keys with values"),
        ("runs: !!python/name:os.getcwd", "not valid YAML"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        jobs_of(written(tmp_path, text), seeds=None)


def test_training_resumes_from_the_last_whole_checkpoint(tmp_path, monkeypatch):
    checkpoints = tmp_path / "mac-splat/then/nerfstudio_models"
    checkpoints.mkdir(parents=True)
    zipfile.ZipFile(checkpoints / "step-000001000.ckpt", "w").close()
    (checkpoints / "step-000049999.ckpt").write_bytes(b"PK\x03\x04 and then a kill")

    stand_in_for_ns_train(tmp_path, monkeypatch, "sys.exit(' '.join(sys.argv))")
    with pytest.raises(InputError, match=r"--vis=tensorboard .*--load-dir=\S+nerfstudio_models --load-step=1000"):
        train(jobs_of("ablations")[0].training, tmp_path)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_study_waits_for_its_training_to_save(rooms, tmp_path, monkeypatch, number):
    code = f"""
def save(*_):
    time.sleep(0.5)
    sys.exit("Saved")
signal.signal(signal.SIGTERM, save)
time.sleep(0.2)
os.kill(os.getppid(), {number})
time.sleep(20)
"""
    stand_in_for_ns_train(tmp_path, monkeypatch, code)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    with pytest.raises(SystemExit, match=str(128 + number)):
        main(["study", str(written(tmp_path, "runs: {a: null}")), "--data", str(rooms), "--output", str(tmp_path)])
    signal.signal(signal.SIGINT, previous)
    assert next(tmp_path.glob("runs/*/train.log")).read_text() == "Saved\n"


def test_the_table_gives_the_spread_over_seeds():
    protocol = dict.fromkeys(("method", "data_name", "scored", "lpips_network"), "x")
    seeds = [
        {"psnr": psnr, "depth_error": 0.05, "count": 8, "failed": 1, "protocol": protocol} for psnr in (19, 20, 21)
    ]
    cells = [cell.strip() for cell in comparison_table({"full": seeds}).splitlines()[2].split("|")[1:-1]]
    assert cells == ["full", "3", "8 (1 failed)", "20.00 ± 1.00", "-", "5.00% ± 0.00", "-", "-"]


def test_a_study_trains_once_resumes_and_refuses_changed_settings(rooms, tiny_weights, tmp_path, capsys, monkeypatch):
    def study(path, *more):
        model = ["network.image-size=32", "network.fusion=false", "network.fresh-head=true"]
        model += ["objective.lpips-network=alex", f"objective.lpips-weights={tiny_weights.alexnet}"]
        command = ["study", str(path), "--data", str(rooms), "--method", "mac-splat-lite", "--output", str(tmp_path)]
        train = ["max-num-iterations=2", *(f"pipeline.model.{flag}" for flag in model), *more]
        main([*command, "--evaluate", "samples-per-scene=1", "--train", *train])
        return capsys.readouterr().out

    path = written(tmp_path, "runs: {full: null, fewer: {evaluate: {match-threshold: 0.5}}}")
    output = study(path)
    assert output.count("Training from") == 1 and (tmp_path / "mine.md").read_text("utf-8") in output
    full, fewer = json.loads((tmp_path / "mine.json").read_text()).values()
    assert full["run"] == fewer["run"] and full["scores"] != fewer["scores"]

    monkeypatch.setattr(subprocess, "Popen", None)
    monkeypatch.setattr("macsplat_ns.evaluation.study.running.evaluate", None)
    assert study(path).endswith(output[output.index("| Run") :])
    assert "| same " in study(written(tmp_path, f"runs: {{same: {{train: {{{MAC_WEIGHT}: {{times: 1}}}}}}}}", "other"))
    with pytest.raises(SystemExit, match="max-num-iterations was 2 and is now 3"):
        study(path, "max-num-iterations=3")
