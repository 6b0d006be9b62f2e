"""Affine Lucas-Kanade alignment of patches, spreading from seeds to their neighbours on a grid.

A warp is (x, y, a, b, c, d): the patch's centre in the other photo, and the matrix [[a, b], [c, d]] for steps from it.
Pixel centres are at whole numbers here.
"""

import numpy as np

from macsplat_ns.jit import kernel, single
from macsplat_ns.lane_kernels import WIDTH, floor, gather, load, maximum, minimum, repeated, store, total

RADIUS = 6
_Y, _X = np.mgrid[-RADIUS : RADIUS + 1, -RADIUS : RADIUS + 1].reshape(2, -1)
_BELL = np.exp(-(_X**2 + _Y**2) / (2 * (0.6 * RADIUS) ** 2))
# A patch fills whole rows of lanes, with samples of no weight at its end.
OFFSET_X, OFFSET_Y, ROOT_WEIGHTS = np.pad(
    single([_X, _Y, np.sqrt(_BELL / _BELL.sum())]), [(0, 0), (0, -len(_X) % WIDTH)]
)
AREA = len(OFFSET_X)
PARTS = AREA // WIDTH
ENLARGEMENT = 2  # of the photo that is sampled, so that bilinear interpolation does not favour whole pixels
# Holds a warp to its neighbour's where the texture does not fix it.
STIFFNESS = np.array([0.002, 0.002, 0.1, 0.1, 0.1, 0.1])
MAX_STEPS, MAX_TRIES = 12, 4
MAX_DRIFT, MAX_STRETCH = 3.0, 4.0
# Grey levels differ by this much by chance. A patch of sky can correlate better than that, but it means nothing.
GREY_NOISE = 0.004
MIN_LIKENESS = 0.7
TAKEOVER = 0.4  # a cell changes its match only for one with this share of the (1 - correlation)
MAX_LOOSENESS = 3.0  # (1 - correlation) times the trace of the covariance


@kernel
def grow(
    planes: np.ndarray,
    clear: np.ndarray,
    other: np.ndarray,
    other_clear: np.ndarray,
    spacing: int,
    seeds: np.ndarray,
    lines: np.ndarray,
    lens: np.ndarray,
) -> np.ndarray:
    """For each grid cell: its warp, its correlation (0 if none), and its position's covariance per unit of noise.

    `planes` holds grey and its two gradients. Seeds are (x, y, *warp). A match must lie within 1 of its cell's line,
    once it is undistorted by `lens`: a centre, and the factors on the second and fourth power of a distance from it.
    Each seed spreads as far as it can before the next starts, and no seed starts on a part of the other photo that is
    taken. So with the most distinct seeds first, one copy of a repeated pattern is not matched to another.
    """
    rows, columns, _ = lines.shape
    found, tries = np.zeros((rows, columns, 10)), np.zeros((rows, columns), np.int64)
    taken = np.zeros(other_clear.shape, np.bool_)
    queue = np.empty((1 + 4 * MAX_TRIES * rows * columns, 8))
    trial, work = np.empty(10), np.empty((8, AREA), np.float32)
    for seed in seeds:
        if _is_set(taken, int(seed[2]), int(seed[3])):
            continue
        for part in range(8):
            queue[0, part] = seed[part]
        head, tail = 0, 1
        while head < tail:
            guess = queue[head]
            head += 1
            row, column = int(guess[1] / spacing + 0.5), int(guess[0] / spacing + 0.5)
            x, y = column * spacing, row * spacing
            if not _is_set(clear, x, y) or tries[row, column] == MAX_TRIES:
                continue
            for part in range(6):
                trial[part] = guess[2 + part]
            trial[0] += guess[4] * (x - guess[0]) + guess[5] * (y - guess[1])
            trial[1] += guess[6] * (x - guess[0]) + guess[7] * (y - guess[1])
            held, line = found[row, column], lines[row, column]
            if held[6] > 0 and abs(held[0] - trial[0]) + abs(held[1] - trial[1]) < 2:
                continue
            tries[row, column] += 1
            if not _fits(planes, x, y, other, trial, work) or 1 - trial[6] > TAKEOVER * (1 - held[6]):
                continue
            u, v = int(trial[0] + 0.5), int(trial[1] + 0.5)
            if not _is_set(other_clear, u, v) or _distance(line, lens, trial[0], trial[1]) > 1:
                continue
            for part in range(10):
                held[part] = trial[part]
            reach = spacing // 2
            taken[max(v - reach, 0) : v + reach + 1, max(u - reach, 0) : u + reach + 1] = True
            for across, down in ((spacing, 0), (-spacing, 0), (0, spacing), (0, -spacing)):
                queue[tail, 0], queue[tail, 1] = x + across, y + down
                for part in range(6):
                    queue[tail, 2 + part] = trial[part]
                queue[tail, 2] += trial[2] * across + trial[3] * down
                queue[tail, 3] += trial[4] * across + trial[5] * down
                tail += 1
    return found


@kernel
def _fits(planes: np.ndarray, x: int, y: int, other: np.ndarray, trial: np.ndarray, work: np.ndarray) -> bool:
    contrast = _take_template(planes, x, y, work)
    if contrast < GREY_NOISE or not _align(other, trial, work):
        return False
    trial[6] -= (GREY_NOISE / contrast) ** 2 / 2
    return trial[6] > MIN_LIKENESS and (1 - trial[6]) * (trial[7] + trial[9]) < MAX_LOOSENESS


@kernel
def _distance(line: np.ndarray, lens: np.ndarray, x: float, y: float) -> float:
    across, down = x - lens[0], y - lens[1]
    square = across * across + down * down
    at_centre = line[0] * lens[0] + line[1] * lens[1] + line[2]
    return abs(line[0] * across + line[1] * down + at_centre * (1 + square * (lens[2] + square * lens[3])))


@kernel
def _is_set(mask: np.ndarray, x: int, y: int) -> bool:
    return 0 <= y < mask.shape[0] and 0 <= x < mask.shape[1] and mask[y, x]


@kernel
def _take_template(planes: np.ndarray, x: int, y: int, work: np.ndarray) -> float:
    """The contrast. `work` gets the patch's six derivatives, blind to gain and offset, then the unit patch."""
    grey, by_x, by_y = planes[..., 0], planes[..., 1], planes[..., 2]
    for at in range(PARTS):
        across, down, root = load(OFFSET_X, at), load(OFFSET_Y, at), load(ROOT_WEIGHTS, at)
        along_x, along_y = root * gather(by_x, y + down, x + across), root * gather(by_y, y + down, x + across)
        store(work, at, along_x)
        store(work, at + PARTS, along_y)
        store(work, at + 2 * PARTS, along_x * across)
        store(work, at + 3 * PARTS, along_x * down)
        store(work, at + 4 * PARTS, along_y * across)
        store(work, at + 5 * PARTS, along_y * down)
        store(work, at + 6 * PARTS, root * gather(grey, y + down, x + across))
    _remove(work[6], ROOT_WEIGHTS)
    contrast = np.sqrt(_dot(work[6], work[6]))
    for at in range(7 * PARTS):
        store(work, at, load(work, at) * (1 / max(contrast, GREY_NOISE)))
    for part in range(6):
        _remove(work[part], ROOT_WEIGHTS)
        _remove(work[part], work[6])
    return contrast


@kernel
def _align(other: np.ndarray, result: np.ndarray, work: np.ndarray) -> bool:
    """Improve the warp at the start of `result` by inverse composition, and fill in the rest."""
    covariance = np.empty((6, 6))
    for one in range(6):
        for two in range(one + 1):
            covariance[one, two] = covariance[two, one] = _dot(work[one], work[two])
        covariance[one, one] += STIFFNESS[one]
    _invert(covariance)
    result[7], result[8], result[9] = covariance[0, 0], covariance[0, 1], covariance[1, 1]
    pull, step, travelled = np.empty(6), np.empty(6), np.zeros(6)
    for _ in range(MAX_STEPS):
        _sample(other, result, work[7])
        contrast = np.sqrt(_dot(work[7], work[7]))
        if contrast < GREY_NOISE / 2:
            return False
        result[6] = _dot(work[6], work[7]) / contrast
        for part in range(6):
            pull[part] = _dot(work[part], work[7]) / contrast - STIFFNESS[part] * travelled[part]
        for part in range(6):
            step[part] = 0
            for two in range(6):
                step[part] += covariance[part, two] * pull[two]
            travelled[part] += step[part]
        for axis in range(2):
            along_x, along_y = result[2 + 2 * axis], result[3 + 2 * axis]
            result[axis] -= along_x * step[0] + along_y * step[1]
            result[2 + 2 * axis] -= along_x * step[2] + along_y * step[4]
            result[3 + 2 * axis] -= along_x * step[3] + along_y * step[5]
        if result[6] < 0.2 or travelled[0] ** 2 + travelled[1] ** 2 > MAX_DRIFT**2:
            return False
        if abs(step[0]) + abs(step[1]) + abs(step[2]) + abs(step[3]) + abs(step[4]) + abs(step[5]) < 0.02:
            break
    area = result[2] * result[5] - result[3] * result[4]
    squares = result[2] ** 2 + result[3] ** 2 + result[4] ** 2 + result[5] ** 2
    return MAX_STRETCH**-2 < area < MAX_STRETCH**2 and squares < MAX_STRETCH * area


@kernel
def _sample(other: np.ndarray, warp: np.ndarray, patch: np.ndarray) -> None:
    right, bottom = other.shape[1] - 1.001, other.shape[0] - 1.001
    centre_x, centre_y = ENLARGEMENT * (warp[0] + 0.5) - 0.5, ENLARGEMENT * (warp[1] + 0.5) - 0.5
    for at in range(PARTS):
        across, down = ENLARGEMENT * load(OFFSET_X, at), ENLARGEMENT * load(OFFSET_Y, at)
        x = minimum(maximum(centre_x + warp[2] * across + warp[3] * down, 0), right)
        y = minimum(maximum(centre_y + warp[4] * across + warp[5] * down, 0), bottom)
        column, row = floor(x), floor(y)
        above, below = gather(other, row, column), gather(other, row + 1, column)
        above = above + (x - column) * (gather(other, row, column + 1) - above)
        below = below + (x - column) * (gather(other, row + 1, column + 1) - below)
        store(patch, at, load(ROOT_WEIGHTS, at) * (above + (y - row) * (below - above)))
    _remove(patch, ROOT_WEIGHTS)


@kernel
def _dot(one: np.ndarray, two: np.ndarray) -> np.float32:
    sums = repeated(0)
    for at in range(PARTS):
        sums = sums + load(one, at) * load(two, at)
    return total(sums)


@kernel
def _remove(patch: np.ndarray, unit: np.ndarray) -> None:
    amount = _dot(patch, unit)
    for at in range(PARTS):
        store(patch, at, load(patch, at) - amount * load(unit, at))


@kernel
def _invert(matrix: np.ndarray) -> None:
    """In place, for a positive definite matrix. At this size LAPACK's overhead would be most of a patch's cost."""
    for pivot in range(6):
        scale, matrix[pivot, pivot] = 1 / matrix[pivot, pivot], 1.0
        for column in range(6):
            matrix[pivot, column] *= scale
        for row in range(6):
            if row != pivot:
                factor, matrix[row, pivot] = matrix[row, pivot], 0.0
                for column in range(6):
                    matrix[row, column] -= factor * matrix[pivot, column]
