"""Runs, weight files and results that earlier releases wrote. Never change one.

Add a run with: python -m tests.plugin.test_stored_runs METHOD RELEASE
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from nerfstudio.engine.trainer import TrainerConfig
from nerfstudio.scripts.train import train_loop
from nerfstudio.utils.eval_utils import eval_setup
from PIL import Image

import macsplat_ns
from macsplat_ns.cli import main
from macsplat_ns.depth.stereo import StereoDepth
from macsplat_ns.geometry.cameras import Camera, pinhole
from macsplat_ns.geometry.maps import resize
from macsplat_ns.geometry.views import View
from macsplat_ns.network.opening import open_network
from tests.plugin.tiny_runs import resume, saved, tiny_config, write_stand_ins
from tests.recipe import recipe_tensor

STORED = Path(__file__).parents[1] / "stored_runs"
RELEASES = ("0.1.0", "63749e6")


def true_depths(views):
    """In place of stereo's search, whose guesses may differ between processors and releases."""
    ones = torch.ones(48, 48)
    wall = StereoDepth(ones * 4 / 48, ones[..., None] * torch.tensor([0.0, 0, 1]), ones.bool(), 0 * ones, 0 * ones)
    return wall, wall


def recorded_camera(points_world, confidence, intrinsics):
    """In place of PnP. The stand-in's points lie on a line, so RANSAC's random draws would decide the scene's scale."""
    world_from_camera = torch.eye(4)
    world_from_camera[:3, 3] = torch.tensor([0.09255764, 0.17114845, -0.15727164])  # as 0.1.0 placed it
    return Camera(world_from_camera, intrinsics, tuple(confidence.shape))


@torch.no_grad()
@mock.patch("macsplat_ns.network.mast3r.backbone.solve_camera", recorded_camera)
@mock.patch("macsplat_ns.network.lite.backbone.estimate_depths", true_depths)
def output_of(network):
    """The mean of each field of the Gaussians, for two photos of a wall."""
    wall = resize(0.5 + 2 * recipe_tensor("wall", (24, 26, 3)), (48, 52))
    views = []
    for shift in (0, 4):
        world_from_camera = torch.eye(4)
        world_from_camera[0, 3] = shift / 24
        camera = Camera(world_from_camera, pinhole(48.0, 48.0, 24.0, 24.0), (48, 48))
        views.append(View(wall[:, shift : shift + 48], camera, torch.ones(48, 48, dtype=torch.bool)))
    gaussians = network.cpu()(tuple(views)).gaussians_world()
    return [float(tensor.abs().mean()) for tensor in gaussians.tensors()]


@pytest.mark.parametrize("name", sorted(path.parent.name for path in STORED.glob("*/config.yml")))
def test_a_stored_run_gives_its_recorded_output_and_resumes(name, stand_ins, tmp_path, monkeypatch):
    folder = shutil.copytree(STORED / name, tmp_path / name)
    expected = pytest.approx(json.loads((folder / "output.json").read_text()), rel=1e-3)
    shutil.copytree(stand_ins, tmp_path, ignore=shutil.ignore_patterns("rooms"), dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)  # its paths are relative
    assert output_of(open_network(load_config=folder / "config.yml")) == expected  # without its training data
    Path("rooms").symlink_to(stand_ins / "rooms")
    assert output_of(eval_setup(folder / "config.yml")[1].model.network) == expected
    resume(folder)
    assert saved(folder)["step"] == 3


@pytest.mark.parametrize("release", RELEASES)
def test_stored_weight_file_gives_the_recorded_output(release, stand_ins, tmp_path, monkeypatch):
    run_directory = STORED / f"mac-splat-{release}"
    expected = json.loads((run_directory / "output.json").read_text())
    shutil.copytree(stand_ins, tmp_path, ignore=shutil.ignore_patterns("rooms"), dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)  # the paths of its frozen weights are relative
    network = open_network(weights=run_directory / "exported.safetensors")
    assert output_of(network) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("release", RELEASES)
def test_stored_result_loads_with_its_metadata_and_matches_the_recorded_render(release):
    release_directory = STORED / "results" / release
    scene = macsplat_ns.load(release_directory / "result")
    assert [frame.image_path.name for frame in scene.frames] == ["DSC00002.jpg", "DSC00004.jpg"]
    assert scene.units == "given"
    assert (scene.report and scene.report.psnr) == {"0.1.0": None, "63749e6": (26.0, 26.0)}[release]
    expected = np.asarray(Image.open(release_directory / "render.png")) / 255
    np.testing.assert_allclose(scene.render(scene.cameras[1]).colour.clamp(0, 1).numpy(), expected, atol=1 / 255)


@pytest.mark.parametrize("release", RELEASES)
def test_stored_result_can_be_exported_and_overwritten(release, tmp_path):
    result_directory = shutil.copytree(STORED / "results" / release / "result", tmp_path / "result")
    main(["export", str(result_directory), "html"])
    assert (result_directory / "splat.html").is_file()
    macsplat_ns.load(STORED / "results" / release / "result").save(result_directory, overwrite=True)
    assert not (result_directory / "splat.html").exists()


def store(method, release):
    """Three steps of four, with a rate high enough that the output shows whether they were loaded."""
    from macsplat_ns.data.rooms import write_rooms

    folder = STORED / f"{method}-{release}"
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_stand_ins(Path())
        write_rooms(Path("rooms"), count=3, seed=0, frames=12, size=(96, 128))
        config = tiny_config(Path(), Path("outputs"), method, steps_per_save=2, save_only_latest_checkpoint=False)
        config.pipeline.datamanager.image_size = config.pipeline.model.network.image_size
        config.optimizers["network"]["optimizer"].lr = 0.02
        TrainerConfig.save_config(config)  # ours would make the paths absolute
        train_loop(0, 1, config)
        shutil.copytree(config.get_base_dir(), folder, ignore=shutil.ignore_patterns(".*", "events.*", "*3.ckpt"))
        (folder / "output.json").write_text(json.dumps(output_of(open_network(load_config=folder / "config.yml"))))


if __name__ == "__main__":
    store(*sys.argv[1:])
