"""Capturing a room: walks through it, and the fisheye photos and mesh of ScanNet++'s official download."""

import math
from pathlib import Path

import cv2
import numpy as np
import torch
from jaxtyping import Float

from macsplat_ns.data.rooms.furnishing import BOX, CYLINDER, ELLIPSOID
from macsplat_ns.data.undistortion import coefficients
from macsplat_ns.geometry.cameras import Camera, Lens, pinhole, pixel_centres

STEP = math.radians(11)  # about 0.3 m

Vector = Float[np.ndarray, "3"]

FISHEYE_LENS = Lens(k1=0.06, k2=0.003, k3=0.003, k4=-0.001, fisheye=True)


def walk_cameras(random: np.random.Generator, count: int, size: tuple[int, int]) -> list[Camera]:
    """Round the table, at eye level."""
    field = random.uniform(55, 68)
    angles = random.uniform(0, 2 * math.pi) + random.choice([-STEP, STEP]) * np.cumsum(random.uniform(0.7, 1.3, count))
    cameras = []
    for angle in angles:
        outward = np.array([math.cos(angle), math.sin(angle), 0])
        position = outward * random.uniform(1.4, 1.65) + (0, 0, random.uniform(1.3, 1.6))
        forward = random.normal((0, 0, 0.75), (0.18, 0.18, 0.12)) - 0.6 * outward - position
        cameras.append(_looking(position, forward, random.normal((0, 0, 1), 0.03), field, size))
    return cameras


def orbit_cameras(random: np.random.Generator, count: int, size: tuple[int, int]) -> list[Camera]:
    """Round the table, from any height, with a long or a wide lens, and sometimes held on its side."""
    field, rise, sideways = random.uniform(25, 62), random.uniform(0.15, 0.85), random.random() < 0.15
    step = random.choice([-STEP, STEP]) * random.uniform(0.5, 1.2)
    cameras = []
    for angle in random.uniform(0, 2 * math.pi) + step * np.cumsum(random.uniform(0.7, 1.3, count)):
        height = rise + random.uniform(0, 0.2)
        outward = np.array([math.cos(angle) * math.cos(height), math.sin(angle) * math.cos(height), math.sin(height)])
        position = outward * random.uniform(1.3, 1.6) + (0, 0, 0.8)
        forward = random.normal((0, 0, 0.8), field / 800) - position
        cameras.append(_looking(position, forward, random.normal((0, 0, 1), 0.04), field, size, sideways))
    return cameras


def stroll_cameras(random: np.random.Generator, count: int, size: tuple[int, int]) -> list[Camera]:
    """Along a line, which may lead forwards, looking about level at the surroundings."""
    field, heading = random.uniform(42, 72), random.uniform(0, 2 * math.pi)
    course = heading + (random.normal(0, 0.5) if random.random() < 0.25 else random.normal(math.pi / 2, 0.25))
    ahead, along = (np.array([math.cos(angle), math.sin(angle), 0]) for angle in (heading, course))
    middle = random.uniform(-1, 1) * np.array([-along[1], along[0], 0]) + (0, 0, 1.45)
    subject = random.uniform(2.7, 4.5) * ahead + (0, 0, random.uniform(0.2, 2.0))
    cameras = []
    for distance in np.linspace(-1, 1, count) * random.uniform(0.9, 1.35):
        position = random.normal(middle + distance * along, 0.05)
        forward = random.normal(subject, 0.12) - position
        cameras.append(_looking(position, forward, random.normal((0, 0, 1), 0.03), field, size))
    return cameras


def _looking(
    position: Vector, forward: Vector, up: Vector, field: float, size: tuple[int, int], sideways: bool = False
) -> Camera:
    """`field` is in degrees, across the short side."""
    right = np.cross(forward, up)
    if sideways:
        right = np.cross(forward, right)
    axes = np.stack([right, np.cross(forward, right), forward], 1)
    world_from_camera = np.eye(4, dtype=np.float32)
    world_from_camera[:3, :3], world_from_camera[:3, 3] = axes / np.linalg.norm(axes, axis=0), position
    focal = min(size) / 2 / math.tan(math.radians(field) / 2)
    return Camera(torch.from_numpy(world_from_camera), pinhole(focal, focal, size[1] / 2, size[0] / 2), size)


def photograph_with_fisheye(solids: np.ndarray, camera: Camera) -> Float[np.ndarray, "height width 3"]:
    """Resampled from a pinhole photo that is wide enough to hold the corners."""
    from macsplat_ns.data.rooms.kernels import cast_rays  # numba is slow to import

    pixels, focal = pixel_centres(camera.size).view(-1, 1, 2).numpy(), float(camera.focal[0])
    slopes = cv2.fisheye.undistortPoints(pixels, camera.intrinsics.numpy(), coefficients(FISHEYE_LENS))
    offsets = focal * slopes.reshape(*camera.size, 2)
    width, height = (2 * np.ceil(abs(offsets).max((0, 1)) + 2).astype(int)).tolist()
    wide, _ = cast_rays(solids, camera.world_from_camera.double().numpy(), focal, height, width)
    return cv2.remap(wide, offsets[..., 0] + (width - 1) / 2, offsets[..., 1] + (height - 1) / 2, cv2.INTER_CUBIC)


def write_mesh(path: Path, solids: np.ndarray) -> None:
    """In the room's own frame, with z up as in ScanNet++'s meshes."""
    import trimesh

    unit_shapes = {
        BOX: trimesh.creation.box((2, 2, 2)),
        CYLINDER: trimesh.creation.cylinder(radius=1, height=2, sections=48),
        ELLIPSOID: trimesh.creation.icosphere(subdivisions=3),
    }
    pieces = []
    for solid in solids:
        (cos, sin), (upright, leaning), shape = solid["yaw"], solid["tilt"], unit_shapes[solid["shape"]]
        tilted = shape.vertices * solid["half_size"] @ [[1, 0, 0], [0, upright, leaning], [0, -leaning, upright]]
        vertices = tilted @ [[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]] + solid["centre"]
        pieces.append(trimesh.Trimesh(vertices, shape.faces, process=False))
    trimesh.util.concatenate(pieces).export(path)
