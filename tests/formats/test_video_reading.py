"""Seeking, display matrices and truncation, on videos that are encoded here."""

import struct

import av
import cv2
import numpy as np
import pytest

from macsplat_ns.formats.video import read_frames, small_frames
from macsplat_ns.reconstruction.key_frames import choose_key_frames

FAR, NEAR = (cv2.resize(x, (400, 48)) for x in np.random.default_rng(0).integers(0, 256, (2, 8, 70, 3), np.uint8))
X264 = "keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0"
X265 = "log-level=none:pools=none:keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0"
CODECS = {
    "h264": ("libx264", {"x264-params": X264}),
    "h264 open GOP": ("libx264", {"x264-params": f"{X264}:open-gop=1"}),
    "h264 intra refresh": ("libx264", {"x264-params": f"{X264}:intra-refresh=1"}),
    "hevc open GOP": ("libx265", {"x265-params": f"{X265}:open-gop=1"}),
}
CONTAINERS = {
    "mp4": ("a.mp4", {"movflags": "faststart"}),
    "fragmented mp4": ("a.mp4", {"movflags": "frag_keyframe+empty_moov"}),
    "mkv": ("a.mkv", {}),
}


def encode_video(directory, codec="h264", container="mp4", frame_count=40, audio_seconds=0):
    """Encode two textured planes that move at different speeds, at 20 frames per second."""
    name, container_options = CONTAINERS[container]
    codec_name, codec_options = CODECS[codec]
    with av.open(str(directory / name), "w", options=container_options) as output:
        stream = output.add_stream(codec_name, 20, options=codec_options, width=128, height=96)
        audio = output.add_stream("aac", 8000, layout="mono") if audio_seconds else None
        for index in range(frame_count):
            pixels = np.vstack([FAR[:, index : index + 128], NEAR[:, 3 * index : 3 * index + 128]])
            output.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        output.mux(stream.encode())
        if audio:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * audio_seconds), np.float32), "fltp", "mono")
            silence.sample_rate = 8000
            silence.pts = 0
            output.mux([*audio.encode(silence), *audio.encode()])
    return directory / name


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("codec", CODECS)
def test_seeking_to_any_frame_equals_sequential_decoding(tmp_path, codec, container):
    path = encode_video(tmp_path, codec, container)
    timestamps = [timestamp for timestamp, _, _ in small_frames(path, 32)]
    with av.open(str(path)) as video:
        expected = {frame.pts: np.asarray(frame.to_image()) for frame in video.decode(video=0)}
    assert len(timestamps) == 40
    for selection in (timestamps[::-1], timestamps[10::12], timestamps):
        for timestamp, picture in zip(selection, read_frames(path, selection), strict=True):
            np.testing.assert_array_equal(picture, expected[timestamp])


@pytest.mark.parametrize("y_sign", [1, -1])
@pytest.mark.parametrize("x_sign", [1, -1])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_every_axis_aligned_display_matrix_is_applied(tmp_path, is_transposed, x_sign, y_sign):
    """ISO 14496-12 displays the stored pixel (x, y) at (a x + c y, b x + d y)."""
    path = encode_video(tmp_path, frame_count=1)
    stored = np.asarray(next(read_frames(path, [0])))
    a, b, c, d = (0, y_sign, x_sign, 0) if is_transposed else (x_sign, 0, 0, y_sign)
    data = path.read_bytes()
    offset = data.index(b"tkhd") + 44
    path.write_bytes(data[:offset] + struct.pack(">5i", a << 16, b << 16, 0, c << 16, d << 16) + data[offset + 20 :])
    expected = (stored.transpose(1, 0, 2) if is_transposed else stored)[::y_sign, ::x_sign]
    np.testing.assert_array_equal(next(read_frames(path, [0])), expected)


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_truncated_video_is_named_and_its_frames_are_used(tmp_path, caplog, container):
    path = encode_video(tmp_path, container=container, frame_count=80)
    path.write_bytes(path.read_bytes()[: int(0.6 * path.stat().st_size)])
    moments = choose_key_frames(path, 100)
    assert f"{path} is truncated" in caplog.text
    assert 1.5 < moments[-1].seconds < 2.8
    assert len(list(read_frames(path, [moment.timestamp for moment in moments]))) == len(moments)


@pytest.mark.parametrize("audio_seconds", [0, 4])
@pytest.mark.parametrize("container", CONTAINERS)
def test_a_complete_video_gives_no_warning_even_with_longer_audio(tmp_path, caplog, container, audio_seconds):
    moments = choose_key_frames(encode_video(tmp_path, container=container, audio_seconds=audio_seconds), 100)
    assert moments[-1].seconds > 1.8
    assert not caplog.text
