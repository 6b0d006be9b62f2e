import json
from copy import copy
from dataclasses import replace

import av
import numpy as np
import pytest
import torch
from PIL import Image

import macsplat_ns
from macsplat_ns import InputError
from macsplat_ns.data.readers.captures import read_colmap_project
from macsplat_ns.geometry.cameras import baseline, swap_opengl_axes
from macsplat_ns.geometry.gaussians import SH_CONSTANT
from macsplat_ns.network.building import build_network
from macsplat_ns.network.settings import METHODS
from macsplat_ns.reconstruction import saving
from macsplat_ns.reconstruction.rendering import render_camera_file


def lite(side):
    return build_network(replace(METHODS["mac-splat-lite"], image_size=side, fusion=False)).eval()


def psnr(scene, frame):
    photo = torch.tensor(np.asarray(Image.open(frame.image_path)) / 255)
    return -10 * (scene.render(frame.camera).colour - photo).square().mean().log10()


@pytest.fixture(scope="module")
def scene(room_selection):
    """Two photos without cameras, and one of nothing."""
    photos = [np.asarray(Image.open(frame.image_path)) for frame in room_selection.context]
    stray = np.random.default_rng(0).integers(0, 256, (192, 256, 3), np.uint8)
    distance = baseline(*(frame.camera for frame in room_selection.context))
    intrinsics = room_selection.context[0].camera.intrinsics
    return macsplat_ns.reconstruct(
        [*photos, stray], model=lite(256), refine=0, intrinsics=intrinsics, baseline=distance
    )


@pytest.fixture(scope="module")
def folder(scene, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(saving, "VIDEO_FRAMES_PER_PHOTO", 2)
        patch.setattr(saving, "VIDEO_SIZE", (63, 63))
        scene.save(folder := tmp_path_factory.mktemp("result"), export=["spz", "colmap", "depth", "video"])
    return folder


def test_a_baseline_gives_true_depths(scene, folder, room_selection):
    true = np.asarray(Image.open(room_selection.context[0].depth_path)) / 1000
    assert scene.units == "given"
    assert np.median(np.abs(np.load(folder / "depth/01_photo.npy") / true - 1)) < 0.08


def test_the_splat_shows_each_photo_from_its_camera(scene):
    assert min(psnr(scene, frame) for frame in scene.frames) > 22
    assert scene.cameras[0].position.norm() < 1e-5 and scene.cameras[0].rotation[1, 1] > 0.7


def test_the_report_is_true_and_is_kept(scene, folder):
    assert scene.report.psnr == pytest.approx([float(psnr(scene, frame)) for frame in scene.frames], abs=1)
    assert macsplat_ns.load(folder).report == scene.report and not list(scene.report.list_warnings("ab"))


def test_a_result_that_is_mostly_a_guess_says_so(room_selection, caplog):
    photos = [np.array(Image.open(frame.image_path)) for frame in room_selection.context]
    photos[1][:, 96:] = np.random.default_rng(0).integers(0, 256, (256, 160, 3))
    cameras = [frame.camera for frame in room_selection.context]
    macsplat_ns.reconstruct(photos, cameras=cameras, model=lite(256), refine=0)
    assert "of the scene was measured" in caplog.text and "differs visibly from" in caplog.text


def test_a_camera_of_numpy_arrays_renders_alike(scene):
    camera = scene.cameras[0]
    arrays = copy(camera)  # the tests' shape checks would refuse them in the constructor
    vars(arrays).update(
        world_from_camera=camera.world_from_camera.double().numpy(), intrinsics=camera.intrinsics.numpy()
    )
    assert torch.equal(scene.render(arrays).colour, scene.render(camera).colour)


def test_a_photo_that_cannot_be_placed_is_named(scene, folder):
    assert list(scene.unplaced) == ["photo 3"] and len(scene.cameras) == 2
    assert json.loads((folder / "transforms.json").read_text())["unplaced"] == scene.unplaced


def test_what_is_saved_is_read_back(scene, folder):
    loaded, camera = macsplat_ns.load(folder), scene.cameras[1]
    torch.testing.assert_close(loaded.render(loaded.cameras[1]).colour, scene.render(camera).colour, atol=0.02, rtol=0)
    colmap = read_colmap_project(folder).frames[1]
    assert colmap.image_path == loaded.frames[1].image_path
    torch.testing.assert_close(colmap.camera.world_from_camera, camera.world_from_camera, atol=1e-4, rtol=0)
    with av.open(str(folder / "flight.mp4")) as video:
        assert [(frame.width, frame.height) for frame in video.decode()] == [(64, 64)] * 6


def test_both_kinds_of_camera_file_are_rendered(scene, folder, tmp_path):
    camera, splat = scene.cameras[0], folder / "splat.ply"
    fov = float(2 * torch.atan(128 / camera.focal[1]).rad2deg())
    stop = {"camera_to_world": swap_opengl_axes(camera.world_from_camera).flatten().tolist(), "fov": fov}
    (tmp_path / "path.json").write_text(json.dumps({"render_height": 256, "render_width": 256, "camera_path": [stop]}))
    assert render_camera_file(splat, tmp_path / "path.json", tmp_path / "a", video=False, overwrite=False) == 1
    assert render_camera_file(splat, folder / "transforms.json", tmp_path / "b", video=False, overwrite=False) == 2
    first, second = (np.asarray(Image.open(tmp_path / name / "00000.png")) / 255 for name in "ab")
    assert np.abs(first - second).mean() < 0.02 < first.std()
    with pytest.raises(InputError, match="holds a reconstruction"):
        render_camera_file(splat, tmp_path / "path.json", folder, video=False, overwrite=True)


def test_splatfacto_can_start_from_the_folder(scene, folder):
    from nerfstudio.data.dataparsers.nerfstudio_dataparser import NerfstudioDataParserConfig

    parser = NerfstudioDataParserConfig(data=folder, load_3D_points=True).setup()
    train, *others = (parser.get_dataparser_outputs(split) for split in ("train", "val", "test"))
    assert [len(outputs.image_filenames) for outputs in (train, *others)] == [2, 1, 1]
    assert len(train.metadata["points3D_xyz"]) > 10_000 and train.metadata["points3D_rgb"].float().std() > 10


def test_gaussians_fall_on_their_pixels_in_large_off_centre_photos(room_selection, tmp_path):
    from nerfstudio.data.dataparsers.nerfstudio_dataparser import NerfstudioDataParserConfig

    from macsplat_ns.plugin.cameras import from_nerfstudio

    photos, cameras = [], []
    for frame in room_selection.context:
        photos.append(Image.open(frame.image_path).resize((4032, 3024), Image.Resampling.BILINEAR, (0, 0, 224, 168)))
        cameras.append(frame.camera.cropped(0.0, 0.0, (168, 224)).resized((3024, 4032)))
    macsplat_ns.reconstruct(photos, model=lite(128), refine=0, cameras=cameras).save(tmp_path)
    untouched = {"orientation_method": "none", "center_method": "none", "auto_scale_poses": False}
    outputs = NerfstudioDataParserConfig(data=tmp_path, **untouched).setup().get_dataparser_outputs()
    camera, gaussians = from_nerfstudio(outputs.cameras), macsplat_ns.load(tmp_path).gaussians
    torch.testing.assert_close(camera.intrinsics, cameras[0].intrinsics)
    pixels, depth = camera.project(gaussians.means)
    seen, photo = camera.contains(pixels - 32, depth) & camera.contains(pixels + 32, depth), np.array(photos[0]) / 255
    colours = (0.5 + SH_CONSTANT * gaussians.sh[seen, 0]).numpy()

    def error(*shift):
        x, y = (pixels[seen] + torch.tensor(shift)).long().T.numpy()
        return np.abs(photo[y, x] - colours).mean()

    # One pixel of the network's is 31.5 of the photo's.
    assert error(0, 0) < min(error(10, 0), error(-10, 0), error(0, 10), error(0, -10))
