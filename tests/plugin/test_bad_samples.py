import shutil
from dataclasses import replace

import pytest
import torch

from macsplat_ns.data.datasets import read_splits
from macsplat_ns.data.readers.captures import write_capture
from macsplat_ns.data.sampling import Sampler
from macsplat_ns.network.building import build_network
from macsplat_ns.plugin import gradients
from tests.plugin.tiny_runs import (
    FAULTS,
    assert_same_weights,
    saved,
    spoiling,
    tiny_config,
    train,
    weights_of,
    without_compiler,
)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_sample_is_counted_and_leaves_the_weights_untouched(fault, stand_ins, tmp_path):
    """After a good step, so that momentum and weight decay would show."""
    config = tiny_config(stand_ins, tmp_path, max_num_iterations=3, steps_per_save=1, save_only_latest_checkpoint=False)
    with spoiling(config, {2: fault}):
        train(config)
    before, after = (torch.load(path) for path in sorted(config.get_checkpoint_dir().iterdir()))
    assert (before["skipped"], after["skipped"]) == (0, 1)
    assert all(
        torch.equal(before["pipeline"][name], value) for name, value in weights_of(config.get_base_dir()).items()
    )
    assert (log := (config.get_base_dir() / "skipped.txt").read_text()).startswith("Step 2: ") and fault in log


def test_a_step_is_the_mean_over_its_good_samples(stand_ins, tmp_path):
    train(alone := tiny_config(stand_ins, tmp_path / "alone", max_num_iterations=1))
    with spoiling(config := tiny_config(stand_ins, tmp_path, pairs=2, max_num_iterations=1), {1: "loss is not finite"}):
        train(config)
    assert_same_weights(config.get_base_dir(), alone.get_base_dir())
    start = build_network(config.pipeline.model.network).trained_parameters()
    assert not any(
        torch.equal(start[name], value)
        for name, value in weights_of(config.get_base_dir()).items()
        if name.startswith("decoder")
    )


def test_a_run_that_keeps_skipping_stops_and_says_why(stand_ins, tmp_path, monkeypatch):
    monkeypatch.setattr(gradients, "MOST_IN_A_ROW", 3)
    config = tiny_config(stand_ins, tmp_path)
    stopping = pytest.raises(SystemExit, match=r"(?s)3 samples in a row .* photo.jpg cannot be read")
    with spoiling(config, dict.fromkeys(range(3), "cannot be read")), stopping:
        train(config)


def with_objective(config, **changes):
    config.pipeline.model.objective = replace(config.pipeline.model.objective, **changes)
    return config


@pytest.mark.parametrize("method", ["mac-splat", "mac-splat-lite"])
def test_pairs_with_no_matches_train_as_they_would_without_mac(method, stand_ins, tmp_path):
    unmatched, ablated = (tiny_config(stand_ins, tmp_path / name, method, max_num_iterations=2) for name in "ab")
    train(with_objective(unmatched, match_threshold=1e30))
    train(with_objective(ablated, mac_weight=0.0))
    assert saved(unmatched.get_base_dir())["skipped"] == 0
    assert_same_weights(unmatched.get_base_dir(), ablated.get_base_dir())


def test_a_pair_that_the_network_refuses_is_skipped(stand_ins, tmp_path, monkeypatch):
    monkeypatch.setattr("macsplat_ns.network.mac_splat.baseline", lambda *_: 0.0)
    monkeypatch.setattr("macsplat_ns.data.scenes.Scene.trust_metres", False)
    train(config := tiny_config(stand_ins, tmp_path, max_num_iterations=1))
    assert "in the same place" in (config.get_base_dir() / "skipped.txt").read_text()


@pytest.mark.parametrize("evaluation", [None, "steps_per_eval_image", "steps_per_eval_all_images"])
def test_a_broken_machine_stops_the_run_at_once_and_no_sample_is_blamed(evaluation, stand_ins, tmp_path, monkeypatch):
    config = tiny_config(stand_ins, tmp_path, max_num_iterations=2, **({evaluation: 1} if evaluation else {}))
    broken = "evaluation.scoring.Scorer.scores" if evaluation else "network.prediction.render"
    monkeypatch.setattr(f"macsplat_ns.{broken}", without_compiler)
    with pytest.raises(SystemExit, match=r"^Error: nvcc is not on PATH"):
        train(config)
    assert not (config.get_base_dir() / "skipped.txt").exists()


@pytest.mark.parametrize("with_depth", ["no scene", "held-out scenes", "one training scene"])
def test_the_correspondence_loss_needs_depth_to_train_on(with_depth, stand_ins, rooms, tmp_path):
    def write(names):
        for source in (*original.training, *original.held_out):
            frames = [each if source.name in names else replace(each, depth_path=None) for each in source.scene.frames]
            write_capture(tmp_path / "captures" / source.name / "transforms.json", frames)

    original = read_splits(rooms)
    write([])
    splits = read_splits(tmp_path / "captures")
    chosen = {"no scene": (), "held-out scenes": splits.held_out, "one training scene": splits.training[-1:]}
    write([source.name for source in chosen[with_depth]])
    config = with_objective(tiny_config(stand_ins, tmp_path, max_num_iterations=1), correspondence_weight=0.1)
    config.pipeline.datamanager.data = tmp_path / "captures"
    if with_depth == "one training scene":
        train(config)
    else:
        with pytest.raises(SystemExit, match=r"needs true depth.*captures.*correspondence-weight"):
            train(config)
    assert config.get_checkpoint_dir().exists() == (with_depth == "one training scene")


def test_corrupt_photos_stop_neither_training_nor_evaluation_nor_the_preview(stand_ins, rooms, tmp_path):
    config = tiny_config(stand_ins, tmp_path, steps_per_eval_image=3, steps_per_eval_all_images=3)
    data = config.pipeline.datamanager
    data.data = shutil.copytree(rooms, tmp_path / "damaged")
    sampler = Sampler(read_splits(data.data), data.overlap, 1)
    first_preview = sampler.previews(sampler.scene_names[0])[0]
    spoilt = [each.context[0] for each in (sampler.training(42, 1), sampler.evaluation(1)[0], first_preview)]
    for frame in spoilt:
        frame.image_path.write_bytes(frame.image_path.read_bytes()[:300])
    train(config)
    log = (config.get_base_dir() / "skipped.txt").read_text()
    assert str(spoilt[0].image_path) in log and f"Step 3: Evaluation: {spoilt[1].image_path}" in log
    assert saved(config.get_base_dir())["step"] == 3
