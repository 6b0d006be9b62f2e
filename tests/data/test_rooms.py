import json

import numpy as np
import pytest
import torch

from macsplat_ns.data.loading import load_view
from macsplat_ns.data.readers.scannetpp import read_scannetpp_scene
from macsplat_ns.data.rooms import write_rooms
from macsplat_ns.data.rooms.kernels import cast_rays
from macsplat_ns.data.rooms.variety import PLACES, SKY_RADIUS, varied_scene
from macsplat_ns.errors import InputError
from macsplat_ns.geometry.maps import sample_bilinear
from macsplat_ns.geometry.visibility import sees


@pytest.fixture(scope="module")
def views(rooms):
    return [load_view(frame, (96, 128)) for frame in read_scannetpp_scene(rooms / "data/room_000").frames]


def test_depth_and_colour_reproject(views):
    first, second = views[0], views[2]
    points = first.camera.unproject(first.depth)
    shared = sees(second.camera, second.depth, points) & first.valid
    pixels, z = second.camera.project(points[shared])
    assert shared.float().mean() > 0.4
    assert (sample_bilinear(second.depth[..., None], pixels)[:, 0] - z).abs().median() < 0.001
    assert (sample_bilinear(second.image, pixels) - first.image[shared]).abs().median() < 0.02


def test_world_z_points_down_as_in_scannetpp(rooms, views):
    document = json.loads((rooms / "data/room_000/dslr/nerfstudio/transforms_undistorted.json").read_text())
    matrices = np.array([frame["transform_matrix"] for frame in document["frames"]])
    assert (matrices[:, 2, 1] < -0.8).all()  # an OpenGL camera's y is up
    assert (abs(matrices[:, 2, 3] + 1.45) <= 0.15).all()
    floor = views[0].camera.unproject(views[0].depth)[..., 2].max()
    assert floor.item() == pytest.approx(0, abs=0.001)


def test_magenta_patches_are_masked(views):
    magenta = torch.stack([(view.image - torch.tensor([1, 0, 1])).norm(dim=-1) < 0.2 for view in views])
    assert magenta.any() and torch.equal(magenta, ~torch.stack([view.valid for view in views]))


def test_the_seed_decides_the_rooms_and_nothing_is_overwritten(tmp_path):
    def write(name, seed):
        write_rooms(tmp_path / name, count=1, seed=seed, frames=2, size=(24, 32))
        return [path.read_bytes() for path in sorted((tmp_path / name).rglob("*.*"))]

    assert write("a", 1) == write("b", 1) != write("c", 2)
    with pytest.raises(InputError, match="already holds data"):
        write("a", 2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b", "c"]


def test_varied_rooms_differ_in_lens_and_repeat_with_their_seed(tmp_path):
    for name in "ab":
        write_rooms(tmp_path / name, count=4, seed=3, frames=2, size=(32, 32), varied=True)
    first, second = ([path.read_bytes() for path in sorted((tmp_path / name).rglob("*.JPG"))] for name in "ab")
    focals = [json.loads(path.read_text())["fl_x"] for path in (tmp_path / "a").rglob("transforms*.json")]
    assert len(first) == 12 and first == second and max(focals) > 1.4 * min(focals)


@pytest.mark.parametrize("place", PLACES)
def test_each_place_has_depth_that_its_cameras_agree_on_and_only_outdoors_is_far(place):
    farthest = 0
    for seed in range(4):
        solids, cameras = varied_scene(np.random.default_rng(seed), 9, (48, 48), place)
        own, other = (
            torch.from_numpy(cast_rays(solids, c.world_from_camera.double().numpy(), float(c.focal[0]), 48, 48)[1])
            for c in cameras[:2]
        )
        assert sees(cameras[1], other.float(), cameras[0].unproject(own.float())).float().mean() > 0.4
        farthest = max(farthest, own.max())
    assert 30 < farthest < 1.1 * SKY_RADIUS if place == "outdoors" else farthest < 9
