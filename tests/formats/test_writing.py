import errno
import hashlib
import json
import os
from pathlib import Path

import pytest

from macsplat_ns.errors import InputError
from macsplat_ns.formats.writing import Output, replacing, written_files


def write(folder, files, overwrite=False, owner="reconstruct"):
    with Output(folder, owner, overwrite).staged() as new:
        for name, text in files.items():
            (new / name).parent.mkdir(exist_ok=True)
            (new / name).write_text(text)


def contents(folder):
    """Folders count too, so that one left behind is seen."""
    paths = (path for path in folder.rglob("*") if not path.match(".mac-splat*.json"))
    return {path.relative_to(folder).as_posix(): path.is_file() and path.read_text() for path in paths}


def test_overwriting_replaces_the_earlier_result_and_nothing_else(tmp_path):
    write(tmp_path, {"splat.ply": "1", "depth/a.npy": "1", "images/a.jpg": "1", "images/b.jpg": "1"})
    for name in ("notes.txt", "images/b.jpg"):
        (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=r"splat\.ply already exists"):
        write(tmp_path, {"splat.ply": "2"})
    write(tmp_path, {"splat.ply": "2"}, overwrite=True)
    assert contents(tmp_path) == {"splat.ply": "2", "notes.txt": "mine", "images": False, "images/b.jpg": "mine"}


def test_a_users_file_is_not_replaced_even_on_request(tmp_path):
    (tmp_path / "transforms.json").write_text("mine")
    with pytest.raises(InputError, match=r"would replace your transforms\.json"):
        write(tmp_path, {"splat.ply": "1", "transforms.json": "1"}, overwrite=True)
    assert contents(tmp_path) == {"transforms.json": "mine"}


def test_a_failure_while_writing_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), Output(tmp_path / "new/result", "render").staged() as new:
        (new / "splat.ply").write_text("half")
        raise KeyboardInterrupt
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("moves", range(1, 6))
def test_ctrl_c_after_any_move_brings_the_earlier_result_back(tmp_path, monkeypatch, moves):
    write(tmp_path, {"a.ply": "1"})
    rename, done = Path.rename, []

    def interrupted(source, target):
        done.append(rename(source, target))
        if len(done) == moves:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path, {"a.ply": "2", "depth/a.npy": "2"}, overwrite=True)
    assert contents(tmp_path) == {"a.ply": "1"} and written_files(tmp_path) == {"a.ply"}


def test_a_file_where_a_folder_must_go_is_refused_before_the_work(tmp_path):
    (tmp_path / "images").write_text("mine")
    with pytest.raises(InputError, match="images is not a folder"):
        Output(tmp_path, "reconstruct").check(patterns=["images/*.jpg"])


def test_commands_that_share_a_folder_keep_to_their_own_files(tmp_path):
    write(tmp_path, {"splat.ply": "1", "flight.mp4": "1"})
    write(tmp_path, {"00000.png": "2"}, overwrite=True, owner="render")
    with pytest.raises(InputError, match=r"would replace your flight\.mp4"):
        write(tmp_path, {"flight.mp4": "2"}, overwrite=True, owner="render")
    assert written_files(tmp_path) == {"splat.ply", "flight.mp4", "00000.png"}


@pytest.mark.parametrize(
    ("name", "owner", "other"), [("splat.ply", "reconstruct", "render"), ("00000.png", "render", "reconstruct")]
)
def test_a_result_of_version_0_1_is_replaced_by_its_own_command_alone(tmp_path, name, owner, other):
    (tmp_path / name).write_text("0")
    (tmp_path / ".mac-splat.json").write_text(json.dumps({name: hashlib.sha256(b"0").hexdigest()}))
    write(tmp_path, {"other": "1"}, overwrite=True, owner=other)
    assert written_files(tmp_path) == {name, "other"}
    write(tmp_path, {name: "2"}, overwrite=True, owner=owner)
    assert contents(tmp_path) == {name: "2", "other": "1"} and not (tmp_path / ".mac-splat.json").exists()


def test_a_full_disk_is_blamed_on_the_folder_that_is_full(tmp_path):
    def fill():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    output = Output(tmp_path / "out", "evaluate")
    with pytest.raises(InputError, match=f"{tmp_path}/out: No space left"), output.staged():
        fill()
    cached = replacing(tmp_path / "cache/a", tmp_path / "cache/b")
    with pytest.raises(OSError, match=f"No space left.*{tmp_path}/cache"), output.staged(), cached:
        fill()


def test_the_record_reaches_no_file_outside_its_folder(tmp_path):
    write(tmp_path / "first", {"a.ply": "1"})
    write(tmp_path / "second", {"a.ply": "1"})
    (digest,) = json.loads((record := Output(tmp_path / "second", "reconstruct").record).read_text()).values()
    record.write_text(json.dumps({"../first/a.ply": digest, str(tmp_path / "first/a.ply"): digest}))
    write(tmp_path / "second", {"b.ply": "2"}, overwrite=True)
    assert (tmp_path / "first/a.ply").exists()
