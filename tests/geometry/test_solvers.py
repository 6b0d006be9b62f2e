import pytest
import roma
import torch

from macsplat_ns.geometry.cameras import Camera, pinhole
from macsplat_ns.geometry.solvers import estimate_focal, solve_camera
from tests.recipe import DEVICES, GOLDENS, read_golden

SIZE = (96, 128)
INTRINSICS = pinhole(110.0, 105.0, 61.0, 50.0)
SURE = torch.ones(SIZE)


def turned_camera(scale=1.0):
    world_from_camera = torch.eye(4)
    world_from_camera[:3, :3] = roma.rotvec_to_rotmat(torch.tensor([0.2, -0.7, 0.1]))
    world_from_camera[:3, 3] = scale * torch.tensor([0.8, -0.1, 0.3])
    return Camera(world_from_camera, INTRINSICS, SIZE)


def assert_recovers(camera, points, confidence=SURE, scale=1.0, tolerance=1e-4):
    solved = solve_camera(points, confidence, INTRINSICS)
    torch.testing.assert_close(solved.rotation, camera.rotation, atol=tolerance, rtol=0)
    torch.testing.assert_close(solved.position / scale, camera.position / scale, atol=tolerance, rtol=0)


@pytest.mark.parametrize("scale", [1e-4, 1.0, 1e4])
@pytest.mark.parametrize("relief", [0.0, 2.0], ids=["wall", "clutter"])
def test_true_points_give_the_true_camera(relief, scale):
    camera = turned_camera(scale)
    assert_recovers(camera, camera.unproject(scale * (2 + relief * torch.rand(SIZE))), scale=scale)


@pytest.mark.parametrize("relief", [0.0, 2.0], ids=["wall", "clutter"])
def test_noise_outliers_and_nans_are_survived(relief):
    camera = turned_camera()
    points = camera.unproject(2 + relief * torch.rand(SIZE)) + 0.003 * torch.randn(*SIZE, 3)
    points = points.where(torch.rand(*SIZE, 1) > 0.4, 3 * torch.randn(*SIZE, 3))
    points[:10] = torch.nan
    assert_recovers(camera, points, tolerance=0.02)


@pytest.mark.parametrize(("doubted_rows", "doubt"), [(40, 0.5), (80, 0.0)])
def test_doubted_points_are_not_used(doubted_rows, doubt):
    camera = turned_camera()
    points, confidence = camera.unproject(2 + torch.rand(SIZE)), SURE.clone()
    points[:doubted_rows] += 0.01  # too little for RANSAC to notice
    confidence[:doubted_rows] = doubt
    assert_recovers(camera, points, confidence)


@pytest.mark.parametrize("kind", ["noise", "point", "line", "nan", "unsure"])
def test_hopeless_points_give_the_same_rigid_camera_each_time(kind):
    noise = torch.randn(*SIZE, 3)
    points = {"point": noise * 0, "line": noise[..., :1] * torch.ones(3), "nan": noise * torch.nan}.get(kind, noise)
    first, second = (solve_camera(points, SURE * (kind != "unsure"), INTRINSICS) for _ in range(2))
    assert first.world_from_camera.isfinite().all()
    assert roma.is_rotation_matrix(first.rotation, 1e-5)
    assert torch.equal(first.world_from_camera, second.world_from_camera)


@pytest.mark.golden
@pytest.mark.parametrize("device", DEVICES)
def test_focal_length_equals_the_authors(device):
    golden = read_golden(GOLDENS / "ops.npz", device)
    assert estimate_focal(golden["focal.pts3d"]) == pytest.approx(golden["focal.out"].item(), rel=1e-4)
