import pytest
import torch

from macsplat_ns.render.renderer import render, render_views
from tests.recipe import DEVICES
from tests.render.scenes import scatter, tilted_camera


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("degree", "count"), [(0, 150), (1, 150), (2, 150), (1, 0)])
def test_render_views_equals_render(degree, count, device):
    camera = tilted_camera()
    gaussians = scatter(camera, count, degree).to(device)
    gaussians.means[:1] = torch.nan
    cameras = [each.to(device) for each in (camera, camera.resized((70, 141)), camera.cropped(3.0, 20.0, (9, 5)))]
    background = torch.tensor([0.2, 0.5, 0.9], device=device)
    renderings = list(render_views(gaussians, cameras, background))  # later views must not overwrite earlier ones
    for rendering, each in zip(renderings, cameras, strict=True):
        torch.testing.assert_close(vars(rendering), vars(render(gaussians, each, background)), atol=1e-5, rtol=1e-5)
