"""gsplat compiles its kernels on first use. This checks that it can, and keeps the build within memory."""

import logging
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch
from filelock import FileLock
from torch.utils import cpp_extension

from macsplat_ns.errors import InputError
from macsplat_ns.render.resource_limits import get_cpu_limit, get_memory_limit

BYTES_PER_JOB = 4 * 2**30  # nvcc takes 3.4 GB for one of gsplat's files, and gsplat starts ten unless told otherwise
OLDEST_CARD = 7, 0  # gsplat's backward passes use labeled_partition

log = logging.getLogger(__name__)


@cache
def has_gsplat(device: torch.device) -> bool:
    """Builds it if need be. If that cannot be done, one line says why."""
    try:
        load_gsplat(device, retry=False)
    except InputError as error:
        log.warning("Rendering on the CPU, which is slower. %s", error)
        return False
    return True


def load_gsplat(device: torch.device, retry: bool) -> None:
    """A build can take many minutes to fail, so only with `retry` is a failed one started again."""
    if torch.cuda.get_device_capability(device) < OLDEST_CARD:
        raise InputError(f"gsplat needs a newer card than the {torch.cuda.get_device_name(device)}: sm_70 or later.")
    if find_spec("gsplat.csrc") is not None:  # only prebuilt wheels have it
        return
    _require_tools()
    try:
        _build(retry)
    except OSError as error:
        raise InputError(f"gsplat cannot be built: {error}. Set TORCH_EXTENSIONS_DIR to another folder.") from error


def _build(retry: bool) -> None:
    directory = Path(cpp_extension._get_build_directory("gsplat_cuda", verbose=False))
    failure = directory.with_suffix(".failed.txt")
    # One process builds while the others wait. gsplat would have each delete the others' work, and any lock inside it.
    with FileLock(directory.with_suffix(".lock")):
        if retry or not failure.exists():
            default_job_count = max(1, min(get_memory_limit() // BYTES_PER_JOB, get_cpu_limit()))
            jobs = os.environ.setdefault("MAX_JOBS", str(default_job_count))
            if not any((directory / name).exists() for name in ("gsplat_cuda.so", "gsplat_cuda.pyd")):
                print(
                    f"Building gsplat's CUDA kernels in {directory}, with MAX_JOBS={jobs}. This happens once, and "
                    "takes about 40 minutes of CPU time, shared among the jobs. `--device cpu` does without it.",
                    file=sys.stderr,
                )
            try:
                import_module("gsplat.cuda._backend")
                failure.unlink(missing_ok=True)
            except Exception as error:  # a compiler, a linker and a loader can fail in any way
                failure.write_text(f"{error}\n", "utf-8")
        if failure.exists():
            raise InputError(f"gsplat's build failed: mend what {failure} says, then run `mac-splat doctor`.")


def _require_tools() -> None:
    # PyTorch builds with CUDA_HOME's nvcc, but gsplat looks on PATH. ninja is there only in an activated environment.
    toolkit = [str(Path(cpp_extension.CUDA_HOME, "bin"))] if cpp_extension.CUDA_HOME else []
    folders = dict.fromkeys([*toolkit, *os.get_exec_path(), sysconfig.get_path("scripts")])
    os.environ["PATH"] = os.pathsep.join(folders)

    needed, found, remedies = torch.version.cuda, _nvcc_version(), []
    if needed is None:
        raise InputError("gsplat needs an NVIDIA card.")
    if found is None or found.split(".")[0] != needed.split(".")[0]:
        mismatch = f" in place of {found}" if found else ""
        remedies.append(f"install the CUDA toolkit {needed}{mismatch} and set CUDA_HOME to its folder")
    if not shutil.which("ninja"):
        remedies.append("pip install ninja")
    if not shutil.which(cpp_extension.get_cxx_compiler()):
        remedies.append(
            "install Visual Studio's C++ Build Tools and work in their x64 Native Tools Command Prompt"
            if cpp_extension.IS_WINDOWS
            else "install a C++20 compiler (apt install build-essential)"
        )
    if remedies:
        raise InputError(f"To build gsplat for the GPU, {'; '.join(remedies)}.")


def _nvcc_version() -> str | None:
    if (nvcc := shutil.which("nvcc")) is None:
        return None
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True, errors="replace").stdout
    return found[1] if (found := re.search(r"release (\d+\.\d+)", banner)) else None
