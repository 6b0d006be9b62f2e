"""The optimization loop: its schedules of learning rate, resolution and densification."""

import bisect
import random
from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from macsplat_ns.geometry.cameras import Camera
from macsplat_ns.geometry.gaussians import Gaussians
from macsplat_ns.optimization.autograd_step import AutogradStep
from macsplat_ns.optimization.densification import densify_gaussians
from macsplat_ns.optimization.fused_step import FusedStep
from macsplat_ns.optimization.kernels import SSIM_WINDOW, AdamSettings
from macsplat_ns.optimization.options import OptimizationOptions
from macsplat_ns.optimization.state import OptimizerState
from macsplat_ns.optimization.step import Step, StepInput
from macsplat_ns.optimization.views import TrainingView
from macsplat_ns.render.projection_kernels import MIN_ALPHA
from macsplat_ns.render.renderer import rendering_device
from macsplat_ns.render.tables import unpack_gaussians


class Trainer:
    """Fits Gaussians to photos in `step_count` steps. The scene's median depth must be of the order of 1."""

    def __init__(
        self,
        gaussians: Gaussians,
        views: Sequence[TrainingView],
        step_count: int,
        max_gaussians: int,
        options: OptimizationOptions,
        device: torch.device | str = "cpu",
    ) -> None:
        self.step_count = step_count
        self.initial_count = len(gaussians.means)
        self.max_gaussians = max_gaussians
        self.options = options
        self.step_index = 0
        self.random = random.Random(0)
        self.queue: list[TrainingView] = []
        self.device = rendering_device(device)
        self.cameras = [view.camera for view in views]
        self._set_state(self._create_state(gaussians))

    def add_gaussians(self, gaussians: Gaussians) -> None:
        self._set_state(self.state.append_state(self._create_state(gaussians)))

    def get_gaussians(self) -> Gaussians:
        """Return a copy of the visible Gaussians as they are now, on `device`."""
        gaussians = unpack_gaussians(self.state.attributes)
        gaussians = gaussians[gaussians.opacities >= max(MIN_ALPHA, self.options.prune_opacity / 2)].finite()
        gaussians.quats.div_(gaussians.quats.norm(dim=1, keepdim=True))
        return gaussians

    def run_step(self, views: Sequence[TrainingView]) -> None:
        """Fit the next of `views`, which are shuffled for each epoch."""
        options = self.options
        progress = self.step_index / self.step_count
        if not self.queue:
            self.queue = self.random.sample(views, len(views))
        view = self.queue.pop()
        is_coarse = progress < options.full_resolution_progress
        camera, target = view.downsample_target(options.initial_resolution if is_coarse else 1.0)
        # The scene keeps the photos' mean exposure. A random background makes its surfaces opaque.
        mean_gain, mean_offset = torch.stack([each.exposure for each in views]).mean(0)
        inputs = StepInput(
            camera=camera,
            target=target,
            exposure=torch.stack([view.exposure[0] / mean_gain, view.exposure[1] - mean_offset]),
            background=torch.tensor([self.random.random() for _ in range(3)]),
            window_offset=(SSIM_WINDOW // 2 * self.random.randrange(2), SSIM_WINDOW // 2 * self.random.randrange(2)),
            ssim_weight=options.ssim_weight,
        )
        gradients = self.step(inputs, self._get_adam_settings(progress))
        view.apply_gradients(gradients, options.final_lr_factor**progress, options)
        self.step_index += 1

        milestones = [round(fraction * self.step_count) for fraction in options.densification_progress]
        if self.step_index in milestones:
            fraction = bisect.bisect(milestones, self.step_index) / len(milestones)
            target_count = self.initial_count * (self.max_gaussians / max(self.initial_count, 1)) ** fraction
            self._set_state(densify_gaussians(self.state, int(target_count), options))

    def _create_state(self, gaussians: Gaussians) -> OptimizerState:
        gaussians = gaussians.to(self.device)
        return OptimizerState.from_gaussians(gaussians, compute_pixel_sizes(gaussians.means, self.cameras))

    def _set_state(self, state: OptimizerState) -> None:
        self.state = state
        self.step: Step = FusedStep(state) if state.attributes.is_cpu else AutogradStep(state)

    def _get_adam_settings(self, progress: float) -> AdamSettings:
        options = self.options
        mean_lr = options.mean_lr * options.final_mean_lr_factor**progress
        other_lrs = [options.log_scale_lr, options.quaternion_lr, options.opacity_logit_lr]
        other_lrs += [options.color_lr, options.color_slope_lr]
        lrs = [mean_lr, *(lr * options.final_lr_factor**progress for lr in other_lrs)]
        scalars = [options.beta1, options.beta2, options.epsilon]
        scalars += [options.min_scale, options.max_elongation, options.max_opacity]
        return AdamSettings(np.repeat(np.array(lrs, np.float32), [3, 3, 4, 1, 3, 9]), *np.array(scalars, np.float32))


def compute_pixel_sizes(means: Float[Tensor, "count 3"], cameras: Sequence[Camera]) -> Float[Tensor, " count"]:
    """Return the smallest width that a pixel covers at each mean, among the cameras that have it in their frustum.

    Where none has, the nearest camera decides.
    """
    in_frustum = torch.full_like(means[:, 0], torch.inf)
    nearest = in_frustum.clone()
    columns = means.T.contiguous()
    for camera in cameras:
        camera = camera.to(means.device)
        x, y, z = (camera.intrinsics @ camera.rotation.T) @ (columns - camera.position[:, None])
        height, width = camera.size
        sizes = z.abs() / camera.focal.mean()
        is_inside = (x >= 0) & (x < width * z) & (y >= 0) & (y < height * z)
        torch.minimum(in_frustum, sizes.where(is_inside, torch.inf), out=in_frustum)
        torch.minimum(nearest, sizes, out=nearest)
    return in_frustum.where(in_frustum.isfinite(), nearest).clamp_min(1e-8)
