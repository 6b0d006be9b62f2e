"""The planes on offer. One offer covers a block of cells, since smoothness would refuse it to a single cell."""

import math

import numpy as np
from jaxtyping import Float, Int

from macsplat_ns.jit import kernel
from macsplat_ns.lane_kernels import WIDTH, gather, load, maximum, minimum, store, where

OFFERS = WIDTH
# The cell's own plane; a neighbour's; the other view's; that of a sure cell near the block; the same, fitted to the
# cells that agree with it; each cell's own, nudged; one at random; one through a sure cell that is square to the
# scene; and one at random outside the range of depths.
KEEP, NEIGHBOUR, THEIRS, SPREAD, FIT, NUDGE, RANDOM, ALIGN, BEYOND = range(9)

Planes = Float[np.ndarray, "rows columns 3"]
Sureness = Float[np.ndarray, "rows columns"]
Plane = tuple[float, float, float]
Box = tuple[int, int, int, int]


@kernel
def propose(
    planes: Planes,
    sureness: Sureness,
    theirs: Planes,
    menu: Int[np.ndarray, "offers 2"],
    far: float,
    near: float,
    speed: float,
    focal: float,
    facing: Float[np.ndarray, "2"],
    axes: Float[np.ndarray, "axes 3"],
    principal_point: Float[np.ndarray, "2"],
    random: np.random.Generator,
) -> Float[np.ndarray, "rows columns 3 offers"]:
    """`menu` gives each offer's kind and its reach in cells. Random planes lean about the slope `facing`."""
    rows, columns = sureness.shape
    offers = np.empty((rows, columns, 3, OFFERS), np.float32)
    # An offer is the sum of two planes, of which most have one: a nearby cell's, and that of its block in this row.
    borrowing, blocks = np.zeros((3, OFFERS), np.float32), np.zeros((columns, 3, OFFERS), np.float32)
    tops, inverses, acrosses, downs = np.empty(OFFERS, np.int64), planes[..., 0], planes[..., 1], planes[..., 2]
    for slot in range(OFFERS):
        kind, reach, angle = menu[slot, 0], menu[slot, 1], 2 * math.pi * random.random()
        tops[slot] = rows if kind <= THEIRS else -int(reach * random.random())
        borrowing[0, slot] = kind <= NEIGHBOUR or kind == NUDGE
        if kind == NEIGHBOUR:
            borrowing[1, slot], borrowing[2, slot] = round(reach * math.sin(angle)), round(reach * math.cos(angle))
    for y in range(rows):
        for slot in range(OFFERS):
            kind, reach, top = menu[slot, 0], menu[slot, 1], tops[slot]
            if kind == THEIRS:
                for x in range(columns):
                    for part in range(3):
                        blocks[x, part, slot] = theirs[y, x, part]
            if top > y:
                continue
            tops[slot] += reach
            for left in range(-int(reach * random.random()), columns, reach):
                block = _clipped(top, left, reach, 0, rows, columns)
                row, column = (block[0] + block[1]) // 2, (block[2] + block[3]) // 2
                if kind == NUDGE:
                    size = 0.04 * math.exp(math.log(40) * random.random()) / speed
                    tilt = 1.2 * size * random.random() / (reach + 1)
                    plane = (
                        size * random.standard_normal(),
                        tilt * random.standard_normal(),
                        tilt * random.standard_normal(),
                    )
                elif kind in (RANDOM, BEYOND):
                    inverse = far + (near - far) * random.random()
                    if kind == BEYOND:
                        inverse = far * random.random() if random.random() < 0.6 else near * 2 ** random.random()
                    tilt, lean = 1.2 * inverse / focal * random.random(), inverse**2
                    plane = (
                        inverse,
                        lean * facing[0] + tilt * random.standard_normal(),
                        lean * facing[1] + tilt * random.standard_normal(),
                    )
                else:
                    around = _clipped(top, left, reach, reach // 2 + 1, rows, columns)
                    row, column = _pick(sureness, around, random)
                    plane = _widened(planes[row, column, 0], planes[row, column, 1], planes[row, column, 2])
                    if kind == ALIGN:
                        across, down, ahead = axes[int(len(axes) * random.random())]
                        along = across * (column + 0.5 - principal_point[0]) + down * (row + 0.5 - principal_point[1])
                        along += ahead * focal
                        inverse = plane[0] * math.exp(0.25 * random.random() ** 3 * random.standard_normal())
                        if abs(along) > 0.02 * focal:
                            plane = inverse, across * inverse / along, down * inverse / along
                    elif kind == FIT:
                        for sharpness in (2 * speed, 5 * speed):
                            plane = _fit(planes, sureness, around, reach // 6 + 1, row, column, plane, sharpness)
                for x in range(block[2], block[3]):
                    blocks[x, 0, slot] = plane[0] + plane[1] * (x - column) + plane[2] * (y - row)
                    blocks[x, 1, slot], blocks[x, 2, slot] = plane[1], plane[2]
        borrows, from_y = load(borrowing, 0) > 0, minimum(maximum(y + load(borrowing, 1), 0), rows - 1)
        for x in range(columns):
            at, from_x = 3 * (y * columns + x), minimum(maximum(x + load(borrowing, 2), 0), columns - 1)
            slope_x, slope_y = gather(acrosses, from_y, from_x), gather(downs, from_y, from_x)
            here = gather(inverses, from_y, from_x) + slope_x * (x - from_x) + slope_y * (y - from_y)
            store(offers, at, load(blocks, 3 * x) + where(borrows, here, 0))
            store(offers, at + 1, load(blocks, 3 * x + 1) + where(borrows, slope_x, 0))
            store(offers, at + 2, load(blocks, 3 * x + 2) + where(borrows, slope_y, 0))
            store(blocks, 3 * x, load(blocks, 3 * x) + load(blocks, 3 * x + 2))
    return offers


@kernel
def _widened(inverse: float, across: float, down: float) -> Plane:
    return 1.0 * inverse, 1.0 * across, 1.0 * down  # float32 times a literal is float64


@kernel
def _clipped(top: int, left: int, side: int, margin: int, rows: int, columns: int) -> Box:
    bottom, right = min(top + side + margin, rows), min(left + side + margin, columns)
    return max(top - margin, 0), bottom, max(left - margin, 0), right


@kernel
def _pick(sureness: Sureness, box: Box, random: np.random.Generator) -> tuple[int, int]:
    """A random cell, more likely a sure one."""
    best, picked = -1.0, (0, 0)
    for _ in range(3):
        row, column = (
            box[0] + int((box[1] - box[0]) * random.random()),
            box[2] + int((box[3] - box[2]) * random.random()),
        )
        merit = (sureness[row, column] + 0.05) * random.random()
        if merit > best:
            best, picked = merit, (row, column)
    return picked


@kernel
def _fit(
    planes: Planes, sureness: Sureness, box: Box, stride: int, row: int, column: int, plane: Plane, sharpness: float
) -> Plane:
    """One step of robust least squares, for a plane that is given at (row, column)."""
    total, xx, yy = 1e-3, 0.3, 0.3  # a little damping, for cells that lie in a line
    x1 = y1 = r1 = xy = xr = yr = 0.0
    for y in range(box[0] - row, box[1] - row, stride):
        for x in range(box[2] - column, box[3] - column, stride):
            r = planes[row + y, column + x, 0] - plane[0] - plane[1] * x - plane[2] * y
            w = (sureness[row + y, column + x] + 0.02) / (1 + (sharpness * r) ** 2) ** 2
            total, x1, y1, r1 = total + w, x1 + w * x, y1 + w * y, r1 + w * r
            xx, xy, yy, xr, yr = xx + w * x * x, xy + w * x * y, yy + w * y * y, xr + w * x * r, yr + w * y * r
    xx, xy, yy = xx - x1 * x1 / total, xy - x1 * y1 / total, yy - y1 * y1 / total
    xr, yr, determinant = xr - x1 * r1 / total, yr - y1 * r1 / total, xx * yy - xy * xy
    across, down = (xr * yy - yr * xy) / determinant, (yr * xx - xr * xy) / determinant
    return plane[0] + (r1 - across * x1 - down * y1) / total, plane[1] + across, plane[2] + down


@kernel
def carry_over(
    theirs: Planes,
    sureness: Sureness,
    at_infinity: Float[np.ndarray, "3 3"],
    inverse_at_infinity: Float[np.ndarray, "3 3"],
    epipole: Float[np.ndarray, "3"],
    own: Float[np.ndarray, "own_rows own_columns 3"],
) -> Float[np.ndarray, "own_rows own_columns 3"]:
    """The other view's planes in the cells where they land, the surest on top, and `own` elsewhere."""
    out, on_top = own.copy(), np.full(own.shape[:2], -1, np.float32)
    back = inverse_at_infinity
    pole = np.empty(3, back.dtype)
    for axis in range(3):  # a sum along an axis takes over a second to compile
        pole[axis] = back[axis, 0] * epipole[0] + back[axis, 1] * epipole[1] + back[axis, 2] * epipole[2]
    for row in range(theirs.shape[0]):
        for column in range(theirs.shape[1]):
            x, y, (inverse, a, b) = column + 0.5, row + 0.5, theirs[row, column]
            c = inverse - a * x - b * y
            z = _row_times(at_infinity, 2, x, y) + inverse * epipole[2]
            u = (_row_times(at_infinity, 0, x, y) + inverse * epipole[0]) / z
            v = (_row_times(at_infinity, 1, x, y) + inverse * epipole[1]) / z
            frontality = 1 + a * pole[0] + b * pole[1] + c * pole[2]
            if z > 1e-3 and frontality > 0.05 and 0 <= u < own.shape[1] and 0 <= v < own.shape[0]:
                i, j = int(v), int(u)
                if sureness[row, column] > on_top[i, j]:
                    on_top[i, j] = sureness[row, column]
                    for axis in range(2):
                        out[i, j, 1 + axis] = (a * back[0, axis] + b * back[1, axis] + c * back[2, axis]) / frontality
                    out[i, j, 0] = inverse / z + out[i, j, 1] * (j + 0.5 - u) + out[i, j, 2] * (i + 0.5 - v)
    return out


@kernel
def _row_times(matrix: Float[np.ndarray, "3 3"], row: int, x: float, y: float) -> float:
    return matrix[row, 0] * x + matrix[row, 1] * y + matrix[row, 2]
