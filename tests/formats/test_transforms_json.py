import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from macsplat_ns.errors import InputError
from macsplat_ns.formats.transforms_json import read_transforms, write_transforms
from macsplat_ns.geometry.cameras import Lens

MATRIX = [[0, 0, 1, 1], [1, 0, 0, 2], [0, 1, 0, 3], [0, 0, 0, 1]]
TOP = {"fl_x": 100, "fl_y": 110, "cx": 32, "cy": 20, "w": 64, "h": 48}


def save(tmp_path, **fields):
    frames = [{"file_path": "a.png", "transform_matrix": MATRIX}, {"file_path": "b.png", "transform_matrix": MATRIX}]
    frames[1] |= fields
    (path := tmp_path / "transforms.json").write_text(json.dumps(TOP | {"frames": frames}, indent=1))
    return path


def test_opengl_axes_become_opencv(tmp_path):
    camera = read_transforms(save(tmp_path)).frames[0].camera
    assert camera.world_from_camera.tolist() == [[0, 0, -1, 1], [1, 0, 0, 2], [0, -1, 0, 3], [0, 0, 0, 1]]
    assert camera.intrinsics.tolist() == [[100, 0, 32], [0, 110, 20], [0, 0, 1]]
    assert camera.size == (48, 64)


def test_a_frame_overrides_the_top(tmp_path):
    first, second = read_transforms(save(tmp_path, fl_x=50, w=80.0, distortion_params=[1, 2, 3, 0, 5, 6])).frames
    assert (first.camera.focal.tolist(), first.lens) == ([100, 110], Lens())
    assert (second.camera.focal.tolist(), second.camera.size) == ([50, 110], (48, 80))
    assert second.lens == Lens(k1=1.0, k2=2.0, k3=3.0, p1=5.0, p2=6.0)


def test_files_saved_on_windows(tmp_path):
    path = save(tmp_path, file_path="images\\é.png", transform_matrix=MATRIX[:3])
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    frame = read_transforms(path).frames[1]
    assert (frame.file_path, frame.camera.world_from_camera[3].tolist()) == ("images/é.png", [0, 0, 0, 1])


def test_writing_gives_nerfstudio_fields(tmp_path):
    frames = read_transforms(save(tmp_path, camera_model="OPENCV_FISHEYE", k4=0.5, mask_path="m.png")).frames
    write_transforms(path := tmp_path / "out.json", frames)
    expected = TOP | {"transform_matrix": MATRIX, "camera_model": "OPENCV_FISHEYE", "k4": 0.5, "mask_path": "m.png"}
    assert json.loads(path.read_text())["frames"][1].items() >= expected.items()
    assert [frame.lens for frame in read_transforms(path).frames] == [Lens(), Lens(k4=0.5, fisheye=True)]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"transform_matrix": None}, "must be given"),
        ({"transform_matrix": [[1, 0], [0]]}, "4 rows of 4"),
        ({"transform_matrix": [[float("nan")] * 4] * 4}, "not finite"),
        ({"transform_matrix": [[2, 0, 0, 0], [0, 2, 0, 0], [0, 0, 2, 0]]}, "not rigid"),
        ({"transform_matrix": [[-1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0]]}, "not rigid"),
        ({"transform_matrix": list(zip(*MATRIX, strict=True))}, "not rigid"),
        ({"fl_x": "wide"}, "fl_x.*finite number"),
        ({"h": 0}, "at least 1"),
        ({"w": 16}, "outside the 16 x 48 image"),
        ({"camera_model": "EQUIRECTANGULAR"}, "EQUIRECTANGULAR is not supported"),
        ({"k4": 0.1}, "k4"),
    ],
)
def test_bad_frames_are_named(tmp_path, fields, cause):
    with pytest.raises(InputError, match=rf"transforms\.json, frame 1 \(b\.png\).*{cause}"):
        read_transforms(save(tmp_path, **fields))


@pytest.mark.parametrize(
    ("text", "cause"),
    [("{", "not valid JSON"), ("[]", '"frames"'), ('{"frames": [{"file_path": "a"}]}', '"fl_x" is missing')],
)
def test_bad_documents_are_named(tmp_path, text, cause):
    (path := tmp_path / "cameras.json").write_text(text)
    with pytest.raises(InputError, match=rf"cameras\.json.*{cause}"):
        read_transforms(path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[" * 10**5, "not valid JSON"),
        (json.dumps({"frames": [{}] * 10_001}), "10,000 frames"),
        (" " * 33_000_000, "32 MB"),
    ],
    ids=["depth", "frames", "bytes"],
)
def test_limits(tmp_path, text, cause):
    (path := tmp_path / "cameras.json").write_text(text)
    with pytest.raises(InputError, match=rf"cameras\.json.*{cause}"):
        read_transforms(path)


@settings(max_examples=100)
@given(
    st.sampled_from([*TOP, "file_path", "transform_matrix", "camera_model", "distortion_params", "k1", "is_bad"]),
    st.recursive(
        st.none() | st.floats() | st.integers() | st.just(10**400) | st.text(max_size=3), st.lists, max_leaves=5
    ),
)
def test_any_value_gives_a_sound_camera_or_names_the_frame(tmp_path_factory, key, value):
    try:
        camera = read_transforms(save(tmp_path_factory.mktemp("capture"), **{key: value})).frames[1].camera
    except InputError as error:
        assert "transforms.json, frame 1" in str(error)
    else:
        assert camera.intrinsics.isfinite().all() and camera.focal.min() > 0 and min(camera.size) > 0
