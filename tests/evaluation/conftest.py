import math
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from macsplat_ns.network.building import build_network
from macsplat_ns.network.settings import METHODS
from macsplat_ns.network.weights.trained import TrainedWeights


@pytest.fixture(scope="session")
def tiny_lite():
    network = build_network(replace(METHODS["mac-splat-lite"], fusion=False, fresh_head=True, image_size=32))
    return TrainedWeights.of(network)


@pytest.fixture(scope="session")
def quick(tiny_lite, tiny_weights, tmp_path_factory):
    """Settings of `mac-splat evaluate` that need no download and little time."""
    tiny_lite.save(path := tmp_path_factory.mktemp("lite") / "lite.safetensors")
    return {"weights": path, "lpips_network": "alex", "lpips_weights": tiny_weights.alexnet, "samples_per_scene": 1}


@pytest.fixture
def make_scan(tmp_path):
    """Writes a DTU scan of noise in MVSNet's test layout, with its cameras on an arc."""

    def make(name, views=range(49)):
        folder = tmp_path / "dtu" / name
        for part in ("images", "cams"):
            (folder / part).mkdir(parents=True)
        for view in views:
            cos, sin = math.cos(view / 25), math.sin(view / 25)
            pose = f"{cos} 0 {sin} 0  0 1 0 0  {-sin} 0 {cos} 600  0 0 0 1"
            (folder / f"cams/{view:08}_cam.txt").write_text(f"extrinsic {pose} intrinsic 72 0 20 0 72 15 0 0 1 425 2.5")
            pixels = np.random.default_rng(view).integers(256, size=(30, 40, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / f"images/{view:08}.jpg")
        return folder

    return make
