import json
import math

import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def make_capture(tmp_path):
    """Writes a capture of 40 x 40 photos with a 90 degree view. A camera is (x, z, degrees turned towards +x)."""

    def make(name, cameras, depth_mm=None, **fields):
        folder = tmp_path / name
        (folder / "images").mkdir(parents=True)
        frames = []
        for index, (x, z, degrees) in enumerate(cameras):
            cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
            matrix = [[cos, 0, -sin, x], [0, -1, 0, 0], [-sin, 0, -cos, z], [0, 0, 0, 1]]
            frames.append({"file_path": f"images/{index}.png", "transform_matrix": matrix})
            Image.new("L", (40, 40), index).save(folder / f"images/{index}.png")
            if depth_mm is not None:
                depth = np.full((40, 40), np.broadcast_to(depth_mm, len(cameras))[index], dtype=np.uint16)
                Image.fromarray(depth).save(folder / f"depth{index}.png")
                frames[-1]["depth_file_path"] = f"depth{index}.png"
        document = {"fl_x": 20, "fl_y": 20, "cx": 20, "cy": 20, "w": 40, "h": 40, "frames": frames, **fields}
        (folder / "transforms.json").write_text(json.dumps(document))
        return folder

    return make


@pytest.fixture
def make_row(make_capture):
    """A capture of cameras 0.5 apart that face a wall 2 away: each step loses an eighth of the view."""
    return lambda name, count: make_capture(name, [(0.5 * index, 0, 0) for index in range(count)], depth_mm=2000)


@pytest.fixture(scope="session")
def download(tmp_path_factory):
    """A room as ScanNet++ is downloaded: fisheye photos and a mesh."""
    from macsplat_ns.data.rooms import write_rooms

    root = tmp_path_factory.mktemp("download")
    write_rooms(root, count=1, seed=0, frames=8, size=(96, 128), fisheye=True)
    return root
