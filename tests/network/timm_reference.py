"""Run by a Python that sees a current timm: saves a DINOv3 of random weights, an image, and timm's features of it."""

import json
import sys
from pathlib import Path

import timm
import torch
from safetensors.torch import save_file

folder, architecture, overrides = Path(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3])
torch.manual_seed(0)
model = timm.create_model(architecture, num_classes=0, **overrides).eval().requires_grad_(False)
# timm's own initial values would hide faults: zero biases, unit norms, layer scales of 1e-5, and flat attention.
for name, parameter in model.named_parameters():
    if parameter.ndim == 1:
        parameter.normal_(1.0 if "norm" in name and name.endswith("weight") else 0.0, 0.2)
    else:
        parameter.normal_(0, parameter[0].numel() ** -0.5)
# Small first tokens show the norm's epsilon.
for parameter in model.patch_embed.parameters():
    parameter *= 0.003

image = torch.rand(64, 96, 3)
mean, deviation = (torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))
tokens = model.forward_features(((image - mean) / deviation).permute(2, 0, 1)[None])
features = tokens[0, model.num_prefix_tokens :].unflatten(0, (4, 6))
save_file(model.state_dict(), folder / "model.safetensors")
torch.save((image, features), folder / "expected.pt")
