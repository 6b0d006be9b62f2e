"""Training, evaluation and reconstruction give the CPU's results under a GPU's rules, and on a real one."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from macsplat_ns.network.settings import METHODS


@pytest.fixture(scope="module")
def results(stand_ins, tmp_path_factory):
    folder = tmp_path_factory.mktemp("devices")
    command = [sys.executable, "-m", "tests.devices.on_stand_in", stand_ins, folder]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    return json.loads((folder / "results.json").read_bytes())


@pytest.mark.parametrize("kind", ["like-cuda", "like-mps"])
@pytest.mark.parametrize("work", ["training", "evaluation", "reconstruction"])
@pytest.mark.parametrize("method", METHODS)
def test_a_stand_in_for_a_gpu_gives_the_cpus_results(method, work, kind, results):
    found, expected = results[f"{method} {work} {kind}"], results[f"{method} {work} cpu"]
    assert "error" not in found | expected, (found | expected)["error"]
    assert "convolution" in found["operators"]  # so the network did run there
    assert found["figures"] == pytest.approx(expected["figures"], rel=5e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
def test_cuda_gives_the_cpus_results(method, stand_ins, tmp_path):
    from tests.devices.runs import WORKS

    for work in WORKS:
        expected, found = (work(method, stand_ins, tmp_path / device, device) for device in ("cpu", "cuda"))
        assert found == pytest.approx(expected, rel=0.05), work.__name__
