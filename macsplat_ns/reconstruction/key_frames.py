"""A video's frames that are worth a photo each: sharp, and evenly spread along the camera's way."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path

import cv2
import numpy as np
from jaxtyping import Bool, Float, UInt8
from scipy.spatial.transform import Rotation

from macsplat_ns.data.readers.files import some_of
from macsplat_ns.errors import InputError
from macsplat_ns.formats.video import find_truncation, small_frames, video_seconds
from macsplat_ns.geometry.camera_rows import Pixels, homogeneous
from macsplat_ns.progress import track

Grey = UInt8[np.ndarray, "height width"]

MAX_SECONDS = 300
SIDE = 480
MAX_CORNERS, MIN_CORNERS = 200, 8
TRACK_ERROR = 1.0  # pixels, there and back
# One stride, which is the least that key frames should be apart: this much parallax, or this much of a turn.
STRIDE_PARALLAX, STRIDE_TURN = 0.02, 0.35  # radians
STILL = 0.5  # pixels that a corner may drift before a camera on a tripod
MIN_TRACKED = 0.4  # of the corners, before new ones are found
MIN_STRIDES, MAX_STRIDES = 0.25, 8.0  # of a whole video, and between two key frames
WINDOW = 0.3  # how far a key frame may be from its even place, as a share of the spacing

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Moment:
    """One frame of a video, without its pixels."""

    video: Path
    timestamp: int
    seconds: float
    strides: float
    """How far the camera has come."""
    sharpness: float


def choose_key_frames(path: Path, most: int) -> list[Moment]:
    """In order."""
    if (end_seconds := find_truncation(path)) is not None:
        log.warning(
            "%s is truncated: its data ends at %.1f s, and its header states %.1f s. Only that part is used. "
            "Copy or download the file again.",
            path,
            end_seconds,
            video_seconds(path),
        )
    moments = _follow(path)
    strides = np.array([moment.strides for moment in moments])
    if (length := strides.max(initial=0)) < MIN_STRIDES:
        raise InputError(f"The camera hardly moves in {path}, so it shows no depth. Walk sideways as you film.")
    count = min(max(round(length) + 1, 3), most)
    spacing, chosen = length / max(count - 1, 1), set()
    if spacing > MAX_STRIDES:
        log.warning("%s covers more than %d frames can show. Trim it to the part that you want.", path, count)
    for place in np.linspace(0, length, count):
        distances = np.abs(strides - place)
        near = np.flatnonzero(distances <= max(WINDOW * spacing, distances.min()))
        chosen.add(max((moments[index] for index in near), key=lambda moment: moment.sharpness))
    return sorted(chosen, key=lambda moment: moment.timestamp)


def check_duration(paths: Sequence[Path]) -> None:
    if (seconds := sum(map(video_seconds, paths))) > MAX_SECONDS + 1:
        raise InputError(
            f"The video in {some_of([str(path) for path in paths])} lasts {seconds:.0f} seconds, and the limit is "
            f"{MAX_SECONDS // 60} minutes in all. Trim it."
        )


def _follow(path: Path) -> list[Moment]:
    """Motion is measured from where the corners were found, so that a shaking hand adds none."""
    moments, passed, since = [], 0.0, 0.0
    previous, first, now, found = None, np.zeros((0, 2)), np.zeros((0, 2)), 0
    by_second = groupby(small_frames(path, SIDE), lambda frame: int(frame[1]))
    watched = track(by_second, math.ceil(video_seconds(path)), f"Watching the seconds of {path.name}")
    for timestamp, seconds, grey in chain.from_iterable(frames for _, frames in watched):
        if seconds > MAX_SECONDS + 1:  # its header was wrong
            raise InputError(f"{path} lasts longer than {MAX_SECONDS // 60} minutes, which is the limit. Trim it.")
        is_lost = found < MIN_CORNERS
        if previous is not None and not is_lost:
            were_moving = _moving_before_tripod(first, now)
            now, is_kept = _track(previous, grey, now)
            first, now = first[is_kept], now[is_kept]
            is_lost = len(now) < max(MIN_TRACKED * found, MIN_CORNERS)
            if len(now) < MIN_CORNERS:
                since = max(since, 1.0)  # a blur or a jump counts as a whole stride
            elif (moving := _moving_before_tripod(first, now)).sum() >= MIN_CORNERS:
                since = _strides(first[moving], now[moving], grey)
            elif were_moving.sum() >= MIN_CORNERS:
                is_lost = True  # the subject's corners have turned away
            else:
                since = _strides(first, now, grey)
        # Smoothed, or noise would pass for detail.
        sharpness = cv2.Laplacian(cv2.GaussianBlur(grey, (3, 3), 0), cv2.CV_32F).var()
        moments.append(Moment(path, timestamp, seconds, passed + since, float(sharpness)))
        if since >= 1 or is_lost:
            corners = cv2.goodFeaturesToTrack(grey, MAX_CORNERS, 0.01, SIDE / 40)
            first = now = np.zeros((0, 2)) if corners is None else corners[:, 0].astype(float)
            passed, since, found = passed + since, 0.0, len(first)
        previous = grey
    return moments


def _moving_before_tripod(first: Pixels, now: Pixels) -> Bool[np.ndarray, " count"]:
    """If most corners stand still, those that do not: a turntable's subject."""
    shifts = np.linalg.norm(now - first, axis=1)
    return (shifts > 4 * STILL) & ((shifts < STILL).sum() > len(shifts) / 2)


def _track(before: Grey, after: Grey, pixels: Pixels) -> tuple[Pixels, np.ndarray]:
    """Where the pixels went, and whether they are found again on the way back."""
    start = pixels.astype(np.float32)
    there, is_found, _ = cv2.calcOpticalFlowPyrLK(before, after, start, start.copy(), maxLevel=4)
    back, _, _ = cv2.calcOpticalFlowPyrLK(after, before, there, start.copy(), maxLevel=4)
    return there.astype(float), (is_found[:, 0] > 0) & (np.linalg.norm(back - start, axis=1) < TRACK_ERROR)


def _strides(first: Pixels, now: Pixels, grey: Grey) -> float:
    """Parallax is what no turn of the camera explains. A turn counts too, because the frames must overlap."""

    def rays(pixels: Pixels) -> Float[np.ndarray, "count 3"]:
        through = homogeneous((pixels - np.array(grey.shape[::-1]) / 2) / max(grey.shape))  # of a usual lens
        return through / np.linalg.norm(through, axis=1, keepdims=True)

    turn = Rotation.align_vectors(rays(now), rays(first))[0]
    parallax = np.quantile(np.linalg.norm(turn.apply(rays(first)) - rays(now), axis=1), 0.75)
    return float(max(parallax / STRIDE_PARALLAX, turn.magnitude() / STRIDE_TURN))
