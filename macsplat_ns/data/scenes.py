"""What every reader returns: cameras and the paths of their files, with no pixels loaded."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from jaxtyping import Float
from torch import Tensor

from macsplat_ns.geometry.cameras import Camera, Lens


@dataclass(frozen=True)
class Frame:
    """One photo. Frames are equal when their files and lenses are."""

    image_path: Path
    camera: Camera = field(compare=False, repr=False)
    """Of the full-size photo, in the world frame and units of the file that it came from."""
    lens: Lens = field(default=Lens(), repr=False)
    depth_path: Path | None = None
    """Depth along z in thousandths of the camera's unit, and 0 where unknown. It is distorted as the photo is."""
    mask_path: Path | None = None
    """Black where the photo must be ignored."""
    number: int | None = None
    """What published test lists call it: DTU's view from 0, or its place in a video or among ScanNet++'s photos."""
    mesh_path: Path | None = None
    """ScanNet++'s mesh, from which depth is rendered when there is no `depth_path`."""

    @property
    def paths(self) -> tuple[Path, Path | None, Path | None, Path | None]:
        return self.image_path, self.depth_path, self.mask_path, self.mesh_path

    @property
    def has_depth(self) -> bool:
        return bool(self.depth_path or self.mesh_path)


@dataclass(frozen=True)
class Scene:
    name: str
    frames: Sequence[Frame] = field(hash=False, repr=False)
    dataset: Literal["scannetpp", "dtu", "chunks", "dl3dv"] | None = None
    """The public data set whose evaluation protocol applies, if any."""
    points_world: Float[Tensor, "count 3"] | None = field(default=None, compare=False, repr=False)
    """Sparse surface points, as structure from motion leaves them."""
    numbered_count: int | None = None
    """How many frames the published numbering has, on disk or not. None if that numbering cannot be known."""
    cache: Path | None = field(default=None, compare=False, repr=False)
    """The folder for what is prepared from the scene, if it came from a `SceneSource`."""
    unused_depth: tuple[Path, ...] = field(default=(), compare=False, repr=False)
    """Depth files whose unit is unknown. They may lie among the photos."""

    @property
    def is_video(self) -> bool:
        """Whether pixelSplat's protocol applies, as on RealEstate10K, ACID and DL3DV."""
        return self.dataset in ("chunks", "dl3dv")

    @property
    def trust_metres(self) -> bool:
        """Whether a metric backbone's scale is taken as it is, as the paper does on ScanNet++ alone."""
        return self.dataset == "scannetpp"
