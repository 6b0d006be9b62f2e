"""The runs on the CPU and on the stand-in device, in a process of their own. The arguments are two folders."""

import json
import sys
import traceback
from contextlib import contextmanager, nullcontext
from itertools import product
from pathlib import Path
from unittest import mock

from macsplat_ns.network.settings import METHODS
from macsplat_ns.optimization.autograd_step import AutogradStep
from macsplat_ns.render import cpu
from tests.devices.runs import WORKS
from tests.devices.stand_in import DEVICE, Rules


@contextmanager
def like_cuda():
    """With float64, and with the Gaussians kept on the device as they are for gsplat."""
    with (
        mock.patch("macsplat_ns.render.renderer.draws_on_gpu", lambda device: device.type == DEVICE.type),
        mock.patch("macsplat_ns.render.cuda.rasterise", cpu.rasterise),
        Rules(is_apple=False),
    ):
        yield


# The fused step approximates, which would mask a device's errors. tests/optimization compares the two steps.
without_fused_step = mock.patch("macsplat_ns.optimization.trainer.FusedStep", AutogradStep)
RULES = {"cpu": nullcontext, "like-cuda": like_cuda, "like-mps": lambda: Rules(is_apple=True)}

if __name__ == "__main__":
    stand_ins, folder = map(Path, sys.argv[1:])
    results = {}
    for method, work, kind in product(METHODS, WORKS, RULES):
        try:
            with RULES[kind](), without_fused_step:
                figures = work(method, stand_ins, folder / method / kind, "cpu" if kind == "cpu" else DEVICE.type)
            result = {"figures": figures, "operators": sorted(Rules.operators)}
        except (Exception, SystemExit):
            result = {"error": traceback.format_exc()}
        results[f"{method} {work.__name__} {kind}"] = result
    (folder / "results.json").write_text(json.dumps(results))
