"""Robust least squares for a few hundred unknowns, of which each of many residuals reads only a few.

SciPy's solver has one loss for all residuals, applies it to each component alone, and takes no weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

DIFFERENCE_STEP = 1e-6
DAMPINGS = (1e-9, 1e-6, 1e-4, 1e-2, 1.0, 100.0)
STRETCHES = (1, 1, 2)
CONVERGED = 1e-3  # a fall in cost, whose unit is one squared standard deviation


@dataclass(frozen=True)
class Term:
    """Residuals under a Cauchy loss."""

    reads: Int[np.ndarray, "..."]
    """Indices into the flattened unknowns."""
    residuals: Callable[[np.ndarray], np.ndarray]
    """From those unknowns, in the same shape, to (count, components) in standard deviations."""
    weight: float = 1.0
    """Under 1 where the residuals' errors are not independent."""
    tail: float = 2.0
    """A residual this long counts half."""
    derivatives: Callable[[np.ndarray], np.ndarray] | None = None
    """From the same unknowns to (count, components, unknowns). Without it, differences are taken."""

    def cost(self, values: Float[np.ndarray, " unknowns"]) -> float:
        squares = np.square(self.residuals(values[self.reads])).sum(1)
        return float(self.weight * self.tail**2 * np.log1p(squares / self.tail**2).sum())


def minimise(
    start: Float[np.ndarray, "*shape"],
    free: Bool[np.ndarray, "*shape"],
    terms: Sequence[Term],
    steps: int = 30,
    leaders: Int[np.ndarray, "*shape"] | None = None,
) -> tuple[Float[np.ndarray, "*shape"], float]:
    """The unknowns at a nearby minimum, and the cost there, by Levenberg-Marquardt.

    Only the free ones change, and those that have the same number in `leaders` change as one.
    """
    values, is_free = start.flatten(), free.flatten()
    columns = np.full(len(values), -1)
    columns[is_free] = np.unique(np.flatnonzero(free) if leaders is None else leaders[free], return_inverse=True)[1]
    cost = sum(term.cost(values) for term in terms)
    for _ in range(steps):
        curvature, slope = _normal_equations(values, columns, terms)
        before = cost
        for damping in DAMPINGS:
            step = np.zeros(len(values))
            step[is_free] = np.linalg.solve(curvature + np.diag(damping * curvature.diagonal() + 1e-9), slope)[
                columns[is_free]
            ]
            # Reweighting falls short while many residuals are in the loss's tail, so a good step is taken again.
            for stretch in STRETCHES:
                if not (trial_cost := sum(term.cost(values - stretch * step) for term in terms)) < cost:
                    break
                values, cost = values - stretch * step, trial_cost
            if cost < before:
                break
        if not before - cost > CONVERGED:
            break
    return values.reshape(start.shape), float(cost)


def _normal_equations(
    values: Float[np.ndarray, " unknowns"], columns: Int[np.ndarray, " unknowns"], terms: Sequence[Term]
) -> tuple[Float[np.ndarray, "free free"], Float[np.ndarray, " free"]]:
    """`columns` says where each unknown stands among the free ones, or is -1."""
    slope = np.zeros(columns.max() + 1)
    curvature = np.zeros((len(slope), len(slope)))
    for term in terms:
        own, own_columns = values[term.reads], columns[term.reads]
        moving = np.unique(own_columns[own_columns >= 0])
        if len(moving) == 0:
            continue
        residuals = term.residuals(own)
        roots = np.sqrt(term.weight / (1 + np.square(residuals).sum(1, keepdims=True) / term.tail**2))
        if term.derivatives is None:
            nudged = np.stack([term.residuals(own + DIFFERENCE_STEP * (own_columns == each)) for each in moving])
            jacobian = ((nudged - residuals) * (roots / DIFFERENCE_STEP)).reshape(len(moving), -1)
        else:
            derivatives = (term.derivatives(own) * roots[..., None]).reshape(-1, own.size)
            jacobian = (moving[:, None] == own_columns.ravel()).astype(float) @ derivatives.T
        curvature[np.ix_(moving, moving)] += jacobian @ jacobian.T
        slope[moving] += jacobian @ (roots * residuals).ravel()
    return curvature, slope
