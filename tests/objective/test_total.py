from dataclasses import replace
from pathlib import Path

import pytest
import torch

from macsplat_ns.errors import InputError
from macsplat_ns.network.mac_splat import MacSplat
from macsplat_ns.network.settings import NetworkSettings
from macsplat_ns.objective.correspondence_filtering import match_pairs, overlapping_pairs
from macsplat_ns.objective.multi_attribute_consistency import consistency_of_pairs, multi_attribute_consistency
from macsplat_ns.objective.perceptual import Lpips
from macsplat_ns.objective.photometric import masked_l2, masked_lpips, visibility_mask
from tests.evaluation.test_scoring import PixelDecoder, TrueBackbone
from tests.recipe import DEVICES
from tests.worlds import moved_sample, random_similarity, without_depth


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("correspondence_weight", [0.0, 0.1])
def test_two_steps_reach_every_trained_parameter_and_change_no_frozen_one(
    tiny_network, make_objective, small_sample, correspondence_weight, device
):
    objective = make_objective(correspondence_weight=correspondence_weight, unseen_pixels=True)
    everything = torch.nn.ModuleList([tiny_network, objective]).to(device).train()
    before = {name: value.clone() for name, value in everything.state_dict().items()}
    trained = {f"0.{name}" for name in tiny_network.trained_parameters()}
    assert trained == {name for name, value in everything.named_parameters() if value.requires_grad}
    assert {name.split(".")[1] for name in trained} == {"decoder", "fusion"}

    optimiser = torch.optim.Adam(everything.parameters(), 1e-3)  # without decay, only a gradient moves a weight
    for _ in range(2):
        optimiser.zero_grad()
        sum(objective(tiny_network, small_sample.to(device)).weighted.values()).backward()
        optimiser.step()
    after = everything.state_dict()
    assert {name for name in before if not torch.equal(before[name], after[name])} == trained
    assert all(after[name].isfinite().all() for name in trained)


@pytest.mark.parametrize(("scale", "permutes_axes"), [(1.0, True), (40.0, True), (40.0, False)])
def test_moving_the_world_changes_only_l1_norms_and_only_by_an_oblique_rotation(
    tiny_network, make_objective, small_sample, scale, permutes_axes
):
    similarity = random_similarity(scale)
    if permutes_axes:
        similarity = replace(similarity, rotation=torch.tensor([[0, 0, -1.0], [1, 0, 0], [0, -1, 0]]))
    objective, sample = make_objective(unseen_pixels=True), replace(small_sample, trust_metres=False)
    before = objective(tiny_network, sample)
    after = objective(tiny_network, moved_sample(sample, similarity))
    assert before.metrics["matches"] > 0 and before.weighted["mac_position"] > 0
    for name, loss in before.weighted.items():
        if permutes_axes or name not in ("mac_position", "mac_appearance"):
            assert after.weighted[name].item() == pytest.approx(loss.item(), rel=2e-3), name


@pytest.mark.parametrize("tiny_network", ["mac-splat"], indirect=True)
def test_mac_equals_that_of_the_gaussians_in_the_world_frame(tiny_network, make_objective, small_sample):
    for parameter in tiny_network.trained_parameters().values():
        parameter.data += 0.05 * torch.randn_like(parameter)  # gives view-dependent color
    sample = moved_sample(replace(small_sample, trust_metres=True), random_similarity())
    prediction = tiny_network(sample.context, trust_metres=True)
    matches = match_pairs(tiny_network.describe(prediction.fused_geometry), sample.context, [(0, 1)], 0.05)[0, 1]
    gaussians_world = tuple(map(prediction.ref_from_world.inverse().gaussians, prediction.gaussians))
    expected = multi_attribute_consistency(gaussians_world, tuple(view.camera for view in sample.context), matches)
    metrics = make_objective()(tiny_network, sample).metrics
    assert expected.position > 0
    assert {name: metrics[name] for name in expected.metrics()} == pytest.approx(expected.metrics(), rel=1e-4)


def test_the_true_pose_and_not_the_estimated_one_decides_what_is_in_front(make_objective, small_sample):
    class ReversedCameraBackbone(TrueBackbone):
        def forward(self, views):
            first, second = super().forward(views)
            reversed_pose = second.camera_ref.world_from_camera * torch.tensor([-1, 1, -1, 1])
            return first, replace(second, camera_ref=replace(second.camera_ref, world_from_camera=reversed_pose))

    def compute_position_term(backbone):
        network = MacSplat(NetworkSettings(), backbone, PixelDecoder(), None)
        return make_objective()(network, small_sample).metrics["mac_position"]

    expected = compute_position_term(TrueBackbone(1.0, 1.05))
    assert expected > 0
    assert compute_position_term(ReversedCameraBackbone(1.0, 1.05)) == pytest.approx(expected)


def test_terms_have_the_papers_weights_and_each_can_be_switched_off(tiny_network, make_objective, small_sample):
    losses = make_objective()(tiny_network, small_sample)
    assert losses.weighted.keys() == {"l2", "lpips", "mac_position", "mac_shape", "mac_appearance"}
    assert {"matches", "matches_effective", "matches_rejected", "match_precision"} < losses.metrics.keys()
    for term, weight in {"position": 1.0, "shape": 0.02, "appearance": 0.1}.items():
        name = f"mac_{term}"
        assert 0 < losses.weighted[name].item() == pytest.approx(0.25 * weight * losses.metrics[name])
        assert make_objective(**{f"{term}_weight": 0.0})(tiny_network, small_sample).weighted[name] == 0


def test_mac_covers_every_overlapping_pair_and_no_other(small_sample, make_objective):
    """The views are the pair, a copy of the first, and one that looks the other way."""
    first, second = small_sample.context
    away = first.posed(first.camera.world_from_camera * torch.tensor([-1, 1, -1, 1]))
    backbone = TrueBackbone(1.0, 1.05)
    backbone.max_views, backbone.depth_factors = 4, (1, 1.05, 1, 1)
    prediction = MacSplat(NetworkSettings(), backbone, PixelDecoder(), None)(views := (first, second, first, away))
    pairs = overlapping_pairs(prediction.geometry)
    assert pairs == [(0, 1), (0, 2), (1, 2)]
    matches = match_pairs([backbone.describe(0, each) for each in prediction.geometry], views, pairs, 0.0)
    alone = {pair: consistency_of_pairs(prediction, {pair: found}, views).position for pair, found in matches.items()}
    weights = {pair: found.weights.sum() for pair, found in matches.items()}
    expected = sum(alone[pair] * weights[pair] for pair in pairs) / sum(weights.values())
    assert alone[1, 2] > alone[0, 2]
    assert consistency_of_pairs(prediction, matches, views).position == pytest.approx(expected)


def test_pixels_outside_the_mask_cost_nothing(make_objective):
    photos, mask = torch.rand(2, 64, 64, 3), torch.rand(2, 64, 64) > 0.5
    spoiled = torch.where(mask[..., None], photos, 1 - photos)
    assert masked_lpips(make_objective().lpips, spoiled, photos, mask) == 0
    assert masked_l2(spoiled + 0.1, photos, mask).item() == pytest.approx(0.01)
    assert masked_l2(spoiled, photos, torch.zeros_like(mask)) == 0


@pytest.mark.parametrize("tiny_network", ["mac-splat-lite"], indirect=True)
def test_without_depth_the_mask_follows_the_backbone_and_not_the_gaussians(tiny_network, small_sample):
    prediction, bare = tiny_network(small_sample.context), without_depth(small_sample)
    invisible = replace(
        prediction, gaussians=tuple(replace(g, opacities=0 * g.opacities) for g in prediction.gaussians)
    )
    true = visibility_mask(small_sample, small_sample.targets[0], prediction)
    guessed = visibility_mask(bare, bare.targets[0], invisible)
    assert 0.5 < true.float().mean() < 1
    assert guessed[true].float().mean() > 0.9
    turned = bare.targets[0].camera.world_from_camera * torch.tensor([-1, 1, -1, 1])
    away = replace(bare.targets[0], camera=replace(bare.targets[0].camera, world_from_camera=turned))
    assert not visibility_mask(bare, away, prediction).any()


def test_lpips_refuses_the_wrong_trunk_and_names_its_flag_when_offline(tiny_weights, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    with pytest.raises(InputError, match=r"alexnet\.pth does not hold .* vgg"):
        Lpips("vgg", tiny_weights.alexnet)

    def refuse(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr(torch.hub, "load_state_dict_from_url", refuse)
    with pytest.raises(InputError, match=r"alexnet.*lpips-weights.*mac-splat-lite"):
        Lpips("alex")


def test_a_cut_off_alexnet_in_pytorchs_cache_is_named(tiny_weights, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (cached := tmp_path / "hub/checkpoints/alexnet-owt-7be5be79.pth").parent.mkdir(parents=True)
    cached.write_bytes(Path(tiny_weights.alexnet).read_bytes()[:5000])
    with pytest.raises(InputError, match=r"Cannot read .*alexnet-owt"):
        Lpips("alex")


@pytest.mark.parametrize("tiny_network", ["mac-splat"], indirect=True)
def test_a_pair_without_depth_has_no_correspondence_term(tiny_network, make_objective, small_sample):
    objective = make_objective(correspondence_weight=0.1, unseen_pixels=True)
    assert objective(tiny_network, small_sample).weighted["correspondence"] > 0
    assert "correspondence" not in objective(tiny_network, without_depth(small_sample)).weighted


@pytest.mark.parametrize("tiny_network", ["mac-splat-lite"], indirect=True)
def test_without_mac_nothing_is_matched(tiny_network, make_objective, small_sample, monkeypatch):
    with_mac = make_objective()(tiny_network, small_sample)
    monkeypatch.setattr(tiny_network, "describe", lambda _: pytest.fail("Only matching needs descriptors."))
    without = make_objective(mac_weight=0.0)(tiny_network, small_sample)
    assert without.weighted == {name: with_mac.weighted[name] for name in ("l2", "lpips")}
