import shutil

import pytest

from macsplat_ns.data.datasets import read_splits
from macsplat_ns.data.sampling import Sampler
from macsplat_ns.errors import InputError


def names(sources):
    return [source.name for source in sources]


def test_split_files_are_followed_without_reading_scenes(tmp_path, caplog):
    for name in ("007", "1e5", "unlisted", "val"):
        (tmp_path / "data" / name / "dslr").mkdir(parents=True)
    (tmp_path / "splits").mkdir()
    (tmp_path / "splits/nvs_sem_train.txt").write_bytes(b"\xef\xbb\xbf007\r\n\r\nabsent\r\n1e5 \r\nval")
    (tmp_path / "splits/nvs_sem_val.txt").write_text("val\n")
    splits = read_splits(tmp_path)
    assert (names(splits.training), names(splits.held_out)) == (["007", "1e5"], ["val"])
    assert "1 of the 4 scenes" in caplog.text and "absent" in caplog.text


def test_one_linked_scene_in_five_is_held_out(make_row, tmp_path):
    scene = make_row("original", 4)
    (tmp_path / "all").mkdir()
    for name in "abcdefghij":
        (tmp_path / "all" / name).symlink_to(scene)
    splits = read_splits(tmp_path / "all")
    assert (names(splits.training), names(splits.held_out)) == (list("abcefghi"), list("dj"))


@pytest.mark.parametrize("usable", ["ab", "bc", "cd", "de", "ae"])
def test_both_sides_get_a_scene_that_gives_samples(make_row, tmp_path, usable):
    for name in "abcde":
        make_row(name, 3 if name in usable else 2)
    sampler = Sampler(read_splits(tmp_path))
    assert {sampler.training(0, 0).scene.name, sampler.evaluation(1)[0].scene.name} == set(usable)


def test_a_folder_with_one_usable_scene_holds_out_frames(rooms, make_row, tmp_path, caplog):
    shutil.copytree(rooms / "data/room_000", tmp_path / "room")
    make_row("stereo", 2)
    splits = read_splits(tmp_path)
    assert (names(splits.training), names(splits.held_out), splits.held_out_frames) == (["room"], ["room"], (4,))
    assert "stereo" in caplog.text


def test_what_cannot_be_split_says_why(make_row, tmp_path):
    with pytest.raises(InputError, match=r"Looked for.*transforms\.json.*dslr/"):
        read_splits(tmp_path)
    with pytest.raises(InputError, match="does not exist"):
        read_splits(tmp_path / "typo")
    with pytest.raises(InputError, match="at least four photos"):
        read_splits(make_row("small", 3))
