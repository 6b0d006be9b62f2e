import math

import pytest
import roma
import torch

from macsplat_ns.geometry.cameras import Camera, baseline, pinhole
from macsplat_ns.geometry.transforms import Similarity
from macsplat_ns.reconstruction.flight import fly_through, halfway
from macsplat_ns.reconstruction.levelling import level_frame
from macsplat_ns.sfm.verticals import down_from_cameras


def looking_at_origin(yaw, pitch=0.0, roll=0.0):
    matrix = torch.eye(4)
    matrix[:3, :3] = roma.euler_to_rotmat("YXZ", torch.tensor([yaw, pitch, roll], dtype=torch.float32), degrees=True)
    matrix[:3, 3] = -2 * matrix[:3, 2]
    return Camera(matrix, pinhole(50.0, 50.0, 30.0, 25.0), (48, 64))


def test_photos_taken_from_above_give_a_level_scene():
    true = [looking_at_origin(yaw, pitch=-40, roll=roll) for yaw, roll in ((0, 1), (30, -1), (60, 0))]
    first_from_true = Similarity.into_camera(true[0])
    cameras = [first_from_true.camera(camera) for camera in true]
    level = level_frame(cameras[0], down_from_cameras(cameras))
    assert level.points(first_from_true.rotation[:, 1])[1] > math.cos(math.radians(5))
    assert level.camera(cameras[0]).rotation[2, 2] > 0.7


@pytest.mark.parametrize("second", [{"yaw": 0}, {"yaw": 20, "roll": 90}])
def test_the_first_camera_decides_when_the_others_cannot(second):
    cameras = [looking_at_origin(0), looking_at_origin(**second)]
    level = level_frame(cameras[0], down_from_cameras(cameras))
    torch.testing.assert_close(level.rotation, torch.eye(3))


def test_the_flight_is_a_smooth_loop_past_cameras_in_any_order():
    cameras = [looking_at_origin(yaw) for yaw in (20, 60, 0, 40)]
    flight = fly_through(cameras, (24, 32), 100)
    assert max(baseline(flight[index - 1], flight[index]) for index in range(100)) < 0.08
    assert max(min(baseline(camera, stop) for stop in flight) for camera in cameras) < 0.12
    assert all((stop.project(torch.zeros(3))[0] - torch.tensor([16, 12])).norm() < 2 for stop in flight)
    torch.testing.assert_close(halfway(cameras, 32).rotation, looking_at_origin(30).rotation)
