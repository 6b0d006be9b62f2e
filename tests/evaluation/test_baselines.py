"""Other methods: point clouds, folders of renders or splats, and the samples that are written for them."""

import csv
import json
import shutil
from dataclasses import replace

import pytest
import safetensors.torch
import torch
from PIL import Image

from macsplat_ns.cli import main
from macsplat_ns.data.datasets import find_scenes
from macsplat_ns.errors import InputError
from macsplat_ns.evaluation.cases import load_cases
from macsplat_ns.evaluation.protocols import choose_protocol
from macsplat_ns.evaluation.running import evaluate
from macsplat_ns.evaluation.settings import EvaluationSettings
from macsplat_ns.evaluation.subjects import Subject
from macsplat_ns.network.mac_splat import MacSplat
from macsplat_ns.network.point_clouds import PointDecoder, build_point_cloud
from macsplat_ns.network.settings import NetworkSettings
from macsplat_ns.objective.photometric import truly_visible
from tests.evaluation.test_scoring import TrueBackbone
from tests.recipe import recipe_weights, write_head_counts
from tests.videos import write_video_chunks


@pytest.fixture(scope="module")
def ours(rooms, quick, tiny_lite, tmp_path_factory):
    """Over black, as a .ply is drawn. Returns its folder, its metrics, and the settings that score a folder alike."""
    folder = tmp_path_factory.mktemp("ours")
    replace(tiny_lite, settings=replace(tiny_lite.settings, background="black")).save(folder / "black.safetensors")
    settings = EvaluationSettings(rooms, image_size=32, **quick | {"weights": folder / "black.safetensors"})
    return folder, evaluate(settings, folder, save_ply=True, save_renders=True), replace(settings, weights=None)


def assert_same_scores(found, expected, names):
    for theirs, own in zip(found["samples"], expected["samples"], strict=True):
        assert {name: theirs[name] for name in names} == pytest.approx({name: own[name] for name in names}, abs=0.01)


def test_our_renders_score_the_same_as_another_methods(ours, tmp_path):
    folder, expected, settings = ours
    found = evaluate(replace(settings, renders=folder / "renders"), tmp_path)
    assert_same_scores(found, expected, ["psnr", "ssim", "lpips", "psnr_in_mask"])
    assert "depth_error" not in found and found["protocol"]["method"] == "renders"


def test_our_splats_score_the_same_as_another_methods(ours, tmp_path):
    folder, expected, settings = ours
    for index, sample in enumerate(expected["samples"]):
        shutil.copy(folder / f"splats/{index:04d}.ply", tmp_path / f"{sample['key']}.ply")
    found = evaluate(replace(settings, renders=tmp_path), tmp_path / "out")
    assert_same_scores(found, expected, ["psnr", "psnr_in_mask", "depth_error"])


def test_a_missing_or_misfitting_render_is_refused_by_name(ours, tmp_path):
    folder, _, settings = ours
    settings = replace(settings, renders=shutil.copytree(folder / "renders", tmp_path / "renders"))
    Image.new("RGB", (64, 36)).save(spoilt := min(settings.renders.glob("*/color/*.png")))
    with pytest.raises(InputError, match=f"{spoilt.name} is 64 x 36 pixels, and its target is 32 x 32"):
        evaluate(settings, tmp_path / "out")
    spoilt.unlink()
    with pytest.raises(InputError, match=f"nothing for 1 of .*{spoilt.parents[1].name}/color/{spoilt.name}"):
        evaluate(settings, tmp_path / "out")


def test_a_study_scores_further_data_and_a_method_that_has_only_some(ours, rooms, tmp_path, capsys):
    folder, expected, settings = ours
    (study := tmp_path / "mine.yaml").write_text("runs: {ours: {train: false}}")
    (videos := tmp_path / "videos").mkdir()
    write_video_chunks(videos, test=["a"])
    flags = [f"weights={folder / 'black.safetensors'}", "image-size=32", "samples-per-scene=1"]
    flags += ["lpips-network=alex", f"lpips-weights={settings.lpips_weights}"]
    others = ["--test", str(videos), "--renders", f"Theirs={folder / 'renders'}"]
    main(["study", str(study), "--data", str(rooms), "--output", str(tmp_path), *others, "--evaluate", *flags])
    rows = list(csv.DictReader((tmp_path / "mine-tables.csv").read_text().splitlines()))
    psnr = {(row["caption"], row["method"], row["split"]): row["mean"] for row in rows if row["metric"] == "psnr"}
    assert float(psnr[rooms.name, "Theirs", "wide"]) == pytest.approx(expected["splits"]["wide"]["psnr"], abs=0.01)
    assert [key for key in psnr if key[0] == "videos"] == [("videos", "ours", "video")]
    assert "Left out" in capsys.readouterr().out and (tmp_path / "mine-grid.png").exists()


def test_chosen_samples_are_saved_with_their_pictures(ours, tmp_path):
    folder, _, settings = ours
    evaluate(settings := replace(settings, weights=folder / "black.safetensors"), tmp_path, save_samples=[1])
    names = {path.name for path in (tmp_path / "splats").iterdir()}
    assert names == {"0001.ply", "0001-render.png", "0001-depth.png", "0001-error.png"}
    with pytest.raises(InputError, match="no sample 99"):
        evaluate(settings, tmp_path / "other", save_samples=[99])


def test_exported_samples_are_the_scored_ones_under_the_names_of_their_renders(ours, rooms, tmp_path):
    folder, _, _ = ours
    lists = folder / "metrics.json"
    main(
        ["export-samples", "--data", str(rooms), "--lists", str(lists), "--image-size", "32", "--output", str(tmp_path)]
    )
    index = json.loads((tmp_path / "evaluation_index.json").read_text())
    names = {f"{key}/color/{target:06d}.png" for key, entry in index.items() for target in entry["target"]}
    assert names == {path.relative_to(folder / "renders").as_posix() for path in folder.glob("renders/*/*/*")}

    def cases_of(data, lists):
        protocol = choose_protocol(Subject("all", find_scenes(data).sources), data, lists, 1)
        return {(case.key, case.target): case for case in protocol.cases}

    originals, copies = cases_of(rooms, lists), cases_of(tmp_path, None)
    assert originals.keys() == copies.keys()
    for name, case in originals.items():
        original, copy = (load_cases([each], 32).context[1] for each in (case, copies[name]))
        assert copy.image.equal(original.image)
        torch.testing.assert_close(copy.camera.world_from_camera, original.camera.world_from_camera)
        torch.testing.assert_close(copy.camera.intrinsics, original.camera.intrinsics)


def test_true_points_in_their_pixels_colours_look_like_the_target(small_sample):
    network, target = MacSplat(NetworkSettings(), TrueBackbone(1.0, 1.0), PointDecoder(), None), small_sample.targets[0]
    rendering, visible = network(small_sample.context).render(target.camera), truly_visible(small_sample, target)
    assert (rendering.colour - target.image)[visible].abs().mean() < 0.05 and rendering.alpha[visible].mean() > 0.95


def test_dust3r_is_mast3r_without_descriptors_or_metres(rooms, quick, tiny_weights, small_sample, tmp_path):
    tensors = {key: value.clone() for key, value in recipe_weights().items()}
    dust3r = {key: value for key, value in tensors.items() if "gaussian" not in key and "local_features" not in key}
    safetensors.torch.save_file(dust3r, path := tmp_path / "dust3r.safetensors")
    write_head_counts(tmp_path)
    networks = build_point_cloud("dust3r", str(path)), build_point_cloud("mast3r", tiny_weights.splatt3r)
    first, second = (network.backbone(small_sample.context)[1].points_ref for network in networks)
    assert first.equal(second) and [network.backbone.is_metric for network in networks] == [False, True]
    settings = EvaluationSettings(rooms, point_cloud="dust3r", image_size=32, **quick | {"weights": path})
    metrics = evaluate(settings, tmp_path / "out")
    assert metrics["protocol"]["method"] == "dust3r points" and "matches" not in metrics and "psnr" in metrics
