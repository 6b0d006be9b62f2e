"""Our network against recorded outputs of the authors' code."""

import math
import zlib

import pytest
import roma
import torch

from macsplat_ns.geometry.cameras import Camera, pinhole
from macsplat_ns.geometry.views import View
from macsplat_ns.network.gaussian_head import activate_offsets, place_gaussians
from macsplat_ns.network.mast3r.backbone import activate_descriptors, activate_points
from macsplat_ns.network.mast3r.blocks import grid_rope
from macsplat_ns.network.mast3r.gaussian_decoder import split_channels
from macsplat_ns.network.mast3r.loading import load_mast3r
from tests.recipe import DEVICES, GOLDENS, RECIPE, manifest, read_golden, recipe_weights, write_splatt3r

pytestmark = pytest.mark.golden

TOLERANCE = 1e-4


@pytest.fixture(params=DEVICES)
def device(request):
    """With TF32 off, which PyTorch allows by default in convolutions but not in matrix products."""
    allowed, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    yield request.param
    torch.backends.cudnn.allow_tf32 = allowed


@pytest.fixture(scope="module")
def tiny_checkpoint(tmp_path_factory):
    return write_splatt3r(tmp_path_factory.mktemp("tiny") / "splatt3r.ckpt")


@pytest.fixture(scope="module")
def full_checkpoint(test_data, tmp_path_factory):
    path = write_splatt3r(tmp_path_factory.mktemp("full") / "splatt3r.ckpt", "full")
    yield path
    path.unlink()


def photo_view(pixels):
    height, width, _ = pixels.shape
    camera = Camera(torch.eye(4), pinhole(60.0, 60.0, width / 2, height / 2), (height, width))
    return View(pixels / 255, camera, torch.ones(height, width, dtype=torch.bool)).to(pixels.device)


def authors_arrays(points, confidence, descriptors, gaussians):
    """Our final outputs under the authors' names and in their layouts."""
    xyzw = gaussians.quats.roll(-1, -1)
    # The authors' matrix for a zero quaternion is the identity.
    is_zero = (xyzw == 0).all(-1, keepdim=True)
    axes = roma.unitquat_to_rotmat(xyzw.where(~is_zero, xyzw.new_tensor([0, 0, 0, 1]))) * gaussians.scales[..., None, :]
    return {
        "pts3d": points,
        "conf": 1 + confidence,
        "desc": descriptors.vectors,
        "desc_conf": descriptors.confidence,
        "desc_conf_splatt3r": 1 + descriptors.confidence,
        "means": gaussians.means,
        "scales": gaussians.scales,
        "rotations": xyzw,
        "opacities": gaussians.opacities[..., None],
        "sh": gaussians.sh.mT,
        "covariances": axes @ axes.mT,
    }


def record(module):
    """A list that gathers the module's outputs."""
    outputs = []
    module.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    return outputs


@torch.no_grad()
def errors_against(golden, checkpoint, device):
    """The relative error in every array of a network golden."""
    backbone, decoder = (module.to(device) for module in load_mast3r(str(checkpoint), 0, fresh_head=False))
    network = backbone.network
    embedded, first_block = record(network.patch_embed["proj"]), record(network.enc_blocks[0])
    first_decoded = record(network.dec_blocks[0]), record(network.dec_blocks2[0])
    views = photo_view(golden["v1.image"]), photo_view(golden["v2.image"])

    errors = {}
    for index, geometry in enumerate(backbone(views)):
        prefix, hooks = f"v{index + 1}.", geometry.features
        gaussians = place_gaussians(decoder(index, geometry), geometry.points_ref, views[index].image, math.inf)
        maps = authors_arrays(geometry.points_ref, geometry.confidence, backbone.describe(index, geometry), gaussians)
        maps["dpt_raw"] = network.raw_points(index, hooks)
        maps["desc_raw"] = network.raw_descriptors(index, hooks)
        maps["gauss_raw"] = decoder.dpts[index](hooks)
        ours = {name: values.flatten(0, 1)[golden[prefix + "pix"]] for name, values in maps.items()}
        for name, grid in zip(("enc_out", "dec_5", "dec_7", "dec_10"), hooks, strict=True):
            ours[name] = grid.flatten(0, 1)
        ours["patch_embed"] = [grid for batch in embedded for grid in batch][index].flatten(1).T
        ours["enc_block_1"] = [tokens for batch in first_block for tokens in batch][index]
        ours["dec_1"] = first_decoded[index][0][0]
        for key, expected in golden.items():
            if key.startswith(prefix) and not key.endswith((".image", ".pix")):
                actual = ours[key.removeprefix(prefix)]
                assert actual.shape == expected.shape, key
                errors[key] = float((actual - expected).abs().max() / expected.abs().max())
    return errors


def assert_within_tolerance(errors):
    print(f"worst: {max(errors, key=errors.get)} {max(errors.values()):.1e}")
    assert {key: error for key, error in errors.items() if not error <= TOLERANCE} == {}


def test_the_recipe_gives_the_recorded_bytes():
    weights, checksum = recipe_weights(), 0
    for key in sorted(weights.keys() - manifest("tiny")["aliases"].keys()):
        checksum = zlib.crc32(weights[key].numpy().tobytes(), checksum)
    assert checksum == RECIPE["crc32_all_tiny"]
    for key, check in RECIPE["checks_tiny"].items():
        assert zlib.crc32(weights[key].numpy().tobytes()) == check["crc32"], key


@pytest.mark.parametrize("case", ["landscape", "portrait", "square", "mixed"])
def test_tiny_network(case, tiny_checkpoint, device):
    golden = read_golden(GOLDENS / f"tiny_{case}.npz", device)
    assert_within_tolerance(errors_against(golden, tiny_checkpoint, device))


def test_full_size_network(test_data, full_checkpoint, device):
    golden = read_golden(test_data / "mast3r" / "full_96x128.npz", device)
    assert_within_tolerance(errors_against(golden, full_checkpoint, device))


def test_rope(device):
    golden = read_golden(GOLDENS / "ops.npz", device)
    rows, columns = golden["rope.pos"].long().T
    grid = torch.zeros(2, 32 * 32, 64, device=device)
    for token, place in enumerate(32 * rows + columns):
        grid[:, place] = golden["rope.x"][:, token]
        rotated = grid_rope(32, 32, 64, grid.device).rotate(grid)[:, place]
        assert (rotated - golden["rope.out"][:, token]).abs().max() <= TOLERANCE * golden["rope.out"].abs().max()


def test_activations_row_by_row(device):
    golden = {key[4:]: array for key, array in read_golden(GOLDENS / "ops.npz", device).items() if key[:4] == "act."}
    points, confidence = activate_points(golden.pop("dpt_raw")[None])
    descriptors = activate_descriptors(golden.pop("desc_raw")[None])
    raw = split_channels(golden.pop("gauss_raw")[None])
    grey = torch.full_like(points, 0.5)  # adds nothing to the harmonics
    ours = authors_arrays(points, confidence, descriptors, place_gaussians(raw, points, grey, math.inf))
    ours["offsets"] = activate_offsets(raw.offsets)
    for name, expected in golden.items():
        assert ours[name][0].shape == expected.shape, name
        error, size = (rows.reshape(len(expected), -1).abs().amax(1) for rows in (ours[name][0] - expected, expected))
        assert (error <= TOLERANCE * size).all(), (name, error / size)
