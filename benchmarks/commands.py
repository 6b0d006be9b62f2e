"""The commands from a cold start, with small and large inputs."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

from PIL import Image

from benchmarks.inputs import write_room
from benchmarks.measuring import ON_GPU, RSS_UNIT, Bench, Timing, isolated, require_nerfstudio
from benchmarks.table import Claim, Line, faster
from macsplat_ns.data.readers.scannetpp import read_scannetpp_scene

LITE = "mac-splat-lite"


def first_run(bench: Bench) -> Iterator[Line]:
    """With an empty cache of kernels, with the cache that this fills, and then on one core."""
    arguments = "reconstruct", write_pair(bench), "--method", LITE, "--output", bench.folder / "splat", "--overwrite"
    cache, work = {"NUMBA_CACHE_DIR": str(bench.folder / "kernels")}, "`reconstruct`, two 1280 px photos"
    first, later = (_command("mac-splat", *arguments, **cache) for _ in range(2))
    extra = first.seconds - later.seconds
    target = Claim("15 s more", extra <= 15)
    yield Line(f"{work}: the very first, against a later one", first, later, f"{extra:.1f} s more", target, target)
    if ON_GPU or not hasattr(os, "sched_setaffinity") or len(cores := sorted(os.sched_getaffinity(0))) < 2:
        return
    on_two = later if len(cores) == 2 else _command("mac-splat", *arguments, cores=cores[:2], **cache)
    on_one = _command("mac-splat", *arguments, cores=cores[:1], **cache)
    yield Line("The same on two cores, against one", on_two, on_one, cpu_target=faster(on_two, on_one, 1.7))


def start_up(bench: Bench) -> Iterator[Line]:
    arguments = "reconstruct", bench.folder / "absent.jpg", "--output", bench.folder / "nothing"
    best = min((_command("mac-splat", *arguments, says="absent.jpg") for _ in range(3)), key=lambda run: run.seconds)
    target = Claim("2 s", best.seconds <= 2)
    yield Line("Start-up of `reconstruct`, until it finds a photo missing", best, cpu_target=target, gpu_target=target)


def write_pair(bench: Bench) -> Path:
    if not (folder := bench.folder / "two-photos").exists():
        isolated(_write_photos, folder, bench.made(write_room, 480, 640, 12), 320 if bench.small else 1280, 2)
    return folder


def photos(bench: Bench) -> Iterator[Line]:
    cases = [(3, 1600)] if bench.small else [(2, 640), (2, 8000), (12, 8000)]  # photos, and their width
    room = bench.made(write_room, 480, 640, cases[-1][0])

    def reconstruct(count: int, width: int) -> Timing:
        folder = bench.folder / f"photos-{width}"
        if not folder.exists():
            isolated(_write_photos, folder, room, width)
        options = "--method", LITE, "--output", bench.folder / "splat", "--overwrite"
        unrefined = ("--refine", 0) if bench.small else ()
        return _command("mac-splat", "reconstruct", *sorted(folder.iterdir())[:count], *options, *unrefined)

    if not bench.small:
        reconstruct(3, 640)  # compiles any kernel that is not cached yet
    for count, width in cases:
        work = f"`mac-splat reconstruct`, {count} photos of {0.75 * width**2 / 1e6:.2g} megapixels"
        yield Line(work, reconstruct(count, width))


def scenes(bench: Bench) -> Iterator[Line]:
    require_nerfstudio()
    scene = _scene_in(bench.made(write_room, 72, 96, 6))
    counts = (10,) if bench.small else (10, 1000)
    for count in counts:
        data = bench.folder / f"scenes-{count}"
        for index in range(count):
            shutil.copytree(scene, data / f"{index:04}", copy_function=os.link)
        options = "--data", data, "--output-dir", bench.folder / "runs", "--vis", "tensorboard"
        yield Line(
            f"`ns-train` for one step, {count:,} unprepared scenes",
            _command("ns-train", LITE, *options, "--max-num-iterations", 1),
        )
        yield Line(
            f"`mac-splat prepare`, {count:,} scenes",
            _command("mac-splat", "prepare", "--data", data, "--image-size", 64),
        )
    options = "--method", LITE, "--output", bench.folder / "scores", "--samples-per-scene", 1
    yield Line("`mac-splat evaluate`, one scene", _command("mac-splat", "evaluate", "--data", scene, *options))


def plugin(bench: Bench) -> Iterator[Line]:
    require_nerfstudio()
    added = isolated(_import_plugin)
    target = Claim("0.1 s", added.seconds <= 0.1)
    yield Line("Loading our methods in any `ns-*` command", added, cpu_target=target, gpu_target=target)


def _command(program: str, *arguments: object, says: str = "", cores: Sequence[int] = (), **environment: str) -> Timing:
    """It must succeed, or else fail with what it `says`."""
    command = [str(Path(sys.executable).with_name(program)), *map(str, arguments)]
    if cores:
        command = ["taskset", "--cpu-list", ",".join(map(str, cores)), *command]
        environment["OMP_NUM_THREADS"] = str(len(cores))
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | environment) as process:
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        log.seek(0)
        if says not in (output := log.read()) or bool(status) != bool(says):
            raise RuntimeError(f"{' '.join(command)} ended with status {status}:\n{output}")
    return Timing(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * RSS_UNIT)


def _scene_in(room: Path) -> Path:
    return min((room / "data").iterdir())


def _write_photos(folder: Path, room: Path, width: int, count: int | None = None) -> None:
    folder.mkdir()
    for index, frame in enumerate(read_scannetpp_scene(_scene_in(room)).frames[:count]):
        Image.open(frame.image_path).resize((width, width * 3 // 4)).save(folder / f"{index:02}.jpg", quality=92)


def _import_plugin() -> Timing:
    with patch("nerfstudio.plugins.registry.discover_methods", return_value=({}, {})):
        import_module("nerfstudio.scripts.train")
    # `timed` would repeat it on a GPU, and only the first import does anything.
    start, cpu_start = time.perf_counter(), time.process_time()
    import_module("macsplat_ns.plugin.methods")
    return Timing(time.perf_counter() - start, time.process_time() - cpu_start)
