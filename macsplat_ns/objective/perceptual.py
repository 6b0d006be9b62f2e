"""LPIPS, with its trunk loaded strictly."""

import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from macsplat_ns.errors import InputError
from macsplat_ns.network.weights.files import find_weights, read_tensors
from macsplat_ns.objective.settings import LpipsNetwork

FLAG = "--pipeline.model.objective.lpips-weights"


class Lpips(nn.Module):
    def __init__(self, network: LpipsNetwork, weights: str | None = None) -> None:
        super().__init__()
        import lpips  # every nerfstudio command imports this module, and few need it

        with warnings.catch_warnings(action="ignore"):  # lpips calls torchvision in a deprecated way
            self.metric = lpips.LPIPS(net=network, pretrained=False, pnet_rand=True, verbose=False)
        # torch 2.16 refuses this pre-zip checkpoint with weights_only=True. It is as trusted as the package's code.
        linear_path = Path(lpips.__file__).parent / "weights" / "v0.1" / f"{network}.pth"
        linear_weights = torch.load(linear_path, map_location="cpu", weights_only=False)
        linear_layers = nn.ModuleDict({f"lin{index}": layer for index, layer in enumerate(self.metric.lins)})
        linear_layers.load_state_dict(linear_weights)
        trunk = read_trunk(network, weights)
        # The trunk's `sliceK.N.weight` is torchvision's `features.N.weight`.
        names = {key: "features." + key.split(".", 1)[1] for key in self.metric.net.state_dict()}
        try:
            self.metric.net.load_state_dict({key: trunk[name] for key, name in names.items()})
        except (KeyError, RuntimeError) as error:
            raise InputError(f"{weights} does not hold the ImageNet weights of LPIPS's {network} network.") from error
        self.requires_grad_(False).eval().to(memory_format=torch.channels_last)  # pyright: ignore[reportCallIssue]

    def train(self, mode: bool = True) -> "Lpips":
        return super().train(False)  # it has dropout

    def forward(
        self, first: Float[Tensor, "images height width 3"], second: Float[Tensor, "images height width 3"]
    ) -> Float[Tensor, "images"]:
        return torch.stack([layer.mean((1, 2)) for layer in self.layers(first, second)]).sum(0)

    def layers(
        self, first: Float[Tensor, "images height width 3"], second: Float[Tensor, "images height width 3"]
    ) -> list[Float[Tensor, "images _ _"]]:
        """Where the images differ, at each of the trunk's scales. LPIPS is the sum of these maps' means."""
        metric = self.metric
        features = (metric.net(metric.scaling_layer(2 * images.permute(0, 3, 1, 2) - 1)) for images in (first, second))
        return [
            weigh((F.normalize(ours, dim=1) - F.normalize(theirs, dim=1)).square())[:, 0]
            for weigh, ours, theirs in zip(metric.lins, *features, strict=True)
        ]


def read_trunk(network: LpipsNetwork, weights: str | None) -> dict[str, Tensor]:
    if weights is not None or network == "vgg":
        return read_tensors(find_weights(weights or "timm/vgg16.tv_in1k", "model.safetensors", FLAG))
    url, path = alexnet_download()
    if path.is_file():
        return read_tensors(path)
    try:
        return torch.hub.load_state_dict_from_url(url, check_hash=True, weights_only=True)
    except OSError as error:
        raise InputError(
            f"Could not download LPIPS's AlexNet from {url} ({error}). Give a local copy with {FLAG}, "
            "or use VGG as mac-splat-lite does, with --pipeline.model.objective.lpips-network vgg."
        ) from error


def alexnet_download() -> tuple[str, Path]:
    """Where torchvision's AlexNet comes from, and where PyTorch keeps it."""
    from torchvision.models import AlexNet_Weights

    url = AlexNet_Weights.IMAGENET1K_V1.url
    return url, Path(torch.hub.get_dir(), "checkpoints", Path(url).name)
