"""Random scenes for the renderer's tests."""

import roma
import torch

from macsplat_ns.geometry.cameras import Camera, pinhole
from macsplat_ns.geometry.gaussians import Gaussians


def tilted_camera(size=(45, 59)):
    """Away from the origin, with unequal focal lengths and an off-centre principal point."""
    height, width = size
    world_from_camera = torch.eye(4)
    world_from_camera[:3, :3] = roma.rotvec_to_rotmat(torch.tensor([0.4, -0.7, 0.3]))
    world_from_camera[:3, 3] = torch.tensor([0.5, -1.0, 0.3])
    return Camera(world_from_camera, pinhole(0.9 * max(size), 1.1 * max(size), 0.41 * width, 0.56 * height), size)


def scatter(camera, count=150, degree=0, sigma=(0.3, 4.0), opacity=(0.05, 0.95), depth=(1.0, 4.0), overscan=0.1):
    """Gaussians over the image and `overscan` of it beyond each edge. `sigma` is in pixels, and log-uniform."""
    pixels = torch.empty(count, 2).uniform_(-overscan, 1 + overscan) * torch.tensor(camera.size[::-1])
    z = torch.empty(count, 1).uniform_(*depth)
    points = torch.cat([(pixels - camera.principal_point) / camera.focal * z, z], 1)
    sigmas = sigma[0] * (sigma[1] / sigma[0]) ** torch.rand(count, 3)
    return Gaussians(
        means=points @ camera.rotation.T + camera.position,
        scales=sigmas * z.abs() / camera.focal[0],
        quats=torch.randn(count, 4),
        opacities=torch.empty(count).uniform_(*opacity).clamp(0, 1),
        sh=torch.randn(count, (degree + 1) ** 2, 3) / (degree + 1),
    )
