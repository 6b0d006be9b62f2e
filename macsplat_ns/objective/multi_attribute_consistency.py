"""Multi-attribute consistency (MAC): matched pixels show one surface, so their Gaussians should agree."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from macsplat_ns.geometry.cameras import Camera
from macsplat_ns.geometry.gaussians import Gaussians, rotate_sh
from macsplat_ns.geometry.maps import sample_bilinear
from macsplat_ns.geometry.views import Pair, View
from macsplat_ns.network.prediction import Prediction
from macsplat_ns.objective.correspondence_filtering import Correspondences
from macsplat_ns.objective.settings import ObjectiveSettings

HUBER_KNEE = 0.05


@dataclass(frozen=True)
class Consistency:
    """Each term's mean over the matches, by their weights."""

    position: Float[Tensor, ""]
    shape: Float[Tensor, ""]
    appearance: Float[Tensor, ""]

    def weighted(self, settings: ObjectiveSettings) -> dict[str, Float[Tensor, ""]]:
        """The terms whose sum is the MAC loss, before its own weight."""
        return {
            "mac_position": settings.position_weight * self.position,
            "mac_shape": settings.shape_weight * self.shape,
            "mac_appearance": settings.appearance_weight * self.appearance,
        }

    def metrics(self) -> dict[str, float]:
        return {f"mac_{name}": term.item() for name, term in vars(self).items()}


def multi_attribute_consistency(
    gaussians: Pair[Gaussians],
    cameras: Pair[Camera],
    matches: Correspondences,
    world_from_ref: Float[Tensor, "3 3"] | None = None,
) -> Consistency:
    """Compare the Gaussians at `matches`. Both Gaussian maps and both cameras must be in one frame, `ref`.

    An L1 norm depends on the axes, so differences are first rotated by `world_from_ref`, if it is given.
    """
    first, second = (gaussians_at(view, pixels) for view, pixels in zip(gaussians, matches.pixels, strict=True))
    in_front = (cameras[0].project(first.means)[1] > 0) & (cameras[1].project(second.means)[1] > 0)
    mean_differences = first.means - second.means
    sh_differences = first.sh - second.sh
    if world_from_ref is not None:
        mean_differences = mean_differences @ world_from_ref.T
        sh_differences = rotate_sh(sh_differences, world_from_ref)

    position = huber(l1(mean_differences)) * in_front
    shape = huber(l1(log_eigenvalues(first) - log_eigenvalues(second)))
    appearance = (first.opacities - second.opacities).abs() + l1(sh_differences)

    shares = matches.weights / (matches.weights.sum() + 1e-8)
    return Consistency(shares @ position, shares @ shape, shares @ appearance)


def consistency_of_pairs(
    prediction: Prediction, matches: Mapping[Pair[int], Correspondences], views: Sequence[View]
) -> Consistency:
    """Average over the matches of all the pairs, along the world axes of `views` and with their true poses.

    Lengths keep the prediction's scale, so the loss does not depend on the data set's units.
    """
    gaussians = prediction.gaussians
    cameras_ref = [prediction.ref_from_world.camera(view.camera) for view in views]
    world_from_ref = prediction.ref_from_world.rotation.T
    terms = []
    for (a, b), found in matches.items():
        pair = multi_attribute_consistency(
            (gaussians[a], gaussians[b]), (cameras_ref[a], cameras_ref[b]), found, world_from_ref
        )
        terms.append(torch.stack([pair.position, pair.shape, pair.appearance]))
    weights = torch.stack([found.weights.sum() for found in matches.values()])
    shares = weights / weights.sum().clamp_min(1e-8)
    return Consistency(*(shares[:, None] * torch.stack(terms)).sum(0))


def gaussians_at(gaussian_map: Gaussians, pixels: Float[Tensor, "matches 2"]) -> Gaussians:
    def sample(values: Tensor) -> Tensor:
        channels = values.reshape(*values.shape[:2], -1)
        return sample_bilinear(channels, pixels).reshape(len(pixels), *values.shape[2:])

    return gaussian_map.map(sample)


def log_eigenvalues(gaussians: Gaussians) -> Float[Tensor, "matches 3"]:
    """A covariance's eigenvalues are its squared scales, so no eigensolver is needed."""
    return 2 * gaussians.scales.clamp_min(torch.finfo(gaussians.scales.dtype).tiny).log().sort(-1).values


def l1(difference: Float[Tensor, "matches ..."]) -> Float[Tensor, "matches"]:
    return difference.abs().flatten(1).sum(1)


def huber(distance: Float[Tensor, "matches"]) -> Float[Tensor, "matches"]:
    """Quadratic up to the knee, then of slope 1."""
    return F.smooth_l1_loss(distance, torch.zeros_like(distance), reduction="none", beta=HUBER_KNEE)
