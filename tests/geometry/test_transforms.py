import pytest
import roma
import torch

from macsplat_ns.geometry.cameras import Camera, pinhole
from macsplat_ns.geometry.gaussians import Gaussians
from macsplat_ns.geometry.maps import sample_bilinear, sample_nearest
from macsplat_ns.geometry.transforms import rotation_by
from macsplat_ns.render.renderer import render
from tests.worlds import random_similarity

CAMERA = Camera(torch.eye(4), pinhole(30.0, 40.0, 15.0, 11.0), (24, 32))


def test_pixel_centres_are_at_half_integers():
    points = CAMERA.unproject(torch.full((24, 32), 2.0))
    torch.testing.assert_close(points[0, 3], torch.tensor([2 * (3.5 - 15) / 30, 2 * (0.5 - 11) / 40, 2]))
    values, pixel = torch.rand(24, 32), CAMERA.project(points[5, 7])[0]
    assert sample_nearest(values, pixel) == values[5, 7]
    torch.testing.assert_close(sample_bilinear(values[..., None], pixel)[0], values[5, 7])


@pytest.mark.parametrize("degree", range(4))
def test_moving_gaussians_and_camera_together_changes_no_picture(degree):
    gaussians = Gaussians(
        means=torch.randn(50, 3) * 0.5 + torch.tensor([0, 0, 3.0]),
        scales=torch.rand(50, 3) * torch.tensor([0.4, 0.05, 0.01]),
        quats=torch.randn(50, 4),
        opacities=torch.rand(50),
        sh=torch.randn(50, (degree + 1) ** 2, 3),
    )
    move = random_similarity(scale=3.0)
    before, after = render(gaussians, CAMERA), render(move.gaussians(gaussians), move.camera(CAMERA))
    assert before.colour.mean() > 0.05
    torch.testing.assert_close(after.colour, before.colour, atol=1e-3, rtol=0)
    torch.testing.assert_close(move.inverse().points(move.points(gaussians.means)), gaussians.means)


@pytest.mark.parametrize("angle", [0.0, 1e-6, 1e-3, 0.5, 3.0])
def test_a_rotation_vector_gives_romas_matrix_and_gradient(angle):
    turn, weights = (angle * torch.tensor([0.48, -0.6, 0.64])).requires_grad_(), torch.randn(3, 3)
    ours, theirs = rotation_by(turn), roma.rotvec_to_rotmat(turn.double()).float()
    torch.testing.assert_close(ours, theirs)
    gradients = (torch.autograd.grad((weights * matrix).sum(), turn) for matrix in (ours, theirs))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=0)
