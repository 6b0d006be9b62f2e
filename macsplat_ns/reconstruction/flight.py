"""New cameras among the photos' own, for the preview, the video and the viewer."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from macsplat_ns.geometry.cameras import Camera, baseline, made_rigid, midway, pinhole

SWAY = 0.15  # how far the flight rises and dips, as a share of the distance between neighbouring photos
MAX_STOPS = 48  # a flight past every frame of a video would shake as the hand did
MAX_STARTS = 16


def halfway(cameras: Sequence[Camera], long_side: int) -> Camera:
    """Between the two cameras in the middle of the route."""
    middle = route(cameras)[len(cameras) // 2 - 1 :][:2]
    return _camera(midway(*middle).world_from_camera, cameras[0].scaled(long_side))


def fly_through(cameras: Sequence[Camera], size: tuple[int, int], count: int) -> list[Camera]:
    """Past the cameras and back again, as a smooth loop. The first photo would just fill a picture of that size."""
    from scipy.interpolate import CubicSpline

    stops, first = route(cameras), cameras[0]
    stops = [stops[round(place)] for place in np.linspace(0, len(stops) - 1, min(len(stops), MAX_STOPS))]
    zoom = max(new / old for new, old in zip(size, first.size, strict=True))
    lens = replace(first, intrinsics=zoom * first.intrinsics, size=size)
    steps = np.array([baseline(*leg) for leg in pairwise(stops)])
    distances = np.cumsum([0, *(steps + 0.1 * steps.mean())])  # a turn on the spot takes time too
    spline = CubicSpline(distances / distances[-1], [camera.world_from_camera.numpy() for camera in stops])

    def at(phase: float) -> Camera:
        matrix = torch.from_numpy(spline((1 - math.cos(phase)) / 2)).float()
        matrix[:3, 3] += SWAY * float(steps.mean()) * math.sin(phase) * matrix[:3, 1]
        return _camera(made_rigid(matrix), lens)

    return [at(2 * math.pi * index / count) for index in range(count)]


def route(cameras: Sequence[Camera]) -> list[Camera]:
    """The shortest of the given order and a few walks that always go on to the nearest camera not yet visited."""
    positions = np.stack([camera.position.numpy() for camera in cameras])
    gaps = np.linalg.norm(positions[:, None] - positions, axis=-1)

    def walk(start: int) -> list[int]:
        visited, left = [start], np.arange(len(cameras)) != start
        while left.any():
            visited.append(int(np.where(left, gaps[visited[-1]], np.inf).argmin()))
            left[visited[-1]] = False
        return visited

    outermost = np.sort(gaps.sum(1).argsort()[-MAX_STARTS:]).tolist()
    shortest = min([*map(walk, outermost), [*range(len(cameras))]], key=lambda stops: gaps[stops[:-1], stops[1:]].sum())
    return [cameras[index] for index in shortest]


def _camera(world_from_camera: Float[Tensor, "4 4"], lens: Camera) -> Camera:
    focal, (height, width) = float(lens.focal.mean()), lens.size
    return Camera(world_from_camera, pinhole(focal, focal, width / 2, height / 2), lens.size)
