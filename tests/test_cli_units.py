"""The closing message of `reconstruct` names the one source of the splat's scale."""

import pytest

from macsplat_ns.cli import main
from tests.reconstruction.room import photograph
from tests.reconstruction.stand_in import stand_in
from tests.reconstruction.test_given_depth import SIZE, write_depth_capture


@pytest.fixture
def get_units_message(tmp_path, monkeypatch, capsys):
    """Run the command in a directory with two photos, their cameras and their depth in millimeters."""
    views = [photograph(index, SIZE) for index in (2, 3)]
    (tmp_path / "capture").mkdir()
    write_depth_capture(tmp_path / "capture", views, [1000 * view.depth.numpy() for view in views])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("macsplat_ns.reconstruction.steps.open_network", lambda *_: stand_in(views, has_faults=False))

    def run_command(arguments):
        main(["reconstruct", *arguments.split(), "--refine", "0"])
        return capsys.readouterr().out.splitlines()[0].partition(" photos, ")[2]

    return run_command


def test_depth_is_named_and_then_the_camera_file_of_its_result(get_units_message):
    assert get_units_message("capture --output a") == "in metres, by your depth maps."
    assert get_units_message("a --output b") == "in metres, as the camera file states."


def test_the_network_is_named(get_units_message):
    assert get_units_message("capture/0.png capture/1.png --output a") == "in metres, as the network estimates them."


def test_gps_is_named(get_units_message, monkeypatch):
    monkeypatch.setattr("macsplat_ns.reconstruction.steps.metres_per_unit", lambda *_: 2.0)
    assert get_units_message("capture/0.png capture/1.png --output a") == "in metres, by GPS."


def test_the_baseline_is_named_and_then_the_cameras_of_its_result(get_units_message):
    assert get_units_message("capture --baseline 2 --output a") == "in the units of --baseline."
    assert get_units_message("a --output b") == "in the units of the given cameras."
