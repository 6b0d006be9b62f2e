"""Reading video, and writing H.264, which every browser plays. PyAV brings the codecs, so ffmpeg is not needed."""

import math
from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.error import FFmpegError
from jaxtyping import UInt8
from PIL import Image

from macsplat_ns.errors import InputError
from macsplat_ns.formats.colour import nclx_to_srgb

VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm")
CONTAINERS = "mov,matroska"  # not all of FFmpeg's, some of which are playlists
FRAMES_PER_SECOND = 30
MANY_FRAMES, FOLLOWED_RATE = 1000, 40  # in all, and a second
MAX_SIDE = 8192
DURATION_TOLERANCE = 0.1  # seconds, in addition to two frame intervals
BT709_TAGS = {"colorspace": "bt709", "color_primaries": "bt709", "color_trc": "bt709", "color_range": "tv"}


def write_video(path: Path, pictures: Iterable[Image.Image], rate: int = FRAMES_PER_SECOND) -> None:
    """At the first picture's size. Untagged, its colours would be each player's guess."""
    with av.open(str(path), "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("libx264", rate, options={"crf": "20", "preset": "fast"} | BT709_TAGS)
        codec = stream.codec_context
        for index, picture in enumerate(pictures):
            if index == 0:
                codec.width, codec.height = (side + side % 2 for side in picture.size)  # H.264 needs even sides
            frame = av.VideoFrame.from_image(picture)
            frame = frame.reformat(codec.width, codec.height, "yuv420p", dst_colorspace="ITU709")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def video_seconds(path: Path) -> float:
    """Without decoding it."""
    with _opened(path) as container:
        if container.duration:
            return container.duration / av.time_base
        stream = container.streams.video[0]  # a browser's recording does not say
        ticks = [packet.pts for packet in container.demux(stream) if packet.pts is not None] or [0]
        return float((max(ticks) - min(ticks)) * (stream.time_base or 0))


def find_truncation(path: Path) -> float | None:
    """Return the time in seconds at which the data ends, if that is before the container's stated duration."""
    with _opened(path) as container:
        end_seconds = 0.0
        is_last_packet_incomplete = False
        # The stated duration is that of the longest stream, which may be audio.
        for packet in container.demux(*container.streams.video, *container.streams.audio):
            if packet.pts is not None and packet.time_base is not None:
                end_seconds = max(end_seconds, float((packet.pts + (packet.duration or 0)) * packet.time_base))
                is_last_packet_incomplete = packet.is_corrupt
        frame_rate = container.streams.video[0].average_rate or FRAMES_PER_SECOND
        missing_seconds = (container.duration or 0) / av.time_base - end_seconds
        is_truncated = is_last_packet_incomplete or missing_seconds > DURATION_TOLERANCE + 2 / frame_rate
        return end_seconds if is_truncated else None


def small_frames(path: Path, side: int) -> Iterator[tuple[int, float, UInt8[np.ndarray, "height width"]]]:
    """One at a time: each frame's timestamp, its seconds from the start, and its greys as stored, at this long side.

    A long video's frames are thinned to a rate at which motion is still easy to follow.
    """
    with _opened(path) as container:
        stream, size, start, previous = container.streams.video[0], None, None, -math.inf
        is_long = (container.duration or 0) / av.time_base * (stream.average_rate or 0) > MANY_FRAMES
        if is_long and (stream.average_rate or 0) > FOLLOWED_RATE / 2:
            stream.codec_context.skip_frame = "NONREF"  # these are also the most compressed
        for frame in _decode_frames(container):
            if frame.pts is None or frame.time is None or (is_long and frame.time - previous < 1 / FOLLOWED_RATE):
                continue
            size = size or [max(1, side * own // max(frame.width, frame.height)) for own in (frame.width, frame.height)]
            start, previous = frame.time if start is None else start, frame.time
            yield frame.pts, frame.time - start, frame.reformat(*size, "gray", interpolation="AREA").to_ndarray()


def read_frames(path: Path, timestamps: Iterable[int]) -> Iterator[Image.Image]:
    """One at a time, as a player shows them: with the display matrix applied, square pixels, and in sRGB."""
    with _opened(path) as container:
        stream = container.streams.video[0]
        keyframes = sorted(
            packet.pts for packet in container.demux(stream) if packet.is_keyframe and packet.pts is not None
        )
        frames = iter(())
        previous = None
        for timestamp in timestamps:
            # Decoding resumes at a keyframe, so seeking forward saves work only if it passes one.
            if previous is None or timestamp <= previous or bisect(keyframes, timestamp) > bisect(keyframes, previous):
                frames = _seek_before(path, container, keyframes, timestamp)
            frame = next((frame for frame in frames if frame.pts == timestamp), None)
            if frame is None:
                raise InputError(f"{path} has a damaged index, so its frames cannot be found. Export it again.")
            width = round(frame.width * (stream.sample_aspect_ratio or 1))
            picture = frame.to_image(width=width, height=frame.height)
            picture = nclx_to_srgb(picture, frame.color_primaries, frame.color_trc)
            yield _apply_display_matrix(picture, frame)
            previous = timestamp


def _seek_before(
    path: Path, container: InputContainer, keyframes: Sequence[int], timestamp: int
) -> Iterator[av.VideoFrame]:
    """Decode from a frame at or before `timestamp`. `keyframes` holds the sorted timestamps of the keyframes.

    A seek can overshoot: MP4 indexes keyframes by decoding time, and an open GOP's leading frames or an intra refresh
    need the previous GOP. Each retry goes back twice as many keyframes, and the last one decodes from the start.
    """
    keyframe_count = bisect(keyframes, timestamp)
    offset = 1
    while offset <= keyframe_count:
        container.seek(keyframes[keyframe_count - offset], stream=container.streams.video[0])
        frames = _decode_frames(container)
        first = next(frames, None)
        if first is not None and first.pts is not None and first.pts <= timestamp:
            yield first
            yield from frames
            return
        offset *= 2
    with _opened(path) as reopened:
        yield from _decode_frames(reopened)


def _decode_frames(container: InputContainer) -> Iterator[av.VideoFrame]:
    """Decode the first video stream, skipping the incomplete packet at the end of a truncated file."""
    for packet in container.demux(container.streams.video[0]):
        if not packet.is_corrupt:
            yield from packet.decode()


def _apply_display_matrix(picture: Image.Image, frame: av.VideoFrame) -> Image.Image:
    """Apply the frame's display matrix, factored into an optional vertical flip and then `frame.rotation`."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is not None:
        matrix = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)
        if np.linalg.det(matrix[:2, :2]) < 0:
            picture = picture.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    return picture.rotate(frame.rotation, expand=True)


@contextmanager
def _opened(path: Path) -> Iterator[InputContainer]:
    try:
        with av.open(str(path.absolute()), "r", container_options={"format_whitelist": CONTAINERS}) as container:
            if not container.streams.video:
                raise InputError(f"{path} has no video in it.")
            codec = container.streams.video[0].codec_context
            if codec is None:
                raise InputError(f"{path} has a codec that we cannot decode. Export it as H.264 or HEVC.")
            if max(codec.width, codec.height) > MAX_SIDE:
                raise InputError(f"{path} is {codec.width} x {codec.height}, and the limit is {MAX_SIDE} px a side.")
            codec.thread_type = "AUTO"
            yield container
    except FFmpegError as error:
        raise InputError(f"{path} cannot be read as an MP4, MOV, MKV or WebM video: {error.strerror}.") from error
