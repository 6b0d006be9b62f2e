"""Between our cameras and nerfstudio's, which have OpenGL axes."""

from collections.abc import Sequence

import torch
from nerfstudio.cameras.cameras import Cameras, CameraType

from macsplat_ns.geometry.cameras import Camera, pinhole, swap_opengl_axes


def from_nerfstudio(cameras: Cameras) -> Camera:
    """The first of the cameras, on the CPU. Its type is lost; `render_through` honours that."""
    first = cameras.flatten()[0] if cameras.ndim else cameras
    world_from_camera = torch.eye(4)
    world_from_camera[:3] = swap_opengl_axes(first.camera_to_worlds.float().cpu())
    intrinsics = pinhole(float(first.fx), float(first.fy), float(first.cx), float(first.cy))
    return Camera(world_from_camera, intrinsics, (int(first.height), int(first.width)))


def to_nerfstudio(cameras: Sequence[Camera]) -> Cameras:
    intrinsics = torch.stack([camera.intrinsics for camera in cameras])
    height, width = torch.tensor([camera.size for camera in cameras]).unbind(1)
    return Cameras(
        camera_to_worlds=swap_opengl_axes(torch.stack([camera.world_from_camera[:3] for camera in cameras])),
        fx=intrinsics[:, 0, 0],
        fy=intrinsics[:, 1, 1],
        cx=intrinsics[:, 0, 2],
        cy=intrinsics[:, 1, 2],
        height=height,
        width=width,
        camera_type=CameraType.PERSPECTIVE,
    )
