"""What must hold for any camera and any change of frame."""

import numpy as np
import roma
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.testing import assert_close

from macsplat_ns.geometry.camera_rows import camera_of, homogeneous, row_of
from macsplat_ns.geometry.cameras import baseline, pixel_centres
from macsplat_ns.geometry.epipolar import epipolar_errors, transfer
from macsplat_ns.geometry.gaussians import sh_basis
from macsplat_ns.geometry.solvers import solve_camera
from macsplat_ns.geometry.transforms import Similarity
from tests.strategies import cameras, similarities, splats


def bumpy_depth(camera):
    return 2 + pixel_centres(camera.size).sin().prod(-1)


def covariances(gaussians):
    axes = roma.unitquat_to_rotmat(gaussians.quats.roll(-1, -1)) * gaussians.scales[:, None]
    return axes @ axes.mT


@given(cameras(), similarities)
def test_a_pixels_point_projects_back_to_it_in_any_frame(camera, move):
    depth = bumpy_depth(camera)
    pixels, z = move.camera(camera).project(move.points(camera.unproject(depth)))
    assert_close(pixels, pixel_centres(camera.size), atol=5e-3, rtol=0)
    assert_close(z, move.scale * depth, atol=0, rtol=1e-4)


@given(cameras(), st.integers(1, 99), st.integers(1, 99), st.floats(-9, 9), st.floats(-9, 9))
def test_resizing_and_cropping_move_pixels_as_they_move_in_the_picture(camera, height, width, top, left):
    pixels, _ = (
        camera.resized((height, width)).cropped(top, left, (4, 4)).project(camera.unproject(bumpy_depth(camera)))
    )
    stretch = torch.tensor([width / camera.size[1], height / camera.size[0]])
    assert_close(pixels, pixel_centres(camera.size) * stretch - torch.tensor([left, top]), atol=0.02, rtol=0)


@given(cameras(), similarities)
def test_changes_of_frame_undo_themselves(camera, move):
    assert_close(
        move.inverse().camera(move.camera(camera)).world_from_camera, camera.world_from_camera, atol=1e-4, rtol=0
    )
    assert_close(
        Similarity.into_camera(camera, move.scale).camera(camera).world_from_camera, torch.eye(4), atol=1e-4, rtol=0
    )


@given(splats(), similarities)
def test_moved_gaussians_keep_their_shape_and_the_colour_of_each_side(gaussians, move):
    moved, linear = move.gaussians(gaussians), move.scale * move.rotation
    expected = linear @ covariances(gaussians) @ linear.T
    assert_close(covariances(moved), expected, atol=1e-4 * float(expected.max()), rtol=0)
    directions, count = F.normalize(torch.arange(15.0).sin().view(5, 3)), gaussians.sh.shape[1]
    assert_close(sh_basis(directions @ move.rotation.T, count) @ moved.sh, sh_basis(directions, count) @ gaussians.sh)


@given(cameras())
def test_a_camera_survives_as_a_solvers_row(camera):
    back = camera_of(row_of(camera), camera)
    assert_close(back.world_from_camera, camera.world_from_camera, atol=1e-4, rtol=0)
    assert_close(back.intrinsics, camera.intrinsics)


@given(cameras(), cameras())
def test_a_point_lies_on_its_epipolar_line_where_its_depth_says(camera, other):
    depth = bumpy_depth(camera)
    matched, z = other.project(camera.unproject(depth))
    assume(baseline(camera, other) > 0.1 and (ahead := z > 0.5).any())
    pixels, matched = pixel_centres(camera.size)[ahead].double().numpy(), matched[ahead].double().numpy()
    rows = row_of(camera), row_of(other)
    carried = np.column_stack([homogeneous(pixels), 1 / depth[ahead].numpy()]) @ transfer(*rows).T
    np.testing.assert_allclose(carried[:, :2] / carried[:, 2:], matched, atol=0.05, rtol=1e-3)
    assert np.median(epipolar_errors(*rows, pixels, matched)) < 0.05


@given(cameras())
def test_a_camera_is_found_again_from_its_points(camera):
    found = solve_camera(camera.unproject(bumpy_depth(camera)), torch.ones(camera.size), camera.intrinsics)
    assert_close(found.world_from_camera, camera.world_from_camera, atol=2e-3, rtol=0)
