import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest


def run_command(name, *arguments, cwd, succeeds=True):
    """One of the environment's commands, as a user would run it. Returns what it printed."""
    command = [Path(sys.executable).parent / name, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=600)
    assert (result.returncode == 0) == succeeds, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.fixture(scope="session", params=["mac-splat", "mac-splat-lite"])
def trained_run(request, rooms, tiny_weights, tmp_path_factory):
    """Three steps of `ns-train`, given relative paths, so that every later command proves they were resolved."""
    folder, method = tmp_path_factory.mktemp("training"), request.param
    flags = {
        "data": os.path.relpath(rooms, folder),
        "max-num-iterations": 3,
        "steps-per-eval-batch": 2,
        "steps-per-eval-image": 2,
        "steps-per-eval-all-images": 2,
        "logging.steps-per-log": 1,
        "pipeline.model.network.image-size": 64,
        "pipeline.datamanager.eval-samples-per-scene": 2,
        "pipeline.datamanager.pairs-per-step": 2,
    }
    if method == "mac-splat":
        flags |= {
            "pipeline.model.network.weights": os.path.relpath(tiny_weights.splatt3r, folder),
            "pipeline.model.network.semantics": os.path.relpath(tiny_weights.dinov3, folder),
            "pipeline.model.objective.lpips-weights": os.path.relpath(tiny_weights.alexnet, folder),
            "pipeline.model.network.sh-degree": 1,
        }
    output = run_command("ns-train", method, *(w for k, v in flags.items() for w in (f"--{k}", v)), cwd=folder)
    (config,) = folder.glob("outputs/*/*/*/config.yml")
    return SimpleNamespace(method=method, config=config, output=output)
