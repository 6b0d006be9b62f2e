"""Pinhole cameras and their lenses: OpenCV axes, intrinsics in pixels, pixel centres at half-integers."""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Bool, Float
from torch import Tensor


@dataclass(frozen=True)
class Camera:
    world_from_camera: Float[Tensor, "4 4"]
    """Rigid. "World" is whichever frame the camera's owner works in."""
    intrinsics: Float[Tensor, "3 3"]
    size: tuple[int, int]
    """Height and width."""

    @property
    def rotation(self) -> Float[Tensor, "3 3"]:
        return self.world_from_camera[:3, :3]

    @property
    def position(self) -> Float[Tensor, "3"]:
        return self.world_from_camera[:3, 3]

    @property
    def focal(self) -> Float[Tensor, "2"]:
        return self.intrinsics.diagonal()[:2]

    @property
    def principal_point(self) -> Float[Tensor, "2"]:
        return self.intrinsics[:2, 2]

    def pinhole_numbers(self) -> tuple[float, float, float, float]:
        """fx, fy, cx and cy."""
        (fx, _, cx), (_, fy, cy), _ = self.intrinsics.tolist()
        return fx, fy, cx, cy

    def to(self, device: torch.device | str) -> "Camera":
        return Camera(self.world_from_camera.to(device), self.intrinsics.to(device), self.size)

    def to_camera_frame(self, points_world: Float[Tensor, "*batch 3"]) -> Float[Tensor, "*batch 3"]:
        return (points_world - self.position) @ self.rotation

    def project(
        self, points_world: Float[Tensor, "*batch 3"]
    ) -> tuple[Float[Tensor, "*batch 2"], Float[Tensor, "*batch"]]:
        """Pixel (x, y) and depth along z. The pixel means nothing where the depth is not positive."""
        points = self.to_camera_frame(points_world)
        depth = points[..., 2]
        return points[..., :2] / depth[..., None].clamp_min(1e-8) * self.focal + self.principal_point, depth

    def contains(self, pixels: Float[Tensor, "*batch 2"], depth: Float[Tensor, "*batch"]) -> Bool[Tensor, "*batch"]:
        """Whether projected points lie in front of the camera and inside its image."""
        x, y = pixels.unbind(-1)
        return (depth > 0) & (x >= 0) & (x < self.size[1]) & (y >= 0) & (y < self.size[0])

    def rays(self) -> Float[Tensor, "height width 3"]:
        """Each pixel's direction in the camera's own frame, with z = 1."""
        slopes = (pixel_centres(self.size, self.intrinsics.device) - self.principal_point) / self.focal
        return torch.cat([slopes, torch.ones_like(slopes[..., :1])], -1)

    def unproject(self, depth: Float[Tensor, "height width"]) -> Float[Tensor, "height width 3"]:
        """World points from a map of depths along z."""
        return (self.rays() * depth[..., None]) @ self.rotation.T + self.position

    def resized(self, size: tuple[int, int]) -> "Camera":
        factors = self.intrinsics.new_tensor([size[1] / self.size[1], size[0] / self.size[0], 1.0])
        return replace(self, intrinsics=self.intrinsics * factors[:, None], size=size)

    def scaled(self, long_side: int) -> "Camera":
        height, width = (max(1, round(side * long_side / max(self.size))) for side in self.size)
        return self.resized((height, width))

    def cropped(self, top: float, left: float, size: tuple[int, int]) -> "Camera":
        intrinsics = self.intrinsics.clone()
        intrinsics[:2, 2] -= intrinsics.new_tensor([left, top])
        return replace(self, intrinsics=intrinsics, size=size)


@dataclass(frozen=True)
class Lens:
    """OpenCV's distortion: k1 to k3, p1 and p2, or for a fisheye k1 to k4. `Lens()` is a perfect pinhole."""

    k1: float = 0.0
    k2: float = 0.0
    k3: float = 0.0
    k4: float = 0.0
    p1: float = 0.0
    p2: float = 0.0
    fisheye: bool = False


def pinhole(fx: float, fy: float, cx: float, cy: float) -> Float[Tensor, "3 3"]:
    return torch.tensor([[fx, 0, cx], [0, fy, cy], [0, 0, 1]], dtype=torch.float32)


def pixel_centres(size: tuple[int, int], device: torch.device | str = "cpu") -> Float[Tensor, "height width 2"]:
    """The (x, y) of every pixel."""
    rows, columns = (torch.arange(side, device=device) + 0.5 for side in size)
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)


def swap_opengl_axes(world_from_camera: Float[Tensor, "*batch rows 4"]) -> Float[Tensor, "*batch rows 4"]:
    """Change the camera's axes between OpenCV's and OpenGL's, which nerfstudio uses. It is its own inverse."""
    return world_from_camera * world_from_camera.new_tensor([1, -1, -1, 1])


def baseline(first: Camera, second: Camera) -> float:
    return float((first.position - second.position).norm())


def made_rigid(blend: Float[Tensor, "4 4"]) -> Float[Tensor, "4 4"]:
    """A blend of poses, with the rotation that is nearest to the blend of theirs."""
    left, _, right = torch.linalg.svd(blend[:3, :3])
    left[:, 2] *= (left @ right).det()
    return torch.cat([torch.column_stack([left @ right, blend[:3, 3]]), blend[3:]])


def midway(first: Camera, second: Camera) -> Camera:
    """With the first one's lens."""
    return replace(first, world_from_camera=made_rigid((first.world_from_camera + second.world_from_camera) / 2))
