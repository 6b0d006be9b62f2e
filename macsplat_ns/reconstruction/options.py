"""The options of every stage of reconstruction, and the presets that `--quality` selects."""

import math
from dataclasses import dataclass, field, replace
from numbers import Integral

import torch

from macsplat_ns.depth.fusion import FusionOptions
from macsplat_ns.errors import InputError
from macsplat_ns.formats.ply import MAX_GAUSSIANS
from macsplat_ns.optimization.options import OptimizationOptions, compute_photo_weight
from macsplat_ns.reconstruction.initialization import InitializationOptions
from macsplat_ns.reconstruction.names import Quality

MIN_GAUSSIANS = 1000
SURFACE_FRACTION = 0.95
MAX_STEPS = 1_000_000


@dataclass(frozen=True)
class ReconstructionOptions:
    """The defaults are those of normal quality."""

    max_pixels: int = 1920 * 1080
    """A photo that has more is downsampled."""
    max_total_pixels: int = 400_000_000
    """The same for all photos together. The optimizer keeps four bytes for each."""
    max_stereo_pixels: int = 24_000_000
    """The same for all reference views together, in stereo and initialization."""
    max_stereo_cells: int = 2_000_000
    """PatchMatch skips its finest levels if all its views together would have more cells."""
    neighbor_count: int = 3
    """The source views that PatchMatch compares each reference view with."""
    max_clearing_photos: int = 8
    """Up to this many photos, unverified depth is moved out of other views' free space."""

    budget_factor: float = 1.0
    """The number of Gaussians, over the total density that `initialization` finds in the photos."""
    budget_knee: int = 400_000
    """Past this total density, the number grows only as its power `budget_exponent`."""
    budget_exponent: float = 0.6
    typical_detail: float = 0.41
    """Many photos resolve detail that stereo could not verify. Their budget follows (detail / this) ** 2."""
    min_detail_factor: float = 0.8
    max_gaussians: int | None = None
    """If given, it takes the place of all the budget's options."""

    step_factor: float = 60.0
    """The optimizer takes step_factor * (photo_count - 1) ** step_exponent steps."""
    step_exponent: float = 0.7
    gpu_step_factor: float = 4.0
    """A GPU takes up to this many times as many steps. Few photos would be overfitted, so they get less."""
    step_count: int | None = None
    """If given, it takes the place of those three."""

    validation_progress: float = 0.75
    """The fraction of the steps after which the held-out photos are scored, and then fitted too."""

    fusion: FusionOptions = field(default_factory=FusionOptions)
    initialization: InitializationOptions = field(default_factory=InitializationOptions)
    optimization: OptimizationOptions = field(default_factory=OptimizationOptions)
    continuation: OptimizationOptions = field(default_factory=lambda: OptimizationOptions(initial_resolution=1.0))
    """For `refine`, whose Gaussians already fit the photos at full size."""

    def compute_budget(self, total_density: float, mean_detail: float, photo_count: int) -> int:
        """Return the number of Gaussians for the surfaces, which leaves room for the backdrop."""
        if self.max_gaussians is not None:
            return int(SURFACE_FRACTION * self.max_gaussians)
        compressed = self.budget_knee * (total_density / self.budget_knee) ** self.budget_exponent
        detail_factor = (mean_detail / self.typical_detail) ** (2 * compute_photo_weight(photo_count))
        budget = self.budget_factor * min(total_density, compressed) * max(detail_factor, self.min_detail_factor)
        return int(min(budget, SURFACE_FRACTION * MAX_GAUSSIANS))

    def compute_step_count(self, photo_count: int, device: torch.device) -> int:
        if self.step_count is not None:
            return self.step_count
        device_factor = 1 if device.type == "cpu" else min(self.gpu_step_factor, photo_count / 2)
        return math.ceil(device_factor * self.step_factor * max(photo_count - 1, 1) ** self.step_exponent)


PRESETS: dict[Quality, ReconstructionOptions] = {
    "draft": ReconstructionOptions(max_pixels=640 * 480, max_stereo_cells=300_000, step_factor=30.0),
    "normal": ReconstructionOptions(),
    "best": ReconstructionOptions(
        max_pixels=4000 * 3000, max_stereo_cells=3_000_000, budget_factor=2.0, step_factor=200.0
    ),
}


def create_options(
    quality: Quality, step_count: int | None = None, max_gaussians: int | None = None, steps_flag: str = "--refine"
) -> ReconstructionOptions:
    """Return the preset of `quality` with the user's overrides, or raise InputError."""
    if quality not in PRESETS:
        raise InputError(f"--quality takes {', '.join(PRESETS)}, not {quality!r}.")
    if step_count is not None and not (isinstance(step_count, Integral) and 0 <= step_count <= MAX_STEPS):
        raise InputError(f"{steps_flag} takes a number of steps, from 0 up to {MAX_STEPS:,}, not {step_count}.")
    if max_gaussians is not None and not (
        isinstance(max_gaussians, Integral) and MIN_GAUSSIANS <= max_gaussians <= MAX_GAUSSIANS
    ):
        raise InputError(
            f"--max-gaussians takes an integer from {MIN_GAUSSIANS:,} to {MAX_GAUSSIANS:,}, not {max_gaussians}."
        )
    return replace(PRESETS[quality], step_count=step_count, max_gaussians=max_gaussians)
