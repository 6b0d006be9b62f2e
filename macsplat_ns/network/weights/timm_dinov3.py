"""timm's DINOv3 weights in the form that transformers reads. nerfstudio pins a timm too old to run them."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from macsplat_ns.network.weights.files import require_exact_fit

RENAMES = (
    (r"^cls_token$", "embeddings.cls_token"),
    (r"^reg_token$", "embeddings.register_tokens"),
    (r"^patch_embed\.proj\.", "embeddings.patch_embeddings."),
    (r"^blocks\.", "layer."),
    (r"\.gamma_([12])$", r".layer_scale\1.lambda1"),
    (r"\.attn\.([qv])_bias$", r".attention.\1_proj.bias"),
    (r"\.attn\.proj\.", ".attention.o_proj."),
    (r"\.mlp\.fc1(_x)?\.", ".mlp.up_proj."),
    (r"\.mlp\.fc1_g\.", ".mlp.gate_proj."),
    (r"\.mlp\.fc2\.", ".mlp.down_proj."),
)


def is_timm_dinov3(tensors: dict[str, Tensor]) -> bool:
    return "reg_token" in tensors and "pos_embed" not in tensors


def transformers_settings(tensors: dict[str, Tensor], origin: Path) -> dict[str, Any]:
    """What transformers' config.json would say. timm's own names an architecture and gives no sizes."""
    sized_by = ("patch_embed.proj.weight", "blocks.0.mlp.fc2.weight")
    require_exact_fit(origin, missing=[key for key in sized_by if key not in tensors])
    patches, mlp = (tensors[key] for key in sized_by)
    width = len(patches)
    has_biases = "blocks.0.attn.q_bias" in tensors  # the published ones are zero, so timm's main variants omit them
    is_gated = "blocks.0.mlp.fc1_g.weight" in tensors
    return {
        "model_type": "dinov3_vit",
        "patch_size": patches.shape[-1],
        "hidden_size": width,
        "intermediate_size": mlp.shape[-1],
        "num_hidden_layers": len({key.split(".")[1] for key in tensors if key.startswith("blocks.")}),
        "num_attention_heads": width // (128 if width == 4096 else 64),  # only ViT-7B has wider heads
        "num_register_tokens": tensors["reg_token"].shape[1],
        "use_gated_mlp": is_gated,
        "hidden_act": "silu" if is_gated else "gelu",
        "query_bias": has_biases,
        "key_bias": False,
        "value_bias": has_biases,
        "layer_norm_eps": 1e-5,
        "rope_theta": 100.0,
    }


def transformers_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    # timm drops the mask token, which only pre-training reads.
    renamed = {"embeddings.mask_token": torch.zeros_like(tensors["reg_token"][:, :1])}
    for key, tensor in tensors.items():
        for pattern, replacement in RENAMES:
            key = re.sub(pattern, replacement, key)
        if key.endswith(".attn.qkv.weight"):
            for name, part in zip("qkv", tensor.tensor_split(3), strict=True):
                renamed[key.replace("attn.qkv", f"attention.{name}_proj")] = part
        else:
            renamed[key] = tensor
    return renamed
