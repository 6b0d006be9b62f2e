from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from macsplat_ns.data.undistortion import coefficients
from macsplat_ns.geometry.camera_rows import RADIAL, intrinsics_of, row_of, slopes_of
from macsplat_ns.geometry.cameras import Camera, Lens, pinhole, pixel_centres
from macsplat_ns.geometry.maps import sample_bilinear
from macsplat_ns.geometry.views import View
from macsplat_ns.sfm.incremental import estimate_cameras
from macsplat_ns.sfm.lenses import lens_of, with_guessed_lenses, with_lens
from macsplat_ns.sfm.pairing import match_candidates
from macsplat_ns.sfm.priors import zooms_to_try
from macsplat_ns.sfm.refinement import refine_estimated
from tests.sfm.cameras import unposed, worst_errors
from tests.sfm.test_posing import CAMERAS, SIZE, photograph

FOCAL = 110.0


def through_a_fisheye(camera):
    """Equidistant, and 125 degrees from corner to corner."""
    wide = photograph(camera, FOCAL / float(camera.focal[0]), (264, 352))
    offsets = (pixel_centres(SIZE) - torch.tensor([96, 72])) / FOCAL
    angles = offsets.norm(dim=-1, keepdim=True)
    image = sample_bilinear(wide.image, wide.camera.principal_point + FOCAL * offsets * angles.tan() / angles)
    return View(image, replace(camera, intrinsics=pinhole(FOCAL, FOCAL, 96.0, 72.0)), torch.ones(SIZE).bool())


def guessed(views, calibration):
    images = unposed(views, calibration, focal_error=0.7)
    return with_guessed_lenses(images, match_candidates([image.features for image in images]))


def test_a_fisheye_pair_gets_its_lens_whatever_its_exif_says():
    views = [through_a_fisheye(camera) for camera in CAMERAS[:3:2]]
    images = guessed(views, "exif")
    assert max(zooms_to_try(images[0])) > 2  # as much distortion could be a far narrower lens's
    graph = estimate_cameras(images)
    refined = refine_estimated(images, lambda index: images[index].view, graph)

    rotation, position, focal = worst_errors(replace(graph, cameras={i: refined[i][0] for i in refined}), views)
    assert rotation < 0.5 and position < 0.02 and focal < 0.03
    assert refined[0][1] == refined[1][1] and refined[0][1].fisheye and abs(refined[0][1].k1) < 0.03


def test_a_pinhole_gets_no_lens():
    assert all(image.lens_guess is None for image in guessed([photograph(c) for c in CAMERAS[:2]], "unknown"))


@pytest.mark.parametrize(
    ("focal", "distortion", "is_fisheye"),
    [(1100.0, (0.05, -0.07), False), (1300.0, (-0.15, 0.0), False), (600.0, (-0.3, 0.01), True)],
)
def test_the_written_lens_has_the_solvers_rays(focal, distortion, is_fisheye):
    size = (720, 1280)
    row = row_of(Camera(torch.eye(4), pinhole(focal, focal, 640.0, 360.0), size))
    row[RADIAL] = distortion
    lens, pixels = lens_of(row, size), np.linspace([640, 360], [1280, 720], 20)
    points = np.column_stack([slopes_of(row, pixels), np.ones(20)])[:, None]
    project = cv2.fisheye.projectPoints if is_fisheye else cv2.projectPoints
    projected = project(points, np.zeros(3), np.zeros(3), intrinsics_of(row), coefficients(lens))[0][:, 0]

    assert lens.fisheye == is_fisheye and np.abs(projected - pixels).max() < 0.25
    assert with_lens(row, lens, size)[RADIAL] == pytest.approx(distortion, abs=0.02)


def test_a_wide_barrel_lens_is_not_written_as_a_fisheye():
    size, true = (960, 1280), Lens(k1=-0.16)
    row = with_lens(row_of(Camera(torch.eye(4), pinhole(920.0, 920.0, 640.0, 480.0), size)), true, size)
    lens = lens_of(row, size)
    assert not lens.fisheye and lens.k1 == pytest.approx(true.k1, abs=0.01)
