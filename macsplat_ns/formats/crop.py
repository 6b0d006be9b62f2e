"""A crop box, as nerfstudio's camera paths describe it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from macsplat_ns.formats.ply_rows import MEANS, Rows, columns


@dataclass(frozen=True)
class Crop:
    centre: Float[np.ndarray, "3"]
    sides: Float[np.ndarray, "3"]
    world_from_box: Float[np.ndarray, "3 3"]
    background: tuple[float, ...] | None

    @np.errstate(invalid="ignore")
    def keep(self, rows: Rows) -> Rows:
        """The Gaussians whose centres are inside."""
        means_box = (columns(rows, *MEANS) - self.centre) @ self.world_from_box
        return rows[(np.abs(means_box) < self.sides / 2).all(1)]


def parse_crop(fields: Any) -> Crop:
    """Raises a KeyError, a TypeError or a ValueError if it is not a box."""
    fields = {"crop_rot": (0, 0, 0)} | fields
    centre, sides, angles = (three_numbers(fields[key], key) for key in ("crop_center", "crop_scale", "crop_rot"))
    world_from_box = np.eye(3)
    for (first, second), angle in zip(((1, 2), (2, 0), (0, 1)), angles, strict=True):  # about x, then y, then z
        turn = np.eye(3)
        turn[first, first] = turn[second, second] = np.cos(angle)
        turn[second, first], turn[first, second] = np.sin(angle), -np.sin(angle)
        world_from_box = turn @ world_from_box
    colour = fields.get("crop_bg_color")
    background = tuple(three_numbers([colour[key] for key in "rgb"], "crop_bg_color") / 255) if colour else None
    return Crop(centre, sides, world_from_box, background)


def three_numbers(values: Any, key: str) -> Float[np.ndarray, "3"]:
    numbers = np.array(values, float)
    if numbers.shape != (3,) or not np.isfinite(numbers).all():
        raise ValueError(f'"{key}" must be three numbers')
    return numbers
