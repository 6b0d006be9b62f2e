"""Where `ns-viewer` would listen. No server is started."""

import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
from nerfstudio.scripts.viewer import run_viewer

STORED = Path(__file__).parents[1] / "stored_runs" / "mac-splat-0.1.0"


@pytest.mark.parametrize(
    ("flags", "host"),
    [
        ([], "127.0.0.1"),
        (["--viewer.websocket-port", "7010", "--vis", "viewer_legacy"], "127.0.0.1"),
        (["--viewer.websocket-host", "0.0.0.0"], "0.0.0.0"),
        (["--viewer.websocket_host=0.0.0.0"], "0.0.0.0"),
        (["--viewer.websocket-host", "::1"], "::1"),
    ],
)
def test_ns_viewer_keeps_to_loopback_unless_a_host_is_named(flags, host, stand_ins, tmp_path, monkeypatch):
    run = shutil.copytree(STORED, tmp_path / "run")
    monkeypatch.chdir(stand_ins)  # the stored run's paths are relative
    monkeypatch.setattr(run_viewer, "_start_viewer", start := Mock())
    monkeypatch.setattr(sys, "argv", ["ns-viewer", "--load-config", str(run / "config.yml"), *flags])
    run_viewer.entrypoint()
    viewer = start.call_args.args[0].viewer
    assert (viewer.websocket_host, viewer.websocket_port) == (host, 7010 if "7010" in flags else None)
