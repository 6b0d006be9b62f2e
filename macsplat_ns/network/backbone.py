"""What the method asks of a backbone. "Ref" is the first camera's frame, at the backbone's scale."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from jaxtyping import Float
from torch import Tensor, nn

from macsplat_ns.errors import InputError
from macsplat_ns.geometry.cameras import Camera
from macsplat_ns.geometry.views import View
from macsplat_ns.network.weights.files import require_exact_fit


@dataclass(frozen=True)
class ViewGeometry:
    """What a backbone makes of one of its views."""

    points_ref: Float[Tensor, "height width 3"]
    confidence: Float[Tensor, "height width"]
    """Of the points. Near 0 they are guesses, and from about 1 up they were measured."""
    camera_ref: Camera
    features: tuple[Float[Tensor, "_ _ _"], ...]
    """Maps of (rows, columns, channels), for the backbone's own heads. The last is the token grid."""

    def seen_as(self, view: View) -> View:
        """The photo with this camera, and this depth."""
        return replace(view, camera=self.camera_ref, depth=self.camera_ref.project(self.points_ref)[1])


@dataclass(frozen=True)
class Descriptors:
    vectors: Float[Tensor, "height width length"]
    """Of unit length."""
    confidence: Float[Tensor, "height width"]


@dataclass(frozen=True)
class RawGaussians:
    """A decoder's output for one view, along the ref frame's axes and before any activation."""

    offsets: Float[Tensor, "height width 3"]
    log_scales: Float[Tensor, "height width 3"]
    quats: Float[Tensor, "height width 4"]
    """wxyz, of any length."""
    sh_residual: Float[Tensor, "height width coefficients 3"]
    """Added to the colour of the pixel."""
    opacity_logits: Float[Tensor, "height width"]


class Backbone(nn.Module, ABC):
    """The pretrained part of the network. It is frozen unless a run gives it a learning rate."""

    max_views: int
    """It takes from two views to this many at once."""
    patch_size: int
    """The sides of its images are multiples of this."""
    token_width: int
    is_metric: bool
    """Whether the points are in metres. If not, their median depth is 2."""
    needs_poses = True
    """Whether `forward` reads the views' poses."""
    has_descriptors = True
    """Without them it serves only as a baseline: nothing is matched."""
    overlap_threshold = 0.0
    """Without poses, only matches whose product of descriptor confidences exceeds this show that two photos overlap."""

    @abstractmethod
    def forward(self, views: Sequence[View]) -> tuple[ViewGeometry, ...]: ...

    @abstractmethod
    def describe(self, index: int, geometry: ViewGeometry) -> Descriptors:
        """Per-pixel descriptors of view `index`. Gradients reach the token grid, which fusion may have changed."""

    def mender_tensors(self) -> dict[str, Tensor]:
        """What it learned beforehand to mend its own depth. That is frozen, and small enough for every weight file."""
        return {}

    def load_mender(self, tensors: Mapping[str, Tensor], origin: Path | str) -> None:
        require_exact_fit(origin, unexpected=tensors.keys())

    def check_view_count(self, count: int) -> None:
        if not 2 <= count <= self.max_views:
            allowed = "2" if self.max_views == 2 else f"2 to {self.max_views}"
            raise InputError(f"{type(self).__name__} takes {allowed} views at once, not {count}.")


class GaussianDecoder(nn.Module, ABC):
    """The trained layers of the Gaussian head, which read a particular backbone's features."""

    is_random = False
    """Whether its output is noise until it has been trained."""

    @abstractmethod
    def forward(self, index: int, geometry: ViewGeometry) -> RawGaussians: ...
