import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import roma
import torch

from macsplat_ns.data.datasets import Splits, read_splits
from macsplat_ns.data.sampling import Sampler, load_sample, prefetch
from macsplat_ns.data.sources import SceneSource
from macsplat_ns.errors import InputError
from macsplat_ns.geometry.cameras import baseline
from macsplat_ns.geometry.visibility import sees


def sampler_of(*folders, **options):
    sources = tuple(SceneSource(folder) for folder in folders)
    return Sampler(Splits(sources, sources), **options)


def numbers(frames):
    return [int(frame.image_path.stem) for frame in frames]


def test_samples_meet_the_threshold(make_row):
    sampler = sampler_of(make_row("row", 12), overlap=0.7)  # two steps leave 0.75, and three 0.625
    gaps = set()
    for selection in (sampler.training(0, index) for index in range(100)):
        (first, second), targets = numbers(selection.context), numbers(selection.targets)
        gaps.add(abs(first - second))
        assert 2 <= len(targets) <= 3 and len({first, second, *targets}) == 2 + len(targets)
        assert all(min(abs(target - first), abs(target - second)) <= 2 for target in targets)
    assert gaps == {1, 2}


def test_training_depends_only_on_seed_and_index(rooms):
    forwards, backwards = (Sampler(read_splits(rooms)) for _ in range(2))
    drawn = [forwards.training(1, index) for index in range(20)]
    assert drawn == [backwards.training(1, index) for index in reversed(range(20))][::-1]
    assert len({*drawn, *(forwards.training(2, index) for index in range(20))}) > 36
    assert {selection.scene.name for selection in drawn} == {"room_000", "room_001"}


def test_tiny_scenes_are_rare_and_useless_ones_named_once(make_row, caplog):
    sampler = sampler_of(make_row("large", 30), make_row("tiny", 3), make_row("stereo", 2))
    counts = Counter(sampler.training(0, index).scene.name for index in range(550))
    assert 30 < counts["tiny"] < 70 and counts["stereo"] == 0
    assert caplog.text.count("Skipping stereo") == 1


@pytest.mark.parametrize("depth_mm", [2000, None])
def test_pure_rotation_gives_no_samples(make_capture, depth_mm):
    sampler = sampler_of(make_capture("tripod", [(1, 1, 5 * index) for index in range(5)], depth_mm))
    with pytest.raises(InputError, match="No training scene"):
        sampler.training(0, 0)
    with pytest.raises(InputError, match="No held-out scene"):
        sampler.evaluation(5)


def test_evaluation_is_even_fixed_and_complete(make_row):
    folders = make_row("a", 5), make_row("b", 5), make_row("c", 3)
    selections = sampler_of(*folders).evaluation(1000)
    assert len({(frozenset(each.context), each.targets) for each in selections}) == len(selections) == 30 + 30 + 3
    assert sampler_of(*folders).evaluation(13) == selections[:13]
    assert Counter(each.scene.name for each in selections[:13]) == {"a": 5, "b": 5, "c": 3}


def test_held_out_frames_are_only_ever_evaluation_targets(make_row):
    sampler = Sampler(read_splits(make_row("row", 16)))
    training, evaluation = [sampler.training(0, index) for index in range(100)], sampler.evaluation(100)
    seen = {number for each in training for number in numbers(each.context + each.targets)}
    assert seen == set(range(16)) - {4, 12}
    assert {number for each in evaluation for number in numbers(each.targets)} == {4, 12}
    assert {number for each in evaluation for number in numbers(each.context)} <= seen


def test_previews(rooms, make_row):
    sampler = Sampler(read_splits(rooms))
    assert sampler.scene_names == ["room_002", "room_000", "room_001"]
    assert len({frozenset(each.context) for each in sampler.previews("room_000")}) == 10
    assert [each.targets for each in sampler_of(make_row("stereo", 2)).previews("stereo")] == [()]


def test_prefetching_keeps_order_and_outlives_a_bad_photo(make_row):
    sampler = sampler_of(good := make_row("good", 6), bad := make_row("bad", 6))
    selections = sampler.evaluation(20)
    for path in bad.glob("images/*"):
        path.write_text("not a photo")
    for selection, (named, sample) in zip(selections, prefetch(selections, 8), strict=True):
        assert named is selection
        if selection.scene.name == good.name:
            assert round(255 * sample.result().targets[0].image.mean().item()) == numbers(selection.targets)[0]
        else:
            with pytest.raises(InputError, match="cannot be read"):
                sample.result()
    assert next(prefetch(itertools.repeat(selections[0]), 8))[1].result().context[0].image.shape == (8, 8, 3)


def test_real_photos_overlap_as_promised(test_data):
    sampler = Sampler(read_splits(test_data / "data/train"))
    shares = []
    for selection in sampler.evaluation(10) + [sampler.training(0, index) for index in range(30)]:
        first, second = load_sample(selection, 128).context
        if first.depth is not None:
            points = second.camera.unproject(second.depth)[second.depth > 0]
            shares.append(sees(first.camera, first.depth, points, 0.1).float().mean().item())
    assert len(shares) > 10 and sorted(shares)[len(shares) // 4] > 0.3


def test_targets_between_are_the_nearest_to_the_pair(rooms):
    def mean_reach(between):
        sampler = Sampler(read_splits(rooms), 0.3, 1, targets_between=between)
        selections = [sampler.training(0, index) for index in range(60)]
        return np.mean([max(baseline(f.camera, each.targets[0].camera) for f in each.context) for each in selections])

    assert mean_reach(True) < 0.7 * mean_reach(False)


def test_pose_noise_turns_each_camera_by_its_own_fixed_error(room_selection):
    clean, noisy, again = (load_sample(replace(room_selection, pose_noise=x), 32) for x in (0.0, 1.0, 1.0))
    turns = [
        roma.rotmat_geodesic_distance(a.camera.rotation, b.camera.rotation).rad2deg().item()
        for a, b in zip(clean.context + clean.targets, noisy.context + noisy.targets, strict=True)
    ]
    assert 0.7 < np.mean(turns) < 3 and len(set(turns)) == len(turns)
    assert torch.equal(noisy.context[0].camera.world_from_camera, again.context[0].camera.world_from_camera)
