"""What the network makes of its views, and where that lies in their world."""

from dataclasses import dataclass, replace

from jaxtyping import Float
from torch import Tensor

from macsplat_ns.geometry.cameras import Camera
from macsplat_ns.geometry.gaussians import Gaussians, concatenate
from macsplat_ns.geometry.transforms import Similarity
from macsplat_ns.network.backbone import ViewGeometry
from macsplat_ns.render.renderer import Rendering, render


@dataclass(frozen=True)
class Prediction:
    gaussians: tuple[Gaussians, ...]
    """One map for each view, all in the ref frame."""
    geometry: tuple[ViewGeometry, ...]
    """As the frozen backbone gave it."""
    fused_geometry: tuple[ViewGeometry, ...]
    """The same, with fused tokens."""
    ref_from_world: Similarity
    """The one link to the given cameras, shared by training, evaluation, the viewer and export."""
    background: Float[Tensor, "3"]
    backdrop: tuple[Gaussians, ...] = ()
    """What shows through gaps, in the ref frame: one part for each view, or none."""

    @property
    def cameras_ref(self) -> tuple[Camera, ...]:
        return tuple(view.camera_ref for view in self.geometry)

    def gaussians_ref(self) -> Gaussians:
        return concatenate([*self.gaussians, *self.backdrop])

    def gaussians_world(self) -> Gaussians:
        return self.ref_from_world.inverse().gaussians(self.gaussians_ref().finite())

    def render(self, camera_world: Camera, only: Gaussians | None = None) -> Rendering:
        """All the Gaussians, or `only` those. Depth comes back in the world's units."""
        gaussians = self.gaussians_ref() if only is None else only
        rendering = render(gaussians, self.ref_from_world.camera(camera_world), self.background)
        return replace(rendering, depth=rendering.depth / self.ref_from_world.scale)
