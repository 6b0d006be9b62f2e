import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from macsplat_ns.geometry.cameras import Camera, pinhole
from macsplat_ns.geometry.gaussians import concatenate
from macsplat_ns.render.renderer import render
from tests.render.oracle import render_oracle
from tests.render.scenes import scatter, tilted_camera

BACKGROUND = torch.tensor([0.2, 0.5, 0.9])
OUTPUTS = ("colour", "depth", "alpha")
INPUTS = ("means", "scales", "quats", "opacities", "sh", "world_from_camera")
TOLERANCE = {"cpu": 2e-4, "cuda": 2e-3}  # gsplat is built with fast math
SCENES = {
    "degree 0": {},
    "degree 1": {"degree": 1},
    "degree 2": {"degree": 2},
    "degree 3": {"degree": 3},
    "tiny": {"sigma": (0.001, 0.5), "count": 800},
    "long": {"sigma": (0.1, 20.0)},
    "off screen": {"sigma": (2.0, 20.0), "overscan": 1.0},
    "behind": {"depth": (-2.0, 2.0)},
    "at the near plane": {"depth": (-0.01, 0.05), "count": 40},
    "opaque": {"sigma": (5.0, 40.0), "opacity": (0.9, 2.0), "count": 60},
    "faint": {"opacity": (-0.005, 0.02)},
    "huge": {"sigma": (50.0, 2000.0)},
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def leaves(gaussians, camera, device):
    """Copies that take gradients, and their tensors in the order of INPUTS."""
    gaussians = gaussians.map(lambda tensor: tensor.to(device, copy=True).requires_grad_())
    world_from_camera = camera.world_from_camera.to(device, copy=True).requires_grad_()
    camera = replace(camera.to(device), world_from_camera=world_from_camera)
    return gaussians, camera, (*gaussians.tensors(), world_from_camera)


def picture_and_gradients(gaussians, camera, device="cpu"):
    gaussians, camera, inputs = leaves(gaussians, camera, device)
    rendering = render(gaussians, camera, BACKGROUND)
    picture = torch.dstack([rendering.colour, rendering.depth, rendering.alpha])
    return picture.detach(), *torch.autograd.grad(picture.square().mean(), inputs)


def assert_near(actual, expected, tolerance, name="", floor=0.0):
    """Within a share of the largest expected value, or of `floor` if that is more."""
    limit = tolerance * max(float(expected.detach().abs().max()), floor)
    assert_close(actual.cpu().double(), expected.cpu().double(), rtol=0, atol=limit, msg=lambda text: f"{name}: {text}")


def assert_matches_oracle(gaussians, camera, device, compared=OUTPUTS):
    *oracle_scene, oracle_inputs = leaves(gaussians, camera, "cpu")
    *oracle_outputs, borderline = render_oracle(*oracle_scene, BACKGROUND)
    assert borderline.float().mean() < 0.1
    *scene, inputs = leaves(gaussians, camera, device)
    rendering = render(*scene, BACKGROUND)

    for output in compared:
        oracle_output = oracle_outputs[OUTPUTS.index(output)]
        actual, expected = getattr(rendering, output).cpu()[~borderline], oracle_output[~borderline]
        assert expected.any()
        assert_near(actual, expected, TOLERANCE[device], output)
        weights = torch.randn_like(actual)
        grads, oracle_grads = (
            torch.autograd.grad((values * weights).sum(), sources, retain_graph=True, materialize_grads=True)
            for values, sources in ((actual, inputs), (expected, oracle_inputs))
        )
        for name, grad, oracle_grad in zip(INPUTS, grads, oracle_grads, strict=True):
            # Some gradients all but cancel, such as alpha's once every pixel is full, and leave only rounding.
            assert_near(grad, oracle_grad, 5 * TOLERANCE[device], f"{output} by {name}", floor=0.05)


@pytest.mark.parametrize("scene", SCENES)
def test_values_and_gradients_match_the_oracle(scene, device):
    camera = tilted_camera()
    assert_matches_oracle(scatter(camera, **SCENES[scene]), camera, device)


@pytest.mark.parametrize("size", [(1, 37), (70, 3), (32, 32), (97, 17)])
def test_any_image_size_matches_the_oracle(size, device):
    camera = tilted_camera(size)
    assert_matches_oracle(scatter(camera, count=40), camera, device)


def test_equal_depths_keep_their_order(device):
    camera = Camera(torch.eye(4), pinhole(40.0, 40.0, 20.0, 20.0), (40, 40))
    # Only colour shows the order. Depth is constant here, so its gradients are nothing but rounding.
    assert_matches_oracle(scatter(camera, depth=(2.0, 2.0)), camera, device, compared=("colour", "alpha"))


def test_splitting_the_work_changes_nothing(device, monkeypatch):
    camera = tilted_camera()
    gaussians = scatter(camera, sigma=(0.5, 10.0))
    whole = picture_and_gradients(gaussians, camera, device)
    limits = {"cpu": {"GROUPS_PER_TASK": 16, "TILE_SIZE": (8, 16)}, "cuda": {"MAX_PAIRS": 1}}
    for name, value in limits[device].items():
        monkeypatch.setattr(f"macsplat_ns.render.{device}.{name}", value)
    for actual, expected in zip(picture_and_gradients(gaussians, camera, device), whole, strict=True):
        assert_near(actual, expected, TOLERANCE[device])


@pytest.mark.parametrize("scene", [{"count": 0}, {"count": 0, "degree": 2}, {"depth": (-2.0, -1.0)}])
def test_nothing_in_view_gives_the_background_and_zero_gradients(scene, device):
    camera = tilted_camera()
    picture, *grads = picture_and_gradients(scatter(camera, **scene), camera, device)
    assert torch.equal(picture.cpu(), torch.tensor([*BACKGROUND, 0, 0]).expand(*camera.size, 5))
    assert not any(grad.any() for grad in grads)


def test_the_default_background_is_black(device):
    camera = tilted_camera()
    gaussians = scatter(camera).map(lambda tensor: tensor.to(device))
    assert torch.equal(render(gaussians, camera).colour, render(gaussians, camera, torch.zeros(3)).colour)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_non_finite_gaussians_are_left_out(poison, device):
    camera = tilted_camera()
    good, bad = scatter(camera, degree=1), scatter(camera, count=5, degree=1)
    for index, field in enumerate(bad.tensors()):
        field.view(5, -1)[index, 0] = poison
    picture, *grads, grad_camera = picture_and_gradients(concatenate([bad, good]), camera, device)
    actual = picture, *(grad[5:] for grad in grads), grad_camera
    for values, expected in zip(actual, picture_and_gradients(good, camera, device), strict=True):
        assert_near(values, expected, TOLERANCE[device])
    assert not any(grad[:5].any() for grad in grads)


def test_degenerate_gaussians_give_finite_values_and_gradients():
    camera = tilted_camera()
    gaussians = scatter(camera, degree=1)
    gaussians.scales[:5] = 0
    gaussians.scales[5:10] = 1e30
    gaussians.scales[10:15, 0] = 1e8
    gaussians.quats[15:20] = 0
    gaussians.means[20] = camera.position
    gaussians.means[21] = 1e30
    assert all(values.isfinite().all() for values in picture_and_gradients(gaussians, camera))


def test_mixed_precision_renders_in_float32(device):
    camera = tilted_camera()
    gaussians = scatter(camera, degree=2).map(lambda tensor: tensor.to(device, torch.bfloat16))
    with torch.autocast(device, torch.bfloat16):
        colour = render(gaussians, camera).colour
    assert torch.equal(colour, render(gaussians.map(torch.Tensor.float), camera).colour)


def test_half_a_million_gaussians_that_each_cover_the_image_fit_in_memory(device):
    camera = tilted_camera((512, 512))
    gaussians = scatter(camera, count=524_288, sigma=(500.0, 1000.0))
    picture_and_gradients(gaussians[:1], camera, device)  # compiling is not what is measured
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        picture, *grads = picture_and_gradients(gaussians, camera, device)
        peak = torch.cuda.max_memory_allocated() - before
    else:
        tracemalloc.start()  # sees NumPy's and numba's arrays
        picture, *grads = picture_and_gradients(gaussians, camera, device)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < {"cpu": 0.5e9, "cuda": 3e9}[device]  # listing each Gaussian's tiles would take 13e9
    assert picture[..., 4].min() > 0.99
    assert all(grad.isfinite().all() and grad.any() for grad in grads)


def test_the_cpu_repeats_itself_exactly_whatever_the_threads(monkeypatch):
    camera = tilted_camera((130, 90))
    gaussians = scatter(camera, count=70_000, sigma=(0.1, 10.0), opacity=(0.0, 0.05))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    expected = picture_and_gradients(gaussians, camera)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    with ThreadPoolExecutor(3) as callers:
        for results in callers.map(lambda _: picture_and_gradients(gaussians, camera), range(3)):
            assert all(map(torch.equal, results, expected))


def test_importing_the_renderer_loads_no_kernels():
    check = "import sys, macsplat_ns.render.renderer; assert not {'numba', 'gsplat'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
