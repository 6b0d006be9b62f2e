from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.ndimage import map_coordinates
from scipy.spatial.transform import Rotation

from macsplat_ns.geometry.cameras import Camera, pinhole, pixel_centres
from macsplat_ns.geometry.gaussians import Gaussians
from macsplat_ns.network.backbone import RawGaussians
from macsplat_ns.network.gaussian_head import place_gaussians
from macsplat_ns.objective.correspondence_filtering import Correspondences
from macsplat_ns.objective.multi_attribute_consistency import multi_attribute_consistency

SIZE = (12, 16)


def camera_at(x, z=0.0):
    world_from_camera = torch.eye(4)
    world_from_camera[0, 3], world_from_camera[2, 3] = x, z
    return Camera(world_from_camera, pinhole(16.0, 16.0, 8.0, 6.0), SIZE)


CAMERAS = camera_at(0.0), camera_at(0.25)


def random_map(spread=1.0, coefficients=4):
    return Gaussians(
        means=spread * torch.randn(*SIZE, 3) + torch.tensor([0, 0, 1.0]),
        scales=(spread * torch.randn(*SIZE, 3) - 4).exp(),
        quats=torch.randn(*SIZE, 4),
        opacities=torch.rand(SIZE),
        sh=torch.randn(*SIZE, coefficients, 3),
    )


def random_matches(count=200):
    return Correspondences(0.5 + torch.rand(2, count, 2) * torch.tensor([15.0, 11.0]), torch.rand(count))


def terms(gaussians, matches, cameras=CAMERAS):
    return torch.stack(list(vars(multi_attribute_consistency(gaussians, cameras, matches)).values()))


def plain_terms(gaussians, matches, cameras):
    """The paper's formula, one match at a time, in float64."""

    def huber(x):
        return x * x / (2 * 0.05) if x < 0.05 else x - 0.05 / 2

    def attributes(view, pixel):
        def at(tensor):
            channels = tensor.double().numpy().reshape(*SIZE, -1).transpose(2, 0, 1)
            return np.array([map_coordinates(c, [[pixel[1] - 0.5], [pixel[0] - 0.5]], order=1)[0] for c in channels])

        mean, scales, quat, opacity, sh = map(at, gaussians[view].tensors())
        axes = Rotation.from_quat(np.roll(quat, -1)).as_matrix() * scales
        depth = (np.linalg.inv(cameras[view].world_from_camera.double().numpy()) @ [*mean, 1])[2]
        return mean, np.log(np.linalg.eigvalsh(axes @ axes.T)), np.concatenate([opacity, sh]), depth

    rows = []
    for first, second in zip(*matches.pixels.tolist(), strict=True):
        a, b = attributes(0, first), attributes(1, second)
        position, shape, appearance = (np.abs(a[i] - b[i]).sum() for i in range(3))
        rows.append([huber(position) * (a[3] > 0 and b[3] > 0), huber(shape), appearance])
    weights = matches.weights.double().numpy()
    return weights @ np.array(rows) / (weights.sum() + 1e-8)


@pytest.mark.parametrize("spread", [0.01, 0.3, 2.0], ids=["quadratic", "linear", "far and behind"])
def test_it_equals_the_plain_formula(spread):
    gaussians, matches = (random_map(spread), random_map(spread)), random_matches()
    cameras = camera_at(0.0), camera_at(0.25, z=0.8)
    np.testing.assert_allclose(terms(gaussians, matches, cameras), plain_terms(gaussians, matches, cameras), rtol=1e-4)


def test_a_perfect_pair_scores_zero():
    gaussians, matches = random_map(), random_matches()
    same_pixels = replace(matches, pixels=matches.pixels[[0, 0]])
    assert not terms((gaussians, replace(gaussians, scales=gaussians.scales.roll(1, -1))), same_pixels).any()


def test_no_matches_score_zero_and_still_join_the_graph():
    gaussians = random_map().map(torch.Tensor.requires_grad_)
    loss = terms((gaussians, random_map()), random_matches(0))
    loss.sum().backward()
    assert not loss.any() and not gaussians.means.grad.any()


@pytest.mark.parametrize("scales", [(1e-12, 2e-12, 3e-12), (0.01, 0.01, 0.01)], ids=["tiny", "round"])
def test_gradients_are_finite_and_alive(scales):
    log_scales = torch.tensor(scales).log().expand(*SIZE, 3).clone().requires_grad_()
    first, second = (replace(random_map(), scales=s) for s in (log_scales.exp(), 1.5 * log_scales.detach().exp()))
    terms((first, second), random_matches()).sum().backward()
    assert log_scales.grad.isfinite().all()
    assert log_scales.grad.sum() == pytest.approx(-6, rel=1e-3)  # three eigenvalues, each twice a log scale


def test_a_large_mismatch_pulls_as_hard_as_a_small_one():
    first, matches = random_map(spread=0.01), random_matches()
    shift, log_factor = torch.tensor(5.0, requires_grad=True), torch.tensor(3.0).log().requires_grad_()
    second = replace(first, means=first.means + shift, scales=first.scales * log_factor.exp())
    terms((first, second), replace(matches, pixels=matches.pixels[[0, 0]])).sum().backward()
    assert (shift.grad, log_factor.grad) == pytest.approx((3, 6), rel=1e-3)


def test_alone_it_merges_a_surface_that_two_views_placed_3_percent_apart():
    points = [camera.unproject(torch.full(SIZE, depth)) for camera, depth in zip(CAMERAS, (2.0, 2.06), strict=True)]
    centres = pixel_centres(SIZE)
    pixels = torch.stack([centres[:, 2:].flatten(0, 1), centres[:, :-2].flatten(0, 1)])  # 2 px of disparity
    matches = Correspondences(pixels, torch.ones(pixels.shape[1]))
    offsets = torch.zeros(2, *SIZE, 3, requires_grad=True)

    def place(view):
        others = torch.full((*SIZE, 3), -4.0), torch.ones(*SIZE, 4), torch.zeros(*SIZE, 1, 3), torch.zeros(SIZE)
        return place_gaussians(RawGaussians(offsets[view], *others), points[view], torch.zeros(*SIZE, 3))

    def gap():
        return (place(0).means[:, 2:] - place(1).means[:, :-2]).norm(dim=-1).mean().item()

    assert gap() > 0.06
    optimiser = torch.optim.Adam([offsets], lr=0.05)
    for _ in range(200):
        optimiser.zero_grad()
        terms((place(0), place(1)), matches).sum().backward()
        optimiser.step()
    assert gap() < 0.002
