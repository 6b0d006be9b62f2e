"""Which surface points a camera sees."""

from jaxtyping import Bool, Float
from torch import Tensor

from macsplat_ns.geometry.cameras import Camera
from macsplat_ns.geometry.maps import sample_nearest

# Relative, so that it serves data in any unit. At a room's usual 2 m it is Splatt3R's 0.1 m.
DEPTH_TOLERANCE = 0.05


def sees(
    camera: Camera,
    depth: Float[Tensor, "height width"],
    points_world: Float[Tensor, "*batch 3"],
    tolerance: float = DEPTH_TOLERANCE,
) -> Bool[Tensor, "*batch"]:
    """Whether each point lies on the surface that the camera's depth map shows."""
    pixels, z = camera.project(points_world)
    return camera.contains(pixels, z) & ((sample_nearest(depth, pixels) - z).abs() < tolerance * z)
