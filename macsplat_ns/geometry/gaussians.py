"""The contract between the network and the renderer.

Colour is in real spherical harmonics up to degree 3, in the basis of 3D Gaussian splatting.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

SH_CONSTANT = 0.5 / math.sqrt(math.pi)


@dataclass(frozen=True)
class Gaussians:
    """Activated values. The batch is (height, width) for one view's Gaussians, and (count,) for a scene."""

    means: Float[Tensor, "*batch 3"]
    scales: Float[Tensor, "*batch 3"]
    """Standard deviations along the Gaussian's own axes."""
    quats: Float[Tensor, "*batch 4"]
    """Rotation from those axes to the frame of the means, as wxyz."""
    opacities: Float[Tensor, "*batch"]
    sh: Float[Tensor, "*batch coefficients 3"]
    """Colour is 0.5 plus these harmonics, along the direction from the camera to the mean."""

    def tensors(self) -> tuple[Tensor, ...]:
        return self.means, self.scales, self.quats, self.opacities, self.sh

    def map(self, change: Callable[[Tensor], Tensor]) -> "Gaussians":
        return Gaussians(*(change(tensor) for tensor in self.tensors()))

    def to(self, device: torch.device | str) -> "Gaussians":
        return self.map(lambda tensor: tensor.to(device))

    def __getitem__(self, index: Any) -> "Gaussians":
        return self.map(lambda tensor: tensor[index])

    def flatten(self) -> "Gaussians":
        return self.map(lambda tensor: tensor.flatten(0, self.opacities.ndim - 1))

    def finite(self) -> "Gaussians":
        """The flat list, without any Gaussian that holds a NaN or an infinity."""
        flat = self.flatten()
        # One bad value spoils a sum, which is far cheaper than the copy that is rarely needed.
        if torch.stack([tensor.detach().sum() for tensor in flat.tensors()]).sum().isfinite():
            return flat
        values = torch.cat([flat.means, flat.scales, flat.quats, flat.opacities[:, None], flat.sh.flatten(1)], 1)
        return flat[values.isfinite().all(1)]


def concatenate(parts: Sequence[Gaussians]) -> Gaussians:
    """One flat list of all the parts' Gaussians, in order."""
    return Gaussians(*(torch.cat(field) for field in zip(*(part.flatten().tensors() for part in parts), strict=True)))


def sh_from_colour(colour: Float[Tensor, "*batch 3"]) -> Float[Tensor, "*batch 3"]:
    """The degree-0 coefficient that renders as this colour."""
    return (colour - 0.5) / SH_CONSTANT


def colour_from_sh(coefficient: Float[Tensor, "*batch 3"]) -> Float[Tensor, "*batch 3"]:
    return 0.5 + SH_CONSTANT * coefficient


def sh_basis(directions: Float[Tensor, "*batch 3"], count: int) -> Float[Tensor, "*batch count"]:
    """The first `count` (1, 4, 9 or 16) basis functions at unit directions."""
    x, y, z = directions.unbind(-1)

    def norm(numerator: int, denominator: int) -> float:
        return math.sqrt(numerator / (denominator * math.pi))

    terms = [torch.full_like(x, SH_CONSTANT)]
    if count > 1:
        terms += [-norm(3, 4) * y, norm(3, 4) * z, -norm(3, 4) * x]
    if count > 4:
        terms += [
            norm(15, 4) * x * y,
            -norm(15, 4) * y * z,
            norm(5, 16) * (3 * z * z - 1),
            -norm(15, 4) * x * z,
            norm(15, 16) * (x * x - y * y),
        ]
    if count > 9:
        terms += [
            -norm(35, 32) * y * (3 * x * x - y * y),
            norm(105, 4) * x * y * z,
            -norm(21, 32) * y * (5 * z * z - 1),
            norm(7, 16) * z * (5 * z * z - 3),
            -norm(21, 32) * x * (5 * z * z - 1),
            norm(105, 16) * z * (x * x - y * y),
            -norm(35, 32) * x * (x * x - 3 * y * y),
        ]
    return torch.stack(terms, -1)


def rotate_sh(
    sh: Float[Tensor, "*batch count 3"], new_from_old: Float[Tensor, "3 3"]
) -> Float[Tensor, "*batch count 3"]:
    """Coefficients that show, along each rotated direction, the colour that `sh` showed along the original."""
    count = sh.shape[-2]
    if count == 1:
        return sh
    # Rotation acts linearly on the basis, so a fit on enough directions is exact.
    directions = torch.randn(64, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    directions /= directions.norm(dim=-1, keepdim=True)
    rotated = directions @ new_from_old.detach().cpu().double().T
    change = torch.linalg.pinv(sh_basis(rotated, count)) @ sh_basis(directions, count)
    return (sh.flatten(-2) @ torch.kron(change, torch.eye(3)).T.to(sh)).view(sh.shape)  # one product, not one for each
