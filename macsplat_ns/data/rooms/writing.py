"""Photographing rooms into the layout of a ScanNet++ download."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageFilter

from macsplat_ns.data.datasets import SCENES_PER_HELD_OUT
from macsplat_ns.data.loading import DEPTH_UNIT
from macsplat_ns.data.mesh_depth import JSON_FROM_MESH
from macsplat_ns.data.readers import scannetpp
from macsplat_ns.data.rooms.furnishing import furnish_room
from macsplat_ns.data.rooms.photography import FISHEYE_LENS, photograph_with_fisheye, walk_cameras, write_mesh
from macsplat_ns.data.rooms.variety import Film, varied_scene
from macsplat_ns.errors import InputError
from macsplat_ns.formats.transforms_json import FISHEYE_MODEL
from macsplat_ns.formats.writing import Output
from macsplat_ns.geometry.cameras import Camera, Lens, swap_opengl_axes

JSON_FROM_ROOM = torch.block_diag(torch.from_numpy(JSON_FROM_MESH), torch.ones(1))
MAGENTA = (255, 0, 255)
FRAMES_PER_ANONYMISED = 6


def write_rooms(
    root: Path,
    count: int,
    seed: int,
    frames: int = 20,
    size: tuple[int, int] = (288, 384),
    fisheye: bool = False,
    varied: bool = False,
) -> None:
    """Write `count` rooms into a new or empty folder, holding out the last fifth.

    Each has `frames` good photos of `size` (height, width), and one more that is blurred and marked as bad.
    They are undistorted and have depth maps, or with `fisheye` are as first downloaded, with only a mesh.
    """
    if count < 1 or seed < 0:
        raise InputError(f"--count must be at least 1, and --seed at least 0; got {count} and {seed}.")
    if any(root.glob("[!.]*")):  # the rooms would pass for part of it
        raise InputError(f"{root} already holds data. Remove it, or choose another folder for the rooms.")
    names = [f"room_{index:03}" for index in range(count)]
    with Output(root, "rooms").staged() as staged:
        for index, name in enumerate(names):
            _write_room(staged / "data" / name, np.random.default_rng([seed, index]), frames, size, fisheye, varied)
        training_count = count - max(1, round(count / SCENES_PER_HELD_OUT))
        _write_text(staged / scannetpp.TRAINING_LIST, "\n".join(names[:training_count]))
        _write_text(staged / scannetpp.HELD_OUT_LIST, "\n".join(names[training_count:]))


def _write_room(
    folder: Path, random: np.random.Generator, frames: int, size: tuple[int, int], fisheye: bool, varied: bool
) -> None:
    from macsplat_ns.data.rooms.kernels import cast_rays  # numba is slow to import

    if varied:
        solids, cameras = varied_scene(random, frames + 1, size)
        film, grains = Film.drawn(random), random.spawn(len(cameras))
    else:
        solids, cameras = furnish_room(random), walk_cameras(random, frames + 1, size)
        film, grains = None, []
    stems, bad = [f"DSC{index:05}" for index in range(len(cameras))], int(random.integers(len(cameras)))
    patch_corners = (random.uniform(0.2, 0.7, (len(cameras), 2)) * size).astype(int)
    photos = scannetpp.FISHEYE if fisheye else scannetpp.UNDISTORTED
    for subfolder in (photos.images, photos.masks, Path(scannetpp.MESH).parent if fisheye else photos.depths):
        (folder / subfolder).mkdir(parents=True)

    def photograph(index: int) -> None:
        camera, stem, (top, left) = cameras[index], stems[index], patch_corners[index]
        if fisheye:
            colour = photograph_with_fisheye(solids, camera)
        else:
            colour, depth = cast_rays(solids, camera.world_from_camera.double().numpy(), float(camera.focal[0]), *size)
            millimetres = (depth / DEPTH_UNIT).round().astype(np.uint16)
            Image.fromarray(millimetres).save(folder / photos.depths / f"{stem}.png", compress_level=1)
        if film:
            colour = film.develop(colour, grains[index])
        pixels, mask = (colour.clip(0, 1) * 255).round().astype(np.uint8), np.full(size, 255, dtype=np.uint8)
        if index % FRAMES_PER_ANONYMISED == FRAMES_PER_ANONYMISED - 1:
            patch = np.s_[top : top + size[0] // 12, left : left + size[1] // 12]
            pixels[patch], mask[patch] = MAGENTA, 0
        photo = Image.fromarray(pixels)
        if index == bad:
            photo = photo.filter(ImageFilter.GaussianBlur(size[1] / 80))
        photo.save(folder / photos.images / f"{stem}.JPG", quality=95, subsampling=0)
        Image.fromarray(mask).save(folder / photos.masks / f"{stem}.png")

    with ThreadPoolExecutor() as pool:
        list(pool.map(photograph, range(len(cameras))))
    if fisheye:
        write_mesh(folder / scannetpp.MESH, solids)
    write_cameras(folder, cameras, stems, bad, fisheye)


def write_cameras(folder: Path, cameras: list[Camera], stems: list[str], bad: int, fisheye: bool) -> None:
    """ScanNet++'s dialect of transforms.json: one camera for the scene, and file names without their folders."""
    frames = [
        {
            "file_path": f"{stem}.JPG",
            "mask_path": f"{stem}.png",
            "transform_matrix": swap_opengl_axes(JSON_FROM_ROOM @ camera.world_from_camera).tolist(),
            "is_bad": index == bad,
        }
        for index, (stem, camera) in enumerate(zip(stems, cameras, strict=True))
    ]
    (fx, fy, cx, cy), (height, width) = cameras[0].pinhole_numbers(), cameras[0].size
    intrinsics = {"fl_x": fx, "fl_y": fy, "cx": cx, "cy": cy, "w": width, "h": height}
    model, distortion = (FISHEYE_MODEL, FISHEYE_LENS) if fisheye else ("PINHOLE", Lens())
    lens = {"camera_model": model} | {key: getattr(distortion, key) for key in ("k1", "k2", "k3", "k4")}
    document = intrinsics | lens | {"has_mask": True, "frames": frames, "test_frames": []}
    lists = {"train": [frame["file_path"] for frame in frames], "test": [], "has_masks": True}
    _write_text(
        folder / (scannetpp.FISHEYE if fisheye else scannetpp.UNDISTORTED).cameras, json.dumps(document, indent=2)
    )
    _write_text(folder / scannetpp.PHOTO_LIST, json.dumps(lists, indent=2))


def _write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text + "\n", encoding="utf-8")
