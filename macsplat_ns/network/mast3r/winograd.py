"""3 x 3 convolutions with a quarter of the multiplications, by Winograd's F(4 x 4, 3 x 3) (arXiv 1509.09308).

A 6 x 6 tile of the input and the kernel are each mapped to 36 values. There the convolution is 36 matrix products
over the channels, and their results map back to 4 x 4 output pixels.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from macsplat_ns.network.mast3r.blocks import HAS_AVX512

STEP, TILE = 4, 6
TILES_PER_STRIP = 128  # few enough to stay in the cache
MIN_PIXELS = 64 * 64  # on less, mapping the kernel costs what the products save
# With AVX-512 the products are so quick that mapping the tiles costs more than it saves.
PAYS = not HAS_AVX512
POINTS = (0, 0.625, -0.625, 1.5, -1.5)  # these round less than the usual 0, 1, -1, 2, -2


def _evaluation(terms: int) -> Float[np.ndarray, "6 terms"]:
    """From a polynomial's coefficients to its values at the points and at infinity."""
    return np.vstack([np.vander(POINTS, terms, increasing=True), np.eye(terms)[-1]])


FROM_KERNEL, FROM_INPUT, FROM_OUTPUT = (
    torch.from_numpy(np.kron(one_axis, one_axis)).float()
    for one_axis in (_evaluation(3), np.linalg.inv(_evaluation(TILE)).T, _evaluation(STEP))
)


class Conv3x3(nn.Conv2d):
    """Keeps the size. CUDA's own kernels already choose their algorithm."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__(inputs, outputs, 3, padding=1, bias=bias)

    def forward(self, input: Float[Tensor, "1 inputs rows columns"]) -> Float[Tensor, "1 outputs rows columns"]:
        rows, columns = input.shape[2:]
        if not (PAYS and input.is_cpu) or rows * columns < MIN_PIXELS or rows % STEP or columns % STEP:
            return super().forward(input)
        output: Any = _Winograd.apply(input, self.weight, self.bias)
        return output


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(values, weight)
        return _convolve(values, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:  # pyright: ignore[reportIncompatibleMethodOverride]
        (grad,), (values, weight), wanted = grad_outputs, ctx.saved_tensors, ctx.needs_input_grad
        return (
            _convolve(grad, weight.flip(2, 3).transpose(0, 1)) if wanted[0] else None,
            _kernel_gradient(values, grad) if wanted[1] else None,
            grad.sum((0, 2, 3)) if wanted[2] else None,
        )


def _convolve(
    values: Float[Tensor, "1 inputs rows columns"],
    weight: Float[Tensor, "outputs inputs 3 3"],
    bias: Float[Tensor, " outputs"] | None = None,
) -> Float[Tensor, "1 outputs rows columns"]:
    kernel = _mapped(FROM_KERNEL, weight.permute(2, 3, 1, 0))
    bias = weight.new_zeros(()) if bias is None else bias
    output = torch.empty(1, len(weight), *values.shape[2:], memory_format=torch.channels_last)
    for strip, tiles in _mapped_strips(values):
        into = _tiles(output[0, :, strip], STEP)
        torch.add((FROM_OUTPUT.T @ (tiles @ kernel).flatten(1)).view(into.shape), bias, out=into)
    return output


def _kernel_gradient(
    values: Float[Tensor, "1 inputs rows columns"], grad: Float[Tensor, "1 outputs rows columns"]
) -> Float[Tensor, "outputs inputs 3 3"]:
    total = grad.new_zeros(TILE**2, grad.shape[1], values.shape[1])
    for strip, tiles in _mapped_strips(values):
        total.baddbmm_(_mapped(FROM_OUTPUT, _tiles(grad[0, :, strip], STEP)).mT, tiles)
    return (total.flatten(1).T @ FROM_KERNEL).view(*total.shape[1:], 3, 3)


def _mapped_strips(
    values: Float[Tensor, "1 inputs rows columns"],
) -> Iterator[tuple[slice, Float[Tensor, "36 _ inputs"]]]:
    """A few rows at a time, with the mapped tiles around them."""
    rows, columns = values.shape[2:]
    height = STEP * max(1, TILES_PER_STRIP * STEP // columns)
    for top in range(0, rows, height):
        bottom = min(top + height, rows)
        padded = F.pad(values[:, :, max(top - 1, 0) : bottom + 1], (1, 1, int(top == 0), int(bottom == rows)))
        yield slice(top, bottom), _mapped(FROM_INPUT, _tiles(padded[0], TILE))


def _tiles(values: Float[Tensor, "channels _ _"], side: int) -> Float[Tensor, "side side down across channels"]:
    return values.unfold(1, side, STEP).unfold(2, side, STEP).permute(3, 4, 1, 2, 0)


def _mapped(
    matrix: Float[Tensor, "36 pixels"], squares: Float[Tensor, "side side *count channels"]
) -> Float[Tensor, "36 _ channels"]:
    return (matrix @ squares.reshape(matrix.shape[1], -1)).view(TILE**2, -1, squares.shape[-1])
