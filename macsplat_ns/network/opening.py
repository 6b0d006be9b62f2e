"""Networks for inference: a method's published weights, a weight file, or a training run."""

import logging
import os
from dataclasses import replace
from pathlib import Path

import torch

from macsplat_ns.devices import choose_device
from macsplat_ns.errors import InputError, with_short_flags
from macsplat_ns.network.building import build_network, restore_network
from macsplat_ns.network.mac_splat import MacSplat
from macsplat_ns.network.settings import METHODS, Method, NetworkSettings
from macsplat_ns.network.weights.trained import TrainedWeights

PathLike = str | os.PathLike[str]


def open_network(
    method: Method | None = None,
    weights: PathLike | None = None,
    load_config: PathLike | None = None,
    semantics: PathLike | None = None,
    device: torch.device | str = "auto",
) -> MacSplat:
    """Load a network for inference. `method` defaults to mac-splat-lite, or to mac-splat if `weights` is given.

    A run or an exported weight file records its own method, which overrides `method`. With `load_config`, `weights`
    and `semantics` give the current paths of the run's frozen weights.
    """
    if method is None:
        method = "mac-splat" if weights else "mac-splat-lite"
    if method not in METHODS:
        raise InputError(f"The method must be {' or '.join(METHODS)}, not {method!r}.")
    weights, load_config = (Path(path).expanduser() if path else None for path in (weights, load_config))
    if weights is not None and not weights.exists():
        raise InputError(f"{weights} does not exist.")
    device = choose_device(device)
    with with_short_flags():
        network = _open(method, weights, load_config, semantics)
    return network.to(device).eval()


def _open(method: Method, weights: Path | None, run_config: Path | None, semantics: PathLike | None) -> MacSplat:
    def located(settings: NetworkSettings, weights: Path | None) -> NetworkSettings:
        return replace(
            settings,
            weights=str(weights) if weights else settings.weights,
            semantics=str(semantics or settings.semantics),
        )

    if run_config is not None:
        trained = TrainedWeights.of_run(run_config)
        return restore_network(located(trained.settings, weights), trained, run_config)
    if weights is not None and TrainedWeights.is_in(weights):
        trained = TrainedWeights.read(weights)
        settings = located(trained.settings, None)
        _require_frozen_weights(weights, settings.weights)
        if settings.fusion and not semantics:
            _require_frozen_weights(weights, settings.semantics)
        return restore_network(settings, trained, weights)
    if method == "mac-splat-lite":
        # DINO adds under 0.05 dB to the shipped weights, which is not worth its download.
        return build_network(replace(located(METHODS[method], weights), fusion=bool(weights or semantics)))
    # Untrained fusion adds exactly nothing to Splatt3R, so DINOv3 is not needed.
    network = build_network(replace(located(METHODS[method], weights), fusion=False))
    if network.decoder.is_random:
        raise InputError(f"{weights} is MASt3R without a Gaussian head. Use Splatt3R's checkpoint or a trained run.")
    logging.getLogger(__name__).warning("No trained run was given, so this uses Splatt3R's published head.")
    return network


def _require_frozen_weights(weight_file: Path, source: str | None) -> None:
    if source is not None and Path(source).is_absolute() and not Path(source).exists():
        raise InputError(
            f"{weight_file} needs frozen weights, but {source} does not exist. Copy or link {Path(source).name} into "
            "the file's folder, or export it again with their hub names."
        )
