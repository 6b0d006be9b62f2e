"""The optimizer's hyperparameters."""

import math
from dataclasses import dataclass, replace

FEW_PHOTOS = 6
MANY_PHOTOS = 24


def compute_photo_weight(photo_count: int) -> float:
    """Return 0 for FEW_PHOTOS or fewer, 1 for MANY_PHOTOS or more, and between them a logarithmic blend."""
    return min(max(math.log(photo_count / FEW_PHOTOS, MANY_PHOTOS / FEW_PHOTOS), 0.0), 1.0)


@dataclass(frozen=True)
class OptimizationOptions:
    """A Gaussian's pixel size is the width that one pixel covers at its mean, in the photo that resolves it best."""

    mean_lr: float = 0.5
    """In units of the geometric mean of the Gaussian's median scale and its pixel size."""
    log_scale_lr: float = 0.06
    quaternion_lr: float = 0.03
    opacity_logit_lr: float = 0.2
    color_lr: float = 0.008
    color_slope_lr: float = 0.003
    exposure_lr: float = 0.003
    camera_lr: float = 0.03
    """In pixels."""
    final_mean_lr_factor: float = 0.1
    """The means' learning rate decays exponentially to this fraction."""
    final_lr_factor: float = 0.3
    """The same for the other rates."""
    beta1: float = 0.5
    beta2: float = 0.99
    epsilon: float = 1e-4
    """Adam's, for a loss that is summed over the pixels."""

    ssim_weight: float = 0.2
    """The loss is (1 - ssim_weight) L1 + ssim_weight (1 - SSIM)."""
    min_scale: float = 0.55
    """In pixel sizes. A smaller Gaussian relies on the renderer's own blur, and leaves holes in a closer view."""
    max_elongation: float = 8.0
    """The limit on the largest scale over the median one, which prevents needles."""
    max_opacity: float = 0.99

    initial_fraction: float = 0.4
    """The fraction of the budget of Gaussians that initialization uses. Densification adds the rest."""
    initial_resolution: float = 0.5
    """The photos' scale at the first step."""
    full_resolution_progress: float = 0.4
    """The fraction of the steps after which the photos are at full size."""
    densification_progress: tuple[float, ...] = (0.15, 0.3, 0.45, 0.6, 0.8)
    """The fractions of the steps at which Gaussians are pruned and split."""
    prune_opacity: float = 0.03

    def adapt_to_photo_count(self, photo_count: int) -> "OptimizationOptions":
        """Return these options for MANY_PHOTOS or more, and blend them towards full detail for FEW_PHOTOS or fewer.

        Many photos can correct coarse geometry. Few cannot improve on their stereo depth, which is then best kept.
        """
        weight = compute_photo_weight(photo_count)
        return replace(
            self,
            initial_fraction=self.initial_fraction**weight,
            full_resolution_progress=self.full_resolution_progress * weight,
            mean_lr=self.mean_lr * (2 + weight) / 3,
        )
