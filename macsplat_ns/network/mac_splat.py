"""The MAC-Splat network: a frozen backbone and DINO, with trained fusion and Gaussian head."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor, nn

from macsplat_ns.errors import InputError, SampleError
from macsplat_ns.geometry.cameras import baseline
from macsplat_ns.geometry.gaussians import Gaussians
from macsplat_ns.geometry.transforms import Similarity
from macsplat_ns.geometry.views import Pair, View, as_pair
from macsplat_ns.network.backbone import Backbone, Descriptors, GaussianDecoder, ViewGeometry
from macsplat_ns.network.backdrop import backdrop
from macsplat_ns.network.gaussian_head import place_gaussians
from macsplat_ns.network.memo import Memo
from macsplat_ns.network.prediction import Prediction
from macsplat_ns.network.semantics import SemanticFusion, Semantics
from macsplat_ns.network.settings import NetworkSettings
from macsplat_ns.sfm.images import SfmImage
from macsplat_ns.sfm.incremental import estimate_cameras
from macsplat_ns.sfm.refinement import mended


class MacSplat(nn.Module):
    def __init__(
        self, settings: NetworkSettings, backbone: Backbone, decoder: GaussianDecoder, semantics: Semantics | None
    ) -> None:
        super().__init__()
        self.settings = settings
        self.backbone = backbone.requires_grad_(settings.backbone_lr > 0).eval()
        self.decoder = decoder
        self.semantics = semantics
        self.memo = Memo(megabytes=1)
        self.fusion = None if semantics is None else SemanticFusion(backbone.token_width, semantics.width)

    def check_settings(self) -> None:
        self.settings.check(self.backbone.patch_size)
        self.backbone.check_view_count(self.settings.context_views)
        if self.settings.backbone_lr and not list(self.backbone.parameters()):
            raise InputError(f"The {self.settings.backbone} backbone has no weights to train. Leave backbone-lr at 0.")

    def train(self, mode: bool = True) -> "MacSplat":
        """The backbone stays in evaluation mode, because no checkpoint would hold its running statistics."""
        super().train(mode)
        self.backbone.eval()
        return self

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        """The backbone's come last, as they do in the optimiser."""
        own = {name: value for name, value in self.named_parameters() if name.startswith(("decoder.", "fusion."))}
        return own | (dict(self.backbone.named_parameters("backbone")) if self.settings.backbone_lr else {})

    def forward(self, views: Sequence[View], trust_metres: bool = False) -> Prediction:
        """With `trust_metres`, a metric backbone keeps its own scale. Otherwise the given baseline sets it."""
        self.backbone.check_view_count(len(views))
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.settings.backbone_lr > 0):
            if not self.backbone.needs_poses:
                geometry = self.backbone(views)
            elif self.settings.posed:
                views = self.with_refined_poses(as_pair(views)) if len(views) == 2 else views
                geometry = self.backbone(views)
            else:
                geometry = self.backbone(with_estimated_poses(views))
        return self.predict(views, geometry, trust_metres)

    def with_refined_poses(self, views: Pair[View]) -> Pair[View]:
        def refine(views: Sequence[View]) -> Pair[Tensor]:
            first, second = mended(as_pair(views))
            return first.camera.world_from_camera, second.camera.world_from_camera

        first, second = self.memo.recall_for_views(views, refine)
        return views[0].posed(first), views[1].posed(second)

    def predict(
        self, views: Sequence[View], geometry: Sequence[ViewGeometry], trust_metres: bool = False
    ) -> Prediction:
        """From what the backbone has already made of the views."""
        fused = tuple(self.fuse(view, each) for view, each in zip(views, geometry, strict=True))
        scale = 1.0 if trust_metres and self.backbone.is_metric else baseline_ratio(geometry, views)
        return Prediction(
            gaussians=tuple(self.gaussians(index, view, fused[index]) for index, view in enumerate(views)),
            geometry=tuple(geometry),
            fused_geometry=fused,
            ref_from_world=Similarity.into_camera(views[0].camera, scale),
            background=self.background(views),
            backdrop=self.backdrop([each.seen_as(view) for view, each in zip(views, geometry, strict=True)]),
        )

    def background(self, views: Sequence[View]) -> Float[Tensor, "3"]:
        mean_colour = torch.cat([view.image[view.valid] for view in views]).mean(0).nan_to_num()
        return mean_colour * (self.settings.background == "mean")

    def backdrop(self, views: Sequence[View]) -> tuple[Gaussians, ...]:
        """For views that carry their predicted depth."""
        return backdrop(views, (self.settings.sh_degree + 1) ** 2) if self.settings.backdrop else ()

    def fuse(self, view: View, geometry: ViewGeometry) -> ViewGeometry:
        if self.semantics is None or self.fusion is None:
            return geometry
        *earlier, tokens = geometry.features
        return replace(geometry, features=(*earlier, self.fusion(tokens, self.semantics(view.image))))

    def gaussians(self, index: int, view: View, geometry: ViewGeometry) -> Gaussians:
        gaussians = place_gaussians(self.decoder(index, geometry), geometry.points_ref, view.image)
        return replace(gaussians, opacities=gaussians.opacities * view.valid)

    def describe(self, geometry: Sequence[ViewGeometry]) -> tuple[Descriptors, ...]:
        """Apart from `forward`, because rendering needs no descriptors."""
        return tuple(self.backbone.describe(index, each) for index, each in enumerate(geometry))


def with_estimated_poses(views: Sequence[View]) -> list[View]:
    images = [SfmImage(view, f"photo {number}") for number, view in enumerate(views, 1)]
    cameras = estimate_cameras(images).cameras
    if len(cameras) < len(views):
        raise SampleError(f"Only {len(cameras)} of the {len(views)} photos could be placed.")
    return [replace(view, camera=cameras[index], depth=None) for index, view in enumerate(views)]


def baseline_ratio(geometry: Sequence[ViewGeometry], views: Sequence[View]) -> float:
    given = baseline(views[0].camera, views[1].camera)
    if given == 0:
        raise SampleError("The two cameras are in the same place, so they give the scene no scale.")
    predicted = baseline(geometry[0].camera_ref, geometry[1].camera_ref)
    if predicted == 0:
        raise SampleError("The backbone's points do not place the second camera, so the scene has no scale.")
    return predicted / given
