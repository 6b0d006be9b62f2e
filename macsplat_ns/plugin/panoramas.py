"""Any of nerfstudio's cameras, from a renderer that draws only pinholes."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from jaxtyping import Float
from nerfstudio.cameras.cameras import Cameras, CameraType
from torch import Tensor

from macsplat_ns.errors import InputError
from macsplat_ns.geometry.cameras import Camera, pinhole
from macsplat_ns.geometry.maps import sample_bilinear
from macsplat_ns.plugin.cameras import from_nerfstudio
from macsplat_ns.render.renderer import Rendering

# The faces of a cube around the camera. Each one's rows are its own x, y and z, in the camera's frame.
FACE_FROM_CAMERA = torch.tensor(
    [
        [[1, 0, 0], [0, 1, 0], [0, 0, 1]],
        [[-1, 0, 0], [0, 1, 0], [0, 0, -1]],
        [[0, 0, -1], [0, 1, 0], [1, 0, 0]],
        [[0, 0, 1], [0, 1, 0], [-1, 0, 0]],
        [[1, 0, 0], [0, 0, -1], [0, 1, 0]],
        [[1, 0, 0], [0, 0, 1], [0, -1, 0]],
    ],
    dtype=torch.float32,
)


def render_through(cameras: Cameras, render_pinhole: Callable[[Camera], Rendering]) -> Rendering:
    """What the first of the cameras sees. A fisheye's or a panorama's depth is along each ray."""
    first = (cameras.flatten()[0] if cameras.ndim else cameras).to("cpu")
    camera, kind = from_nerfstudio(first), CameraType(int(first.camera_type))
    if kind == CameraType.PERSPECTIVE:
        return render_pinhole(camera)
    if kind not in (CameraType.FISHEYE, CameraType.EQUIRECTANGULAR):
        raise InputError(
            f"A camera of type {kind.name} cannot be drawn. "
            "Set the path's camera_type to perspective, fisheye or equirectangular."
        )
    # A hand-written path may hold integers.
    directions_world = replace(first, camera_to_worlds=first.camera_to_worlds.float()).generate_rays(0).directions
    # nerfstudio's equirectangular focal length is in pixels for half a turn, and a fisheye's for a radian.
    focal = float(camera.focal.max()) / (math.pi if kind == CameraType.EQUIRECTANGULAR else 1)
    # The ray at the very centre of a fisheye comes as 0 / 0.
    rays = directions_world @ camera.rotation
    rays = rays.where(rays.isfinite().all(-1, keepdim=True), torch.tensor([0, 0, 1.0]))
    return render_rays(camera.world_from_camera, rays, focal, render_pinhole)


def render_rays(
    world_from_camera: Float[Tensor, "4 4"],
    rays: Float[Tensor, "height width 3"],
    focal: float,
    render_pinhole: Callable[[Camera], Rendering],
) -> Rendering:
    """Draw as much of each face of the cube as the unit rays cross, and look them up in it."""
    faces = (rays @ FACE_FROM_CAMERA[:, 2].T).argmax(-1)
    layers = None
    for face in faces.unique():
        crosses = faces == face
        rays_face = rays[crosses] @ FACE_FROM_CAMERA[face].T
        pixels = focal * rays_face[:, :2] / rays_face[:, 2:]
        corner = pixels.amin(0).floor() - 1
        width, height = (pixels.amax(0).ceil() + 1 - corner).int().tolist()
        world_from_face = world_from_camera.clone()
        world_from_face[:3, :3] = world_from_camera[:3, :3] @ FACE_FROM_CAMERA[face].T
        drawn = render_pinhole(Camera(world_from_face, pinhole(focal, focal, *(-corner).tolist()), (height, width)))

        # Depth is weighted, or empty pixels would pull their neighbours' towards 0.
        maps = torch.cat([drawn.colour, (drawn.depth * drawn.alpha)[..., None], drawn.alpha[..., None]], -1)
        found = sample_bilinear(maps, (pixels - corner).to(maps))
        found[:, 3] /= rays_face[:, 2].to(maps)
        if layers is None:
            layers = maps.new_empty(*faces.shape, 5)
        layers[crosses] = found
    assert layers is not None
    alpha = layers[..., 4]
    return Rendering(layers[..., :3], layers[..., 3] / alpha.clamp_min(1e-10), alpha)
