"""Choosing one offer for each cell, by sequential tree-reweighted message passing (Kolmogorov, 2006)."""

import numpy as np
from jaxtyping import Bool, Float, Int

from macsplat_ns.depth.proposal_kernels import OFFERS
from macsplat_ns.jit import HALF, ONE, ZERO, inlined, kernel, single
from macsplat_ns.lane_kernels import Lanes, absolute, first_of, least, load, minimum, repeated, store

# The penalty on the gap between two neighbours' planes, in cells: steep up to 1, then gentle, then flat.
STEEP, GENTLE, CAP = single([0.38, 0.088, 5.6])
PRIOR_COST, PRIOR_GAP = single([0.25, 2.0])  # the gap is in cells
SURE_COST, PLAIN_MISMATCH = single([-0.25, 0.7])


@kernel
def choose(
    offers: Float[np.ndarray, "rows columns 3 offers"],
    costs: Float[np.ndarray, "rows columns offers"],
    wanted: Bool[np.ndarray, "rows columns"],
    bonds: Float[np.ndarray, "2 rows columns"],
    speed: float,
    believed: Float[np.ndarray, "rows columns 3"],
    trust: Float[np.ndarray, "rows columns"],
) -> Int[np.ndarray, "rows columns"]:
    """`bonds` weigh the penalty between each cell and the one to its right, and the one below.

    `trust` weighs that between it and the plane that a network believes in.
    A cell that is not wanted keeps its first offer.
    """
    rows, columns, _ = costs.shape
    # A sweep's messages last for a row. Each cell keeps the first sweep's two, and then in their place its belief.
    kept, extras = np.empty((rows, columns, 2, OFFERS), single), np.empty(OFFERS, single)
    for step in (-1, 1):
        heard = np.zeros((columns, 2, OFFERS), single)
        for y in range(0 if step > 0 else rows - 1, rows if step > 0 else -1, step):
            for x in range(0 if step > 0 else columns - 1, columns if step > 0 else -1, step):
                if not wanted[y, x]:
                    continue
                cell, along_row, along_column = y * columns + x, load(heard, 2 * x), load(heard, 2 * x + 1)
                doubt = minimum(absolute(load(offers, 3 * cell) - believed[y, x, 0]) * (speed / PRIOR_GAP), 1)
                belief = load(costs, cell) + PRIOR_COST * trust[y, x] * doubt + along_row + along_column
                ahead = (load(kept, 2 * cell), load(kept, 2 * cell + 1)) if step > 0 else (repeated(0), repeated(0))
                store(kept, 2 * cell, belief if step > 0 else along_row)
                store(kept, 2 * cell + 1, along_column)
                store(heard, 2 * x, repeated(0))
                store(heard, 2 * x + 1, repeated(0))
                for axis in range(2):
                    row, column = y + step * axis, x + step * (1 - axis)
                    if not (0 <= row < rows and 0 <= column < columns and wanted[row, column]):
                        continue
                    # For each of the neighbour's offers, the least that this cell would pay beside it.
                    neighbour, bond = row * columns + column, bonds[axis, min(y, row), min(x, column)]
                    told = HALF * (belief + ahead[0] + ahead[1]) - ahead[axis]
                    store(extras, 0, told - least(told))
                    theirs, message = load(offers, 3 * neighbour), repeated(bond * CAP)
                    theirs_here = theirs - step * load(offers, 3 * neighbour + 1 + axis)
                    for i in range(OFFERS):
                        here = offers[y, x, 0, i]
                        there = here + single(step) * offers[y, x, 1 + axis, i]
                        gap = absolute(here - theirs_here) + absolute(there - theirs)
                        message = minimum(message, _with_penalty(extras[i], gap, bond, speed))
                    store(heard, 2 * column + axis, message)
    return _decide(offers, kept, wanted, bonds, speed)


@inlined
def _with_penalty(cost: float, gap: Lanes, bond: float, speed: float) -> Lanes:
    """Without its cap."""
    return minimum(cost + bond * speed * STEEP * gap, cost + bond + bond * speed * GENTLE * gap)


@kernel
def _decide(
    offers: Float[np.ndarray, "rows columns 3 offers"],
    beliefs: Float[np.ndarray, "rows columns 2 offers"],
    wanted: Bool[np.ndarray, "rows columns"],
    bonds: Float[np.ndarray, "2 rows columns"],
    speed: float,
) -> Int[np.ndarray, "rows columns"]:
    """Backwards, each cell beside the choices already made, so that near ties do not split a surface."""
    rows, columns = offers.shape[:2]
    chosen = np.zeros((rows, columns), np.int64)
    for y in range(rows - 1, -1, -1):
        for x in range(columns - 1, -1, -1):
            if not wanted[y, x]:
                continue
            cell = y * columns + x
            own, belief = load(offers, 3 * cell), load(beliefs, 2 * cell)
            for axis in range(2):
                row, column = y + axis, x + 1 - axis
                if row < rows and column < columns and wanted[row, column]:
                    there = offers[row, column, 0, chosen[row, column]]
                    here, bond = there - offers[row, column, 1 + axis, chosen[row, column]], bonds[axis, y, x]
                    gap = absolute(own - here) + absolute(own + load(offers, 3 * cell + 1 + axis) - there)
                    belief = belief + minimum(_with_penalty(ZERO, gap, bond, speed), bond * CAP)
            chosen[y, x] = first_of(belief <= least(belief))
    return chosen


@kernel
def adopt(
    offers: Float[np.ndarray, "rows columns 3 offers"],
    costs: Float[np.ndarray, "rows columns offers"],
    mismatches: Float[np.ndarray, "rows columns offers"],
    chosen: Int[np.ndarray, "rows columns"],
    wanted: Bool[np.ndarray, "rows columns"],
    sureness: Float[np.ndarray, "rows columns"],
    mismatch: Float[np.ndarray, "rows columns"],
) -> tuple[np.ndarray, ...]:
    """The new planes, sureness and mismatch. A cell that is not wanted keeps its own."""
    rows, columns = chosen.shape
    planes, sureness, mismatch = np.empty((rows, columns, 3), single), sureness.copy(), mismatch.copy()
    for y in range(rows):
        for x in range(columns):
            slot = chosen[y, x]
            for part in range(3):
                planes[y, x, part] = offers[y, x, part, slot]
            if wanted[y, x]:
                mismatch[y, x] = mismatches[y, x, slot]
                # A plain cell matches at any depth, so it is never sure.
                texture = min(max(single(5) * (PLAIN_MISMATCH - mismatch[y, x]), ZERO), ONE)
                sureness[y, x] = min(max(costs[y, x, slot] / SURE_COST, ZERO), ONE) * texture
    return planes, sureness, mismatch
