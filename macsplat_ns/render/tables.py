"""Tables that store 16 Gaussians to a group, field by field, so that a kernel loads each field as one SIMD vector."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from macsplat_ns.geometry.gaussians import Gaussians, colour_from_sh, sh_basis, sh_from_colour

GROUP_SIZE = 16

# The first row of each attribute. The values are activated, and COLOR is RGB.
MEAN = 0
SCALE = 3
QUATERNION = 6
OPACITY = 10
COLOR = 11
# A table may have these nine rows too: the RGB change per unit of the view direction's x, then y, then z.
COLOR_SLOPE = 14
ATTRIBUTE_COUNT = 23

# Spherical harmonics of degree 1 are linear in the view direction. This takes their nine coefficients to the slopes.
SLOPES_FROM_SH = torch.kron(sh_basis(torch.eye(3), 4)[:, 1:].contiguous(), torch.eye(3))


def pack_gaussians(gaussians: Gaussians) -> Float[Tensor, "groups 23 16"]:
    """Return a flat list of Gaussians as a table. Harmonics above degree 1 are dropped."""
    sh = F.pad(gaussians.sh, (0, 0, 0, 4 - gaussians.sh.shape[1]))
    colors = colour_from_sh(sh[:, 0]), sh[:, 1:].flatten(1) @ SLOPES_FROM_SH.T.to(sh)
    geometry = gaussians.means, gaussians.scales, gaussians.quats, gaussians.opacities[:, None]
    return pack_table(torch.cat([*geometry, *colors], 1))


def unpack_gaussians(table: Float[Tensor, "groups 23 16"]) -> Gaussians:
    """Return the Gaussians of `table`, including the padding, whose opacity is 0."""
    means, scales, quats, opacities, colors, slopes = split_attributes(unpack_table(table))
    sh = torch.cat([sh_from_colour(colors), slopes @ SLOPES_FROM_SH.inverse().T.to(slopes)], 1)
    return Gaussians(means, scales, quats, opacities[:, 0], sh.unflatten(1, (4, 3)))


def split_attributes(rows: Float[Tensor, "count 23"]) -> tuple[Tensor, ...]:
    """Return the means, scales, quaternions, opacities, colors and color slopes."""
    return rows.tensor_split([SCALE, QUATERNION, OPACITY, COLOR, COLOR_SLOPE], 1)


def pack_table(rows: Float[Tensor, "count fields"]) -> Float[Tensor, "groups fields 16"]:
    """Return `rows` as a table. The last group is padded with zeros, which as Gaussians are invisible."""
    count, field_count = rows.shape
    full_groups, remainder = divmod(count, GROUP_SIZE)
    table = rows.new_empty(full_groups + bool(remainder), field_count, GROUP_SIZE)
    table[:full_groups] = rows[: count - remainder].unflatten(0, (full_groups, GROUP_SIZE)).transpose(1, 2)
    if remainder:
        table[-1] = F.pad(rows[-remainder:].T, (0, GROUP_SIZE - remainder))
    return table


def unpack_table(table: Float[Tensor, "groups fields 16"]) -> Float[Tensor, "padded_count fields"]:
    """Return one row for each Gaussian of `table`, including the padding."""
    return table.transpose(1, 2).flatten(0, 1)
