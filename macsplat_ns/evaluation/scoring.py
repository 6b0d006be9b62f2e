"""The metrics of one prediction, on each of its targets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from macsplat_ns.errors import SampleError
from macsplat_ns.evaluation.cases import Case, load_cases
from macsplat_ns.evaluation.metrics import camera_metrics, cross_view_metrics, depth_metrics, image_metrics
from macsplat_ns.evaluation.settings import Alignment, EvaluationSettings
from macsplat_ns.geometry.cameras import Camera
from macsplat_ns.geometry.transforms import rotation_by
from macsplat_ns.geometry.views import Sample, View
from macsplat_ns.network.mac_splat import MacSplat
from macsplat_ns.network.prediction import Prediction
from macsplat_ns.objective.correspondence_filtering import (
    Correspondences,
    match_metrics,
    match_pairs,
    overlapping_pairs,
)
from macsplat_ns.objective.multi_attribute_consistency import consistency_of_pairs
from macsplat_ns.objective.photometric import masked_l2, visibility_mask
from macsplat_ns.objective.total import Objective
from macsplat_ns.render.renderer import Rendering

ALIGNMENT_STEPS, ALIGNMENT_RATE = 100, 0.005  # NoPoSplat's


@dataclass(frozen=True)
class Score:
    metrics: dict[str, float]
    """One that the sample cannot give, such as match precision without depth, is absent."""
    context: tuple[View, ...]
    target: View
    rendering: Rendering
    visible: Bool[Tensor, "height width"]
    prediction: Prediction | None = None
    matches: Correspondences | None = None
    failure: str | None = None
    """Why the network refused the pair. The rendering is then the plain background."""


@dataclass(frozen=True)
class Scorer:
    network: MacSplat
    objective: Objective
    align: Alignment | None = None
    """By default none where the data and the backbone are both in metres, and baseline otherwise."""
    refine: int = EvaluationSettings.refine

    @property
    def image_size(self) -> int:
        return self.network.settings.image_size

    @property
    def is_posed(self) -> bool:
        """Whether the network reads the context views' poses."""
        return self.network.settings.posed and self.network.backbone.needs_poses

    def description(self) -> dict[str, Any]:
        """For the results' protocol."""
        return {
            "context_poses_given": self.is_posed,
            "refine": self.refine,
            "lpips_network": self.objective.settings.lpips_network,
            "match_threshold": self.objective.settings.match_threshold,
        }

    def score_cases(self, cases: Sequence[Case]) -> list[Score]:
        """They share their context."""
        return self.scores(load_cases(cases, self.image_size))

    def alignment(self, trust_metres: bool) -> Alignment:
        return self.align or ("none" if trust_metres and self.network.backbone.is_metric else "baseline")

    @torch.no_grad()
    def scores(self, sample: Sample) -> list[Score]:
        """One for each target, from a single prediction."""
        sample, alignment = sample.to(next(self.objective.parameters()).device), self.alignment(sample.trust_metres)
        try:
            prediction = self.network(sample.context, trust_metres=alignment == "none")
        except SampleError as error:
            return [self.failed(sample.context, target, str(error)) for target in sample.targets]
        # The pair metrics and the visibility mask need one Gaussian for each pixel, so they use the single pass.
        matches, shared = self.pair_metrics(prediction, sample.context)
        scored = prediction
        if self.refine:
            from macsplat_ns.evaluation.refinement import refine_prediction  # numba is slow to import

            scored = refine_prediction(prediction, sample.context, self.refine, self.is_posed)
        scores = []
        for target in sample.targets:
            camera = align_target_camera(scored, target) if alignment == "target" else target.camera
            rendering = scored.render(camera)
            visible = visibility_mask(sample, target, prediction)
            metrics = self.target_metrics(rendering, target, visible) | shared
            scores.append(Score(finite(metrics), sample.context, target, rendering, visible, scored, matches))
        return scores

    def failed(self, views: tuple[View, ...], target: View, reason: str) -> Score:
        """Every pixel counts in every mode, so that refusing a hard pair never pays."""
        nothing = torch.zeros_like(target.image[..., 0])
        rendering = Rendering(self.network.background(views).expand_as(target.image), nothing, nothing)
        metrics = finite(self.target_metrics(rendering, target, target.valid))
        return Score(metrics, views, target, rendering, target.valid, failure=reason)

    def target_metrics(
        self, rendering: Rendering, target: View, visible: Bool[Tensor, "height width"]
    ) -> dict[str, float]:
        metrics = image_metrics(rendering.colour.clamp(0, 1), target.image, target.valid, visible, self.objective.lpips)
        return metrics | depth_metrics(rendering.depth, target, visible)

    def pair_metrics(
        self, prediction: Prediction, views: tuple[View, ...]
    ) -> tuple[Correspondences | None, dict[str, float]]:
        """With the first two views' matches, if they overlap."""
        metrics = cross_view_metrics(prediction, views) | camera_metrics(prediction, views)
        if not self.network.backbone.has_descriptors:
            return None, metrics
        # Fusion can move the descriptors, for better or worse, so report the matches without it too.
        pairs, threshold = overlapping_pairs(prediction.geometry), self.objective.settings.match_threshold
        fused, unfused = (
            match_pairs(self.network.describe(geometry), views, pairs, threshold)
            for geometry in (prediction.fused_geometry, prediction.geometry)
        )
        metrics |= consistency_of_pairs(prediction, fused, views).metrics() | match_metrics(fused, views)
        metrics |= {f"unfused_{name}": value for name, value in match_metrics(unfused, views).items()}
        return fused.get((0, 1)), metrics


def finite(metrics: dict[str, float]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


@torch.enable_grad()
def align_target_camera(prediction: Prediction, target: View) -> Camera:
    """Move the camera until its render fits the photo. The best one met is returned, so never a worse one."""
    given = target.camera
    turn, shift = (given.position.new_zeros(3).requires_grad_() for _ in range(2))
    optimiser = torch.optim.Adam([turn, shift], ALIGNMENT_RATE)
    best, least = given, float("inf")
    for _ in range(ALIGNMENT_STEPS):
        # The shift is at the backbone's scale, where one rate suits every scene.
        step = torch.column_stack([rotation_by(turn), shift / prediction.ref_from_world.scale])
        moved = given.world_from_camera @ torch.cat([step, given.world_from_camera[3:]])
        rendered = prediction.render(replace(given, world_from_camera=moved)).colour
        loss = masked_l2(rendered, target.image, target.valid)
        if loss.item() < least:
            best, least = replace(given, world_from_camera=moved.detach()), loss.item()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return best
