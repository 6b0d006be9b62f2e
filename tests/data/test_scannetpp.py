import json
import shutil

import numpy as np
import pytest
import torch

from macsplat_ns.data.datasets import find_scenes
from macsplat_ns.data.loading import load_view
from macsplat_ns.data.readers.layouts import read_scene
from macsplat_ns.data.rooms.furnishing import furnish_room
from macsplat_ns.data.rooms.kernels import cast_rays
from macsplat_ns.errors import InputError

CAMERAS = "nerfstudio/transforms_undistorted.json"


@pytest.fixture
def dslr(rooms, tmp_path):
    return shutil.copytree(rooms / "data/room_000", tmp_path / "0a5c013435") / "dslr"


def edit(path, change):
    change(document := json.loads(path.read_text()))
    path.write_text(json.dumps(document))


def numbers(scene):
    return {frame.image_path.name: frame.number for frame in scene.frames}


def drop_marks(document):
    for frame in document["frames"]:
        del frame["is_bad"]


def test_numbers_follow_the_list_without_bad_photos_and_never_shift(dslr, caplog):
    listed = json.loads((dslr / CAMERAS).read_text())["frames"]
    good = [frame["file_path"] for frame in listed if not frame["is_bad"]][::-1]
    edit(dslr / "train_test_lists.json", lambda lists: lists["train"].reverse())
    (dslr / "resized_undistorted_images" / good[3]).unlink()
    scene = read_scene(dslr.parent)
    assert (scene.name, scene.trust_metres, len(listed), scene.numbered_count) == ("0a5c013435", True, 13, 12)
    assert numbers(scene) == {name: number for number, name in enumerate(good) if number != 3}
    assert f"lacks 1 listed photos: {good[3]}" in caplog.text


@pytest.mark.parametrize(
    "spoil",
    [
        lambda dslr: (dslr / "train_test_lists.json").unlink(),
        lambda dslr: edit(dslr / "train_test_lists.json", lambda lists: lists["train"].insert(2, "withdrawn.JPG")),
        lambda dslr: edit(dslr / CAMERAS, drop_marks),
    ],
)
def test_numbers_that_cannot_be_known_are_not_given(dslr, spoil):
    spoil(dslr)
    scene = read_scene(dslr.parent)
    assert set(numbers(scene).values()) == {None} and scene.numbered_count is None


def test_splatt3r_tree(rooms, dslr, tmp_path):
    (raw := tmp_path / "raw/data/room_000/dslr").joinpath("nerfstudio").mkdir(parents=True)
    shutil.copytree(rooms / "splits", tmp_path / "raw/splits")
    shutil.copy(dslr / CAMERAS, raw / "nerfstudio/transforms.json")
    (dslr / "train_test_lists.json").rename(raw / "train_test_lists.json")
    (dslr / "resized_undistorted_images").rename(dslr / "undistorted_images")
    (dslr / "resized_undistorted_masks").rename(dslr / "undistorted_anon_masks")
    edit(dslr / CAMERAS, drop_marks)
    shutil.move(dslr.parent, tmp_path / "processed/room_000")
    for root in (tmp_path, tmp_path / "processed"):
        (source,) = find_scenes(root).training
        assert numbers(source.scene) == numbers(read_scene(rooms / "data/room_000"))
        folders = [path.parent.name for path in source.scene.frames[0].paths[:3]]
        assert folders == ["undistorted_images", "undistorted_depths", "undistorted_anon_masks"]


def test_fisheye_depth_is_never_paired_with_pinhole_photos(dslr):
    (dslr / "undistorted_depths").rename(dslr / "render_depth")
    assert {frame.depth_path for frame in read_scene(dslr.parent).frames} == {None}


def test_a_scene_without_photos_says_what_it_needs(dslr):
    shutil.rmtree(dslr / "resized_undistorted_images")
    with pytest.raises(InputError, match=r"0a5c013435 lacks.*resized_undistorted_images.*resized_images"):
        read_scene(dslr.parent)


def test_a_download_gives_the_generators_own_depth_and_colour(download):
    solids = furnish_room(np.random.default_rng([0, 0]))
    room_from_json = np.array([[0, 1, 0, 0], [1, 0, 0, 0], [0, 0, -1, 0], [0, 0, 0, 1]])
    for frame in read_scene(download / "data/room_000").frames[::3]:
        assert frame.lens.fisheye and frame.depth_path is None
        view = load_view(frame, (64, 64))
        (fx, fy), matrix = view.camera.focal.tolist(), room_from_json @ view.camera.world_from_camera.numpy()
        assert fx == pytest.approx(fy) and view.camera.principal_point.tolist() == pytest.approx([32, 32])
        colour, depth = cast_rays(solids, matrix, fx, 64, 64)
        assert view.valid.float().mean() > 0.98
        assert np.quantile(abs(view.depth.numpy() - depth)[view.valid], 0.9) < 0.001
        assert np.median(abs(view.image.numpy() - colour)) < 0.02


def test_json_to_mesh_axes_in_literal_numbers(dslr):
    # A small triangle round the mesh's point (1, 5, 2), which the JSON files call (5, 1, -2).
    header = "ply\nformat ascii 1.0\nelement vertex 3\n" + "".join(f"property float {axis}\n" for axis in "xyz")
    header += "element face 1\nproperty list uchar int vertex_indices\nend_header\n"
    (mesh := dslr.parent / "scans/mesh_aligned_0.05.ply").parent.mkdir()
    mesh.write_text(header + "0.8 5 1.8\n1.2 5 1.8\n1 5 2.2\n3 0 1 2\n")
    shutil.rmtree(dslr / "undistorted_depths")
    looking_along_x = [[0, 0, -1, 2], [-1, 0, 0, 1], [0, 1, 0, -2], [0, 0, 0, 1]]
    edit(dslr / CAMERAS, lambda document: [f.update(transform_matrix=looking_along_x) for f in document["frames"]])
    frame = read_scene(dslr.parent).frames[0]
    expected = torch.zeros(5, 5)
    expected[2, 2] = 3
    assert torch.allclose(load_view(frame, (5, 5)).depth, expected)

    mesh.write_text(header + "0.8 5 1.8\n1.2 5 1.8\n1 5 2.2\n3 0 1 777\n")
    with pytest.raises(InputError, match=r"mesh_aligned_0\.05\.ply is not a readable mesh"):
        load_view(frame, (5, 5))
