"""On a CPU the products are really float16, and only the CUDA graph is imitated."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map

from macsplat_ns.network import precision
from macsplat_ns.network.mast3r.loading import load_mast3r
from macsplat_ns.network.precision import run_frozen
from tests.recipe import DEVICES


def imitate_capture(work):
    outputs = work()

    def replay():
        with torch.autocast("cpu", torch.float16):
            tree_map(torch.Tensor.copy_, outputs, work())

    return replay, outputs


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(precision, "_may_record", lambda _: True)
        monkeypatch.setattr(precision, "_capture", imitate_capture)
    return request.param


def run(layer, values):
    """The output, and whether it came from float16."""
    output = run_frozen(layer, values, lambda output: [output])
    assert output.dtype == torch.float32
    assert (output - layer(values)).norm() < 0.01 * output.norm()
    return output, torch.equal(output, output.half().float())


def test_half_precision_serves_the_first_shape_unless_it_overflows(device):
    layer, values = nn.Linear(8, 8).to(device), torch.randn(50, 8, device=device)
    first, is_half = run(layer, values)
    kept = first.clone()
    assert is_half and run(layer, values + 1)[1]
    assert torch.equal(first, kept)
    assert not run(layer, values[:9])[1]
    assert not run(layer, 1e6 * values)[1]
    assert run(layer, values)[1]


@pytest.mark.parametrize("scale", [1e-7, 1e6])
def test_a_first_input_that_half_precision_spoils_rules_it_out(device, scale, caplog):
    layer, values = nn.Linear(8, 8, bias=False).to(device), torch.randn(50, 8, device=device)
    assert not run(layer, scale * values)[1]
    assert not run(layer, values)[1]
    assert caplog.text.count("Linear stays in float32") == 1


def test_a_failed_capture_leaves_float32(device, monkeypatch, caplog):
    def refuse(_):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(precision, "_capture", refuse)
    assert not run(nn.Linear(8, 8).to(device), torch.randn(50, 8, device=device))[1]
    assert "out of memory" in caplog.text


def test_mast3r_keeps_its_points_and_a_float32_residual_stream(device, tiny_weights, small_sample, caplog):
    backbone, views = load_mast3r(tiny_weights.splatt3r, 0, False)[0].to(device), small_sample.to(device).context
    network, streams = backbone.network, set()
    for block in (network.enc_blocks[-1], network.dec_blocks2[-1]):
        block.register_forward_hook(lambda block, inputs, output: streams.add(output.dtype))
    rough, exact = backbone(views)[1].features[-1], network((views[0].image, views[1].image))[1][-1]
    assert 1e-4 < (rough - exact).norm() / exact.norm() < 0.01
    assert streams == {torch.float32} and not caplog.text
