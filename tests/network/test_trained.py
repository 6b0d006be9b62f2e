import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from macsplat_ns.errors import InputError
from macsplat_ns.network.building import build_network
from macsplat_ns.network.opening import open_network
from macsplat_ns.network.settings import METHODS
from macsplat_ns.network.weights.trained import DESCRIPTION_KEY, TrainedWeights


def test_untrained_fusion_changes_nothing(tiny_network, small_sample):
    prediction = tiny_network(small_sample.context)
    assert torch.equal(prediction.fused_geometry[0].features[-1], prediction.geometry[0].features[-1])


def link_frozen_weights(tiny_weights, folder):
    for path in (*Path(tiny_weights.splatt3r).parent.iterdir(), Path(tiny_weights.dinov3)):
        (folder / path.name).symlink_to(path)


def test_a_weight_file_restores_the_network_without_holding_frozen_weights(
    tiny_network, tiny_weights, small_sample, tmp_path
):
    link_frozen_weights(tiny_weights, tmp_path)
    for parameter in tiny_network.trained_parameters().values():
        parameter.data += 0.01 * torch.randn_like(parameter)
    TrainedWeights.of(tiny_network).save(path := tmp_path / "trained.safetensors")
    mender = {"mender"} if tiny_network.settings.backbone == "stereo" else set()
    assert {name.split(".")[0] for name in TrainedWeights.read(path).tensors} == {"decoder", "fusion", *mender}
    restored = open_network("mac-splat", weights=path).cpu()
    before, after = (network(small_sample.context).gaussians_world() for network in (tiny_network, restored))
    torch.testing.assert_close(after.tensors(), before.tensors())


def test_other_frozen_weights_are_refused(tiny_network):
    trained = TrainedWeights.of(tiny_network)
    next(tiny_network.semantics.parameters()).data += 1e-3
    with pytest.raises(InputError, match=r"trained with the semantics weights in .*dinov3"):
        trained.load_into(tiny_network, "the run")


def test_missing_tensors_and_newer_formats_are_refused(tiny_network):
    state = TrainedWeights.of(tiny_network).to_state()
    del state["fusion.project.bias"]
    with pytest.raises(InputError, match=r"1 missing: fusion\.project\.bias"):
        TrainedWeights.from_state(state, "the run").load_into(tiny_network, "the run")
    with pytest.raises(InputError, match="newer"):
        TrainedWeights.from_state({DESCRIPTION_KEY: json.dumps({"version": 2})}, "the run")


def test_the_shipped_weights_serve_without_fusion_but_not_at_another_sh_degree():
    settings = replace(METHODS["mac-splat-lite"], fusion=False)
    assert build_network(settings).decoder.out.weight.any()
    with pytest.raises(InputError, match="fresh-head True"):
        build_network(replace(settings, sh_degree=1))


@pytest.mark.parametrize("description", ["{", "[]", '{"version": 1, "frozen": {}, "settings": {"unheard_of": 1}}'])
def test_a_description_that_cannot_be_understood_is_named(description):
    with pytest.raises(InputError, match="the run is damaged"):
        TrainedWeights.from_state({DESCRIPTION_KEY: description}, "the run")


def test_frozen_weights_that_have_left_their_place_are_found_beside_the_file(tiny_network, tiny_weights, tmp_path):
    """Files from release 0.1.0 hold absolute paths."""
    trained = TrainedWeights.of(tiny_network).needing("/gone/splatt3r", "/gone/dinov3")
    path = tmp_path / "a.safetensors"
    save_file(trained.tensors, path, {DESCRIPTION_KEY: trained.to_state()[DESCRIPTION_KEY]})
    with pytest.raises(InputError, match=r"/gone/\w+ does not exist"):
        open_network(weights=path)
    (tmp_path / "splatt3r").symlink_to(Path(tiny_weights.splatt3r).parent)
    (tmp_path / "dinov3").symlink_to(tiny_weights.dinov3)
    assert open_network(weights=path).settings.semantics == str(tmp_path / "dinov3")


def test_a_weight_file_names_none_of_its_makers_folders(tiny_network, tiny_weights, tmp_path, monkeypatch):
    TrainedWeights.of(tiny_network).save(path := tmp_path / "shared.safetensors")
    assert Path(tiny_weights.dinov3).parent.name.encode() not in path.read_bytes()
    monkeypatch.chdir(Path(tiny_weights.dinov3).parent)  # they are sought beside the file, and not here
    with pytest.raises(InputError, match=r"shared\.safetensors needs frozen weights.*link (tiny\.ckpt|dinov3) into"):
        open_network(weights=path)
    link_frozen_weights(tiny_weights, tmp_path)
    assert open_network(weights=path).settings.semantics == str(tmp_path / "dinov3")


def test_a_checkpoint_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    (tmp_path / "config.yml").touch()
    torch.save({"pipeline": Trap()}, tmp_path / "step-000000001.ckpt")
    with pytest.raises(InputError, match="Cannot read"):
        TrainedWeights.of_run(tmp_path / "config.yml")
    assert not (tmp_path / "sprung").exists()
