import re
import threading

import pytest

from macsplat_ns import progress


def test_short_work_shows_nothing(capsys):
    assert list(progress.in_parallel(abs, [-3, -1, -2], "Counting")) == [3, 1, 2]
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("terminal", [False, True])
def test_long_work_shows_a_bar_in_a_terminal_and_a_line_in_a_log(terminal, monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", -1)
    monkeypatch.setattr(progress, "LOG_SECONDS", -1)
    monkeypatch.setattr(progress.Console, "is_terminal", terminal)
    monkeypatch.setenv("TERM", "xterm")
    assert list(progress.track("abc", 3, "Reading [/scene]")) == ["a", "b", "c"]
    shown = capsys.readouterr().err
    assert "100%" in shown if terminal else re.match(r"Reading \[/scene]: 1 of 3, 0:00:\d\d left\n", shown)


def test_a_stage_of_unknown_length_logs_a_heartbeat(monkeypatch):
    monkeypatch.setattr(progress, "LOG_SECONDS", -1)
    monkeypatch.setattr(progress, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(progress.Console, "is_terminal", False)
    logged = threading.Event()

    def record_line(line="", **_options):
        if re.fullmatch(r"Fusing depth: 0:00:\d\d so far", line):
            logged.set()

    with progress.progress_bars() as bars:
        monkeypatch.setattr(bars.console, "print", record_line)
        with progress.stage("Fusing depth"):
            assert logged.wait(timeout=30)
