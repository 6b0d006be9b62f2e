"""The Gaussians under optimization, with Adam's moments and the statistics for densification."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from macsplat_ns.geometry.gaussians import Gaussians
from macsplat_ns.optimization.kernels import METADATA_COUNT, PIXEL_SIZE, gather_gaussians
from macsplat_ns.render.tables import ATTRIBUTE_COUNT, GROUP_SIZE, pack_gaussians, pack_table, unpack_table


@dataclass(frozen=True)
class OptimizerState:
    """Three tables as `render.tables` defines them. Steps update them in place."""

    attributes: Float[Tensor, "groups 23 16"]
    moments: Float[Tensor, "groups 46 16"]
    """Adam's first moment of each attribute, and then its second."""
    metadata: Float[Tensor, "groups metadata_fields 16"]
    """The rows that `kernels` names."""

    @staticmethod
    def from_gaussians(gaussians: Gaussians, pixel_sizes: Float[Tensor, " count"]) -> "OptimizerState":
        attributes = pack_gaussians(replace(gaussians, quats=F.normalize(gaussians.quats, dim=1)))
        metadata = attributes.new_zeros(len(attributes), METADATA_COUNT, GROUP_SIZE)
        metadata[:, PIXEL_SIZE] = pack_table(pixel_sizes[:, None])[:, 0]
        moments = attributes.new_zeros(len(attributes), 2 * ATTRIBUTE_COUNT, GROUP_SIZE)
        return OptimizerState(attributes, moments, metadata)

    def append_state(self, other: "OptimizerState") -> "OptimizerState":
        return OptimizerState(*map(torch.cat, zip(vars(self).values(), vars(other).values(), strict=True)))

    def select_gaussians(self, indices: Int[Tensor, " count"]) -> "OptimizerState":
        """Return a copy with the Gaussians at `indices`, which may repeat."""
        return OptimizerState(*(_gather_table(table, indices) for table in vars(self).values()))


def _gather_table(
    table: Float[Tensor, "groups fields 16"], indices: Int[Tensor, " count"]
) -> Float[Tensor, "new_groups fields 16"]:
    if not table.is_cpu:
        return pack_table(unpack_table(table)[indices])
    selected = table.new_empty(-(-len(indices) // GROUP_SIZE), table.shape[1], GROUP_SIZE)
    selected[-1:] = 0
    gather_gaussians(table.numpy(), indices.numpy(), selected.numpy())
    return selected
