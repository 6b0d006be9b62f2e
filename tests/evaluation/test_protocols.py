import json
from dataclasses import replace

import pytest

from macsplat_ns.data.datasets import find_scenes, read_splits
from macsplat_ns.errors import InputError
from macsplat_ns.evaluation.cases import OVERLAPS, frame_names, load_cases
from macsplat_ns.evaluation.protocols import choose_protocol
from macsplat_ns.evaluation.settings import EvaluationSettings
from macsplat_ns.evaluation.subjects import RunRecord, choose_subject
from macsplat_ns.objective.settings import ObjectiveSettings
from tests.videos import write_video_chunks


def protocol_of(data, lists=None, run=None, views=2, **settings):
    return choose_protocol(
        choose_subject(EvaluationSettings(data, lists=lists, **settings), run), data, lists, 3, views
    )


def numbered(protocol):
    """Each split's samples, as published lists have them."""
    return {
        split.name: [
            [case.source.name, *(case.source.scene.frames[index].number for index in (*case.context, case.target))]
            for case in split.cases
        ]
        for split in protocol.splits
        if split.cases
    }


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"\xef\xbb\xbf" + json.dumps(content).encode())
    return path


def record_of(data):
    return RunRecord.of(read_splits(data), ObjectiveSettings())


def test_seeded_splits_keep_their_overlap_and_come_from_the_validation_scenes(rooms):
    protocol = protocol_of(rooms)
    assert numbered(protocol) == numbered(protocol_of(rooms)) and len(numbered(protocol)["very_wide"]) == 3
    for split in protocol.splits:
        assert all(case.overlap >= OVERLAPS[split.name] - 1e-3 for case in split.cases)
        assert {case.source.name for case in split.cases} <= set(record_of(rooms).held_out)
    assert len(numbered(protocol_of(rooms, scenes="all"))["very_wide"]) == 9


def test_all_four_splits_come_from_one_scene(make_scan):
    splits = numbered(protocol_of(make_scan("scan9", views=range(30))))
    assert {name: len(rows) for name, rows in splits.items()} == dict.fromkeys(OVERLAPS, 3)


def test_a_run_is_never_scored_on_a_scene_that_it_trained_on(rooms, make_scan):
    record = record_of(rooms)
    swapped = replace(record, training=record.held_out, held_out=record.training)
    assert {row[0] for row in numbered(protocol_of(rooms, run=swapped))["very_wide"]} == set(record.training)
    with pytest.raises(InputError, match="trained on"):
        protocol_of(rooms / "data" / record.training[0], run=record)
    assert len(numbered(protocol_of(make_scan("scan9"), run=record))["dtu"]) == 4


def test_a_run_on_one_scene_is_scored_on_its_held_out_frames_even_with_a_list(make_scan, tmp_path):
    scan = make_scan("scan9")
    held_out = set(read_splits(scan).held_out_frames)
    (link := tmp_path / "another name").symlink_to(scan)
    splits = numbered(protocol_of(link, run=record_of(scan)))
    assert "dtu" not in splits and splits["wide"] and {row[3] for rows in splits.values() for row in rows} <= held_out
    index = write(tmp_path / "index.json", {"scan9": {"context": [33, 31], "target": list(range(30))}})
    assert {row[3] for row in numbered(protocol_of(scan, index, record_of(scan)))["dtu"]} == held_out & set(range(30))


def test_the_dtu_test_goes_by_view_number_and_prefers_the_standard_scans(make_scan):
    root = make_scan("scan8", views=range(20, 49)).parent
    make_scan("scan9")
    protocol = protocol_of(root)
    assert numbered(protocol) == {"dtu": [["scan8", 33, 31, target] for target in (32, 24, 23, 44)]}
    sample = load_cases(protocol.splits[-1].cases, 512)
    assert sample.context[0].image.shape == (512, 512, 3) and sample.targets[3].image.shape == (256, 256, 3)
    # The central 1024 of 1200 rows, as in MVSNet's copy.
    assert sample.targets[0].camera.focal[0] == pytest.approx(72 * 40 * 256 / 1024)
    assert sample.targets[0].camera.principal_point.tolist() == pytest.approx([133, 133])


def test_a_third_context_view_joins_the_same_samples(make_scan):
    assert numbered(protocol_of(make_scan("scan8"), views=3))["dtu"][0] == ["scan8", 33, 31, 43, 32]
    scan = make_scan("scan9", views=range(30))
    two, three = (numbered(protocol_of(scan, views=count))["wide"] for count in (2, 3))
    assert [row[:3] + row[4:] for row in three] == two and all(len(set(row)) == 5 for row in three)


@pytest.mark.parametrize(
    ("name", "splits"),
    [
        ("re10k_index_pixelsplat", {"re10k_index_pixelsplat": 30}),
        ("re10k_index_noposplat", {"small_overlap": 3, "medium_overlap": 15, "large_overlap": 6}),
        ("dl3dv_index_4_views_depthsplat", {"dl3dv_index_4_views_depthsplat": 600}),
    ],
)
def test_the_peers_indices_are_read_with_every_target(name, splits, test_data, tmp_path):
    path = test_data / f"data/formats/metadata/chunks/{name}.json"
    entries = {key: entry for key, entry in json.loads(path.read_text()).items() if entry}
    frames = 1 + max(max(entry["context"]) for entry in entries.values())
    protocol = protocol_of(write_video_chunks(tmp_path, frames, test=list(entries)), path)
    assert {split: len(rows) for split, rows in numbered(protocol).items()} == splits
    expected = [[key, *entry["context"], target] for key, entry in entries.items() for target in entry["target"]]
    assert sorted(row for rows in numbered(protocol).values() for row in rows) == sorted(expected)


def test_videos_are_scored_by_their_own_protocol(tmp_path):
    write_video_chunks(tmp_path, train=["a"], test=["b"])
    assert list(numbered(protocol_of(tmp_path))) == ["video"]
    write(tmp_path / "evaluation_index_re10k.json", {"b": {"context": [3, 50], "target": [9, 20]}, "gone": None})
    protocol = protocol_of(tmp_path)
    assert numbered(protocol) == {"evaluation_index_re10k": [["b", 3, 50, 9], ["b", 3, 50, 20]]} and not protocol.notes
    assert load_cases(protocol.cases, 32).targets[1].image.shape == (256, 256, 3)
    assert protocol.scored_with(ObjectiveSettings(lpips_weights="alex.pth")) == ObjectiveSettings(lpips_network="vgg")


def test_a_scene_too_small_to_split_is_scored_whole(make_scan):
    assert len(numbered(protocol_of(make_scan("scan9", views=(0, 3, 6))))["wide"]) == 3


def test_both_dtu_indices_give_the_standard_test(make_scan, tmp_path, test_data):
    scan = make_scan("scan8")
    noposplat = {"scan8_train": {"context": [33, 31], "target": [32, 24, 23, 44]}, "scan1_train": None}
    mvsplat = test_data / "data/formats/metadata/dtu/evaluation_index_dtu_nctx2.json"
    for index in (write(tmp_path / "index.json", noposplat), mvsplat):
        assert numbered(protocol_of(scan, index)) == numbered(protocol_of(scan))
    assert "15 listed scenes" in protocol_of(scan, mvsplat).notes[0]


def test_splatt3rs_lists_give_every_tenth_row_and_mac_splats_come_first(rooms, tmp_path):
    name = find_scenes(rooms).sources[0].name
    rows = [["elsewhere", 0, 1, 2]] * 5 + [[name, 0, 1, 2 + index % 7] for index in range(20)]
    write(tmp_path / "test_set_0.9_0.9.json", rows)
    write(tmp_path / "test_set_0.3_0.3.json", rows)
    write(tmp_path / "test_set_0.3_0.3_new2.json", {f"{name}_pair_7": {"context": [4, 2], "target": [3, 5]}})
    protocol = protocol_of(rooms, tmp_path)
    assert numbered(protocol) == {"close": [rows[10], rows[20]], "very_wide": [[name, 4, 2, 3], [name, 4, 2, 5]]}
    assert "every 10th row" in protocol.splits[0].origin and "elsewhere" in protocol.notes[-1]


@pytest.mark.parametrize("fault", ["past the end", "negative", "coverage"])
def test_a_list_that_does_not_fit_a_scene_is_refused_for_that_scene_alone(rooms, tmp_path, fault):
    bad, good = find_scenes(rooms).sources[:2]
    count = bad.scene.numbered_count
    unscored_row = [bad.name, 0, 1, {"past the end": count, "negative": -1}.get(fault, 2)]
    path = write(tmp_path / "test_set_0.5_0.5.json", [[bad.name, 0, 1, 2], *[unscored_row] * 9, [good.name, 0, 1, 2]])
    write(tmp_path / f"coverage/{bad.name}.json", {bad.name: [[]] * (count + (fault == "coverage"))})
    write(tmp_path / f"coverage/{good.name}.json", {good.name: [[]] * good.scene.numbered_count})
    protocol = protocol_of(rooms, path)
    assert numbered(protocol) == {"wide": [[good.name, 0, 1, 2]]}
    assert len(protocol.notes) == 1 and protocol.notes[0].startswith(f"Refused {bad.name}")


@pytest.mark.parametrize("content", [3, [["a", 1, 2]], [["a", 1, 2, 0.5]], {"scan1": {"context": [1], "target": [4]}}])
def test_a_malformed_list_is_named(rooms, tmp_path, content):
    with pytest.raises(InputError, match=r"odd\.json cannot be read"):
        protocol_of(rooms, write(tmp_path / "odd.json", content))


def test_frames_of_one_name_are_told_apart_by_their_folders(make_scan):
    (source,) = find_scenes(make_scan("scan9", views=(0, 1))).sources
    first, second = source.scene.frames
    twin = replace(second, image_path=first.image_path.parents[1] / "other" / first.image_path.name)
    assert frame_names(replace(source.scene, frames=(first, twin))) == ["images/00000000.jpg", "other/00000000.jpg"]


def test_an_index_entry_is_scored_on_all_its_targets(rooms, tmp_path):
    name = find_scenes(rooms).sources[0].name
    index = write(tmp_path / "index.json", {name: {"context": [0, 4], "target": [1, 2, 3]}, "other": None})
    assert numbered(protocol_of(rooms, index)) == {"index": [[name, 0, 4, target] for target in (1, 2, 3)]}


def test_missing_scenes_are_counted_whatever_lists_them(rooms, make_scan, tmp_path):
    def counts(*arguments, **settings):
        listing = protocol_of(*arguments, **settings).listing
        return len(listing.missing), len(listing.names)

    record = record_of(rooms)
    assert counts(rooms) == counts(rooms, run=record) == (0, 1)
    assert counts(rooms, run=replace(record, held_out=[*record.held_out, "deleted"])) == (1, 2)
    assert counts(rooms, write(tmp_path / "list.json", [[record.held_out[0], 0, 1, 2], ["gone", 0, 1, 2]])) == (1, 2)
    make_scan("scan9")
    assert counts(root := make_scan("scan8").parent) == counts(root, scenes="held-out") == (15, 16)


def test_a_listed_target_that_is_a_context_photo_is_pointed_out(rooms, tmp_path):
    entry = {f"{find_scenes(rooms).sources[0].name}_pair_0": {"context": [0, 2], "target": [2]}}
    assert "context photo as their target" in protocol_of(rooms, write(tmp_path / "list.json", entry)).notes[-1]
