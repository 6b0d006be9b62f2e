"""Results made of random Gaussians, and a server for them."""

from contextlib import contextmanager
from dataclasses import replace
from threading import Thread

import roma
import torch
from PIL import Image

from macsplat_ns.formats.ply import write_ply
from macsplat_ns.formats.transforms_json import FrameEntry, write_transforms
from macsplat_ns.geometry.cameras import Camera, Lens, pinhole
from macsplat_ns.geometry.gaussians import Gaussians
from macsplat_ns.viewer.scene import open_scene
from macsplat_ns.viewer.server import Server

HEIGHT, WIDTH = 360, 480
BACKGROUND = [0.2, 0.5, 0.9]


def needles(count=500, degree=3, unit=1.0, size=1.0):
    return Gaussians(
        means=0.6 * unit * torch.randn(count, 3),
        scales=unit * size * torch.tensor([0.15, 0.02, 0.003]) * (0.5 + torch.rand(count, 3)),
        quats=torch.randn(count, 4),
        opacities=torch.rand(count),
        sh=torch.randn(count, (degree + 1) ** 2, 3) * torch.tensor([1.0] + [0.25] * 15)[: (degree + 1) ** 2, None],
    )


def cameras_around(unit=1.0):
    """They look at the origin. One is rolled, and one stands among the Gaussians."""
    cameras = []
    for angles, distance, focal in (((20, -25, 0), 4, 500), ((130, 10, 8), 3, 400), ((-75, -70, 0), 1.2, 300)):
        matrix = torch.eye(4)
        matrix[:3, :3] = roma.euler_to_rotmat("YXZ", torch.tensor(angles, dtype=torch.float32), degrees=True)
        matrix[:3, 3] = -distance * unit * matrix[:3, 2]
        cameras.append(Camera(matrix, pinhole(float(focal), float(focal), WIDTH / 2, HEIGHT / 2), (HEIGHT, WIDTH)))
    return cameras


def write_result(folder, gaussians=None, unit=1.0, lens=None, photo=None):
    (folder / "images").mkdir(parents=True)
    write_ply(folder / "splat.ply", gaussians or needles(unit=unit))
    frames = [FrameEntry(f"images/private_{n}.png", camera, Lens()) for n, camera in enumerate(cameras_around(unit))]
    frames[0] = replace(frames[0], lens=lens or Lens())
    for frame in frames:
        (photo or Image.new("RGB", (WIDTH, HEIGHT), "red")).save(folder / frame.file_path)
    write_transforms(folder / "transforms.json", frames, {"units": "given", "unplaced": {}, "background": BACKGROUND})
    return folder


@contextmanager
def serving(splat, port=0):
    with Server(open_scene(splat), port) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
