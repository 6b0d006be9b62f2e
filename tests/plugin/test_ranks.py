"""Two ranks over gloo. nerfstudio's launcher insists on CUDA, so this starts the processes and calls its loop."""

import json
import multiprocessing
import os
import signal
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from macsplat_ns.plugin import loop, pipeline
from macsplat_ns.plugin.methods import training_settings
from macsplat_ns.render import gsplat_build
from tests.plugin.tiny_runs import (
    assert_same_weights,
    in_this_process,
    saved,
    spoiling,
    tiny_config,
    train,
    weights_of,
    without_compiler,
)

# Four samples a step, and rank 1 has the last two. They spoil its last, then both of rank 0's, then a whole step.
SPOILT = {3: "cannot be read", 4: "cannot be read", 5: "loss is not finite", 10: "gradient is not finite"}
EVALUATION = {"steps_per_eval_all_images": 3, "steps_per_eval_image": 3}


def run_rank(rank, folder, configs):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    dist.init_process_group("gloo", f"file://{folder}/meeting", timedelta(minutes=3), world_size=2, rank=rank)
    torch.set_num_threads(1)
    report = {}
    for name, config in configs.items():
        torch.manual_seed(config.machine.seed + rank)
        trainer = config.setup(local_rank=rank, world_size=2)
        gathering = mock.patch.object(pipeline, "gather", wraps=pipeline.gather)
        faults = {1: without_compiler} if name == "broken" else SPOILT
        with in_this_process(), spoiling(config, faults), gathering as gather:
            trainer.setup()
            if name == "signalled" and rank == 1:
                trainer.eval_iteration = lambda step: signal.raise_signal(signal.SIGTERM)
            if name == "unwritable" and rank == 0:
                trainer.checkpoint_dir.touch()
            if name == "paused":
                report[name] = pause_for_three_beats(trainer, rank)
                continue
            try:
                trainer.train()
                report[name] = len(gather.call_args.args[0])
                torch.save(trainer.pipeline.state_dict(), folder / f"weights{rank}.pt")
            except SystemExit as ending:
                report[name] = ending.code
    (folder / f"report{rank}.json").write_text(json.dumps(report))


def pause_for_three_beats(trainer, rank):
    """As the viewer does, on the first rank alone. Returns the steps that were done at each beat."""

    def beat(_):
        steps.append(trainer.step + 1)
        if len(steps) == 3:
            trainer.training_state = "training"

    steps, trainer.training_state = [], "paused" if rank == 0 else "training"
    with mock.patch.object(loop, "time", mock.Mock(sleep=beat)):
        trainer.train()
    return [*steps, trainer.step + 1]


@pytest.fixture(scope="module")
def ranks(stand_ins, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    configs = {
        "whole": tiny_config(stand_ins, folder, pairs=2, timestamp="whole", **EVALUATION),
        "signalled": tiny_config(stand_ins, folder, timestamp="signalled"),
        "unwritable": tiny_config(stand_ins, folder, timestamp="unwritable", max_num_iterations=1),
        "broken": tiny_config(stand_ins, folder, timestamp="broken"),
        "paused": tiny_config(stand_ins, folder, timestamp="paused", max_num_iterations=1),
    }
    for config in configs.values():
        config.save_config()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.plugin.test_ranks", "transformers.models.dinov3_vit.modeling_dinov3_vit"])
    processes = [context.Process(target=run_rank, args=(rank, folder, configs), daemon=True) for rank in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(600)
    assert [process.exitcode for process in processes] == [0, 0]
    return folder


def reports(folder, name):
    return [json.loads((folder / f"report{rank}.json").read_text())[name] for rank in range(2)]


def logged(folder, tag):
    return [event.value for event in EventAccumulator(str(folder)).Reload().Scalars(tag)]


def test_two_ranks_equal_each_other_and_one_rank_with_twice_the_batch(ranks, stand_ins, tmp_path):
    with spoiling(config := tiny_config(stand_ins, tmp_path, pairs=4, **EVALUATION), SPOILT):
        train(config)
    one, two = config.get_base_dir(), ranks / "rooms/mac-splat/whole"
    first, second = (torch.load(ranks / f"weights{rank}.pt") for rank in range(2))
    assert all(torch.equal(first[name], second[name]) for name in weights_of(two))
    torch.testing.assert_close(weights_of(two), weights_of(one), rtol=0, atol=2e-6)
    assert saved(two)["skipped"] == saved(one)["skipped"] == len(SPOILT)
    assert reports(ranks, "whole") == [2, 1]  # of the three held-out samples
    for tag in ("Train Loss", "Eval Images Metrics Dict (all images)/psnr"):
        assert logged(two, tag) == pytest.approx(logged(one, tag), rel=1e-4)


def test_a_signal_to_one_rank_saves_and_stops_both(ranks):
    assert reports(ranks, "signalled") == [143, 143] and saved(ranks / "rooms/mac-splat/signalled")["step"] == 0


def test_a_pause_keeps_the_other_rank_in_step_and_out_of_a_wait_that_times_out(ranks):
    assert reports(ranks, "paused") == [[0, 0, 0, 1]] * 2


def test_a_failed_save_stops_both(ranks):
    first, second = reports(ranks, "unwritable")
    assert "Cannot write" in first and second == 1


def test_a_broken_machine_under_the_second_rank_stops_both_and_the_first_says_why(ranks):
    first, second = reports(ranks, "broken")
    assert first.startswith("Error: nvcc") and second == 1


def test_accumulation_gives_the_update_of_a_larger_batch(stand_ins, tmp_path):
    flag = "gradient-accumulation-steps.network"
    assert training_settings("mac-splat", {flag: 2})[flag] == 2
    train(larger := tiny_config(stand_ins, tmp_path / "a", pairs=2, max_num_iterations=2))
    train(config := tiny_config(stand_ins, tmp_path, gradient_accumulation_steps={"network": 2}, max_num_iterations=2))
    assert_same_weights(config.get_base_dir(), larger.get_base_dir())


def test_ranks_without_gpus_are_refused_before_nerfstudio_asserts(stand_ins, tmp_path):
    config = tiny_config(stand_ins, tmp_path)
    config.machine.num_devices = torch.cuda.device_count() + 2
    with pytest.raises(SystemExit, match="needs a GPU for each"):
        train(config)


def test_a_gpu_that_cannot_render_is_refused_before_the_run_has_a_folder(stand_ins, tmp_path, monkeypatch):
    monkeypatch.setattr("macsplat_ns.plugin.trainer.choose_device", torch.device)
    monkeypatch.setattr(gsplat_build, "load_gsplat", lambda device, retry: without_compiler())
    config = tiny_config(stand_ins, tmp_path)
    config.machine.device_type = "cuda"
    with pytest.raises(SystemExit, match=r"nvcc.*\n.*--machine.device-type cpu"):
        train(config)
    assert not any(tmp_path.iterdir())
