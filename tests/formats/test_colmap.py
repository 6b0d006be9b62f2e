import json
import struct
import subprocess
import sys
from importlib.util import find_spec

import pytest
import roma
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from macsplat_ns.errors import InputError
from macsplat_ns.formats.colmap import read_colmap, write_colmap
from macsplat_ns.formats.transforms_json import FrameEntry, read_transforms, write_transforms
from macsplat_ns.geometry.cameras import Camera, Lens, pinhole

CAMERAS = "# a comment\n7 SIMPLE_RADIAL 64 48 100 32 20 -0.1\n"
IMAGES = "2 0.5 0.5 0.5 0.5 1 2 3 7 b.png\n1.5 2.5 -1 3 4 9\n1 1 0 0 0 0 0 0 7 day one\\a 12\n\n"
POINTS = "9 1 2 3 255 0 0 0.5 2 1\n"

small = st.floats(-0.25, 0.25)
lenses = st.one_of(
    st.just(Lens()),
    st.builds(Lens, k1=small, k2=small, k3=st.just(0.0) | small, p1=small, p2=small),
    st.builds(Lens, k1=small, k2=small, k3=small, k4=small, fisheye=st.just(True)),
)


@st.composite
def entries(draw):
    turn, position = (torch.tensor(draw(st.tuples(*[st.floats(-4, 4, width=32)] * 3))) for _ in range(2))
    height, width = draw(st.integers(8, 9000)), draw(st.integers(8, 9000))
    fx, fy, cx, cy = ((0.5 + draw(small)) * side for side in (width, height) * 2)
    matrix = roma.Rigid(roma.rotvec_to_rotmat(turn), position).to_homogeneous()
    name = draw(st.from_regex(r"[a-zé]{1,3}(/[A-Z]{1,3})?\.jpg", fullmatch=True))
    return FrameEntry(name, Camera(matrix, pinhole(fx, fy, cx, cy), (height, width)), draw(lenses))


# pycolmap must not share a process with torch.
CONVERTER = """
import json, sys, pycolmap
for line in sys.stdin:
    source, method, target = json.loads(line)
    getattr(model := pycolmap.Reconstruction(source), method)(target)
    print([point.color.tolist() for point in model.points3D.values()], flush=True)
"""


@pytest.fixture(scope="module")
def colmap():
    """Has COLMAP read a model and write it again, and gives its points' colours."""
    if find_spec("pycolmap") is None:
        pytest.skip("needs pycolmap")
    with subprocess.Popen(
        [sys.executable, "-c", CONVERTER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:

        def convert(source, method, target):
            print(json.dumps([str(source), method, str(target)]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield convert


def save(folder, cameras=CAMERAS, images=IMAGES, points=POINTS, **options):
    for name, text in (("cameras", cameras), ("images", images), ("points3D", points)):
        (folder / f"{name}.txt").write_text(text, **options)
    return folder


@pytest.mark.parametrize("options", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}])
@pytest.mark.parametrize(
    "images", [IMAGES, IMAGES.replace("\n", "\n\n"), IMAGES.strip()], ids=["as is", "loose", "tight"]
)
def test_text_model(tmp_path, images, options):
    model = read_colmap(save(tmp_path, images=images, **options))
    assert [frame.file_path for frame in model.frames] == ["b.png", "day one/a 12"]
    camera = model.frames[0].camera
    assert camera.world_from_camera.tolist() == [[0, 1, 0, -2], [0, 0, 1, -3], [1, 0, 0, -1], [0, 0, 0, 1]]
    assert (camera.intrinsics.tolist(), camera.size) == ([[100, 0, 32], [0, 100, 20], [0, 0, 1]], (48, 64))
    assert (model.frames[0].lens, model.points_world.tolist()) == (Lens(k1=-0.1), [[1, 2, 3]])


def test_binary_model_with_tracks(tmp_path, colmap):
    text = read_colmap(save(tmp_path, images=IMAGES.replace("day one\\a 12", "c.png")))
    colmap(tmp_path, "write", tmp_path)
    binary = read_colmap(save(tmp_path, images="ignored"))
    assert torch.equal(binary.points_world, text.points_world) and binary.frames[1].file_path == "c.png"
    assert torch.equal(binary.frames[0].camera.world_from_camera, text.frames[0].camera.world_from_camera)


@given(st.lists(entries(), min_size=1, max_size=3, unique_by=lambda entry: entry.file_path))
def test_every_camera_file_gives_back_what_was_written(tmp_path_factory, colmap, frames):
    binary, text = tmp_path_factory.mktemp("binary"), tmp_path_factory.mktemp("text")
    frames.sort(key=lambda entry: entry.file_path)
    write_transforms(text / "transforms.json", frames)
    write_colmap(binary, frames, torch.tensor([[1.0, 2, 3]]), torch.tensor([[1, 0.2, 0]]))
    assert colmap(binary, "write_text", text) == [[255, 51, 0]]
    for read in (read_colmap(binary), read_colmap(text), read_transforms(text / "transforms.json")):
        for new, old in zip(read.frames, frames, strict=True):
            assert (new.file_path, new.lens, new.camera.size) == (old.file_path, old.lens, old.camera.size)
            assert torch.allclose(new.camera.world_from_camera, old.camera.world_from_camera, atol=1e-5)
            assert torch.equal(new.camera.intrinsics, old.camera.intrinsics)


@settings(max_examples=100)
@given(st.sampled_from(["cameras", "images", "points3D"]), st.integers(0, 90), st.binary(max_size=8), st.booleans())
def test_a_damaged_model_is_read_or_refused_by_name(tmp_path_factory, name, place, junk, cut):
    frame = FrameEntry("a.png", Camera(torch.eye(4), pinhole(9.0, 9.0, 4.0, 4.0), (8, 8)), Lens())
    write_colmap(folder := tmp_path_factory.mktemp("model"), [frame], torch.ones(1, 3), torch.ones(1, 3))
    data = (path := folder / f"{name}.bin").read_bytes()
    path.write_bytes(data[:place] + junk + (b"" if cut else data[place + len(junk) :]))
    try:
        camera = read_colmap(folder).frames[0].camera
    except InputError as error:
        assert path.name in str(error)
    else:
        assert camera.world_from_camera.isfinite().all() and camera.intrinsics.isfinite().all()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"cameras": "7 FOV 64 48 100 100 32 20 0.5"}, "FOV is not supported"),
        ({"cameras": "7 FULL_OPENCV 64 48 100 100 32 20 0 0 0 0 0 0.1 0 0"}, "k4, k5 and k6"),
        ({"cameras": "7 PINHOLE 64 48 100 100 320 200"}, "outside the 64 x 48 image"),
        ({"cameras": "8 PINHOLE 64 48 100 100 32 20"}, "camera 7 is not listed"),
        ({"images": "2 1 1 0 0 1 2 3 7 b.png"}, "not rigid"),
        ({"images": "2 1 0 0 0 1 inf 3 7 b.png"}, "not finite"),
    ],
)
def test_bad_frames_are_named(tmp_path, changes, cause):
    with pytest.raises(InputError, match=rf"images\.txt.*frame b\.png: .*{cause}"):
        read_colmap(save(tmp_path, **changes))


def test_too_many_frames_are_refused(tmp_path):
    image = struct.pack("<I7dI", 1, 1, 0, 0, 0, 0, 0, 0, 1) + b"a\0" + bytes(8)
    (tmp_path / "images.bin").write_bytes(struct.pack("<Q", 2**60) + 10_001 * image)
    with pytest.raises(InputError, match="more than 10,000 frames"):
        read_colmap(tmp_path)
