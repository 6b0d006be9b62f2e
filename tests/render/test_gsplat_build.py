"""What happens around gsplat's build, on a machine whose tools are stand-ins. Nothing here starts the build."""

import os
import sysconfig
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest
import torch
from filelock import FileLock, Timeout
from torch.utils import cpp_extension

from macsplat_ns.errors import InputError
from macsplat_ns.render import gsplat_build
from macsplat_ns.render.gsplat_build import has_gsplat, load_gsplat
from macsplat_ns.render.renderer import rendering_device

CUDA = torch.device("cuda")


@pytest.fixture(autouse=True)
def build(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path), "TORCH_EXTENSIONS_DIR": str(tmp_path)})
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path / "venv"))
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", None)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 9))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "GTX 1080")
    monkeypatch.setattr(gsplat_build, "import_module", build := Mock())
    has_gsplat.cache_clear()
    yield build
    has_gsplat.cache_clear()


def install(folder, *tools, release="12.6"):
    folder.mkdir(exist_ok=True, parents=True)
    for tool in tools:
        (folder / tool).write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.88'\n")
        (folder / tool).chmod(0o755)


def test_without_tools_the_cpu_renders_and_one_line_names_each_remedy(build, caplog):
    assert rendering_device("cuda") == rendering_device("cuda") == torch.device("cpu") and not build.called
    (line,) = caplog.messages
    assert all(remedy in line for remedy in ("CUDA toolkit 12.8", "pip install ninja", "C++20")) and "\n" not in line


def test_tools_that_are_there_are_not_named(tmp_path):
    install(tmp_path, "c++")
    install(tmp_path / "venv", "ninja")
    with pytest.raises(InputError, match="CUDA toolkit") as error:
        load_gsplat(CUDA, retry=True)
    assert "ninja" not in str(error.value) and "compiler" not in str(error.value)


def test_the_nvcc_that_pytorch_would_use_must_match_it(tmp_path, monkeypatch):
    install(tmp_path, "nvcc", "ninja", "c++", release="11.5")
    with pytest.raises(InputError, match=r"toolkit 12\.8 in place of 11\.5"):
        load_gsplat(CUDA, retry=True)
    install(tmp_path / "toolkit/bin", "nvcc")
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(tmp_path / "toolkit"))
    assert rendering_device("cuda") == CUDA


def test_a_card_too_old_for_gsplat_starts_no_build(tmp_path, monkeypatch, build, caplog):
    install(tmp_path, "nvcc", "ninja", "c++")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 1))
    assert not has_gsplat(CUDA) and not build.called and "newer card than the GTX 1080" in caplog.text


def test_a_failed_build_is_repeated_only_on_request(tmp_path, build, caplog):
    install(tmp_path, "nvcc", "ninja", "c++")
    build.side_effect = RuntimeError("unsupported GNU version")
    assert not has_gsplat.__wrapped__(CUDA) and not has_gsplat.__wrapped__(CUDA) and build.call_count == 1
    (record,) = tmp_path.glob("*.txt")
    assert "unsupported GNU version" in record.read_text() and str(record) in caplog.text
    build.side_effect = None
    load_gsplat(CUDA, retry=True)
    assert has_gsplat(CUDA)


def test_windows_builds_with_its_own_compiler(tmp_path, monkeypatch):
    monkeypatch.setattr(cpp_extension, "IS_WINDOWS", True)
    monkeypatch.delattr(os, "sysconf")
    install(tmp_path, "nvcc", "ninja")
    with pytest.raises(InputError, match="Visual Studio"):
        load_gsplat(CUDA, retry=True)
    install(tmp_path, "cl")
    assert has_gsplat(CUDA)


@pytest.fixture
def system_files(tmp_path, monkeypatch):
    """Simulate a node with 64 CPUs and 96 GiB. Returns the contents of its cgroup files, by path."""
    files = {}
    original_read_text = Path.read_text

    def read_text(path, *arguments):
        if not str(path).startswith(("/proc/self/cgroup", "/sys/fs/cgroup")):
            return original_read_text(path, *arguments)
        if str(path) not in files:
            raise FileNotFoundError(path)
        return files[str(path)]

    install(tmp_path, "nvcc", "ninja", "c++")
    monkeypatch.setattr(Path, "read_text", read_text)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=96 * 2**30))
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    return files


@pytest.mark.parametrize(
    ("membership", "files", "expected_job_count"),
    [
        ("0::/job/step", {"job/memory.max": 13 * 2**30, "job/step/memory.max": "max"}, 3),
        ("0::/", {"memory.max": 8 * 2**30}, 2),
        ("4:memory:/job/step\n0::/", {"memory/job/memory.limit_in_bytes": 16 * 2**30}, 4),
        ("0::/job", {"cpu.max": "max 100000", "job/cpu.max": "450000 100000"}, 5),
        ("3:cpu,cpuacct:/job", {"cpu,cpuacct/cpu.cfs_quota_us": 600, "cpu,cpuacct/cpu.cfs_period_us": 100}, 6),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, 24),
    ],
)
def test_job_count_follows_cgroup_limits(system_files, membership, files, expected_job_count):
    system_files["/proc/self/cgroup"] = membership
    system_files |= {f"/sys/fs/cgroup/{name}": f"{value}\n" for name, value in files.items()}
    load_gsplat(CUDA, retry=True)
    assert int(os.environ["MAX_JOBS"]) == expected_job_count


@pytest.mark.parametrize(
    ("affinity_count", "variables", "expected_job_count"),
    [
        (3, {}, 3),
        (64, {"SLURM_CPUS_ON_NODE": "8", "SLURM_MEM_PER_NODE": "0"}, 8),
        (64, {"SLURM_CPUS_ON_NODE": "8", "SLURM_MEM_PER_NODE": "16384"}, 4),
        (64, {"SLURM_CPUS_ON_NODE": "8", "SLURM_MEM_PER_CPU": "1024"}, 2),
    ],
)
def test_job_count_follows_the_allocation(system_files, monkeypatch, affinity_count, variables, expected_job_count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(affinity_count))
    os.environ.update(variables)
    load_gsplat(CUDA, retry=True)
    assert int(os.environ["MAX_JOBS"]) == expected_job_count


@pytest.mark.parametrize(("gigabytes", "chosen", "jobs"), [(2, None, "1"), (9, None, "2"), (9, "7", "7")])
def test_jobs_follow_memory_unless_the_user_chose(gigabytes, chosen, jobs, system_files, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=gigabytes * 2**30))
    if chosen:
        os.environ["MAX_JOBS"] = chosen
    load_gsplat(CUDA, retry=True)
    assert os.environ["MAX_JOBS"] == jobs


@pytest.mark.parametrize("library", ["gsplat_cuda.so", "gsplat_cuda.pyd"])
def test_only_the_first_build_is_announced(library, tmp_path, capsys):
    install(tmp_path, "nvcc", "ninja", "c++")
    load_gsplat(CUDA, retry=True)
    assert "happens once" in capsys.readouterr().err
    (tmp_path / "gsplat_cuda" / library).touch()
    load_gsplat(CUDA, retry=True)
    assert capsys.readouterr().err == ""


def test_it_is_built_under_a_lock_outside_the_folder_that_it_deletes(tmp_path, build):
    def find_it_locked(_):
        with pytest.raises(Timeout):
            FileLock(tmp_path / "gsplat_cuda.lock").acquire(0)

    install(tmp_path, "nvcc", "ninja", "c++")
    build.side_effect = find_it_locked
    assert has_gsplat(CUDA) and build.called
