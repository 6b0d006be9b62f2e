"""Camera files as tools leave them."""

import json
import math

import numpy as np
import pytest
import torch
from PIL import Image

from macsplat_ns.data.readers.layouts import read_scene
from macsplat_ns.errors import InputError
from macsplat_ns.reconstruction.sources import find_sources


def photos(folder, *names, size=(64, 48)):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        Image.new("RGB", size).save(folder / name)
    return [folder / name for name in names]


def model(folder, *names):
    folder.mkdir(parents=True)
    (folder / "cameras.txt").write_text("1 PINHOLE 64 48 100 100 32 24")
    (folder / "images.txt").write_text("".join(f"{n} 1 0 0 0 {n} 0 0 1 {name}\n\n" for n, name in enumerate(names)))


def capture(folder, own=None, **top):
    frames = [{"file_path": f"./images/{n}", "transform_matrix": np.eye(4).tolist()} for n in "ab"]
    (folder / "transforms.json").write_text(json.dumps(top | {"frames": [frames[0] | (own or {}), frames[1]]}))


def paths(path):
    return [frame.image_path for frame in read_scene(path).frames]


def test_the_largest_model_is_read_unless_one_is_named(tmp_path):
    listed = photos(tmp_path / "images", "a.jpg", "b.jpg", "c.jpg")
    model(tmp_path / "sparse/0", "a.jpg")
    model(tmp_path / "sparse/1", "b.jpg", "c.jpg")
    assert paths(tmp_path) == paths(tmp_path / "sparse") == listed[1:]
    assert paths(tmp_path / "sparse/0") == listed[:1]


def test_a_distorted_model_goes_with_the_raw_photos(tmp_path):
    raw, undistorted = photos(tmp_path / "input", "a.jpg"), photos(tmp_path / "images", "a.jpg")
    model(tmp_path / "distorted/sparse/0", "a.jpg")
    assert paths(tmp_path) == raw
    model(tmp_path / "sparse/0", "a.jpg")
    assert (paths(tmp_path), paths(tmp_path / "distorted")) == (undistorted, raw)


def test_photos_may_be_shrunk_deleted_and_masked(tmp_path, caplog):
    model(tmp_path / "sparse/0", "a.jpg", "b.jpg", "gone.jpg")
    with pytest.raises(InputError, match=r"lists a\.jpg, .* no images/"):
        read_scene(tmp_path)
    photos(tmp_path / "images_2", "a.jpg", "b.jpg", size=(32, 24))
    masks = photos(tmp_path / "masks", "a.jpg.png", "b.png")
    frames = read_scene(tmp_path).frames
    assert [frame.mask_path for frame in frames] == masks and "gone.jpg" in caplog.text
    assert (frames[0].camera.pinhole_numbers(), frames[0].camera.size) == ((50, 50, 16, 12), (24, 32))


def test_a_model_serves_photos_that_lie_elsewhere(tmp_path):
    model(tmp_path / "model", "a.jpg", "b.jpg")
    sources, _ = find_sources(photos(tmp_path / "holiday", "a.jpg", "b.jpg"), tmp_path / "model")
    assert [source.frame.camera.position[0] for source in sources] == [0, -1]


@pytest.mark.parametrize("folder", ["images", "images_2"])
@pytest.mark.parametrize(
    "top", [{"camera_angle_x": 2 * math.atan(0.32)}, {"fl_x": 100}, {"fl_y": 200, "w": 128}, {"fl_x": 200, "h": 96}]
)
def test_intrinsics_that_are_left_out_come_from_the_photo(tmp_path, folder, top):
    photos(tmp_path / folder, "a.png", "b.png")
    capture(tmp_path, **top)
    assert read_scene(tmp_path).frames[1].camera.pinhole_numbers() == pytest.approx((100, 100, 32, 24))


def test_an_angle_in_degrees_is_refused(tmp_path):
    photos(tmp_path / "images", "a.png", "b.png")
    capture(tmp_path, camera_angle_x=60)
    with pytest.raises(InputError, match=r'"camera_angle_x" must be in radians'):
        read_scene(tmp_path)


@pytest.mark.parametrize("unit", [0.001, 1])
def test_depth_beside_the_photos_is_no_photo_and_is_used_in_millimetres(tmp_path, unit):
    *_, depth = photos(tmp_path / "images", "a.png", "b.png", "z.png")
    capture(tmp_path, {"depth_path": "images/z.png"}, fl_x=100, integer_depth_scale=unit)
    sources, left_out = find_sources(tmp_path)
    assert not left_out and sources[0].frame.depth_path == (depth if unit == 0.001 else None)


def test_llff_axes_are_down_right_and_backward(tmp_path):
    row = [0, 1, 0, 7, 96, 1, 0, 0, 8, 128, 0, 0, -1, 9, 200, 1, 5]
    np.save(tmp_path / "poses_bounds.npy", [row, row])
    photos(tmp_path / "images_2", "a.png", "b.png")
    camera = read_scene(tmp_path).frames[1].camera
    assert torch.equal(camera.rotation, torch.eye(3)) and camera.position.tolist() == [7, 8, 9]
    assert camera.pinhole_numbers() == (100, 100, 32, 24)
    photos(tmp_path / "images_2", "c.png")
    with pytest.raises(InputError, match=r"has 2 cameras, but .* 3 photos"):
        read_scene(tmp_path)


@pytest.mark.parametrize("read", [read_scene, find_sources])
def test_an_unknown_layout_is_described(tmp_path, read):
    photos(tmp_path / "shots", "a.png")
    (tmp_path / "cameras.xml").touch()
    with pytest.raises(InputError, match=r"It has cameras\.xml, shots/\."):
        read(tmp_path)
