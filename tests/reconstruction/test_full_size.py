from dataclasses import replace

import torch

from macsplat_ns.geometry.cameras import pinhole
from macsplat_ns.reconstruction.feed_forward import clamp_scales_to_footprint
from macsplat_ns.render.renderer import render
from macsplat_ns.sfm.refinement import carried
from tests.render.scenes import scatter, tilted_camera


def test_a_changed_focal_length_and_pose_reach_the_full_size_camera():
    full = replace(tilted_camera((300, 400)), intrinsics=pinhole(500.0, 500.0, 210.0, 140.0))
    small = full.resized((30, 40)).cropped(-1.0, 0.0, (32, 40))
    placed = replace(small, world_from_camera=torch.eye(4), intrinsics=pinhole(60.0, 60.0, 21.0, 15.0))
    camera = carried(placed, small, full)
    torch.testing.assert_close(camera.intrinsics, pinhole(600.0, 600.0, 210.0, 140.0))
    assert torch.equal(camera.world_from_camera, torch.eye(4)) and camera.size == (300, 400)


def test_a_wall_of_small_gaussians_has_no_gaps_at_full_size():
    small = tilted_camera((16, 16))
    full = small.resized((128, 128))
    wall = replace(
        scatter(small, count=256),
        means=small.unproject(torch.full((16, 16), 3.0)).flatten(0, 1),
        scales=(0.2 * 3 / small.focal[0]).expand(256, 3),
        opacities=torch.full((256,), 0.9),
    )
    assert render(wall, full).alpha[16:-16, 16:-16].min() < 0.1
    assert render(clamp_scales_to_footprint(wall, [small], [full]), full).alpha[16:-16, 16:-16].min() > 0.7
    assert torch.equal(clamp_scales_to_footprint(wall, [small], [small]).scales, wall.scales)
