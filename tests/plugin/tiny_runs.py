"""Runs of either method that take a fraction of a second, in this process."""

from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import cache
from unittest import mock

import safetensors.torch
import torch
from nerfstudio.scripts.train import main
from nerfstudio.utils import writer

from macsplat_ns.errors import InputError, SampleError
from macsplat_ns.network.weights.trained import DESCRIPTION_KEY, newest_checkpoint, read_checkpoint
from macsplat_ns.objective.total import Objective
from macsplat_ns.plugin.datamanager import sample_seed
from macsplat_ns.plugin.methods import mac_splat, mac_splat_lite
from macsplat_ns.plugin.model import MacSplatModel
from tests.recipe import recipe_tensor, recipe_weights, write_alexnet, write_dinov3, write_head_counts

DEFAULTS = {"mac-splat": mac_splat.config, "mac-splat-lite": mac_splat_lite.config}
NARROWER = {32: 4, 16: 2}  # the heads' widths, which set the size of a checkpoint
shared_objective = cache(Objective)  # building LPIPS takes longer than a run


def write_stand_ins(folder):
    """Frozen weights that are the same with every release of every library, as the stored runs need."""
    weights = recipe_weights()
    for key in filter(lambda key: ".dpt." in key, weights):
        weights[key] = weights[key][tuple(slice(NARROWER.get(side, side)) for side in weights[key].shape)]
    safetensors.torch.save_file(
        {key: weights[key].contiguous().clone() for key in weights}, folder / "splatt3r.safetensors"
    )
    write_head_counts(folder)
    write_alexnet(folder / "alexnet.pth")
    dino = write_dinov3(folder / "dinov3") / "model.safetensors"
    shapes = {key: tensor.shape for key, tensor in safetensors.torch.load_file(dino).items()}
    safetensors.torch.save_file({key: recipe_tensor(key[key.rindex(".") :], shapes[key]) for key in shapes}, dino)


def tiny_config(stand_ins, output, method="mac-splat", pairs=1, **changes):
    """Its run's folder is `output`/rooms/METHOD/run."""
    quiet = {"steps_per_eval_image": 0, "steps_per_eval_all_images": 0, "vis": "tensorboard", "timestamp": "run"}
    config = replace(deepcopy(DEFAULTS[method]), **quiet | {"output_dir": output, "max_num_iterations": 4} | changes)
    config.machine.device_type, config.logging.steps_per_log, config.experiment_name = "cpu", 1, "rooms"
    config.optimizers["network"]["optimizer"].lr = 1e-3
    data, model = config.pipeline.datamanager, config.pipeline.model
    data.data, data.pairs_per_step, data.targets_per_pair = stand_ins / "rooms", pairs, 1
    data.eval_samples_while_training = 3
    start = {"weights": str(stand_ins / "splatt3r.safetensors")} if method == "mac-splat" else {"fresh_head": True}
    sizes = {"image_size": 48, "semantics_size": 32}
    model.network = replace(model.network, semantics=str(stand_ins / "dinov3"), **sizes, **start)
    lpips = {"lpips_network": "alex", "lpips_weights": str(stand_ins / "alexnet.pth"), "lpips_crop": 32}
    model.objective = replace(model.objective, **lpips)
    return config


def train(config):
    """As `ns-train` does, once it has read its flags."""
    with in_this_process():
        main(config)


@contextmanager
def in_this_process():
    try:
        with mock.patch("macsplat_ns.plugin.model.Objective", shared_objective):
            yield
    finally:  # nerfstudio would send the next run's log here too
        for each in writer.EVENT_WRITERS:
            if hasattr(each, "tb_writer"):
                each.tb_writer.close()
        writer.EVENT_WRITERS.clear()
        writer.EVENT_STORAGE.clear()


def resume(folder):
    train(replace(mac_splat.config, load_config=folder / "config.yml"))


def saved(folder):
    return read_checkpoint(newest_checkpoint(folder))


def weights_of(folder):
    return {name: tensor for name, tensor in saved(folder)["pipeline"].items() if name != DESCRIPTION_KEY}


def assert_same_weights(first, second):
    torch.testing.assert_close(weights_of(first), weights_of(second), rtol=0, atol=0)


FAULTS = {
    "cannot be read": lambda losses: fail(SampleError("photo.jpg cannot be read.")),
    "loss is not finite": lambda losses: replace(losses, weighted={"l2": losses.weighted["l2"] * torch.nan}),
    "gradient is not finite": lambda losses: replace(
        losses, weighted={"l2": (0 * sum(losses.weighted.values())).sqrt()}
    ),
}


def fail(error):
    raise error


def without_compiler(*_):
    fail(InputError("nvcc is not on PATH."))


def spoiling(config, faults):
    """Within it, the run's samples of those indices have those faults, on any rank. Each is a function or in FAULTS."""
    by_seed = {sample_seed(config.machine.seed, index): FAULTS.get(fault, fault) for index, fault in faults.items()}
    forward = MacSplatModel.forward

    def spoilt(model, sample):
        return by_seed.get(torch.initial_seed(), lambda losses: losses)(forward(model, sample))

    return mock.patch.object(MacSplatModel, "forward", spoilt)
