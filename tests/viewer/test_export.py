"""`mac-splat export` and `mac-splat render` on saved results."""

import json
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import av
import numpy as np
import pytest
import torch
from nerfstudio.scripts.render import get_crop_from_json
from PIL import Image

import macsplat_ns
from macsplat_ns.cli import main
from macsplat_ns.formats.ply import read_ply, write_ply
from macsplat_ns.formats.ply_rows import encode_rows, read_rows
from macsplat_ns.geometry.cameras import swap_opengl_axes
from macsplat_ns.reconstruction import saving
from macsplat_ns.render.renderer import render
from tests.viewer.results import HEIGHT, WIDTH, cameras_around, needles, write_result


def run(*arguments):
    main([str(argument) for argument in arguments])


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "MAX_VIDEO_FRAMES", 2)
    macsplat_ns.load(write_result(tmp_path / "made", needles(30))).save(tmp_path / "kitchen", ["html"])
    return tmp_path / "kitchen"


def video_size(folder):
    with av.open(str(folder / "flight.mp4")) as video:
        return next(video.decode()).to_image().size


def test_every_format_is_exported_later_and_goes_with_its_splat(folder):
    assert "<title>kitchen</title>" in (folder / "splat.html").read_text("utf-8")
    run("export", folder, "spz", "sog", "colmap", "depth", "video")
    names = ("splat.html", "splat.spz", "splat.sog", "sparse/0/cameras.bin", "depth/private_0.npy", "flight.mp4")
    assert all((folder / name).exists() for name in names) and video_size(folder) == (1920, 1080)
    with pytest.raises(SystemExit, match=r"splat\.html already exists"):
        run("export", folder)
    run("export", folder, "video", "--video-size", 64, 80, "--overwrite")
    assert all((folder / name).exists() for name in names) and video_size(folder) == (64, 80)
    macsplat_ns.load(folder.with_name("made")).save(folder, overwrite=True)
    assert not any((folder / name).exists() for name in names)


def test_an_edited_splat_is_exported_but_stays_the_users(folder):
    write_ply(folder / "splat.ply", needles(5))
    (folder / "splat.spz").write_text("mine")
    run("export", folder, "--overwrite")
    assert '"count": 5,' in (folder / "splat.html").read_text("utf-8")
    with pytest.raises(SystemExit, match=r"would replace your splat\.spz"):
        run("export", folder, "spz", "--overwrite")
    with pytest.raises(macsplat_ns.InputError, match=r"your splat\.ply, which has changed"):
        saving.check_output(folder, [], overwrite=True)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("export points.ply", r"points\.ply is damaged, or is not"),
        ("export points.ply video", "video needs a result's folder"),
        ("export . video --video-size 0 9", "from 16 to"),
        ("view absent.ply", r"absent\.ply: No such file"),
        ("view . --port 70000", "from 0 to 65535"),
    ],
)
def test_mistakes_are_named(folder, monkeypatch, command, message):
    monkeypatch.chdir(folder)
    with pytest.raises(SystemExit, match=message):
        run(*command.split())


def test_a_million_gaussians_make_a_page_of_25_mb_at_most(tmp_path):
    """A fifth of them, in a cloud whose colours, shapes and places are all noise, which is the worst case."""
    write_ply(tmp_path / "cloud.ply", needles(200_000, degree=0, size=0.3))
    run("export", tmp_path / "cloud.ply")
    assert (tmp_path / "cloud.html").stat().st_size < 25e6 / 5


@pytest.mark.filterwarnings("ignore:To copy construct")
def test_a_path_of_nerfstudios_viewer_is_rendered_with_its_crop(tmp_path):
    folder, camera = write_result(tmp_path / "result"), cameras_around()[0]
    crop = {"crop_center": [0.2, 0, -0.1], "crop_scale": [2.0, 0.5, 1.0], "crop_rot": [0.3, -0.8, 1.1]}
    fov = float(2 * torch.atan(HEIGHT / 2 / camera.focal[1]).rad2deg())
    path = {
        "camera_path": [{"camera_to_world": swap_opengl_axes(camera.world_from_camera).flatten().tolist(), "fov": fov}],
        "crop": crop | {"crop_bg_color": {"r": 38, "g": 42, "b": 255}},
    }
    (tmp_path / "path.json").write_text(json.dumps(path | {"render_height": HEIGHT, "render_width": WIDTH}))
    run("render", folder, "--cameras", tmp_path / "path.json", "--output", tmp_path / "out")
    theirs, gaussians = get_crop_from_json(path), read_ply(folder / "splat.ply")
    true = render(gaussians[theirs.obb.within(gaussians.means)], camera, theirs.background_color).colour.clamp(0, 1)
    assert np.abs(np.asarray(Image.open(tmp_path / "out/00000.png")) / 255 - true.numpy()).max() < 0.01


def test_other_writers_headers_are_read(tmp_path):
    write_ply(path := tmp_path / "splat.ply", gaussians := replace(needles(7), opacities=torch.full((7,), 0.5)))
    header, body = path.read_bytes().split(b"end_header\n")
    header = header.replace(b"element", b"comment Vertical Axis: z\nelement").replace(b"float x", b"float32 x")
    header += b"element intrinsic 1\nproperty uint focal\nend_header\n"
    path.write_bytes(header.replace(b"\n", b"\r\n") + body + bytes(4))
    torch.testing.assert_close(read_ply(path).tensors(), gaussians.tensors())
    assert read_rows(path)[1] == ["Vertical Axis: z"]


def test_export_does_not_need_the_images(folder):
    expected_cameras = macsplat_ns.load(folder).cameras
    shutil.rmtree(folder / "images")
    run("export", folder, "video", "depth", "colmap", "--video-size", 64, 48)
    assert video_size(folder) == (64, 48)
    assert np.load(folder / "depth/private_2.npy").shape == (HEIGHT, WIDTH)
    assert b"private_2.png" in (folder / "sparse/0/images.bin").read_bytes()
    reconstruction = macsplat_ns.load(folder)
    for camera, expected in zip(reconstruction.cameras, expected_cameras, strict=True):
        torch.testing.assert_close(camera.world_from_camera, expected.world_from_camera)
        torch.testing.assert_close(camera.intrinsics, expected.intrinsics)
    with pytest.raises(macsplat_ns.InputError, match=r"images/private_0\.png does not exist"):
        reconstruction.save(folder.with_name("copy"))


@pytest.mark.parametrize("export_format", ["html", "spz", "depth", "sog"])
def test_export_advises_no_output_flag(folder, monkeypatch, export_format):
    for name in ("splat.spz", "depth"):
        (folder / name).write_text("user data")
    if export_format == "sog":
        monkeypatch.setattr("os.access", lambda *_: False)
    with pytest.raises(SystemExit, match="copy of the splat in another directory") as error:
        run("export", folder, export_format)
    assert "--output" not in str(error.value)


@pytest.mark.parametrize("field", ["x", "scale_1", "opacity"])
@pytest.mark.parametrize("export_format", ["spz", "sog", "html", "colmap"])
def test_splat_with_nan_in_every_row_is_refused(tmp_path, export_format, field):
    splat_path = write_result(tmp_path, needles(20)) / "splat.ply"
    rows, _ = read_rows(splat_path)
    rows[field] = np.nan
    splat_path.write_bytes(encode_rows(rows))
    with pytest.raises(SystemExit, match=r"splat\.ply has no valid Gaussians: each of its 20"):
        run("export", tmp_path, export_format)


def test_colmap_export_skips_a_nan_gaussian(tmp_path):
    splat_path = write_result(tmp_path, needles(21)) / "splat.ply"
    rows, _ = read_rows(splat_path)
    rows["opacity"][0] = np.nan
    splat_path.write_bytes(encode_rows(rows))
    run("export", tmp_path, "colmap")
    assert np.fromfile(tmp_path / "sparse/0/points3D.bin", "<u8", 1) == 11  # those of median opacity or more


def write_camera_path(path, **overrides):
    frame = {"camera_to_world": np.eye(4).ravel().tolist(), "fov": overrides.pop("fov", 50)}
    path.write_text(json.dumps({"render_width": 64, "render_height": 16, "camera_path": [frame]} | overrides))
    return path


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"render_width": 20_000}, "20000 x 16, and a video's limit is 16384 px"),
        ({"render_height": 16_385}, "64 x 16385, and a video's limit is 16384 px"),
        ({"fps": 1e12}, '"fps" must be a positive number up to 1000'),
        ({"fps": -30}, '"fps" must be a positive number'),
        ({"fov": 400}, '"fov" must be between 0 and 180'),
        ({"camera_path": []}, '"camera_path" is empty'),
    ],
)
def test_invalid_camera_path_is_refused(tmp_path, overrides, message):
    write_ply(tmp_path / "scene.ply", needles(5))
    camera_path = write_camera_path(tmp_path / "path.json", **overrides)
    with pytest.raises(SystemExit, match=rf"path\.json .*{message}"):
        run("render", tmp_path / "scene.ply", "--cameras", camera_path, "--output", tmp_path / "out", "--video")


def test_camera_path_at_the_limits_is_rendered(tmp_path):
    write_ply(tmp_path / "scene.ply", needles(5))
    camera_path = write_camera_path(tmp_path / "path.json", render_width=16_384, fps=1000)
    run("render", tmp_path / "scene.ply", "--cameras", camera_path, "--output", tmp_path / "out", "--video")
    assert video_size(tmp_path / "out") == (16_384, 16)


def test_sigterm_interrupts_sog_conversion(tmp_path):
    """The converter is a stub that, like gaussforge, runs no signal handler until it returns."""
    stub_directory = tmp_path / "stubs"
    stub_directory.mkdir()
    (stub_directory / "gaussforge.py").write_text(f"""
import os, signal, time
class GaussForge:
    def convert(self, *_):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        if os.getpid() == int(os.environ["COMMAND_PID"]):
            signal.raise_signal(signal.SIGTERM)
        else:
            os.kill(int(os.environ["COMMAND_PID"]), signal.SIGTERM)
        time.sleep(5)
        open({str(tmp_path / "converted")!r}, "w").close()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
""")
    write_ply(tmp_path / "scene.ply", needles(5))
    program = f"""
import os, sys
os.environ.update(COMMAND_PID=str(os.getpid()), PYTHONPATH={str(stub_directory)!r})
sys.path.insert(0, os.environ["PYTHONPATH"])
from macsplat_ns.cli import main
main(["export", {str(tmp_path / "scene.ply")!r}, "sog"])
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 128 + signal.SIGTERM
    assert {path.name for path in tmp_path.iterdir()} == {"scene.ply", "stubs"}
