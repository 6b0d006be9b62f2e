"""`mac-splat refine`, and Ctrl-C during the optimization of either command."""

import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import macsplat_ns
from macsplat_ns.cli import main
from macsplat_ns.optimization.trainer import Trainer
from tests.reconstruction.room import photograph
from tests.reconstruction.stand_in import stand_in
from tests.reconstruction.test_given_depth import write_depth_capture

STORED_RESULTS = Path(__file__).parent / "stored_runs/results"


@pytest.fixture
def result_directory(request, tmp_path):
    return shutil.copytree(STORED_RESULTS / getattr(request, "param", "0.1.0") / "result", tmp_path / "result")


def run_command(*arguments):
    main([str(argument) for argument in arguments])


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def compute_mean_error(scene):
    renders = [scene.render(camera).colour.numpy() for camera in scene.cameras]
    photos = [np.asarray(Image.open(frame.image_path)) / 255 for frame in scene.frames]
    return np.square(np.subtract(renders, photos)).mean()


def send_sigint_at_step(monkeypatch, step_index, signal_count=1):
    """Return a list that receives the index of each step that starts."""
    step_indices = []
    run_step = Trainer.run_step

    def run_interrupted_step(trainer, views):
        step_indices.append(trainer.step_index)
        if trainer.step_index == step_index:
            for _ in range(signal_count):
                signal.raise_signal(signal.SIGINT)
        run_step(trainer, views)

    monkeypatch.setattr(Trainer, "run_step", run_interrupted_step)
    return step_indices


@pytest.fixture(autouse=True)
def default_sigint_handler():
    """A shell starts its background jobs with SIGINT ignored."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.parametrize("result_directory", ["0.1.0", "63749e6"], indirect=True)
def test_a_stored_result_is_improved_into_a_new_directory(result_directory, tmp_path, capsys):
    original_files = read_files(result_directory)
    run_command("refine", result_directory, "--output", tmp_path / "refined", "--steps", 40)
    original = macsplat_ns.load(result_directory)
    refined = macsplat_ns.load(tmp_path / "refined")
    assert compute_mean_error(refined) < 0.8 * compute_mean_error(original)
    assert len(refined.gaussians.means) <= len(original.gaussians.means)
    assert refined.units == original.units
    for camera, expected in zip(refined.cameras, original.cameras, strict=True):
        assert camera.world_from_camera.equal(expected.world_from_camera)
    assert "input views only" in capsys.readouterr().out
    assert read_files(result_directory) == original_files


@pytest.mark.parametrize("steps", [0, 10])
def test_max_gaussians_limits_the_refined_result(result_directory, tmp_path, steps):
    run_command("refine", result_directory, "--output", tmp_path / "refined", "--steps", steps, "--max-gaussians", 1000)
    assert 900 < len(macsplat_ns.load(tmp_path / "refined").gaussians.means) <= 1000


def test_a_missing_image_is_named(result_directory, tmp_path):
    (result_directory / "images/DSC00004.jpg").unlink()
    with pytest.raises(SystemExit, match=r"DSC00004\.jpg is missing"):
        run_command("refine", result_directory, "--output", tmp_path / "refined")
    assert not (tmp_path / "refined").exists()


def test_the_results_own_directory_is_refused(result_directory):
    original_files = read_files(result_directory)
    with pytest.raises(SystemExit, match="is the result itself"):
        run_command("refine", result_directory, "--output", result_directory / "images/..", "--overwrite")
    assert read_files(result_directory) == original_files


@pytest.mark.parametrize(("flag", "value"), [("--steps", -1), ("--max-gaussians", 10)])
def test_a_value_out_of_range_is_refused(result_directory, tmp_path, flag, value):
    with pytest.raises(SystemExit, match=f"{flag} takes"):
        run_command("refine", result_directory, "--output", tmp_path / "refined", f"{flag}={value}")


@pytest.mark.parametrize("command", ["reconstruct", "refine"])
def test_ctrl_c_during_optimization_saves_the_splat(command, result_directory, tmp_path, monkeypatch, capsys):
    arguments = result_directory, "--steps", 100
    if command == "reconstruct":
        views = [photograph(index, (96, 128)) for index in (2, 3)]
        write_depth_capture(tmp_path, views, [1000 * view.depth.numpy() for view in views])
        network = stand_in(views, has_faults=False, image_size=128)
        monkeypatch.setattr("macsplat_ns.reconstruction.steps.open_network", lambda *_: network)
        arguments = tmp_path, "--refine", 100
    step_indices = send_sigint_at_step(monkeypatch, 2)
    with pytest.raises(SystemExit) as exit_info:
        run_command(command, *arguments, "--output", tmp_path / "output")
    assert exit_info.value.code == 130
    assert step_indices == [0, 1, 2]
    assert "Optimization was interrupted" in capsys.readouterr().out
    assert compute_mean_error(macsplat_ns.load(tmp_path / "output")) < 0.01


def test_a_second_ctrl_c_exits_without_saving(result_directory, tmp_path, monkeypatch):
    send_sigint_at_step(monkeypatch, 2, signal_count=2)
    with pytest.raises(SystemExit) as exit_info:
        run_command("refine", result_directory, "--output", tmp_path / "output")
    assert exit_info.value.code == 130
    assert not (tmp_path / "output").exists()
