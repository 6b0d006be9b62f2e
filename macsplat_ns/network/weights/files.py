"""Finding, reading and strictly loading pretrained weights. Whatever fails is an error, never random weights."""

import logging
import pickle
import re
import zipfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from macsplat_ns.errors import InputError
from macsplat_ns.network.settings import POINT_CLOUDS

WEIGHT_SUFFIXES = (".safetensors", ".ckpt", ".pth", ".pt", ".bin")
# Without these the lite method cannot run either, so it is no way out.
NEEDED_BY_LITE = ("facebook/dinov2-small", "timm/vgg16.tv_in1k")
# By hub repository. These licenses restrict use, so each is reported before its download starts.
RESTRICTIVE_LICENSES = {
    "brandonsmart/splatt3r_v1.0": "CC BY-NC 4.0, and CC BY-NC-SA 4.0 for its MASt3R weights (non-commercial use only)",
    POINT_CLOUDS["mast3r"]: "CC BY-NC-SA 4.0 (non-commercial use only)",
    POINT_CLOUDS["dust3r"]: "CC BY-NC-SA 4.0 (non-commercial use only)",
    "timm/vit_large_patch16_dinov3.lvd1689m": "Meta's DINOv3 License",
}


def find_weights(source: str, filename: str, flag: str) -> Path:
    """`source` itself if it is a file, or else `filename` in that folder or hub repository.

    `flag` is the option that set `source`, for error messages.
    """
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        if not (path / filename).is_file():
            raise InputError(f"The folder {path} has no {filename}. Point {flag} at the file or at its folder.")
        return path / filename
    if path.suffix in WEIGHT_SUFFIXES or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        raise InputError(f"{path} does not exist. {flag} takes a file, a folder or a Hugging Face name (owner/model).")
    return _fetch(source, filename, flag)


def _fetch(repository: str, filename: str, flag: str) -> Path:
    import huggingface_hub  # every nerfstudio command imports this module
    from huggingface_hub.errors import GatedRepoError

    try:
        cached = huggingface_hub.try_to_load_from_cache(repository, filename)
        if isinstance(cached, str):
            return Path(cached)
        # The download retries for a long time when there is no network. This single request fails at once.
        metadata = huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(repository, filename))
        if license_name := RESTRICTIVE_LICENSES.get(repository):
            size = f"{metadata.size / 1e9:.1f} GB" if metadata.size else "size unknown"
            logging.getLogger(__name__).warning(
                "Downloading %s (%s) from %s. Licence: %s.", filename, size, repository, license_name
            )
        return Path(huggingface_hub.hf_hub_download(repository, filename))
    except Exception as error:  # the hub's client lets through the errors of whichever HTTP library it is built on
        advice = f"Download it from https://huggingface.co/{repository} and pass its path to {flag}."
        if isinstance(error, GatedRepoError):
            advice = f"The repository is gated: accept its terms and run `hf auth login`. Or: {advice}"
        if repository not in NEEDED_BY_LITE:
            advice += " Or use mac-splat-lite, which does not need it."
        raise InputError(
            f"Cannot get {filename}: {repository} does not exist as a local path, "
            f"and the Hugging Face hub did not supply it ({_cause(error)}).\n{advice}"
        ) from error


def read_tensors(path: Path) -> dict[str, Tensor]:
    """The named tensors in a safetensors file or a PyTorch checkpoint, on the CPU. No code in the file is run."""
    with reading(path):
        contents = safetensors.torch.load_file(path) if path.suffix == ".safetensors" else _unpickle(path)
    for wrapper in ("state_dict", "model"):
        if isinstance(contents, dict) and isinstance(contents.get(wrapper), dict):
            contents = contents[wrapper]
    if not (isinstance(contents, dict) and contents and all(isinstance(item, Tensor) for item in contents.values())):
        raise InputError(f"{path} holds no weights: expected named tensors, alone or under 'state_dict' or 'model'.")
    return dict(contents)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged pickle can raise nearly anything
        advice = "If it is incomplete, download it again."
        if isinstance(error, pickle.UnpicklingError) and _has_legacy_header(path):
            advice = "It has PyTorch's pre-1.6 format. If you trust it, load it and save it again with torch.save."
        raise InputError(f"Cannot read {path} ({_cause(error)}). {advice}") from error


def _has_legacy_header(path: Path) -> bool:
    """Return whether `path` is a pre-zip PyTorch checkpoint, which torch 2.16 refuses with weights_only=True."""
    header = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)
    with path.open("rb") as file:
        return file.read(len(header)) == header


class _Inert:
    """Takes the place of every class and function that a checkpoint names, such as those of its training config."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass


def _unpickle(path: Path) -> Any:
    is_zip = zipfile.is_zipfile(path)  # PyTorch's older format can be neither inspected nor mapped
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else []
    with torch.serialization.safe_globals([(_Inert, name) for name in names]):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)


def _cause(error: Exception) -> str:
    first_sentence = re.split(r"\.\s|\n", str(error).strip())[0]
    return f"{type(error).__name__}: {first_sentence}" if first_sentence else type(error).__name__


def load_strictly(module: nn.Module, tensors: Mapping[str, Tensor], origin: Path | str, prefix: str = "") -> None:
    """Make the tensors the module's own, so that it may be built on the meta device.

    `origin` names their file in errors, and `prefix` is what that file puts before the module's keys.
    """
    wanted = module.state_dict(prefix=prefix)
    require_exact_fit(
        origin,
        missing=wanted.keys() - tensors.keys(),
        unexpected=tensors.keys() - wanted.keys(),
        misshapen=[
            (key, tensors[key].shape, wanted[key].shape)
            for key in wanted.keys() & tensors.keys()
            if tensors[key].shape != wanted[key].shape
        ],
    )
    state = {key.removeprefix(prefix): tensors[key].to(like.dtype) for key, like in wanted.items()}
    module.load_state_dict(state, assign=True)


def require_same_shapes(origin: Path | str, found: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> None:
    shapes = [(name, found[name].shape, wanted[name].shape) for name in found.keys() & wanted.keys()]
    misshapen = [each for each in shapes if each[1] != each[2]]
    require_exact_fit(origin, wanted.keys() - found.keys(), found.keys() - wanted.keys(), misshapen)


def require_exact_fit(
    origin: Path | str,
    missing: Collection[str] = (),
    unexpected: Collection[str] = (),
    misshapen: Collection[tuple[str, torch.Size, torch.Size]] = (),
) -> None:
    """Raise if there is any fault. A misshapen key comes with the shape found and the shape wanted."""
    shapes = [f"{key} is {tuple(found)}, not {tuple(wanted)}" for key, found, wanted in misshapen]
    faults = [
        f"{len(keys)} {kind}: {', '.join(sorted(keys)[:3])}{', ...' if len(keys) > 3 else ''}"
        for kind, keys in (("missing", missing), ("unexpected", unexpected), ("of the wrong shape", shapes))
        if keys
    ]
    if faults:
        raise InputError("\n  ".join([f"The weights in {origin} do not fit the network. Keys:", *faults]))
