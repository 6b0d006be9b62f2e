"""Laying out a room, as plain records of solids that the ray caster can read.

It is in metres, with z up and the origin in the middle of the floor.
"""

import colorsys
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

BOX, CYLINDER, ELLIPSOID = range(3)
SOLID = np.dtype(
    [
        ("shape", "i8"),
        ("centre", "f8", 3),
        ("half_size", "f8", 3),
        ("yaw", "f8", 2),  # cosine and sine
        ("tilt", "f8", 2),  # the same, about its own x
        ("radius", "f8"),  # of a sphere that holds the solid
        ("lamp", "f8", 3),  # where its light comes from
        ("palette", "f8", (3, 3)),
        ("frequency", "f8"),
        ("contrast", "f8"),
        ("grain", "f8"),
        ("tile", "f8", 2),
        ("tile_share", "f8"),
        ("seam", "f8"),
        ("gloss", "f8"),
        ("is_sky", "?"),
    ]
)
Triple = tuple[float, float, float]

HEIGHT = 2.7
LAMP = (0.5, -0.3, 2.5)
SHELL_COUNT = 6  # the floor, the ceiling and four walls come first among the solids


class Material(NamedTuple):
    """Noise and a random value for each tile together choose a colour along the palette."""

    palette: Float[np.ndarray, "3 3"]
    frequency: float = 1.0
    """Of the coarsest noise, per metre."""
    contrast: float = 1.0
    grain: float = 0.0
    """How much the finest noise changes the brightness."""
    tile: tuple[float, float] = (100.0, 100.0)
    tile_share: float = 0.0
    seam: float = 0.0
    """Half the width of the dark line between tiles."""
    gloss: float = 0.0
    """How bright the lamp's reflection is."""
    is_sky: bool = False
    """A sky is seen from inside, and gives its own light."""


class Materials:
    """Random materials whose hues go together."""

    def __init__(self, random: np.random.Generator) -> None:
        self._random, self._hue = random, random.uniform(0.5, 0.62)  # a blue, whose opposite is warm

    def paint(self) -> Material:
        return Material(self._shades(self._any_hue(), 0.15, 0.9, spread=0.03), grain=0.02)

    def wall(self) -> Material:
        uniform, palette = self._random.uniform, self._shades(self._any_hue(), 0.2, 0.78, spread=0.14)
        plaster = Material(palette, uniform(1.5, 4), 1.5, grain=0.15)
        wallpaper = Material(palette, uniform(4, 9), 7.0, grain=0.08)
        stripes = Material(palette, 3.0, 1.5, 0.12, (uniform(0.08, 0.2), 100.0), 0.7)
        bricks = Material(self._shades(uniform(0.02, 0.1), 0.45, 0.68), 8.0, 2.0, 0.25, (0.36, 0.14), 0.6, 0.007)
        return (self.paint(), plaster, wallpaper, stripes, bricks)[self._random.integers(5)]

    def floor(self) -> Material:
        side = self._random.uniform(0.3, 0.55)
        tiles = Material(self._shades(self._any_hue(), 0.15, 0.65), 4.0, 2.5, 0.15, (side, side), 0.5, 0.007)
        return tiles if self._random.random() < 0.35 else self.wood()._replace(tile=(1.1, 0.16), seam=0.004)

    def wood(self) -> Material:
        palette = self._shades(self._random.uniform(0.06, 0.1), 0.52, self._random.uniform(0.42, 0.75), spread=0.17)
        return Material(palette, 7.0, 2.0, 0.2, (0.7, 0.05), 0.5)

    def fabric(self) -> Material:
        uniform = self._random.uniform
        return Material(self._shades(self._any_hue(), 0.5, uniform(0.4, 0.75)), uniform(4, 14), uniform(1, 5), 0.25)

    def artwork(self) -> Material:
        uniform = self._random.uniform
        blots = Material(self._colourful(), uniform(3, 9), uniform(3, 8), grain=0.1)
        mosaic = Material(self._colourful(), 6.0, 2.0, 0.1, (uniform(0.08, 0.3), uniform(0.08, 0.3)), 0.85)
        return blots if self._random.random() < 0.6 else mosaic

    def books(self) -> Material:
        return Material(self._colourful(), 20.0, 2.0, 0.2, (0.05, 100.0), 0.9, 0.003)

    def leaves(self) -> Material:
        return Material(self._shades(self._random.uniform(0.22, 0.36), 0.65, 0.42, spread=0.5), 18.0, 4.0, 0.3)

    def _any_hue(self) -> float:
        return self._hue + self._random.choice([0, -0.15, 0.42, 0.5, 0.55]) + self._random.normal(0, 0.03)

    def _shades(self, hue: float, saturation: float, value: float, spread: float = 0.25) -> Float[np.ndarray, "3 3"]:
        return np.array(
            [
                colorsys.hsv_to_rgb((hue + 0.05 * step) % 1, saturation * (1 - step), min(1, value * (1 + step)))
                for step in (-spread, 0, spread)
            ]
        )

    def _colourful(self) -> Float[np.ndarray, "3 3"]:
        tones = self._random.permutation([(0.75, 0.35), (0.62, 0.75), (0.2, 0.95)])
        return np.array([colorsys.hsv_to_rgb(self._any_hue() % 1, *tone) for tone in tones])


@dataclass(frozen=True)
class Spot:
    """A place on the floor. Against a wall, its x runs along the wall and its y points into the room."""

    x: float
    y: float
    yaw: float

    def moved(self, x: float, y: float, yaw: float = 0.0) -> "Spot":
        cos, sin = math.cos(self.yaw), math.sin(self.yaw)
        return Spot(self.x + cos * x - sin * y, self.y + sin * x + cos * y, self.yaw + yaw)


def furnish_room(random: np.random.Generator) -> np.ndarray:
    """An array of `SOLID`. Within 1.7 m of the middle, nothing stands as high as a camera is held."""
    return Furnisher(random).furnish()


class Furnisher:
    """Collects solids, a piece of furniture at a time."""

    def __init__(self, random: np.random.Generator) -> None:
        self.random, self.uniform, self.materials = random, random.uniform, Materials(random)
        self.solids: list[tuple] = []

    def furnish(self) -> np.ndarray:
        middle, reach = Spot(0.0, 0.0, 0.0), self.uniform(2.4, 3.1, 4).tolist()
        self.add(BOX, middle, -0.1, (7.0, 7.0, 0.1), self.materials.floor())
        self.add(BOX, middle, HEIGHT, (7.0, 7.0, 0.1), self.materials.paint())
        walls = [middle.moved(0.0, 0.0, side * math.pi / 2).moved(0.0, -reach[side]) for side in range(4)]
        for wall in walls:
            self.add(BOX, wall.moved(0.0, -0.05), 0.0, (7.0, 0.1, HEIGHT), self.materials.wall())
        for side, wall in enumerate(walls):
            start, end = 0.7 - reach[side - 1], reach[(side + 1) % 4] - 0.1
            for piece, place in zip(self.random.permutation(5), (1 / 6, 1 / 2, 5 / 6), strict=False):
                spot = wall.moved(start + place * (end - start) + self.uniform(-0.15, 0.15), 0.0)
                (self.sofa, self.cabinet, self.bookcase, self.plant, self.crates)[piece](spot)
        self.add(BOX, self.near(middle, 0.3), 0.0, self.size((1.8, 1.3, 0.01), 0.2), self.materials.artwork())
        self.table(self.near(middle, 0.2))
        for angle in self.uniform(0, 2 * math.pi) + np.cumsum(self.uniform(1.2, 2.0, 3)):
            spot = middle.moved(0.0, 0.0, angle).moved(self.uniform(1.1, 1.4), 0.0, self.uniform(0, 3))
            self.add(int(self.random.integers(3)), spot, 0.0, self.size((0.42, 0.42, 0.42)), self.materials.fabric())
        return np.array(self.solids, dtype=SOLID)

    def table(self, spot: Spot) -> None:
        (width, depth, height), wood = self.size((1.3, 0.85, 0.62), 0.15), self.materials.wood()
        self.add(BOX if self.random.random() < 0.6 else CYLINDER, spot, height - 0.05, (width, depth, 0.05), wood)
        for x, y in ((-1, -1), (-1, 1), (1, -1), (1, 1)):
            leg = spot.moved(0.32 * x * width, 0.32 * y * depth)
            self.add(CYLINDER, leg, 0.0, (0.06, 0.06, height - 0.05), wood)
        self.clutter(spot, height, 0.8 * width, 4)

    def sofa(self, wall: Spot) -> None:
        spot, fabric = wall.moved(0.0, 0.5, self.uniform(-0.2, 0.2)), self.materials.fabric()
        width = self.uniform(0.8, 1.3)
        self.add(BOX, spot, 0.0, (width, 0.7, 0.42), fabric)
        self.add(BOX, spot.moved(0.0, -0.3), 0.0, (width, 0.18, 0.88), fabric)
        for side in (-1, 1):
            self.add(BOX, spot.moved(side * width / 2, 0.0), 0.0, (0.16, 0.8, 0.62), fabric)
        cushion = spot.moved(self.uniform(-0.2, 0.2), -0.1, self.uniform(-0.4, 0.4))
        self.add(ELLIPSOID, cushion, 0.39, (0.45, 0.2, 0.38), self.materials.artwork())
        self.picture(wall)

    def cabinet(self, wall: Spot) -> None:
        spot, size = wall.moved(0.0, 0.3, self.uniform(-0.1, 0.1)), self.size((1.0, 0.42, 0.8))
        finish = self.materials.wood() if self.random.random() < 0.5 else self.materials.paint()
        self.add(BOX, spot, 0.0, size, finish._replace(tile=(size[0] * 0.55, 0.28), seam=0.006))
        self.clutter(spot, size[2], size[0], 2)
        self.picture(wall)

    def bookcase(self, wall: Spot) -> None:
        spot, wood, width = wall.moved(0.0, 0.18), self.materials.wood(), self.uniform(0.7, 1.1)
        shelves = int(self.random.integers(3, 6))
        for side in (-1, 1):
            self.add(BOX, spot.moved(side * width / 2, 0.0), 0.0, (0.04, 0.34, 0.4 * shelves + 0.06), wood)
        for level in range(shelves + 1):
            self.add(BOX, spot, 0.4 * level, (width, 0.32, 0.04), wood)
            if level < shelves:
                row = self.size((0.65 * width, 0.2, 0.25))
                books = spot.moved(self.uniform(-0.5, 0.5) * (width - row[0]), 0.0)
                self.add(BOX, books, 0.4 * level + 0.04, row, self.materials.books())

    def plant(self, wall: Spot) -> None:
        spot, leaves, top = wall.moved(0.0, 0.35), self.materials.leaves(), self.uniform(0.6, 1.2)
        self.add(CYLINDER, spot, 0.0, (0.34, 0.34, 0.36), self.materials.artwork())
        self.add(CYLINDER, spot, 0.36, (0.04, 0.04, top - 0.2), self.materials.wood())
        for rise in (-0.12, 0.0, 0.15):
            self.add(ELLIPSOID, self.near(spot, 0.13), top + rise, self.size((0.4, 0.4, 0.35)), leaves)

    def crates(self, wall: Spot) -> None:
        bottom = 0.0
        for side in (0.6, 0.42, 0.28)[: self.random.integers(2, 4)]:
            size, finish = self.size((side, side, 0.7 * side)), self.materials.wood if bottom else self.materials.fabric
            self.add(BOX, self.near(wall.moved(0.0, 0.45), 0.05), bottom, size, finish())
            bottom += size[2]
        self.picture(wall)

    def picture(self, wall: Spot) -> None:
        (width, _, height), bottom = self.size((0.8, 0.0, 0.65), 0.35), self.uniform(1.15, 1.45)
        self.add(BOX, wall, bottom, (width, 0.06, height), self.materials.wood())
        self.add(BOX, wall, bottom + 0.04, (width - 0.08, 0.07, height - 0.08), self.materials.artwork())

    def clutter(self, spot: Spot, bottom: float, width: float, count: int) -> None:
        for index in range(count):
            place = self.near(spot.moved(((index + 0.5) / count - 0.5) * width, 0.0), 0.08)
            finish = self.materials.artwork() if self.random.random() < 0.7 else self.materials.paint()
            self.add(int(self.random.integers(3)), place, bottom, self.size((0.17, 0.17, 0.21), 0.4), finish)

    def near(self, spot: Spot, distance: float) -> Spot:
        return spot.moved(self.uniform(-distance, distance), self.uniform(-distance, distance), self.uniform(0, 6.3))

    def size(self, typical: Triple, spread: float = 0.25) -> Triple:
        width, depth, height = (side * self.uniform(1 - spread, 1 + spread) for side in typical)
        return width, depth, height

    def add(self, shape: int, spot: Spot, bottom: float, size: Triple, material: Material, tilt: float = 0.0) -> None:
        half, yaw = np.array(size) / 2, (math.cos(spot.yaw), math.sin(spot.yaw))
        centre, tilted = (spot.x, spot.y, bottom + half[2]), (math.cos(tilt), math.sin(tilt))
        self.solids.append((shape, centre, half, yaw, tilted, np.linalg.norm(half), LAMP, *material))
