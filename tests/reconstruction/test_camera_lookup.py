"""Matching photos to the frames of a camera file."""

import os
from unittest.mock import Mock

import pytest
import torch
from PIL import Image

from macsplat_ns.data.readers.captures import write_capture
from macsplat_ns.data.scenes import Frame
from macsplat_ns.errors import InputError
from macsplat_ns.geometry.cameras import Camera, pinhole
from macsplat_ns.reconstruction import sources


def write_frames(directory, names):
    """Write a camera file in which frame n is at x = n."""
    frames = []
    for index, name in enumerate(names):
        (directory / name).parent.mkdir(exist_ok=True)
        Image.new("L", (32, 32)).save(directory / name)
        world_from_camera = torch.eye(4)
        world_from_camera[0, 3] = index
        frames.append(Frame(directory / name, Camera(world_from_camera, pinhole(32.0, 32.0, 16.0, 16.0), (32, 32))))
    write_capture(directory / "transforms.json", frames)


def test_too_many_photos_are_refused_after_a_linear_number_of_stat_calls(tmp_path, monkeypatch):
    photo_count = 120
    write_frames(tmp_path, [f"images/{index}.png" for index in range(photo_count)])
    monkeypatch.setattr(sources, "MAX_PHOTOS", 100)
    monkeypatch.setattr(os, "stat", stat := Mock(wraps=os.stat))
    with pytest.raises(InputError, match="There are 120 photos, and the limit is 100"):
        sources.find_sources(tmp_path / "images", cameras=tmp_path)
    assert photo_count <= stat.call_count < 20 * photo_count


def test_a_photo_matches_its_own_file_or_else_a_unique_stem(tmp_path):
    write_frames(tmp_path, ["left/a.png", "right/a.png", "left/b.png"])
    (tmp_path / "link.png").symlink_to(tmp_path / "right/a.png")
    (tmp_path / "B.jpg").touch()
    (tmp_path / "a.jpg").touch()
    paths = [tmp_path / name for name in ("link.png", "B.jpg", "a.jpg", "left/a.png")]
    matched, unlisted = sources.find_sources(paths, cameras=tmp_path)
    assert [source.frame.camera.position[0] for source in matched] == [1, 2, 0]
    assert list(unlisted) == [str(tmp_path / "a.jpg")]
