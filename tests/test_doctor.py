import re
import socket
import sys
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file

from macsplat_ns import checkup
from macsplat_ns.cli import main
from macsplat_ns.data.mesh_depth import load_mesh
from macsplat_ns.errors import InputError
from tools import install


@pytest.fixture(autouse=True)
def bare_and_offline(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("It reached for the network."))


def write_weights(cache, repository, filename):
    """As the hub's client, or for AlexNet PyTorch, would leave them."""
    path = cache / "hub/checkpoints" / filename
    if repository is not None:
        folder = cache / f"models--{repository.replace('/', '--')}"
        (folder / "refs").mkdir(parents=True)
        (folder / "refs/main").write_text("abc")
        path = folder / "snapshots/abc" / filename
    path.parent.mkdir(parents=True)
    if path.suffix == ".json":
        path.write_text('{"model_type": "dinov2"}')
    else:
        (save_file if path.suffix == ".safetensors" else torch.save)({"weight": torch.ones(1000)}, path)
    return path


@pytest.mark.parametrize(
    ("repository", "filename", "fix"),
    [
        ("timm/vgg16.tv_in1k", "model.safetensors", "timm/vgg16.tv_in1k model.safetensors --force-download"),
        ("facebook/dinov2-small", "config.json", "config.json model.safetensors --force-download"),
        ("brandonsmart/splatt3r_v1.0", "epoch=19-step=1200.ckpt", "1200.ckpt --force-download"),
        (None, "alexnet-owt-7be5be79.pth", "curl"),
    ],
)
def test_a_cut_off_weight_file_is_a_fault(repository, filename, fix, tmp_path):
    path = write_weights(tmp_path, repository, filename)
    assert not any(finding.is_fault for finding in checkup.check_weights())
    path.write_bytes(path.read_bytes()[:-10])
    (fault,) = (finding for finding in checkup.check_weights() if finding.is_fault)
    assert str(path) in fault.text and fix in fault.fix


def test_cut_off_shipped_weights_are_a_fault(tmp_path, monkeypatch):
    (path := tmp_path / "lite.safetensors").write_bytes(checkup.SHIPPED_WEIGHTS.read_bytes()[:-10])
    monkeypatch.setattr(checkup, "SHIPPED_WEIGHTS", path)
    assert [finding.fix for finding in checkup.check_weights() if finding.is_fault] == ["Install mac-splat again."]


def test_missing_weights_come_with_their_commands_and_are_no_fault(tmp_path, capsys):
    write_weights(tmp_path, "timm/vgg16.tv_in1k", "model.safetensors")
    main(["doctor"])
    output = capsys.readouterr().out
    assert "render matches" in output and re.search(r"ok +timm/vgg16", output)
    assert "hf download facebook/dinov2-small model.safetensors config.json" in output
    assert "hf download brandonsmart/splatt3r_v1.0 epoch=19-step=1200.ckpt" in output and "alexnet" in output


def test_a_wrong_render_and_a_missing_library_are_faults(monkeypatch, capsys):
    render = checkup.render
    monkeypatch.setattr(
        checkup, "render", lambda gaussians, camera: render(replace(gaussians, sh=-gaussians.sh), camera)
    )
    monkeypatch.setitem(checkup.LIBRARIES, "libabsent1", "libabsent.so.1")
    with pytest.raises(SystemExit, match="Faults to mend: 2"):
        main(["doctor"])
    output = capsys.readouterr().out
    assert "CPU's render differs" in output and "apt install libabsent1" in output


def test_it_checks_what_make_installs():
    makefile = (Path(__file__).parents[1] / "Makefile").read_text()
    assert set(re.search(r"LIBRARIES := (.*)", makefile)[1].split()) == {*checkup.LIBRARIES}


def test_a_library_that_this_system_has_no_wheel_of_is_named_and_is_no_fault(monkeypatch):
    monkeypatch.setitem(sys.modules, "embreex", None)
    (finding,) = (finding for finding in checkup.check_system() if "embreex" in finding.text)
    assert "meshes" in finding.text and finding.fix and not finding.is_fault


@pytest.mark.parametrize("package", install.SOURCE_PACKAGES)
def test_unbuilt_source_package_asks_for_a_compiler_and_is_no_fault(package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    (finding,) = (finding for finding in checkup.check_system() if package in finding.text)
    assert "C++ compiler" in finding.fix
    assert not finding.is_fault


def test_without_embreex_depth_from_a_mesh_says_so(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "embreex.mesh_construction", None)
    (mesh := tmp_path / "mesh.ply").touch()
    with pytest.raises(InputError, match=r"mesh\.ply needs embreex"):
        load_mesh(mesh)
