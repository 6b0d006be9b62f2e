"""RealEstate10K, ACID and DL3DV: their layouts, and their way of choosing samples."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from macsplat_ns.cli import main
from macsplat_ns.data.cache import cache_root
from macsplat_ns.data.datasets import find_scenes, read_splits
from macsplat_ns.data.loading import load_view
from macsplat_ns.data.readers.layouts import read_scene
from macsplat_ns.data.sampling import Sampler, load_sample
from macsplat_ns.errors import InputError
from tests.videos import video_entry, write_video_chunks


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    return write_video_chunks(tmp_path_factory.mktemp("re10k"), train=["a", "b", "c"], test=["d"])


def numbers(frames):
    return [frame.number for frame in frames]


def assert_same_cameras(frames, originals, size):
    for frame, original in zip(frames, originals, strict=True):
        expected = original.camera.resized(size)
        assert frame.camera.size == size
        torch.testing.assert_close(frame.camera.world_from_camera, expected.world_from_camera, atol=2e-5, rtol=0)
        torch.testing.assert_close(frame.camera.intrinsics, expected.intrinsics, atol=1e-3, rtol=0)


def test_a_real_scene_as_chunks_has_its_own_cameras_and_photos(test_data, tmp_path):
    originals = read_scene(test_data / "data/test/strecha_fountain").frames
    (height, width), rows = originals[0].camera.size, []
    for frame in originals:
        fx, fy, cx, cy = frame.camera.pinhole_numbers()
        camera_from_world = np.linalg.inv(frame.camera.world_from_camera.numpy())
        rows.append([fx / width, fy / height, cx / width, cy / height, 0, 0, *camera_from_world[:3].ravel().tolist()])
    images = [torch.frombuffer(bytearray(frame.image_path.read_bytes()), dtype=torch.uint8) for frame in originals]
    entry = {
        "key": "f",
        "timestamps": 33_366 * torch.arange(len(rows)),
        "cameras": torch.tensor(rows),
        "images": images,
    }
    torch.save([video_entry("before"), entry], tmp_path / "000000.torch")
    frames = find_scenes(tmp_path).sources[1].scene.frames
    assert_same_cameras(frames, originals, (height, width))
    assert load_view(frames[7], (64, 64)).image.equal(load_view(originals[7], (64, 64)).image)


@pytest.mark.parametrize(("place", "photos"), [("1K/{}", "images_4"), ("{}/nerfstudio", "images_8")])
def test_a_real_scene_as_dl3dv_has_its_own_cameras(test_data, tmp_path, place, photos):
    original = test_data / "data/test/strecha_fountain"
    originals, folder = read_scene(original).frames, tmp_path / place.format("3f" * 32)
    (folder / photos).mkdir(parents=True)
    shutil.copy(original / "transforms.json", folder)
    for frame in originals:
        (small := Image.open(frame.image_path).reduce(int(photos[-1]))).save(folder / photos / frame.image_path.name)
    (source,) = find_scenes(tmp_path).sources
    assert (source.name, source.scene.dataset) == ("3f" * 32, "dl3dv")
    assert_same_cameras(source.scene.frames, originals, (small.height, small.width))
    assert load_view(source.scene.frames[0], (32, 32)).valid.all()
    (folder / photos / originals[3].image_path.name).unlink()
    with pytest.raises(InputError, match=f"lacks {originals[3].image_path.name}"):
        read_scene(source.path)


def test_train_and_test_folders_are_the_split_and_no_photo_is_unpacked(videos):
    splits = read_splits(videos)
    assert [[source.name for source in part] for part in (splits.training, splits.held_out)] == [["a", "b", "c"], ["d"]]
    selection = Sampler(splits).training(0, 0)
    sample = load_sample(selection, 32)
    shades = [255 * view.image.mean().item() for view in (*sample.context, *sample.targets)]
    assert shades == pytest.approx([4 * number for number in numbers((*selection.context, *selection.targets))], abs=1)
    assert selection.scene.cache.is_relative_to(cache_root())
    assert {path.name for path in selection.scene.cache.rglob("*.*") if path.suffix != ".lock"} == {"frames.npz"}


@pytest.mark.parametrize(("progress", "distance"), [(0.0, 25), (0.25, 35), (0.9, 45)])
def test_training_pairs_grow_apart_with_the_other_views_between_them(videos, progress, distance):
    sampler = Sampler(read_splits(videos), context_count=3)
    for index in range(10):
        selection = sampler.training(0, index, progress)
        first, second, *others = numbers((*selection.context, *selection.targets))
        assert abs(first - second) == distance and len(set(others)) == 4
        assert all(min(first, second) < number < max(first, second) for number in others)


def test_a_wide_lens_is_skipped_and_a_short_video_gives_its_ends(tmp_path):
    write_video_chunks(tmp_path, train=["a"], test=["d"])
    torch.save([video_entry("wide", focal=0.4), video_entry("short", frames=9)], tmp_path / "train/000000.torch")
    (tmp_path / "train/index.json").unlink()
    sampler = Sampler(read_splits(tmp_path))
    assert all(sorted(numbers(sampler.training(0, index).context)) == [0, 8] for index in range(10))
    assert "103 degrees wide" in sampler.skipped["wide", False]


def test_an_index_in_the_root_says_what_is_held_out(tmp_path):
    write_video_chunks(tmp_path, train=["a", "b", "c"], test=[])
    (tmp_path / "evaluation_index_mine.json").write_text(json.dumps({"b": None, "c": {"context": [], "target": []}}))
    assert [source.name for source in read_splits(tmp_path).training] == ["a"]


def test_a_chunk_with_too_few_cameras_is_named(tmp_path):
    torch.save([video_entry("a") | {"cameras": torch.zeros(3, 18)}], tmp_path / "000000.torch")
    with pytest.raises(InputError, match=r"000000\.torch must list scenes.*a does not"):
        find_scenes(tmp_path)


@pytest.mark.parametrize(
    ("tasks", "shares"), [((2, 4), [["d", "b"], ["a", "c"]]), ((1, 2, 5), [["d", "a", "b", "c"]] * 3)]
)
def test_the_jobs_of_an_array_share_the_preparation(videos, tasks, shares, monkeypatch, capsys):
    for task, share in zip(tasks, shares, strict=True):
        told = {"ID": task, "MIN": tasks[0], "MAX": tasks[-1], "COUNT": len(tasks), "STEP": tasks[1] - tasks[0]}
        for name, value in told.items():
            monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
        main(["prepare", "--data", str(videos), "--image-size", "32"])
        assert [line.split()[1] for line in capsys.readouterr().out.splitlines() if line.startswith("[")] == share
