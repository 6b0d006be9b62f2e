"""`FusedStep` against `AutogradStep`, which is its reference."""

import numpy as np
import pytest
import torch

from macsplat_ns.optimization.autograd_step import AutogradStep
from macsplat_ns.optimization.fused_step import FusedStep
from macsplat_ns.optimization.kernels import IGNORED, VALID, AdamSettings
from macsplat_ns.optimization.state import OptimizerState
from macsplat_ns.optimization.step import StepInput
from macsplat_ns.optimization.trainer import compute_pixel_sizes
from macsplat_ns.optimization.views import EMPTY
from macsplat_ns.render import cpu
from macsplat_ns.render.projection_kernels import MIN_ALPHA
from macsplat_ns.render.tables import ATTRIBUTE_COUNT, unpack_table
from tests.recipe import DEVICES
from tests.render.scenes import scatter, tilted_camera

# With a large epsilon, an update depends on its gradient's magnitude and is continuous where that changes sign.
SETTINGS = AdamSettings(np.full(ATTRIBUTE_COUNT, 0.02, np.float32), *np.float32([0.8, 0.99, 0.5, 0.5, 3.0, 0.6]))


def create_inputs(size, window_offset):
    """Return a random target, with a region of ignored pixels and one of empty pixels."""
    height, width = size
    target = torch.randint(0, 256, (height, width, 4), dtype=torch.uint8)
    target[..., 3] = VALID
    target[: height // 3, : width // 3, 3] = IGNORED
    target[height // 2 :, width // 2 : width * 3 // 4, 3] = EMPTY
    exposure = torch.tensor([[0.9, 1.0, 1.2], [0.02, -0.03, 0.0]])
    return StepInput(tilted_camera(size), target, exposure, torch.tensor([0.2, 0.5, 0.9]), window_offset, 0.3)


def run_steps(step_class, gaussians, inputs, device="cpu", step_count=2):
    """Return named tensors with one column for each field: the changes of the state, and the view's gradients."""
    gaussians = gaussians.to(device)
    state = OptimizerState.from_gaussians(gaussians, compute_pixel_sizes(gaussians.means, [inputs.camera]))
    initial_attributes = state.attributes.clone()
    step = step_class(state)
    gradients = [step(inputs, SETTINGS) for _ in range(step_count)]
    return {
        "updates": unpack_table(state.attributes - initial_attributes).cpu(),
        "moments": unpack_table(state.moments).cpu(),
        "metadata": unpack_table(state.metadata).cpu(),
        "camera": gradients[-1].camera_from_world.reshape(-1, 1),
        "exposure": gradients[-1].exposure.reshape(-1, 1),
    }


def assert_columns_close(actual, expected, tolerance):
    for name, expected_values in expected.items():
        relative_errors = (actual[name] - expected_values).norm(dim=0) / expected_values.norm(dim=0)
        assert relative_errors.max() < tolerance, (name, relative_errors)


def create_gaussians(inputs):
    """Return Gaussians too sparse to reach APPROXIMATE_MIN_TRANSMITTANCE. One in seven is behind the camera.

    None is just outside the image, where only the fused step counts the padding of a block as a view.
    """
    height, width = inputs.camera.size
    gaussians = scatter(inputs.camera, count=height * width // 20 + 11, degree=1, opacity=(0.1, 0.6), overscan=0)
    gaussians.means[::7] = 2 * inputs.camera.position - gaussians.means[::7]
    return gaussians


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("size", "window_offset"),
    [((48, 64), (0, 0)), ((45, 59), (4, 0)), ((45, 59), (0, 4)), ((67, 133), (4, 4)), ((5, 7), (4, 4))],
)
def test_the_fused_step_equals_autograd(size, window_offset, device, monkeypatch):
    monkeypatch.setattr(cpu, "APPROXIMATE_BOX_ALPHA", MIN_ALPHA)
    inputs = create_inputs(size, window_offset)
    gaussians = create_gaussians(inputs)
    expected = run_steps(AutogradStep, gaussians, inputs, device)
    assert_columns_close(run_steps(FusedStep, gaussians, inputs), expected, 5e-3 if device == "cpu" else 2e-2)


def test_the_approximations_change_the_gradients_little():
    inputs = create_inputs((45, 59), (0, 0))
    gaussians = scatter(inputs.camera, count=2000, degree=1)
    actual = run_steps(FusedStep, gaussians, inputs, step_count=1)["moments"][:, :ATTRIBUTE_COUNT]
    expected = run_steps(AutogradStep, gaussians, inputs, step_count=1)["moments"][:, :ATTRIBUTE_COUNT]
    assert torch.cosine_similarity(actual, expected, 0).min() > 0.99


@pytest.mark.parametrize("step_class", [FusedStep, AutogradStep])
def test_a_fully_ignored_target_has_no_gradients(step_class):
    inputs = create_inputs((20, 30), (4, 0))
    inputs.target[..., 3] = IGNORED
    results = run_steps(step_class, create_gaussians(inputs), inputs)
    assert not any(results[name].any() for name in ("moments", "camera", "exposure"))
    assert results["updates"].isfinite().all()


@pytest.mark.parametrize("step_class", [FusedStep, AutogradStep])
def test_a_non_finite_gaussian_corrupts_no_other(step_class):
    inputs = create_inputs((20, 30), (0, 0))
    gaussians = create_gaussians(inputs)
    expected = run_steps(step_class, gaussians[2:], inputs)
    gaussians.means[0] = torch.nan
    gaussians.scales[1] = torch.inf
    actual = run_steps(step_class, gaussians, inputs)
    count = len(gaussians.means)
    torch.testing.assert_close(actual["updates"][2:count], expected["updates"][: count - 2], atol=1e-4, rtol=0)
    torch.testing.assert_close(actual["camera"], expected["camera"], atol=0.1, rtol=1e-3)
