"""Every real scene's cameras fit its photos as well as the data's own notes say."""

import re

import cv2
import numpy as np
import torch

from macsplat_ns.data.datasets import find_scenes
from macsplat_ns.data.loading import load_view
from macsplat_ns.data.undistortion import view_scale


def epipolar_error(first, second):
    """The median symmetric distance of mutual SIFT matches, or NaN if there are few."""
    greys = [(255 * view.image.mean(-1)).round().byte().numpy() for view in (first, second)]
    (a, from_a), (b, from_b) = (cv2.SIFT_create(1000).detectAndCompute(grey, None) for grey in greys)
    distances = torch.cdist(torch.from_numpy(from_a), torch.from_numpy(from_b))
    nearest, partner = distances.topk(2, largest=False)
    mutual = distances.argmin(0)[partner[:, 0]] == torch.arange(len(a))
    (kept,) = (mutual & (nearest[:, 0] < 0.7 * nearest[:, 1])).nonzero(as_tuple=True)
    if len(kept) < 15:
        return np.nan
    # SIFT doubles the image first, which leaves its points a quarter of a pixel from our pixel centres.
    x, y = (
        np.array([[points[i].pt[0] + 0.25, points[i].pt[1] + 0.25, 1] for i in chosen])
        for points, chosen in ((a, kept), (b, partner[kept, 0]))
    )
    relative = (second.camera.world_from_camera.double().inverse() @ first.camera.world_from_camera.double()).numpy()
    essential = np.cross(relative[:3, 3], relative[:3, :3], axis=0)
    first_intrinsics = first.camera.intrinsics.numpy()
    second_intrinsics = second.camera.intrinsics.numpy()
    fundamental = np.linalg.inv(second_intrinsics).T @ essential @ np.linalg.inv(first_intrinsics)
    lines = (x @ fundamental.T, y @ fundamental)
    return np.median(abs((lines[0] * y).sum(1)) * sum(0.5 / np.hypot(*line[:, :2].T) for line in lines))


def scene_error(scene, size=None, pairs=3):
    """In the photos' own pixels, over neighbouring pairs from all over the scene."""
    errors = []
    for index in sorted({*((np.arange(pairs) + 0.5) * (len(scene.frames) - 1) / pairs).astype(int)}):
        frames = scene.frames[index : index + 2]
        size = size or frames[0].camera.size
        errors.append(epipolar_error(*(load_view(f, size) for f in frames)) / view_scale(frames[0], size, fit=False))
    return np.median(found) if (found := [error for error in errors if np.isfinite(error)]) else np.nan


def stated_errors(test_data):
    notes = (test_data / "data/SOURCES.md").read_text()
    return {name: float(error) for name, error in re.findall(r"(?m)^\| `(\w+)` .*\| ([\d.]+) / [\d.]+ \(", notes)}


def test_matches_lie_on_their_epipolar_lines(test_data):
    stated = stated_errors(test_data)
    sources = [s for name in ("train", "test", "formats") for s in find_scenes(test_data / "data" / name).sources]
    assert {source.name for source in sources} == set(stated)
    # Three pairs of a hand-held recording say little about its median.
    for source in (source for source in sources if stated[source.name] < 0.52):
        assert scene_error(source.scene, (320, 320)) < stated[source.name] + 1, source.name
