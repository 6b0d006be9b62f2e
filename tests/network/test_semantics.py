import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from macsplat_ns.errors import InputError
from macsplat_ns.network.semantics import load_semantics
from tests.recipe import write_dinov3


@pytest.fixture
def dinov3(tmp_path):
    return write_dinov3(tmp_path / "dinov3")


@pytest.fixture
def current_timm():
    if "MACSPLAT_CURRENT_TIMM" not in os.environ:
        pytest.skip("MACSPLAT_CURRENT_TIMM does not name a folder made by `pip install --no-deps --target FOLDER timm`")
    return os.environ["MACSPLAT_CURRENT_TIMM"]


def test_dinov2_features_follow_the_content():
    semantics = load_semantics("facebook/dinov2-small", 112)
    image = torch.full((168, 224, 3), 0.5)
    image[:, 112:] = torch.rand(168, 112, 3)
    features = F.normalize(semantics(image), dim=-1)
    assert (*features.shape, semantics.width) == (6, 8, 384, 384)
    plain, noisy = features[:, :3].flatten(0, 1), features[:, 5:].flatten(0, 1)
    assert min((plain @ plain.T).mean(), (noisy @ noisy.T).mean()) > (plain @ noisy.T).mean() + 0.1


@pytest.mark.parametrize("name", ["", "model.safetensors"], ids=["folder", "file"])
def test_dinov3_gives_the_patch_tokens_of_transformers_and_prints_nothing(name, dinov3, capfd):
    from transformers import AutoModel

    image = torch.rand(32, 48, 3)
    pixels = (image - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    tokens = AutoModel.from_pretrained(dinov3)(pixels.permute(2, 0, 1)[None]).last_hidden_state
    capfd.readouterr()
    semantics = load_semantics(str(dinov3 / name), 48)
    torch.testing.assert_close(semantics(image), tokens[0, 5:].view(2, 3, 64))
    assert capfd.readouterr() == ("", "")


def test_training_mode_changes_nothing(dinov3):
    semantics, image = load_semantics(str(dinov3), 64), torch.rand(64, 64, 3)
    before = semantics.compute(image)  # a call would return what it remembers
    torch.nn.Sequential(semantics).train()
    assert torch.equal(semantics.compute(image), before)
    assert not any(parameter.requires_grad for parameter in semantics.parameters())
    torch.nn.Module.train(semantics)
    assert not torch.equal(semantics.compute(image), before), "this DINO must be random in training mode"


@pytest.mark.parametrize(("size", "grid"), [((512, 512), (16, 16)), ((100, 70), (16, 11)), ((8, 900), (1, 16))])
def test_the_grid_keeps_the_images_shape(size, grid, dinov3):
    assert load_semantics(str(dinov3), 256)(torch.rand(*size, 3)).shape == (*grid, 64)


def test_shrinking_is_antialiased(dinov3):
    semantics, stripes = load_semantics(str(dinov3), 32), torch.zeros(96, 96, 3)
    stripes[:, ::2] = 1
    grey, black = semantics(torch.full_like(stripes, 0.5)), semantics(torch.zeros_like(stripes))
    assert (semantics(stripes) - grey).norm() < 0.3 * (black - grey).norm()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("norm.bias"), "1 missing: norm.bias"),
        (lambda tensors: tensors.update(extra=torch.ones(1)), "1 unexpected: extra"),
        (lambda tensors: tensors.update({"norm.bias": torch.ones(3)}), r"norm.bias is \(3,\), not \(64,\)"),
        (lambda tensors: tensors.pop("embeddings.cls_token"), "not a DINO that --pipeline.model.network.semantics"),
    ],
)
def test_weights_load_strictly(change, message, dinov3):
    tensors = load_file(dinov3 / "model.safetensors")
    change(tensors)
    save_file(tensors, dinov3 / "changed.safetensors")
    with pytest.raises(InputError, match=message):
        load_semantics(str(dinov3 / "changed.safetensors"), 64)


@pytest.mark.parametrize("config", [None, "{", '{"model_type": "vit"}'])
def test_a_missing_or_wrong_config_is_named(config, dinov3):
    (dinov3 / "config.json").unlink()
    if config is not None:
        (dinov3 / "config.json").write_text(config)
    with pytest.raises(InputError, match=r"config\.json"):
        load_semantics(str(dinov3), 64)


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [
        ("vit_large_patch16_dinov3.lvd1689m", {}),
        ("vit_small_plus_patch16_dinov3_qkvb.lvd1689m", {"depth": 2}),  # with biases and a gated MLP
    ],
)
def test_timms_weights_give_timms_features(architecture, overrides, current_timm, tmp_path):
    script = Path(__file__).with_name("timm_reference.py")
    command = [sys.executable, script, tmp_path, architecture, json.dumps(overrides)]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": current_timm}, check=True)
    image, expected = torch.load(tmp_path / "expected.pt")
    error = (load_semantics(str(tmp_path), 96)(image) - expected).abs().max() / expected.abs().max()
    (tmp_path / "model.safetensors").unlink()
    print(f"error: {error:.1e}")
    assert error < 1e-4
