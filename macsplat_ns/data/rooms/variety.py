"""Places as different people would photograph them, so that a network learns geometry and not one look."""

import math
from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np
from jaxtyping import Float

from macsplat_ns.data.rooms.furnishing import BOX, CYLINDER, ELLIPSOID, SHELL_COUNT, SOLID, Furnisher, Material, Spot
from macsplat_ns.data.rooms.photography import orbit_cameras, stroll_cameras
from macsplat_ns.geometry.cameras import Camera, pixel_centres

Place = Literal["room", "white room", "studio", "outdoors"]
PLACES: tuple[Place, ...] = ("room", "white room", "studio", "outdoors")
SHARES = (0.25, 0.17, 0.35, 0.23)
STROLL_SHARE = 0.6  # outside studios
TABLE_HEIGHT = 0.6
SKY_RADIUS = 55.0  # a depth map holds 65 m
MIDDLE = Spot(0.0, 0.0, 0.0)


def varied_scene(
    random: np.random.Generator, count: int, size: tuple[int, int], place: Place | None = None
) -> tuple[np.ndarray, list[Camera]]:
    """An array of `SOLID`, and `count` cameras in it."""
    place = place or PLACES[random.choice(len(PLACES), p=SHARES)]
    builder = _Builder(random)
    build = {"room": builder.room, "white room": builder.white_room, "studio": builder.studio}
    solids = build.get(place, builder.outdoors)()
    bearing = random.uniform(0, 2 * math.pi)
    reach, height = (30, random.uniform(15, 60)) if place == "outdoors" else (random.uniform(0, 1.8), 2.4)
    solids["lamp"] = reach * math.cos(bearing), reach * math.sin(bearing), height
    walk = stroll_cameras if place != "studio" and random.random() < STROLL_SHARE else orbit_cameras
    return solids, walk(random, count, size)


class _Builder(Furnisher):
    def room(self) -> np.ndarray:
        self.furnish()
        for _ in range(self.random.integers(1, 5)):
            self.chair(self.around(0.9, 2.0))
        for _ in range(self.random.integers(3)):
            self.pole(self.around(1.95, 2.3))
        self.model()
        return self.refinished()

    def white_room(self) -> np.ndarray:
        solids = self.room()
        is_white = self.random.random(len(solids)) < 0.35
        is_white[1:SHELL_COUNT] = True
        for index in np.flatnonzero(is_white):
            self.make_plain(solids[index], self.random.normal(self.uniform(0.7, 0.85), 0.015, 3))
        return solids

    def studio(self) -> np.ndarray:
        """A model on a bench, before walls that are black or plain."""
        self.furnish()
        del self.solids[SHELL_COUNT:]
        width, depth = self.uniform(0.9, 2.4, 2).tolist()
        self.add(BOX, self.near(MIDDLE, 0.15), 0.0, (width, depth, TABLE_HEIGHT), self.any_material())
        self.model()
        solids, is_dark = self.refinished(), self.random.random() < 0.6
        backdrop = self.random.normal(1, 0.06, 3) * (self.uniform(0, 0.05) if is_dark else self.uniform(0.2, 0.8))
        for solid in solids[:SHELL_COUNT]:
            self.make_plain(solid, backdrop)
        if self.random.random() < 0.7:
            self.make_plain(solids[SHELL_COUNT], self.random.normal(1, 0.03, 3) * self.random.choice([0.02, 0.5, 0.9]))
        return solids

    def outdoors(self) -> np.ndarray:
        """A square, at about a quarter of life size."""
        uniform, materials, across = self.uniform, self.materials, 2 * SKY_RADIUS
        ground = (materials.leaves, materials.floor, materials.wall)[self.random.integers(3)]()
        self.add(CYLINDER, MIDDLE, -0.1, (across, across, 0.1), ground)
        self.add(ELLIPSOID, MIDDLE, -SKY_RADIUS, (across, across, across), Material(np.ones((3, 3)), is_sky=True))
        for _ in range(SHELL_COUNT - 2):  # these cast no shadows, so they are the far ones
            size = self.size((14.0, 14.0, 5.0), 0.6)
            self.add(int(self.random.integers(3)), self.around(20.0, 35.0), -1.0, size, self.any_material())
        for side in range(5):
            self.house(MIDDLE.moved(0.0, 0.0, 1.26 * side + uniform(-0.2, 0.2)).moved(0.0, -uniform(2.8, 6)))
        for _ in range(self.random.integers(2, 7)):
            self.tree(self.around(2.6, 8.0))
        for _ in range(self.random.integers(4)):
            (self.pole, self.fence)[self.random.integers(2)](self.around(2.0, 3.5))
        self.add(int(self.random.integers(2)), MIDDLE, 0.0, (*uniform(0.3, 0.9, 2), TABLE_HEIGHT), materials.wall())
        self.model()
        solids = self.refinished()
        blue, cloud = np.array([0.3, 0.5, 0.85]) * uniform(0.6, 1.1), np.full(3, uniform(0.7, 1.1))
        self.make_plain(solids[1], blue + uniform() * (cloud - blue))
        solids[1]["palette"][2], solids[1]["frequency"], solids[1]["contrast"] = cloud, 0.08, uniform(0, 4)
        return solids

    def house(self, front: Spot) -> None:
        (width, depth, height), wall = self.size((3.8, 2.0, 2.2), 0.5), self.materials.wall()
        spot, glass = front.moved(0.0, -depth / 2, self.uniform(-0.3, 0.3)), self.materials.fabric()
        self.add(BOX, spot, 0.0, (width, depth, height), wall)
        if self.random.random() < 0.6:
            side = depth / math.sqrt(2)
            self.add(BOX, spot, height - side / 2, (0.98 * width, side, side), self.materials.wood(), math.pi / 4)
        columns, window = int(self.random.integers(2, 5)), self.size((0.35, 0.1, 0.5), 0.4)
        for column in range(columns):
            place = spot.moved(((column + 0.5) / columns - 0.5) * width, depth / 2)
            for bottom in np.arange(0.3, height - window[2], 0.95).tolist():
                self.add(BOX, place, bottom, window, glass)
        if self.random.random() < 0.5:
            self.add(BOX, spot.moved(self.uniform(-1, 1), depth / 2), 0.0, self.size((0.6, 0.5, height), 0.4), wall)

    def tree(self, spot: Spot) -> None:
        trunk, leaves = self.size((0.14, 0.14, 1.6), 0.5), self.materials.leaves()
        self.add(CYLINDER, spot, 0.0, trunk, self.materials.wood())
        for _ in range(4):
            bottom = trunk[2] + self.uniform(-0.4, 0.4)
            self.add(ELLIPSOID, self.near(spot, 0.35), bottom, self.size((0.6, 0.6, 0.5), 0.6), leaves)

    def pole(self, spot: Spot) -> None:
        size = self.size((0.04, 0.04, 1.6), 0.4)
        self.add(CYLINDER, spot, 0.0, size, self.any_material())
        self.add(int(self.random.integers(3)), spot, size[2], self.size((0.25, 0.2, 0.2), 0.5), self.any_material())

    def fence(self, spot: Spot) -> None:
        (gap, thickness, height), finish = self.size((0.22, 0.03, 0.7), 0.4), self.any_material()
        self.add(BOX, spot, height, (6 * gap, thickness, thickness), finish)
        for post in range(-3, 4):
            self.add(BOX, spot.moved(post * gap, 0.0), 0.0, (thickness, thickness, height), finish)

    def chair(self, spot: Spot) -> None:
        frame, seat, leg = self.any_material(), self.any_material(), self.uniform(0.02, 0.045)
        self.add(BOX, spot, 0.42, (0.42, 0.42, 0.04), seat)
        self.add(BOX, spot.moved(0.0, -0.2), 0.62, (0.42, 0.04, 0.22), seat)
        for x, y in ((-0.19, -0.19), (0.19, -0.19), (-0.19, 0.19), (0.19, 0.19)):
            self.add(CYLINDER, spot.moved(x, y), 0.0, (leg, leg, 0.8 if y < 0 else 0.42), frame)

    def model(self) -> None:
        """Bodies and thin beams on the table, which hide each other. Most of one model's parts look alike."""
        uniform = self.uniform
        main, shape, bulk = self.any_material(), int(self.random.integers(3)), uniform(0.12, 0.33)
        for part in range(self.random.integers(4, 30)):
            is_body = part < 2 or self.random.random() < 0.4
            size = self.size((bulk, bulk, bulk) if is_body else (0.04, 0.04, 0.3), 0.65)
            spot = MIDDLE.moved(self.random.normal(0, 0.15), self.random.normal(0, 0.15), uniform(0, 6.3))
            bottom = TABLE_HEIGHT + max(0.0, uniform(-0.25, 0.25))
            finish = main if self.random.random() < 0.6 else self.any_material()
            finish = finish._replace(frequency=3 * finish.frequency, tile=(finish.tile[0] / 3, finish.tile[1] / 3))
            own_shape = shape if self.random.random() < 0.6 else int(self.random.integers(3))
            self.add(own_shape, spot, bottom, size, finish, uniform(-1.5, 1.5) if uniform() < 0.4 else 0.0)

    def around(self, nearest: float, farthest: float) -> Spot:
        turned = MIDDLE.moved(0.0, 0.0, self.uniform(0, 6.3))
        return turned.moved(0.0, self.uniform(nearest, farthest), self.uniform(-0.6, 0.6))

    def any_material(self) -> Material:
        materials = self.materials
        kinds = materials.wall, materials.wood, materials.fabric, materials.artwork, materials.paint
        return kinds[self.random.integers(len(kinds))]()

    def refinished(self) -> np.ndarray:
        """Each material in other hues, with a finer or coarser pattern or none, and perhaps glossy."""
        solids, seeds = np.array(self.solids, dtype=SOLID), {}
        for solid in solids:
            random = np.random.default_rng(seeds.setdefault(solid["palette"].tobytes(), self.random.integers(2**32)))
            grey = solid["palette"].mean(1, keepdims=True)
            hues = random.permutation(solid["palette"], 1) if random.random() < 0.5 else solid["palette"]
            solid["palette"] = (grey + random.uniform(0, 1.1) * (hues - grey)) * random.uniform(0.35, 1.2)
            solid["frequency"] *= 2 ** random.uniform(-1, 2)
            solid["tile"] *= 2 ** random.uniform(-2, 0.5)
            solid["grain"] *= random.uniform(0, 3)
            solid["gloss"] = max(0, random.uniform(-0.6, 0.7))
            if random.random() < 0.12:
                self.make_plain(solid, solid["palette"][1].clip(min=0) ** random.choice([0.1, 1, 4]))
        return solids

    @staticmethod
    def make_plain(solid: np.void, colour: Float[np.ndarray, "3"]) -> None:
        solid["palette"], solid["seam"], solid["tile_share"], solid["grain"] = colour, 0, 0, 0.01
        solid["gloss"] *= colour.mean()


@dataclass(frozen=True)
class Film:
    """How one scene's light becomes pixel values."""

    gain: float
    gamma: float
    flicker: float
    """The spread of exposure between photos. White balance has a third of it."""
    noise: float
    vignette: float
    """The share of light that the corners lose."""
    distortion: float
    """How far the lens moves the corners, as a share of their radius. No camera file records it."""
    blur: float
    """In pixels."""

    @staticmethod
    def drawn(random: np.random.Generator) -> "Film":
        uniform = random.uniform
        return Film(
            gain=uniform(0.8, 1.5),
            gamma=uniform(0.8, 1.4),
            flicker=0.15 * uniform() ** 2,
            noise=uniform(0, 0.008),
            vignette=0.3 * uniform() ** 2,
            distortion=0.01 * uniform(-1, 1) ** 3,
            blur=uniform(0.2, 0.7),
        )

    def develop(
        self, light: Float[np.ndarray, "height width 3"], random: np.random.Generator
    ) -> Float[np.ndarray, "height width 3"]:
        half = np.array(light.shape[1::-1], np.float32) / 2
        offsets = pixel_centres((light.shape[0], light.shape[1])).numpy() - half
        radii_squared = np.square(offsets).sum(-1, keepdims=True) / np.square(half).sum()
        x, y = np.moveaxis(offsets * (1 + self.distortion * radii_squared) + half - 0.5, -1, 0)
        bent = cv2.remap(light, x, y, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
        focused = cv2.GaussianBlur(bent, (5, 5), self.blur) * (1 - self.vignette * radii_squared)
        exposure = self.gain * np.exp(random.normal(0, self.flicker) + random.normal(0, self.flicker / 3, 3))
        return (focused.clip(min=0) * exposure) ** self.gamma + random.normal(0, self.noise, light.shape)
