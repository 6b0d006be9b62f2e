"""`evaluate --reconstruct`: run `reconstruct` on most photos of a capture, and score the others at full size."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from macsplat_ns.data.loading import load_view
from macsplat_ns.data.scenes import Frame
from macsplat_ns.errors import InputError
from macsplat_ns.evaluation.cases import Case, Protocol, Split, frame_names
from macsplat_ns.evaluation.metrics import image_metrics, psnr
from macsplat_ns.evaluation.scoring import Score, finite
from macsplat_ns.evaluation.subjects import Subject
from macsplat_ns.geometry.views import View
from macsplat_ns.network.mac_splat import MacSplat
from macsplat_ns.objective.perceptual import Lpips
from macsplat_ns.objective.total import Objective
from macsplat_ns.progress import track
from macsplat_ns.reconstruction.names import Quality
from macsplat_ns.reconstruction.report import match_exposure
from macsplat_ns.reconstruction.result import Reconstruction
from macsplat_ns.reconstruction.steps import reconstruct
from macsplat_ns.render.renderer import Rendering

MAX_TILE_SIZE = 1024  # pixels along a side, which bounds the memory of SSIM and LPIPS
PREVIEW_SIZE = 512  # the long side of the report's images


def create_held_out_protocol(subject: Subject, data: Path, interval: int) -> Protocol:
    """Hold out every `interval`-th photo by name from the first, or the frames that a run held out from training."""
    if len(subject.sources) != 1:
        raise InputError(f"--reconstruct scores one capture, and {data} has {len(subject.sources)}. Name one of them.")
    (source,) = subject.sources
    if source.key is not None:
        raise InputError(f"--reconstruct needs image files, and {data} stores its photos in chunks.")
    names = frame_names(source.scene)
    indices = sorted(range(len(names)), key=names.__getitem__)
    targets = subject.targets or indices[::interval]
    context = tuple(index for index in indices if index not in targets)
    if len(context) < 2:
        raise InputError(
            f"{data} has {len(names)} photos. Holding out {len(targets)} leaves {len(context)}, and reconstruct needs "
            "at least 2. Add photos, or raise --hold-out-every."
        )
    cases = [Case(source, context, target, listed_as=source.name, is_full_size=True) for target in targets]
    origin = subject.description if subject.targets else f"one photo in {interval} by name, from the first"
    return Protocol(f"{len(targets)} of {len(names)} photos, held out", [Split("held_out", origin, cases)])


@dataclass(frozen=True)
class ReconstructionScorer:
    network: MacSplat
    objective: Objective
    quality: Quality
    step_count: int | None = None
    """None leaves it to `quality`."""
    cached_scores: dict[Case, Score] = field(default_factory=dict)
    """The report requests some again. Their images are at most PREVIEW_SIZE pixels along each side."""

    @property
    def image_size(self) -> int:
        return self.network.settings.image_size

    def description(self) -> dict[str, Any]:
        return {
            "reconstruct": self.quality,
            "refine": self.step_count,
            "context_poses_given": True,
            "exposure": "one gain for each channel",
            "max_tile_size": MAX_TILE_SIZE,
            "lpips_network": self.objective.settings.lpips_network,
        }

    def alignment(self, trust_metres: bool) -> str:
        return "as given"

    @torch.no_grad()
    def score_cases(self, cases: Sequence[Case]) -> list[Score]:
        """All `cases` must have the same context."""
        if unscored := [case for case in cases if case not in self.cached_scores]:
            source = cases[0].source
            frames = source.scene.frames
            photos = [frames[index].image_path for index in cases[0].context]
            start_time = time.perf_counter()
            scene = reconstruct(
                photos, cameras=source.path, quality=self.quality, refine=self.step_count, model=self.network
            )
            costs = {"gaussians": float(len(scene.gaussians.means)), "seconds": time.perf_counter() - start_time}
            for case in track(unscored, len(unscored), "Scoring held-out photos"):
                self.cached_scores[case] = self._score_frame(scene, frames[case.target], costs)
        return [self.cached_scores[case] for case in cases]

    def _score_frame(self, scene: Reconstruction, frame: Frame, costs: dict[str, float]) -> Score:
        target, rendering = _render_frame(scene, frame, frame.camera.size)
        metrics = compute_tiled_metrics(rendering.colour, target, self.objective.lpips)
        if max(frame.camera.size) > PREVIEW_SIZE:
            target, rendering = _render_frame(scene, frame, frame.camera.scaled(PREVIEW_SIZE).size)
        return Score(metrics | costs, (), target, rendering, target.valid)


def _render_frame(scene: Reconstruction, frame: Frame, size: tuple[int, int]) -> tuple[View, Rendering]:
    """Return the undistorted photo at `size`, and the scene from its camera at its exposure."""
    target = load_view(replace(frame, depth_path=None, mesh_path=None), size)
    rendering = scene.render(target.camera)
    return target, replace(rendering, colour=match_exposure(rendering.colour, target))


def compute_tiled_metrics(color: Float[Tensor, "height width 3"], target: View, lpips: Lpips) -> dict[str, float]:
    """Return the whole image's PSNR, and the means of its tiles' SSIM and LPIPS, weighted by their valid pixels."""
    device = next(lpips.parameters()).device
    rows = []
    weights = []
    for tile in zip(*map(_split_tiles, (color, target.image, target.valid)), strict=True):
        rendered, photo, valid = (tensor.to(device) for tensor in tile)
        metrics = finite(image_metrics(rendered, photo, valid, torch.zeros_like(valid), lpips))
        if "ssim" in metrics:  # otherwise no window of SSIM is centered on a valid pixel
            rows.append(metrics)
            weights.append(int(valid.sum()))
    if not rows:
        return {}
    means = {name: fmean([row[name] for row in rows], weights) for name in ("ssim", "lpips")}
    return {"psnr": psnr(color, target.image, target.valid)} | means


def _split_tiles(image: Shaped[Tensor, "height width *channels"]) -> list[Shaped[Tensor, "_ _ *channels"]]:
    """Return the fewest tiles of nearly equal size that have at most MAX_TILE_SIZE pixels along each side."""
    row_count, column_count = (math.ceil(side / MAX_TILE_SIZE) for side in image.shape[:2])
    return [tile for row in image.tensor_split(row_count) for tile in row.tensor_split(column_count, 1)]
