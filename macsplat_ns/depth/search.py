"""Each view's planes, from coarse to fine. It runs on the CPU, a thread a view, and always gives the same result."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import NamedTuple

import cv2
import numpy as np
import torch
from jaxtyping import Float, Int, Shaped, UInt32
from torch import Tensor

from macsplat_ns.depth.choice_kernels import adopt, choose
from macsplat_ns.depth.cost_kernels import SAMPLES, Side, pack, price
from macsplat_ns.depth.proposal_kernels import (
    ALIGN,
    BEYOND,
    FIT,
    KEEP,
    NEIGHBOUR,
    NUDGE,
    RANDOM,
    SPREAD,
    THEIRS,
    carry_over,
    propose,
)
from macsplat_ns.geometry.cameras import Camera, baseline
from macsplat_ns.geometry.epipolar import camera_transfer, disparity_rate
from macsplat_ns.geometry.maps import resize, sample_bilinear
from macsplat_ns.geometry.views import View
from macsplat_ns.jit import HALF, single
from macsplat_ns.threads import side_by_side

TRIALS, NEIGHBOURS = 3, 3
SURE, FEW_CELLS = 0.3, 20
EDGE_SHARPNESS, BOND_AT_EDGES = 19.0, 0.09
# In the first rounds planes are mostly wrong, so neighbours hold each other loosely and the views not at all.
LOOSE_ROUNDS, ROUNDS_APART = 8, 4


COARSEST_SIDE = 64
Menu = Int[np.ndarray, "offers 2"]


def menu(reaches: dict[int, list[int]]) -> Menu:
    return np.array([(KEEP, 0), (THEIRS, 0), *((kind, reach) for kind in reaches for reach in reaches[kind])])


EXPLORE = menu({NEIGHBOUR: [1], SPREAD: [3, 6], NUDGE: [2], RANDOM: [2, 2, 2, 3, 3, 3, 4, 4, 6, 8]})
GROW = menu({NEIGHBOUR: [1, 2, 4], SPREAD: [3, 8, 20], FIT: [3, 8, 20], NUDGE: [1, 3, 8], RANDOM: [2, 4]})
POLISH = menu({NEIGHBOUR: [1, 2, 3, 6], SPREAD: [4, 12], FIT: [2, 4, 10, 32], NUDGE: [2, 3, 5, 10]})
SQUARE = menu({ALIGN: [8, 16, 16, 32, 32, 64, 64, 128, 128], SPREAD: [24, 64], BEYOND: [6, 12], NEIGHBOUR: [2]})
TRIM = menu({NEIGHBOUR: [1, 1, 2, 2, 2, 3, 3, 5], SPREAD: [8], FIT: [3, 6, 12], NUDGE: [3, 6]})


@dataclass(frozen=True)
class Level:
    shrink: int
    """How many times smaller the photos are."""
    stride: int
    """Their pixels along a cell's side."""
    rounds: list[Menu]
    neutral: float
    """The mismatch that says nothing for or against a plane. Finer windows match more easily by chance."""
    smoothness: float
    enlargement: int = 4
    """Of the photos that are sampled, which sets how finely a match can be placed."""

    @property
    def window(self) -> Float[np.ndarray, "2 samples"]:
        """A sunflower spiral, in cells. It starts at the centre, and is densest there."""
        index = np.arange(SAMPLES)
        radii, angles = (index / index[-1]) ** 0.7 * (3.2 if self.stride > 1 else 2.5) / self.stride, index * 2.39996
        return np.array([radii * np.cos(angles), radii * np.sin(angles)], np.float32)


def levels(side: int) -> list[Level]:
    """For photos of this long side: halves from about 64 px up, and last a cell for every pixel."""
    halvings = max(1, round(math.log2(side / COARSEST_SIDE)))
    rounds = [[EXPLORE] * 6 + [GROW] * 10, [GROW] * 6 if halvings > 1 else [GROW] * 2 + [POLISH]]
    plan = [(2 ** (halvings - i), 2, rounds[i] if i < 2 else [GROW, POLISH, POLISH]) for i in range(halvings + 1)]
    return [
        Level(shrink, stride, menus, neutral=0.89 - 0.045 * min(i, 3), smoothness=0.18 * 1.2 ** min(i, 3))
        for i, (shrink, stride, menus) in enumerate([*plan, (1, 1, [TRIM])])
    ]


class Restraint(NamedTuple):
    """How hard planes are held back, and within the range of depths. The first two are as in `Side`."""

    caution: float
    fence: float
    bounds: tuple[float, float]
    """Of the result, as multiples of the range's two ends."""


FROM_NOTHING = Restraint(1.0, 3.0, (0.8, 1.2))


class Prior(NamedTuple):
    """What a network believes, which decides where the photos do not."""

    planes: Float[np.ndarray, "rows columns 3"]
    trust: Float[np.ndarray, "rows columns"]
    """From 0 to 1."""


class ViewSearch:
    """One view's best planes so far, and how well each fits."""

    def __init__(self, view: View, far: float, near: float, seed: int = 0, restraint: Restraint = FROM_NOTHING) -> None:
        self.view, self.far, self.near, self.restraint = view, far, near, restraint
        self.random, self.rounds = np.random.default_rng(seed), 0
        self.planes = np.array([[[(self.far + self.near) / 2, 0, 0]]], single)
        self.sureness, self.mismatch, self.spread = np.zeros((3, 1, 1), single)
        self.neighbours: list[ViewSearch] = []
        self.prior: Prior | None = None
        self.wanted = np.ones((1, 1), bool)  # the other cells keep their planes
        self.axes = np.zeros((3, 3), single)

    def camera(self, level: Level) -> Camera:
        height, width = (max(2, side // (level.shrink * level.stride)) for side in self.view.camera.size)
        return self.view.camera.resized((height, width))

    def enter(self, level: Level) -> None:
        self.grid = camera = self.camera(level)
        self.planes = subdivided(self.planes, camera.size)
        self.sureness, self.mismatch = enlarged(self.sureness, camera.size), enlarged(self.mismatch, camera.size)
        self.wanted = enlarged(self.wanted.astype(np.uint8), camera.size) > 0
        self.photo = packed(
            self.view, (camera.size[0] * level.stride, camera.size[1] * level.stride), level.enlargement
        )
        self.bonds = level.smoothness * bonds(resize(self.view.image, camera.size, "area")).numpy()
        self.typical, self.sides = float(np.median(self.planes[..., 0])), {}
        if self.prior is not None:
            self.prior = Prior(subdivided(self.prior.planes, camera.size), enlarged(self.prior.trust, camera.size))

    def towards(self, other: "ViewSearch") -> Side:
        if other not in self.sides:
            matrix = camera_transfer(self.grid, other.grid).numpy()
            rates = disparity_rate(self.grid, other.grid, torch.full(self.grid.size, self.typical))
            numbers = single([self.grid.focal.mean(), rates.median().clamp(1e-3, 1e6), self.far, self.near])
            numbers = *numbers, self.axes, self.grid.principal_point.numpy().copy(), *single(self.restraint[:2])
            self.sides[other] = Side._make((self.photo, matrix[:, :3].copy(), matrix[:, 3].copy(), *numbers))
        return self.sides[other]

    def improved(self, level: Level, menu: Menu) -> tuple[np.ndarray, ...]:
        """The planes, sureness and mismatch after one more round."""
        other = self.neighbours[self.rounds % len(self.neighbours)]
        own, their = self.towards(self.neighbours[0]), other.towards(self)
        back = self.towards(other).at_infinity
        theirs = carry_over(other.planes, other.sureness, their.at_infinity, back, their.epipole, self.planes)
        # A surface that faces both cameras alike is the likeliest to match.
        facing = -HALF * (their.epipole[:2] - own.principal_point * their.epipole[2]) / own.focal**2
        known_axes = own.axes[: max(1, own.axes.any(1).sum())]
        setting = own.far, own.near, own.speed, own.focal, facing, known_axes, own.principal_point
        offers = propose(self.planes, self.sureness, theirs, menu, *setting, self.random)
        if self.prior is not None:
            offers[..., -1] = self.prior.planes
        costs, mismatches = self.prices(offers, level)
        believed, trust = self.prior or (self.planes, np.zeros_like(self.sureness))
        firmness = self.bonds * single(min(1, (self.rounds + 1) / LOOSE_ROUNDS))
        chosen = choose(offers, costs, self.wanted, firmness, own.speed, believed, trust)
        return adopt(offers, costs, mismatches, chosen, self.wanted, self.sureness, self.mismatch)

    def prices(
        self, offers: Float[np.ndarray, "rows columns 3 offers"], level: Level
    ) -> Float[np.ndarray, "2 rows columns offers"]:
        """Costs and mismatches, against all the neighbours. They are not set where a cell is not wanted."""
        prices, turns = np.empty((3, *offers[:, :, 0].shape), single), len(self.neighbours)
        setting = level.window, single(level.neutral), self.rounds >= ROUNDS_APART
        for turn, other in enumerate(self.neighbours):
            theirs = other.towards(self), other.planes, other.sureness
            price(offers, self.wanted, self.towards(other), *theirs, *setting, turn, turns, prices)
        return prices[:2]

    def narrow_range(self) -> None:
        """To the depths of the sure cells, with room for what only one view sees."""
        if len(sure := self.planes[self.sureness > SURE, 0]) > FEW_CELLS:
            far, near = np.quantile(sure, [0.02, 0.98]).clip(min=1e-4).tolist()
            self.far = max(0.65 * far, 0.97 * far - 0.5 * (near - far))
            self.near = min(1.2 * near, 1.02 * near + 0.3 * (near - far))

    def take_median(self, trials: Sequence["ViewSearch"]) -> None:
        """Searches go wrong in different places. Where they differ at all, the photos say little."""
        planes, sureness = (np.stack(each) for each in zip(*((t.planes, t.sureness) for t in trials), strict=True))
        middle = (planes[..., 0].argsort(0)[len(trials) // 2], *np.indices(self.sureness.shape, sparse=True))
        self.planes, self.sureness = planes[middle], sureness[middle]
        self.spread = np.ptp(planes[..., 0], axis=0)
        self.narrow_range()


def search_planes(views: Sequence[View]) -> list[ViewSearch]:
    """The views are on the CPU, about one unit apart. Each is compared with its nearest few."""
    plan = levels(max(side for view in views for side in view.camera.size))
    coarse, fine = plan[:2], plan[2:]
    neighbours = [nearest(views, view) for view in views]
    closest_pairs = sorted({(min(own, found[0]), max(own, found[0])) for own, found in enumerate(neighbours)})
    ranges = [shared_range(view.camera, views[found[0]].camera) for view, found in zip(views, neighbours, strict=True)]
    trials = [[ViewSearch(view, *ranges[index], seed) for index, view in enumerate(views)] for seed in range(TRIALS)]
    for searches in trials:
        for search, found in zip(searches, neighbours, strict=True):
            search.neighbours = [searches[other] for other in found]
    for level in coarse:
        search_level([search for searches in trials for search in searches], level)
        for searches in trials:
            for search in searches:
                search.narrow_range()
            for first, second in closest_pairs:
                match_exposure(searches[first], searches[second], level)
    for index, search in enumerate(trials[0]):
        search.take_median([trial[index] for trial in trials])
    for level in fine:
        search_level(trials[0], level)
    return trials[0]


def nearest(views: Sequence[View], view: View) -> list[int]:
    """The nearest first. One in the very same place says nothing of depth."""
    distances = {index: baseline(view.camera, other.camera) for index, other in enumerate(views)}
    return sorted((index for index in distances if distances[index] > 0), key=distances.__getitem__)[:NEIGHBOURS]


def search_level(searches: Sequence[ViewSearch], level: Level, rounds: Iterable[Menu] | None = None) -> None:
    side_by_side(ViewSearch.enter, searches, repeat(level))
    for menu in rounds or level.rounds:
        results = side_by_side(ViewSearch.improved, searches, repeat(level), repeat(menu))
        for search, result in zip(searches, results, strict=True):
            search.planes, search.sureness, search.mismatch = result
            search.rounds += 1


def match_exposure(first: ViewSearch, second: ViewSearch, level: Level) -> None:
    camera, other, sure = first.camera(level), second.camera(level), torch.from_numpy(first.sureness > SURE)
    if sure.sum() > FEW_CELLS:
        pixels, _ = other.project(camera.unproject(1 / torch.from_numpy(first.planes[..., 0]))[sure])
        own = resize(first.view.image, camera.size, "area")[sure]
        theirs = sample_bilinear(resize(second.view.image, other.size, "area"), pixels)
        gain = ((own + 0.03) / (theirs + 0.03)).median(0).values.sqrt()
        first.view = replace(first.view, image=first.view.image / gain)
        second.view = replace(second.view, image=second.view.image * gain)


def shared_range(camera: Camera, other: Camera) -> tuple[float, float]:
    """The inverse depths, between 0.4 and 1000 baselines away, at which the cameras would have much in common."""
    candidates = torch.logspace(-3, 0.4, 96)
    directions = camera.resized((16, 16)).rays() @ camera.rotation.T
    shared = other.contains(*other.project(camera.position + directions / candidates[:, None, None, None])).sum((1, 2))
    possible = candidates[shared >= 0.3 * shared.max()]
    return 0.9 * float(possible.min()), 1.1 * float(possible.max())


def subdivided(planes: Float[np.ndarray, "_ _ 3"], size: tuple[int, int]) -> Float[np.ndarray, "rows columns 3"]:
    height, width = single(planes.shape[0] / size[0]), single(planes.shape[1] / size[1])
    y, x = (np.arange(size[0], dtype=single) + 0.5) * height, (np.arange(size[1], dtype=single) + 0.5) * width
    parts = planes.take(y.astype(int), 0).take(x.astype(int), 1)
    inverse, across, down = np.moveaxis(parts, -1, 0)
    inverse += across * (x % 1 - 0.5) + down * (y[:, None] % 1 - 0.5)
    across *= width
    down *= height
    return parts


def enlarged(values: Shaped[np.ndarray, "_ _"], size: tuple[int, int]) -> Shaped[np.ndarray, "rows columns"]:
    return cv2.resize(values, size[::-1], interpolation=cv2.INTER_NEAREST)


def packed(view: View, size: tuple[int, int], enlargement: int) -> UInt32[np.ndarray, "rows columns"]:
    rows, columns = enlargement * size[0], enlargement * size[1]
    # In 16 bits, which OpenCV clips where a cubic overshoots.
    colours = (resize(view.image, size, "area").numpy() * 65535).clip(0, 65535).astype(np.uint16)
    colours = cv2.resize(colours, (columns, rows), interpolation=cv2.INTER_CUBIC)
    return pack(colours, enlarged(view.valid.byte().numpy(), (rows, columns)))


def bonds(image: Float[Tensor, "rows columns 3"]) -> Float[Tensor, "2 rows columns"]:
    """Weak across the photo's edges, where depth may jump."""
    contrast = torch.stack([(image.roll(-1, axis) - image).abs().mean(-1) for axis in (1, 0)])
    return BOND_AT_EDGES + (1 - BOND_AT_EDGES) / (1 + (EDGE_SHARPNESS * contrast).square())
