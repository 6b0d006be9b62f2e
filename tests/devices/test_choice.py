import pytest
import torch

import macsplat_ns
from macsplat_ns import devices
from macsplat_ns.cli import main
from macsplat_ns.devices import choose_device


@pytest.fixture
def old_card(monkeypatch):
    """PyTorch lists it, and has no code for it."""
    ones = torch.ones

    def failing_there(*size, device="cpu", **options):
        if torch.device(device).type == "cuda":
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nSearch for it")
        return ones(*size, device=device, **options)

    monkeypatch.setattr(torch, "ones", failing_there)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "GTX 1080")
    devices.working_or_cpu.cache_clear()
    yield
    devices.working_or_cpu.cache_clear()


def test_a_card_too_old_for_pytorch_is_passed_over_with_one_line(old_card, caplog):
    assert choose_device() == choose_device() == torch.device("cpu")
    (line,) = caplog.messages
    assert "GTX 1080" in line and "CUDA 12.6" in line and "\n" not in line


def test_it_is_refused_if_it_was_asked_for(old_card):
    with pytest.raises(macsplat_ns.InputError, match=r"cuda cannot be used.*GTX 1080"):
        macsplat_ns.open_network("mac-splat-lite", device="cuda")


@pytest.mark.parametrize(("name", "cause"), [("gpu", "choose auto, cpu"), ("cuda:99", ""), ("meta", ""), ("xla", "")])
def test_a_device_that_is_not_there_is_refused_before_any_photo_is_read(name, cause, tmp_path):
    with pytest.raises(SystemExit, match=f"^Error: The device {name} cannot be used: {cause}.*$"):
        main(["reconstruct", "absent.jpg", "--output", str(tmp_path / "splat"), "--device", name])


def test_a_mac_gets_its_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert devices.usual_device_type() == "mps"
