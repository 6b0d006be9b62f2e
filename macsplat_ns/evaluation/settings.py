"""What an evaluation scores, and how. These are the flags of `mac-splat evaluate`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from macsplat_ns.errors import InputError
from macsplat_ns.network.settings import Method, PointCloud, check_context_views, check_image_size
from macsplat_ns.objective.settings import LpipsNetwork, ObjectiveSettings
from macsplat_ns.reconstruction.names import Quality

Alignment = Literal["none", "baseline", "target"]


@dataclass(frozen=True)
class EvaluationSettings:
    data: Path
    """A data set's root, a folder of scenes, or one scene."""

    method: Method = "mac-splat"
    """mac-splat uses Splatt3R's published weights, and mac-splat-lite the small ones in this package."""
    weights: Path | None = None
    """Use this file instead: a local Splatt3R checkpoint, or one from `mac-splat export-weights`."""
    load_config: Path | None = None
    """Use the training run that this config.yml belongs to."""
    point_cloud: PointCloud | None = None
    """Score that network's coloured points instead. --weights is then a local copy of it."""
    renders: Path | None = None
    """Score another method instead, from its folder of KEY/color/000084.png or KEY.ply files."""
    semantics: str | None = None
    """A local copy of the DINO weights."""
    image_size: int | None = None
    """The side of the photos that the network sees. By default its own."""
    posed: bool | None = None
    """False: the lite method must find the second context camera itself. By default, as it was trained."""

    scenes: Literal["auto", "held-out", "all"] = "auto"
    """auto: what the run held out if this is its data, else the data set's test scenes if it has any, else all."""
    lists: Path | None = None
    """A folder of Splatt3R's test lists, one such list, an index, or an earlier metrics.json to score again."""
    context_views: int | None = None
    """How many photos the network is given. By default as in the list, or else as it was trained."""
    samples_per_scene: int = 10
    """In each split, where there is no list."""

    align: Literal["auto"] | Alignment = "auto"
    """Target cameras: as given (auto for mac-splat on ScanNet++), scaled by the baseline, or fitted to the photo."""
    refine: int = 0
    """Run reconstruct's pipeline on the context photos, with this many steps. 0 is the paper's single pass."""

    reconstruct: Quality | None = None
    """Score `mac-splat reconstruct` at this quality instead, on one capture's held-out photos at full size."""
    hold_out_every: int = 8
    """With --reconstruct, one photo in this many is held out."""

    lpips_network: LpipsNetwork | None = None
    """By default vgg on videos, else the run's, else alex for mac-splat and vgg for mac-splat-lite."""
    lpips_weights: str | None = None
    """A local copy of that network's ImageNet weights."""
    match_threshold: float | None = None
    """Matches less confident than this are not counted. By default as in training."""
    device: str = "auto"
    """cpu, cuda, cuda:NUMBER or mps. auto is the GPU if it works."""

    def __post_init__(self) -> None:
        if self.samples_per_scene < 1 or self.refine < 0:
            raise InputError("--samples-per-scene must be at least 1, and --refine at least 0.")
        ObjectiveSettings(match_threshold=self.match_threshold or 0.0).check()
        if self.image_size is not None:
            check_image_size(self.image_size)
        if self.context_views is not None:
            check_context_views(self.context_views)
        if sum(map(bool, (self.load_config, self.point_cloud, self.renders))) > 1:
            raise InputError("Give only one of --load-config, --point-cloud and --renders.")
        if self.renders and (self.refine or self.align != "auto"):
            raise InputError("--renders are scored as they are, with neither --refine nor --align.")
        if self.point_cloud and self.refine:
            raise InputError("A --point-cloud is scored as the network predicts it, without --refine.")
        if self.hold_out_every < 2:
            raise InputError(f"--hold-out-every must be at least 2, not {self.hold_out_every}.")
        conflicts = {
            "--point-cloud": self.point_cloud,
            "--renders": self.renders,
            "--lists": self.lists,
            "--context-views": self.context_views,
            "--align": self.align != "auto",
            "--posed False": self.posed is False,
        }
        if self.reconstruct and (flag := next(filter(conflicts.get, conflicts), None)):
            raise InputError(f"--reconstruct uses a whole capture with its cameras. It cannot be combined with {flag}.")
