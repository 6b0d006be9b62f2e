"""Depth maps in other units, with hole codes, or of other photos."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import macsplat_ns
from macsplat_ns.data.loading import load_view
from macsplat_ns.data.readers.captures import write_capture
from macsplat_ns.data.scenes import Frame
from macsplat_ns.errors import InputError
from tests.reconstruction.room import photograph
from tests.reconstruction.stand_in import stand_in

SIZE = (192, 256)
HOLE = np.s_[60:100, 100:160]


@pytest.fixture(scope="module")
def views():
    return [photograph(index, SIZE) for index in (2, 3, 4)]


def write_depth_capture(directory, views, depth_maps):
    """Write uint16 maps as PNG files, and others as NumPy files."""
    frames = []
    for index, (view, depth_map) in enumerate(zip(views, depth_maps, strict=True)):
        image_path = directory / f"{index}.png"
        Image.fromarray((255 * view.image).round().byte().numpy()).save(image_path)
        if depth_map.dtype == np.uint16:
            depth_path = directory / f"depth_{index}.png"
            Image.fromarray(depth_map).save(depth_path)
        else:
            depth_path = directory / f"depth_{index}.npy"
            np.save(depth_path, depth_map)
        frames.append(Frame(image_path, view.camera, depth_path=depth_path))
    write_capture(directory / "transforms.json", frames)
    return frames


def reconstruct_with_depth(directory, views, depth_maps):
    write_depth_capture(directory, views, depth_maps)
    return macsplat_ns.reconstruct(directory, model=stand_in(views, has_faults=False), refine=0)


def compute_depth_ratios(scene, view):
    return scene.render(view.camera).depth / view.depth


@pytest.mark.parametrize(
    ("steps_per_meter", "dtype"), [(5000, np.uint16), (256, np.uint16), (1250, np.uint16), (1, np.float32)]
)
def test_a_common_scale_factor_is_corrected_and_reported(tmp_path, views, caplog, steps_per_meter, dtype):
    depth_maps = [(steps_per_meter * view.depth.numpy()).astype(dtype) for view in views[:2]]
    scene = reconstruct_with_depth(tmp_path, views[:2], depth_maps)
    assert compute_depth_ratios(scene, views[0]).median() == pytest.approx(1, abs=0.02)
    assert scene.units == "given"
    (record,) = [record for record in caplog.records if "depth_0" in record.getMessage()]
    assert record.args[1] == pytest.approx(steps_per_meter, rel=0.02)


@pytest.mark.parametrize(("code", "dtype"), [(0, np.uint16), (65535, np.uint16), (1e10, np.float32)])
def test_millimeters_are_kept_and_hole_codes_make_no_distant_gaussians(tmp_path, views, caplog, code, dtype):
    depth_maps = [(1000 * view.depth.numpy()).astype(dtype) for view in views[:2]]
    depth_maps[0][HOLE] = code
    scene = reconstruct_with_depth(tmp_path, views[:2], depth_maps)
    distances = (scene.gaussians.means - views[0].camera.position).norm(dim=1)
    assert distances.max() < 2 * views[0].depth.max()
    assert compute_depth_ratios(scene, views[0])[HOLE].median() == pytest.approx(1, abs=0.02)
    assert scene.units == "metres"
    assert "depth_0" not in caplog.text


def test_training_views_have_no_depth_at_saturated_pixels(tmp_path, views):
    depth_map = np.full(SIZE, 40_000, np.uint16)
    depth_map[HOLE] = 65535
    (frame,) = write_depth_capture(tmp_path, views[:1], [depth_map])
    expected = torch.full(SIZE, 40.0)
    expected[HOLE] = 0
    torch.testing.assert_close(load_view(frame, SIZE).depth, expected)


def test_maps_with_different_scales_are_refused(tmp_path, views):
    depth_maps = [1000 * views[0].depth.numpy(), 3000 * views[1].depth.numpy()]
    with pytest.raises(InputError, match=r"depth_\d\.npy disagrees with triangulated matches"):
        reconstruct_with_depth(tmp_path, views[:2], depth_maps)


def test_disparity_is_refused(tmp_path, views):
    with pytest.raises(InputError, match="not disparity"):
        reconstruct_with_depth(tmp_path, views[:2], [1000 / view.depth.numpy() for view in views[:2]])


def test_one_inconsistent_map_among_three_is_ignored(tmp_path, views, caplog):
    depth_maps = [factor * view.depth.numpy() for factor, view in zip((1000, 1000, 500), views, strict=True)]
    scene = reconstruct_with_depth(tmp_path, views, depth_maps)
    assert compute_depth_ratios(scene, views[2]).median() == pytest.approx(1, abs=0.02)
    assert "depth_2.npy disagrees with triangulated matches, so it is ignored" in caplog.text


def test_depth_without_matches_is_reported_as_unverified(tmp_path, views, caplog):
    textureless = [replace(view, image=torch.linspace(0, 1, 256)[:, None].expand(*SIZE, 3)) for view in views[:2]]
    textureless[1] = replace(textureless[1], image=1 - textureless[1].image)
    scene = reconstruct_with_depth(tmp_path, textureless, [1000 * view.depth.numpy() for view in textureless])
    assert compute_depth_ratios(scene, views[0]).median() == pytest.approx(1, abs=0.02)
    assert "to verify the scale of the depth in" in caplog.text
