"""A backbone that sweeps planes through any number of posed views, its Gaussian head, and a loss term."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from macsplat_ns.geometry.cameras import baseline
from macsplat_ns.geometry.maps import box_mean, resize, sample_bilinear
from macsplat_ns.geometry.transforms import Similarity
from macsplat_ns.geometry.views import Sample, View
from macsplat_ns.network.backbone import Backbone, Descriptors, GaussianDecoder, RawGaussians, ViewGeometry
from macsplat_ns.network.prediction import Prediction
from macsplat_ns.network.settings import NetworkSettings

PATCH, PLANES = 14, 48


class PlaneSweep(Backbone):
    max_views = 8
    patch_size = PATCH
    token_width = 3 * PATCH**2  # a token is a patch's pixels
    is_metric = False
    needs_poses = True

    def forward(self, views: Sequence[View]) -> tuple[ViewGeometry, ...]:
        in_baselines = Similarity.into_camera(views[0].camera, 1 / baseline(views[0].camera, views[1].camera))
        views = [replace(view, camera=in_baselines.camera(view.camera)) for view in views]
        found = [sweep(view, [other for other in views if other is not view]) for view in views]
        # Points that are not in metres have a median depth of 2.
        scale = 2 / float(found[0][0].median())
        geometry = []
        for view, (depth, confidence) in zip(views, found, strict=True):
            camera = Similarity.into_camera(views[0].camera, scale).camera(view.camera)
            tokens = F.pixel_unshuffle(view.image.permute(2, 0, 1), PATCH).permute(1, 2, 0)
            geometry.append(ViewGeometry(camera.unproject(scale * depth), confidence, camera, (view.image, tokens)))
        return tuple(geometry)

    def describe(self, index: int, geometry: ViewGeometry) -> Descriptors:
        """Two pixels match if they have the same place and colour."""
        phases = torch.cat([geometry.points_ref, geometry.features[0]], -1)
        return Descriptors(F.normalize(torch.cat([phases.cos(), phases.sin()], -1), dim=-1), geometry.confidence)


def sweep(view: View, others: Sequence[View]) -> tuple[Float[Tensor, "height width"], Float[Tensor, "height width"]]:
    """The depth at which another photo looks most alike, and the confidence in it."""
    depths, costs = 1 / torch.linspace(0.02, 0.8, PLANES, device=view.image.device), []
    for depth in depths:
        points = view.camera.unproject(depth.expand(view.camera.size))
        warped = [sample_bilinear(other.image, other.camera.project(points)[0]) for other in others]
        costs.append(torch.stack([box_mean((each - view.image).abs().mean(-1), 7) for each in warped]).amin(0))
    cost, best = torch.stack(costs).min(0)
    return depths[best], (-20 * cost).exp()


class Head(GaussianDecoder):
    """Each patch's token sets the size, opacity and tint of its pixels' Gaussians."""

    def __init__(self, sh_degree: int) -> None:
        super().__init__()
        self.layer = nn.Linear(PlaneSweep.token_width, 2 + 3 * (sh_degree + 1) ** 2)
        nn.init.normal_(self.layer.weight, std=1e-4)
        nn.init.zeros_(self.layer.bias)

    def forward(self, index: int, geometry: ViewGeometry) -> RawGaussians:
        camera, zeros = geometry.camera_ref, torch.zeros_like(geometry.points_ref)
        changes = resize(self.layer(geometry.features[-1]), camera.size)
        pixel_width = camera.project(geometry.points_ref)[1] / camera.focal.mean()
        return RawGaussians(
            offsets=zeros,
            log_scales=zeros + ((0.5 * pixel_width).log() + changes[..., 0])[..., None],
            quats=zeros.new_tensor([1, 0, 0, 0]).expand(*camera.size, 4),
            sh_residual=changes[..., 2:].unflatten(-1, (-1, 3)),
            opacity_logits=2 + changes[..., 1],
        )


def build(settings: NetworkSettings) -> tuple[Backbone, GaussianDecoder]:
    return PlaneSweep(), Head(settings.sh_degree)


def solid(prediction: Prediction, sample: Sample) -> Float[Tensor, ""]:
    """Pushes each Gaussian to be either opaque or clear."""
    opacities = torch.cat([view.opacities.flatten() for view in prediction.gaussians])
    return (opacities * (1 - opacities)).mean()
