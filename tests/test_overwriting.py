"""Every command that writes keeps to the rule of formats/writing.py."""

import errno
import shutil
from dataclasses import replace
from unittest.mock import Mock

import pytest
from PIL import Image

import macsplat_ns
from macsplat_ns.cli import main


def run(command):
    main(command.split())


@pytest.fixture(scope="module")
def saved(room_selection, tmp_path_factory):
    network = macsplat_ns.open_network("mac-splat-lite")
    network.settings = replace(network.settings, image_size=64)
    photos, cameras = zip(*((frame.image_path, frame.camera) for frame in room_selection.context), strict=True)
    folder = tmp_path_factory.mktemp("saved")
    macsplat_ns.reconstruct(photos, model=network, cameras=cameras, refine=0).save(folder, ["spz"])
    return folder


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("reconstruct a.jpg b.jpg --output out --overwrite", "splat.ply"),
        ("reconstruct a.jpg b.jpg --output out --overwrite --export video", "flight.mp4"),
        ("evaluate --data absent --output out --overwrite", "report.html"),
        ("evaluate --data absent --output out --overwrite --save-ply", "splats/0000.ply"),
        ("study paper --data . --output out", "paper.md"),
        ("study paper --data . --output out --overwrite", "paper.json"),
        ("export-weights --load-config absent --output out/a[1].safetensors --overwrite", "a[1].safetensors"),
    ],
)
def test_a_users_file_is_refused_by_name_before_the_work(tmp_path, command, name):
    (mine := tmp_path / "out" / name).parent.mkdir(parents=True)
    mine.write_text("{}")
    with pytest.raises(SystemExit) as refusal:
        run(command)
    assert f"would replace your {name}," in str(refusal.value) and mine.read_text() == "{}"


@pytest.mark.parametrize("name", ["images/a.jpg", "images/b.png", "images/a.png", "images/c.jpg", "masks/a.png"])
def test_only_a_picture_that_a_copy_would_replace_is_refused(tmp_path, monkeypatch, name):
    for photo in ("a.jpg", "b.tif"):
        Image.effect_noise((32, 32), 50).save(photo)
    (mine := tmp_path / "out" / name).parent.mkdir(parents=True)
    mine.write_text("mine")
    monkeypatch.setattr(macsplat_ns, "reconstruct", Mock(side_effect=SystemExit("the work began")))
    collides = name in ("images/a.jpg", "images/b.png")
    with pytest.raises(SystemExit, match=f"would replace your {name}," if collides else "the work began"):
        run("reconstruct a.jpg b.tif --output out --overwrite")


@pytest.mark.parametrize("name", ["splat.ply", "splat.spz"])
def test_an_edited_splat_is_refused_before_the_work(saved, tmp_path, monkeypatch, name):
    (shutil.copytree(saved, tmp_path / "out") / name).write_text("cleaned up")
    monkeypatch.setattr(macsplat_ns, "reconstruct", Mock(side_effect=AssertionError("the work began")))
    with pytest.raises(SystemExit, match=f"your {name}, which has changed"):
        run("reconstruct a.jpg b.jpg --output out --overwrite --export spz")


def test_rendering_deletes_nothing_of_a_reconstruction(saved, tmp_path):
    folder = shutil.copytree(saved, tmp_path / "out")
    (folder / "splat.ply").rename(folder / "kitchen.ply")
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    run(f"render {saved} --cameras {saved}/transforms.json --output out --overwrite")
    assert (folder / "00001.png").exists() and all(path.read_bytes() == data for path, data in before.items())


def test_a_full_disk_is_named_by_its_folder(saved, tmp_path, monkeypatch):
    monkeypatch.setattr("PIL.Image.Image.save", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    with pytest.raises(SystemExit, match="Cannot write in renders: No space left"):
        run(f"render {saved} --cameras {saved}/transforms.json --output renders")
    assert not list(tmp_path.iterdir())
