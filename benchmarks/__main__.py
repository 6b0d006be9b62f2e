"""Time us beside each peer on the same work: python -m benchmarks [ROW...]. docs/performance.md has the method."""

import compileall
import os
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Literal

import torch
import tyro

import macsplat_ns
from benchmarks import commands, lite, mac_splat, matching, render
from benchmarks.measuring import ON_GPU, Bench, Skipped
from benchmarks.table import HEADER, not_run

ROWS = {
    "first-run": commands.first_run,
    "start-up": commands.start_up,
    "forward": mac_splat.forward,
    "forward-avx2": mac_splat.forward_with_avx2,
    "lite-pair": lite.pair,
    "sharp-splat": lite.sharp_splat,
    "matching": matching.matching,
    "step": mac_splat.step,
    "rasteriser": render.rasteriser,
    "viewer": render.viewer,
    "lite-step": lite.step,
    "photos": commands.photos,
    "scenes": commands.scenes,
    "plugin": commands.plugin,
}
CPU_TARGETS = "first-run", "start-up", "forward", "forward-avx2", "lite-pair"
GPU_TARGETS = {
    "forward": ("MASt3R on a GPU, against the authors'", "3 times"),
    "step": ("`mac-splat` step on a GPU", "0.1 s"),
    "sharp-splat": ("Two photos to a sharp splat on a GPU, warm", "3 s"),
}
Row = Literal[("all", *ROWS)]


def main(rows: tuple[Row, ...] = (), /, small: bool = False) -> None:
    """Print a Markdown table. The exit status is 1 if a row fails or its outputs disagree, not if it is slow.

    Args:
        rows: By default, those that hold this machine's main targets.
        small: Tiny inputs and networks, to check the benchmark itself. The targets do not apply.
    """
    compileall.compile_dir(Path(macsplat_ns.__file__).parent, quiet=1)  # as pip does, unless the install is editable
    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["MACSPLAT_CACHE"] = str(Path(scratch, "cache"))
        bench = Bench(Path(scratch), small)
        hardware = torch.cuda.get_device_name() if ON_GPU else f"{torch.get_num_threads()} CPU threads"
        print(f"{hardware}, PyTorch {torch.__version__}, float32 products at {bench.gflops:,.0f} GFLOP/s\n\n{HEADER}")
        for name in ROWS if "all" in rows else rows or (GPU_TARGETS if ON_GPU else CPU_TARGETS):
            try:
                for line in ROWS[name](bench):
                    print(line.text(judged=not small), flush=True)
                    if line.agreement and not line.agreement.holds:
                        failed.append(name)
            except Skipped as reason:
                print(not_run(name, str(reason)), flush=True)
            except Exception:  # the other rows are still worth having
                traceback.print_exc()
                failed.append(name)
    if not rows and not ON_GPU:
        for work, target in GPU_TARGETS.values():
            print(not_run(work, "no GPU", target))
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    tyro.cli(main)
