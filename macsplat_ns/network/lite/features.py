"""What stereo says of each pixel: cues for the mender and the Gaussian decoder, and descriptors for matching.

Nothing here depends on the world's frame or units.
"""

import math

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from macsplat_ns.depth.stereo import StereoDepth
from macsplat_ns.geometry.cameras import pixel_centres
from macsplat_ns.geometry.maps import box_mean, fill_smoothly, sample_bilinear, sample_nearest
from macsplat_ns.geometry.views import Pair, View

CUE_COUNT = 34
COLOUR_CHANGES = 5

DESCRIPTOR_CHANNELS = 25
FINE_PERIOD = 64  # pixels
COLOUR_PHASE = 3.0
UNMEASURED_CONFIDENCE = 0.02


def describe_pixels(
    views: Pair[View], depths: Pair[StereoDepth]
) -> tuple[Float[Tensor, "height width 34"], Float[Tensor, "height width 20"]]:
    """For the first view: the cues, each within about [-1, 1], and the guides.

    The decoder scales the guides: the normal, the relative steps to two smoothed surfaces, and changes of colour.
    """
    (view, other), (own, others) = views, depths
    points = view.camera.unproject(1 / own.inverse)
    pixels, depth_in_other = other.camera.project(points)
    inside = other.camera.contains(pixels, depth_in_other) & sample_nearest(other.valid, pixels)
    colour_gap = (sample_bilinear(other.image, pixels) - view.image) * inside[..., None]
    count = own.measured.sum().clamp_min(1)
    gain = (colour_gap[own.measured].sum(0) / (view.image[own.measured] + 0.03).sum(0).clamp_min(0.03)).clamp(-0.7, 2)
    exposure_gap = gain * (view.image + 0.03)

    flags = [own.measured, sample_nearest(others.measured, pixels) & inside, inside]
    share_nearby = box_mean(own.measured.float(), 15)
    whole_pair = [share_nearby.mean(), own.cost[own.measured].sum() / count]
    agreement = [
        2.0 * value - 1 for value in (*flags, own.cost, share_nearby, *(x.expand_as(own.cost) for x in whole_pair))
    ]
    hidden = torch.tanh(10 * (sample_nearest(others.inverse, pixels) * depth_in_other - 1))
    # Which view shows this surface larger, by standing nearer or by facing it.
    zoom = other.camera.focal.mean() / view.camera.focal.mean() / (own.inverse * depth_in_other.clamp_min(1e-6))
    their_rays = F.normalize(
        view.camera.to_camera_frame(points) - view.camera.to_camera_frame(other.camera.position), dim=-1
    )
    facing = ((their_rays - F.normalize(view.camera.rays(), dim=-1)) * own.normals).sum(-1)
    compared = [hidden * inside, (2 * zoom.log()).tanh(), (2 * facing).tanh()]

    fine, broad = (view.image - box_mean(view.image, side) for side in (3, 9))
    down, across = torch.gradient(view.image, dim=(0, 1))
    uphill = across * own.normals[..., :1] + down * own.normals[..., 1:2]
    filled = fill_smoothly(own.inverse[..., None], own.measured[..., None] + 1e-6)[..., 0]
    to_smooth = own.inverse[..., None] / torch.stack([box_mean(box_mean(own.inverse, 15), 15), filled], -1) - 1
    uncertainty = [2 * (own.spread / 4).tanh() - 1, (10 * to_smooth[..., 1]).asinh().clamp(-3, 3) / 2]
    cues = [
        2 * view.image - 1,
        (8 * fine).tanh(),
        (4 * colour_gap).tanh(),
        (3 * gain).tanh().expand_as(view.image),
        torch.stack([*agreement, *compared, *uncertainty], -1),
        surface_cues(view, own),
        position_cues(views, own),
    ]
    guides = [own.normals, to_smooth, fine, broad, uphill, colour_gap - exposure_gap * inside[..., None], exposure_gap]
    return torch.cat(cues, -1), torch.cat(guides, -1)


def surface_cues(view: View, depth: StereoDepth) -> Float[Tensor, "height width 5"]:
    """The surface's slant, and which side of a step in depth the pixel is on."""
    log_depth = -depth.inverse.log()
    in_pixel_widths = log_depth * view.camera.focal.mean()
    down, across = torch.gradient(in_pixel_widths)
    relief = (in_pixel_widths - box_mean(in_pixel_widths, 7)) / 3
    shape = torch.stack([across, down, torch.hypot(across, down), relief], -1).asinh() / 2
    return torch.cat([shape, (log_depth - log_depth.median()).tanh()[..., None]], -1)


def position_cues(views: Pair[View], depth: StereoDepth) -> Float[Tensor, "height width 5"]:
    """How the point moves between the views, and how near the photo's edge it is."""
    camera = views[0].camera
    parallax = camera.to_camera_frame(views[1].camera.position) * depth.inverse[..., None]
    pixels = pixel_centres(camera.size, depth.inverse.device)
    to_far_edge = pixels.new_tensor(camera.size[::-1]) - pixels
    return torch.cat([(2 * parallax).tanh(), 2 * ((-to_far_edge / 4).exp() - (-pixels / 4).exp())], -1)


def raw_descriptors(views: Pair[View], view: View, depth: StereoDepth) -> Float[Tensor, "height width 25"]:
    """As MASt3R lays them out: a vector of 24 to be normalised, then the log of its confidence.

    The vector is the cosines and sines of a dozen phases, so a dot product sums the cosines of their differences. The
    phases say where stereo puts the point in two photos, and how it looks. A nearest neighbour is then the pixel that
    looks most alike near the place that stereo expects.
    """
    points = view.camera.unproject(1 / depth.inverse)
    places = torch.cat([each.camera.project(points)[0] for each in views], -1)
    side = max(*views[0].camera.size, *views[1].camera.size)
    grey = view.image.mean(-1)
    contrast = grey - box_mean(grey, 5)
    looks = torch.cat([view.image, 3 * contrast[..., None]], -1)
    phases = torch.cat([places * math.pi / side, places * 2 * math.pi / FINE_PERIOD, COLOUR_PHASE * looks], -1)
    log_confidence = torch.where(depth.measured, -depth.cost, math.log(UNMEASURED_CONFIDENCE))
    return torch.cat([phases.cos(), phases.sin(), log_confidence[..., None]], -1)
