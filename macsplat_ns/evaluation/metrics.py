"""Metrics of images and of geometry, and their means over samples.

Images come one at a time, with values in [0, 1]. Errors of geometry are ratios or angles, so scenes and units compare.
"""

import itertools
from collections.abc import Sequence
from statistics import fmean, pstdev

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from macsplat_ns.geometry.maps import resize, sample_bilinear
from macsplat_ns.geometry.transforms import Similarity
from macsplat_ns.geometry.views import View
from macsplat_ns.network.prediction import Prediction
from macsplat_ns.objective.perceptual import Lpips
from macsplat_ns.objective.photometric import masked_l2

Picture = Float[Tensor, "height width 3"]
Mask = Bool[Tensor, "height width"]
SSIM_RADIUS = 5

SAME_POINT = 0.01  # of the depth; two true points that are further apart are hidden, or blended across an edge

Metrics = dict[str, float]


def image_metrics(rendered: Picture, photo: Picture, valid: Mask, visible: Mask, lpips: Lpips) -> dict[str, float]:
    """PSNR, SSIM and LPIPS over the `valid` pixels, and in the two masked modes if any pixel is `visible`."""
    if not valid.any():
        return {}
    inside, everywhere = masked_metrics(rendered, photo, valid, lpips)
    # Blacking out would count an anonymised pixel as perfect.
    metrics = dict(everywhere if valid.all() else inside)
    if visible.any():
        if not visible.equal(valid):
            inside, everywhere = masked_metrics(rendered, photo, visible, lpips)
        metrics |= {f"{name}_in_mask": value for name, value in inside.items()}
        metrics |= {f"{name}_blacked_out": value for name, value in everywhere.items()}
    return metrics | {"visible_share": float(visible.float().mean())}


def masked_metrics(
    rendered: Picture, photo: Picture, mask: Mask, lpips: Lpips
) -> tuple[dict[str, float], dict[str, float]]:
    """With both images black outside the mask: the means over the mask, and the means over all pixels."""
    rendered, photo = rendered * mask[..., None], photo * mask[..., None]
    similarity, layers = ssim_map(rendered, photo), lpips.layers(rendered[None], photo[None])
    distance = torch.stack([resize(layer[0, ..., None], (mask.shape[0], mask.shape[1])) for layer in layers]).sum(0)
    inside = {
        "psnr": psnr(rendered, photo, mask),
        "ssim": float(similarity[mask[SSIM_RADIUS:-SSIM_RADIUS, SSIM_RADIUS:-SSIM_RADIUS]].mean()),
        "lpips": float(distance[mask].mean()),
    }
    everywhere = {
        "psnr": psnr(rendered, photo, torch.ones_like(mask)),
        "ssim": float(similarity.mean()),
        "lpips": sum(float(layer.mean()) for layer in layers),
    }
    return inside, everywhere


def psnr(rendered: Picture, photo: Picture, mask: Mask) -> float:
    return float(-10 * masked_l2(rendered, photo, mask).clamp_min(1e-10).log10())


def ssim_map(rendered: Picture, photo: Picture) -> Float[Tensor, "height-10 width-10"]:
    """With an 11 x 11 Gaussian window, at the pixels where the whole window fits. Not every GPU has float64."""
    x, y = (image.permute(2, 0, 1).cpu().double() for image in (rendered, photo))
    window = (-(torch.arange(-SSIM_RADIUS, SSIM_RADIUS + 1).to(x) ** 2) / (2 * 1.5**2)).softmax(0)
    moments = torch.cat([x, y, x * x, y * y, x * y])[:, None]
    blurred = F.conv2d(F.conv2d(moments, window.view(1, 1, -1, 1)), window.view(1, 1, 1, -1))
    mean_x, mean_y, xx, yy, xy = blurred[:, 0].chunk(5)
    squares, product = mean_x**2 + mean_y**2, mean_x * mean_y
    luminance = (2 * product + 0.01**2) / (squares + 0.01**2)
    structure = (2 * (xy - product) + 0.03**2) / (xx + yy - squares + 0.03**2)
    return (luminance * structure).mean(0).to(rendered)


def depth_metrics(
    depth: Float[Tensor, "height width"], target: View, visible: Bool[Tensor, "height width"]
) -> dict[str, float]:
    """The rendered depth's error as a share of the true depth. A pixel where nothing is drawn counts as 1."""
    if target.depth is None:
        return {}
    known = visible & (target.depth > 0)
    return capped_mean("depth_error", (depth[known] / target.depth[known] - 1).abs())


def cross_view_metrics(prediction: Prediction, views: Sequence[View]) -> dict[str, float]:
    """The distance between two views' Gaussians of one true surface point, as a share of their own depth."""
    shares = []
    for own, other in itertools.permutations(range(len(views)), 2):
        own_depth, other_depth = views[own].depth, views[other].depth
        if own_depth is None or other_depth is None:
            return {}
        points_world = views[own].camera.unproject(own_depth)
        pixels, z = views[other].camera.project(points_world)
        gap = (sample_bilinear(views[other].camera.unproject(other_depth), pixels) - points_world).norm(dim=-1)
        shared = (own_depth > 0) & views[other].camera.contains(pixels, z) & (gap < SAME_POINT * z)
        means = prediction.gaussians[own].means[shared]
        partners = sample_bilinear(prediction.gaussians[other].means, pixels[shared])
        # Over the predicted depth, not the true one, or shrinking the scene would lower it.
        shares.append((means - partners).norm(dim=-1) / prediction.cameras_ref[own].project(means)[1].abs())
    return capped_mean("cross_view_distance", torch.cat(shares))


def camera_metrics(prediction: Prediction, views: Sequence[View]) -> dict[str, float]:
    """In degrees: the second camera's error in rotation, and in its direction from the first."""
    given = [view.camera for view in views]
    predicted, true = (
        Similarity.into_camera(cameras[0]).camera(cameras[1]) for cameras in (prediction.cameras_ref, given)
    )
    chord = (predicted.rotation - true.rotation).norm() / 8**0.5  # unlike the trace, precise near zero
    turn = torch.linalg.cross(predicted.position, true.position).norm().atan2(predicted.position @ true.position)
    return {"rotation_error": float(2 * chord.clamp_max(1).asin().rad2deg()), "direction_error": float(turn.rad2deg())}


def capped_mean(name: str, shares: Float[Tensor, "count"]) -> dict[str, float]:
    """No pixel counts for more than 1, so that a few strays do not drown the rest."""
    return {name: float(shares.nan_to_num(1).clamp_max(1).mean())} if len(shares) else {}


def average(rows: Sequence[Metrics], with_spread: bool = False) -> Metrics:
    """Each metric's mean over the rows that have it, and on request its standard deviation as `NAME_std`."""
    summary = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row[name] for row in rows if name in row]
        summary[name] = fmean(values)
        if with_spread:
            summary[f"{name}_std"] = pstdev(values)
    return summary


def intervals(scenes: Sequence[Sequence[Metrics]]) -> Metrics:
    """Half the width of each mean's 95% interval, for the metrics that two or more scenes have.

    A scene's samples are alike, so scenes are what is counted: it is Student's interval with a cluster-robust error.
    """
    from scipy.special import stdtrit

    widths = {}
    for name, mean in average([row for rows in scenes for row in rows]).items():
        offsets = [found for rows in scenes if (found := [row[name] - mean for row in rows if name in row])]
        if (count := len(offsets)) > 1:
            error = (count / (count - 1) * sum(sum(each) ** 2 for each in offsets)) ** 0.5 / sum(map(len, offsets))
            widths[name] = float(stdtrit(count - 1, 0.975)) * error
    return widths
