"""The inputs and outputs of one optimization step, which has a fused CPU and an autograd implementation."""

from dataclasses import dataclass
from typing import Protocol

from jaxtyping import Float, UInt8
from torch import Tensor

from macsplat_ns.geometry.cameras import Camera
from macsplat_ns.optimization.kernels import AdamSettings


@dataclass(frozen=True)
class StepInput:
    """One photo, on the CPU."""

    camera: Camera
    target: UInt8[Tensor, "height width 4"]
    """RGBA, with the alpha values that `kernels` names."""
    exposure: Float[Tensor, "2 3"]
    """The gain and the offset that take the render to the photo."""
    background: Float[Tensor, "3"]
    window_offset: tuple[int, int]
    """The SSIM windows start this many pixels above and left of the image: 0, or half a window."""
    ssim_weight: float


@dataclass(frozen=True)
class ViewGradients:
    camera_from_world: Float[Tensor, "3 4"]
    exposure: Float[Tensor, "2 3"]


class Step(Protocol):
    def __call__(self, inputs: StepInput, settings: AdamSettings) -> ViewGradients:
        """Render one photo, update the Gaussians that it shows, and return the photo's own gradients."""
        ...
