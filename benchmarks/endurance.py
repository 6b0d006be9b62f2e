"""Put tiny lite runs through a long run's troubles: python -m benchmarks.endurance

Preparation is killed ten times, and training twenty. Another run goes on for long while a viewer watches and its
memory is read.
"""

import multiprocessing
import os
import random
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, suppress
from importlib.metadata import entry_points
from multiprocessing.process import BaseProcess
from pathlib import Path

import msgspec
import numpy as np
import psutil
import torch
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from macsplat_ns.data.rooms import write_rooms
from macsplat_ns.network.weights.trained import newest_checkpoint, step_of
from tests.plugin.tiny_runs import weights_of, write_stand_ins

KILLS, KILLED_STEPS, WATCHED_STEPS = 20, 300, 2000
PREPARATION_KILLS = 10
TRAIN = """ns-train mac-splat-lite --data room --steps-per-eval-image 50 --steps-per-eval-all-images 100
--pipeline.model.network.fresh-head True --pipeline.model.network.image-size 48
--pipeline.model.network.semantics dinov3 --pipeline.model.network.semantics-size 32
--pipeline.model.objective.lpips-network alex --pipeline.model.objective.lpips-weights alexnet.pth
--pipeline.model.objective.lpips-crop 32"""
RUNS = Path("outputs/room/mac-splat-lite")
LOG = Path("log.txt")
# Each process is forked from one that has imported these, which saves it ten seconds.
SLOW_IMPORTS = ["nerfstudio.scripts.train", "transformers.models.dinov3_vit.modeling_dinov3_vit", "lpips", "numba"]


def enter(command: str) -> None:
    with LOG.open("wb") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.argv = command.split()
    entry_points(group="console_scripts")[sys.argv[0]].load()()


@contextmanager
def running(command: str) -> Iterator[BaseProcess]:
    """It gets SIGKILL when the block ends."""
    process = multiprocessing.get_context("forkserver").Process(target=enter, args=(command,))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def wait(process: BaseProcess, until: Callable[[], bool], interval: float = 0.1) -> None:
    while not until():
        if not process.is_alive() and not until():
            raise SystemExit(f"A command ended with status {process.exitcode}:\n{LOG.read_text()[-3000:]}")
        time.sleep(interval)


def finish(command: str) -> None:
    with running(command) as process:
        wait(process, lambda: process.exitcode == 0)


def saved_step(name: str) -> int:
    checkpoint = newest_checkpoint(RUNS / name)
    return step_of(checkpoint) if checkpoint else -1


def watch(port: int, frames: list[int]) -> None:
    """As a browser whose camera moves every few seconds. `frames` gets the size of each picture that comes."""
    camera = {"type": "ViewerCameraMessage", "wxyz": (0.7, -0.7, 0.0, 0.0), "fov": 1.0, "aspect": 1.5}
    camera |= {"look_at": (0.0, 10.0, 15.0), "up_direction": (0.0, 0.0, 1.0)}
    with suppress(ConnectionClosed), connect(f"ws://127.0.0.1:{port}", max_size=None, proxy=None) as viewer:
        while True:
            viewer.send(msgspec.msgpack.encode(camera | {"position": (random.random(), 0.0, 15.0)}))
            next_move = time.monotonic() + 5
            with suppress(TimeoutError):
                while message := viewer.recv(max(next_move - time.monotonic(), 0), decode=False):
                    frames += [len(message)] * message.count(b"BackgroundImageMessage")


def measure_memory() -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    frames, length = [], f"--max-num-iterations {WATCHED_STEPS + 20} --steps-per-save 50"
    with running(f"{TRAIN} {length} --timestamp watched --viewer.websocket-port {port}") as process:
        wait(process, lambda: saved_step("watched") > 0)
        threading.Thread(target=watch, args=(port, frames), daemon=True).start()
        for step in range(200, WATCHED_STEPS + 1, 200):
            wait(process, lambda step=step: saved_step("watched") >= step)
            megabytes = psutil.Process(process.pid).memory_info().rss / 1e6
            print(f"Step {step:4}: {megabytes:4.0f} MB resident, {len(frames)} viewer frames so far", flush=True)


def kill_preparation() -> None:
    def stored() -> list[Path]:
        return list(Path("cache").rglob("*.npz"))

    def contents() -> dict[Path, dict[str, np.ndarray]]:
        return {path: dict(np.load(path)) for path in stored()}

    write_rooms(Path("download"), count=4, seed=0, frames=30, size=(96, 128), fisheye=True)
    finish(command := "mac-splat prepare --data download")
    unbroken = contents()
    shutil.rmtree("cache")
    for kill, count in enumerate(sorted(random.sample(range(1, len(unbroken) * 3 // 4), PREPARATION_KILLS)), 1):
        count = max(count, len(stored()) + 1)
        with running(command) as process:
            wait(process, lambda count=count: len(stored()) >= count, interval=0.01)
        print(f"Kill {kill:2} of preparation: {len(stored())} of {len(unbroken)} files are stored", flush=True)
    finish(command)
    np.testing.assert_equal(contents(), unbroken)
    print("The cache is the unbroken run's.", flush=True)


def kill_training() -> None:
    command = f"{TRAIN} --max-num-iterations {KILLED_STEPS} --steps-per-save 3 --vis tensorboard"
    finish(f"{command} --timestamp unbroken")
    config, partial = RUNS / "killed/config.yml", RUNS / "killed/.checkpoint.partial"
    resume = f"ns-train mac-splat-lite --load-config {config}"
    for kill, step in enumerate(sorted(random.sample(range(KILLED_STEPS // 2), KILLS)), 1):
        moment = "starting" if kill % 10 == 1 else "saving" if kill % 4 == 0 else "training"
        with running(resume if config.exists() else f"{command} --timestamp killed") as process:
            if moment != "starting":
                step = max(step, saved_step("killed") + 1)
                wait(process, lambda step=step: saved_step("killed") >= step)
            if moment == "saving":
                wait(process, partial.exists, interval=1e-3)
            else:
                time.sleep(random.uniform(0, 3 if moment == "starting" else 0.2))
        left = ", leaving a partial file" if partial.exists() else ""
        print(f"Kill {kill:2}, while {moment}{left}: the checkpoint is of step {saved_step('killed')}", flush=True)
    finish(resume)
    torch.testing.assert_close(weights_of(RUNS / "killed"), weights_of(RUNS / "unbroken"), rtol=0, atol=0)
    print(f"After {saved_step('killed') + 1} steps, the weights are the unbroken run's, bit for bit.", flush=True)


def main() -> None:
    multiprocessing.set_forkserver_preload(SLOW_IMPORTS)
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        os.environ |= {"MACSPLAT_CACHE": f"{scratch}/cache", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
        write_stand_ins(Path())
        write_rooms(Path("room"), count=1, seed=0, frames=12, size=(96, 128))
        kill_preparation()
        kill_training()
        measure_memory()


if __name__ == "__main__":
    main()
