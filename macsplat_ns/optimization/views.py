"""The photos that the Gaussians are fitted to, each with an exposure and perhaps a pose that Adam refines."""

from dataclasses import replace

import cv2
import torch
from jaxtyping import Float, UInt8
from torch import Tensor

from macsplat_ns.geometry.cameras import Camera
from macsplat_ns.geometry.transforms import rotation_by
from macsplat_ns.geometry.views import View
from macsplat_ns.optimization.kernels import IGNORED, VALID
from macsplat_ns.optimization.options import OptimizationOptions
from macsplat_ns.optimization.step import ViewGradients
from macsplat_ns.render.renderer import compute_camera_from_world

EMPTY = 128  # the alpha byte of a pixel that must show the background


class TrainingView:
    """It stores four bytes a pixel, so that hundreds of photos fit in memory."""

    def __init__(self, view: View, is_pose_fixed: bool = True, is_mask_empty: bool = False) -> None:
        """With `is_mask_empty`, nothing may be drawn in the view's invalid pixels. Otherwise they are ignored."""
        self.invalid_alpha = EMPTY if is_mask_empty else IGNORED
        alpha = torch.where(view.valid, VALID, self.invalid_alpha).byte()
        self.pixels = torch.dstack([(view.image * 255).round_().clamp_(0, 255).byte(), alpha])
        self.camera = view.camera
        self.is_pose_fixed = is_pose_fixed
        self.exposure = torch.tensor([[1.0] * 3, [0.0] * 3])
        self.moments = torch.zeros(2, 4, 3)  # of the gain, the offset, the rotation and the translation
        self.update_count = 0

    def to_view(self, long_side: int | None = None) -> View:
        """Return the photo with at most `long_side` pixels along each side."""
        camera, pixels = self.downsample_target(long_side / max(self.camera.size) if long_side else 1.0)
        return View(pixels[..., :3] / 255, camera, pixels[..., 3] == VALID)

    def to_compensated_view(self, long_side: int | None = None) -> View:
        """As `to_view`, at the scene's exposure."""
        view = self.to_view(long_side)
        return replace(view, image=view.image.sub_(self.exposure[1]).div_(self.exposure[0]))

    def downsample_target(self, resolution: float) -> tuple[Camera, UInt8[Tensor, "height width 4"]]:
        """Return the camera and the pixels at `resolution` times their size. Partly valid pixels are ignored."""
        if resolution >= 1:
            return self.camera, self.pixels
        camera = self.camera.scaled(max(1, round(resolution * max(self.camera.size))))
        pixels = cv2.resize(self.pixels.numpy(), camera.size[::-1], interpolation=cv2.INTER_AREA)
        alpha = pixels[..., 3]
        alpha *= (alpha == VALID) | (alpha == self.invalid_alpha)
        return camera, torch.from_numpy(pixels)

    def apply_gradients(self, gradients: ViewGradients, lr_factor: float, options: OptimizationOptions) -> None:
        """Take one Adam step. The scene's median depth must be about 1, which scales the translation."""
        # A rotation w and a translation t in the camera's frame move each point p there by w x p + t.
        camera_from_world = compute_camera_from_world(self.camera)
        rotation_gradient = torch.linalg.cross(camera_from_world, gradients.camera_from_world, dim=0).sum(1)
        gradient = torch.vstack([gradients.exposure, rotation_gradient, gradients.camera_from_world[:, 3]])
        update = lr_factor * self._compute_adam_update(gradient.nan_to_num(0, 0, 0), options)
        self.exposure += options.exposure_lr * update[:2] * torch.tensor([[1.0], [0.3]])
        if self.is_pose_fixed:
            return
        rotation, translation = -options.camera_lr * update[2:] / self.camera.focal.mean()
        world_from_camera = self.camera.world_from_camera.clone()
        world_from_camera[:3, :3] = self.camera.rotation @ rotation_by(rotation)
        world_from_camera[:3, 3] += self.camera.rotation @ translation
        self.camera = replace(self.camera, world_from_camera=world_from_camera)

    def _compute_adam_update(
        self, gradient: Float[Tensor, "4 3"], options: OptimizationOptions
    ) -> Float[Tensor, "4 3"]:
        self.update_count += 1
        first = self.moments[0].lerp_(gradient, 1 - options.beta1) / (1 - options.beta1**self.update_count)
        second = self.moments[1].lerp_(gradient.square(), 1 - options.beta2) / (1 - options.beta2**self.update_count)
        return -first / (second.sqrt() + options.epsilon)
