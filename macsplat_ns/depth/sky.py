"""Sky has nothing to match, so stereo hangs it on whatever stands against it. It belongs far away."""

from collections.abc import Mapping
from dataclasses import replace

import cv2
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from macsplat_ns.depth.depth_map import DepthMap
from macsplat_ns.geometry.maps import box_mean, fill_smoothly, resize_mask
from macsplat_ns.geometry.views import View

SIDE = 320
ROUGHNESS = 0.012  # a pixel's difference from those around it, at that size
BLUER, BLUE, GLARE = 0.1, 0.55, 0.93  # blue's lead over red, and its least value in a blue sky and in a white one
BRIGHTER = 1.25  # than the rest of the photo
TOP, SPAN = 0.05, 0.45  # a band of the photo, and the share of it that a sky fills
EDGE_WIDTH, SAME_COLOUR = 8, 0.12
BEYOND = 5  # times the farthest that was measured. Much more would coarsen a viewer's sorting.


def find_skies(views: Mapping[int, View], down: Float[Tensor, "3"]) -> dict[int, Bool[Tensor, "_ _"]]:
    """None, unless at least half of the photos have a wide one: a sunlit wall seldom does that."""
    found = {index: _sky(view.resized(view.camera.scaled(SIDE).size), down) for index, view in views.items()}
    is_outdoors = 2 * sum(is_wide for _, is_wide in found.values()) >= len(found)
    return {index: sky for index, (sky, _) in found.items()} if is_outdoors else {}


def with_sky_far(depth: DepthMap, sky: Bool[Tensor, "_ _"]) -> DepthMap:
    sky = resize_mask(sky, depth.camera.size)
    if not len(measured := depth.inverse_depth[depth.verified & ~sky]):
        return depth
    return replace(
        depth,
        inverse_depth=depth.inverse_depth.masked_fill(sky, measured.kthvalue(len(measured) // 50 + 1).values / BEYOND),
        normals=F.pad(torch.ones(1), (2, 0)).where(sky[..., None], depth.normals),
        verified=depth.verified & ~sky,
    )


def _sky(view: View, down: Float[Tensor, "3"]) -> tuple[Bool[Tensor, "height width"], bool]:
    """Smooth blue or glare that comes down from the photo's top towards the horizon, and whether it is wide."""
    red, green, blue = view.image.unbind(-1)
    is_bright = (blue > GLARE) | ((blue > BLUE) & (blue > red + BLUER) & (blue > green) & (green > red))
    is_smooth = box_mean((view.image - box_mean(view.image, 3)).abs().amax(-1), 3) < ROUGHNESS
    height = (view.camera.rays() @ -(down @ view.camera.rotation)).where(view.valid, -1)
    could_be = is_bright & is_smooth & (height > 0)
    regions = torch.from_numpy(cv2.connectedComponents(could_be.byte().numpy(), connectivity=4)[1])
    is_top = height >= height.quantile(1 - TOP)
    sky = could_be & torch.isin(regions, regions[is_top])
    stands_out = blue[sky].mean() > BRIGHTER * blue[view.valid & ~is_bright].mean()
    if not stands_out:
        return torch.zeros_like(sky), False
    return _to_its_edges(sky, view), bool(sky[is_top].float().mean() > SPAN)


def _to_its_edges(sky: Bool[Tensor, "height width"], view: View) -> Bool[Tensor, "height width"]:
    """Beside a roof or the photo's border, sky is not smooth."""
    colour = fill_smoothly(view.image, sky[..., None].float())
    is_alike = ((view.image - colour).abs().amax(-1) < SAME_COLOUR) | ~view.valid
    for _ in range(EDGE_WIDTH):
        sky = sky | (is_alike & (box_mean(sky.float(), 3) > 0))
    return sky
