"""A blurred layer behind the surfaces and a little past the photos' edges, so that gaps show a plausible colour."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from macsplat_ns.geometry.cameras import pixel_centres
from macsplat_ns.geometry.gaussians import Gaussians, sh_from_colour
from macsplat_ns.geometry.maps import (
    box_max,
    box_mean,
    fill_smoothly,
    resize,
    resize_mask,
    sample_bilinear,
    sample_nearest,
)
from macsplat_ns.geometry.views import View

CELL = 5  # pixels
RIM = 2  # cells
SETBACK = 1.12  # of the depth of the farthest surface nearby
OPACITY, SCALE = 0.45, 0.8  # the scale is in cells
MARGIN, FADE = 0.25, 0.2  # of the photo's long side
HIDDEN_CELLS, REACHES = 64, (3, 9, 21)  # along the long side, and how many of them each layer looks across
FARNESS = 16  # the power of depth that weighs a cell, so that the farthest surface within reach decides
HIDDEN_SETBACK, HIDDEN_OPACITY = 1.06, 0.7
DOME_CELLS, DOME_SETBACK = (34, 128), 1.4  # from a little under the horizon to the zenith, and all round
GAP = 1.08  # in depth, from one layer to the next


def backdrop(views: Sequence[View], sh_count: int, reach: float = math.inf) -> tuple[Gaussians, ...]:
    """The views carry predicted depth. Each adds only what the earlier ones lack, and hides nothing that any sees.

    Nothing lies at more than `reach` times the depth of the surface before it.
    """
    parts = []
    for index, view in enumerate(views):
        layer = backdrop_of(view, sh_count)
        inside, nearness = compared_with(view, layer.means, 1)
        keep = (layer.opacities > 0) & ~(inside & (nearness * reach < 1))
        for place, other in enumerate(views):
            if place != index:
                inside, nearness = compared_with(other, layer.means)
                keep &= ~(inside & (nearness > (0.75 if place < index else 0.98)))
        parts.append(layer[keep])
    return tuple(parts)


def hidden_background(views: Sequence[View]) -> tuple[Gaussians, ...]:
    """The far surfaces, carried on behind the near ones for as far as a wide step may uncover them."""
    parts = []
    for view in views:
        assert view.depth is not None
        cells = view.camera.scaled(min(HIDDEN_CELLS, max(view.camera.size) // 4))
        farness = (view.depth / view.depth.median()).clamp(0.05, 20).double() ** FARNESS * view.valid
        sums = resize(
            torch.dstack([view.image, 1 / view.depth, torch.ones_like(farness)]) * farness[..., None],
            cells.size,
            "area",
        )
        nearer = resize(view.depth[..., None], cells.size, "area")[..., 0]
        for reach in REACHES:
            spread = box_mean(box_mean(sums, reach), reach)
            means = (spread[..., :4] / spread[..., 4:]).float()
            depth = HIDDEN_SETBACK / means[..., 3]
            layer = _blobs(cells.unproject(depth), depth / cells.focal.mean(), means[..., :3], HIDDEN_OPACITY, 1)
            keep = (depth > GAP * HIDDEN_SETBACK * nearer) & resize_mask(view.valid, cells.size)
            nearer = nearer.where(~keep, depth / HIDDEN_SETBACK)
            for other in (other for other in views if other is not view):
                inside, nearness = compared_with(other, layer.means, 3)
                keep &= ~(inside & (nearness > 1))
            parts.append(layer[keep])
    return tuple(parts)


def sky_dome(views: Sequence[View], down: Float[Tensor, "3"]) -> Gaussians:
    """Behind and around the valid pixels, which are sky. It stays open at the back, where no photo looked."""
    sky_depths = torch.cat([view.depth[view.valid] for view in views if view.depth is not None])
    centre = torch.stack([view.camera.position for view in views]).mean(0)
    forward = sum(view.camera.rotation[:, 2] for view in views) + 1e-3 * views[0].camera.rotation[:, 0]
    right = F.normalize(torch.linalg.cross(down, forward), dim=0)
    step = 2 * math.pi / DOME_CELLS[1]
    heading, rise = ((pixel_centres(DOME_CELLS) - torch.tensor([DOME_CELLS[1] / 2, 2])) * step)[..., None].unbind(-2)
    level = heading.sin() * right + heading.cos() * torch.linalg.cross(right, down)
    radius = DOME_SETBACK * float(sky_depths.max())
    means, sums = centre + radius * (rise.cos() * level - rise.sin() * down), torch.zeros(*DOME_CELLS, 4)
    for view in views:
        pixels, depth = view.camera.project(means)
        shares = view.valid[..., None].float()
        blurred = box_mean(torch.dstack([view.image * shares, shares]), 5)
        size = pixels.new_tensor(view.camera.size[::-1])
        inwards = (4 * pixels.minimum(size - pixels) / size).clamp(0, 1).prod(-1)  # so that no border shows
        sums += sample_bilinear(blurred, pixels) * (inwards * (depth > 0))[..., None]
    colour = fill_smoothly(sums[..., :3] / sums[..., 3:].clamp_min(1e-6), (10 * sums[..., 3:]).clamp_max(1))
    is_near_seen = box_mean(sums[..., 3].sum(0, keepdim=True), DOME_CELLS[1] // 4 + 1) > 0
    return _blobs(means, torch.full(DOME_CELLS, radius * step), colour, 0.9, 1)[is_near_seen.expand(DOME_CELLS)]


def compared_with(
    view: View, points: Float[Tensor, "*batch 3"], side: int = 9
) -> tuple[Bool[Tensor, "*batch"], Float[Tensor, "*batch"]]:
    """Whether the view faces each point, and the depth of the surface there over the point's."""
    assert view.depth is not None
    pixels, depth = view.camera.project(points)
    inside = view.camera.contains(pixels, depth) & sample_nearest(view.valid, pixels)
    return inside, sample_nearest(box_max(view.depth, side), pixels) / depth


def backdrop_of(view: View, sh_count: int) -> Gaussians:
    assert view.depth is not None
    rows, columns = (max(2 * RIM + 1, side // CELL) for side in view.camera.size)
    margin = round(MARGIN * max(rows, columns))
    size = rows + 2 * margin, columns + 2 * margin
    camera = view.camera.resized((rows, columns)).cropped(-float(margin), -float(margin), size)

    def spread(values: Tensor, weights: Tensor) -> Tensor:
        """Out to the margin, and into cells of little weight."""
        return fill_smoothly(*(F.pad(each, (0, 0, *[margin] * 4)) for each in (values, weights)))

    cells = resize(torch.dstack([view.image, 1 / view.depth, view.valid]), (rows, columns), "area")
    colour, inverse, valid = cells[..., :3], cells[..., 3:4], (cells[..., 4:] > 0.99).float()
    far = box_max(1 / inverse[..., 0], 5)[..., None]
    # What shows beside a foreground object is the background, so colours come from the cells that lie far.
    colour = spread(colour, valid * (20 * (1 - inverse * far)).exp())
    depth = SETBACK / spread(1 / far, valid)[..., 0].clamp_min(1e-6)
    # What the user masked stays empty, but an invalid rim is only padding or a lens's corner.
    unmasked = F.pad(valid[None, RIM:-RIM, RIM:-RIM, 0], [RIM + margin] * 4, mode="replicate")[0] > 0

    half = depth.new_tensor([columns, rows]) / 2
    outside = ((pixel_centres(size, depth.device) - margin - half).abs() - half).clamp_min(0).norm(dim=-1)
    opacities = OPACITY * (-outside / (FADE * max(rows, columns))).exp() * (unmasked & (outside < margin))
    return _blobs(camera.unproject(depth), depth / camera.focal.mean(), colour, opacities, sh_count)


def _blobs(
    means: Float[Tensor, "rows columns 3"],
    cell_widths: Float[Tensor, "rows columns"],
    colour: Float[Tensor, "rows columns 3"],
    opacities: Float[Tensor, "rows columns"] | float,
    sh_count: int,
) -> Gaussians:
    return Gaussians(
        means=means,
        scales=(SCALE * cell_widths)[..., None].expand(-1, -1, 3),
        quats=means.new_tensor([1, 0, 0, 0]).expand(*cell_widths.shape, 4),
        opacities=opacities * torch.ones_like(cell_widths),
        sh=F.pad(sh_from_colour(colour)[..., None, :], (0, 0, 0, sh_count - 1)),
    )
