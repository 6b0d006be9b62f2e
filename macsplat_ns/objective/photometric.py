"""The photometric loss: renders against target photos, where the context could have seen them."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from macsplat_ns.geometry.cameras import Camera
from macsplat_ns.geometry.gaussians import Gaussians
from macsplat_ns.geometry.views import Sample, View
from macsplat_ns.geometry.visibility import sees
from macsplat_ns.network.prediction import Prediction
from macsplat_ns.objective.perceptual import Lpips
from macsplat_ns.render.renderer import render


@torch.no_grad()
def visibility_mask(sample: Sample, target: View, prediction: Prediction) -> Bool[Tensor, "height width"]:
    """The target's pixels that a context view sees. It never depends on the Gaussians, which could shrink it."""
    if (visible := truly_visible(sample, target)) is not None:
        return visible
    return target.valid & covered_by_backbone(prediction, prediction.ref_from_world.camera(target.camera))


def truly_visible(sample: Sample, target: View) -> Bool[Tensor, "height width"] | None:
    """By true depth, if every view has some."""
    views = (*sample.context, target)
    depths = [view.depth for view in views if view.depth is not None and view.depth.any()]
    if len(depths) < len(views):
        return None
    *context_depths, target_depth = depths
    points_world = target.camera.unproject(target_depth)
    seen = [sees(view.camera, depth, points_world) for view, depth in zip(sample.context, context_depths, strict=True)]
    return target.valid & (target_depth > 0) & torch.stack(seen).any(0)


def covered_by_backbone(prediction: Prediction, camera_ref: Camera) -> Bool[Tensor, "height width"]:
    """Where the frozen points land, each drawn as wide as the pixel that it came from."""
    points, footprints = [], []
    for view in prediction.geometry:
        points.append(view.points_ref.flatten(0, 1))
        footprints.append(view.camera_ref.project(points[-1])[1].abs() / view.camera_ref.focal.mean())
    means, footprint = torch.cat(points), torch.cat(footprints)
    count = len(means)
    dots = Gaussians(
        means=means,
        scales=0.5 * footprint[:, None].expand(count, 3),
        quats=means.new_tensor([1, 0, 0, 0]).expand(count, 4),
        opacities=means.new_ones(count),
        sh=means.new_zeros(count, 1, 3),
    )
    return render(dots, camera_ref).alpha > 0.5


def masked_l2(
    rendered: Float[Tensor, "*batch 3"], photos: Float[Tensor, "*batch 3"], mask: Bool[Tensor, "*batch"]
) -> Float[Tensor, ""]:
    return ((rendered - photos).square().mean(-1) * mask).sum() / mask.sum().clamp_min(1)


def masked_lpips(
    lpips: Lpips,
    rendered: Float[Tensor, "targets height width 3"],
    photos: Float[Tensor, "targets height width 3"],
    mask: Bool[Tensor, "targets height width"],
    crop: int | None = None,
) -> Float[Tensor, ""]:
    """With `crop`, on one random square of that side."""
    window = (slice(None), *(random_span(side, crop or side) for side in mask.shape[1:]))
    return lpips((rendered * mask[..., None])[window], (photos * mask[..., None])[window]).mean()


def random_span(side: int, length: int) -> slice:
    start = int(torch.randint(max(side - length, 0) + 1, ()))
    return slice(start, start + length)
