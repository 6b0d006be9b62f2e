"""Builds .venv with uv, on any system and from any Python 3: python tools/install.py [--dev]."""

import argparse
import ast
import os
import platform
import re
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SCRIPTS = "Scripts" if sys.platform == "win32" else "bin"
# uv cannot lie in the environment that it makes, which may have another Python.
BOOTSTRAP, ENVIRONMENT = ROOT / ".uv", ROOT / ".venv"
UV, PYTHON = BOOTSTRAP / SCRIPTS / "uv", ENVIRONMENT / SCRIPTS / "python"
PIP = BOOTSTRAP / SCRIPTS / "python", "-m", "pip"
UV_FLAG_OF_PIP_SOURCE = {"index-url": "--default-index", "extra-index-url": "--index", "find-links": "--find-links"}
# Apart from the old timm that nerfstudio pins. One test checks our DINOv3 mapping against it.
CURRENT_TIMM = "timm==1.1.0"
# ns-train and ns-export import these, and they have no wheels for Python 3.14.
SOURCE_PACKAGES = ("fpsample", "xatlas")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dev", action="store_true", help="add the tools of the tests and the lint")
    is_dev = parser.parse_args().dev
    if not any(UV.parent.glob("uv*")):
        venv.create(BOOTSTRAP, with_pip=True, symlinks=sys.platform != "win32")
        run_command(*PIP, "install", "--quiet", "--disable-pip-version-check", "uv>=0.10")
    pip_settings = read_pip_settings()
    if "cert" in pip_settings:
        os.environ.setdefault("SSL_CERT_FILE", pip_settings["cert"])
    create_environment()

    install_command = [UV, "pip", "install", "--python", ENVIRONMENT, *get_uv_source_flags(pip_settings)]
    install_packages(install_command, ".[dev]" if is_dev else ".")
    if is_dev:
        run_command(*install_command, "--quiet", "--no-deps", "--target", ENVIRONMENT / "current-timm", CURRENT_TIMM)
    # Compiling all bytecode takes minutes, and a reconstruction imports a tenth of it.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    modules = "macsplat_ns.cli, macsplat_ns.reconstruction.steps, macsplat_ns.reconstruction.saving"
    run_command(PYTHON, "-c", f"import {modules}")


def create_environment() -> None:
    """Create ENVIRONMENT with the version in .python-version, unless it already has that version."""
    version = (ROOT / ".python-version").read_text().strip()
    config_path = ENVIRONMENT / "pyvenv.cfg"
    if config_path.is_file():
        if re.search(rf"^version(_info)? = {re.escape(version)}\b", config_path.read_text(), re.MULTILINE):
            return
        print(f"Replacing {ENVIRONMENT}, whose Python is not {version}.", flush=True)
    # uv downloads an interpreter only if it finds none of this version installed.
    is_current_version = platform.python_version().startswith(f"{version}.")
    interpreter = sys.executable if is_current_version else version
    run_command(UV, "venv", "--quiet", "--clear", "--python", interpreter, ENVIRONMENT)


def install_packages(install_command: "list[object]", requirement: str) -> None:
    """Install `requirement` from wheels, then build SOURCE_PACKAGES. A failure of that build is only a warning."""
    excluded_packages = list(SOURCE_PACKAGES)
    requirements = ["pip", "--editable", requirement]
    if (sys.platform, platform.machine()) == ("linux", "x86_64"):  # the same library, less its 0.6 GB of CUDA code
        excluded_packages.append("open3d")
        requirements.append("open3d-cpu")
    excludes_path = BOOTSTRAP / "excluded.txt"
    excludes_path.write_text("\n".join(excluded_packages))
    run_command(*install_command, *requirements, "--excludes", excludes_path)

    names = " and ".join(SOURCE_PACKAGES)
    log_path = BOOTSTRAP / "build.log"
    print(f"Installing {names}, which are compiled the first time.", flush=True)
    with log_path.open("w") as log_file:
        arguments = [str(argument) for argument in (*install_command, *SOURCE_PACKAGES)]
        build = subprocess.run(arguments, cwd=ROOT, stdout=log_file, stderr=subprocess.STDOUT)
    if build.returncode:
        print(
            f"Could not build {names}: see {log_path}. `mac-splat reconstruct`, `view` and `export` work without "
            "them. To train, install a C++ compiler and run tools/install.py again.",
            file=sys.stderr,
        )


def read_pip_settings() -> "dict[str, str]":
    """Parse `pip config list`, which uv ignores. Environment variables override configuration files."""
    listed = subprocess.run([*PIP, "config", "list"], check=True, capture_output=True, text=True).stdout
    values = dict(line.split("=", 1) for line in listed.splitlines())
    return {
        key[len(section) :]: ast.literal_eval(value)
        for section in ("global.", "install.", ":env:.")
        for key, value in values.items()
        if key.startswith(section)
    }


def get_uv_source_flags(pip: "dict[str, str]") -> "list[str]":
    """Return flags for pip's package sources if it has any, or else for the PyTorch build that matches the driver."""
    flags = [f"{flag}={each}" for name, flag in UV_FLAG_OF_PIP_SOURCE.items() for each in pip.get(name, "").split()]
    if flags:
        flags.append("--index-strategy=unsafe-best-match")  # as pip chooses among them
    elif "UV_TORCH_BACKEND" not in os.environ:
        flags.append("--torch-backend=auto")
    return flags + [f"--constraints={path}" for path in pip.get("constraint", "").split()]


def run_command(*command: object) -> None:
    if status := subprocess.run([str(word) for word in command], cwd=ROOT).returncode:
        sys.exit(status)


if __name__ == "__main__":
    main()
