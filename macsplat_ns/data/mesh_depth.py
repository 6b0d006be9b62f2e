"""Depth from ScanNet++'s meshes, by ray casting on the CPU."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from macsplat_ns.data.cache import file_stamp
from macsplat_ns.errors import InputError
from macsplat_ns.geometry.cameras import Camera

# The mesh and the COLMAP model have z up. The JSON files put their point (x, y, z) at (y, x, -z), and do not say so.
JSON_FROM_MESH = np.array([[0, 1, 0], [1, 0, 0], [0, 0, -1]], dtype=np.float32)
NEAR, FAR = 0.05, 20.0  # the toolkit's clipping planes
MESHES_KEPT = 2


def render_depth(mesh_path: Path, camera: Camera) -> Float[np.ndarray, "height width"]:
    """Depth along z at each pixel's centre, and 0 where no surface is hit. The camera is in the JSON files' frame."""
    rays = (camera.rays() @ camera.rotation.T).flatten(0, 1).numpy()
    beyond_near = _cast(load_mesh(mesh_path), camera.position.numpy() + NEAR * rays, rays)
    return np.where(beyond_near < FAR - NEAR, beyond_near + NEAR, 0).reshape(camera.size)


def load_mesh(path: Path) -> Any:
    """An Embree scene, which threads may share."""
    return _load_mesh(path, file_stamp(path))


@functools.lru_cache(maxsize=MESHES_KEPT)
def _load_mesh(path: Path, stamp: object) -> Any:
    try:
        from embreex.mesh_construction import TriangleMesh
        from embreex.rtcore_scene import EmbreeScene
    except ModuleNotFoundError as error:
        raise InputError(f"Depth from {path} needs embreex, which has no build for Linux on Arm.") from error
    from trimesh.exchange.ply import load_ply  # slow to import

    try:
        with path.open("rb") as file:
            mesh = load_ply(file, fix_texture=False, skip_materials=True)
        vertices, faces = np.asarray(mesh["vertices"], dtype=np.float32), np.asarray(mesh["faces"], dtype=np.int32)
        if faces.shape[1:] != (3,) or faces.min() < 0 or faces.max() >= len(vertices):
            raise ValueError("its faces are not triangles of its vertices")
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"{path} is not a readable mesh ({error}). Download it again.") from error
    scene = EmbreeScene()
    TriangleMesh(scene, vertices @ JSON_FROM_MESH.T, faces)
    _cast(scene, np.zeros((1, 3), np.float32), np.ones((1, 3), np.float32))  # the first ray builds the index
    return scene


def _cast(
    scene: Any, origins: Float[np.ndarray, "count 3"], rays: Float[np.ndarray, "count 3"]
) -> Float[np.ndarray, "count"]:
    """How many of its own lengths each ray travels. It is huge for a miss."""
    return scene.run(origins, rays, query="DISTANCE")
