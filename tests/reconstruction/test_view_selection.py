import math
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import roma
import torch

import macsplat_ns
from macsplat_ns.depth.priors import apply_sensor_depth
from macsplat_ns.geometry.cameras import Camera, pinhole
from macsplat_ns.reconstruction import pipeline, view_selection
from macsplat_ns.reconstruction.view_selection import MAX_REFERENCE_VIEWS, find_covering_views, select_held_out
from macsplat_ns.sfm.features import Matches
from macsplat_ns.sfm.graph import SparseModel
from tests.reconstruction.room import held_out_psnr, photograph, reconstructed
from tests.reconstruction.walls import PATCH, WALL_DEPTH, create_depth_map, create_wall_view, override_depth


def graph_of(angles, sideways):
    """Cameras that look at a point 2 away, each matched with the next at that point."""
    cameras = {}
    for index, (angle, x) in enumerate(zip(angles, sideways, strict=True)):
        world_from_camera = torch.block_diag(roma.rotvec_to_rotmat(torch.tensor([0, angle, 0])), torch.ones(1))
        world_from_camera[:3, 3] = torch.tensor([x, 0, 0]) - 2 * world_from_camera[:3, 2]
        cameras[index] = Camera(world_from_camera, pinhole(100.0, 100.0, 50.0, 50.0), (100, 100))
    matches = {}
    for index in range(len(cameras) - 3):
        point = torch.tensor([[sideways[index], 0, 0]])
        pixels = [cameras[i].project(point)[0].double().numpy() for i in (index, index + 3)]
        matches[index, index + 3] = Matches(*pixels, np.eye(2)[None])
    return SparseModel(cameras, (), matches, {}, "given")


@pytest.mark.parametrize("count", [60, 300])
def test_an_orbit_gets_keys_all_round_however_many_photos_it_has(count):
    keys = find_covering_views(graph_of([2 * math.pi * i / count for i in range(count)], [0.0] * count))
    gaps = torch.tensor([*keys, keys[0] + count]).diff() * 360 / count
    assert 12 < len(keys) < 36 and gaps.max() <= 30


def test_a_pause_takes_no_keys_from_the_walk_and_a_long_walk_is_bounded():
    keys = find_covering_views(graph_of([0.0] * 100, [0.0] * 70 + [0.2 * i for i in range(30)]))
    assert sum(key < 70 for key in keys) <= 1 and keys[-1] > 96
    assert len(find_covering_views(graph_of([0.0] * 200, [0.3 * i for i in range(200)]))) == MAX_REFERENCE_VIEWS


def test_photos_without_a_depth_map_keep_their_cameras_and_are_shown(monkeypatch):
    monkeypatch.setattr(view_selection, "MIN_REFERENCE_VIEWS", 3)
    monkeypatch.setattr(view_selection, "MAX_REFERENCE_VIEWS", 3)
    monkeypatch.setattr(pipeline, "estimate_depth", estimate_depth := Mock(wraps=pipeline.estimate_depth))
    views = [photograph(index, (252, 336)) for index in range(5)]
    scene = reconstructed(views, macsplat_ns.open_network("mac-splat-lite"))
    others = [view for index, view in enumerate(views) if index not in estimate_depth.call_args.args[0]]
    assert len(others) == 2
    assert held_out_psnr(scene, others, views) > 28
    assert all(a.world_from_camera.equal(b.camera.world_from_camera) for a, b in zip(scene.cameras, views, strict=True))


@pytest.mark.parametrize(("photo_count", "expected_count"), [(2, 0), (7, 0), (8, 1), (30, 3), (100, 8)])
def test_one_photo_in_eight_is_held_out_and_is_no_reference_view(photo_count, expected_count):
    model = graph_of([0.05 * index for index in range(photo_count)], [0.0] * photo_count)
    held_out = select_held_out(model)
    assert len(set(held_out)) == expected_count
    assert not set(held_out) & {0, photo_count - 1, *find_covering_views(model, held_out)}


def test_a_photo_that_no_other_overlaps_is_not_held_out():
    positions = [0.02 * index for index in range(9)]
    assert select_held_out(graph_of([0.0] * 9, positions)) == [4]
    positions[4] = 50.0
    assert select_held_out(graph_of([0.0] * 9, positions)) != [4]


def test_sensor_depth_replaces_the_networks_and_its_holes_are_filled():
    view = create_wall_view()
    predicted = override_depth(create_depth_map(view), 5.0, 0.0, (slice(4, 28), slice(4, 28)))
    sensor_depth = torch.full((32, 32), WALL_DEPTH)
    sensor_depth[PATCH] = 0
    depth_map = apply_sensor_depth(predicted, replace(view, depth=sensor_depth))
    torch.testing.assert_close(1 / depth_map.inverse_depth, torch.full((32, 32), WALL_DEPTH))
    assert depth_map.confidence.equal((sensor_depth > 0).float())
    assert depth_map.verified.equal(sensor_depth > 0)
