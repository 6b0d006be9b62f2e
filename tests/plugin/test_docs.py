"""The docs' commands, examples and links. Commands run in this process, on stand-ins named as in the docs."""

import json
import re
import shlex
import shutil
import sys
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import entry_points
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import viser
from PIL import Image

from macsplat_ns.data.readers.captures import write_capture
from macsplat_ns.evaluation.study.jobs import SHIPPED
from macsplat_ns.network.settings import METHODS
from macsplat_ns.objective.settings import OBJECTIVES
from tests.plugin.tiny_runs import in_this_process, tiny_config, train

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NEEDS_GPUS = "--machine.num-devices"


def blocks(language):
    found = (re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.S | re.M) for page in PAGES)
    return [text for page in found for kind, text in page if kind == language]


def documented_commands():
    lines = (line for block in blocks("") for line in block.replace("\\\n", "").splitlines())
    commands = (tuple(shlex.split(line, comments=True)) for line in lines if line.startswith(("mac-splat ", "ns-")))
    return list(dict.fromkeys(commands))


@pytest.fixture
def workspace(stand_ins, room_selection, tmp_path, monkeypatch):
    """A folder with the docs' photos, where both methods are small and need no download but DINOv2."""
    monkeypatch.chdir(tmp_path)
    for name, frame in zip(("IMG_1027.HEIC", "IMG_1028.HEIC"), room_selection.context, strict=True):
        Image.open(frame.image_path).save(name, enc_params={"preset": "ultrafast"})
    small = tiny_config(stand_ins, tmp_path).pipeline.model
    monkeypatch.setitem(METHODS, "mac-splat", small.network)
    monkeypatch.setitem(METHODS, "mac-splat-lite", replace(METHODS["mac-splat-lite"], image_size=128))
    for method in METHODS:
        monkeypatch.setitem(OBJECTIVES, method, small.objective)
    monkeypatch.setattr("macsplat_ns.reconstruction.saving.VIDEO_FRAMES_PER_PHOTO", 1)
    monkeypatch.setattr("macsplat_ns.reconstruction.saving.VIDEO_SIZE", (36, 64))
    return small


def flags_for_speed(words, small):
    if words[0] == "ns-train":
        network = {"image-size": 48, "semantics": small.network.semantics, "semantics-size": 32, "fresh-head": True}
        network |= {"weights": small.network.weights} if words[1] == "mac-splat" else {}
        flags = {f"pipeline.model.network.{flag}": value for flag, value in network.items()}
        flags["pipeline.model.objective.lpips-network"] = "alex"
        flags["pipeline.model.objective.lpips-weights"] = small.objective.lpips_weights
        flags |= {"max-num-iterations": 1, "vis": "tensorboard"}
    else:
        flags = {
            "prepare": {"image-size": 48},
            "rooms": {"count": 1},
            "train-mender": {"pairs": 1, "steps": 1},
            "evaluate": {"samples-per-scene": 1, "image-size": 48},
            "export-samples": {"samples-per-scene": 1, "image-size": 48},
            "interpolate": {"interpolation-steps": 1},
        }.get(words[1], {})
    return [f"--{flag}={value}" for flag, value in flags.items()]


def test_every_documented_command_runs(workspace, stand_ins, rooms, room_selection, tmp_path, monkeypatch):
    for name in ("scannetpp", "dtu", "PATH"):
        Path(name).symlink_to(rooms)
    Path("configs").symlink_to(SHIPPED)
    Path("test_set_0.9_0.9.json").write_text(json.dumps([["room_002", 0, 2, 1]]))
    write_capture(Path("kitchen/camera_paths/tour.json"), room_selection.context)
    config = tiny_config(stand_ins, tmp_path / "trained", max_num_iterations=1)
    config.pipeline.datamanager.eval_samples_per_scene = 1
    train(config)
    config.get_base_dir().rename("RUN")

    # A viewer is stopped as soon as it waits for visitors. A study is planned, but its many runs are not trained.
    servers, start_server = [], viser.ViserServer
    monkeypatch.setattr(viser, "ViserServer", lambda **options: servers.append(start_server(**options)) or servers[-1])
    interrupt = Mock(side_effect=KeyboardInterrupt)
    monkeypatch.setattr("nerfstudio.scripts.viewer.run_viewer.time", SimpleNamespace(sleep=interrupt))
    monkeypatch.setattr("macsplat_ns.viewer.server.Server.serve_forever", interrupt)
    monkeypatch.setattr("macsplat_ns.cli.photos.Thread", Mock())  # which would open a browser
    monkeypatch.setattr("macsplat_ns.evaluation.study.running.run_study", lambda _, jobs, *__: f"{len(jobs)} jobs")

    commands = [words for words in documented_commands() if NEEDS_GPUS not in words]
    assert {"mac-splat", "ns-train", "ns-eval", "ns-viewer", "ns-render", "ns-export"} == {w[0] for w in commands}
    for words in commands:
        print(shlex.join(words))
        monkeypatch.setattr(sys, "argv", [*words, *flags_for_speed(words, workspace)])
        with in_this_process(), suppress(KeyboardInterrupt):
            entry_points(group="console_scripts")[words[0]].load()()
        for flag, value in pairwise(words):
            if re.fullmatch(r"--(render-)?output(-dir|-path)?", flag):
                assert Path(value).is_file() or any(Path(value).iterdir())
        while servers:
            assert servers[-1].get_host() == "127.0.0.1"
            servers.pop().stop()


def test_the_python_examples_run(workspace):
    for folder in ("kitchen-photos", "garden-photos"):
        Path(folder).mkdir()
        for photo in Path().glob("*.HEIC"):
            shutil.copy(photo, folder)
    exec("\n".join(blocks("python")), names := {})
    assert names["colour"].shape == (480, 640, 3) and Path("kitchen/splat.spz").exists()
    assert Path("splats/garden-photos/splat.ply").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_source_files_exist(page):
    text = page.read_text("utf-8")
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (name or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in (re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings)
    for name in re.findall(r"`([\w/]+\.py)`", text):
        assert (ROOT / "macsplat_ns" / name).exists()
