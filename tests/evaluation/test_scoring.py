"""Scores of a network that knows the true scene, and then of one that is wrong in a known way."""

from dataclasses import replace

import pytest
import roma
import torch

from macsplat_ns.errors import SampleError
from macsplat_ns.evaluation.refinement import refine_prediction
from macsplat_ns.evaluation.scoring import Scorer
from macsplat_ns.geometry.transforms import Similarity
from macsplat_ns.network.backbone import Backbone, Descriptors, GaussianDecoder, RawGaussians, ViewGeometry
from macsplat_ns.network.mac_splat import MacSplat
from macsplat_ns.network.settings import NetworkSettings
from tests.worlds import moved_sample, random_similarity


class TrueBackbone(Backbone):
    max_views, is_metric = 2, True

    def __init__(self, scale, second_depth):
        super().__init__()
        self.scale, self.depth_factors = scale, (1, second_depth)

    def forward(self, views):
        if self.scale is None:
            raise SampleError("The photos share nothing.")
        cameras = [Similarity.into_camera(views[0].camera, self.scale).camera(view.camera) for view in views]
        depths = [self.scale * factor * view.depth for factor, view in zip(self.depth_factors, views, strict=True)]
        return tuple(
            ViewGeometry(camera.unproject(depth), torch.ones_like(depth), camera, (depth[..., None], view.image))
            for camera, depth, view in zip(cameras, depths, views, strict=True)
        )

    def describe(self, index, geometry):
        return Descriptors(torch.nn.functional.normalize(geometry.features[1], dim=-1), geometry.confidence)


class PixelDecoder(GaussianDecoder):
    def forward(self, index, geometry):
        zeros, footprint = torch.zeros_like(geometry.points_ref), geometry.features[0] / geometry.camera_ref.focal[0]
        quats = torch.ones(*zeros.shape[:2], 4)
        return RawGaussians(zeros, zeros + (0.4 * footprint).log(), quats, zeros[:, :, None], zeros[..., 0] + 3)


def true_network(scale=1.0, second_depth=1.0, **settings):
    return MacSplat(NetworkSettings(**settings), TrueBackbone(scale, second_depth), PixelDecoder(), None)


@pytest.fixture(scope="module")
def score(make_objective):
    objective = make_objective()
    return lambda network, sample, **options: [
        each.metrics for each in Scorer(network, objective, **options).scores(sample)
    ]


@pytest.fixture(scope="module")
def perfect_sample(small_sample):
    """Its one target photo is what the true network renders."""
    target = small_sample.targets[0]
    rendered = true_network()(small_sample.context).render(target.camera).colour.clamp(0, 1)
    return replace(small_sample, targets=(replace(target, image=rendered),))


def test_a_perfect_scene_at_twice_its_size_needs_the_baseline(perfect_sample, score):
    (unaligned,), (aligned,) = (score(true_network(2.0), perfect_sample, align=how) for how in ("none", "baseline"))
    assert unaligned["psnr"] < 22 and unaligned["depth_error"] > 0.8
    assert aligned["psnr"] > 80 and aligned["ssim"] > 0.9999 and aligned["depth_error"] < 0.04
    assert aligned["cross_view_distance"] == pytest.approx(unaligned["cross_view_distance"], rel=1e-3)
    assert aligned["cross_view_distance"] < 0.003 and aligned["rotation_error"] + aligned["direction_error"] < 0.01
    assert score(true_network(2.0), perfect_sample) == [unaligned]
    assert score(true_network(2.0), replace(perfect_sample, trust_metres=False)) == [aligned]


def test_fitting_the_target_camera_undoes_its_error(perfect_sample, score):
    (target,) = perfect_sample.targets
    error = roma.Rigid(roma.rotvec_to_rotmat(torch.tensor([0.02, -0.03, 0])), torch.tensor([0.03, 0, 0.02]))
    camera = replace(target.camera, world_from_camera=target.camera.world_from_camera @ error.to_homogeneous())
    sample = replace(perfect_sample, targets=(replace(target, camera=camera),))
    (given,), (fitted,) = (score(true_network(), sample, align=how) for how in ("baseline", "target"))
    assert given["psnr"] < 28 and fitted["psnr"] > 38


def test_geometry_errors_are_shares_of_depth_in_any_world(small_sample, score):
    network, sample = true_network(second_depth=1.05), replace(small_sample, trust_metres=False)
    here = score(network, sample)[0]
    assert 0.04 < here["cross_view_distance"] < 0.07
    elsewhere = score(true_network(0.01, 1.05), moved_sample(sample, random_similarity(100.0)))[0]
    for name in ("depth_error", "cross_view_distance"):
        assert elsewhere[name] == pytest.approx(here[name], rel=0.01)


def test_camera_errors_are_in_degrees(small_sample, make_objective):
    first, second = small_sample.context
    prediction = true_network()(small_sample.context)
    turn = roma.Rigid(roma.rotvec_to_rotmat(torch.tensor([0, 3.0, 0]).deg2rad()), torch.zeros(3)).to_homogeneous()
    pose = second.camera.world_from_camera @ turn
    pose[:3, 3] = 2 * first.camera.position - second.camera.position
    views = first, replace(second, camera=replace(second.camera, world_from_camera=pose))
    metrics = Scorer(true_network(), make_objective()).pair_metrics(prediction, views)[1]
    assert (metrics["rotation_error"], metrics["direction_error"]) == pytest.approx((3, 180), abs=0.01)


def test_four_targets_at_once_score_as_they_do_one_by_one(small_sample, score):
    targets = (*small_sample.targets, small_sample.context[0])
    singly = [score(true_network(), replace(small_sample, targets=(target,)))[0] for target in targets]
    assert len(singly) == 4 and score(true_network(), replace(small_sample, targets=targets)) == singly


@pytest.mark.parametrize("background", ["black", "mean"])
def test_a_refused_pair_is_scored_against_the_background(small_sample, make_objective, background):
    scores = Scorer(true_network(None, background=background), make_objective()).scores(small_sample)
    colour = true_network(background=background)(small_sample.context).background
    for each, target in zip(scores, small_sample.targets, strict=True):
        expected = -10 * (target.image - colour)[target.valid].square().mean().log10().item()
        assert each.metrics["psnr"] == each.metrics["psnr_in_mask"] == pytest.approx(expected, abs=1e-3)
        assert each.failure == "The photos share nothing." and each.metrics["depth_error"] == 1


@torch.no_grad()
def test_refinement_reads_neither_the_true_depth_nor_the_true_poses(small_sample):
    prediction = true_network(scale=3.0)(small_sample.context)
    anonymous_views = [replace(view, depth=None).posed(torch.eye(4)) for view in small_sample.context]
    expected, actual = (
        refine_prediction(prediction, views, 4, is_posed=False).gaussians_ref()
        for views in (small_sample.context, anonymous_views)
    )
    torch.testing.assert_close(actual.means, expected.means)
