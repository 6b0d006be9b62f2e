"""Validation: how well the splat shows held-out photos and its own, and how much of its depth was verified."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from macsplat_ns.depth.depth_map import DepthMap
from macsplat_ns.geometry.gaussians import Gaussians
from macsplat_ns.geometry.views import View
from macsplat_ns.optimization.views import TrainingView
from macsplat_ns.progress import track
from macsplat_ns.render.renderer import render_views

MIN_PSNR = 22.0  # a warning names the photos below it
MIN_VERIFIED_FRACTION = 0.35


@dataclass(frozen=True)
class Report:
    """Scores are in dB, at the size that was worked at. Each tuple has a value for each registered photo, or NaN."""

    psnr: tuple[float, ...]
    """Of each photo against the finished splat, which was fitted to it."""
    measured: float | None
    """The fraction of the reference views' pixels whose depth was verified. None if no report recorded it."""
    held_out_psnr: tuple[float, ...] = ()
    """Of the held-out photos, before the splat was fitted to them. Empty if none was held out."""

    @staticmethod
    def from_json(values: dict[str, Any]) -> "Report":
        def read_scores(scores: list[float | None]) -> tuple[float, ...]:
            return tuple(math.nan if score is None else score for score in scores)

        return Report(read_scores(values["psnr"]), values["measured"], read_scores(values.get("held_out_psnr", [])))

    def to_json(self) -> dict[str, Any]:
        def write_scores(scores: Sequence[float]) -> list[float | None]:
            return [None if math.isnan(score) else score for score in scores]

        held_out_psnr = write_scores(self.held_out_psnr)
        return {"psnr": write_scores(self.psnr), "measured": self.measured, "held_out_psnr": held_out_psnr}

    def format_summary(self) -> str:
        held_out = [score for score in self.held_out_psnr if not math.isnan(score)]
        fitted = [score for score in self.psnr if not math.isnan(score)]
        sentences = []
        if held_out:
            photos = f"{len(held_out)} held-out photos" if len(held_out) > 1 else "1 held-out photo"
            sentences.append(f"New views score {fmean(held_out):.1f} dB, measured on {photos}.")
        if fitted:
            caveat = "" if held_out else " That is for the input views only: new views score lower."
            sentences.append(f"It shows the photos at {min(fitted):.0f} to {max(fitted):.0f} dB.{caveat}")
        if self.measured is not None:
            sentences.append(f"{self.measured:.0%} of the depth was measured.")
        return " ".join(sentences)

    def list_warnings(self, names: Iterable[str]) -> Iterator[str]:
        if self.measured is not None and self.measured < MIN_VERIFIED_FRACTION:
            yield (
                f"Only {self.measured:.0%} of the scene was measured, so it will bend when seen from elsewhere. The "
                "rest is plain or shiny, or is in one photo only. Take smaller steps between photos, or add more."
            )
        poor = [f"{name} ({psnr:.0f} dB)" for name, psnr in zip(names, self.psnr, strict=True) if psnr < MIN_PSNR]
        if poor:
            yield (
                f"The splat differs visibly from {', '.join(poor)}. Something may have moved, or be too near to appear "
                "in two photos. Add photos from close by, or leave these out."
            )


def score_views(gaussians: Gaussians, views: Sequence[TrainingView], background: Float[Tensor, "3"]) -> list[float]:
    """Return each view's PSNR, rounded to 0.1 dB."""
    renderings = render_views(gaussians, [view.camera for view in views], background)
    scores = []
    for view, rendering in zip(track(views, len(views), "Scoring the photos"), renderings, strict=True):
        photo = view.to_view()
        error = (match_exposure(rendering.colour.cpu(), photo) - photo.image).square_().flatten(0, 1)
        mean_error = float((photo.valid.flatten().float() @ error).mean() / photo.valid.sum())
        scores.append(round(-10 * math.log10(max(mean_error, 1e-10)), 1))
    return scores


def match_exposure(color: Float[Tensor, "height width 3"], photo: View) -> Float[Tensor, "height width 3"]:
    """Return `color` times one gain for each channel that gives it the mean of the photo's valid pixels."""
    weights = photo.valid.flatten().float()
    gains = (weights @ photo.image.flatten(0, 1)) / (weights @ color.flatten(0, 1))
    return (color * gains.nan_to_num(1, 1, 1)).clamp_(0, 1)


def compute_verified_fraction(depth_maps: Iterable[DepthMap]) -> float:
    verified = torch.cat([depth_map.verified[depth_map.confidence > 0] for depth_map in depth_maps])
    return round(float(verified.float().mean().nan_to_num()), 3)
