import io
import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image

from macsplat_ns.cli import main
from macsplat_ns.data.loading import load_view
from macsplat_ns.data.readers.captures import read_capture, read_colmap_project, write_capture
from macsplat_ns.geometry.cameras import baseline
from macsplat_ns.geometry.visibility import sees
from macsplat_ns.network.building import SHIPPED_WEIGHTS
from macsplat_ns.network.weights.trained import TrainedWeights
from tests.recipe import recipe_weights, write_head_counts

LITE = ("--refine", 0)  # mac-splat-lite is the default method


def run(*arguments):
    main([str(argument) for argument in arguments])


def centres(path):
    header, body = path.read_bytes().split(b"end_header\n", 1)
    return torch.tensor(np.frombuffer(body, "<f4").reshape(-1, header.count(b"property"))[:, :3])


@pytest.fixture
def photos(room_selection, tmp_path):
    write_capture(tmp_path / "photos/transforms.json", [replace(f, depth_path=None) for f in room_selection.context])
    return tmp_path / "photos"


def test_the_splat_lies_on_the_room_in_the_given_cameras_frame(photos, room_selection, tmp_path):
    run("reconstruct", photos, "--output", tmp_path / "out", *LITE)
    points = centres(tmp_path / "out/splat.ply")
    first, second = (load_view(frame, (256, 256)) for frame in room_selection.context)
    assert (sees(first.camera, first.depth, points) | sees(second.camera, second.depth, points)).float().mean() > 0.6
    for written, given in zip(read_capture(tmp_path / "out").frames, room_selection.context, strict=True):
        assert written.image_path.stem == given.image_path.stem
        assert torch.equal(written.camera.world_from_camera, given.camera.world_from_camera)
        assert torch.equal(written.camera.intrinsics, given.camera.intrinsics)


def test_results_go_beside_the_photos_and_harm_none(room_selection, tmp_path, capsys):
    mine = {
        tmp_path / f"{n} É{f.image_path.suffix}": f.image_path.read_bytes()
        for n, f in enumerate(room_selection.context)
    }
    for path, data in mine.items():
        path.write_bytes(data)
    run("reconstruct", tmp_path, "--output", tmp_path, "--export", "spz", "depth", *LITE)
    assert "from 2 photos, in arbitrary units" in capsys.readouterr().out and (tmp_path / "splat.spz").exists()
    run("reconstruct", tmp_path, "--output", tmp_path, "--baseline", 5, "--overwrite", *LITE)
    assert baseline(*(frame.camera for frame in read_capture(tmp_path).frames)) == pytest.approx(5)
    assert not (tmp_path / "splat.spz").exists() and not (tmp_path / "depth").exists()
    assert all(path.read_bytes() == data for path, data in mine.items())


def test_a_results_preview_is_not_taken_for_a_photo(room_selection, tmp_path):
    for number, frame in enumerate(room_selection.context):
        (tmp_path / f"{number}.jpg").write_bytes(frame.image_path.read_bytes())
    written = []
    for _ in range(2):
        run("reconstruct", *sorted(tmp_path.glob("*.jpg")), "--output", tmp_path, "--overwrite", *LITE)
        written.append((tmp_path / "transforms.json").read_bytes())
    assert (tmp_path / "preview.jpg").exists() and written[0] == written[1]


def test_a_result_keeps_its_units_when_it_is_reconstructed_again(room_selection, tmp_path, capsys):
    run("reconstruct", *(frame.image_path for frame in room_selection.context), "--output", tmp_path / "a", *LITE)
    run("reconstruct", tmp_path / "a", "--output", tmp_path / "b", *LITE)
    run("reconstruct", tmp_path / "a/images", "--cameras", tmp_path / "a", "--output", tmp_path / "c", *LITE)
    assert capsys.readouterr().out.count("in arbitrary units") == 3


def test_a_kill_leaves_no_copy_of_the_photos(photos, tmp_path):
    code = (
        "import os, signal, sys, macsplat_ns.cli, macsplat_ns.reconstruction.steps as steps;"
        "steps.open_network = lambda *_: (print(*os.listdir(os.environ['TMPDIR'])), signal.raise_signal(15));"
        "macsplat_ns.cli.main(sys.argv[1:])"
    )
    (temporary := tmp_path / "temporary").mkdir()
    command = [sys.executable, "-uc", code, "reconstruct", photos, "--output", tmp_path / "out"]
    ended = subprocess.run(command, env=os.environ | {"TMPDIR": str(temporary)}, capture_output=True)
    assert b"mac-splat-" in ended.stdout and not list(temporary.glob("mac-splat-*"))


def test_kernels_compile_where_no_cache_can_be_written():
    code = (
        "import numba.core.caching as caching, unittest.mock as mock, numpy as np;"
        "caching._CacheLocator.ensure_cache_path = mock.Mock(side_effect=PermissionError);"
        "from macsplat_ns.render.blending_kernels import accumulate_gradients;"
        "sums = np.empty((1, 16, 16), 'f4');"
        "accumulate_gradients(np.array([[3, 0], [3, 0]]), np.ones((2, 16), 'f4'), sums, np.zeros(1, bool));"
        "assert sums[0, 2:4, 0].tolist() == [0, 2]"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_splatt3r_file_needs_no_dino(photos, tiny_weights, tmp_path, caplog):
    run("reconstruct", photos, "--output", tmp_path / "out", "--weights", tiny_weights.splatt3r, "--refine", 0)
    assert "uses Splatt3R's published head" in caplog.text
    assert 256 * 256 < len(centres(tmp_path / "out/splat.ply")) <= 2 * 512 * 512


def test_a_run_and_its_exported_weights_give_the_same_splat(photos, tmp_path):
    trained = TrainedWeights.read(SHIPPED_WEIGHTS)
    trained = replace(trained, settings=replace(trained.settings, image_size=64))
    (tmp_path / "run/nerfstudio_models").mkdir(parents=True)
    (config := tmp_path / "run/config.yml").write_text("!!python/object/apply:builtins.exit []")
    torch.save({"pipeline": trained.to_state()}, tmp_path / "run/nerfstudio_models/step-000000009.ckpt")
    run("export-weights", "--load-config", config, "--output", tmp_path / "mine.safetensors")
    run("reconstruct", photos, "--output", tmp_path / "a", "--load-config", config, "--refine", 0)
    run("reconstruct", photos, "--output", tmp_path / "b", "--weights", tmp_path / "mine.safetensors", "--refine", 0)
    assert 32 * 64 < len(centres(tmp_path / "a/splat.ply")) <= 2.2 * 64 * 64  # with the backdrop
    assert (tmp_path / "a/splat.ply").read_bytes() == (tmp_path / "b/splat.ply").read_bytes()


def test_the_users_camera_file_is_not_replaced(photos):
    before = (photos / "transforms.json").read_bytes()
    with pytest.raises(SystemExit, match=r"would replace your transforms\.json"):
        run("reconstruct", photos, "--output", photos, "--overwrite", *LITE)
    assert (photos / "transforms.json").read_bytes() == before


@pytest.mark.parametrize(
    ("order", "message"), [([0], "At least two"), ([0, 1] * 251, "pass their camera file"), ([0, 0], "the same photo")]
)
def test_too_few_too_many_and_repeated_photos_are_refused(photos, tmp_path, order, message):
    document = json.loads((photos / "transforms.json").read_text())
    (photos / "transforms.json").write_text(json.dumps(document | {"frames": [document["frames"][i] for i in order]}))
    with pytest.raises(SystemExit, match=message):
        run("reconstruct", photos, "--output", tmp_path / "out", *LITE)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("flag", ["--weights", "--load-config"])
def test_damaged_and_missing_files_are_named(photos, tmp_path, flag):
    (tmp_path / "cut.safetensors").write_bytes(SHIPPED_WEIGHTS.read_bytes()[:500])
    for name in ("cut.safetensors", "absent.safetensors"):
        with pytest.raises(SystemExit, match=f"Error: .*{tmp_path}"):
            run("reconstruct", photos, "--output", tmp_path / "out", flag, tmp_path / name)


def test_earlier_results_are_kept(photos, tmp_path):
    (tmp_path / "splat.ply").write_text("mine")
    for flags in ([], ["--overwrite"]):
        with pytest.raises(SystemExit, match=r"would replace your splat\.ply"):
            run("reconstruct", photos, "--output", tmp_path, *flags, *LITE)
    assert (tmp_path / "splat.ply").read_text() == "mine"


@pytest.mark.parametrize(
    ("rewrite", "convention"),
    [
        (lambda matrix: matrix * [1, -1, -1, 1], "camera-to-world in OpenCV"),
        (lambda matrix: np.linalg.inv(matrix * [1, -1, -1, 1]), "world-to-camera in OpenCV"),
        (np.linalg.inv, "world-to-camera in OpenGL"),
    ],
)
def test_cameras_in_another_convention_are_refused_by_name(photos, tmp_path, rewrite, convention):
    document = json.loads((photos / "transforms.json").read_text())
    for frame in document["frames"]:
        frame["transform_matrix"] = rewrite(np.array(frame["transform_matrix"])).tolist()
    (photos / "transforms.json").write_text(json.dumps(document))
    with pytest.raises(SystemExit, match=f"seem to be {convention}"):
        run("reconstruct", photos, "--output", tmp_path / "out", *LITE)


def test_photos_with_nothing_in_common_are_refused(room_selection, tmp_path):
    Image.new("RGB", (256, 256)).save(tmp_path / "black.png")
    first, second = room_selection.context
    write_capture(tmp_path / "transforms.json", [first, replace(second, image_path=tmp_path / "black.png")])
    with pytest.raises(SystemExit, match=r"black\.png: found no surface"):
        run("reconstruct", tmp_path, "--output", tmp_path / "out", *LITE)


def test_mast3r_alone_is_refused_because_its_head_would_be_random(photos, tmp_path):
    torch.save({k: v for k, v in recipe_weights().items() if "gaussian" not in k}, tmp_path / "mast3r.pth")
    write_head_counts(tmp_path)
    with pytest.raises(SystemExit, match="without a Gaussian head"):
        run("reconstruct", photos, "--output", tmp_path / "out", "--weights", tmp_path / "mast3r.pth")


def test_errors_name_this_commands_flags(photos, tmp_path):
    with pytest.raises(SystemExit, match=r"does not exist\. --semantics takes"):
        run("reconstruct", photos, "--output", tmp_path / "out", "--semantics", tmp_path / "dino", *LITE)


@pytest.mark.parametrize(
    ("statement", "heavy"),
    [
        ("import macsplat_ns.cli", "torch"),
        ("from macsplat_ns import *; import macsplat_ns.reconstruction.saving", "nerfstudio"),
    ],
)
def test_help_imports_no_torch_and_the_api_no_nerfstudio(statement, heavy):
    code = f"import sys; {statement}; sys.exit('{heavy}' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_tilde_that_the_shell_left_means_home(photos, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "splat.ply").touch()
    with pytest.raises(SystemExit, match=rf"{tmp_path} would replace your splat\.ply"):
        run("reconstruct", "~/photos", "--output=~", *LITE)


def test_ctrl_c_ends_without_a_traceback_and_not_as_a_success(tmp_path, monkeypatch):
    monkeypatch.setattr("macsplat_ns.data.rooms.writing.furnish_room", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(SystemExit, match="130"):
        run("rooms", "--output", tmp_path / "rooms")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_kill_ends_as_cleanly_as_ctrl_c(tmp_path, monkeypatch, number):
    def kill(_):
        assert callable(signal.getsignal(number)), "the signal would end pytest"
        signal.raise_signal(number)

    monkeypatch.setattr("macsplat_ns.data.rooms.writing.furnish_room", kill)
    previous = signal.signal(number, signal.SIG_DFL)
    with pytest.raises(SystemExit, match=str(128 + number)):
        run("rooms", "--output", tmp_path / "rooms")
    assert signal.signal(number, previous) == signal.SIG_DFL and not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_that_are_not_utf8_are_exported_and_printed(room_selection, tmp_path, monkeypatch):
    name, frames = os.fsdecode(b"caf\xe9"), []
    for number, frame in enumerate(room_selection.context):
        (path := tmp_path / f"{name}{number}.jpg").write_bytes(frame.image_path.read_bytes())
        frames.append(replace(frame, image_path=path, depth_path=None, mask_path=None))
    write_capture(tmp_path / "transforms.json", frames)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "utf-8"))
    run("reconstruct", tmp_path, "--output", output := tmp_path / name, "--export", "colmap", *LITE)
    for scene in (read_capture(output), read_colmap_project(output)):
        assert [frame.image_path for frame in scene.frames] == [output / f"images/{name}{n}.jpg" for n in (0, 1)]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("rooms --output out --count 0", "at least 1"),
        ("rooms --output out --seed -1", "at least 0"),
        ("prepare --data . --image-size 100000", "from 32 to 2048"),
        ("evaluate --data . --output out --match-threshold nan", "from 0 up"),
        ("reconstruct a.jpg b.jpg --output out --baseline 1e30", "between 0.01 and 1,000,000"),
        ("reconstruct . --output out", "holds no photos"),
        ("view .", "has no splat.ply"),
    ],
)
def test_a_mistake_in_a_command_is_named(command, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        run(*command.split())
    assert not list(tmp_path.iterdir())


def test_reconstruct_starts_without_the_libraries_that_take_seconds_to_import():
    code = "import sys, macsplat_ns.reconstruction.steps, macsplat_ns.reconstruction.saving; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "torch" in loaded and not {"torch._dynamo", "torchvision", "transformers", "nerfstudio"} & set(loaded)
