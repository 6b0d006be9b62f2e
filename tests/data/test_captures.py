import pytest

from macsplat_ns.data.readers.captures import read_capture, write_capture
from macsplat_ns.errors import InputError


def test_folder_and_json_read_alike(make_row, monkeypatch):
    monkeypatch.chdir(folder := make_row("hall", 3))
    scene = read_capture(folder.relative_to(folder))
    assert scene == read_capture(folder / "transforms.json")
    assert (scene.name, scene.trust_metres, scene.frames[2].depth_path) == ("hall", False, folder / "depth2.png")


def test_extension_may_be_missing_or_in_other_case(make_row):
    folder = make_row("hall", 2)
    (folder / "images/0.png").rename(folder / "images/0.PNG")
    (path := folder / "transforms.json").write_text(path.read_text().replace("images/1.png", "images/1"))
    assert [frame.image_path.name.lower() for frame in read_capture(folder).frames] == ["0.png", "1.png"]


def test_missing_photo_is_named(make_row):
    (folder := make_row("hall", 2)).joinpath("images/1.png").unlink()
    with pytest.raises(InputError, match=r"transforms\.json, frame 1.*1\.png does not exist"):
        read_capture(folder)


def test_sparse_points(make_capture):
    folder = make_capture("hall", [(0, 0, 0)], ply_file_path="points.ply")
    assert read_capture(folder).points_world is None
    header = "ply\nformat ascii 1.0\nelement vertex 2\n" + "".join(f"property float {axis}\n" for axis in "xyz")
    (folder / "points.ply").write_text(header + "end_header\n1 2 3\n4 5 6\n")
    assert read_capture(folder).points_world.tolist() == [[1, 2, 3], [4, 5, 6]]
    (folder / "points.ply").write_text("nonsense")
    with pytest.raises(InputError, match=r"points\.ply"):
        read_capture(folder)


def test_written_paths_resolve_from_a_linked_folder(make_row, tmp_path):
    frames = read_capture(make_row("hall", 2)).frames
    (tmp_path / "deep/down").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "deep/down")
    write_capture(tmp_path / "link/out/transforms.json", frames)
    frame = read_capture(tmp_path / "link/out").frames[1]
    assert frame.image_path.samefile(frames[1].image_path)
    assert frame.camera.position.tolist() == [0.5, 0, 0]
