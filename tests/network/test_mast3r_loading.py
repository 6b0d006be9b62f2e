import argparse
import json
import math

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file

from macsplat_ns.errors import InputError
from macsplat_ns.geometry.cameras import Camera, pinhole
from macsplat_ns.network.backbone import ViewGeometry
from macsplat_ns.network.mast3r import loading
from macsplat_ns.network.mast3r.loading import canonical_tensors, load_mast3r
from macsplat_ns.network.weights.files import read_tensors
from tests.recipe import GOLDENS, recipe_tensor, recipe_weights, write_head_counts, write_splatt3r

LAST_LAYER = "downstream_head2.gaussian_dpt.dpt.head.4"


@pytest.fixture
def weights():
    return recipe_weights()


@pytest.fixture
def load(tmp_path):
    def save_and_load(weights, sh_degree=0, fresh_head=False):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.pth"
        torch.save(weights, path)
        return load_mast3r(str(path), sh_degree, fresh_head)

    write_head_counts(tmp_path)
    return save_and_load


def without(weights, fragment):
    return {key: tensor for key, tensor in weights.items() if fragment not in key}


def decode(decoder):
    generator = torch.Generator().manual_seed(0)
    hooks = tuple(torch.randn(2, 3, width, generator=generator) for width in (64, 48, 48, 48))
    camera = Camera(torch.eye(4), pinhole(40.0, 40.0, 24.0, 16.0), (32, 48))
    return decoder(1, ViewGeometry(torch.zeros(32, 48, 3), torch.ones(32, 48), camera, hooks))


def assert_holds_recipe(backbone):
    for key, tensor in backbone.network.state_dict().items():
        assert torch.equal(tensor, recipe_tensor(key, tensor.shape)), key


@pytest.mark.golden
@pytest.mark.parametrize("name", ["mast3r_container.pth", "lightning_container.ckpt"])
def test_the_published_pickle_structures_are_read(name):
    tensors = canonical_tensors(read_tensors(GOLDENS / name))
    assert set(tensors) == {"enc_norm.weight", "enc_norm.bias", "downstream_head1.dpt.scratch.layer1_rn.weight"}
    for key, tensor in tensors.items():
        assert torch.equal(tensor, recipe_tensor(key, tensor.shape))


@pytest.mark.parametrize("by_folder", [False, True])
@pytest.mark.parametrize("name", ["model.safetensors", "mast3r.pth", "splatt3r.ckpt"])
def test_each_container_gives_the_same_backbone(name, by_folder, weights, tmp_path):
    path, mast3r = tmp_path / name, without(weights, "gaussian_dpt")
    write_head_counts(tmp_path)
    if path.suffix == ".safetensors":
        save_file(without(mast3r, ".layer_rn."), path)
    elif path.suffix == ".pth":
        torch.save({"model": mast3r, "args": argparse.Namespace(model="Network()")}, path)
    else:
        write_splatt3r(path)
    backbone, decoder = load_mast3r(str(tmp_path if by_folder else path), 0, fresh_head=False)
    assert_holds_recipe(backbone)
    assert not any(parameter.requires_grad for parameter in backbone.parameters())
    assert all(parameter.requires_grad for parameter in decoder.parameters())


def test_the_alias_alone_is_enough(weights, load):
    for number in range(1, 5):
        weights = without(weights, f"layer{number}_rn")
    assert_holds_recipe(load(weights)[0])


@pytest.mark.parametrize(("name", "has_head"), [("manifest_mast3r.json", False), ("manifest_splatt3r.json", True)])
def test_the_published_keys_and_shapes_fit(name, has_head, monkeypatch):
    shapes = json.loads((GOLDENS / name).read_text())["keys"]
    hollow = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
    monkeypatch.setattr(loading, "read_tensors", lambda path: hollow)
    backbone, decoder = load_mast3r(str(GOLDENS / name), 0, fresh_head=False)
    assert (backbone.token_width, backbone.network.sizes.encoder_heads) == (768, 16)
    assert {parameter.is_meta for parameter in decoder.parameters()} == {has_head}


@pytest.mark.parametrize(
    "key",
    [
        "enc_norm.weight",
        "dec_blocks2.9.norm_y.bias",
        "downstream_head1.dpt.scratch.refinenet3.resConfUnit1.conv1.bias",
        f"{LAST_LAYER}.weight",
    ],
)
def test_a_missing_key_is_named(key, weights, load):
    del weights[key]
    with pytest.raises(InputError, match=f"1 missing: {key}"):
        load(weights)


@pytest.mark.parametrize("key", ["prediction_head.weight", "downstream_head1.gaussian_dpt.dpt.extra"])
def test_an_extra_key_is_named(key, weights, load):
    with pytest.raises(InputError, match=f"1 unexpected: {key}"):
        load(weights | {key: torch.ones(1)})


@pytest.mark.parametrize("key", ["decoder_embed.bias", f"{LAST_LAYER}.bias"])
def test_a_wrong_shape_is_named(key, weights, load):
    with pytest.raises(InputError, match=rf"wrong shape: {key} is \(15,\)"):
        load(weights | {key: torch.ones(15)})


def test_a_head_for_one_view_only_is_not_replaced_by_a_fresh_one(weights, load):
    with pytest.raises(InputError, match=r"missing: downstream_head2\.gaussian_dpt"):
        load(without(weights, "head2.gaussian_dpt"))


def test_an_unpublished_size_needs_its_head_counts(tmp_path):
    path = write_splatt3r(tmp_path / "tiny.ckpt")
    (tmp_path / "config.json").unlink()
    with pytest.raises(InputError, match=r"config\.json.*enc_num_heads"):
        load_mast3r(str(path), 0, fresh_head=False)


def test_a_folder_of_several_checkpoints_is_ambiguous(tmp_path):
    (tmp_path / "a.ckpt").touch()
    (tmp_path / "b.pth").touch()
    with pytest.raises(InputError, match=r"a\.ckpt, b\.pth"):
        load_mast3r(str(tmp_path), 0, fresh_head=False)


@pytest.mark.parametrize(
    ("source", "filename"),
    [
        ("brandonsmart/splatt3r_v1.0", "epoch=19-step=1200.ckpt"),
        ("naver/MASt3R_ViTLarge_BaseDecoder_512_catmlpdpt_metric", "model.safetensors"),
    ],
)
def test_weights_that_the_hub_refuses_are_an_error(source, filename, monkeypatch):
    def refuse(*args, **kwargs):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *args: None)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", refuse)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(InputError, match=f"(?s){filename}.*--pipeline.model.network.weights.*mac-splat-lite"):
        load_mast3r(source, 0, fresh_head=False)


@pytest.mark.parametrize("file_has_head", [False, True])
def test_a_fresh_head_starts_as_splatt3rs(file_has_head, weights, load):
    _, decoder = load(weights if file_has_head else without(weights, "gaussian_dpt"), fresh_head=file_has_head)
    raw = decode(decoder)
    assert (raw.log_scales + 7).abs().max() < 1e-3
    assert (raw.offsets - 0.001).abs().max() < 1e-3
    layer = decoder.dpts[1].head[4]
    assert layer.bias[6:].tolist() == [0] * 7 + [-2]
    assert 0.8 < layer.weight[6:10].abs().max() / math.sqrt(6 / (16 + 4)) <= 1


def test_a_higher_sh_degree_starts_with_the_same_gaussians(weights, load):
    plain, wider = (decode(load(weights, sh_degree)[1]) for sh_degree in (0, 2))
    assert wider.sh_residual.shape == (32, 48, 9, 3)
    assert (wider.sh_residual[:, :, 1:] == 0).all()
    torch.testing.assert_close(wider.sh_residual[:, :, :1], plain.sh_residual)
    for name in ("offsets", "log_scales", "quats", "opacity_logits"):
        torch.testing.assert_close(getattr(wider, name), getattr(plain, name))


def test_a_lower_sh_degree_keeps_the_first_coefficients(weights, load):
    weights |= {f"{LAST_LAYER}.weight": torch.randn(23, 16, 1, 1), f"{LAST_LAYER}.bias": torch.randn(23)}
    narrower, stored = (decode(load(weights, sh_degree)[1]) for sh_degree in (0, 1))
    torch.testing.assert_close(narrower.sh_residual, stored.sh_residual[:, :, :1], atol=1e-4, rtol=1e-4)
