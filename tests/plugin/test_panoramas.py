"""Fisheye and equirectangular cameras, against nerfstudio's own rays."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from nerfstudio.cameras.camera_paths import get_path_from_json
from nerfstudio.scripts.render import RenderCameraPath
from nerfstudio.utils.eval_utils import eval_setup
from PIL import Image

from macsplat_ns.geometry.gaussians import Gaussians, sh_from_colour
from macsplat_ns.plugin.panoramas import render_through
from macsplat_ns.plugin.viewing import as_outputs
from macsplat_ns.render.renderer import render
from tests.plugin.tiny_runs import tiny_config, train

TURNED = [0, 0, 1, 1, 1, 0, 0, 2, 0, 1, 0, 3, 0, 0, 0, 1]  # at (1, 2, 3), in integers as a hand would write them


def camera_path(kind, matrix=TURNED, size=(33, 65), fov=120):
    keyframes = [{"camera_to_world": matrix, "fov": fov}]
    return {"camera_type": kind, "render_height": size[0], "render_width": size[1], "camera_path": keyframes}


@pytest.mark.parametrize(("kind", "fov"), [("fisheye", 120), ("fisheye", 20), ("equirectangular", 50)])
def test_each_pixel_shows_what_lies_along_its_ray(kind, fov):
    """From inside a sphere of radius 2 whose colour is its direction."""
    count = 20_000
    directions = F.normalize(torch.randn(count, 3), dim=-1)
    sphere = Gaussians(
        means=torch.tensor([1, 2, 3]) + 2 * directions,
        scales=torch.full((count, 3), 0.04),
        quats=torch.tensor([1.0, 0, 0, 0]).repeat(count, 1),
        opacities=torch.ones(count),
        sh=sh_from_colour(0.5 + 0.5 * directions)[:, None],
    )
    cameras = get_path_from_json(camera_path(kind, size=(129, 257), fov=fov))
    outputs = as_outputs(render_through(cameras, lambda pinhole: render(sphere, pinhole)))
    reference = get_path_from_json(camera_path(kind, [float(each) for each in TURNED], (129, 257), fov))
    error = outputs["rgb"] - (0.5 + 0.5 * reference.generate_rays(0).directions)
    assert outputs["rgb"].isfinite().all() and error.abs().nanmean() < 0.02
    assert (outputs["depth"] - 2).abs().mean() < 0.08 and outputs["accumulation"].mean() > 0.98


def test_ns_render_draws_a_panorama_and_refuses_a_stereo_one(stand_ins, tmp_path):
    train(config := tiny_config(stand_ins, tmp_path, "mac-splat-lite", max_num_iterations=1))
    run = config.get_base_dir() / "config.yml"
    camera = eval_setup(run)[1].datamanager.eval_dataset.cameras[0]

    def ns_render(kind):
        path = camera_path(kind, [*camera.camera_to_worlds.flatten().tolist(), 0, 0, 0, 1]) | {"seconds": 1}
        (tmp_path / "path.json").write_text(json.dumps(path))
        options = {"camera_path_filename": tmp_path / "path.json", "output_format": "images"}
        RenderCameraPath(run, tmp_path / kind, "png", rendered_output_names=["rgba"], **options).main()
        return np.asarray(Image.open(tmp_path / kind / "00000.png"))[..., 3]

    # A pair of photos fills the middle of the horizon, and much less of it than a pinhole's 90 degrees would say.
    horizon = ns_render("equirectangular")[16] > 128
    field_of_view = 2 * np.degrees(np.arctan(float(camera.width / 2 / camera.fx)))
    assert horizon[32] and field_of_view - 10 < 360 * horizon.mean() < 2 * field_of_view
    with pytest.raises(SystemExit, match=r"VR180_L cannot be drawn.*camera_type"):
        ns_render("vr180")
