"""Where things go in the chart of PSNR against overlap. The template draws them, in percent, to fit any screen."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

MOST_DOTS = 1500
BINS = 10


@dataclass(frozen=True)
class Chart:
    dots: list[tuple[float, float, dict[str, Any]]]
    means: list[tuple[float, float]]
    """Of all the samples in each tenth of overlap. Empty if one tenth holds them all, as that makes no line."""
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def lay_out(samples: Sequence[dict[str, Any]]) -> Chart:
    scores = [sample["psnr"] for sample in samples]
    step = max(1, math.ceil((max(scores) - min(scores)) / 6))
    levels = range(step * math.floor(min(scores) / step), step * (math.floor(max(scores) / step) + 1) + 1, step)
    first_bin = min(3, int(BINS * min(sample["overlap"] for sample in samples)))

    def x(overlap: float) -> float:
        return round(100 * (BINS * overlap - first_bin) / (BINS - first_bin), 2)

    def y(psnr: float) -> float:
        return round(100 * (levels[-1] - psnr) / (levels[-1] - levels[0]), 2)

    bins = defaultdict(list)
    for sample in sorted(samples, key=lambda sample: sample["overlap"]):
        bins[min(int(BINS * sample["overlap"]), BINS - 1)].append((x(sample["overlap"]), y(sample["psnr"])))
    means = [(fmean(at[0] for at in dots), fmean(at[1] for at in dots)) for dots in bins.values()]
    return Chart(
        dots=[(x(each["overlap"]), y(each["psnr"]), each) for each in samples[:: len(samples) // MOST_DOTS + 1]],
        means=means if len(means) > 1 else [],
        x_ticks=[(x(tick / BINS), f"{tick / BINS:.0%}") for tick in range(first_bin, BINS + 1)],
        y_ticks=[(y(float(level)), str(level)) for level in levels],
    )
