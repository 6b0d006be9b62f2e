"""Triangulation of each cell along its own ray."""

import numpy as np

from macsplat_ns.jit import kernel

REWEIGHTINGS = 3
MAX_ERROR = 1e3


@kernel
def triangulate(
    pixels: np.ndarray,
    transfers: np.ndarray,
    starts: np.ndarray,
    partners: np.ndarray,
    matched: np.ndarray,
    whitening: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Each pixel's inverse depth, never negative, and each sighting's error in standard deviations.

    Pixel i has the sightings from starts[i] to starts[i + 1]. Each is a pixel of its partner, with a
    matrix that whitens its error. Pixels are slopes, so the lenses have no part here.
    """
    inverse_depths, errors = np.zeros(len(pixels)), np.zeros((len(matched), 2))
    # Errors and the last coordinate are linear in inverse depth.
    at_infinity, slope = np.empty((len(matched), 3)), np.empty((len(matched), 3))
    for cell in range(len(pixels)):
        x, y = pixels[cell, 0], pixels[cell, 1]
        for index in range(starts[cell], starts[cell + 1]):
            matrix = transfers[partners[index]]
            u = matrix[0, 0] * x + matrix[0, 1] * y + matrix[0, 2]
            v = matrix[1, 0] * x + matrix[1, 1] * y + matrix[1, 2]
            w = matrix[2, 0] * x + matrix[2, 1] * y + matrix[2, 2]
            at_infinity[index, 2], slope[index, 2] = w, matrix[2, 3]
            for axis in range(2):
                a, b = whitening[index, axis, 0], whitening[index, axis, 1]
                c = -a * matched[index, 0] - b * matched[index, 1]
                at_infinity[index, axis] = a * u + b * v + c * w
                slope[index, axis] = a * matrix[0, 3] + b * matrix[1, 3] + c * matrix[2, 3]
        inverse, weight = 0.0, 1.0
        for round_ in range(REWEIGHTINGS):
            pull, firmness = 0.0, 1e-30
            for index in range(starts[cell], starts[cell + 1]):
                depth = max(at_infinity[index, 2] + inverse * slope[index, 2], 1e-6)
                if round_ > 0:
                    weight = 1 / (depth**2 * (4 + errors[index, 0] ** 2 + errors[index, 1] ** 2))
                for axis in range(2):
                    change = slope[index, axis] - errors[index, axis] * slope[index, 2]
                    pull += weight * change * (at_infinity[index, axis] + inverse * slope[index, axis])
                    firmness += weight * change**2
            inverse = max(inverse - pull / firmness, 0.0)
            for index in range(starts[cell], starts[cell + 1]):
                depth = max(at_infinity[index, 2] + inverse * slope[index, 2], 1e-6)
                for axis in range(2):
                    error = (at_infinity[index, axis] + inverse * slope[index, axis]) / depth
                    errors[index, axis] = min(max(error, -MAX_ERROR), MAX_ERROR)
        inverse_depths[cell] = inverse
    return inverse_depths, errors
