"""The guide's example package, installed and used, and training a backbone that is usually frozen."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from nerfstudio.utils.eval_utils import eval_setup

from macsplat_ns.cli import main
from macsplat_ns.data.loading import load_view
from macsplat_ns.data.readers.captures import write_capture
from macsplat_ns.errors import InputError
from macsplat_ns.evaluation.metrics import psnr
from macsplat_ns.evaluation.study.jobs import plan_jobs, read_study
from macsplat_ns.formats.ply import read_ply
from macsplat_ns.network.building import build_network
from macsplat_ns.network.opening import open_network
from macsplat_ns.network.settings import METHODS
from macsplat_ns.objective.settings import ObjectiveSettings
from macsplat_ns.plugin.methods import training_settings
from macsplat_ns.render.renderer import render
from tests.plugin.tiny_runs import tiny_config, train, weights_of

EXAMPLE = Path(__file__).parents[2] / "examples/plane_sweep"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    source = shutil.copytree(EXAMPLE, folder / "source")
    offline = ["--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target", folder / "site", source], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder / "site")
        yield


def config_with(stand_ins, output, method="mac-splat-lite", terms="", steps=2, **network):
    config = tiny_config(stand_ins, output, method, max_num_iterations=steps)
    model = config.pipeline.model
    model.network, model.objective = replace(model.network, **network), replace(model.objective, extra_terms=terms)
    return config


@pytest.fixture(scope="module")
def sweep_run(installed, stand_ins, tmp_path_factory):
    output = tmp_path_factory.mktemp("sweep")
    train(config := config_with(stand_ins, output, terms="solid=0.5", backbone="sweep", image_size=42, context_views=3))
    return config.get_base_dir() / "config.yml"


def test_a_registered_loss_term_is_weighted_into_the_loss(installed, tiny_network, small_sample, make_objective):
    light, heavy = (make_objective(extra_terms=f"solid={weight}")(tiny_network, small_sample) for weight in (1, 3))
    term = heavy.weighted["extra_solid"]
    assert term.requires_grad and term.item() == pytest.approx(3 * light.weighted["extra_solid"].item()) != 0


def test_a_registered_backbone_is_scored_exported_and_viewed(sweep_run, rooms, stand_ins, tiny_weights, tmp_path):
    (tmp_path / "dinov3").symlink_to(stand_ins / "dinov3")
    main(["export-weights", "--load-config", str(sweep_run), "--output", str(tmp_path / "sweep.safetensors")])
    flags = ["--data", str(rooms), "--samples-per-scene", "1", "--lpips-weights", tiny_weights.alexnet]
    main(["evaluate", "--weights", str(tmp_path / "sweep.safetensors"), "--output", str(tmp_path), *flags])
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert (metrics["protocol"]["method"], metrics["protocol"]["context_views"]) == ("sweep", [3])
    assert metrics["matches"] > 0 and metrics["psnr_in_mask"] > 15

    pipeline = eval_setup(sweep_run, test_mode="inference")[1]
    outputs = pipeline.model.get_outputs(pipeline.datamanager.train_dataset.cameras[:1])
    assert outputs["rgb"].shape == (42, 42, 3) and outputs["accumulation"].mean() > 0.9


def test_a_registered_backbone_reconstructs_photos(sweep_run, room_selection, tmp_path):
    write_capture(tmp_path / "room/transforms.json", room_selection.context)
    main(["reconstruct", str(tmp_path / "room"), "--load-config", str(sweep_run), "--output", str(tmp_path / "out")])
    view = load_view(room_selection.context[0], (64, 64))
    assert psnr(render(read_ply(tmp_path / "out/splat.ply"), view.camera).colour, view.image, view.valid) > 20


def test_a_study_checks_the_names_of_extensions_first(installed):
    def plan(**flags):
        flags = {f"pipeline.model.{flag}": value for flag, value in flags.items()}
        return plan_jobs(read_study("ablations", 1, flags, {}), "mac-splat-lite", Path(), training_settings)

    assert plan(**{"network.backbone": "sweep", "network.image-size": 518, "objective.extra-terms": "solid=0.1"})
    with pytest.raises(InputError, match=r"no backbone called 'swep'.*Installed: mast3r, stereo, sweep"):
        plan(**{"network.backbone": "swep"})
    with pytest.raises(InputError, match="no loss term called 'soild'"):
        plan(**{"objective.extra-terms": "soild=1"})


@pytest.mark.parametrize("terms", ["solid", "solid=-1", "solid=nan"])
def test_a_term_needs_a_weight(terms):
    with pytest.raises(InputError, match="NAME=WEIGHT"):
        ObjectiveSettings(extra_terms=terms).check()


def test_mast3r_trains_at_its_own_rate_and_is_saved(stand_ins, tmp_path):
    """AdamW's first step moves a weight by its learning rate. One step of one is already past the drop to a tenth."""
    config = config_with(stand_ins, tmp_path, "mac-splat", steps=1, backbone_lr=1e-4)
    config.optimizers["network"]["optimizer"].weight_decay = 0.0
    start = build_network(config.pipeline.model.network).trained_parameters()
    train(config)
    trained = weights_of(config.get_base_dir())
    for prefix, rate in (("backbone.network.enc_blocks", 1e-5), ("decoder.", 1e-4)):
        steps = [(trained[name] - start[name].detach()).abs().max() for name in start if name.startswith(prefix)]
        assert float(max(steps)) == pytest.approx(rate, rel=0.05)
    reopened = open_network(load_config=config.get_base_dir() / "config.yml").cpu().trained_parameters()
    torch.testing.assert_close({name: value.data for name, value in reopened.items()}, trained, rtol=0, atol=0)


def test_stereo_has_nothing_to_unfreeze():
    with pytest.raises(InputError, match="no weights to train"):
        build_network(replace(METHODS["mac-splat-lite"], fusion=False, backbone_lr=1e-6))
