"""Pictures or a video of a splat, from the cameras in a file."""

from pathlib import Path

import torch

from macsplat_ns.devices import choose_device
from macsplat_ns.errors import InputError
from macsplat_ns.formats.camera_path import read_camera_path
from macsplat_ns.formats.pictures import to_picture
from macsplat_ns.formats.ply import as_gaussians
from macsplat_ns.formats.video import write_video
from macsplat_ns.formats.writing import Output
from macsplat_ns.progress import progress_bars
from macsplat_ns.reconstruction.names import SPLAT_FILE, VIDEO_FILE
from macsplat_ns.render.renderer import render_views, rendering_device
from macsplat_ns.viewer.scene import open_scene

MAX_H264_SIDE = 16_384  # libx264's limit


@torch.no_grad()
def render_camera_file(
    splat: Path, camera_file: Path, folder: Path, video: bool, overwrite: bool, device: str = "auto"
) -> int:
    """The splat as the viewer shows it. Returns the number of views."""
    if (folder / SPLAT_FILE).exists():
        raise InputError(f"{folder} holds a reconstruction. Give the renders an --output of their own.")
    path = read_camera_path(camera_file)
    height, width = path.cameras[0].size
    if video and max(height, width) > MAX_H264_SIDE:
        raise InputError(
            f"{camera_file} has a frame size of {width} x {height}, and a video's limit is {MAX_H264_SIDE} px a side. "
            "Reduce the size, or omit --video to write PNG files."
        )
    names = [VIDEO_FILE] if video else [f"{index:05}.png" for index in range(len(path.cameras))]
    output = Output(folder, "render", overwrite)
    output.check(names)
    scene = open_scene(splat)
    gaussians = as_gaussians(scene.rows if path.crop is None else path.crop.keep(scene.rows))
    gaussians = gaussians.to(rendering_device(choose_device(device)))
    background = torch.tensor(path.background or scene.background, dtype=torch.float32)
    with output.staged() as new, progress_bars() as progress:
        cameras = progress.track(path.cameras, description="Rendering")
        pictures = (to_picture(rendering.colour) for rendering in render_views(gaussians, cameras, background))
        if video:
            write_video(new / VIDEO_FILE, pictures, path.rate)
        else:
            for name, picture in zip(names, pictures, strict=True):
                picture.save(new / name)
    return len(path.cameras)
