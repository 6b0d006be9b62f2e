"""The .ply layout of 3D Gaussian splatting, which every splat viewer reads."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float, UInt8
from numpy.lib.recfunctions import unstructured_to_structured
from torch import Tensor

from macsplat_ns.formats.ply_rows import (
    LOG_SCALES,
    MEANS,
    QUATS,
    SH_CONSTANTS,
    Rows,
    columns,
    encode_header,
    encode_rows,
    higher_harmonics,
    read_rows,
)
from macsplat_ns.formats.ply_rows import MAX_GAUSSIANS as MAX_GAUSSIANS
from macsplat_ns.geometry.gaussians import Gaussians

# The file holds logits and logarithms, which these keep finite.
OPACITY_MARGIN = 1e-6
MIN_SCALE = 1e-12
PIECE = 16_384  # Gaussians, few enough to be interleaved in the cache


def write_ply(path: Path, gaussians: Gaussians) -> None:
    with path.open("wb") as file:
        file.writelines(_pieces(gaussians))


def encode_ply(gaussians: Gaussians) -> bytes:
    return b"".join(_pieces(gaussians))


def _pieces(gaussians: Gaussians) -> Iterator[bytes | memoryview]:
    """The Gaussians in their own frame, without any that holds a NaN or an infinity."""
    kept = gaussians.map(lambda tensor: tensor.detach().to("cpu", torch.float32)).finite()
    yield encode_header(_as_rows(kept[:0]).dtype, len(kept.means))
    for first in range(0, len(kept.means), PIECE):
        yield np.ascontiguousarray(_as_rows(kept[first : first + PIECE])).data


def _as_rows(kept: Gaussians) -> Rows:
    rest = kept.sh[:, 1:].transpose(1, 2).flatten(1)  # all of red, then green, then blue
    blocks = [
        (MEANS, kept.means),
        (["nx", "ny", "nz"], torch.zeros_like(kept.means)),
        (SH_CONSTANTS, kept.sh[:, 0]),
        ([f"f_rest_{index}" for index in range(rest.shape[1])], rest),
        (["opacity"], kept.opacities[:, None].logit(OPACITY_MARGIN)),
        (LOG_SCALES, kept.scales.abs().clamp_min(MIN_SCALE).log()),
        (QUATS, kept.quats),
    ]
    fields = [(name, "<f4") for names, _ in blocks for name in names]
    return torch.cat([values for _, values in blocks], 1).numpy().view(fields)[:, 0]


def write_points(path: Path, points: Float[Tensor, "count 3"], colours: UInt8[Tensor, "count 3"]) -> None:
    """A plain point cloud, such as splatfacto starts from."""
    fields = [(name, "<f4") for name in MEANS] + [(name, "u1") for name in ("red", "green", "blue")]
    path.write_bytes(encode_rows(unstructured_to_structured(torch.cat([points, colours], 1).numpy(), np.dtype(fields))))


def read_ply(path: Path) -> Gaussians:
    """Uncompressed Gaussians, as we, nerfstudio and SuperSplat write them."""
    return as_gaussians(read_rows(path)[0])


def as_gaussians(rows: Rows) -> Gaussians:
    def read(*names: str) -> Float[Tensor, "count columns"]:
        return torch.from_numpy(columns(rows, *names))

    return Gaussians(
        means=read(*MEANS),
        scales=read(*LOG_SCALES).exp(),
        quats=read(*QUATS),
        opacities=read("opacity")[:, 0].sigmoid(),
        sh=read(*SH_CONSTANTS, *higher_harmonics(rows)).unflatten(1, (-1, 3)),
    )
