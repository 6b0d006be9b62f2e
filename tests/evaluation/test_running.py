"""`mac-splat evaluate`, from its flags to its files."""

import json
import re
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from macsplat_ns.cli import main
from macsplat_ns.data.readers.scannetpp import HELD_OUT_LIST
from macsplat_ns.errors import InputError, SampleError
from macsplat_ns.evaluation.running import evaluate
from macsplat_ns.evaluation.settings import EvaluationSettings
from macsplat_ns.evaluation.study.jobs import flag_words, flags


@pytest.fixture
def scene(rooms, tmp_path):
    return shutil.copytree(min((rooms / "data").iterdir()), tmp_path / "<b>x")


def test_the_command_writes_metrics_a_report_and_splats(scene, quick, tmp_path, capsys):
    command = ["evaluate", *flag_words(flags(quick, "")), "--data", str(scene), "--output", str(tmp_path / "out")]
    main([*command, "--save-ply"])
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    samples, protocol = metrics["samples"], metrics["protocol"]
    assert metrics["psnr"] == pytest.approx(sum(each["psnr"] for each in samples) / len(samples))
    assert f"{metrics['psnr']:.2f}" in capsys.readouterr().out
    assert {"ssim", "lpips", "psnr_blacked_out", "depth_error", "cross_view_distance"} < metrics.keys()
    assert (protocol["method"], protocol["lpips_network"]) == ("mac-splat-lite", "alex")
    assert (metrics["splits"]["wide"]["alignment"], metrics["splits"]["wide"]["resolution"]) == ("baseline", 32)
    assert len(list((tmp_path / "out/splats").glob("*.ply"))) == metrics["count"] == len(samples)

    report = (tmp_path / "out/report.html").read_text("utf-8")
    assert "&lt;b&gt;x" in report and "<b>x" not in report
    assert {address[:4] for address in re.findall(r'(?:src|href)="(.*?)"', report)} <= {"data", "#lef"}
    with pytest.raises(SystemExit, match="--overwrite"):
        main(command)

    again = evaluate(EvaluationSettings(scene, lists=tmp_path / "out/metrics.json", **quick), tmp_path / "again")
    assert again["samples"] == samples

    main([*command, "--overwrite"])
    assert not (tmp_path / "out/splats").exists()


def test_an_interrupted_evaluation_leaves_the_earlier_one_whole(make_scan, quick, tmp_path, monkeypatch):
    def files():
        return {path: path.is_file() and path.read_bytes() for path in (tmp_path / "out").rglob("*")}

    settings = EvaluationSettings(make_scan("scan1"), **quick)
    evaluate(settings, tmp_path / "out", save_ply=True)
    before = files()
    monkeypatch.setattr("macsplat_ns.evaluation.scoring.Scorer.scores", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        evaluate(settings, tmp_path / "out", save_ply=True, overwrite=True)
    assert files() == before and tmp_path / "out/splats/0003.ply" in before


def test_a_mistyped_run_is_named_before_the_data_is_blamed(tmp_path):
    with pytest.raises(InputError, match=r"typo\.yml is not a file"):
        evaluate(EvaluationSettings(tmp_path / "no data", load_config=tmp_path / "typo.yml"), tmp_path)


def test_refused_pairs_are_counted_and_reported(scene, quick, tmp_path, monkeypatch):
    def refuse(*_):
        raise SampleError("The photos share nothing.")

    monkeypatch.setattr("macsplat_ns.network.mac_splat.estimate_cameras", refuse)
    metrics = evaluate(EvaluationSettings(scene, posed=False, **quick), tmp_path)
    assert metrics["failed"] == metrics["count"] > 0 and not metrics["protocol"]["context_poses_given"]
    assert "The photos share nothing." in (tmp_path / "report.html").read_text("utf-8")


def test_refinement_raises_psnr_and_is_named(scene, quick, tmp_path):
    single, refined = (evaluate(EvaluationSettings(scene, refine=n, **quick), tmp_path / str(n)) for n in (0, 50))
    assert refined["psnr"] > single["psnr"] and refined["protocol"]["refine"] == 50


def test_a_damaged_scan_does_not_stop_the_others(make_scan, quick, tmp_path):
    photo = make_scan("scan2") / "images/00000033.jpg"
    photo.write_bytes(photo.read_bytes()[:700])
    metrics = evaluate(EvaluationSettings(make_scan("scan3").parent, **quick), tmp_path / "out")
    assert {each["scene"] for each in metrics["samples"]} == {"scan3"} and "scan2" in metrics["protocol"]["notes"][0]
    assert (metrics["splits"]["dtu"]["resolution"], metrics["protocol"]["image_size"]) == (256, 32)


def test_results_tell_of_missing_scenes_and_of_the_checkpoint(rooms, quick, tiny_lite, tmp_path):
    data = shutil.copytree(rooms, tmp_path / "rooms")
    (data / HELD_OUT_LIST).write_text("room_002\ngone\nlost\n")
    (tmp_path / "run/nerfstudio_models").mkdir(parents=True)
    (config := tmp_path / "run/config.yml").touch()
    torch.save({"pipeline": tiny_lite.to_state()}, tmp_path / "run/nerfstudio_models/step-000000417.ckpt")
    protocol = evaluate(EvaluationSettings(data, load_config=config, **quick | {"weights": None}), tmp_path)["protocol"]
    report = (tmp_path / "report.html").read_text("utf-8")
    assert "2 of 3 listed scenes are missing" in report and "checkpoint of step 417" in report
    assert (protocol["missing_scenes"], protocol["listed_scenes"], protocol["checkpoint_step"]) == (2, 3, 417)
    assert "gone, lost" in protocol["notes"][-1] and str(tmp_path) not in report


def test_results_hold_no_folder_of_the_users(make_scan, quick, tmp_path):
    photo = make_scan("scan2") / "images/00000033.jpg"
    photo.write_bytes(photo.read_bytes()[:700])
    (home := tmp_path / "Ann Smith").mkdir()
    data, weights = make_scan("scan3").parent.rename(home / "dtu"), Path(shutil.copy(quick["weights"], home))
    evaluate(EvaluationSettings(data, **quick | {"weights": weights}), tmp_path / "out")
    for name in ("metrics.json", "report.html"):
        text = re.sub(r'base64,[^"]*', "", (tmp_path / "out" / name).read_text("utf-8"))
        assert "Smith" not in text and tmp_path.name not in text
        assert "00000033.jpg" in text and "lite.safetensors" in text


def test_a_backbone_without_metres_cannot_go_unaligned(scene, quick, tmp_path):
    with pytest.raises(InputError, match="--align none"):
        evaluate(EvaluationSettings(scene, align="none", **quick), tmp_path)


def test_refinement_takes_three_views_and_keeps_the_single_pass_pair_metrics(scene, quick, tmp_path):
    single, refined = (
        evaluate(EvaluationSettings(scene, refine=steps, context_views=3, **quick), tmp_path / str(steps), True)
        for steps in (0, 2)
    )
    assert refined["protocol"]["context_views"] == [3]
    assert refined["psnr"] != single["psnr"]
    assert (tmp_path / "2/splats/0000.ply").read_bytes() != (tmp_path / "0/splats/0000.ply").read_bytes()
    for name in ("cross_view_distance", "matches", "mac_position", "visible_share"):
        assert refined[name] == single[name]
