"""The fast layers against PyTorch's plain ones."""

import pytest
import torch
import torch.nn.functional as F

from macsplat_ns.network.mast3r.blocks import Linear
from macsplat_ns.network.mast3r.winograd import Conv3x3


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("size", [(64, 64), (100, 48), (8, 600), (65, 64)])  # whole strips, a short one, thin, odd
def test_convolution_and_its_gradients(size, bias, monkeypatch):
    monkeypatch.setattr("macsplat_ns.network.mast3r.winograd.PAYS", True)
    layer, values = Conv3x3(5, 7, bias), torch.randn(1, 5, *size, requires_grad=True)
    leaves, grad = (values, *layer.parameters()), torch.randn(1, 7, *size)
    ours, plain = layer(values).tanh_(), F.conv2d(values, layer.weight, layer.bias, padding=1).tanh()
    assert torch.equal(ours, plain) == (size == (65, 64))  # only the same algorithm rounds alike
    for actual, expected in zip(*((y, *torch.autograd.grad(y, leaves, grad)) for y in (ours, plain)), strict=True):
        assert (actual - expected).abs().max() < 1e-5 * expected.abs().max()


def test_linear_layer_with_and_without_gradients():
    layer, values = Linear(20, 30), 3 * torch.randn(20, 9, 2).permute(2, 1, 0)
    expected = F.linear(values, layer.weight, layer.bias)
    assert layer(values).requires_grad
    torch.testing.assert_close(layer(values), expected)
    with torch.no_grad():
        torch.testing.assert_close(layer(values), expected)
