"""One differentiable renderer for every device."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from macsplat_ns.geometry.cameras import Camera
from macsplat_ns.geometry.gaussians import SH_CONSTANT, Gaussians, sh_basis
from macsplat_ns.render.tables import pack_gaussians


@dataclass(frozen=True)
class Rendering:
    colour: Float[Tensor, "height width 3"]
    """Over the background. Never negative, but it may exceed 1."""
    depth: Float[Tensor, "height width"]
    """The weighted mean z of the Gaussians' centres, and 0 where nothing is drawn."""
    alpha: Float[Tensor, "height width"]

    @property
    def solid_depth(self) -> Float[Tensor, "height width"]:
        """0 where a pixel is mostly empty."""
        return self.depth.where(self.alpha > 0.5, 0)


def render(gaussians: Gaussians, camera: Camera, background: Float[Tensor, "3"] | None = None) -> Rendering:
    """Draw the Gaussians in float32, into tensors on their own device, over black by default.

    Gradients reach every field of the Gaussians, the background and `camera.world_from_camera`, but not the intrinsics.
    A Gaussian that holds a NaN or an infinity is left out.
    """
    device = gaussians.means.device
    rasterise = get_rasterizer(device)
    with torch.autocast(device.type, enabled=False):
        gaussians = gaussians.map(Tensor.float).finite()
        camera = _convert_camera(camera, device)
        layers = rasterise(gaussians, _colours(gaussians, camera), compute_camera_from_world(camera), camera)
        return _compose_rendering(layers, background)


def render_views(
    gaussians: Gaussians, cameras: Iterable[Camera], background: Float[Tensor, "3"] | None = None
) -> Iterator[Rendering]:
    """As `render` for each camera, without gradients. On a CPU the Gaussians are converted only once."""
    gaussians = gaussians.map(Tensor.detach)
    if not gaussians.means.is_cpu or gaussians.sh.shape[-2] > 4:
        yield from (render(gaussians, camera, background) for camera in cameras)
        return
    from macsplat_ns.render.cpu import Rasterizer

    rasterizer = Rasterizer(pack_gaussians(gaussians.map(Tensor.float).finite()).numpy())
    for camera in cameras:
        camera = _convert_camera(camera, gaussians.means.device)
        rasterizer.project_gaussians(camera, compute_camera_from_world(camera))
        yield _compose_rendering(rasterizer.draw_layers(), background)


def _convert_camera(camera: Camera, device: torch.device) -> Camera:
    as_float = partial(torch.as_tensor, dtype=torch.float32, device=device)
    return Camera(as_float(camera.world_from_camera), as_float(camera.intrinsics), camera.size)


def _compose_rendering(layers: Float[Tensor, "height width 5"], background: Float[Tensor, "3"] | None) -> Rendering:
    colour = layers[..., :3]
    alpha = layers[..., 4]
    if background is not None:
        colour = colour + (1 - alpha[..., None]) * background.to(colour)
    return Rendering(colour.contiguous(), layers[..., 3] / alpha.clamp_min(1e-10), alpha.contiguous())


def get_rasterizer(device: torch.device) -> Callable[[Gaussians, Tensor, Tensor, Camera], Tensor]:
    """Return the `rasterise` of `cuda` or of `cpu`. Both are slow to import, and a run needs only one."""
    if draws_on_gpu(device):
        from macsplat_ns.render.cuda import rasterise
    else:
        from macsplat_ns.render.cpu import rasterise
    return rasterise


def draws_on_gpu(device: torch.device) -> bool:
    """If not, each render copies the Gaussians to the CPU and the picture back."""
    if device.type != "cuda":
        return False
    from macsplat_ns.render.gsplat_build import has_gsplat

    return has_gsplat(device)


def rendering_device(device: torch.device | str) -> torch.device:
    """Where Gaussians that are drawn again and again are best kept."""
    return torch.device(device if draws_on_gpu(torch.device(device)) else "cpu")


def _colours(gaussians: Gaussians, camera: Camera) -> Float[Tensor, "count 3"]:
    coefficients = gaussians.sh.shape[1]
    if coefficients == 1:
        shade = SH_CONSTANT * gaussians.sh.squeeze(1)
    else:
        basis = sh_basis(F.normalize(gaussians.means - camera.position, dim=-1), coefficients)
        shade = torch.einsum("nk,nkc->nc", basis, gaussians.sh)
    return shade.add_(0.5).relu_()


def compute_camera_from_world(camera: Camera) -> Float[Tensor, "3 4"]:
    # Not a matrix product, which TF32 could round by a fraction of a pixel.
    translation = -(camera.rotation.T * camera.position).sum(1, keepdim=True)
    return torch.cat([camera.rotation.T, translation], 1)
