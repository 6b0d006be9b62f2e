from dataclasses import replace

import numpy as np
import pytest
import torch

from macsplat_ns.cli.weights import train_mender
from macsplat_ns.data.readers.captures import write_capture
from macsplat_ns.data.rooms.kernels import cast_rays
from macsplat_ns.data.rooms.variety import PLACES, varied_scene
from macsplat_ns.errors import InputError
from macsplat_ns.geometry.views import View
from macsplat_ns.geometry.visibility import sees
from macsplat_ns.network.building import SHIPPED_WEIGHTS, build_network
from macsplat_ns.network.lite.backbone import StereoBackbone
from macsplat_ns.network.lite.mender import LIKENESS_WIDTH, PLANE_COUNT, DepthMender, error_rate, fit_planes
from macsplat_ns.network.lite.mender_training import augmented, depth_loss, example_of, training_steps
from macsplat_ns.network.settings import METHODS
from macsplat_ns.network.weights.trained import TrainedWeights

LITE = replace(METHODS["mac-splat-lite"], fusion=False)


@pytest.fixture(scope="module")
def examples():
    """A pair of each place, from a seed that the shipped weights never saw. Unlike those, they are not square."""

    def photograph(solids, camera):
        cast = cast_rays(solids, camera.world_from_camera.double().numpy(), float(camera.focal[0]), *camera.size)
        colour, depth = (torch.from_numpy(each).float() for each in cast)
        return View(colour.clamp(0, 1), camera, depth > 0, depth)

    scenes = (varied_scene(np.random.default_rng([99, i]), 9, (112, 128), place) for i, place in enumerate(PLACES))
    return [example_of(tuple(photograph(solids, cameras[i]) for i in (3, 5))) for solids, cameras in scenes]


def test_the_shipped_mender_brings_guesses_nearer_the_truth_and_leaves_measurements(examples):
    mender = DepthMender()
    mender.load_state_dict(TrainedWeights.read(SHIPPED_WEIGHTS).mender_tensors())
    before, after = [], []
    for views, depths in [*examples, *((views[::-1], depths[::-1]) for views, depths in examples)]:
        own, mended, rate = depths[0], mender.mend(views, depths), error_rate(views, depths[0].inverse)
        for errors, depth in ((before, own), (after, mended)):
            errors.append(((depth.inverse - 1 / views[0].depth).abs() * rate)[~own.measured].log1p().mean())
        assert own.measured.any() and torch.equal(mended.inverse[own.measured], own.inverse[own.measured])
    assert sum(after) < 0.85 * sum(before)


def test_a_plane_is_carried_on_past_its_sources():
    sources = torch.cartesian_prod(torch.linspace(-1, 0, 9), torch.linspace(-1, 1, 9))
    facts = torch.cat([sources, 0.5 + sources @ torch.tensor([[2.0], [-1.0]]), torch.ones(81, 1)], 1)
    terms = torch.zeros(PLANE_COUNT, 81, LIKENESS_WIDTH + 3)
    planes, _ = fit_planes(torch.tensor([[0.5, 0.2]]), terms[:, :1], facts, terms)
    assert planes[0, -1].tolist() == pytest.approx([1.3, 2, -1], abs=0.04)


def test_augmented_views_still_show_one_scene(examples):
    def shared(views):
        points = [view.camera.unproject(view.depth) for view in views]
        return float(sum(sees(v.camera, v.depth, p).float().mean() for v, p in zip(views, points[::-1], strict=True)))

    torch.manual_seed(0)
    variants = [augmented(examples[0])[0] for _ in range(20)]
    assert {views[0].camera.size for views in variants} == {(84, 96), (96, 84)}
    assert [shared(views) for views in variants] == pytest.approx([shared(examples[0][0])] * 20, abs=0.01)


def test_training_lowers_the_error(examples):
    def loss():
        torch.manual_seed(0)
        return sum(depth_loss(mender, example).item() for example in examples)

    torch.manual_seed(0)
    mender = DepthMender()
    before = loss()
    list(training_steps(mender, examples, 10))
    assert loss() < 0.85 * before


def test_weights_from_before_the_mender_get_stereo_as_it_is(small_sample, tmp_path):
    TrainedWeights.read(SHIPPED_WEIGHTS).with_mender({}).save(path := tmp_path / "old.safetensors")
    old, new = (build_network(replace(LITE, weights=weights)) for weights in (str(path), None))
    plain = StereoBackbone().measure(small_sample.context)[0].inverse
    assert torch.equal(old.backbone.measure(small_sample.context)[0].inverse, plain)
    assert not torch.equal(new.backbone.measure(small_sample.context)[0].inverse, plain)
    assert not TrainedWeights.of(old).mender_tensors()


def test_part_of_a_mender_is_refused():
    network = build_network(LITE)
    trained = TrainedWeights.of(network)
    del trained.tensors["mender.gate.bias"]
    with pytest.raises(InputError, match=r"1 missing: gate\.bias"):
        trained.load_into(network, "the run")


def test_the_command_replaces_only_the_mender_and_needs_depth(rooms, room_selection, tmp_path):
    train_mender(rooms, path := tmp_path / "mine.safetensors", pairs=1, steps=1)
    old, new = (TrainedWeights.read(each).tensors for each in (SHIPPED_WEIGHTS, path))
    assert {name.split(".")[0] for name in old if not torch.equal(old[name], new[name])} == {"mender"}
    frames = [replace(frame, depth_path=None) for frame in room_selection.scene.frames]
    write_capture(tmp_path / "photos/transforms.json", frames)
    with pytest.raises(InputError, match="needs true depth"):
        train_mender(tmp_path / "photos", tmp_path / "other.safetensors", pairs=1, steps=1)
