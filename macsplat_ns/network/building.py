"""Networks from settings or from stored weights. Only this module knows which backbones there are."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from macsplat_ns.errors import InputError
from macsplat_ns.extensions import load_extension
from macsplat_ns.network.backbone import Backbone, GaussianDecoder
from macsplat_ns.network.lite.backbone import StereoBackbone
from macsplat_ns.network.lite.decoder import StereoDecoder
from macsplat_ns.network.mac_splat import MacSplat
from macsplat_ns.network.mast3r.loading import load_mast3r
from macsplat_ns.network.semantics import load_semantics
from macsplat_ns.network.settings import FLAG_PREFIX, WEIGHTS_FLAG, NetworkSettings
from macsplat_ns.network.weights.files import find_weights
from macsplat_ns.network.weights.trained import TrainedWeights

SHIPPED_WEIGHTS = Path(__file__).parent / "lite" / "lite.safetensors"

Builder = Callable[[NetworkSettings], tuple[Backbone, GaussianDecoder]]
"""What an entry point in the group `mac_splat.backbones` names."""


def build_network(settings: NetworkSettings) -> MacSplat:
    """The network that training starts from."""
    settings.check()
    backbone, decoder = find_builder(settings.backbone)(settings)
    semantics = load_semantics(settings.semantics, settings.semantics_size) if settings.fusion else None
    network = MacSplat(settings, backbone, decoder, semantics)
    network.check_settings()
    if settings.backbone == "stereo" and settings.fresh_head:
        backbone.load_mender(TrainedWeights.read(SHIPPED_WEIGHTS).mender_tensors(), SHIPPED_WEIGHTS)
    elif settings.backbone == "stereo":
        start_from_lite_weights(network)
    return network


def build_mast3r(settings: NetworkSettings) -> tuple[Backbone, GaussianDecoder]:
    if settings.weights is None:
        raise InputError(f"MASt3R needs weights. Name them with {WEIGHTS_FLAG}, or use mac-splat-lite.")
    return load_mast3r(settings.weights, settings.sh_degree, settings.fresh_head)


def build_stereo(settings: NetworkSettings) -> tuple[Backbone, GaussianDecoder]:
    return StereoBackbone(settings.depth_noise), StereoDecoder(settings.sh_degree)


BACKBONES: dict[str, Builder] = {"mast3r": build_mast3r, "stereo": build_stereo}


def find_builder(name: str) -> Builder:
    return BACKBONES.get(name) or load_extension("backbone", name, BACKBONES)


def start_from_lite_weights(network: MacSplat) -> None:
    path = find_weights(network.settings.weights or str(SHIPPED_WEIGHTS), SHIPPED_WEIGHTS.name, WEIGHTS_FLAG)
    trained = TrainedWeights.read(path)
    if network.fusion is None:
        trained = replace(trained, tensors={k: v for k, v in trained.tensors.items() if not k.startswith("fusion.")})
    try:
        trained.load_into(network, path)
    except InputError as error:
        raise InputError(f"{error}\nTo train without them, pass {FLAG_PREFIX}fresh-head True.") from error


def restore_network(settings: NetworkSettings, trained: TrainedWeights, origin: Path) -> MacSplat:
    """The network as it was when its weights were stored."""
    network = build_network(replace(settings, fresh_head=True))
    trained.load_into(network, origin)
    return network
