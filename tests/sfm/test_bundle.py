import numpy as np
import pytest

from macsplat_ns.geometry.camera_rows import ASPECT, POSITION, ROW_LENGTH, directions_of, rays_of, rotation_of
from macsplat_ns.sfm.bundle import Tracks
from macsplat_ns.sfm.features import Matches
from macsplat_ns.sfm.patches import Patches


def pixels_of(row, points):
    local = (points - row[POSITION]) @ rotation_of(row)
    slopes, focals, pixels = local[:, :2] / local[:, 2:], np.exp(row[6]) * np.array([1, row[ASPECT]]), 0 * local[:, :2]
    for _ in range(50):
        pixels = row[7:9] + focals * slopes * directions_of(row, pixels)[:, 2:]
    return pixels


def test_derivatives_equal_differences():
    random = np.random.default_rng(0)
    rows = np.array([0.3, -1, 0.2, 0, 0, 0, 5, 100, 80, 1.02, -0.2, 0.02]) + 0.03 * random.normal(size=(3, ROW_LENGTH))
    rows[:, POSITION] *= 10
    pixels = random.uniform(30, 150, (20, 2))
    points = rows[0, POSITION] + rays_of(rows[0], pixels) * random.uniform(3, 5, (20, 1))
    sightings = {
        (0, other): Patches(
            Matches(pixels, pixels_of(rows[other], points), np.zeros((20, 2, 2))),
            np.eye(2) + 0.2 * random.normal(size=(20, 2, 2)),
        )
        for other in (1, 2)
    }
    tracks = Tracks(0, sightings)
    assert np.abs(tracks.triangulate(rows)[1]).max() < 1e-6

    derivatives = tracks.derivatives(rows, 2.0)
    for number, step in enumerate(1e-7 * np.eye(rows.size)):
        if number % ROW_LENGTH != ASPECT:  # it never changes
            difference = tracks.triangulate(rows + step.reshape(rows.shape))[1] / 1e-7
            assert derivatives[..., number] == pytest.approx(difference, rel=1e-3, abs=1e-2)
