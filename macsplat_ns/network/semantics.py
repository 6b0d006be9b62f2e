"""Features from a frozen DINOv2 or DINOv3, and their residual fusion into the backbone's last tokens."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from macsplat_ns.errors import InputError
from macsplat_ns.geometry.maps import resize
from macsplat_ns.network.memo import Memo, digest
from macsplat_ns.network.precision import tf32_products
from macsplat_ns.network.settings import FLAG_PREFIX
from macsplat_ns.network.weights import timm_dinov3
from macsplat_ns.network.weights.files import find_weights, read_tensors, require_exact_fit

FLAG = f"{FLAG_PREFIX}semantics"
MODEL_CLASSES = {"dinov2": "Dinov2Model", "dinov3_vit": "DINOv3ViTModel"}
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
MEMO_MEGABYTES = 128


class Semantics(nn.Module):
    def __init__(self, dino: nn.Module, width: int, patch_size: int, image_size: int) -> None:
        super().__init__()
        self._dino = dino  # private, or nerfstudio's viewer would read every one of its properties
        self.width = width
        self.patch_size = patch_size
        self.image_size = image_size
        self.memo = Memo(MEMO_MEGABYTES)
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> "Semantics":
        """Stay in evaluation mode, because in training mode DINOv3 scales its positions at random."""
        return super().train(False)

    @torch.no_grad()
    def forward(self, image: Float[Tensor, "height width 3"]) -> Float[Tensor, "rows columns channels"]:
        """One feature for each patch of the whole image, resized to a long side of about `image_size`."""
        # A GPU is quicker to compute them than to hash the image.
        return self.memo.recall(digest(image), lambda: self.compute(image)) if image.is_cpu else self.compute(image)

    def compute(self, image: Float[Tensor, "height width 3"]) -> Float[Tensor, "rows columns channels"]:
        patches_per_pixel = self.image_size / max(image.shape[:2]) / self.patch_size
        rows, columns = (max(1, round(side * patches_per_pixel)) for side in image.shape[:2])
        normalised = (image - image.new_tensor(IMAGENET_MEAN)) / image.new_tensor(IMAGENET_STD)
        size = (rows * self.patch_size, columns * self.patch_size)
        pixels = F.interpolate(normalised[None].permute(0, 3, 1, 2), size, mode="bicubic", antialias=True)
        with tf32_products():
            tokens = self._dino(pixels).last_hidden_state[0]
        return tokens[-rows * columns :].unflatten(0, (rows, columns))  # class and register tokens come first


def load_semantics(source: str, image_size: int) -> Semantics:
    """`source` is a hub name, a folder or a file: DINOv2 or DINOv3 in transformers' format, or DINOv3 in timm's."""
    path = find_weights(source, "model.safetensors", FLAG)
    tensors = read_tensors(path)
    if timm_dinov3.is_timm_dinov3(tensors):
        settings, tensors = timm_dinov3.transformers_settings(tensors, path), timm_dinov3.transformers_tensors(tensors)
    elif "embeddings.cls_token" in tensors:
        folder = str(path.parent) if path == Path(source).expanduser() else source
        settings = _read_settings(find_weights(folder, "config.json", FLAG))
    else:
        raise InputError(f"{path} is not a DINO that {FLAG} takes: transformers' DINOv2 or DINOv3, or timm's DINOv3.")
    dino = _build_dino(settings, tensors, path)
    return Semantics(dino, dino.config.hidden_size, dino.config.patch_size, image_size)


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} ({error}). Download it again.") from error
    if not isinstance(settings, dict) or settings.get("model_type") not in MODEL_CLASSES:
        raise InputError(f"{FLAG} takes a model_type of {' or '.join(MODEL_CLASSES)}, which {path} does not give.")
    return settings


def _build_dino(settings: dict[str, Any], tensors: dict[str, Tensor], origin: Path) -> Any:
    import transformers  # slow to import, and not needed without fusion

    model_class = getattr(transformers, MODEL_CLASSES[settings["model_type"]])
    # transformers renames its layers between releases, and only from_pretrained knows the published files' names.
    with _quiet_transformers():
        dino, report = model_class.from_pretrained(
            None,
            config=model_class.config_class.from_dict(settings),
            state_dict=tensors,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,  # so that they reach the report
            output_loading_info=True,
        )
    require_exact_fit(origin, report["missing_keys"], report["unexpected_keys"], report["mismatched_keys"])
    return dino


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda tqdm, args, options: tqdm(*args, **options | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(hook)
        logging.set_verbosity(verbosity)


class SemanticFusion(nn.Module):
    def __init__(self, token_width: int, semantic_width: int) -> None:
        super().__init__()
        self.project = nn.Linear(semantic_width, token_width)
        self.hidden = nn.Linear(2 * token_width, token_width)
        self.residual = nn.Linear(token_width, token_width)
        # Training starts from exactly the pretrained network.
        nn.init.zeros_(self.residual.weight)
        nn.init.zeros_(self.residual.bias)

    def forward(
        self, tokens: Float[Tensor, "rows columns width"], semantics: Float[Tensor, "_ _ semantic_width"]
    ) -> Float[Tensor, "rows columns width"]:
        # Projecting commutes with resizing, and is cheaper on DINO's coarser grid.
        aligned = resize(self.project(semantics), (tokens.shape[0], tokens.shape[1]))
        return tokens + self.residual(nn.functional.gelu(self.hidden(torch.cat([tokens, aligned], -1))))
