"""Hiding cameras from a backbone, and measuring the ones that it finds."""

import math
from dataclasses import replace

import roma
import torch

from macsplat_ns.geometry.cameras import Camera, pinhole
from macsplat_ns.geometry.transforms import Similarity
from macsplat_ns.sfm.images import SfmImage


def unposed(views, calibration="exif", focal_error=1.0):
    images = []
    for index, view in enumerate(views):
        (height, width), focal = view.camera.size, focal_error * float(view.camera.focal[0])
        focal = float(max(height, width)) if calibration == "unknown" else focal
        intrinsics = view.camera.intrinsics if calibration == "exact" else pinhole(focal, focal, width / 2, height / 2)
        hidden = replace(view, camera=Camera(torch.eye(4), intrinsics, view.camera.size), depth=None)
        images.append(SfmImage(hidden, f"{index}.jpg", calibration))
    return images


def degrees_between(camera, other):
    return math.degrees(roma.rotmat_geodesic_distance(camera.rotation.double(), other.rotation.double()))


def worst_errors(graph, views):
    """Rotation in degrees, position as a share of the cameras' spread, and relative focal length."""
    first_from_world = Similarity.into_camera(views[min(graph.cameras)].camera)
    pairs = [(found, first_from_world.camera(views[index].camera)) for index, found in graph.cameras.items()]
    found, true = (torch.stack([camera.position for camera in side]) for side in zip(*pairs, strict=True))
    return (
        max(degrees_between(*pair) for pair in pairs),
        float((found / found.norm() - true / true.norm()).norm()),
        max(abs(float(camera.focal[0] / truth.focal[0]) - 1) for camera, truth in pairs),
    )
