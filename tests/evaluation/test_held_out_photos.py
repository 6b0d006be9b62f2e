"""`mac-splat evaluate --reconstruct`, on small generated rooms."""

import json
import math
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import macsplat_ns
from macsplat_ns.cli import main
from macsplat_ns.data.loading import load_view
from macsplat_ns.data.readers.captures import write_capture
from macsplat_ns.data.readers.layouts import read_scene
from macsplat_ns.errors import InputError
from macsplat_ns.evaluation import held_out_photos
from macsplat_ns.evaluation.metrics import image_metrics
from macsplat_ns.evaluation.running import evaluate
from macsplat_ns.evaluation.settings import EvaluationSettings
from macsplat_ns.evaluation.study.jobs import flag_words, flags
from macsplat_ns.geometry.cameras import Camera
from macsplat_ns.geometry.views import View
from macsplat_ns.objective.perceptual import Lpips
from macsplat_ns.reconstruction.result import Reconstruction
from macsplat_ns.render.renderer import Rendering


@pytest.fixture
def room(rooms):
    return min((rooms / "data").iterdir())


def test_reconstruct_is_scored_on_photos_that_it_never_received(room, quick, tmp_path, monkeypatch, capsys):
    scenes = []

    def record_scene(photos, **options):
        scenes.append(macsplat_ns.reconstruct(photos, **options))
        return scenes[-1]

    monkeypatch.setattr(held_out_photos, "reconstruct", spy := Mock(side_effect=record_scene))
    arguments = ["--data", str(room), "--output", str(tmp_path), "--reconstruct", "draft"]
    main(["evaluate", *flag_words(flags(quick, "")), *arguments])
    metrics = json.loads((tmp_path / "metrics.json").read_text())

    frames = read_scene(room).frames
    names = sorted(frame.image_path.name for frame in frames)
    assert [sample["target"] for sample in metrics["samples"]] == [names[0], names[8]]
    assert spy.call_count == 1
    assert [photo.name for photo in spy.call_args.args[0]] == names[1:8] + names[9:]
    assert spy.call_args.kwargs["quality"] == metrics["protocol"]["reconstruct"] == "draft"
    assert metrics["gaussians"] == len(scenes[0].gaussians.means)
    assert metrics["splits"]["held_out"]["resolution"] == max(frames[0].camera.size)
    assert {"ssim", "lpips", "seconds"} < metrics.keys()
    assert metrics["psnr"] > 20
    for text in (capsys.readouterr().out, (tmp_path / "report.html").read_text("utf-8")):
        assert f"{metrics['psnr']:.2f}" in text
        assert f"{metrics['gaussians']:,.0f}" in text
        assert "one gain for each channel" in text


def test_a_channel_gain_is_not_an_error_and_previews_do_not_set_the_scored_size(room, quick, tmp_path, monkeypatch):
    frames = read_scene(room).frames
    first_frame = min(frames, key=lambda frame: frame.image_path.name)
    rendered_sizes = []

    def render_tinted_photo(camera):
        rendered_sizes.append(camera.size)
        color = load_view(first_frame, camera.size).image * torch.tensor([0.5, 0.7, 0.9])
        return Rendering(color, torch.ones(camera.size), torch.ones(camera.size))

    scene = Mock(Reconstruction, render=render_tinted_photo, gaussians=Mock(means=torch.zeros(5, 3)))
    monkeypatch.setattr(held_out_photos, "reconstruct", Mock(return_value=scene))
    monkeypatch.setattr(held_out_photos, "PREVIEW_SIZE", 64)
    metrics = evaluate(EvaluationSettings(room, reconstruct="best", hold_out_every=20, **quick), tmp_path)
    assert rendered_sizes == [(96, 128), (48, 64)]
    assert metrics["psnr"] > 80
    assert metrics["ssim"] == pytest.approx(1, abs=1e-4)


def test_tiles_are_weighted_by_their_valid_pixels(tiny_weights, monkeypatch):
    monkeypatch.setattr(held_out_photos, "MAX_TILE_SIZE", 64)
    lpips = Lpips("alex", tiny_weights.alexnet)
    photo, color = torch.rand(2, 64, 192, 3, generator=torch.Generator().manual_seed(0))
    color[:, 64:128] = photo[:, 64:128]
    valid = (torch.arange(192) < 96).expand(64, 192)  # the first tile, half of the second, and none of the third
    target = View(photo, Camera(torch.eye(4), torch.eye(3), (64, 192)), valid)
    first_tile = image_metrics(color[:, :64], photo[:, :64], valid[:, :64], valid[:, :64], lpips)
    expected = {
        "psnr": first_tile["psnr"] + 10 * math.log10(3 / 2),
        "ssim": (2 * first_tile["ssim"] + 1) / 3,
        "lpips": 2 * first_tile["lpips"] / 3,
    }
    assert held_out_photos.compute_tiled_metrics(color, target, lpips) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hold_out_every": 1}, "--hold-out-every must be at least 2, not 1"),
        ({"align": "target"}, "cannot be combined with --align"),
        ({"posed": False}, "cannot be combined with --posed"),
        ({"renders": Path()}, "cannot be combined with --renders"),
    ],
)
def test_conflicting_flags_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        EvaluationSettings(Path(), reconstruct="draft", **options)


def test_unsuitable_data_and_outputs_are_refused(rooms, room, quick, tmp_path):
    write_capture(tmp_path / "pair/transforms.json", read_scene(room).frames[:2])
    with pytest.raises(InputError, match=r"pair has 2 photos\. Holding out 1 leaves 1"):
        evaluate(EvaluationSettings(tmp_path / "pair", reconstruct="draft", **quick), tmp_path / "out")
    with pytest.raises(InputError, match=r"scores one capture, and .* has 3"):
        evaluate(EvaluationSettings(rooms, reconstruct="draft", scenes="all", **quick), tmp_path / "out")
    with pytest.raises(InputError, match="--save-ply"):
        evaluate(EvaluationSettings(room, reconstruct="draft", **quick), tmp_path / "out", save_ply=True)
