"""Reading and resizing per-pixel maps, which are all laid out as (height, width, channels)."""

from typing import Literal

import cv2
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Shaped
from torch import Tensor

from macsplat_ns.geometry.cameras import Camera


def sample_bilinear(
    values: Float[Tensor, "height width channels"], pixels: Float[Tensor, "*batch 2"]
) -> Float[Tensor, "*batch channels"]:
    """Values at (x, y), repeating the border outside."""
    height, width, channels = values.shape
    grid = pixels.reshape(1, 1, -1, 2) * pixels.new_tensor([2 / width, 2 / height]) - 1
    sampled = F.grid_sample(values.permute(2, 0, 1)[None], grid, padding_mode="border", align_corners=False)
    return sampled[0, :, 0].T.reshape(*pixels.shape[:-1], channels)


def sample_nearest(
    values: Shaped[Tensor, "height width"], pixels: Float[Tensor, "*batch 2"]
) -> Shaped[Tensor, "*batch"]:
    """The value of the pixel that holds (x, y), repeating the border outside."""
    x, y = pixels.nan_to_num().unbind(-1)
    return values[y.clamp(0, values.shape[0] - 1).long(), x.clamp(0, values.shape[1] - 1).long()]


def resampled(
    values: Float[Tensor, "height width channels"], old: Camera, new: Camera
) -> Float[Tensor, "rows columns channels"]:
    """A map of one camera's pixels, for a camera in the same place with other intrinsics."""
    return sample_bilinear(values, new.rays()[..., :2] * old.focal + old.principal_point)


def resize(
    values: Float[Tensor, "height width channels"],
    size: tuple[int, int],
    mode: Literal["bilinear", "area"] = "bilinear",
) -> Float[Tensor, "new_height new_width channels"]:
    is_whole = values.shape[0] % size[0] == values.shape[1] % size[1] == 0
    is_picture = values.dtype == torch.float32 and values.shape[2] <= 4 and not values.requires_grad
    if mode == "area" and is_whole and is_picture and values.is_cpu:  # torch is slow over so few channels
        return torch.from_numpy(cv2.resize(values.numpy(), size[::-1], interpolation=cv2.INTER_AREA)).view(*size, -1)
    if mode == "area" and not (is_whole or values.is_cpu or values.is_cuda):  # MPS pools only by whole factors
        return resize(values.cpu(), size, mode).to(values.device)
    return F.interpolate(values[None].permute(0, 3, 1, 2), size, mode=mode)[0].permute(1, 2, 0)


def resize_mask(mask: Bool[Tensor, "height width"], size: tuple[int, int]) -> Bool[Tensor, "new_height new_width"]:
    """True where most of a new pixel is."""
    return resize(mask[..., None].float(), size, "area")[..., 0] > 0.5


def box_mean(values: Float[Tensor, "height width *channels"], side: int) -> Float[Tensor, "height width *channels"]:
    """The mean over a square of odd side around each pixel, repeating the border outside."""
    for axis in (0, 1):
        length = values.shape[axis]
        padded = values.index_select(
            axis, (torch.arange(length + side - 1) - side // 2).clamp(0, length - 1).to(values.device)
        )
        values = padded.narrow(axis, 0, length).clone()
        for shift in range(1, side):
            values += padded.narrow(axis, shift, length)
    return values / side**2


def box_max(values: Float[Tensor, "height width"], side: int) -> Float[Tensor, "height width"]:
    """The largest value in a square of odd side around each pixel."""
    across = F.max_pool2d(values[None], (1, side), 1, (0, side // 2))
    return F.max_pool2d(across, (side, 1), 1, (side // 2, 0))[0]


def fill_smoothly(
    values: Float[Tensor, "height width channels"], weights: Float[Tensor, "height width 1"]
) -> Float[Tensor, "height width channels"]:
    """Blend in ever coarser averages wherever the weights are below 1."""
    height, width, _ = values.shape
    if height == width == 1:
        return values
    sums = resize(torch.cat([values * weights, weights], -1), ((height + 1) // 2, (width + 1) // 2), "area")
    coarse = fill_smoothly(sums[..., :-1] / sums[..., -1:].clamp_min(1e-20), (2 * sums[..., -1:]).clamp_max(1))
    return torch.lerp(resize(coarse, (height, width)), values, weights)
