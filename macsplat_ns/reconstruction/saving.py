"""A reconstruction's folder, which is also a nerfstudio data set."""

import shutil
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np
import torch
from jaxtyping import Float
from PIL import Image
from rich.progress import Progress
from torch import Tensor

from macsplat_ns.data.readers.captures import CAMERA_FILE, write_capture
from macsplat_ns.data.scenes import Frame
from macsplat_ns.errors import InputError
from macsplat_ns.formats.colmap import write_colmap
from macsplat_ns.formats.compact import write_sog, write_spz
from macsplat_ns.formats.photos import opened
from macsplat_ns.formats.pictures import depth_picture, to_picture
from macsplat_ns.formats.ply import as_gaussians, write_ply, write_points
from macsplat_ns.formats.transforms_json import FrameEntry
from macsplat_ns.formats.video import write_video
from macsplat_ns.formats.writing import COPY_SPLAT_ADVICE, Output
from macsplat_ns.geometry.gaussians import Gaussians, colour_from_sh
from macsplat_ns.progress import progress_bars, stage
from macsplat_ns.reconstruction.capture import Scratch, read_photos
from macsplat_ns.reconstruction.flight import fly_through, halfway
from macsplat_ns.reconstruction.names import POINTS_FILE, PREVIEW_FILE, SPLAT_FILE, VIDEO_FILE, Export
from macsplat_ns.reconstruction.result import Reconstruction, load
from macsplat_ns.reconstruction.sources import Photos, find_sources
from macsplat_ns.render.renderer import render_views
from macsplat_ns.viewer.page import write_page
from macsplat_ns.viewer.scene import Scene, open_scene

MAX_SEED_POINTS = 50_000
PICTURE_SIDE = 640
MAX_DEPTH_SIDE = 1600
VIDEO_SIZE = (1080, 1920)
MAX_VIDEO_SIDE = 8192
VIDEO_FRAMES_PER_PHOTO = 45
MAX_VIDEO_FRAMES = 900
ALWAYS_WRITTEN = (SPLAT_FILE, CAMERA_FILE, POINTS_FILE, PREVIEW_FILE)
PHOTO_FOLDERS = ("images", "masks")
EXPORTED: dict[str, tuple[str, ...]] = {
    "html": ("splat.html",),
    "spz": ("splat.spz",),
    "sog": ("splat.sog",),
    "colmap": ("sparse/0/*.bin",),
    "depth": ("depth/[!.]*.npy", "depth/[!.]*.png"),
    "video": (VIDEO_FILE,),
}
COPIES = ("html", "spz", "sog")  # which need no cameras, and take the splat's name


def check_output(
    folder: Path, export: Collection[Export], overwrite: bool, photos: Photos = (), cameras: Path | None = None
) -> None:
    """Refuse what `save` would, before the work."""
    patterns = [*ALWAYS_WRITTEN, *(pattern for kind in export for pattern in EXPORTED[kind])]
    output = Output(folder, "reconstruct", overwrite)
    earlier = output.check(patterns=patterns)
    present = (path for name in PHOTO_FOLDERS for path in (folder / name, *(folder / name).glob("[!.]*")))
    # Only reading the photos tells the names of their copies, so that waits until something may be in their way.
    if any(path.is_file() and path.relative_to(folder).as_posix() not in earlier for path in present):
        scratch = Scratch()
        with progress_bars() as progress:
            frames = [photo.frame for photo in read_photos(find_sources(photos, cameras)[0], 0, scratch.path, progress)]
        names = [f"images/{frame.image_path.name}" for frame in frames]
        masks = [f"masks/{frame.image_path.stem}.png" for frame in frames]
        output.check(names + masks if any(frame.mask_path for frame in frames) else names)


@torch.no_grad()
def save(scene: Reconstruction, folder: Path, export: Collection[Export], overwrite: bool) -> None:
    if not set(export) <= set(get_args(Export)):
        raise InputError(f"`export` takes a list of any of {', '.join(get_args(Export))}, not {export!r}.")
    with Output(folder, "reconstruct", overwrite).staged() as new, progress_bars() as progress:
        with stage("Writing files"):
            write_ply(new / SPLAT_FILE, scene.gaussians)
            _write_data_set(scene, new, progress)
            _preview(scene).save(new / PREVIEW_FILE, quality=92)
        if set(export) & set(COPIES):
            _write_copies(replace(open_scene(new / SPLAT_FILE), name=folder.resolve().name), new, export, progress)
        _write_from_cameras(scene, new, export, None, progress)


@torch.no_grad()
def export_saved(
    splat: Path, export: Collection[Export], video_size: tuple[int, int] | None, overwrite: bool
) -> list[Path]:
    """Write beside the splat what `save` could have. Returns the new files and folders."""
    if video_size and not all(16 <= side <= MAX_VIDEO_SIDE for side in video_size):
        raise InputError(f"--video-size takes a width and a height from 16 to {MAX_VIDEO_SIDE}.")
    folder, needs_cameras = splat.parent, [kind for kind in export if kind not in COPIES]
    is_result = splat.name == SPLAT_FILE and (folder / CAMERA_FILE).exists()
    if needs_cameras and not is_result:
        raise InputError(f"{needs_cameras[0]} needs a result's folder. {splat} can become {', '.join(COPIES)}.")
    # A result's exports are on its own record, so that none outlives the splat that it shows.
    owner = "reconstruct" if is_result else f"export-{splat.stem}"
    output = Output(folder, owner, overwrite, extends=True, relocation_advice=COPY_SPLAT_ADVICE)
    copies = [f"{splat.stem}.{kind}" for kind in export if kind in COPIES]
    output.check(copies, [pattern for kind in needs_cameras for pattern in EXPORTED[kind]])
    with output.staged() as new, progress_bars() as progress:
        if copies:
            _write_copies(open_scene(splat), new, export, progress)
        if needs_cameras:
            _write_from_cameras(load(folder), new, export, video_size, progress)
        return [folder / path.name for path in sorted(new.iterdir())]


def _write_copies(scene: Scene, folder: Path, export: Collection[Export], progress: Progress) -> None:
    with stage("Compressing the splat"):
        if "html" in export:
            write_page(folder / f"{scene.splat.stem}.html", scene)
        for suffix, write in (("spz", write_spz), ("sog", write_sog)):
            if suffix in export:
                write(folder / f"{scene.splat.stem}.{suffix}", as_gaussians(scene.rows))


def _write_from_cameras(
    scene: Reconstruction,
    folder: Path,
    export: Collection[Export],
    video_size: tuple[int, int] | None,
    progress: Progress,
) -> None:
    if "colmap" in export:
        entries = [FrameEntry(frame.image_path.name, frame.camera, frame.lens) for frame in scene.frames]
        write_colmap(folder / "sparse/0", entries, *_seed_points(scene.gaussians))
    if "depth" in export:
        for frame in progress.track(scene.frames, description="Rendering depth"):
            _write_depth(scene, frame, folder / "depth")
    if "video" in export:
        height, width = scene.cameras[0].size
        size = video_size or (VIDEO_SIZE if height <= width else (VIDEO_SIZE[1], VIDEO_SIZE[0]))
        count = min(VIDEO_FRAMES_PER_PHOTO * (len(scene.frames) + 1), MAX_VIDEO_FRAMES)
        cameras = progress.track(fly_through(scene.cameras, size, count), description="Rendering the video")
        renderings = render_views(scene.gaussians, cameras, scene.background)
        write_video(folder / VIDEO_FILE, (to_picture(rendering.colour) for rendering in renderings))


def _write_data_set(scene: Reconstruction, folder: Path, progress: Progress) -> None:
    is_masked = any(frame.mask_path for frame in scene.frames)
    copying = progress.track(scene.frames, description="Copying photos")
    frames = [_copy_frame(frame, folder, is_masked) for frame in copying]
    names = [frame.image_path.relative_to(folder).as_posix() for frame in frames]
    unplaced = {Path(name).name: reason for name, reason in scene.unplaced.items()}  # a whole path is private
    notes = {"units": scene.units, "unplaced": unplaced, "background": scene.background.tolist()}
    if scene.is_isolated:
        notes["isolated"] = True
    if scene.report:
        notes["report"] = scene.report.to_json()
    # nerfstudio's own split of fewer than ten photos leaves none for evaluation, and then fails.
    splits = {"train_filenames": names, "val_filenames": names[:1], "test_filenames": names[:1]}
    write_capture(folder / CAMERA_FILE, frames, POINTS_FILE, notes | splits)
    points, colours = _seed_points(scene.gaussians)
    write_points(folder / POINTS_FILE, points, (255 * colours).round().byte())


def _copy_frame(frame: Frame, folder: Path, with_mask: bool) -> Frame:
    if not frame.image_path.is_file():
        raise InputError(f"{frame.image_path} does not exist. Saving a reconstruction copies its images.")
    (folder / "images").mkdir(exist_ok=True)
    copied = replace(frame, image_path=shutil.copyfile(frame.image_path, folder / "images" / frame.image_path.name))
    if not with_mask:
        return copied
    # nerfstudio wants a mask for every photo or for none, and at the photo's size.
    height, width = frame.camera.size
    mask = Image.new("L", (width, height), 255)
    if frame.mask_path:
        with opened(frame.mask_path) as file:
            mask = file.resize(mask.size, Image.Resampling.NEAREST)
    (folder / "masks").mkdir(exist_ok=True)
    mask.convert("L").save(path := folder / "masks" / f"{frame.image_path.stem}.png")
    return replace(copied, mask_path=path)


def _seed_points(gaussians: Gaussians) -> tuple[Float[Tensor, "count 3"], Float[Tensor, "count 3"]]:
    """Centres and colours, drawn evenly from the more opaque half."""
    gaussians = gaussians.finite()
    solid = gaussians[gaussians.opacities >= gaussians.opacities.median()]
    seeds = solid[torch.randperm(len(solid.means), generator=torch.Generator().manual_seed(0))[:MAX_SEED_POINTS]]
    return seeds.means, colour_from_sh(seeds.sh[:, 0]).clamp(0, 1)


def _preview(scene: Reconstruction) -> Image.Image:
    """A view that no photo had, beside its depth."""
    rendering = scene.render(halfway(scene.cameras, PICTURE_SIDE))
    pictures = to_picture(rendering.colour), depth_picture(rendering.solid_depth)
    return Image.fromarray(np.hstack([np.asarray(picture) for picture in pictures]))


def _write_depth(scene: Reconstruction, frame: Frame, folder: Path) -> None:
    depth = scene.render(frame.camera.scaled(min(MAX_DEPTH_SIDE, max(frame.camera.size)))).solid_depth
    folder.mkdir(exist_ok=True)
    np.save(folder / f"{frame.image_path.stem}.npy", depth.numpy())
    depth_picture(depth).save(folder / f"{frame.image_path.stem}.png")
