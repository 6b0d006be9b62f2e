import runpy
import subprocess
from unittest.mock import Mock

import numba

from macsplat_ns.geometry.gaussians import concatenate
from macsplat_ns.jit import compiling_ahead
from macsplat_ns.optimization import kernels as step_kernels
from macsplat_ns.optimization.views import TrainingView
from macsplat_ns.render import blending_kernels, projection_kernels
from tests.optimization.test_trainer import run_trainer
from tests.reconstruction.walls import create_gaussian_map, create_wall_view
from tests.render.scenes import scatter, tilted_camera
from tests.render.test_renderer import picture_and_gradients


def test_one_helper_starts_if_something_is_compiled_and_ends_with_the_block(monkeypatch):
    monkeypatch.setattr("macsplat_ns.jit.subprocess", Mock(Popen=(start := Mock(spec=subprocess.Popen))))
    with compiling_ahead("helper"):
        assert not start.called
        assert numba.njit(lambda: 1)() + numba.njit(lambda: 2)() == 3
        assert start.call_count == 1 and start.call_args.args[0][-1] == "helper" and not start.return_value.kill.called
    assert start.return_value.kill.called


def test_the_warm_up_compiles_the_very_kernels_that_rendering_and_optimization_need():
    kernels = (
        blending_kernels.blend_tile,
        blending_kernels.backpropagate_tile,
        projection_kernels.project_gaussians,
        projection_kernels.backpropagate_projection,
        step_kernels.compute_loss_gradients,
        step_kernels.update_gaussians,
        step_kernels.gather_gaussians,
    )
    runpy.run_module("macsplat_ns.optimization.warm_up", run_name="__main__")
    assert all(kernel.signatures for kernel in kernels)
    picture_and_gradients(scatter(tilted_camera()), tilted_camera())
    view = create_wall_view()
    run_trainer(concatenate([create_gaussian_map(view)]), [TrainingView(view)], 4)
    assert [len(kernel.signatures) for kernel in kernels] == [1] * len(kernels)
