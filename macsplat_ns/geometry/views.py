"""A photo with its camera, and the samples that training and evaluation are made of."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from macsplat_ns.geometry.cameras import Camera
from macsplat_ns.geometry.maps import resize, resize_mask

type Pair[T] = tuple[T, T]


def as_pair[T](items: Sequence[T]) -> Pair[T]:
    """For what is defined on exactly two views, such as their matches."""
    first, second = items
    return first, second


@dataclass(frozen=True)
class View:
    image: Float[Tensor, "height width 3"]
    """Undistorted RGB in [0, 1]."""
    camera: Camera
    valid: Bool[Tensor, "height width"]
    """False where the photo shows nothing of the scene: anonymised, masked, or outside the lens."""
    depth: Float[Tensor, "height width"] | None = None
    """True depth along z, in the camera's units, and 0 where it is unknown."""

    def posed(self, world_from_camera: Float[Tensor, "4 4"]) -> "View":
        return replace(self, camera=replace(self.camera, world_from_camera=world_from_camera))

    def resized(self, size: tuple[int, int]) -> "View":
        """For shrinking. It has no depth."""
        if size == self.camera.size:
            return replace(self, depth=None)
        return View(resize(self.image, size, "area"), self.camera.resized(size), resize_mask(self.valid, size))

    def to(self, device: torch.device | str) -> "View":
        depth = None if self.depth is None else self.depth.to(device)
        return View(self.image.to(device), self.camera.to(device), self.valid.to(device), depth)


@dataclass(frozen=True)
class Sample:
    context: tuple[View, ...]
    """What the network sees."""
    targets: tuple[View, ...]
    """What its Gaussians are rendered against."""
    trust_metres: bool = False
    """Whether a metric backbone's scale is taken as it is, as the paper does on ScanNet++."""

    def to(self, device: torch.device | str) -> "Sample":
        context, targets = (tuple(view.to(device) for view in views) for views in (self.context, self.targets))
        return replace(self, context=context, targets=targets)
