import io
import json
import os

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

from macsplat_ns.data.datasets import find_scenes
from macsplat_ns.data.loading import load_view
from macsplat_ns.data.readers.layouts import read_scene
from macsplat_ns.errors import InputError

# DTU's 640 x 512 calibration, at a tenth of the size.
K = np.array([[144.6165, 0, 33.16025], [0, 144.159, 26.55355], [0, 0, 1]])
ROTATIONS = Rotation.random(49, random_state=0).as_matrix()
POSITIONS = np.random.default_rng(0).uniform(-700, 700, (49, 3))  # millimetres
CAMERA_FROM_WORLD = [np.column_stack([r, -r @ c]) for r, c in zip(ROTATIONS, POSITIONS, strict=True)]
VIEWS = (0, 1, 31, 48)


def photo(view):
    Image.new("L", (64, 51), view).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write(path, content):
    """Text is saved as Windows saves it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.replace("\n", "\r\n").encode("utf-8-sig"))


def rows(matrix):
    return "".join(" ".join(map(str, row)) + " \n" for row in np.asarray(matrix).tolist())


def cam_txt(view, intrinsics):
    return f"extrinsic\n{rows(CAMERA_FROM_WORLD[view])}0 0 0 1\n\nintrinsic\n{rows(intrinsics)}\n425 2.5"


def official(root, scan="scan8"):
    for view in VIEWS:
        write(root / f"Rectified/{scan}/rect_{view + 1:03}_3_r5000.png", photo(view))
        write(root / f"Rectified/{scan}/rect_{view + 1:03}_6_r5000.png", photo(255))
        write(root / f"SampleSet/MVS Data/Calibration/cal18/pos_{view + 1:03}.txt", rows(K @ CAMERA_FROM_WORLD[view]))


def mvsnet_training(root):
    for view in VIEWS:
        write(root / f"Rectified/scan8_train/rect_{view + 1:03}_3_r5000.png", photo(view))
        write(root / f"Cameras/train/{view:08}_cam.txt", cam_txt(view, K / [[4], [4], [1]]))
    bottom_row_first = np.repeat(np.float32([700, 600]), 16 * np.array([7, 6])).tobytes()
    write(root / "Depths/scan8_train/depth_map_0031.pfm", b"Pf\n16 13\n-1.0\n" + bottom_row_first)


def mvsnet_test(root):
    for view in VIEWS:
        write(root / f"scan8/images/{view:08}.PNG", photo(view))
        write(root / f"scan8/cams/{view:08}_cam.txt", cam_txt(view, K))


def idr(root, name="scan8/cameras.npz", views=range(49)):
    for index, view in enumerate(views):
        if view in VIEWS:
            write((root / name).parent / f"image/{index:06}.png", photo(view))
    # A projection holds at any scale, even a negative one.
    matrices = [np.vstack([-3 * K @ CAMERA_FROM_WORLD[view], [0, 0, 0, 1]]) for view in views]
    np.savez(root / name, scale_mat_0=200 * np.eye(4), **{f"world_mat_{i}": m for i, m in enumerate(matrices)})


def neus(root):
    idr(root, "dtu_scan8/cameras_sphere.npz")


def pixelnerf(root):
    idr(root, "DTU/scan8/cameras.npz")


def chunks(root):
    stored = [K[0, 0] / (2 * K[0, 2]), K[1, 1] / (2 * K[1, 2]), 0.5, 0.5, 0, 0]
    scan = {
        "key": "scan8_train",
        "timestamps": torch.tensor(VIEWS),
        "cameras": torch.tensor([[*stored, *(CAMERA_FROM_WORLD[view] / [1, 1, 1, 200]).ravel()] for view in VIEWS]),
        "images": [torch.tensor(list(photo(view)), dtype=torch.uint8) for view in VIEWS],
    }
    write(root / "test/index.json", json.dumps({"scan8_train": "000000.torch"}))
    torch.save([scan], root / "test/000000.torch")


@pytest.mark.parametrize("layout", [official, mvsnet_training, mvsnet_test, idr, neus, pixelnerf, chunks])
def test_every_layout_gives_the_same_cameras_in_metres(tmp_path, layout):
    layout(tmp_path)
    (source,) = find_scenes(tmp_path).sources
    scene = source.scene
    assert (scene.dataset, scene.numbered_count, tuple(frame.number for frame in scene.frames)) == ("dtu", 49, VIEWS)
    # The chunks' converter shortens the focal lengths by 3.5%, and centres the principal point.
    expected = [139.556, 138.440, 32, 25.5] if layout is chunks else [144.6165, 144.159, 33.66025, 27.05355]
    for view, frame in zip(VIEWS, scene.frames, strict=True):
        assert np.allclose(frame.camera.position, POSITIONS[view] / 1000, atol=1e-6)
        assert np.allclose(frame.camera.rotation, ROTATIONS[view].T, atol=1e-6)
        assert np.allclose([*frame.camera.focal, *frame.camera.principal_point], expected, atol=1e-3)
        assert round(255 * load_view(frame, (4, 4)).image.mean().item()) == view


def test_mvsnet_depth_is_upright_and_in_metres(tmp_path):
    mvsnet_training(tmp_path)
    assert load_view(read_scene(tmp_path).frames[2], (2, 2)).depth[:, 0].tolist() == pytest.approx([0.6, 0.7])


def test_the_standard_test_scans_are_held_out(tmp_path):
    for scan in ("scan1", "scan11", "scan114", "scan2"):
        official(tmp_path, scan)
    found = find_scenes(tmp_path)
    assert [source.name for source in found.held_out] == ["scan1", "scan114"]
    assert [source.name for source in found.training] == ["scan11", "scan2"]


def test_an_excerpt_has_no_view_numbers(tmp_path):
    idr(tmp_path, views=VIEWS)
    scene = read_scene(tmp_path / "scan8")
    assert [frame.number for frame in scene.frames] == [None] * 4 and scene.numbered_count is None


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (cam_txt(31, K / [[4], [4], [1]]), "does not fit a 64 x 51 photo"),
        (cam_txt(31, K).replace("0 0 0 1", "0 0 nan 1"), "not finite"),
        (cam_txt(31, K).replace("0 0 0 1", "5 0 0 1"), "not rigid"),
        ("extrinsic 1 2 3", "16 numbers"),
    ],
)
def test_bad_cameras_are_named(tmp_path, text, cause):
    mvsnet_test(tmp_path)
    write(tmp_path / "scan8/cams/00000031_cam.txt", text)
    with pytest.raises(InputError, match=rf"00000031_cam\.txt, frame 00000031\.PNG: .*{cause}"):
        read_scene(tmp_path / "scan8")


def test_a_chunk_cannot_run_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save([MakesFolder()], tmp_path / "000000.torch")
    with pytest.raises(InputError, match="more than plain data"):
        find_scenes(tmp_path)
    assert not (tmp_path / "ran").exists()
