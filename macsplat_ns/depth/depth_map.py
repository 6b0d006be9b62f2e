"""The depth of one view, as the stages of reconstruction exchange it."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from macsplat_ns.geometry.cameras import Camera
from macsplat_ns.geometry.maps import resize, resize_mask
from macsplat_ns.geometry.transforms import Similarity


@dataclass(frozen=True)
class DepthMap:
    camera: Camera
    """Its size is the map's, which may be smaller than the photo's."""
    inverse_depth: Float[Tensor, "height width"]
    normals: Float[Tensor, "height width 3"]
    """In the camera's frame, pointing away from it."""
    confidence: Float[Tensor, "height width"]
    """0 where the pixel has no depth, and about 1 where the depth is certain."""
    verified: Bool[Tensor, "height width"]
    """Where the photos or a sensor confirm the depth."""

    @staticmethod
    def from_depth(
        camera: Camera, depth: Float[Tensor, "height width"], confidence: Float[Tensor, "height width"]
    ) -> "DepthMap":
        """Return an unverified map whose normals face the camera. A depth that is not positive gets no confidence."""
        is_known = (depth > 0) & depth.isfinite() & confidence.isfinite()
        inverse_depth = (1 / depth).where(is_known, torch.nan)
        inverse_depth = inverse_depth.nan_to_num(float(inverse_depth.nanmedian().nan_to_num(1)))
        normals = F.pad(torch.ones_like(depth)[..., None], (2, 0))
        return DepthMap(camera, inverse_depth, normals, confidence.where(is_known, 0), torch.zeros_like(is_known))

    def compute_points(self) -> Float[Tensor, "height width 3"]:
        """Return each pixel's point in the world."""
        return self.camera.unproject(1 / self.inverse_depth)

    def apply_transform(self, new_from_old: Similarity) -> "DepthMap":
        camera = new_from_old.camera(self.camera)
        return replace(self, camera=camera, inverse_depth=self.inverse_depth / new_from_old.scale)

    def downsample(self, long_side: int) -> "DepthMap":
        """Return the map with at most `long_side` pixels along each side. Depth is sampled, never averaged."""
        if long_side >= max(self.camera.size):
            return self
        camera = self.camera.scaled(long_side)
        geometry = torch.dstack([self.inverse_depth, self.normals]).permute(2, 0, 1)
        geometry = F.interpolate(geometry[None], camera.size, mode="nearest-exact")[0].permute(1, 2, 0)
        confidence = resize(self.confidence[..., None], camera.size, "area")[..., 0]
        return DepthMap(
            camera, geometry[..., 0], geometry[..., 1:], confidence, resize_mask(self.verified, camera.size)
        )
