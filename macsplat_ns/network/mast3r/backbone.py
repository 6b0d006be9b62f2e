"""MASt3R as a backbone: its raw outputs turned into points, cameras and descriptors."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from macsplat_ns.errors import InputError
from macsplat_ns.geometry.solvers import solve_camera
from macsplat_ns.geometry.views import View
from macsplat_ns.network.backbone import Backbone, Descriptors, ViewGeometry
from macsplat_ns.network.mast3r.dpt import Hooks
from macsplat_ns.network.mast3r.network import RawNetwork
from macsplat_ns.network.mast3r.sizes import PATCH
from macsplat_ns.network.precision import run_frozen


class Mast3rBackbone(Backbone):
    max_views = 2
    patch_size = PATCH
    is_metric = True
    needs_poses = False
    overlap_threshold = 1.0  # MASt3R's loss gives chance matches about 0.3, and its own mapper requires confidence > 1

    def __init__(self, network: RawNetwork) -> None:
        super().__init__()
        self.network = network.requires_grad_(False)
        self.token_width = network.token_width

    def forward(self, views: Sequence[View]) -> tuple[ViewGeometry, ...]:
        """Of the given cameras, only the intrinsics are read."""
        self.check_view_count(len(views))
        for height, width, _ in (view.image.shape for view in views):
            if height % PATCH or width % PATCH:
                raise InputError(f"MASt3R needs sides that are multiples of {PATCH}, not {width} x {height} pixels.")
        images = views[0].image, views[1].image
        is_learning = torch.is_grad_enabled() and any(each.requires_grad for each in self.parameters())
        with torch.set_grad_enabled(is_learning):
            hooks = self.network(images) if is_learning else run_frozen(self.network, images, judged=self._points)
            return self._geometry(0, views[0], hooks[0]), self._geometry(1, views[1], hooks[1])

    def _points(self, hooks: Sequence[Hooks]) -> list[Float[Tensor, "_ _ 3"]]:
        return [activate_points(self.network.raw_points(index, each))[0] for index, each in enumerate(hooks)]

    def _geometry(self, index: int, view: View, hooks: Hooks) -> ViewGeometry:
        points_ref, confidence = activate_points(self.network.raw_points(index, hooks))
        if index == 0:
            camera_ref = replace(view.camera, world_from_camera=torch.eye(4, device=points_ref.device))
        else:
            camera_ref = solve_camera(points_ref, confidence.where(view.valid, 0), view.camera.intrinsics)
        return ViewGeometry(points_ref, confidence, camera_ref, hooks)

    def describe(self, index: int, geometry: ViewGeometry) -> Descriptors:
        return activate_descriptors(self.network.raw_descriptors(index, geometry.features))


def activate_points(raw: Float[Tensor, "*batch 4"]) -> tuple[Float[Tensor, "*batch 3"], Float[Tensor, "*batch"]]:
    """The points and their confidence. MASt3R adds 1 to that, but ours is 0 for a guess."""
    length = raw[..., :3].norm(dim=-1, keepdim=True)
    return raw[..., :3] / length.clamp_min(1e-8) * torch.expm1(length), raw[..., 3].exp()


def activate_descriptors(raw: Float[Tensor, "height width channels"]) -> Descriptors:
    # The weights were trained for exp(x). Splatt3R's 1 + exp(x) would let every match through a threshold.
    return Descriptors(F.normalize(raw[..., :-1], dim=-1), raw[..., -1].exp())
