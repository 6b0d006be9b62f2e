import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from macsplat_ns.data.overlap import measure_overlap
from macsplat_ns.data.readers.captures import read_capture
from macsplat_ns.data.readers.scannetpp import read_scannetpp_scene


def test_shares_and_parallax_before_a_wall(make_capture):
    overlap = measure_overlap(read_capture(make_capture("a", [(0, 0, 0), (1, 0, 0), (0, 1, 0)], [2000, 2000, 1000])))
    assert [overlap.seen[0, 1], overlap.seen[0, 2], overlap.seen[2, 0]] == [0.75, 1, 0.25]
    assert 18 < overlap.parallax[0, 1] < math.degrees(2 * math.atan(0.25))


def test_occluded_surfaces_are_not_seen(make_capture):
    assert measure_overlap(read_capture(make_capture("a", [(0, 0, 0), (0.2, 0, 0)], [1000, 2000]))).seen[0, 1] == 0


def test_sparse_points_set_the_distance(make_capture):
    scene = read_capture(make_capture("a", [(0, 0, 0), (1, 0, 0)]))
    wall = torch.cartesian_prod(torch.linspace(-9, 9, 60), torch.linspace(-9, 9, 60), torch.ones(1))
    near, far = (measure_overlap(replace(scene, points_world=wall * distance)).seen[0, 1] for distance in (0.4, 4))
    assert near == 0 and far == pytest.approx(0.85, abs=0.04)


def test_cameras_alone_give_less_overlap_at_wider_angles_in_any_unit(make_capture):
    def ring(radius):
        cameras = [(-radius * math.sin(a), -radius * math.cos(a), math.degrees(a)) for a in np.arange(12) * math.pi / 6]
        return measure_overlap(read_capture(make_capture(str(radius), cameras))).seen

    seen = ring(1)
    assert seen[0, 1] > 0.5 > seen[0, 2] > 0.05 > seen[0, 6]
    assert np.allclose(ring(1000), seen, atol=0.02)


def test_guess_from_cameras_is_close_to_the_truth(rooms):
    scene = read_scannetpp_scene(rooms / "data/room_000")
    blind = replace(scene, frames=tuple(replace(frame, depth_path=None) for frame in scene.frames))
    assert np.corrcoef(measure_overlap(scene).seen.ravel(), measure_overlap(blind).seen.ravel())[0, 1] > 0.9


def test_a_large_scene_is_probed_more_coarsely(make_row, monkeypatch):
    scene = read_capture(make_row("a", 8))
    fine = measure_overlap(scene).seen
    monkeypatch.setattr("macsplat_ns.data.overlap.FINELY_PROBED_FRAMES", 1)
    assert 0 < np.abs(measure_overlap(scene).seen - fine).max() < 0.1
