"""Loading MASt3R and Splatt3R checkpoints: the hub's safetensors, the official .pth and Splatt3R's .ckpt."""

import re
from pathlib import Path

import torch
from torch import Tensor

from macsplat_ns.errors import InputError
from macsplat_ns.network.backbone import GaussianDecoder
from macsplat_ns.network.mast3r.backbone import Mast3rBackbone
from macsplat_ns.network.mast3r.dpt import Dpt
from macsplat_ns.network.mast3r.gaussian_decoder import (
    Splatt3rDecoder,
    channel_groups,
    count_coefficients,
    fresh_dpt,
    with_coefficients,
)
from macsplat_ns.network.mast3r.network import Mast3r
from macsplat_ns.network.mast3r.sizes import Sizes, infer_sizes
from macsplat_ns.network.settings import WEIGHTS_FLAG
from macsplat_ns.network.weights.files import WEIGHT_SUFFIXES, find_weights, load_strictly, read_tensors

HUB_FILENAMES = {"brandonsmart/splatt3r_v1.0": "epoch=19-step=1200.ckpt"}
GAUSSIAN_PREFIXES = ("downstream_head1.gaussian_dpt.dpt.", "downstream_head2.gaussian_dpt.dpt.")
UNUSED = re.compile(r"^mask_token$|^lpips_criterion\.|\.refinenet4\.resConfUnit1\.")
ALIAS = re.compile(r"\.layer_rn\.(\d)\.")


def load_mast3r(source: str, sh_degree: int, fresh_head: bool) -> tuple[Mast3rBackbone, GaussianDecoder]:
    """`source` is a hub name, a file or a folder. The Gaussian head is untrained if asked, or if the file has none."""
    path = find_weights(source, _filename(source), WEIGHTS_FLAG)
    tensors = canonical_tensors(read_tensors(path))
    sizes = infer_sizes(tensors, path)
    with torch.device("meta"):
        network = Mast3r(sizes)
    frozen = {key: tensor for key, tensor in tensors.items() if not key.startswith(GAUSSIAN_PREFIXES)}
    load_strictly(network, frozen, path)

    coefficients = (sh_degree + 1) ** 2
    is_random = fresh_head or len(frozen) == len(tensors)
    if is_random:
        first, second = fresh_dpt(sizes, coefficients), fresh_dpt(sizes, coefficients)
    else:
        first, second = (_trained_dpt(tensors, prefix, sizes, coefficients, path) for prefix in GAUSSIAN_PREFIXES)
    decoder = Splatt3rDecoder((first, second))
    decoder.is_random = is_random
    return Mast3rBackbone(network), decoder


def load_points_only(source: str, is_metric: bool) -> Mast3rBackbone:
    """MASt3R without its descriptor heads, which is all that DUSt3R is."""
    path = find_weights(source, _filename(source), WEIGHTS_FLAG)
    tensors = canonical_tensors(read_tensors(path))
    with torch.device("meta"):
        network = Mast3r(infer_sizes(tensors, path))
    for index in (0, 1):
        del network.heads(index).head_local_features
    needed = (key for key in tensors if not key.startswith(GAUSSIAN_PREFIXES) and ".head_local_features." not in key)
    load_strictly(network, {key: tensors[key] for key in needed}, path)
    backbone = Mast3rBackbone(network)
    backbone.is_metric, backbone.has_descriptors = is_metric, False
    return backbone


def canonical_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors that inference reads, each under one name whichever kind of file they came from."""
    return {
        ALIAS.sub(lambda level: f".layer{int(level[1]) + 1}_rn.", name): tensor
        for key, tensor in tensors.items()
        if not UNUSED.search(name := key.removeprefix("encoder."))
    }


def _filename(source: str) -> str:
    folder = Path(source).expanduser()
    names = sorted(path.name for path in folder.glob("*") if path.suffix in WEIGHT_SUFFIXES)
    if len(names) > 1:
        raise InputError(f"The folder {folder} holds {', '.join(names)}. Point {WEIGHTS_FLAG} at one of them.")
    return names[0] if names else HUB_FILENAMES.get(source, "model.safetensors")


def _trained_dpt(tensors: dict[str, Tensor], prefix: str, sizes: Sizes, coefficients: int, path: Path) -> Dpt:
    own = {key: tensor for key, tensor in tensors.items() if key.startswith(prefix)}
    for key in own.keys() & {f"{prefix}head.4.weight", f"{prefix}head.4.bias"}:
        stored = count_coefficients(len(own[key]))
        if stored > 0 and len(own[key]) == sum(channel_groups(stored)):  # any other shape is reported below
            own[key] = with_coefficients(own[key], coefficients)
    with torch.device("meta"):
        dpt = Dpt(sizes, sum(channel_groups(coefficients)))
    load_strictly(dpt, own, path, prefix)
    return dpt
