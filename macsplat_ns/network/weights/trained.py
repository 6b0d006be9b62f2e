"""What training changes, and the weight files and run checkpoints that hold it."""

import hashlib
import io
import json
import logging
import zipfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from macsplat_ns.errors import InputError
from macsplat_ns.formats.writing import write_whole
from macsplat_ns.network.mac_splat import MacSplat
from macsplat_ns.network.settings import NetworkSettings
from macsplat_ns.network.weights.files import read_tensors, reading, require_same_shapes

FORMAT_VERSION = 1
DESCRIPTION_KEY = "mac-splat"
MENDER = "mender."
BESIDE = "./"  # before the name of frozen weights that lie next to the file; no hub name starts so

NAME_PATTERN = f"step-{'[0-9]' * 9}.ckpt"


@dataclass(frozen=True)
class TrainedWeights:
    tensors: dict[str, Tensor]
    settings: NetworkSettings
    frozen: dict[str, str]
    """Fingerprints of what is left out: DINO, and the backbone unless it was trained."""

    @staticmethod
    def of(network: MacSplat) -> "TrainedWeights":
        tensors = {name: value.detach().cpu().contiguous() for name, value in network.trained_parameters().items()}
        # Without frozen parameters, `weights` only said what training began from, and is not needed again.
        settings = network.settings if list(network.backbone.parameters()) else replace(network.settings, weights=None)
        trained = TrainedWeights(tensors, settings, frozen_fingerprints(network))
        return trained.with_mender(network.backbone.mender_tensors())

    def to_state(self) -> dict[str, Any]:
        """Only tensors and one string, which `torch.load` accepts without running code."""
        description = {"version": FORMAT_VERSION, "settings": asdict(self.settings), "frozen": self.frozen}
        return {**self.tensors, DESCRIPTION_KEY: json.dumps(description)}

    @staticmethod
    def from_state(state: Mapping[str, Any], origin: Path | str) -> "TrainedWeights":
        if DESCRIPTION_KEY not in state:
            raise InputError(f"{origin} does not hold weights that mac-splat trained.")
        tensors = {name: value for name, value in state.items() if name != DESCRIPTION_KEY}
        try:
            description = json.loads(state[DESCRIPTION_KEY])
            if description["version"] > FORMAT_VERSION:
                raise InputError(f"{origin} was written by a newer mac-splat. Upgrade to open it.")
            return TrainedWeights(tensors, NetworkSettings(**description["settings"]), description["frozen"])
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"{origin} is damaged, or was written by a newer mac-splat ({error!r}).") from error

    def save(self, path: Path) -> None:
        """People share these files, so local frozen weights go by their name alone, without their folders."""

        def shareable(source: str) -> str:
            return BESIDE + Path(source).name if Path(source).is_absolute() else source

        weights, semantics = self.settings.weights, self.settings.semantics
        state = self.needing(weights and shareable(weights), shareable(semantics)).to_state()
        write_whole(path, safetensors.torch.save(self.tensors, {DESCRIPTION_KEY: state[DESCRIPTION_KEY]}))

    @staticmethod
    def read(path: Path) -> "TrainedWeights":
        return TrainedWeights.from_state(read_tensors(path) | read_metadata(path), path).beside(path)

    @staticmethod
    def is_in(path: Path) -> bool:
        return DESCRIPTION_KEY in read_metadata(path)

    @staticmethod
    def of_run(config_path: Path) -> "TrainedWeights":
        """From the newest checkpoint beside a run's config.yml. That file can run code, so it is not opened."""
        if (checkpoint := newest_checkpoint(run_folder(config_path))) is None:
            raise InputError(f"The run in {config_path.parent} has no checkpoint yet.")
        return TrainedWeights.from_state(read_checkpoint(checkpoint)["pipeline"], checkpoint).beside(config_path)

    def beside(self, path: Path) -> "TrainedWeights":
        """Frozen weights that go by their name alone, or are no longer where they were, are sought next to `path`."""

        def found(source: str) -> str:
            nearby = path.absolute().parent / Path(source).name
            is_gone = Path(source).is_absolute() and not Path(source).exists()
            return str(nearby) if source.startswith(BESIDE) or (is_gone and nearby.exists()) else source

        return self.needing(self.settings.weights and found(self.settings.weights), found(self.settings.semantics))

    def needing(self, weights: str | None, semantics: str | None) -> "TrainedWeights":
        """With other names for the frozen weights. The fingerprints still hold them to the same values."""
        weights, semantics = weights or self.settings.weights, semantics or self.settings.semantics
        return replace(self, settings=replace(self.settings, weights=weights, semantics=semantics))

    def load_into(self, network: MacSplat, origin: Path | str) -> None:
        sources = {"backbone": "weights", "semantics": "semantics"}
        for part, found in frozen_fingerprints(network).items():
            if self.frozen.get(part, found) != found:
                then, now = (getattr(settings, sources[part]) for settings in (self.settings, network.settings))
                raise InputError(
                    f"{origin} was trained with the {part} weights in {then}, and those now in {now} differ."
                )
        own = self.with_mender({}).tensors
        require_same_shapes(origin, own, network.trained_parameters())
        network.backbone.load_mender(self.mender_tensors(), origin)
        network.load_state_dict(own, strict=False)

    def mender_tensors(self) -> dict[str, Tensor]:
        return {name.removeprefix(MENDER): value for name, value in self.tensors.items() if name.startswith(MENDER)}

    def with_mender(self, tensors: Mapping[str, Tensor]) -> "TrainedWeights":
        """Its tensors come last, because a checkpoint's optimiser knows the others by their places."""
        others = {name: value for name, value in self.tensors.items() if not name.startswith(MENDER)}
        return replace(self, tensors=others | {MENDER + name: value for name, value in tensors.items()})


def read_metadata(path: Path) -> dict[str, str]:
    if path.suffix != ".safetensors":
        return {}
    with reading(path), safetensors.safe_open(path, "pt") as file:
        return {key: value for key, value in (file.metadata() or {}).items() if key == DESCRIPTION_KEY}


def frozen_fingerprints(network: MacSplat) -> dict[str, str]:
    parts = {"backbone": None if network.settings.backbone_lr else network.backbone, "semantics": network.semantics}
    return {name: fingerprint(part) for name, part in parts.items() if part is not None}


def fingerprint(module: nn.Module) -> str:
    """A hash of a few values from every tensor. It ignores names and order, which change between library versions."""
    digests = []
    for parameter in module.parameters():
        values = parameter.detach().flatten()
        digests.append(hashlib.sha256(values[:: len(values) // 64 + 1].float().cpu().numpy().tobytes()).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]


def run_folder(config_path: Path) -> Path:
    if not config_path.is_file():
        raise InputError(f"{config_path} is not a file. Give the config.yml of a training run.")
    return config_path.parent


def checkpoint_name(step: int) -> str:
    return f"step-{step:09d}.ckpt"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.stem.removeprefix("step-"))


def newest_checkpoint(folder: Path) -> Path | None:
    """In the folder or in one just inside it. Stray files do not count, nor do cut-off ones, which are no zip files."""
    for path in sorted([*folder.glob(NAME_PATTERN), *folder.glob(f"*/{NAME_PATTERN}")], key=step_of, reverse=True):
        if zipfile.is_zipfile(path):
            return path
        logging.getLogger(__name__).warning("Ignoring %s, which is cut off.", path)
    return None


def read_checkpoint(path: Path) -> dict[str, Any]:
    """No code in the file is run."""
    with reading(path):
        state = torch.load(path, map_location="cpu", weights_only=True)
    if not (isinstance(state, dict) and isinstance(state.get("pipeline"), dict)):
        raise InputError(f"{path} is not a checkpoint that ns-train wrote.")
    return state


def write_checkpoint(folder: Path, state: dict[str, Any], delete_earlier: bool) -> None:
    contents = io.BytesIO()
    torch.save(state, contents)  # straight to a full disk, it would hide the cause
    # Staged outside the folder, because nerfstudio takes every file in there for a checkpoint.
    partial = folder.resolve().with_name(".checkpoint.partial")
    write_whole(folder / checkpoint_name(state["step"]), contents.getvalue(), partial)
    for path in folder.glob(NAME_PATTERN):
        if delete_earlier and step_of(path) < state["step"]:
            path.unlink()
