"""Synthetic weights, in the files that the real ones come in, and the goldens that were recorded with them."""

import json
import math
import re
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

GOLDENS = Path(__file__).parent / "goldens"
RECIPE = json.loads((GOLDENS / "recipe.json").read_text())
MANIFESTS = {"tiny": "manifest_tiny.json", "full": "manifest_splatt3r.json"}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
DINOV3_SIZES = {
    "tiny": {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2},
    "full": {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16},
}


def read_golden(path, device="cpu"):
    with np.load(path) as arrays:
        return {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}


def recipe_tensor(name, shape):
    """Uniform values that depend only on the name and the shape, on any version of NumPy."""
    rule = next(rule for rule in RECIPE["rules"] if re.search(rule["pattern"], name))
    deviation = rule["std"]
    if rule["divide_by_sqrt_fan_in"]:
        is_transposed = re.search(RECIPE["transposed_conv_pattern"], name)
        deviation /= math.sqrt(shape[0] if is_transposed else math.prod(shape[1:]))
    bits = np.random.PCG64(zlib.crc32(name.encode())).random_raw(math.prod(shape))
    uniform = ((bits >> np.uint64(40)) + 0.5) / 2**23 - 1
    return torch.from_numpy((uniform * (deviation * math.sqrt(3)) + rule["centre"]).astype(np.float32)).view(shape)


def manifest(size):
    return json.loads((GOLDENS / MANIFESTS[size]).read_text())


def recipe_weights(size="tiny"):
    """A Splatt3R's tensors, "tiny" or "full", with aliases and unused keys but without a prefix or LPIPS."""
    listing = manifest(size)
    weights = {}
    for key, shape in listing["keys"].items():
        if not key.startswith("lpips_criterion."):
            name = listing["aliases"].get(key, key).removeprefix("encoder.")
            if name not in weights:
                weights[name] = recipe_tensor(name, shape)
            weights[key.removeprefix("encoder.")] = weights[name]
    return weights


def write_head_counts(folder, size="tiny"):
    config = manifest(size)["config"]
    counts = {"enc_num_heads": config["enc_heads"], "dec_num_heads": config["dec_heads"]}
    (folder / "config.json").write_text(json.dumps(counts))


def write_splatt3r(path, size="tiny"):
    """A .ckpt of recipe weights. The tiny one gets a config.json beside it; the full one takes 2.9 GB."""
    path.parent.mkdir(parents=True, exist_ok=True)
    state = {f"encoder.{key}": tensor for key, tensor in recipe_weights(size).items()}
    state["lpips_criterion.scaling_layer.shift"] = torch.zeros(1, 3, 1, 1)
    torch.save({"epoch": 19, "global_step": 1200, "state_dict": state}, path)
    if size == "tiny":
        write_head_counts(path.parent)
    return path


def write_dinov3(folder, size="tiny"):
    """A DINOv3 of seeded random weights in transformers' format: "tiny", or "full" for ViT-L/16."""
    from transformers import DINOv3ViTConfig, DINOv3ViTModel

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        DINOv3ViTModel(DINOv3ViTConfig(num_register_tokens=4, **DINOV3_SIZES[size])).save_pretrained(folder)
    return folder


def write_alexnet(path):
    """Recipe weights for the layers of torchvision's AlexNet that LPIPS reads."""
    from torchvision.models import alexnet

    with torch.device("meta"):
        shapes = {key: value.shape for key, value in alexnet().state_dict().items() if key.startswith("features.")}
    torch.save({key: recipe_tensor(key, shape) for key, shape in shapes.items()}, path)
    return path
