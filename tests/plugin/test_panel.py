from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
from nerfstudio.configs.base_config import ViewerConfig
from nerfstudio.utils.eval_utils import eval_setup
from nerfstudio.viewer.viewer import Viewer

from macsplat_ns.plugin.panel import as_text, short_name


@pytest.fixture
def viewer(trained_run, tmp_path):
    pipeline = eval_setup(trained_run.config)[1]
    viewer = Viewer(ViewerConfig(websocket_host="127.0.0.1"), tmp_path / "log.txt", tmp_path, pipeline)
    viewer.init_scene(pipeline.datamanager.train_dataset, "completed")
    yield viewer
    viewer.viser_server.stop()
    (trained_run.config.parent / "preview.json").unlink(missing_ok=True)


def test_the_chosen_pair_is_shown_and_is_the_one_that_other_commands_get(viewer, trained_run):
    panel, model = viewer.pipeline.pair_panel, viewer.pipeline.model
    means, photos = model.means, panel.photos.content
    assert "data:image/jpeg" in photos and "matches" in photos

    panel.scene.value = panel.scene.options[-1]
    panel.cb_hook(panel)
    panel.pair.value = panel.pair.options[-1]
    panel.cb_hook(panel)
    assert not model.means.equal(means) and panel.photos.content != photos
    exported = eval_setup(trained_run.config, test_mode="inference")[1].model
    chosen = panel.scene.value, list(model.previews.pairs(panel.scene.value))[-1]
    assert (exported.previews.current.scene, exported.previews.current.pair) == chosen
    assert exported.means.allclose(model.means, atol=1e-4)


@pytest.mark.parametrize("trained_run", ["mac-splat-lite"], indirect=True)
def test_each_views_gaussians_can_be_shown_alone(viewer):
    panel, camera = viewer.pipeline.pair_panel, viewer.pipeline.datamanager.train_dataset.cameras[:1]
    coverage = []
    for choice in panel.shown.options:
        panel.shown.value = choice
        panel.cb_hook(panel)
        coverage.append(viewer.pipeline.model.get_outputs_for_camera(camera)["accumulation"])
    both, first, second = coverage
    assert not first.allclose(second, atol=0.1)
    assert (1 - both <= (1 - first) * (1 - second) + 0.02).all()  # with both comes the backdrop


@pytest.mark.parametrize("trained_run", ["mac-splat-lite"], indirect=True)
def test_work_and_a_scene_with_no_pair_are_reported_beside_the_matches(viewer, monkeypatch):
    panel, previews, meanwhile = viewer.pipeline.pair_panel, viewer.pipeline.model.previews, []
    scene, photos, pairs = panel.scene.value, panel.photos.content, previews.pairs

    def only_this_scene(name):
        meanwhile.append(panel.status.content)
        return pairs(name) if name == scene else {}

    monkeypatch.setattr(previews, "pairs", only_this_scene)
    panel.scene.value = next(name for name in panel.scene.options if name != scene)
    panel.on_choice(MagicMock())
    assert meanwhile[0] == "**Computing…**"
    assert "has no two photos" in panel.status.content and (panel.scene.value, panel.photos.content) == (scene, photos)
    panel.on_choice(MagicMock())
    assert not panel.status.content


@pytest.mark.parametrize("trained_run", ["mac-splat-lite"], indirect=True)
def test_a_subject_in_millimetres_is_within_the_browsers_reach(viewer):
    panel, client = viewer.pipeline.pair_panel, MagicMock()
    panel.look_at_pair(client)
    position = client.camera.position / viewer.control_panel.viser_scale_ratio
    panel.distance = 700.0
    panel.scale.fit(panel.distance)
    panel.look_at_pair(client)
    assert 1 < np.linalg.norm(client.camera.look_at - client.camera.position) < 200 / 4
    client.camera.wxyz = np.array([1.0, 0, 0, 0])
    assert viewer.get_camera_state(client).c2w[:, 3].numpy() == pytest.approx(position, abs=1e-4)
    viewer.control_panel._crop_center.value = (700.0, 0.0, 0.0)
    viewer.control_panel._crop_center.cb_hook(viewer.control_panel._crop_center)
    assert viewer.control_panel._crop_handle.position[0] == pytest.approx(15)


def test_long_names_are_cut_to_where_they_differ():
    def label(*names):
        return short_name(SimpleNamespace(context=[SimpleNamespace(image_path=Path(name)) for name in names]))

    assert label("a.jpg", "b.jpg") == "a + b"
    assert label("PXL_20240612_101502_portrait.jpg", "PXL_20240612_101547_portrait.jpg") == "1502_po + 1547_po"


def test_names_in_messages_stay_text():
    assert as_text("<b>{x} y") == "&#60;b&#62;&#123;x&#125; y"
