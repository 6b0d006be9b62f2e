"""Time preparation, start-up and loading at ScanNet++'s size: python -m benchmarks.data

One room stands for the data set: 1,000 fisheye frames of 1752 x 1168, and a mesh of over a million triangles. The
frames are links to a few photos, and the 856 scenes are links to the room, so every file is in the page cache.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import torch
import trimesh
from PIL import Image

from macsplat_ns.data.datasets import read_splits
from macsplat_ns.data.preparation import store_view, stored_path
from macsplat_ns.data.readers import scannetpp
from macsplat_ns.data.rooms import write_rooms
from macsplat_ns.data.rooms.photography import walk_cameras
from macsplat_ns.data.rooms.writing import write_cameras
from macsplat_ns.data.sampling import Sampler, load_sample
from macsplat_ns.data.sources import SceneSource
from macsplat_ns.network.settings import METHODS

FRAMES, SIZE, TRAINING_SCENES, HELD_OUT_SCENES = 1000, (1168, 1752), 856, 50
PHOTOS, STORED, SAMPLES = 3, 12, 50


def write_room(root: Path) -> Path:
    write_rooms(root, count=1, seed=0, frames=PHOTOS - 1, size=(SIZE[0] // 4, SIZE[1] // 4), fisheye=True)
    room, random = root / "data/room_000", np.random.default_rng(0)
    photos, masks = (sorted((room / name).iterdir()) for name in (scannetpp.FISHEYE.images, scannetpp.FISHEYE.masks))
    for photo, mask in zip(photos, masks, strict=True):
        # A sensor's noise, without which a JPEG is too quick to decode.
        pixels = np.asarray(Image.open(photo).resize(SIZE[::-1])) + random.normal(0, 6, (*SIZE, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(photo, quality=95)
        Image.open(mask).resize(SIZE[::-1]).save(mask)
    stems = [f"frame{index:04}" for index in range(FRAMES + 1)]
    for index, stem in enumerate(stems):
        for file in (photos[index % PHOTOS], masks[index % PHOTOS]):
            file.with_stem(stem).hardlink_to(file)
    write_cameras(room, walk_cameras(random, FRAMES + 1, SIZE), stems, bad=0, fisheye=True)
    mesh = trimesh.load_mesh(room / scannetpp.MESH)
    while len(mesh.faces) < 10**6:
        mesh = mesh.subdivide()
    mesh.vertices += random.normal(0, 0.001, mesh.vertices.shape)  # as rough as a scan
    mesh.export(room / scannetpp.MESH)
    return room


def link_scenes(root: Path, room: Path, training: int, held_out: int) -> Path:
    names = [f"{index:010x}" for index in range(training + held_out)]
    for folder in ("data", "splits"):
        (root / folder).mkdir(parents=True)
    for name in names:
        (root / "data" / name).symlink_to(room)
    (root / scannetpp.TRAINING_LIST).write_text("\n".join(names[:training]))
    (root / scannetpp.HELD_OUT_LIST).write_text("\n".join(names[training:]))
    return root


def store_views(source: SceneSource, size: int) -> None:
    """A few, to which the others are linked."""
    frames, start = source.scene.frames, time.process_time()
    paths = [path for frame in frames if (path := stored_path(source.scene, frame, size))]
    for path, frame in zip(paths[:STORED], frames, strict=False):
        store_view(path, frame, size)
    seconds, kilobytes = time.process_time() - start, sum(path.stat().st_size for path in paths[:STORED]) / 1000
    print(f"Storing a view at {size} px: {1000 * seconds / STORED:.0f} ms of CPU, {kilobytes / STORED:.0f} kB")
    for index, path in enumerate(paths[STORED:]):
        path.hardlink_to(paths[index % STORED])


def train_one_step(root: Path) -> tuple[float, float]:
    """Seconds and peak gigabytes of a whole run, which also saves a checkpoint."""
    command = [Path(sys.executable).with_name("ns-train"), "mac-splat-lite", "--data", root, "--vis", "tensorboard"]
    command += ["--output-dir", root / "outputs", "--max-num-iterations", "1"]
    command += ["--steps-per-eval-image", "0", "--steps-per-eval-all-images", "0"]
    start = time.perf_counter()
    with (log := root / "log.txt").open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(log.read_text())
    return time.perf_counter() - start, usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def main(folder: Path) -> None:
    os.environ["MACSPLAT_CACHE"] = str(folder / "cache")
    room = write_room(folder / "rooms")
    source, start = SceneSource(room), time.perf_counter()
    count = len(source.overlap.seen)
    print(f"Overlap of {count:,} frames, from the mesh: {time.perf_counter() - start:.1f} s", flush=True)
    for size in {settings.image_size for settings in METHODS.values()}:
        store_views(source, size)

    root = link_scenes(folder / "large", room, TRAINING_SCENES, HELD_OUT_SCENES)
    _, least = train_one_step(link_scenes(folder / "small", room, 1, 1))
    seconds, gigabytes = train_one_step(root)
    print(f"One step on {TRAINING_SCENES} scenes: {seconds:.1f} s, {gigabytes:.2f} GB ({least:.2f} GB on one scene)")

    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    sampler = Sampler(read_splits(root))
    for visit in ("a run's first visit to each scene", "later visits"):
        start = time.process_time()
        for index in range(SAMPLES):
            load_sample(sampler.training(0, index), 512)
        print(f"Five-view samples at 512 px, {visit}: {SAMPLES / (time.process_time() - start):.1f} a CPU-second")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
