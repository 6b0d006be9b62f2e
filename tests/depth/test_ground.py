import math
from dataclasses import replace

import pytest
import roma
import torch

from macsplat_ns.depth.clearing import stretched, stretches_that_clear
from macsplat_ns.depth.depth_map import DepthMap
from macsplat_ns.depth.ground import find_ground
from macsplat_ns.depth.multi_view import estimate_depth
from macsplat_ns.depth.sky import find_skies, with_sky_far
from macsplat_ns.geometry.cameras import Camera, pinhole
from macsplat_ns.geometry.gaussians import concatenate
from macsplat_ns.geometry.maps import resize
from macsplat_ns.geometry.views import View
from macsplat_ns.network.backdrop import hidden_background, sky_dome
from macsplat_ns.optimization.views import TrainingView
from macsplat_ns.reconstruction.initialization import InitializationOptions, initialize_gaussians
from macsplat_ns.reconstruction.surroundings import Surroundings
from macsplat_ns.render.renderer import render
from macsplat_ns.sfm.verticals import down_from_edges, scene_axes

CAMERA = Camera(torch.eye(4), pinhole(100.0, 100.0, 64.0, 64.0), (128, 128))
VIEW = View(torch.zeros(128, 128, 3), CAMERA, torch.ones(128, 128, dtype=torch.bool))
DOWN = torch.tensor([0.0, 1, 0])


def wall_depth():
    """A wall 10 away, whose foot is 2.4 under the camera. The rest is guessed to be in its plane."""
    ones, measured = torch.ones(128, 128), torch.zeros(128, 128, dtype=torch.bool)
    measured[40:88] = True
    return DepthMap(CAMERA, ones / 10, ones[..., None] * torch.eye(3)[2], ones, measured)


def test_a_walls_edges_say_where_down_is_and_blotches_do_not():
    world_from_camera = torch.block_diag(roma.rotvec_to_rotmat(torch.tensor([0.25, 0.3, 0.05])), torch.ones(1))
    camera = Camera(world_from_camera, pinhole(400.0, 400.0, 256.0, 192.0), (384, 512))
    rays = camera.rays() @ camera.rotation.T
    stripes = (4 * (50 * rays[..., :1] / rays[..., 2:]).sin()).sigmoid().expand(-1, -1, 3)
    view = View(stripes, camera, torch.ones(384, 512, dtype=torch.bool))
    assert down_from_edges([view])[1] > math.cos(math.radians(0.3))
    assert down_from_edges([replace(view, image=resize(torch.rand(48, 64, 3), (384, 512)))]) is None


def test_guesses_under_a_walls_foot_come_up_to_the_ground():
    wall = wall_depth()
    lifted = find_ground({0: VIEW}, {0: wall}, {0: [0]}, DOWN).lifted(wall)
    heights = CAMERA.unproject(1 / lifted.inverse_depth)[96:, :, 1]
    assert lifted.inverse_depth[:88].equal(wall.inverse_depth[:88]) and ((heights - 2.4).abs() < 0.4).all()
    assert (lifted.normals[96:, :, 1] == 1).all()


def test_markings_on_sloping_ground_place_it():
    def view(x):
        camera = replace(
            CAMERA, world_from_camera=torch.eye(4).index_put((torch.tensor(0), torch.tensor(3)), torch.tensor(x))
        )
        points = camera.unproject((2.9 / (camera.rays() @ torch.tensor([0, 1, 0.04]))).clamp(0, 10))
        return replace(VIEW, camera=camera, image=(0.5 + 0.3 * (2 * points[..., :1]).sin()).expand(-1, -1, 3)), points

    (first, points), (second, _) = view(0.0), view(1.5)
    depth_maps = {0: wall_depth(), 1: replace(wall_depth(), camera=second.camera)}
    ground = find_ground({0: first, 1: second}, depth_maps, {0: [1], 1: [0]}, DOWN)
    torch.testing.assert_close(1 / ground.lifted(wall_depth()).inverse_depth[96:], points[96:, :, 2], rtol=0.02, atol=0)


def test_the_edges_of_tiles_give_the_walls_directions():
    world_from_camera = torch.block_diag(roma.rotvec_to_rotmat(torch.tensor([0.1, 0.5, 0.0])), torch.ones(1))
    camera = Camera(world_from_camera, pinhole(400.0, 400.0, 256.0, 192.0), (384, 512))
    rays = camera.rays() @ camera.rotation.T
    tiles = (9 * (8 * rays[..., :2] / rays[..., 2:]).sin()).sigmoid().mean(-1, keepdim=True).expand(-1, -1, 3)
    axes = scene_axes([View(tiles, camera, torch.ones(384, 512, dtype=torch.bool))])
    assert axes[0, 1] > 0.999 and axes.abs().amax(0).min() > math.cos(math.radians(1))


def test_sky_goes_far_and_round_the_photos_but_a_bright_wall_stays():
    outdoors, indoors = (0.3 * torch.rand(128, 128, 3) for _ in range(2))
    outdoors[:40], indoors[:, :30] = torch.tensor([0.5, 0.7, 0.95]), 1.0
    assert not find_skies({0: replace(VIEW, image=indoors)}, DOWN)
    assert not find_skies({0: replace(VIEW, image=outdoors)}, torch.tensor([0, 0.6, 0.8]))  # a blue carpet

    depth = 1 / with_sky_far(wall_depth(), find_skies({0: replace(VIEW, image=outdoors)}, DOWN)[0]).inverse_depth
    assert (depth[:39] > 40).all() and (depth[41:] == 10).all()
    dome = sky_dome([View(outdoors, CAMERA, depth > 40, depth)], DOWN)
    beside = render(dome, CAMERA.cropped(0.0, 100.0, (60, 60)))
    assert beside.depth.min() > 40 and (beside.colour - outdoors[0, 0]).abs().max() < 0.05


@pytest.mark.parametrize("side", [10, 28])
def test_a_guess_moves_out_of_another_photos_sight_and_a_measurement_does_not(side):
    bush = slice(50, 50 + side), slice(100, 100 + side)  # only the first photo shows it
    beside = CAMERA.world_from_camera.clone()
    beside[0, 3] = 3.0
    views = {0: replace(VIEW, image=VIEW.image.clone()), 1: VIEW.posed(beside)}
    views[0].image[bush] = 0.5
    near = wall_depth()
    other = replace(wall_depth(), camera=views[1].camera)
    near.inverse_depth[bush] = 1 / 7
    assert (stretches_that_clear(views, {0: near, 1: other}, {})[0] == 1).all()

    near.verified[bush] = False
    cleared = stretched(near, stretches_that_clear(views, {0: near, 1: other}, {})[0])
    points = CAMERA.unproject(1 / cleared.inverse_depth)[bush][2:-2, 2:-2]
    assert cleared.inverse_depth[:, :96].equal(near.inverse_depth[:, :96])
    if side == 10:  # a scrap must not float in the view from halfway either
        for camera in (VIEW.posed(torch.eye(4).lerp(beside, share)).camera for share in (0.5, 1.0)):
            assert not (camera.contains(*camera.project(points)) & (points[..., 2] < 9.5)).any()
    else:  # a large thing stays in its own photo
        assert (points[..., 2] < 7).all() and not views[1].camera.contains(*views[1].camera.project(points)).any()


def test_what_a_subject_hides_takes_the_backgrounds_colour():
    image, depth = torch.tensor([0.0, 0, 1]).repeat(128, 128, 1), torch.full((128, 128), 4.0)
    image[40:88, 40:88], depth[40:88, 40:88] = torch.tensor([1.0, 0, 0]), 2.0
    hidden = render(concatenate(hidden_background([replace(VIEW, image=image, depth=depth)])), CAMERA)
    assert hidden.colour[48:80, 48:80, 2].min() > 0.8 and hidden.colour[..., 0].max() < 0.05
    assert hidden.depth[48:80, 48:80].min() > 4


def test_a_far_guess_leaves_no_smudge_on_the_sky():
    view, depth = replace(VIEW, image=0.3 * torch.rand(128, 128, 3)), wall_depth()
    view.image[:40], depth.verified[40:50, 50:70] = torch.tensor([0.5, 0.7, 0.95]), False
    depth.inverse_depth[40:50, 50:70] = 1 / 45
    surroundings = Surroundings({0: view, 1: view}, {0: depth, 1: depth}, {0: [1], 1: [0]}, torch.zeros(0, 3))
    densities = {0: torch.ones(CAMERA.size).numpy()}
    surfaces = initialize_gaussians(
        {0: view}, surroundings.around({0: depth}), densities, 128 * 128, InitializationOptions()
    )
    behind = surroundings.create_backdrop(surfaces, dict.fromkeys((0, 1), TrainingView(view)), (0, 1))
    above_the_wall = render(behind[behind.means[:, 2] > 15], CAMERA).colour[:56]
    assert (above_the_wall - view.image[0, 0]).abs().max() < 0.1


def test_refining_keeps_the_networks_guess_at_what_only_one_photo_shows():
    """A textured floor comes right up to the cameras, and the second looks past its left third."""
    camera = Camera(torch.eye(4), pinhole(300.0, 300.0, 160.0, -40.0), (240, 320))
    texture, views, estimates = torch.rand(1, 3, 200, 200, generator=torch.Generator().manual_seed(0)), {}, {}
    for index, left in enumerate((0.0, 110.0)):
        moved = replace(camera.cropped(0.0, left, camera.size), world_from_camera=torch.eye(4))
        moved.world_from_camera[0, 3] = 0.3 * index
        inverse = moved.rays()[..., 1]
        image = torch.nn.functional.grid_sample(
            texture, moved.unproject(1 / inverse)[None, ..., ::2] / 8, align_corners=False
        )
        views[index] = View(image[0].permute(1, 2, 0).contiguous(), moved, inverse > 0)
        estimates[index] = DepthMap.from_depth(moved, 1 / inverse, torch.full_like(inverse, 0.02))
    found = estimate_depth(views, estimates, {0: [1], 1: [0]}, torch.zeros(0, 3), max_cells=10**6)[0]
    errors = (found.inverse_depth / estimates[0].inverse_depth[::2, ::2] - 1).abs()
    assert not found.verified[:, :50].any() and errors[:, :50].mean() < 0.05 and errors[:, :50].max() < 0.2
