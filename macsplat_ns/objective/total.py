"""The sum of the losses for one sample."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor, nn

from macsplat_ns.extensions import load_extension
from macsplat_ns.geometry.views import Sample
from macsplat_ns.network.mac_splat import MacSplat
from macsplat_ns.network.prediction import Prediction
from macsplat_ns.objective.contrastive import correspondence_loss
from macsplat_ns.objective.correspondence_filtering import match_metrics, match_pairs, overlapping_pairs
from macsplat_ns.objective.multi_attribute_consistency import consistency_of_pairs
from macsplat_ns.objective.perceptual import Lpips
from macsplat_ns.objective.photometric import masked_l2, masked_lpips, visibility_mask
from macsplat_ns.objective.settings import ObjectiveSettings

LossTerm = Callable[[Prediction, Sample], Float[Tensor, ""]]
"""What an entry point in the group `mac_splat.losses` names."""


@dataclass(frozen=True)
class Losses:
    weighted: dict[str, Float[Tensor, ""]]
    """Their sum is what training lowers."""
    metrics: dict[str, float]
    """For the log: each MAC term before weighting, and the matches' count and quality. Empty without MAC."""


class Objective(nn.Module):
    def __init__(self, settings: ObjectiveSettings) -> None:
        super().__init__()
        self.settings = settings
        self.lpips = Lpips(settings.lpips_network, settings.lpips_weights)

    @cached_property
    def extra_terms(self) -> list[tuple[str, float, LossTerm]]:
        """Loaded on first use, because scoring a run needs none of them."""
        weights = self.settings.extra_weights()
        return [(name, weight, load_extension("loss term", name)) for name, weight in weights.items() if weight]

    def forward(self, network: MacSplat, sample: Sample) -> Losses:
        settings = self.settings
        prediction = network(sample.context, sample.trust_metres)
        rendered = torch.stack([prediction.render(target.camera).colour for target in sample.targets])
        photos = torch.stack([target.image for target in sample.targets])
        mask = torch.stack(
            [t.valid if settings.unseen_pixels else visibility_mask(sample, t, prediction) for t in sample.targets]
        )
        weighted, metrics = {"l2": masked_l2(rendered, photos, mask)}, {}
        if settings.lpips_weight:
            distance = masked_lpips(self.lpips, rendered, photos, mask, settings.lpips_crop)
            weighted["lpips"] = settings.lpips_weight * distance
        for name, weight, term in self.extra_terms:
            weighted[f"extra_{name}"] = weight * term(prediction, sample)
        if not (settings.mac_weight or settings.correspondence_weight):
            return Losses(weighted, metrics)

        with torch.set_grad_enabled(torch.is_grad_enabled() and settings.correspondence_weight > 0):
            descriptors = network.describe(prediction.fused_geometry)
        views, pairs = sample.context, overlapping_pairs(prediction.geometry)
        if settings.mac_weight:
            matches = match_pairs(descriptors, views, pairs, settings.match_threshold)
            mac = consistency_of_pairs(prediction, matches, views)
            weighted |= {name: settings.mac_weight * term for name, term in mac.weighted(settings).items()}
            metrics = mac.metrics() | match_metrics(matches, views)
        # In data that has depth only in part, a zero from the other pairs would lower the logged mean.
        with_depth = [(a, b) for a, b in pairs if views[a].depth is not None and views[b].depth is not None]
        if settings.correspondence_weight and with_depth:
            contrasts = [
                correspondence_loss((descriptors[a], descriptors[b]), (views[a], views[b])) for a, b in with_depth
            ]
            weighted["correspondence"] = settings.correspondence_weight * torch.stack(contrasts).mean()
        return Losses(weighted, metrics)
