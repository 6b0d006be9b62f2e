"""The losses' weights and settings. MAC's default weights are the paper's, and the LPIPS weight is ours."""

import math
from dataclasses import dataclass
from typing import Literal

from macsplat_ns.errors import InputError
from macsplat_ns.extensions import load_extension

LpipsNetwork = Literal["alex", "vgg"]


@dataclass(frozen=True)
class ObjectiveSettings:
    """Total = L2 + LPIPS + MAC + correspondence, each by its weight. A weight of 0 switches its term off."""

    lpips_weight: float = 0.1
    """Of LPIPS."""
    mac_weight: float = 0.25
    """Of the whole multi-attribute consistency loss."""
    position_weight: float = 1.0
    """Within MAC, of the distance between matched centres."""
    shape_weight: float = 0.02
    """Within MAC, of the difference in log covariance eigenvalues."""
    appearance_weight: float = 0.1
    """Within MAC, of the difference in opacity and colour."""
    correspondence_weight: float = 0.0
    """Of InfoNCE on the fused descriptors. It needs data with depth."""
    extra_terms: str = ""
    """Loss terms that other packages register, as NAME=WEIGHT, with commas between several."""
    match_threshold: float = 0.05
    """A match is kept if the product of its two confidences is above this."""
    unseen_pixels: bool = False
    """Also learn from target pixels that no context view sees."""
    lpips_network: LpipsNetwork = "alex"
    """The LPIPS trunk, in the loss and in evaluation."""
    lpips_weights: str | None = None
    """A local copy of that trunk's ImageNet weights. By default they are downloaded."""
    lpips_crop: int | None = None
    """While training, take LPIPS on a random square of this many pixels a side, which is quicker."""

    def check(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, int | float) and not 0 <= value < math.inf:
                raise InputError(f"The {name.replace('_', '-')} must be a number from 0 up, not {value}.")
        for name in self.extra_weights():
            load_extension("loss term", name)

    def extra_weights(self) -> dict[str, float]:
        weights = {}
        for term in filter(str.strip, self.extra_terms.split(",")):
            name, _, number = term.partition("=")
            try:
                weight = float(number)
            except ValueError:
                weight = math.nan
            if not 0 <= weight < math.inf:
                raise InputError(f"Write each of the extra-terms as NAME=WEIGHT, from 0 up, and not as {term!r}.")
            weights[name.strip()] = weight
        return weights


OBJECTIVES: dict[str, ObjectiveSettings] = {
    "mac-splat": ObjectiveSettings(),
    "mac-splat-lite": ObjectiveSettings(
        lpips_network="vgg", lpips_crop=96, lpips_weight=0.03, mac_weight=0.02, unseen_pixels=True
    ),
}
