import struct

import av
import cv2
import numpy as np
import pytest
from PIL import Image
from rich.progress import Progress

from macsplat_ns.errors import InputError
from macsplat_ns.formats import video
from macsplat_ns.formats.video import write_video
from macsplat_ns.reconstruction import sources
from macsplat_ns.reconstruction.capture import read_photos
from macsplat_ns.reconstruction.sources import find_sources

FAR, NEAR = (
    cv2.resize(each, (600, 60)) for each in np.random.default_rng(0).integers(0, 256, (2, 10, 100, 3), np.uint8)
)


def seen_from(place, blur=1):
    """A wall above a nearer one, which passes three times as fast."""
    picture = np.vstack([FAR[:, place : place + 160], NEAR[:, 3 * place : 3 * place + 160]])
    return Image.fromarray(cv2.blur(picture, (blur, blur)))


def milliseconds(found):
    return [int(source.stem[-8:-2]) for source in found]


def pictures(found, folder):
    return [photo.picture for photo in read_photos(found, 0, folder, Progress(disable=True))]


@pytest.fixture
def room_for_twelve(monkeypatch):
    monkeypatch.setattr(sources, "MAX_PHOTOS", 12)


def test_key_frames_are_sharp_and_follow_the_motion_not_the_clock(tmp_path, room_for_twelve):
    walk = [seen_from(place, blur=1 if place % 3 == 0 else 3) for place in range(61)]
    write_video(tmp_path / "a.mp4", [seen_from(0)] * 40 + walk, rate=10)
    places = [max(time // 100 - 40, 0) for time in milliseconds(find_sources(tmp_path / "a.mp4")[0])]
    assert len(places) == 12 and all(place % 3 == 0 for place in places)
    assert places[0] == 0 and places[-1] == 60 and 0 < np.diff(places).min() <= np.diff(places).max() <= 9


def test_a_long_walk_gets_as_many_frames_as_it_needs_and_each_is_the_right_one(tmp_path, monkeypatch):
    monkeypatch.setattr(video, "MANY_FRAMES", 100)
    write_video(tmp_path / "a.mp4", [seen_from(place) for place in range(140)])
    found, _ = find_sources(tmp_path / "a.mp4")
    places = [round(0.03 * time) for time in milliseconds(found)]
    assert len(places) > 24 and np.diff(places).max() <= 8
    for place, picture in zip(places, pictures(found, tmp_path), strict=True):
        errors = [np.abs(np.asarray(picture, int) - seen_from(near)).mean() for near in (place, place + 1)]
        assert errors[0] < errors[1] / 2


def test_a_subject_that_turns_before_a_tripod_gives_key_frames(tmp_path):
    wall = Image.fromarray(cv2.resize(np.random.default_rng(1).integers(0, 256, (40, 60, 3), np.uint8), (480, 320)))
    frames = [wall.copy() for _ in range(30)]
    for place, frame in enumerate(frames):
        frame.paste(seen_from(place), (160, 100))
    write_video(tmp_path / "a.mp4", frames)
    assert len(find_sources(tmp_path / "a.mp4")[0]) >= 4


def test_photos_beside_a_video_leave_it_less_room(tmp_path, room_for_twelve):
    write_video(tmp_path / "walk.mov", [seen_from(2 * place) for place in range(12)])
    for number in range(9):
        (tmp_path / f"{number}.jpg").touch()
    assert [source.stem[:4] for source in find_sources(tmp_path)[0]] == [*"012345678", *["walk"] * 3]
    for number in range(9, 12):
        (tmp_path / f"{number}.jpg").touch()
    assert "no room" in find_sources(tmp_path)[1][str(tmp_path / "walk.mov")]


def test_an_upright_video_that_is_stored_sideways_is_turned(tmp_path):
    write_video(path := tmp_path / "a.mov", [seen_from(2 * place) for place in range(4)])
    data = path.read_bytes()
    matrix = data.index(b"tkhd") + 44
    clockwise = struct.pack(">5i", 0, 1 << 16, 0, -1 << 16, 0)  # as a phone that is held upright writes it
    path.write_bytes(data[:matrix] + clockwise + data[matrix + 20 :])
    first = find_sources(path)[0][0]
    truth = np.rot90(np.asarray(seen_from(2 * round(milliseconds([first])[0] * 0.03))), -1)
    assert np.abs(np.asarray(pictures([first], tmp_path)[0], int) - truth).mean() < 12


def test_hdr_hevc_with_an_uneven_frame_rate_becomes_srgb(tmp_path):
    tags = {"colorspace": "bt2020nc", "color_primaries": "bt2020", "color_trc": "smpte2084"}
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("libx265", 10, options=tags | {"x265-params": "log-level=none:pools=none"})
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = 160, 120, "yuv420p10le"
        for place, tick in enumerate([0, 1, 7, 8, 30]):
            (picture := seen_from(2 * place)).paste((148, 148, 148), (0, 0, 16, 16))  # white paper
            frame = av.VideoFrame.from_image(picture)
            frame.pts = tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    found, _ = find_sources(tmp_path / "a.mp4")
    assert milliseconds(found)[-1] == 3000
    assert pictures(found, tmp_path)[0].getpixel((6, 6)) == pytest.approx((231, 231, 231), abs=6)


@pytest.mark.parametrize(("count", "cause"), [(3, "hardly moves"), (302, "302 seconds"), (0, "cannot be read")])
def test_a_still_long_or_damaged_video_is_refused(tmp_path, count, cause):
    (path := tmp_path / "a.mp4").write_text("no video")
    if count:
        write_video(path, [seen_from(0)] * count, rate=1)
    with pytest.raises(InputError, match=cause):
        find_sources(path)
