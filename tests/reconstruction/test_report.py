import json
import math
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

import macsplat_ns
from macsplat_ns.geometry.gaussians import concatenate
from macsplat_ns.optimization.trainer import Trainer
from macsplat_ns.optimization.views import TrainingView
from macsplat_ns.reconstruction import fitting, pipeline
from macsplat_ns.reconstruction.report import Report, score_views
from macsplat_ns.render.renderer import render
from tests.reconstruction.room import photograph, reconstructed
from tests.reconstruction.stand_in import stand_in
from tests.reconstruction.walls import create_gaussian_map, create_wall_view


def test_without_held_out_photos_the_summary_says_that_it_scores_the_input_views():
    assert Report((31.2, 33.4), 0.8).format_summary() == (
        "It shows the photos at 31 to 33 dB. That is for the input views only: new views score lower. "
        "80% of the depth was measured."
    )


@pytest.mark.parametrize(
    ("held_out_psnr", "expected"),
    [
        ((20.0, math.nan, 23.0), "21.5 dB, measured on 2 held-out photos"),
        ((20.0, math.nan, math.nan), "20.0 dB, measured on 1 held-out photo"),
    ],
)
def test_the_summary_starts_with_the_held_out_score(held_out_psnr, expected):
    summary = Report((30.0, math.nan, 32.0), None, held_out_psnr).format_summary()
    assert summary == f"New views score {expected}. It shows the photos at 30 to 32 dB."


def test_a_report_round_trips_through_strict_json():
    report = Report((30.5, math.nan), 0.25, (math.nan, 21.5))
    loaded = Report.from_json(json.loads(json.dumps(report.to_json(), allow_nan=False)))
    assert repr(loaded) == repr(report)
    assert Report.from_json({"psnr": [26.0], "measured": 0.5}) == Report((26.0,), 0.5, ())


def test_scores_ignore_exposure_and_masked_pixels():
    view = create_wall_view()
    wall = concatenate([create_gaussian_map(view)])
    image = 0.7 * render(wall, view.camera).colour + 0.03 * torch.randn(32, 32, 3)
    view.valid[:10] = False
    image[:10] = 1
    scores = score_views(wall, [TrainingView(replace(view, image=image))], torch.zeros(3))
    assert scores == [pytest.approx(-20 * math.log10(0.03), abs=0.5)]


def test_a_held_out_photo_gets_no_depth_map_and_is_fitted_only_after_it_is_scored(monkeypatch, tmp_path):
    events = []
    run_step = Trainer.run_step

    def record_step(trainer, views):
        events.append(("step", list(views)))
        run_step(trainer, views)

    def record_scoring(gaussians, views, background):
        events.append(("score", list(views)))
        return score_views(gaussians, views, background)

    monkeypatch.setattr(Trainer, "run_step", record_step)
    monkeypatch.setattr(fitting, "score_views", record_scoring)
    monkeypatch.setattr(pipeline, "estimate_depth", estimate_depth := Mock(wraps=pipeline.estimate_depth))
    photos = [photograph(index, (96, 128)) for index in range(8)]
    scene = reconstructed(photos, stand_in(photos, has_faults=False, image_size=128), refine=40)

    (held_out_index,) = [index for index, score in enumerate(scene.report.held_out_psnr) if not math.isnan(score)]
    assert set(estimate_depth.call_args.args[0]) == set(range(8)) - {held_out_index}
    scoring_index = [kind for kind, _ in events].index("score")
    (held_out_view,) = events[scoring_index][1]
    assert held_out_view is events[-1][1][held_out_index]
    assert scoring_index > 0
    assert not any(held_out_view in views for _, views in events[:scoring_index])
    assert held_out_view.update_count > 0
    assert scene.report.held_out_psnr[held_out_index] > 20
    assert "measured on 1 held-out photo" in scene.report.format_summary()
    scene.save(tmp_path)
    assert macsplat_ns.load(tmp_path).report.to_json() == scene.report.to_json()
