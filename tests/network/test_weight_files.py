import pickle
import zipfile
from importlib.resources import files
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import save_file
from torch import nn

from macsplat_ns.errors import InputError
from macsplat_ns.network.opening import open_network
from macsplat_ns.network.weights.files import find_weights, load_strictly, read_tensors
from macsplat_ns.objective.perceptual import Lpips


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """An empty cache, and a hub that answers every request with the error at the end of the returned list."""
    refusals = [ConnectionError("no route")]

    def refuse(*args, **kwargs):
        raise refusals[-1]

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", refuse)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    return refusals


def test_a_file_or_its_folder_is_found(tmp_path, hub):
    path = tmp_path / "weights.pth"
    path.touch()
    assert find_weights(str(path), "other.pth", "--flag") == path
    assert find_weights(str(tmp_path), "weights.pth", "--flag") == path
    with pytest.raises(InputError, match=r"has no other\.pth.*--flag"):
        find_weights(str(tmp_path), "other.pth", "--flag")


@pytest.mark.parametrize("source", ["/no/such/folder", "./nothing", "weights/typo.ckpt", "typo", "~/no/such"])
def test_a_mistyped_path_is_not_taken_for_a_hub_name(source, hub):
    with pytest.raises(InputError, match=r"does not exist\. --flag"):
        find_weights(source, "model.safetensors", "--flag")


def test_a_cached_file_needs_no_network(tmp_path, hub):
    repository = tmp_path / "cache" / "models--owner--model"
    path = repository / "snapshots" / ("a" * 40) / "model.safetensors"
    path.parent.mkdir(parents=True)
    path.touch()
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    assert find_weights("owner/model", "model.safetensors", "--flag") == path


def test_a_refusal_names_the_file_the_cause_and_the_ways_out(hub):
    with pytest.raises(InputError, match=r"(?s)big\.ckpt.*owner/model.*no route.*--flag.*mac-splat-lite"):
        find_weights("owner/model", "big.ckpt", "--flag")


def test_the_lite_method_is_not_offered_for_weights_that_it_needs(hub):
    with pytest.raises(InputError) as raised:
        find_weights("facebook/dinov2-small", "model.safetensors", "--flag")
    assert "mac-splat-lite" not in str(raised.value)


def test_default_network_is_lite_and_downloads_nothing(hub):
    assert open_network(device="cpu").settings.method == "mac-splat-lite"


def test_splatt3r_weights_select_their_method(hub, tiny_weights):
    assert open_network(weights=tiny_weights.splatt3r, device="cpu").settings.method == "mac-splat"


def test_size_and_license_are_logged_before_the_download(hub, monkeypatch, caplog):
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda url: SimpleNamespace(size=2_460_000_000))
    with pytest.raises(InputError, match="no route"):  # raised by hf_hub_download
        open_network("mac-splat", device="cpu")
    assert "(2.5 GB) from brandonsmart/splatt3r_v1.0" in caplog.text
    assert "CC BY-NC 4.0" in caplog.text


def test_a_gated_repository_says_how_to_log_in(hub):
    hub.append(GatedRepoError.__new__(GatedRepoError))  # its constructor wants an HTTP response
    with pytest.raises(InputError, match="hf auth login"):
        find_weights("owner/model", "model.safetensors", "--flag")


@pytest.mark.parametrize("kept_share", [0, 0.5])
@pytest.mark.parametrize(("name", "save"), [("cut.safetensors", save_file), ("cut.ckpt", torch.save)])
def test_a_truncated_file_is_named(name, save, kept_share, tmp_path):
    path = tmp_path / name
    save({"weight": torch.ones(1000)}, path)
    path.write_bytes(path.read_bytes()[: int(kept_share * path.stat().st_size)])
    with pytest.raises(InputError, match=f"Cannot read .*{name}.*Error.*download it again"):
        read_tensors(path)


@pytest.mark.parametrize("contents", [[1, 2], {"epoch": 3}, {"state_dict": {}}])
def test_a_checkpoint_without_weights_is_refused(contents, tmp_path):
    torch.save(contents, tmp_path / "other.pt")
    with pytest.raises(InputError, match=r"other\.pt holds no weights"):
        read_tensors(tmp_path / "other.pt")


@pytest.mark.skipif(torch.__version__ >= "2.16", reason="torch 2.16 refuses this format")
def test_the_older_pickle_format_is_read(tmp_path):
    torch.save({"weight": torch.ones(2)}, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    assert read_tensors(tmp_path / "old.pth")["weight"].tolist() == [1, 1]


@pytest.fixture
def zip_only_torch_load(monkeypatch):
    """Make torch.load refuse pre-zip checkpoints unless weights_only=False, as torch 2.16 does."""
    original_load = torch.load

    def load_checkpoint(path, weights_only=True, **options):
        if weights_only and not zipfile.is_zipfile(path):
            raise pickle.UnpicklingError("Cannot use weights_only=True with a checkpoint that is not a zip file")
        return original_load(path, weights_only=weights_only, **options)

    monkeypatch.setattr(torch, "load", load_checkpoint)


def test_refused_legacy_checkpoint_error_says_to_save_it_again(zip_only_torch_load, tmp_path):
    torch.save({"weight": torch.ones(2)}, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    with pytest.raises(InputError, match=r"old\.pth.*save it again"):
        read_tensors(tmp_path / "old.pth")


def test_lpips_loads_its_linear_layers_when_legacy_checkpoints_are_refused(zip_only_torch_load, tiny_weights):
    expected = torch.load(files("lpips") / "weights/v0.1/alex.pth", map_location="cpu", weights_only=False)
    actual = Lpips("alex", tiny_weights.alexnet).metric.state_dict()
    assert len(expected) == 5
    assert all(torch.equal(actual[key], expected[key]) for key in expected)


def test_functions_named_by_a_pickle_are_not_called(tmp_path, capsys):
    class Greeting:
        def __reduce__(self):
            return print, ("hello",)

    torch.save({"model": {"weight": torch.ones(2)}, "extra": Greeting()}, tmp_path / "greets.pth")
    assert list(read_tensors(tmp_path / "greets.pth")) == ["weight"]
    assert capsys.readouterr().out == ""


def test_tensors_are_adopted_without_a_copy_and_in_the_modules_precision():
    layer = nn.Linear(2, 3, device="meta")
    tensors = {"layer.weight": torch.ones(3, 2), "layer.bias": torch.ones(3, dtype=torch.float16)}
    load_strictly(layer, tensors, "file", prefix="layer.")
    assert layer.weight.data_ptr() == tensors["layer.weight"].data_ptr()
    assert layer(torch.ones(2)).tolist() == [3, 3, 3]


def test_every_kind_of_misfit_is_reported_briefly():
    tensors = {"weight": torch.ones(2, 2)} | {f"extra{number}": torch.ones(1) for number in range(9)}
    with pytest.raises(InputError) as raised:
        load_strictly(nn.Linear(2, 3), tensors, "file.pth")
    assert str(raised.value).splitlines() == [
        "The weights in file.pth do not fit the network. Keys:",
        "  1 missing: bias",
        "  9 unexpected: extra0, extra1, extra2, ...",
        "  1 of the wrong shape: weight is (2, 2), not (3, 2)",
    ]


@pytest.mark.parametrize(("name", "save"), [("head.safetensors", save_file), ("head.ckpt", torch.save)])
def test_training_the_tensors_leaves_their_file_alone(name, save, tmp_path):
    save({"weight": torch.ones(2)}, tmp_path / name)
    read_tensors(tmp_path / name)["weight"].add_(1)
    assert read_tensors(tmp_path / name)["weight"].tolist() == [1, 1]
