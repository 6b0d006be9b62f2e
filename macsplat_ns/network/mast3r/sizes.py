"""The sizes of a MASt3R, read from its weights."""

import json
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from macsplat_ns.errors import InputError
from macsplat_ns.network.weights.files import require_exact_fit

PATCH = 16
PUBLISHED_WIDTHS = (1024, 768)
PUBLISHED_HEADS = (16, 12)


@dataclass(frozen=True)
class Sizes:
    encoder_width: int
    encoder_depth: int
    encoder_heads: int
    decoder_width: int
    decoder_depth: int
    decoder_heads: int
    level_widths: tuple[int, ...]
    """Of a DPT's four levels, finest first."""
    dpt_width: int
    dpt_last_width: int


def infer_sizes(tensors: dict[str, Tensor], path: Path) -> Sizes:
    def outputs(layer: str) -> int:
        key = f"{layer}.weight"
        require_exact_fit(path, missing={key} - tensors.keys())
        return len(tensors[key])

    def depth(blocks: str) -> int:
        return len({key.split(".")[1] for key in tensors if key.startswith(f"{blocks}.")})

    widths = outputs("enc_norm"), outputs("dec_norm")
    heads = PUBLISHED_HEADS if widths == PUBLISHED_WIDTHS else _read_head_counts(path)
    dpt = "downstream_head1.dpt"
    return Sizes(
        encoder_width=widths[0],
        encoder_depth=depth("enc_blocks"),
        encoder_heads=heads[0],
        decoder_width=widths[1],
        decoder_depth=depth("dec_blocks"),
        decoder_heads=heads[1],
        level_widths=tuple(outputs(f"{dpt}.act_postprocess.{level}.0") for level in range(4)),
        dpt_width=outputs(f"{dpt}.scratch.layer1_rn"),
        dpt_last_width=outputs(f"{dpt}.head.2"),
    )


def _read_head_counts(path: Path) -> tuple[int, int]:
    """No shape shows them, so they come from a config.json like the one on the hub."""
    try:
        config = json.loads(path.with_name("config.json").read_text())
        return int(config["enc_num_heads"]), int(config["dec_num_heads"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is not of the published size, so it needs a config.json beside it "
            f"that gives enc_num_heads and dec_num_heads ({type(error).__name__}: {error})."
        ) from error
