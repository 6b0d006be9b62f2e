import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest

from macsplat_ns.sfm import colmap_mapping, incremental
from macsplat_ns.sfm.colmap_mapping import PROGRAM, colmap_models
from macsplat_ns.sfm.features import Features
from macsplat_ns.sfm.incremental import estimate_cameras
from macsplat_ns.sfm.pairing import candidate_pairs, match_candidates
from macsplat_ns.sfm.refinement import refine_estimated
from tests.sfm.cameras import unposed, worst_errors
from tests.sfm.test_posing import CAMERAS, photograph

needs_pycolmap = pytest.mark.skipif(find_spec("pycolmap") is None, reason="needs pycolmap")


@pytest.fixture(scope="module")
def views():
    return [photograph(camera) for camera in CAMERAS[:4]]


@pytest.fixture(scope="module")
def matches(views):
    return match_candidates([image.features for image in unposed(views)])


def test_pairs_are_bounded_and_find_a_second_visit():
    places = np.random.default_rng(0).random((100, 40, 128), np.float32) ** 4
    places /= np.linalg.norm(places, axis=-1, keepdims=True)
    pairs = candidate_pairs([Features(np.zeros((40, 2)), np.zeros((40, 2, 2)), places[i % 100]) for i in range(200)])
    assert len(pairs) <= 10 * 200
    assert {(i, i + 1) for i in range(199)} | {(i, i + 100) for i in range(100)} <= set(pairs)


@needs_pycolmap
def test_torch_and_pycolmap_never_share_a_process(views, matches):
    assert [sorted(model) for model in colmap_models(unposed(views), matches)] == [[0, 1, 2, 3]]
    assert "torch" in sys.modules and "pycolmap" not in sys.modules
    script = "import runpy, sys; runpy.run_path(sys.argv[1]); print('torch' in sys.modules, 'pycolmap' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script, PROGRAM], text=True).split() == ["False", "True"]


def test_without_pycolmap_photos_are_still_placed(views, monkeypatch, caplog):
    monkeypatch.setattr(colmap_mapping, "find_spec", lambda _: None)
    graph = estimate_cameras(unposed(views[:3]))
    assert not graph.unplaced and worst_errors(graph, views)[0] < 0.4
    assert "pycolmap is not installed" in caplog.text


@needs_pycolmap
def test_a_photo_that_colmap_leaves_out_joins_a_settled_model_and_shares_its_lens(views, matches, monkeypatch):
    monkeypatch.setattr(incremental, "SETTLED_SIZE", 2)
    images = unposed(views, "unknown")
    graph = estimate_cameras(images, {pair: found[: 5 if 3 in pair else None] for pair, found in matches.items()})
    cameras = {i: camera for i, (camera, _) in refine_estimated(images, lambda i: images[i].view, graph).items()}

    assert graph.settled == {0, 1, 2} and not graph.unplaced
    assert cameras[2].position.tolist() == pytest.approx(graph.cameras[2].position.tolist(), abs=1e-5)
    assert len({float(camera.focal[0]) for camera in cameras.values()}) == 1
    rotation, position, focal = worst_errors(replace(graph, cameras=cameras), views)
    assert rotation < 1 and position < 0.02 and focal < 0.03


def test_without_exif_one_zoom_is_shared_and_another_is_found(views):
    mixed = [*views[:2], photograph(CAMERAS[2], zoom=1.3), views[3]]
    images = unposed(mixed, "unknown")
    graph = estimate_cameras(images)
    cameras = {i: camera for i, (camera, _) in refine_estimated(images, lambda i: images[i].view, graph).items()}
    assert len(cameras) == 4 and len({float(camera.focal[0]) for camera in cameras.values()}) == 2
    assert worst_errors(replace(graph, cameras=cameras), mixed)[2] < 0.02
