"""One optimization step in PyTorch, on any device. It runs on CUDA, and is the reference for `fused_step`."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from macsplat_ns.geometry.gaussians import Gaussians
from macsplat_ns.optimization.kernels import (
    CLIPPED_LEVEL,
    ERROR_SUM,
    FIRST_BIAS,
    IGNORED,
    MIN_OPACITY,
    MIN_WEIGHT_SUM,
    PIXEL_SIZE,
    SECOND_BIAS,
    SSIM_C1,
    SSIM_C2,
    SSIM_WINDOW,
    VALID,
    VIEW_COUNT,
    AdamSettings,
)
from macsplat_ns.optimization.state import OptimizerState
from macsplat_ns.optimization.step import StepInput, ViewGradients
from macsplat_ns.render.renderer import compute_camera_from_world, get_rasterizer
from macsplat_ns.render.tables import (
    COLOR,
    MEAN,
    OPACITY,
    QUATERNION,
    SCALE,
    pack_table,
    split_attributes,
    unpack_table,
)


class AutogradStep:
    def __init__(self, state: OptimizerState) -> None:
        self.state = state

    @torch.enable_grad()
    def __call__(self, inputs: StepInput, settings: AdamSettings) -> ViewGradients:
        device = self.state.attributes.device
        camera = inputs.camera.to(device)
        rows = unpack_table(self.state.attributes).requires_grad_()
        camera_from_world = compute_camera_from_world(camera).requires_grad_()
        exposure = inputs.exposure.to(device, copy=True).requires_grad_()

        means, scales, quats, opacities, base_colors, color_slopes = split_attributes(rows)
        directions = F.normalize(means.detach() - camera.position, dim=1)
        colors = (base_colors + (color_slopes.unflatten(1, (3, 3)) * directions[..., None]).sum(1)).clamp_min(0)
        gaussians = Gaussians(means, scales, quats, opacities[:, 0], base_colors[:, None])
        layers = get_rasterizer(device)(gaussians, colors, camera_from_world, camera)
        loss, errors = _compute_loss(layers, exposure, inputs)

        # The gradient of a color channel by a Gaussian's color is its blending weight.
        per_pixel = F.pad(torch.stack([errors, torch.ones_like(errors)], -1), (0, 3))
        (weighted_sums,) = torch.autograd.grad(layers, colors, per_pixel, retain_graph=True)
        row_gradients, *view_gradients = torch.autograd.grad(loss, [rows, camera_from_world, exposure])
        self._update_gaussians(pack_table(row_gradients), pack_table(weighted_sums), settings)
        return ViewGradients(*(gradient.cpu() for gradient in view_gradients))

    @torch.no_grad()
    def _update_gaussians(
        self,
        gradients: Float[Tensor, "groups 23 16"],
        weighted_sums: Float[Tensor, "groups 3 16"],
        settings: AdamSettings,
    ) -> None:
        """Apply `kernels.update_gaussians`."""
        attributes = self.state.attributes
        metadata = self.state.metadata
        is_seen = weighted_sums[:, 1:2] > MIN_WEIGHT_SUM
        seen = is_seen.float()
        metadata[:, VIEW_COUNT, None] += seen
        metadata[:, ERROR_SUM, None] += weighted_sums[:, :1] * seen
        first_rate = seen * float(1 - settings.beta1)
        second_rate = seen * float(1 - settings.beta2)
        first_bias = metadata[:, FIRST_BIAS, None].lerp_(torch.ones_like(seen), first_rate).clamp_min(1e-6)
        second_bias = metadata[:, SECOND_BIAS, None].lerp_(torch.ones_like(seen), second_rate).clamp_min(1e-6)

        pixel_sizes = metadata[:, PIXEL_SIZE, None]
        means = attributes[:, MEAN:SCALE]
        scales = attributes[:, SCALE:QUATERNION]
        opacities = attributes[:, OPACITY, None]
        step_lengths = (_compute_median_scales(scales) * pixel_sizes).sqrt()
        gradients = gradients.where(is_seen, 0).nan_to_num_(0, 0, 0)
        gradients[:, MEAN:SCALE] *= step_lengths
        gradients[:, SCALE:QUATERNION] *= scales
        gradients[:, OPACITY, None] *= opacities * (1 - opacities)
        first, second = self.state.moments.chunk(2, 1)
        first.lerp_(gradients, first_rate)
        second.lerp_(gradients.square(), second_rate)
        learning_rates = torch.from_numpy(settings.learning_rates).to(attributes)[:, None]
        updates = (
            first * (-seen / first_bias) * learning_rates / ((second / second_bias).sqrt() + float(settings.epsilon))
        )

        means.addcmul_(updates[:, MEAN:SCALE], step_lengths)
        scales.mul_(updates[:, SCALE:QUATERNION].exp()).clamp_(min=pixel_sizes * seen * float(settings.min_scale))
        scales.clamp_(max=(_compute_median_scales(scales) * float(settings.max_elongation)).where(is_seen, torch.inf))
        updated_opacities = (opacities.logit() + updates[:, OPACITY, None]).sigmoid()
        opacities.copy_(updated_opacities.clamp(MIN_OPACITY, float(settings.max_opacity)).where(is_seen, opacities))
        attributes[:, QUATERNION:OPACITY] += updates[:, QUATERNION:OPACITY]
        attributes[:, COLOR:] += updates[:, COLOR:]


def _compute_loss(
    layers: Float[Tensor, "height width 5"], exposure: Float[Tensor, "2 3"], inputs: StepInput
) -> tuple[Float[Tensor, ""], Float[Tensor, "height width"]]:
    """Return the loss of `kernels.compute_loss_gradients`, and each pixel's absolute error."""
    height, width = inputs.camera.size
    top, left = inputs.window_offset
    padding = 0, 0, left, -(width + left) % SSIM_WINDOW, top, -(height + top) % SSIM_WINDOW
    layers = F.pad(layers, padding)
    target = F.pad(inputs.target.to(layers.device), padding, value=IGNORED)
    background = inputs.background.to(layers.device)
    is_valid = target[..., 3:] == VALID

    gain, offset = exposure
    fixed_gain, fixed_offset = exposure.detach()
    color = layers[..., :3] + (1 - layers[..., 4:]) * background
    y = (target[..., :3] / 255).where(is_valid, fixed_gain * background + fixed_offset)
    x = (gain * color + offset).where(is_valid, fixed_gain * color + fixed_offset).where(target[..., 3:] != IGNORED, y)
    x = x.where(x.minimum(y) <= CLIPPED_LEVEL, x.detach().minimum(y))
    errors = (x - y).abs()

    moments = (
        torch.cat([x, y, x * x + y * y, x * y], -1).unflatten(1, (-1, SSIM_WINDOW)).unflatten(0, (-1, SSIM_WINDOW))
    )
    mean_x, mean_y, mean_squares, mean_products = moments.mean((1, 3)).chunk(4, -1)
    squared_means = mean_x * mean_x + mean_y * mean_y
    luminance = (2 * mean_x * mean_y + SSIM_C1) / (squared_means + SSIM_C1)
    structure = (2 * (mean_products - mean_x * mean_y) + SSIM_C2) / (mean_squares - squared_means + SSIM_C2)
    dissimilarity = (1 - luminance * structure).sum() * SSIM_WINDOW**2
    loss = (1 - inputs.ssim_weight) * errors.sum() + inputs.ssim_weight * dissimilarity
    return loss, errors.detach().sum(-1)[top : top + height, left : left + width]


def _compute_median_scales(scales: Float[Tensor, "groups 3 16"]) -> Float[Tensor, "groups 1 16"]:
    x, y, z = scales.chunk(3, 1)
    return z.clamp(x.minimum(y), x.maximum(y))
