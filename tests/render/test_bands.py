"""The CUDA rasteriser's own logic on a CPU, with plain PyTorch in the place of gsplat's kernels."""

from itertools import pairwise, product

import gsplat
import pytest
import torch
from gsplat.cuda import _torch_impl as reference

from macsplat_ns.geometry.cameras import pixel_centres
from macsplat_ns.render import cpu, cuda
from tests.render.scenes import scatter, tilted_camera
from tests.render.test_renderer import assert_near, picture_and_gradients


def project(means, covars, quats, scales, viewmats, Ks, width, height, packed):
    covariances, _ = reference._quat_scale_to_covar_preci(quats, scales, compute_preci=False)
    return reference._fully_fused_projection(means, covariances, viewmats, Ks, width, height)


def blend_tiles(centres, conics, paint, opacities, width, height, tile, offsets, indices):
    _, down, across = offsets.shape
    layers = torch.zeros(down * tile, across * tile, 5)
    lists = pairwise([*offsets.flatten().tolist(), len(indices)])
    for (row, column), (start, end) in zip(product(range(down), range(across)), lists, strict=True):
        drawn, place = (
            indices[start:end].long(),
            (slice(row * tile, (row + 1) * tile), slice(column * tile, (column + 1) * tile)),
        )
        dx, dy = (pixel_centres(layers.shape[:2])[place][:, :, None] - centres[0, drawn]).unbind(-1)
        a, b, c = conics[0, drawn].T
        alphas = (opacities[0, drawn] * torch.exp(-(a * dx**2 + c * dy**2) / 2 - b * dx * dy)).clamp_max(0.999)
        alphas = alphas * (alphas >= 1 / 255)
        after = (1 - alphas).cumprod(-1)
        weights = alphas * after / (1 - alphas) * (after > 1e-4)
        layers[place] = torch.dstack([weights @ paint[0, drawn], weights.sum(-1)])
    return layers[None, :height, :width].split(4, -1)


@pytest.mark.parametrize(("max_pairs", "bands"), [(cuda.MAX_PAIRS, 1), (1, 3)])
def test_whole_or_in_bands_it_gives_the_cpus_picture_and_gradients(max_pairs, bands, monkeypatch):
    camera = tilted_camera()
    gaussians, heights = scatter(camera, count=40, sigma=(0.5, 10.0)), []
    expected = picture_and_gradients(gaussians, camera)
    monkeypatch.setattr(gsplat, "fully_fused_projection", project)
    monkeypatch.setattr(gsplat, "isect_tiles", reference._isect_tiles)
    monkeypatch.setattr(gsplat, "isect_offset_encode", reference._isect_offset_encode)
    monkeypatch.setattr(gsplat, "rasterize_to_pixels", lambda *given: heights.append(given[5]) or blend_tiles(*given))
    monkeypatch.setattr(cuda, "MAX_PAIRS", max_pairs)
    monkeypatch.setattr(cpu, "rasterise", cuda.rasterise)
    for found, wanted in zip(picture_and_gradients(gaussians, camera), expected, strict=True):
        assert_near(found, wanted, 2e-3)
    assert sum(heights[:bands]) == camera.size[0]
