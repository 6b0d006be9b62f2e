"""The price of a plane: how unlike the photos look through it, and whether the other view's planes contradict it.

Photos are enlarged and packed, ten bits a channel under a bit for validity, so a sample is one load with no
interpolation. A cell's offers are priced at once, one to a lane.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, UInt8, UInt16, UInt32

from macsplat_ns.jit import HALF, ONE, ZERO, inlined, kernel, single
from macsplat_ns.lane_kernels import (
    WIDTH,
    Lanes,
    absolute,
    any_of,
    bit_field,
    floor,
    gather,
    load,
    maximum,
    minimum,
    repeated,
    sqrt,
    store,
    total,
    where,
)

SAMPLES = 32
# The constants were fitted by random search, to new views of real captures and procedural rooms.
COLOUR_SELECTIVITY = single(2.5)  # samples of another colour than the centre count less
NOISE, FAINT_TEXTURE = single([6.3e-5, 5.8e-5])  # variances
WORST_MISMATCH = single(1.17)
COLOUR_WEIGHT, COLOUR_CAP = single([0.8, 0.6])
OUTSIDE_COST, HIDDEN_COST, FACING_AWAY_COST = single([0.07, 0.12, 0.25])
CONTRADICTION_COST, SURE_CONTRADICTION_COST, CONTRADICTION_GAP = single([0.057, 0.145, 2.0])  # the gap is in cells
GRAZING_COST, OUT_OF_RANGE_COST, BEHIND_COST = single([0.15, 3.0, 9.0])
# A guess does less harm behind the scene than in front of it, and a plain cell's plane is little more than a guess.
NEARNESS_COST, PLAIN_NEARNESS_COST = single([0.04, 0.1])
# Most plain surfaces are floors, tables, walls and ceilings. A plane is askew at this squared sine from them all.
PLAIN_SQUARENESS_GAIN, ASKEW = single([0.04, 0.01])
LEAST_AREA = single(0.1)  # a window that shrinks more than this is seen edge-on
SHARE_OF_MEAN = single(0.6)  # in a cost against several neighbours; the rest is the lowest
BRIGHTEST = 1023  # of a packed channel

Packed = UInt32[np.ndarray, "_ _"]
Moments = tuple[float, float, float, float]  # a window's mean colour, and its variance


class Side(NamedTuple):
    """One view at one level of detail. Its pixels are the grid's cells."""

    photo: Packed
    at_infinity: Float[np.ndarray, "3 3"]
    epipole: Float[np.ndarray, "3"]
    focal: float
    speed: float
    """The typical `disparity_rate`."""
    far: float
    near: float
    axes: Float[np.ndarray, "3 3"]
    """The normals of the scene's floor and walls, one a row, in the camera's frame. An unknown one is 0."""
    principal_point: Float[np.ndarray, "2"]
    caution: float
    """Weighs the cost of being near."""
    fence: float
    """The most that a depth outside the range costs."""


@kernel
def pack(colours: UInt16[np.ndarray, "rows columns 3"], valid: UInt8[np.ndarray, "rows columns"]) -> Packed:
    texels, levels, flags = np.empty(valid.size, np.uint32), colours.reshape(-1), valid.reshape(-1)
    for i in range(len(texels)):
        red, green, blue = levels[3 * i] >> 6, levels[3 * i + 1] >> 6, levels[3 * i + 2] >> 6
        texels[i] = red | green << 10 | blue << 20 | flags[i] << 30
    return texels.reshape(valid.shape)


@kernel
def price(
    offers: Float[np.ndarray, "rows columns 3 offers"],
    wanted: Bool[np.ndarray, "rows columns"],
    own: Side,
    other: Side,
    their_planes: Float[np.ndarray, "their_rows their_columns 3"],
    their_sureness: Float[np.ndarray, "their_rows their_columns"],
    window: Float[np.ndarray, "2 samples"],
    neutral: float,
    heed_theirs: bool,
    turn: int,
    turns: int,
    prices: Float[np.ndarray, "3 rows columns offers"],
) -> None:
    """Each wanted offer's cost and mismatch, once each neighbour has had its turn. The third price is a running mean.

    A mismatch under `neutral` speaks for the plane, and 1 is chance.
    """
    (rows, columns), (their_rows, their_columns) = offers.shape[:2], their_sureness.shape
    costs, mismatches, means = prices[0], prices[1], prices[2]
    patch, h, e, centre = np.empty((4, SAMPLES), single), own.at_infinity, own.epipole, own.principal_point
    photo, their_photo, axes = own.photo, other.photo, own.axes
    their_inverse, their_across, their_down = their_planes[..., 0], their_planes[..., 1], their_planes[..., 2]
    zoom_x, zoom_y = single(photo.shape[1] / columns), single(photo.shape[0] / rows)
    their_x, their_y = single(their_photo.shape[1] / their_columns), single(their_photo.shape[0] / their_rows)
    for row in range(rows):
        for column in range(columns):
            if not wanted[row, column]:
                continue
            cell, x, y = row * columns + column, single(column) + HALF, single(row) + HALF
            inverse, across, down = load(offers, 3 * cell), load(offers, 3 * cell + 1), load(offers, 3 * cell + 2)
            is_valid, moments = _weigh(photo, x, y, zoom_x, zoom_y, window, patch)
            plainness = (NOISE + FAINT_TEXTURE) / (NOISE + FAINT_TEXTURE + moments[3])
            prior, unseen = _priors(inverse, across, down, x - centre[0], y - centre[1], own, axes, plainness)
            z = h[2, 0] * x + h[2, 1] * y + h[2, 2] + inverse * e[2]
            w = 1 / maximum(z, 1e-6)
            u = (h[0, 0] * x + h[0, 1] * y + h[0, 2] + inverse * e[0]) * w
            v = (h[1, 0] * x + h[1, 1] * y + h[1, 2] + inverse * e[1]) * w
            is_inside = (z > 0) & (u >= 0) & (u < their_columns) & (v >= 0) & (v < their_rows)
            cost, mismatch = unseen + OUTSIDE_COST, repeated(1)
            if is_valid and any_of(is_inside):
                # Within one window, the plane's homography is as good as affine.
                zx, zy = h[2, 0] + across * e[2], h[2, 1] + down * e[2]
                ux, uy = (h[0, 0] + across * e[0] - u * zx) * w, (h[0, 1] + down * e[0] - u * zy) * w
                vx, vy = (h[1, 0] + across * e[1] - v * zx) * w, (h[1, 1] + down * e[1] - v * zy) * w
                warp = u * their_x, ux * their_x, uy * their_x, v * their_y, vx * their_y, vy * their_y
                unlike, colour_gap = _compare(their_photo, warp, window, patch, moments)
                seen = minimum(unlike, WORST_MISMATCH) - neutral + COLOUR_WEIGHT * minimum(colour_gap, COLOUR_CAP)
                if heed_theirs:
                    surface = gather(their_inverse, v, u) + gather(their_across, v, u) * (u - floor(u) - HALF)
                    surface = surface + gather(their_down, v, u) * (v - floor(v) - HALF)
                    in_front = (inverse * w - surface) * (other.speed / CONTRADICTION_GAP)
                    fine = CONTRADICTION_COST + SURE_CONTRADICTION_COST * gather(their_sureness, v, u)
                    seen = seen + fine * minimum(absolute(in_front), 1)
                    seen = where(in_front < -1, minimum(seen, HIDDEN_COST), seen)
                facing = ux * vy - uy * vx - LEAST_AREA * w * w
                is_seen = is_inside & (facing >= 0) & (bit_field(gather(their_photo, warp[3], warp[0]), 30, 1) > 0)
                cost = where(is_seen, prior + seen, where(is_inside & (facing < 0), prior + FACING_AWAY_COST, cost))
                mismatch = where(is_seen, unlike, 1)
            # Often only some neighbours see a cell, so the one that agrees best counts most.
            mean = cost / turns
            if turn > 0:
                mean, cost = mean + load(means, cell), minimum(cost, load(costs, cell))
                mismatch = minimum(mismatch, load(mismatches, cell))
            if turn == turns - 1:
                cost = cost + SHARE_OF_MEAN * (mean - cost)
            else:
                store(means, cell, mean)
            store(costs, cell, cost)
            store(mismatches, cell, mismatch)


@inlined
def _priors(
    inverse: Lanes, across: Lanes, down: Lanes, x: float, y: float, own: Side, axes: np.ndarray, plainness: float
) -> tuple[Lanes, Lanes]:
    """Against planes that are near, at depths that nothing sure has, or askew to the scene and seen edge-on.

    The second is for where the other view does not look. Texture there is as likely to be a tree as a floor.
    """
    a, b, c = across * own.focal, down * own.focal, inverse - across * x - down * y
    slope, best = a * a + b * b, repeated(0)
    for axis in range(3):
        best = maximum(best, absolute(a * axes[axis, 0] + b * axes[axis, 1] + c * axes[axis, 2]))
    askew = minimum((1 - best * best / (slope + c * c + 1e-12)) / ASKEW, 1)
    grazing = slope / (slope + 4 * inverse * inverse + 1e-12)
    beyond = minimum(maximum(maximum(own.far - inverse, inverse - own.near), 0) / own.far, 1)
    nearness = minimum(maximum(inverse - own.far, 0) / (own.near - own.far), 1)
    prior = (
        GRAZING_COST * grazing * grazing * askew
        - PLAIN_SQUARENESS_GAIN * plainness * (1 - askew)
        + own.caution * (NEARNESS_COST + PLAIN_NEARNESS_COST * plainness) * nearness
        + minimum(OUT_OF_RANGE_COST * beyond, own.fence)
        + where(inverse <= 0, BEHIND_COST, 0)
    )
    return prior, prior + GRAZING_COST * grazing * grazing * (1 - askew) * (ONE - plainness)


@inlined
def _colour(texels: Any) -> tuple[Lanes, Lanes, Lanes]:
    return bit_field(texels, 0, 10), bit_field(texels, 10, 10), bit_field(texels, 20, 10)


@inlined
def _weigh(
    photo: Packed, x: float, y: float, zoom_x: float, zoom_y: float, window: np.ndarray, patch: np.ndarray
) -> tuple[bool, Moments]:
    """Whether the cell is valid, and its window's moments, a sample to a lane.

    `patch` gets the samples' weights, and then their three channels' weighted distances from the mean.
    """
    parts, centre = SAMPLES // WIDTH, photo[int(y * zoom_y), int(x * zoom_x)]
    red, green, blue = single(centre & BRIGHTEST), single(centre >> 10 & BRIGHTEST), single(centre >> 20 & BRIGHTEST)
    weights = reds = greens = blues = squares = repeated(0)
    for part in range(parts):
        xs, ys = (x + load(window, part)) * zoom_x, (y + load(window, parts + part)) * zoom_y
        texels = gather(photo, ys, xs)
        r, g, b = _colour(texels)
        r, g, b = (r - red) / BRIGHTEST, (g - green) / BRIGHTEST, (b - blue) / BRIGHTEST
        gap = COLOUR_SELECTIVITY * (absolute(r) + absolute(g) + absolute(b))
        is_inside = (xs >= 0) & (ys >= 0) & (xs < photo.shape[1]) & (ys < photo.shape[0])
        weight = where(is_inside, bit_field(texels, 30, 1) / (1 + gap * gap), 0)
        weights, reds, greens, blues = weights + weight, reds + weight * r, greens + weight * g, blues + weight * b
        squares = squares + weight * (r * r + g * g + b * b)
        store(patch, part, weight)
        store(patch, parts + part, r)
        store(patch, 2 * parts + part, g)
        store(patch, 3 * parts + part, b)
    share = ONE / (total(weights) + single(1e-9))
    mean = share * total(reds), share * total(greens), share * total(blues)
    for part in range(parts):
        weight = share * load(patch, part)
        store(patch, part, weight)
        for channel in range(3):
            at = (channel + 1) * parts + part
            store(patch, at, weight * (load(patch, at) - mean[channel]))
    variance = max(share * total(squares) - mean[0] * mean[0] - mean[1] * mean[1] - mean[2] * mean[2], ZERO)
    unit = single(1 / BRIGHTEST)
    return centre >> 30 > 0, (unit * red + mean[0], unit * green + mean[1], unit * blue + mean[2], variance)


@inlined
def _compare(
    photo: Packed, warp: tuple[Lanes, ...], window: np.ndarray, patch: np.ndarray, own: Moments
) -> tuple[Lanes, Lanes]:
    """The spread of the windows' difference over what unrelated windows would give, and their gap in mean colour."""
    u, ux, uy, v, vx, vy = warp
    red, green, blue = single(BRIGHTEST) * own[0], single(BRIGHTEST) * own[1], single(BRIGHTEST) * own[2]
    reds = greens = blues = squares = products = repeated(0)
    for i in range(SAMPLES):
        across, down, weight = window[0, i], window[1, i], patch[0, i]
        r, g, b = _colour(gather(photo, v + vx * across + vy * down, u + ux * across + uy * down))
        r, g, b = r - red, g - green, b - blue  # or rounding would pass for faint texture
        reds, greens, blues = reds + weight * r, greens + weight * g, blues + weight * b
        squares = squares + weight * (r * r + g * g + b * b)
        products = products + (patch[1, i] * r + patch[2, i] * g + patch[3, i] * b)
    gap = (reds * reds + greens * greens + blues * blues) / BRIGHTEST**2
    variances = own[3] + maximum(squares / BRIGHTEST**2 - gap, 0)
    mismatch = (maximum(variances - products * (2 / BRIGHTEST), 0) + NOISE) / (variances + FAINT_TEXTURE + NOISE)
    return sqrt(mismatch), sqrt(gap)
