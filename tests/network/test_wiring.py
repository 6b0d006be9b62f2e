"""Recipe weights give noise, so here a stand-in emits a room's truth in MASt3R's and Splatt3R's raw conventions."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation

from macsplat_ns.data.sampling import load_sample
from macsplat_ns.errors import InputError
from macsplat_ns.evaluation.metrics import psnr
from macsplat_ns.evaluation.scoring import Scorer
from macsplat_ns.geometry.cameras import baseline
from macsplat_ns.geometry.visibility import sees
from macsplat_ns.network.building import BACKBONES, build_network
from macsplat_ns.network.lite.backbone import StereoBackbone
from macsplat_ns.network.mac_splat import MacSplat
from macsplat_ns.network.mast3r.backbone import Mast3rBackbone
from macsplat_ns.network.mast3r.gaussian_decoder import Splatt3rDecoder
from macsplat_ns.network.mast3r.network import RawNetwork
from macsplat_ns.network.semantics import load_semantics
from macsplat_ns.network.settings import METHODS
from macsplat_ns.render.renderer import render
from tests.recipe import DEVICES
from tests.worlds import moved_sample, random_similarity

OFFSET = torch.tensor([0.03, -0.02, 0.04])  # the first view's points are this far off, which its offsets undo


class Constant(torch.nn.Module):
    def __init__(self, value):
        super().__init__()
        self.register_buffer("value", value)

    def forward(self, _):
        return self.value


class TrueGeometry(RawNetwork):
    token_width = 8

    def __init__(self, points, shared):
        super().__init__()
        self.register_buffer("log_confidence", torch.stack(shared).float()[..., None] * 5 - 5)
        self.register_buffer("points", torch.stack(points))

    def forward(self, images):
        return tuple((image.new_zeros(len(image) // 16, image.shape[1] // 16, 8),) * 4 for image in images)

    def raw_points(self, index, hooks):
        points = self.points[index] - (1 - index) * OFFSET.to(self.points)
        return F.pad(F.normalize(points, dim=-1) * points.norm(dim=-1, keepdim=True).log1p(), (0, 1))

    def raw_descriptors(self, index, hooks):
        phases = torch.cat([self.points[index] * frequency for frequency in (0.3, 1, 3, 8)], -1)
        return torch.cat([phases.cos(), phases.sin(), self.log_confidence[index]], -1)


def flat_gaussians(points, pixel_width, offset):
    """Splatt3R's 14 raw channels, for thin ellipses that lie in the surface and are as long as its slant needs."""

    def shorter_step(axis):
        steps = points.diff(dim=axis, prepend=points.narrow(axis, 1, 1), append=points.narrow(axis, -2, 1))
        before, after = steps.narrow(axis, 0, 256), steps.narrow(axis, 1, 256)
        return torch.where(before.norm(dim=-1, keepdim=True) < after.norm(dim=-1, keepdim=True), before, after)

    steps = torch.stack([shorter_step(0), shorter_step(1), torch.zeros_like(points)], -1)
    axes, lengths, _ = torch.linalg.svd(steps)
    axes[..., 2] *= axes.det()[..., None]
    xyzw = torch.tensor(Rotation.from_matrix(axes.flatten(0, 1)).as_quat(), dtype=torch.float32).view(256, 256, 4)
    scales = (0.35 * lengths).clamp(0.01 * pixel_width[..., None], 3 * pixel_width[..., None])
    raw_offset = F.normalize(offset, dim=0) * (6 + (offset.norm() + np.exp(-6)).log())
    colour_and_opacity = torch.tensor([0, 0, 0, 0.5]).expand(256, 256, 4)
    return torch.cat([raw_offset.expand(256, 256, 3), scales.log(), 3 * xyzw, colour_and_opacity], -1)


def stand_in(sample, tiny_weights, scale=1.0):
    first_from_world = sample.context[0].camera.world_from_camera.inverse()
    points, shared, heads = [], [], []
    for index, view in enumerate(sample.context):
        depth = view.depth.where(view.depth > 0, 1.0)
        true = scale * (view.camera.unproject(depth) @ first_from_world[:3, :3].T + first_from_world[:3, 3])
        other = sample.context[1 - index]
        points.append(true)
        shared.append(sees(other.camera, other.depth, view.camera.unproject(depth), tolerance=0.01))
        heads.append(Constant(flat_gaussians(true, scale * depth / view.camera.focal[0], OFFSET * (1 - index))))
    semantics = load_semantics(tiny_weights.dinov3, 32)
    return MacSplat(
        METHODS["mac-splat"], Mast3rBackbone(TrueGeometry(points, shared)), Splatt3rDecoder(tuple(heads)), semantics
    )


@pytest.fixture(scope="module")
def sample(room_selection):
    return load_sample(room_selection, 256)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("scale", "is_metric"), [(1.0, True), (1.7, False)])
def test_true_geometry_scores_well(sample, tiny_weights, make_objective, scale, is_metric, device):
    assert sample.trust_metres
    network = stand_in(sample, tiny_weights, scale).to(device)
    if not is_metric:
        sample = replace(moved_sample(sample, random_similarity(0.3)), trust_metres=False)
    metrics = Scorer(network, make_objective().to(device)).scores(sample)[0].metrics
    print(metrics)
    assert metrics["psnr_in_mask"] > 25
    assert metrics["matches"] > 300 and metrics["match_precision"] > 0.95
    assert metrics["mac_position"] < 0.005


def test_a_wrong_scale_costs_dearly_where_metres_are_trusted(sample, tiny_weights, make_objective):
    scorer = Scorer(stand_in(sample, tiny_weights, 1.7), make_objective())
    assert scorer.scores(sample)[0].metrics["psnr_in_mask"] < 20


def test_exported_gaussians_render_the_same_from_the_given_cameras(sample, tiny_weights):
    prediction, target = stand_in(sample, tiny_weights, 1.7)(sample.context), sample.targets[0]
    ours, exported = prediction.render(target.camera), render(prediction.gaussians_world(), target.camera)
    assert psnr(exported.colour, ours.colour, target.valid) > 45
    assert (ours.depth / target.depth)[target.valid].median() == pytest.approx(1, abs=0.01)


def test_a_backbone_says_how_many_views_it_takes(tiny_network, small_sample):
    most = {"mac-splat": 2, "mac-splat-lite": 32}[tiny_network.settings.method]
    for part, count in itertools.product((tiny_network, tiny_network.backbone), (1, most + 1)):
        with pytest.raises(InputError, match=f"takes (2 to )?{most} views at once, not {count}"):
            part([small_sample.context[0]] * count)


def test_stereo_measures_more_with_a_third_view_in_any_order(small_sample):
    backbone, views = StereoBackbone(), (*small_sample.context, small_sample.targets[0])
    two, three, turned = backbone.measure(views[:2]), backbone.measure(views), StereoBackbone().measure(views[::-1])
    assert sum(each.measured.sum() for each in three[:2]) > sum(each.measured.sum() for each in two)
    assert three[0].inverse.equal(turned[2].inverse)
    found = backbone(views)[2]
    ratios = (found.seen_as(views[2]).depth / views[2].depth)[(views[2].depth > 0) & three[2].measured]
    scale = baseline(found.camera_ref, backbone(views)[0].camera_ref) / baseline(views[2].camera, views[0].camera)
    assert ratios.median() == pytest.approx(scale, rel=0.05)


def test_the_image_size_must_be_whole_patches():
    with pytest.raises(InputError, match="multiple of 16, the backbone's patch size, not 518"):
        build_network(replace(METHODS["mac-splat-lite"], fusion=False, image_size=518))


def test_a_backbone_that_is_not_registered_is_refused(monkeypatch):
    monkeypatch.delitem(BACKBONES, "stereo")
    with pytest.raises(InputError, match=r"no backbone called 'stereo'.*Installed: mast3r"):
        build_network(METHODS["mac-splat-lite"])
