"""mac-splat-lite: a pair against textbook stereo, and a training step."""

import os
import shutil
import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

import numpy as np

import macsplat_ns
from benchmarks.commands import write_pair
from benchmarks.inputs import room_sample, write_room
from benchmarks.mac_splat import training_step
from benchmarks.measuring import DEVICE, Bench, Skipped, Timing, isolated, require_nerfstudio, timed
from benchmarks.table import Claim, Line, faster
from macsplat_ns.formats.pictures import to_picture
from macsplat_ns.formats.transforms_json import FrameEntry, write_transforms
from macsplat_ns.geometry.cameras import Lens
from macsplat_ns.network.building import build_network
from macsplat_ns.network.mac_splat import MacSplat
from macsplat_ns.network.memo import Memo
from macsplat_ns.objective.total import Objective

SIDE = 256


def pair(bench: Bench) -> Iterator[Line]:
    if "MACSPLAT_TEST_DATA" not in os.environ:
        raise Skipped("MACSPLAT_TEST_DATA, which holds the peer, is not set")
    room, folder, repeats = bench.made(write_room, SIDE, SIDE), bench.folder / "pair", 2 if bench.small else 3
    isolated(_write_pair, folder, room)
    # A copy, because numba writes its cache beside the script.
    script = Path(shutil.copy(Path(os.environ["MACSPLAT_TEST_DATA"], "bench", "baseline.py"), bench.folder))
    ours, theirs = isolated(_our_pair, folder, repeats), isolated(_baseline, script, folder, repeats)
    difference = np.median(abs(ours.output / theirs.output - 1))
    yield Line(
        f"Lite pair, {SIDE} px, single pass, against semi-global matching",
        ours,
        theirs,
        cpu_target=faster(ours, theirs, 2),
        agreement=Claim(f"depths within {difference:.1%} in the median", difference < 0.05),
    )


def sharp_splat(bench: Bench) -> Iterator[Line]:
    ours = isolated(_reconstruction, write_pair(bench))
    yield Line(
        "Two 1280 px photos to a sharp splat, by the lite method in a warm process",
        ours,
        gpu_target=Claim("3 s", ours.seconds <= 3),
        agreement=Claim(f"shows its photos at {ours.output:.1f} dB", ours.output > 20),
    )


def step(bench: Bench) -> Iterator[Line]:
    require_nerfstudio()  # the method's settings are in the plugin
    new, cached = isolated(_steps, bench.made(write_room, SIDE, SIDE), 2 if bench.small else 4)
    yield Line(f"Lite step, a new {SIDE} px pair", new)
    yield Line("The same with a pair seen before", cached, cpu_target=Claim("1 s", cached.seconds < 1))


def _write_pair(folder: Path, room: Path) -> None:
    folder.mkdir(exist_ok=True)
    views = dict(zip(("a.jpg", "b.jpg"), room_sample(room, SIDE).context, strict=True))
    for name, view in views.items():
        to_picture(view.image).save(folder / name, quality=95)
    write_transforms(
        folder / "transforms.json", [FrameEntry(name, view.camera, Lens()) for name, view in views.items()]
    )


def _our_pair(folder: Path, repeats: int) -> Timing:
    model = macsplat_ns.open_network("mac-splat-lite")
    return timed(
        lambda: macsplat_ns.reconstruct(folder, refine=0, model=_forgetting(model)),
        repeats,
        keep=lambda scene: scene.render(scene.cameras[0]).depth.numpy(),
    )


def _reconstruction(folder: Path) -> Timing:
    model = macsplat_ns.open_network("mac-splat-lite")
    return timed(
        lambda: macsplat_ns.reconstruct(folder, model=_forgetting(model)), 2, keep=lambda scene: min(scene.report.psnr)
    )


def _baseline(script: Path, folder: Path, repeats: int) -> Timing:
    sys.path.append(str(script.parent))
    reconstruct = import_module(script.stem).reconstruct
    return timed(lambda: reconstruct(folder), repeats, keep=lambda result: result[1][0])


def _steps(room: Path, repeats: int) -> tuple[Timing, Timing]:
    from macsplat_ns.plugin.methods import mac_splat_lite

    pipeline = mac_splat_lite.config.pipeline
    network = build_network(pipeline.model.network).to(DEVICE)
    train_on = training_step(network, Objective(pipeline.model.objective).to(DEVICE))
    sample = room_sample(room, SIDE, pipeline.datamanager.targets_per_pair).to(DEVICE)

    def on_new_pair() -> None:
        _forgetting(network)
        train_on(sample)

    return timed(on_new_pair, repeats), timed(lambda: train_on(sample), repeats)


def _forgetting(network: MacSplat) -> MacSplat:
    """Or every repeat would find the frozen parts' results waiting."""
    for part in filter(None, (network, network.backbone, network.semantics)):
        part.memo = Memo(megabytes=100)
    return network
