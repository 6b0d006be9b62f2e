from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from macsplat_ns.geometry.cameras import Camera, pinhole
from macsplat_ns.geometry.views import View
from macsplat_ns.network.backbone import Descriptors
from macsplat_ns.objective import correspondence_filtering
from macsplat_ns.objective.contrastive import correspondence_loss
from macsplat_ns.objective.correspondence_filtering import Correspondences, filter_correspondences, match_precision


@pytest.fixture
def wall():
    """Two views of a wall with 8 px of disparity, and descriptors that say so."""
    vectors, views, descriptors = F.normalize(torch.randn(32, 40, 24), dim=-1), [], []
    for index in (0, 1):
        world_from_camera = torch.eye(4)
        world_from_camera[0, 3] = 0.5 * index
        camera = Camera(world_from_camera, pinhole(32.0, 32.0, 16.0, 16.0), (32, 32))
        views.append(View(torch.rand(32, 32, 3), camera, torch.ones(32, 32).bool(), torch.full((32, 32), 2.0)))
        descriptors.append(Descriptors(vectors[:, 8 * index :][:, :32], torch.full((32, 32), 0.5)))
    return tuple(descriptors), tuple(views)


def test_weights_are_products_of_confidences_and_carry_no_gradient(wall):
    descriptors, views = wall
    descriptors[0].confidence.requires_grad_()
    views[0].valid[:, :8] = False  # the second view does not see these
    matches = filter_correspondences(descriptors, views, 0.05)
    assert len(matches) >= 12 and (matches.weights == 0.25).all() and not matches.weights.requires_grad
    assert (matches.pixels[0] - matches.pixels[1] == torch.tensor([8, 0])).all()
    assert match_precision(matches, views) == 1
    assert match_precision(replace(matches, pixels=matches.pixels.flip(0)), views) == 0


@pytest.mark.parametrize("cause", ["low confidence", "anonymised"])
def test_doubtful_and_masked_pixels_lose_their_matches(wall, cause):
    descriptors, views = wall
    everything = filter_correspondences(descriptors, views, 0.05)
    if cause == "anonymised":
        views[1].valid[:16] = False
    else:
        descriptors[1].confidence[:16] = 0.09
    fewer = filter_correspondences(descriptors, views, 0.05)
    assert torch.equal(fewer.pixels, everything.pixels[:, everything.pixels[1, :, 1] > 16])
    assert 0 < fewer.rejected_share == pytest.approx(1 - len(fewer) / len(everything))


def test_past_the_limit_the_surest_are_kept(wall, monkeypatch):
    descriptors, views = wall
    descriptors[0].confidence.uniform_(0.5, 1)
    weights = filter_correspondences(descriptors, views, 0.05).weights
    monkeypatch.setattr(correspondence_filtering, "MAX_MATCHES", 5)
    assert torch.equal(filter_correspondences(descriptors, views, 0.05).weights, weights.topk(5).values)


def test_effective_count():
    assert Correspondences(torch.zeros(2, 3, 2), torch.tensor([1.0, 1, 2])).effective_count == pytest.approx(16 / 6)
    assert Correspondences(torch.zeros(2, 0, 2), torch.zeros(0)).effective_count == 0


def test_the_correspondence_loss_rewards_true_matches_and_needs_depth(wall):
    descriptors, views = wall
    assert correspondence_loss(descriptors, views) < 0.01
    assert correspondence_loss(descriptors[::-1], views) > 2
    assert correspondence_loss(descriptors[::-1], tuple(replace(view, depth=None) for view in views)) == 0
