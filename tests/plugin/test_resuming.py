"""Runs that are stopped, moved or short of disk."""

import errno
import os
import shutil
import signal
from unittest.mock import Mock

import pytest
from filelock import FileLock
from nerfstudio.utils.eval_utils import eval_setup

from macsplat_ns.cli import main
from macsplat_ns.network.weights.trained import TrainedWeights
from macsplat_ns.plugin import resuming
from macsplat_ns.plugin.loop import MacSplatTrainer
from tests.plugin.tiny_runs import assert_same_weights, resume, saved, tiny_config, train, weights_of


def stop(config, at_step, *signals):
    """Train, with the signals arriving during that step. Returns the exit status."""
    iteration = MacSplatTrainer.train_iteration

    def signalled(trainer, step):
        for number in signals if step == at_step else ():
            signal.raise_signal(number)
        return iteration(trainer, step)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ending:
        patch.setattr(MacSplatTrainer, "train_iteration", signalled)
        train(config)
    return ending.value.code


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def unbroken(stand_ins, tmp_path_factory):
    train(config := tiny_config(stand_ins, tmp_path_factory.mktemp("unbroken")))
    return config.get_base_dir()


@pytest.fixture(scope="module")
def half_done(stand_ins, tmp_path_factory):
    config = tiny_config(stand_ins, tmp_path_factory.mktemp("half"))
    assert stop(config, 1, signal.SIGTERM) == 143
    return config.get_base_dir()


@pytest.fixture
def moved(half_done, tmp_path):
    return shutil.copytree(half_done, tmp_path / "else where")


@pytest.mark.parametrize("method", ["mac-splat", "mac-splat-lite"])
def test_ctrl_c_saves_and_the_printed_command_ends_with_the_same_weights(method, stand_ins, tmp_path, capsys):
    """Only the stopped run evaluates, which draws random numbers of its own."""
    shared = {"method": method, "gradient_accumulation_steps": {"network": 2}}
    train(whole := tiny_config(stand_ins, tmp_path / "whole", **shared))
    evaluating = {"steps_per_eval_batch": 1, "steps_per_eval_image": 2, "steps_per_eval_all_images": 2}
    config = tiny_config(stand_ins, tmp_path / "two words", **shared, **evaluating)
    assert stop(config, 1, signal.SIGINT, signal.SIGINT) == 130
    folder = config.get_base_dir()
    assert f"ns-train {method} --load-config '{folder}/config.yml'" in capsys.readouterr().out
    assert saved(folder)["step"] == 1
    resume(folder)
    assert [path.name for path in config.get_checkpoint_dir().iterdir()] == ["step-000000003.ckpt"]
    assert_same_weights(folder, whole.get_base_dir())


def as_typed(stand_ins, output, **changes):
    """With no --timestamp. Each call is a second later than the last."""
    as_typed.second = getattr(as_typed, "second", 0) + 1
    return tiny_config(stand_ins, output, timestamp=f"2026-01-01_{as_typed.second:06d}", **changes)


def test_the_same_line_goes_on_after_sigusr1_in_the_same_log(stand_ins, unbroken, tmp_path, monkeypatch):
    logs = []
    monkeypatch.setattr(
        "wandb.init", lambda **_: logs.append((os.environ.pop("WANDB_RUN_ID"), os.environ.pop("WANDB_RESUME")))
    )
    for name in ("log", "config"):
        monkeypatch.setattr(f"wandb.{name}", Mock())
    assert stop(as_typed(stand_ins, tmp_path, vis="wandb"), 1, signal.SIGUSR1) == 128 + signal.SIGUSR1
    (folder,) = tmp_path.glob("*/*/*")
    assert saved(folder)["step"] == 1
    train(as_typed(stand_ins, tmp_path, vis="wandb"))
    assert list(tmp_path.glob("*/*/*")) == [folder] and logs[0] == logs[1] and logs[1][1] == "allow"
    assert_same_weights(folder, unbroken)


def test_only_a_repeat_of_the_same_command_takes_a_run_up(stand_ins, tmp_path, monkeypatch):
    def start_of(job, **changes):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        (config := as_typed(stand_ins, tmp_path, **changes)).save_config()
        return config.load_checkpoint

    monkeypatch.setenv("SLURM_JOB_ID", "7")
    stop(as_typed(stand_ins, tmp_path), 0, signal.SIGINT)
    (checkpoint,) = tmp_path.rglob("*.ckpt")
    assert start_of("8") is None and start_of("7", max_num_iterations=9) is None
    assert start_of("7", steps_per_save=3) == checkpoint


def test_the_launcher_of_several_ranks_passes_a_signal_on_and_waits(monkeypatch):
    events, handlers = [], {}
    ranks = [Mock(pid=pid, join=lambda: events.append("joined")) for pid in (1, 2)]
    monkeypatch.setattr(resuming, "multiprocessing", Mock(active_children=lambda: ranks))
    monkeypatch.setattr(resuming, "os", Mock(kill=lambda *sent: events.append(sent)))
    monkeypatch.setattr(resuming, "signal", Mock(signal=handlers.__setitem__))
    resuming.pass_signals_to_ranks()
    with pytest.raises(SystemExit, match=str(128 + signal.SIGUSR1)):
        handlers[signal.SIGUSR1](signal.SIGUSR1, None)
    assert events == [(1, signal.SIGUSR1), (2, signal.SIGUSR1), "joined", "joined"]


def test_a_later_second_ctrl_c_leaves_at_once(stand_ins, tmp_path, monkeypatch):
    monkeypatch.setattr(resuming, "ECHO_SECONDS", -1)
    handler = signal.getsignal(signal.SIGINT)
    assert stop(config := tiny_config(stand_ins, tmp_path), 0, signal.SIGINT, signal.SIGINT) == 130
    assert not config.get_checkpoint_dir().exists() and signal.getsignal(signal.SIGINT) is handler


def test_a_moved_run_with_stray_and_cut_off_files_opens_and_resumes_where_it_is(moved, half_done, unbroken):
    (checkpoint,) = moved.glob("*/*.ckpt")
    for name in (".DS_Store", "step-99.tmp", "step-final.ckpt", "step-000000002.ckpt"):
        checkpoint.with_name(name).write_bytes(checkpoint.read_bytes()[:5000])
    before = contents(half_done)
    _, pipeline, opened, _ = eval_setup(moved / "config.yml")
    assert opened == checkpoint and pipeline.datamanager.previews.choice_file.parent == moved
    assert TrainedWeights.of_run(moved / "config.yml").tensors.keys() == weights_of(half_done).keys()
    resume(moved)
    assert_same_weights(moved, unbroken)
    assert contents(half_done) == before


def test_load_dir_resumes_in_a_new_folder_that_nerfstudio_can_open(stand_ins, half_done, unbroken, tmp_path):
    before = contents(half_done)
    train(config := tiny_config(stand_ins, tmp_path, load_dir=half_done, load_step=1))
    assert_same_weights(config.get_base_dir(), unbroken)
    assert eval_setup(config.get_base_dir() / "config.yml")[3] == 3 and contents(half_done) == before


def test_a_resumed_run_follows_a_new_learning_rate_and_names_a_changed_plan(stand_ins, half_done, tmp_path, capsys):
    config = tiny_config(stand_ins, tmp_path, load_dir=half_done, max_num_iterations=3)
    config.optimizers["network"]["optimizer"].lr = 0.0
    train(config)
    assert_same_weights(config.get_base_dir(), half_done)
    assert "had max-num-iterations 4, and this one has 3" in capsys.readouterr().out


def test_a_finished_run_is_never_written_to(unbroken, tmp_path, capsys):
    folder = shutil.copytree(unbroken, tmp_path / "finished")
    with pytest.raises(SystemExit, match="0"):
        resume(folder)
    assert "nothing to do" in capsys.readouterr().out
    text = (folder / "config.yml").read_text()
    (folder / "config.yml").write_text(text.replace("max_num_iterations: 4", "max_num_iterations: 5"))
    before = contents(folder)
    resume(folder)
    (longer,) = set(tmp_path.iterdir()) - {folder}
    assert saved(longer)["step"] == 4 and contents(folder) == before


def test_a_full_disk_keeps_the_last_checkpoint_and_says_so(moved, unbroken, monkeypatch):
    def fill_disk(trainer, step):
        def refuse(_):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        monkeypatch.setattr(os, "fsync", refuse)

    output = moved / "kept.safetensors"
    main(export := ["export-weights", "--load-config", str(unbroken / "config.yml"), "--output", str(output)])
    before, earlier = contents(moved / "nerfstudio_models"), output.read_bytes()
    monkeypatch.setattr(MacSplatTrainer, "eval_iteration", fill_disk)
    with pytest.raises(SystemExit, match=r"(?s)No space left.*last good checkpoint is .*01\.ckpt.*--load-config"):
        resume(moved)
    assert contents(moved / "nerfstudio_models") == before and not list(moved.glob("*.partial"))

    with pytest.raises(SystemExit, match="No space left"):
        main([*export, "--overwrite", "--semantics", "owner/dino"])
    assert output.read_bytes() == earlier


def test_a_run_that_is_still_going_cannot_be_resumed(moved):
    with FileLock(moved / ".lock"), pytest.raises(SystemExit, match="Another process is training"):
        resume(moved)


def test_an_exported_file_can_name_published_weights(unbroken, tmp_path):
    names = ["--weights", "owner/backbone", "--semantics", "owner/dino"]
    path = tmp_path / "public.safetensors"
    main(["export-weights", "--load-config", str(unbroken / "config.yml"), "--output", str(path), *names])
    settings = TrainedWeights.read(path).settings
    assert (settings.weights, settings.semantics) == ("owner/backbone", "owner/dino")
