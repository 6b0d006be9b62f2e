"""The CUDA rasteriser: gsplat's stages, in bands of rows when the whole image would need too much memory."""

import math
from typing import Any

import gsplat
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from macsplat_ns.geometry.cameras import Camera
from macsplat_ns.geometry.gaussians import Gaussians

TILE = 16
# gsplat lists and sorts every pair of a Gaussian and a tile that it covers, at 24 bytes each. This many take 1.6 GB.
MAX_PAIRS = 2**26


def rasterise(
    gaussians: Gaussians, colours: Float[Tensor, "count 3"], camera_from_world: Float[Tensor, "3 4"], camera: Camera
) -> Float[Tensor, "height width 5"]:
    """Red, green, blue and depth, each summed by blending weight, and then alpha."""
    height, width = camera.size
    view = torch.cat([camera_from_world, camera_from_world.new_tensor([[0, 0, 0, 1]])])
    radii, centres, depths, conics, _ = gsplat.fully_fused_projection(
        means=gaussians.means,
        covars=None,
        quats=gaussians.quats,
        scales=gaussians.scales,
        viewmats=view[None],
        Ks=camera.intrinsics.detach()[None],
        width=width,
        height=height,
        packed=False,  # the packed kernel gives different radii
    )
    paint = torch.cat([colours[None], depths[..., None]], -1)

    def blend(top: int, rows: int) -> Tensor:
        shifted = centres - centres.new_tensor([0, top]) if top else centres
        grid = math.ceil(width / TILE), math.ceil(rows / TILE)
        _, keys, indices = gsplat.isect_tiles(shifted, radii, depths, TILE, *grid)
        offsets = gsplat.isect_offset_encode(keys, 1, *grid)
        sums, alpha = gsplat.rasterize_to_pixels(
            shifted, conics, paint, gaussians.opacities[None], width, rows, TILE, offsets, indices
        )
        return torch.cat([sums[0], alpha[0]], -1)

    rows = rows_per_band(radii[0], camera.size)
    if rows >= height:
        return blend(0, height)
    # The backward pass makes each band's list again, so only one exists at a time.
    bands: list[Any] = [
        checkpoint(blend, top, min(rows, height - top), use_reentrant=False) for top in range(0, height, rows)
    ]
    return torch.cat(bands)


def rows_per_band(radii: Int[Tensor, " count"], size: tuple[int, int]) -> int:
    """As many rows as keep a band within MAX_PAIRS. Bands hold whole tiles, so they do not change the picture."""
    tiles = torch.where(radii > 0, (radii.float() * 2 / TILE).ceil() + 1, 0)
    down, across = (tiles.clamp_max(math.ceil(side / TILE)) for side in size)
    if (down * across).sum() <= MAX_PAIRS:
        return size[0]
    return TILE * max(1, MAX_PAIRS // int(across.sum()))
