"""What a network is built from. It is plain data, so that weight files can carry it."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from macsplat_ns.errors import InputError

Method = Literal["mac-splat", "mac-splat-lite"]
PointCloud = Literal["mast3r", "dust3r"]
POINT_CLOUDS: dict[PointCloud, str] = {
    "mast3r": "naver/MASt3R_ViTLarge_BaseDecoder_512_catmlpdpt_metric",
    "dust3r": "naver/DUSt3R_ViTLarge_BaseDecoder_512_dpt",
}
MIN_SIDE, MAX_SIDE = 32, 2048
MAX_CONTEXT_VIEWS = 32
# What `ns-train` puts before these settings' names, for error messages.
FLAG_PREFIX = "--pipeline.model.network."
WEIGHTS_FLAG = f"{FLAG_PREFIX}weights"


@dataclass(frozen=True)
class NetworkSettings:
    """The backbone, the semantic features and the Gaussian head."""

    backbone: str = "mast3r"
    """mast3r, the lite method's stereo, or one that another package registers."""
    backbone_lr: float = 0.0
    """Train the backbone too, at this highest learning rate. At 0 it is frozen, as in the paper."""
    weights: str | None = "brandonsmart/splatt3r_v1.0"
    """What to start from: a hub name or a local file. For stereo, None means the weights in the package."""
    fresh_head: bool = False
    """Start fusion and the Gaussian head untrained, whatever the weights hold. Stereo gets the shipped mender."""
    fusion: bool = True
    """Add DINO features to the backbone's tokens."""
    semantics: str = "timm/vit_large_patch16_dinov3.lvd1689m"
    """DINOv2 or DINOv3 weights: a hub name or a local folder."""
    semantics_size: int = 256
    """The long side of the image that DINO sees."""
    image_size: int = 512
    """The long side of the images that the backbone sees. A multiple of its patch size."""
    context_views: int = 2
    """How many photos the network is given for each sample. MASt3R takes only two."""
    posed: bool = True
    """Give the backbone the photos' poses. If not, stereo finds the second camera itself, as MASt3R always does."""
    sh_degree: Literal[0, 1, 2, 3] = 0
    """Of the Gaussians' view-dependent colour."""
    background: Literal["black", "mean"] = "black"
    """What shows where there are no Gaussians: black, or the photos' mean colour."""
    backdrop: bool = False
    """Add a blurred layer behind the surfaces and a little past the photos' edges, which fills gaps."""
    depth_noise: float = 0.0
    """For studies: give each view's stereo depth a smooth error of this share. MASt3R has such errors of its own."""

    @property
    def method(self) -> str:
        """Another package's backbone goes by its own name."""
        return next((name for name, usual in METHODS.items() if usual.backbone == self.backbone), self.backbone)

    def check(self, patch_size: int = 1) -> None:
        check_image_size(self.image_size, patch_size)
        check_context_views(self.context_views)
        if not 0 <= self.backbone_lr < math.inf:
            raise InputError(f"The backbone-lr must be a number from 0 up, not {self.backbone_lr}.")

    def with_absolute_paths(self) -> "NetworkSettings":
        return replace(
            self, weights=self.weights and absolute_if_local(self.weights), semantics=absolute_if_local(self.semantics)
        )


def check_image_size(side: int, patch_size: int = 1) -> None:
    if not MIN_SIDE <= side <= MAX_SIDE:
        raise InputError(f"The image size must be from {MIN_SIDE} to {MAX_SIDE}, not {side}.")
    if side % patch_size:
        raise InputError(f"The image size must be a multiple of {patch_size}, the backbone's patch size, not {side}.")


def check_context_views(count: int) -> None:
    if not 2 <= count <= MAX_CONTEXT_VIEWS:
        raise InputError(f"A sample has from 2 to {MAX_CONTEXT_VIEWS} context views, not {count}.")


def absolute_if_local(source: str) -> str:
    return str(path.absolute()) if (path := Path(source).expanduser()).exists() else source


METHODS: dict[Method, NetworkSettings] = {
    "mac-splat": NetworkSettings(),
    "mac-splat-lite": NetworkSettings(
        backbone="stereo",
        weights=None,
        semantics="facebook/dinov2-small",
        semantics_size=168,
        image_size=256,
        background="mean",
        backdrop=True,
    ),
}
