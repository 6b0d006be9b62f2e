"""The installer's choice of package sources and interpreter, and its handling of failed builds."""

import sys
from unittest.mock import Mock

import pytest

from tools import install


@pytest.fixture
def sources(monkeypatch):
    """uv's flags, if `pip config list` prints these lines."""

    def flags(*lines):
        monkeypatch.setattr(install, "subprocess", Mock(run=Mock(return_value=Mock(stdout="\n".join(lines)))))
        return install.get_uv_source_flags(install.read_pip_settings())

    monkeypatch.delenv("UV_TORCH_BACKEND", raising=False)
    return flags


def test_pytorch_suits_the_driver_unless_the_user_chose(sources, monkeypatch):
    assert sources() == sources("global.timeout='60'") == ["--torch-backend=auto"]
    monkeypatch.setenv("UV_TORCH_BACKEND", "cu126")
    assert sources() == []


def test_pips_own_sources_are_the_only_ones_and_its_variables_overrule_its_files(sources):
    listed = ":env:.find-links='new'", "global.find-links='old'", r"install.extra-index-url='\nfile:///a\nfile:///b'"
    assert set(sources(*listed, "global.constraint='cap.txt'")) == {
        *("--find-links=new", "--index=file:///a", "--index=file:///b"),
        *("--index-strategy=unsafe-best-match", "--constraints=cap.txt"),
    }


@pytest.fixture
def subprocess_run(monkeypatch, tmp_path):
    """Point the installer at an empty clone in `tmp_path`, and return the mock that replaces subprocess.run."""
    (tmp_path / ".python-version").write_text("3.14\n")
    monkeypatch.setattr(install, "ROOT", tmp_path)
    monkeypatch.setattr(install, "BOOTSTRAP", tmp_path)
    monkeypatch.setattr(install, "ENVIRONMENT", tmp_path)
    monkeypatch.setattr(install, "subprocess", Mock(run=Mock(return_value=Mock(returncode=0))))
    return install.subprocess.run


@pytest.mark.parametrize(("running_version", "expected"), [("3.15.1", "3.14"), ("3.14.8", sys.executable)])
def test_environment_of_an_older_python_is_replaced(running_version, expected, subprocess_run, tmp_path, monkeypatch):
    (tmp_path / "pyvenv.cfg").write_text("home = /usr/bin\nversion_info = 3.12.1\n")
    monkeypatch.setattr(install.platform, "python_version", lambda: running_version)
    install.create_environment()
    assert subprocess_run.call_args.args[0][-4:] == ["--clear", "--python", expected, str(tmp_path)]


@pytest.mark.parametrize("version_line", ["version_info = 3.14.8", "version = 3.14.0"])
def test_environment_of_the_required_python_is_kept(version_line, subprocess_run, tmp_path):
    (tmp_path / "pyvenv.cfg").write_text(f"home = /usr/bin\n{version_line}\n")
    install.create_environment()
    subprocess_run.assert_not_called()


def test_failed_source_build_is_only_a_warning(subprocess_run, tmp_path, capsys):
    subprocess_run.side_effect = lambda command, **_: Mock(returncode=int("fpsample" in command))
    install.install_packages(["uv"], ".")
    assert {"fpsample", "xatlas"} <= set((tmp_path / "excluded.txt").read_text().split())
    assert "install a C++ compiler" in capsys.readouterr().err


def test_failed_wheel_install_is_fatal(subprocess_run):
    subprocess_run.return_value.returncode = 2
    with pytest.raises(SystemExit, match="2"):
        install.install_packages(["uv"], ".")
