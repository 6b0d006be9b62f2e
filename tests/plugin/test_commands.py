"""nerfstudio's stock commands on both methods' runs, each from another directory than training's."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from nerfstudio.scripts.eval import ComputePSNR
from nerfstudio.scripts.exporter import ExportGaussianSplat
from nerfstudio.scripts.render import DatasetRender, RenderCameraPath, RenderInterpolated, SpiralRender
from nerfstudio.utils.eval_utils import eval_setup
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from macsplat_ns.evaluation.running import evaluate
from macsplat_ns.evaluation.settings import EvaluationSettings
from macsplat_ns.formats.ply import write_ply
from macsplat_ns.network.weights.trained import TrainedWeights
from tests.plugin.conftest import run_command

only_lite = pytest.mark.parametrize("trained_run", ["mac-splat-lite"], indirect=True)


def read_ply(path):
    header, body = path.read_bytes().split(b"end_header\n", 1)
    names = [line.split()[2] for line in header.decode().splitlines() if line.startswith("property")]
    return np.frombuffer(body, [(name, "<f4") for name in names])


def test_training_logs_every_term_and_stores_no_frozen_weights(trained_run):
    assert "http://127.0.0.1:" in trained_run.output and "Traceback" not in trained_run.output
    events = EventAccumulator(str(trained_run.config.parent)).Reload()
    terms = [f"Train Loss Dict/{name}" for name in ("l2", "lpips", "mac_position", "mac_shape", "mac_appearance")]
    for tag in [*terms, "Train Metrics Dict/matches", "Train Metrics Dict/match_precision"]:
        assert len(events.Scalars(tag)) == 3
    assert {"Eval Loss", "Eval Images Metrics Dict (all images)/psnr"} < set(events.Tags()["scalars"])
    trained = TrainedWeights.of_run(trained_run.config)
    mender = {"mender"} if trained.settings.backbone == "stereo" else set()
    assert {name.split(".")[0] for name in trained.tensors} == {"decoder", "fusion", *mender}
    assert trained.frozen.keys() == {"backbone", "semantics"}


def test_ns_eval_and_our_own_command_agree(trained_run, rooms, tmp_path, monkeypatch):
    if trained_run.method == "mac-splat":
        run_command("ns-eval", "--load-config", trained_run.config, "--render-output-path", "pictures", cwd=tmp_path)
    else:  # a new process takes longer than the work, and one shows that the command starts
        monkeypatch.chdir(tmp_path)
        ComputePSNR(trained_run.config, render_output_path=Path("pictures")).main()
    results = json.loads((tmp_path / "output.json").read_text())["results"]
    assert results["protocol"]["lpips_network"] == {"mac-splat": "alex", "mac-splat-lite": "vgg"}[trained_run.method]
    assert results["splits"]["wide"]["count"] == results["splits"]["very_wide"]["count"] == 2
    assert results["splits"]["wide"]["alignment"] == ("none" if trained_run.method == "mac-splat" else "baseline")
    assert np.isfinite([results[name] for name in ("psnr", "ssim", "lpips", "matches", "unfused_matches")]).all()
    assert Image.open(tmp_path / "pictures" / "eval_img_0001.png").size == (4 * 64, 64)
    if trained_run.method == "mac-splat-lite":
        assert results["psnr_in_mask"] > 16
    else:
        ours = evaluate(EvaluationSettings(rooms, load_config=trained_run.config, samples_per_scene=2), tmp_path)
        for name in ("count", "psnr", "ssim", "lpips", "psnr_std"):
            assert ours[name] == pytest.approx(results[name], rel=1e-4)


def test_ns_export_writes_what_our_own_writer_does(trained_run, tmp_path):
    ExportGaussianSplat(trained_run.config, tmp_path).main()
    model = eval_setup(trained_run.config)[1].model
    torch.testing.assert_close(
        TrainedWeights.of(model.network).tensors, TrainedWeights.of_run(trained_run.config).tensors, rtol=0, atol=0
    )
    gaussians = model.preview_prediction().gaussians_world()
    write_ply(tmp_path / "ours.ply", gaussians[gaussians.opacities.logit() >= -5.5373])  # the exporter's cut
    theirs, ours = read_ply(tmp_path / "splat.ply"), read_ply(tmp_path / "ours.ply")
    assert len(theirs) > 64 * 64
    for name in ours.dtype.names:
        np.testing.assert_allclose(theirs[name], ours[name], rtol=1e-3, atol=1e-3, err_msg=name)


def test_ns_render(trained_run, tmp_path):
    common = {"load_config": trained_run.config, "image_format": "png"}
    DatasetRender(output_path=tmp_path / "dataset", split="train+test", **common).main()
    DatasetRender(trained_run.config, tmp_path / "defaults").main()
    DatasetRender(output_path=tmp_path / "clear", rendered_output_names=["rgba"], **common).main()
    assert Image.open(next((tmp_path / "clear/test/rgba").iterdir())).mode == "RGBA"
    RenderInterpolated(output_path=tmp_path / "between.mp4", interpolation_steps=2, **common).main()
    SpiralRender(output_path=tmp_path / "spiral", output_format="images", seconds=0.1, **common).main()
    assert (tmp_path / "between.mp4").stat().st_size > 0 and len(list((tmp_path / "spiral").iterdir())) == 2

    renders, photos = (sorted((tmp_path / "dataset/test" / name).iterdir()) for name in ("rgb", "gt-rgb"))
    assert len(renders) == len(photos) >= 3
    if trained_run.method == "mac-splat-lite":  # the first is a context view
        assert np.abs(np.float32(Image.open(renders[0])) - np.float32(Image.open(photos[0]))).mean() < 20


@only_lite
@pytest.mark.parametrize(("half_width", "shows"), [(100, True), (1e-3, False)])
def test_a_camera_path_honours_its_crop(trained_run, tmp_path, half_width, shows):
    camera = eval_setup(trained_run.config)[1].datamanager.eval_dataset.cameras[0]
    keyframe = {"camera_to_world": [*camera.camera_to_worlds.flatten().tolist(), 0, 0, 0, 1], "fov": 50}
    crop = {"crop_bg_color": {"r": 0, "g": 255, "b": 0}, "crop_center": [0.0] * 3, "crop_scale": [half_width] * 3}
    path = {"render_height": 24, "render_width": 32, "seconds": 1, "camera_path": [keyframe], "crop": crop}
    (tmp_path / "path.json").write_text(json.dumps(path))
    RenderCameraPath(
        trained_run.config, tmp_path / "out", "png", camera_path_filename=tmp_path / "path.json", output_format="images"
    ).main()
    assert (np.asarray(Image.open(tmp_path / "out" / "00000.png")) != [0, 255, 0]).any() == shows


def test_without_weights_training_stops_and_says_what_to_do(rooms, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    output = run_command("ns-train", "mac-splat", "--data", rooms, cwd=tmp_path, succeeds=False)
    error = output[output.index("Error: ") :]
    assert all(part in error for part in ("step=1200.ckpt", "--pipeline.model.network.weights", "mac-splat-lite"))
    assert "Traceback" not in output


def test_listing_the_methods_imports_nothing_slow(tmp_path):
    code = "import sys, nerfstudio.configs.method_configs as m; print(*m.all_methods, *sys.modules)"
    names = run_command(sys.executable, "-c", code, cwd=tmp_path).split()
    assert {"mac-splat", "mac-splat-lite"} < set(names) and not {"transformers", "numba", "lpips"} & set(names)
