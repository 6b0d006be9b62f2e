"""Which way is down: from how people hold a camera, a gimbal, an orbit, or the scene's own vertical edges."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from macsplat_ns.geometry.cameras import Camera
from macsplat_ns.geometry.views import View
from macsplat_ns.threads import side_by_side

# People hold a camera nearly level from side to side, but point it up and down freely.
USUAL_ROLL, USUAL_PITCH = math.radians(2), math.radians(20)
MAX_ROLL, MAX_PITCH = math.radians(10), math.radians(40)
LEVEL_SHARE = 0.8  # of the cameras. The rest may be held any way.
GIMBAL_ERROR, ORBIT_ERROR, MIN_ORBIT = math.radians(3), math.radians(2), math.radians(15)  # root mean squares
EDGE_SIDE, MIN_LENGTH = 640, 20  # pixels
EDGE_ERROR = math.radians(1)
HYPOTHESES = 2000
MIN_SHARE, MIN_EDGES = 0.2, 12  # of all the edges' length, and in each photo
MIN_SPREAD = math.radians(5)  # edges that lie side by side do not say where they meet

Edges = tuple[Float[Tensor, "count 3"], Float[Tensor, " count"]]
"""For each straight edge, the normal of the plane through it and its camera, and its length."""


def down_from_cameras(cameras: Sequence[Camera]) -> Float[Tensor, "3"]:
    """Square to every camera's x axis. Where those are parallel, the cameras' y axes decide."""
    rights, downs, _ = torch.stack([camera.rotation for camera in cameras]).unbind(2)
    down, rolls, is_level = downs[0], torch.zeros(len(cameras)), torch.ones(len(cameras), dtype=torch.bool)
    for _ in range(2):
        stiffness = (USUAL_PITCH / USUAL_ROLL) ** 2 * rights[is_level].T @ rights[is_level] + torch.eye(3)
        down = F.normalize(torch.linalg.solve(stiffness, downs[is_level].mean(0)), dim=0)
        rolls = (rights @ down).abs()
        is_level = rolls <= rolls.quantile(LEVEL_SHARE, interpolation="higher")
    is_determined = (
        len(cameras) > 3 and torch.linalg.eigvalsh(rights.T @ rights / len(cameras))[1] > (2 * MIN_ORBIT) ** 2
    )
    were_level = (rolls < math.sin(MAX_ROLL)) & (downs @ down > (0 if is_determined else math.cos(3 * USUAL_PITCH)))
    return down if were_level.float().mean() >= LEVEL_SHARE else downs[0]


def down_from_gimbal(cameras: Sequence[Camera], pitches: Sequence[float | None]) -> Float[Tensor, "3"] | None:
    """A gimbal allows no roll. Some drones write a pitch of 0 whatever it was, and the cameras must bear out others."""
    if not any(pitches):
        return None
    tagged = [(camera, math.radians(p)) for camera, p in zip(cameras, pitches, strict=True) if p is not None]
    downs = torch.stack([camera.rotation @ torch.tensor([0, math.cos(p), -math.sin(p)]) for camera, p in tagged])
    down = F.normalize(downs.median(0).values, dim=0)
    return down if (downs - down).norm(dim=1).median() < GIMBAL_ERROR else None


def down_from_orbit(cameras: Sequence[Camera]) -> Float[Tensor, "3"] | None:
    """The one axis that all the cameras turned about, however they were tilted. Not that of an arc over the top."""
    rotations = torch.stack([camera.rotation for camera in cameras])
    changes = rotations - (mean := rotations.mean(0))
    variances, axes = torch.linalg.eigh((changes @ changes.mT).mean(0))
    right, down, ahead = axes[:, 0] @ mean
    is_orbit = len(cameras) > 3 and variances[0] < ORBIT_ERROR**2 and variances[1] > MIN_ORBIT**2
    return axes[:, 0] * (2 * down + ahead).sign() if is_orbit and right.abs() < math.sin(3 * MAX_ROLL) else None


def down_from_edges(views: Sequence[View], strictness: float = 1.0) -> Float[Tensor, "3"] | None:
    """The vanishing point of the straight edges that are about vertical, if there are enough of them.

    `strictness` scales how many that takes.
    """
    return _vanishing_down(_edges_of(views), views, strictness)


def _vanishing_down(edges: Edges, views: Sequence[View], strictness: float = 1.0) -> Float[Tensor, "3"] | None:
    planes, lengths = edges
    least_count, least_share = strictness * MIN_EDGES * len(views), strictness * MIN_SHARE
    if len(planes) < MIN_EDGES * len(views):
        return None
    guess = down_from_cameras([view.camera for view in views])
    random = torch.Generator().manual_seed(0)
    first, second = torch.multinomial(lengths, 2 * HYPOTHESES, True, generator=random).chunk(2)
    hypotheses = F.normalize(torch.linalg.cross(planes[first], planes[second]), dim=1)
    is_plausible = (hypotheses @ guess).abs() > math.cos(MAX_PITCH)
    is_plausible &= (hypotheses @ views[0].camera.rotation[:, 0]).abs() < math.sin(MAX_ROLL)
    down = hypotheses[((((hypotheses @ planes.T).abs() < EDGE_ERROR) * lengths).sum(1) * is_plausible).argmax()]
    spread = 0.0
    for _ in range(3):
        weights = lengths * (1 - (planes @ down / (2 * EDGE_ERROR)).square()).clamp_min(0).square()
        variances, axes = torch.linalg.eigh(planes.T * weights @ planes / weights.sum().clamp_min(1e-9))
        down, spread = axes[:, 0] * (axes[:, 0] @ guess).sign(), variances[1].sqrt()
    vertical = (planes @ down).abs() < EDGE_ERROR
    is_supported = vertical.sum() >= least_count and lengths[vertical].sum() > least_share * lengths.sum()
    return down if is_plausible.any() and is_supported and spread > MIN_SPREAD else None


def scene_axes(views: Sequence[View]) -> Float[Tensor, "axes 3"]:
    """Down, and then the two directions of the walls, as far as the straight edges show them."""
    planes, lengths = edges = _edges_of(views)
    if (down := _vanishing_down(edges, views)) is None:
        return torch.zeros(0, 3)
    # An edge at the camera's own height fits every heading.
    lengths = lengths * ((planes @ down).abs() > 2 * EDGE_ERROR) * ((planes @ down).abs() < math.cos(MIN_SPREAD))
    first = F.normalize(torch.linalg.cross(down, views[0].camera.rotation[:, 2] + 0.01), dim=0)
    angles = torch.linspace(0, math.pi, 721)[:-1, None]
    headings = angles.cos() * first + angles.sin() * torch.linalg.cross(down, first)
    votes = ((1 - (headings @ planes.T / EDGE_ERROR).square()).clamp_min(0) @ lengths).view(2, -1)
    best = votes.sum(0).argmax()
    if votes[:, best].sum() < max(MIN_SHARE * lengths.sum(), 2 * votes.sum(0).median()):
        return down[None]
    return torch.cat([down[None], headings.view(2, -1, 3)[:, best]])


def _edges_of(views: Sequence[View]) -> Edges:
    planes, lengths = zip(*side_by_side(_edges, views), strict=True)
    return torch.cat(planes), torch.cat(lengths)


def _edges(view: View) -> Edges:
    view = view.resized(view.camera.scaled(min(EDGE_SIDE, max(view.camera.size))).size)
    grey = cv2.cvtColor(view.image.clamp(0, 1).numpy(), cv2.COLOR_RGB2GRAY)
    found = cv2.createLineSegmentDetector().detect((255 * grey).astype(np.uint8))[0]
    ends = torch.zeros(0, 2, 2) if found is None else torch.from_numpy(found).view(-1, 2, 2) + 0.5
    lengths = (ends[:, 0] - ends[:, 1]).norm(dim=1)
    rays = F.pad((ends - view.camera.principal_point) / view.camera.focal, (0, 1), value=1.0) @ view.camera.rotation.T
    planes, is_long = F.normalize(torch.linalg.cross(rays[:, 0], rays[:, 1]), dim=1), lengths > MIN_LENGTH
    return planes[is_long], lengths[is_long]
