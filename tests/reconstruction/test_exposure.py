from dataclasses import replace

import torch

from macsplat_ns.reconstruction.exposure import estimate_gains
from tests.reconstruction.walls import create_depth_map, create_wall_view

GAINS = torch.tensor([[0.8, 0.9, 1.0], [1.0, 1.0, 0.9], [1.2, 1.1, 1.2]])
EXPECTED_GAINS = GAINS / GAINS.log().mean(0).exp()


def create_exposed_views():
    views = [create_wall_view(x) for x in (0.0, 0.25, 0.5)]
    return {
        index: replace(view, image=gain * view.image) for index, view, gain in zip((3, 5, 8), views, GAINS, strict=True)
    }


def test_gains_are_estimated_even_for_photos_without_a_depth_map():
    views = create_exposed_views()
    gains = estimate_gains(views, {5: create_depth_map(views[5])})
    torch.testing.assert_close(torch.stack([gains[index] for index in views]), EXPECTED_GAINS, atol=0.02, rtol=0)


def test_masked_pixels_and_a_small_occluder_do_not_bias_the_gains():
    views = create_exposed_views()
    views[3].image[:20] = 0
    views[3].valid[:20] = False
    views[8].image[:3] = 1
    gains = estimate_gains(views, {5: create_depth_map(views[5])})
    torch.testing.assert_close(torch.stack([gains[index] for index in views]), EXPECTED_GAINS, atol=0.02, rtol=0)


def test_gains_are_one_without_overlap_or_verified_depth():
    views = create_exposed_views() | {9: create_wall_view(50.0)}
    torch.testing.assert_close(estimate_gains(views, {5: create_depth_map(views[5])})[9], torch.ones(3))
    unverified_gains = estimate_gains(views, {5: create_depth_map(views[5], confidence=0.02)})
    torch.testing.assert_close(torch.stack(list(unverified_gains.values())), torch.ones(4, 3))
