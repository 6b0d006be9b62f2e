"""Which way is down, and how long a metre is."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from rich.progress import Progress

import macsplat_ns
from macsplat_ns.formats.photos import open_photo
from macsplat_ns.reconstruction import levelling
from macsplat_ns.reconstruction.capture import read_photos
from macsplat_ns.reconstruction.levelling import find_down, metres_per_unit
from macsplat_ns.reconstruction.sources import find_sources
from macsplat_ns.sfm.verticals import down_from_cameras, down_from_gimbal, down_from_orbit
from tests.reconstruction.room import photograph
from tests.reconstruction.test_api import lite
from tests.reconstruction.test_new_cameras import looking_at_origin

METRES_PER_DEGREE = 111_195


def degrees_off(down, truth=(0.0, 1.0, 0.0)):
    return math.degrees((down @ torch.tensor(truth)).clamp(-1, 1).acos())


def save_tagged(path, picture, south=(33.0, 51.0, 25.2), west=(70.0, 30.0, 0.0), xmp=b""):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.GPSInfo).update({1: "S", 2: south, 3: "W", 4: west})
    picture.save(path, exif=exif, xmp=xmp, quality=95)
    return path


def test_a_rooms_edges_level_it_better_than_its_cameras(tmp_path):
    views = [photograph(index) for index in (3, 4)]
    sources, _ = find_sources([view.image for view in views], [view.camera for view in views])
    down = find_down(read_photos(sources, 10**6, tmp_path, Progress(disable=True)), is_subject=False)
    by_cameras = down_from_cameras([view.camera for view in views])
    assert degrees_off(down, (0.0, 0.0, -1.0)) < 1 < degrees_off(by_cameras, (0.0, 0.0, -1.0))


@pytest.mark.parametrize("xmp", [b'drone-dji:GimbalPitchDegree="-89.90"', b"<d:GimbalPitchDegree>-89.9</d:Gimbal"])
def test_a_drones_tags_are_read(tmp_path, xmp):
    tags = open_photo(save_tagged(tmp_path / "a.jpg", Image.new("RGB", (8, 8)), xmp=xmp)).geotags
    assert tags.pitch == -89.9 and tags.place == pytest.approx((-33.857, -70.5)) and "33" not in repr(tags)


def test_a_gimbal_counts_if_the_cameras_bear_it_out():
    cameras = [looking_at_origin(10, pitch) for pitch in (-90, -60, -30)]
    assert degrees_off(down_from_gimbal(cameras, [-90.0, None, -30.0])) < 0.1
    assert down_from_gimbal(cameras, [-45.0] * 3) is None and down_from_gimbal(cameras[:1] * 2, [0.0] * 2) is None


def test_a_crooked_tripod_leaves_a_turntable_level():
    assert degrees_off(down_from_orbit([looking_at_origin(yaw, -70, roll=12) for yaw in range(0, 90, 15)])) < 0.1
    assert down_from_orbit([looking_at_origin(0, pitch) for pitch in range(-80, 10, 15)]) is None


def test_one_photo_on_its_side_does_not_tilt_a_steep_walk_round():
    cameras = [looking_at_origin(yaw, -65, roll=90 * (yaw == 0)) for yaw in range(0, 360, 36)]
    assert degrees_off(down_from_cameras(cameras)) < 1


@pytest.mark.parametrize(("radius", "noise", "is_good"), [(40, 1.5, True), (40, 15, False), (3, 0, False)])
def test_gps_gives_metres_only_where_it_is_good_enough(radius, noise, is_good):
    cameras = [looking_at_origin(yaw) for yaw in range(0, 300, 20)]
    metres = np.array([camera.position[[0, 2]].tolist() for camera in cameras]) @ [[0.6, 0.8], [-0.8, 0.6]] * radius / 2
    metres += np.random.default_rng(0).normal(0, noise, metres.shape)
    metres[3] += 500  # a fix from before the receiver settled
    east, north = metres.T / METRES_PER_DEGREE
    places = list(zip((60 + north).tolist(), ((2 * east + 360) % 360 - 180).tolist(), strict=True))  # on the date line
    assert metres_per_unit(cameras, places) == (pytest.approx(radius / 2, rel=0.03) if is_good else None)


def test_only_the_scale_of_gps_reaches_the_result(tmp_path, monkeypatch):
    monkeypatch.setattr(levelling, "MIN_FIXES", 3)
    views, paths = [photograph(index, (144, 192)) for index in range(3)], []
    for index, view in enumerate(views):
        east, north, _ = (100 * view.camera.position * 3600 / METRES_PER_DEGREE).tolist()  # a room 100 times the size
        picture = Image.fromarray((255 * view.image).byte().numpy())
        paths.append(save_tagged(tmp_path / f"{index}.jpg", picture, (0.0, 1.0, 30 - north), (70.0, 1.0, 30 - east)))
    scene = macsplat_ns.reconstruct(paths, model=lite(192), refine=0, intrinsics=views[0].camera.intrinsics)
    true = 100 * (views[2].camera.position - views[0].camera.position).norm()
    assert scene.units == "metres" and abs(scene.cameras[2].position.norm() / true - 1) < 0.05
    assert scene.cameras[0].position.norm() < 1e-3 and scene.cameras[0].rotation[0, 0] > 0.99
    replace(scene, gaussians=scene.gaussians[:100]).save(tmp_path / "out")
    assert not any(Image.open(path).getexif() for path in (tmp_path / "out").rglob("*.jpg"))
