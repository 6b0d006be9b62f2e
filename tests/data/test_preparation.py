import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from macsplat_ns.cli import main
from macsplat_ns.data import preparation, sources
from macsplat_ns.data.cache import cached
from macsplat_ns.data.datasets import Splits, read_splits
from macsplat_ns.data.loading import load_view
from macsplat_ns.data.preparation import prepare_scene
from macsplat_ns.data.readers.layouts import read_scene
from macsplat_ns.data.sampling import Sampler, load_sample
from macsplat_ns.data.sources import SceneSource


@pytest.fixture
def room(download, tmp_path):
    return shutil.copytree(download / "data/room_000", tmp_path / "room")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_cached_scene_is_the_scene(download):
    scene, original = SceneSource(download / "data/room_000").scene, read_scene(download / "data/room_000")
    assert scene == original and scene.frames[-2:] == original.frames[-2:]
    assert torch.equal(scene.frames[3].camera.world_from_camera, original.frames[3].camera.world_from_camera)


def test_a_download_gives_samples_unprepared_and_is_only_read(room):
    before = contents(room)
    selection = Sampler(read_splits(room)).training(0, 0)
    for size in (32, 96):  # a larger view is never made from a smaller one
        truth = load_view(selection.context[0], (size, size))
        made, stored, exact = (load_sample(replace(selection, exact=e), size).context[0] for e in (False, False, True))
        assert torch.equal(made.image, stored.image) and 0 < (stored.image - truth.image).abs().mean() < 0.015
        assert torch.equal(exact.image, truth.image) and torch.equal(stored.valid, truth.valid)
        assert (stored.depth - truth.depth).abs().max() < 0.00051
    assert contents(room) == before


def test_preparation_resumes_and_repeats_nothing(room, monkeypatch):
    prepare_scene(source := SceneSource(room), 32)
    whole = contents(cache := source.scene.cache)
    views = sorted(cache.glob("views-32/*"))
    views[0].rename(views[0].with_name(".unfinished.npz"))
    (overlap := next(cache.rglob("overlap.npz"))).write_bytes(whole[overlap][:100])
    next(cache.rglob("candidates-*.npz")).unlink()
    sources._open_overlap.cache_clear()
    prepare_scene(SceneSource(room), 32)
    assert len(views) == 8 and contents(cache) == whole
    monkeypatch.setattr(sources, "measure_overlap", None)
    monkeypatch.setattr(preparation, "load_view", None)
    sources._open_overlap.cache_clear()
    assert SceneSource(room).overlap.seen.shape == (8, 8) and prepare_scene(SceneSource(room), 32).usable_frames == 8


def test_changed_sources_are_noticed(room, make_row):
    prepare_scene(source := SceneSource(room), 32)
    Image.new("RGB", (128, 96)).save((frame := source.scene.frames[0]).image_path)
    assert preparation.load_square(source.scene, frame, 32, exact=False).image.max() == 0
    prepare_scene(source, 32)
    assert len(list(source.scene.cache.glob("views-32/*"))) == 8

    row = make_row("row", 2)
    assert SceneSource(row).overlap.seen[0, 1] == 0.875
    Image.fromarray(np.full((20, 20), 500, np.uint16)).save(row / "depth0.png")
    assert SceneSource(row).overlap.seen[0, 1] == 0


def test_only_one_worker_makes_an_entry(tmp_path):
    makers = []

    def make():
        makers.append(time.sleep(0.05))
        return {"count": np.array(len(makers))}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: cached(tmp_path / "entry.npz", make)["count"], range(4))) == [1] * 4


def test_a_nearly_full_disk_stops_storing_but_not_training(room, monkeypatch):
    monkeypatch.setattr(preparation, "RESERVE_GIGABYTES", 10**9)
    scene = (source := SceneSource(room)).scene
    assert preparation.load_square(scene, scene.frames[0], 32, exact=False).depth.max() > 1
    with pytest.raises(OSError, match="MACSPLAT_CACHE"):
        prepare_scene(source, 32)
    assert not list(scene.cache.glob("views-32/*"))


def test_bad_scenes_and_frames_stop_nothing(room, make_row, tmp_path, capsys, caplog):
    (make_row("garbled", 4) / "transforms.json").write_text("{")
    mesh = shutil.copytree(room, tmp_path / "cut") / "scans/mesh_aligned_0.05.ply"
    mesh.write_bytes(mesh.read_bytes()[:5000])
    (photo := read_scene(room).frames[0].image_path).write_text("not a photo")
    main(["prepare", "--data", str(tmp_path), "--image-size", "32"])
    said = capsys.readouterr().out
    assert "Prepared 1 of 3 scenes" in said and "Skipped 2: cut, garbled" in said
    assert str(mesh) in said and str(photo) in said and "Frames that cannot be read: 1" in said

    everything = tuple(SceneSource(path) for path in sorted(tmp_path.iterdir()))
    sampler = Sampler(Splits(everything, everything))
    assert {sampler.training(0, index).scene.name for index in range(10)} == {"room"}
    assert caplog.text.count("Skipping") == 2 and "(2 of 3 scenes so far)" in caplog.text
    assert {each.scene.name for each in sampler.evaluation(4)} == {"room"} and sampler.previews("cut") == []
    assert [source.name for source in read_splits(tmp_path).training] == ["room"]


@pytest.mark.parametrize("kind", ["stored", "too small to store"])
def test_scenes_whose_photos_cannot_be_read_are_not_prepared(kind, room, make_row, capsys):
    scene = room if kind == "stored" else make_row("row", 4)
    for frame in read_scene(scene).frames:
        frame.image_path.write_bytes(frame.image_path.read_bytes()[:-30][:1000])
    with pytest.raises(SystemExit, match=r"No scene in .* could be prepared"):
        main(["prepare", "--data", str(scene), "--image-size", "32"])
    said = capsys.readouterr().out
    assert "Prepared 0 of 1 scenes" in said and f"{read_scene(scene).frames[0].image_path} cannot be read" in said


def test_a_damaged_small_photo_is_named_and_not_counted(make_row):
    (photo := (row := make_row("row", 5)) / "images/2.png").write_text("not a photo")
    prepared = prepare_scene(SceneSource(row), 32)
    assert (prepared.frames, prepared.usable_frames) == (5, 4) and str(photo) in prepared.faults[0]
