from dataclasses import replace

import numpy as np
import pytest
import roma
import torch
from skimage.data import astronaut

from macsplat_ns import reconstruct
from macsplat_ns.data.rooms.furnishing import furnish_room
from macsplat_ns.data.rooms.kernels import cast_rays
from macsplat_ns.data.rooms.photography import walk_cameras
from macsplat_ns.errors import InputError
from macsplat_ns.geometry.cameras import Camera, baseline, pinhole
from macsplat_ns.geometry.maps import resize, sample_bilinear
from macsplat_ns.geometry.transforms import Similarity
from macsplat_ns.geometry.views import View
from macsplat_ns.network.building import build_network
from macsplat_ns.network.settings import METHODS
from macsplat_ns.sfm.features import Matches
from macsplat_ns.sfm.graph import keep_given_cameras
from macsplat_ns.sfm.images import SfmImage
from macsplat_ns.sfm.incremental import estimate_cameras
from macsplat_ns.sfm.pairing import match_candidates
from macsplat_ns.sfm.patches import grow_patches
from macsplat_ns.sfm.refinement import mended
from tests.sfm.cameras import degrees_between, unposed, worst_errors

SIZE = (144, 192)
CAMERAS = walk_cameras(np.random.default_rng(0), 5, SIZE)


def photograph(camera, zoom=1.0, size=SIZE):
    focal, solids = zoom * float(camera.focal[0]), furnish_room(np.random.default_rng(0))
    colour, depth = cast_rays(solids, camera.world_from_camera.double().numpy(), focal, *size)
    camera = replace(camera, intrinsics=pinhole(focal, focal, size[1] / 2, size[0] / 2), size=size)
    return View(torch.tensor(colour).float().clamp(0, 1), camera, torch.ones(size).bool(), torch.tensor(depth).float())


def stranger(view):
    return replace(view, image=resize(torch.from_numpy(astronaut()) / 255, SIZE, "area"))


def turned(camera, *rotation_vector):
    turn = roma.Rigid(roma.rotvec_to_rotmat(torch.tensor(rotation_vector)), torch.zeros(3)).to_homogeneous()
    return replace(camera, world_from_camera=camera.world_from_camera @ turn)


@pytest.fixture(scope="module")
def views():
    return [photograph(camera) for camera in CAMERAS]


@pytest.mark.parametrize("calibration", ["exact", "exif", "unknown"])
def test_a_pair_is_placed(views, calibration):
    pair = views[0], views[2]
    graph = estimate_cameras(unposed(pair, calibration))
    rotation, position, focal = worst_errors(graph, pair)

    assert rotation < 0.4 and position < 0.02 and focal < (0.03 if calibration != "exact" else 1e-9)
    assert graph.pairs == ((0, 1),) and graph.units == "arbitrary"
    scale = baseline(*graph.cameras.values()) / baseline(pair[0].camera, pair[1].camera)
    assert scale * torch.stack([view.depth for view in pair]).median() == pytest.approx(2, rel=0.25)


def test_the_result_is_repeatable_and_blind_to_invalid_pixels(views):
    valid = views[0].valid.clone()
    valid[40:100, 60:130] = False
    placements = [
        estimate_cameras(
            unposed([replace(v, image=v.image.where(valid[..., None], stamp), valid=valid) for v in views[:2]])
        )
        for stamp in torch.rand(2, *SIZE, 3)
    ]
    assert torch.equal(*(graph.cameras[1].world_from_camera for graph in placements))
    assert worst_errors(placements[0], views)[0] < 0.4


def test_mixed_photos_share_one_frame_and_a_stranger_is_named(views):
    portrait, close_up = photograph(CAMERAS[1], size=SIZE[::-1]), photograph(CAMERAS[2], zoom=1.6)
    mixed = [stranger(views[0]), views[0], portrait, close_up]
    graph = estimate_cameras(unposed(mixed))
    rotation, position, focal = worst_errors(graph, mixed)

    assert rotation < 0.4 and position < 0.02 and focal < 0.02
    assert list(graph.unplaced) == [0] and torch.allclose(graph.cameras[1].world_from_camera, torch.eye(4))
    assert {index for pair in graph.pairs for index in pair} == {1, 2, 3} and len(graph.pairs) == 2


def test_a_repeated_pattern_is_not_matched_to_its_copy(views):
    wall = resize(torch.rand(SIZE[0] // 3, SIZE[1] // 3, 3), SIZE)
    wall[40:100, 110:160] = wall[40:100, 30:80]
    own, other = (SfmImage(replace(views[0], image=image)) for image in (wall, wall.roll(5, 1)))
    pixels, shifts = np.array([[96.0, 20], [55, 70]]), np.array([[5, 0], [85, 0]])
    found = grow_patches(own, other, Matches(pixels, pixels + shifts, np.stack([np.eye(2)] * 2))).matches
    assert len(found) > 2000 and np.abs(found.matched - found.pixels - (5, 0)).max() < 0.1


def test_unrelated_and_blank_photos_are_refused(views):
    for other in (stranger(views[1]), replace(views[1], image=torch.zeros(*SIZE, 3))):
        with pytest.raises(InputError, match=r"no surface in common between 0\.jpg and 1\.jpg"):
            estimate_cameras(unposed([views[0], other]))


@pytest.mark.parametrize(("angle", "calibration"), [(0.0, "exif"), (0.25, "exif"), (0.25, "unknown")])
def test_a_camera_that_only_turned_is_refused(views, angle, calibration):
    with pytest.raises(InputError, match=r"only turned.* 0\.jpg and 1\.jpg"):
        estimate_cameras(unposed([views[0], photograph(turned(CAMERAS[0], angle / 5, angle, 0.0))], calibration))


def test_given_cameras_stand_and_pair_with_a_photo_from_elsewhere(views):
    given = [views[0], photograph(turned(CAMERAS[0], 0.0, 0.05, 0.0)), views[2]]
    images = [SfmImage(view) for view in given]
    graph = keep_given_cameras(images, match_candidates([image.features for image in images]))
    assert sorted(graph.pairs) == [(0, 2), (1, 2)]
    assert all(graph.cameras[index] is view.camera for index, view in enumerate(given))


def test_a_camera_that_is_a_little_off_is_corrected(views):
    wrong = replace(views[2], camera=turned(views[2].camera, 0.012, 0.0, 0.008))
    first, second = (view.camera for view in mended((views[0], wrong)))
    corrected = Similarity.into_camera(views[0].camera).inverse().camera(Similarity.into_camera(first).camera(second))
    assert degrees_between(corrected, views[2].camera) < degrees_between(wrong.camera, views[2].camera) / 3
    assert baseline(views[0].camera, corrected) == pytest.approx(baseline(views[0].camera, wrong.camera), rel=1e-4)


def test_a_camera_that_fits_or_cannot_be_checked_is_left_alone(views):
    for second in (views[2], replace(views[2], image=torch.rand(*SIZE, 3))):
        assert mended((views[0], second))[1] is second


def test_a_network_without_poses_reads_only_the_baseline(views):
    network = build_network(replace(METHODS["mac-splat-lite"], posed=False, fusion=False, fresh_head=True))
    misled = replace(views[2], camera=turned(views[2].camera, 0.3, 0.5, 0.0))
    prediction = network((views[0], misled))
    found = prediction.ref_from_world.inverse().camera(prediction.cameras_ref[1])
    assert degrees_between(found, views[2].camera) < 0.4
    assert baseline(found, views[2].camera) < 0.02 * baseline(views[0].camera, views[2].camera)


def photos_of_a_picture(width, *steps, slant=0.0):
    picture, views = resize(torch.from_numpy(astronaut()) / 255, (96, 96), "area"), []
    for right, down, ahead in ((0.0, 0.0, 0.0), *steps):
        camera = turned(Camera(torch.eye(4), pinhole(192.0, 192.0, 96.0, 72.0), SIZE), down / 2, -right / 2, 0.0)
        camera.world_from_camera[:3, 3] = torch.tensor([right, down, ahead])
        rays = camera.rays() @ camera.rotation.T
        distances = (2 + slant * right - ahead) / (rays[..., 2:] - slant * rays[..., :1])
        on_wall = camera.position[:2] + distances * rays[..., :2]
        image = sample_bilinear(picture, 96 * (on_wall / width + 0.5)) * (on_wall.abs() < width / 2).all(-1, True)
        views.append(View(image, camera, torch.ones(SIZE).bool()))
    return views


@pytest.mark.parametrize(
    ("width", "step", "slant"), [(0.5, (-0.5, 0.0, 0.0), 0.0), (0.5, (0.5, 0.0, 0.0), 0.0), (3.0, (0.0, 0.0, 0.4), 0.6)]
)
def test_a_flat_picture_that_two_poses_fit_takes_a_third_photo(width, step, slant):
    views = photos_of_a_picture(width, step, (0.0, 0.5, 0.0), slant=slant)
    with pytest.raises(InputError, match=r"fit 0\.jpg and 1\.jpg equally well.* third photo"):
        estimate_cameras(unposed(views[:2], "exact"))
    graph = estimate_cameras(unposed(views, "exact"))
    assert not graph.unplaced and worst_errors(graph, views)[0] < 3


@pytest.mark.parametrize("step", [-0.5, 0.5])
def test_a_picture_that_is_wide_enough_to_tell_the_poses_apart_is_placed(step):
    views = photos_of_a_picture(1.2, (step, 0.0, 0.0))
    assert worst_errors(estimate_cameras(unposed(views, "exact")), views)[0] < 3


def test_a_street_whose_houses_look_alike_is_refused_not_misplaced(test_data):
    with pytest.raises(InputError, match=r"Two quite different camera positions fit .*a\.jpg and .*b\.jpg"):
        reconstruct(
            test_data / "data/unposed/street", model=build_network(replace(METHODS["mac-splat-lite"], fusion=False))
        )
