"""A slow, plain renderer in float64: gsplat's own PyTorch projection and SH, then every Gaussian at every pixel."""

import torch
from gsplat.cuda import _torch_impl as reference

from macsplat_ns.geometry.cameras import pixel_centres


def render_oracle(gaussians, camera, background):
    """Colour, depth and alpha, and which pixels are so near a threshold that rounding may decide them either way."""
    means, scales, quats, opacities, sh = (tensor.double() for tensor in gaussians.tensors())
    rotation, position = camera.rotation.double(), camera.position.double()
    view = torch.eye(4, dtype=torch.float64)
    view[:3, :3], view[:3, 3] = rotation.T, -rotation.T @ position
    covariances, _ = reference._quat_scale_to_covar_preci(quats, scales, compute_preci=False)
    projected = reference._fully_fused_projection(
        means, covariances, view[None], camera.intrinsics.double()[None], *reversed(camera.size)
    )
    colours = reference._spherical_harmonics(round(sh.shape[1] ** 0.5) - 1, means - position, sh)

    order = projected[2][0].float().argsort(stable=True)
    order = order[projected[0][0, order] > 0]
    radii, centres, depths, conics = (values[0, order] for values in projected[:4])
    colours, opacities = (colours[order] + 0.5).clamp_min(0), opacities[order]

    pixels = pixel_centres(camera.size)[:, :, None]
    first_tile, end_tile = ((centres - radii[:, None]) / 16).floor(), ((centres + radii[:, None]) / 16).ceil()
    in_tiles = ((pixels // 16 >= first_tile) & (pixels // 16 < end_tile)).all(-1)
    dx, dy = (pixels - centres).unbind(-1)
    unclamped = opacities * torch.exp(-(conics[:, 0] * dx**2 + conics[:, 2] * dy**2) / 2 - conics[:, 1] * dx * dy)
    alphas = unclamped.clamp_max(0.999) * (in_tiles & (unclamped >= 1 / 255))
    after = (1 - alphas).cumprod(-1)
    weights = alphas * after / (1 - alphas) * (after > 1e-4)

    alpha = weights.sum(-1)
    colour = weights @ colours + (1 - alpha[..., None]) * background
    near = ((unclamped * 255 - 1).abs() < 2e-3) | ((after * 1e4 - 1).abs() < 1e-3) | ((unclamped - 0.999).abs() < 1e-5)
    return colour, weights @ depths / alpha.clamp_min(1e-10), alpha, near.any(-1)
