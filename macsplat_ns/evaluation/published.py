"""The figures that the papers published, on ScanNet++ and DTU. None was reproduced here."""

from macsplat_ns.evaluation.metrics import Metrics

SPLITS = ("close", "medium", "wide", "very_wide", "dtu")
IMAGE_METRICS = ("psnr", "ssim", "lpips")

FULL_IMAGE = {
    "MAC-Splat": {
        "close": (22.76, 0.810, 0.146),
        "medium": (22.60, 0.816, 0.135),
        "wide": (22.09, 0.818, 0.142),
        "very_wide": (21.34, 0.818, 0.158),
        "dtu": (17.32, 0.605, 0.311),
    },
    "without MAC": {"close": (19.94, 0.791, 0.193), "very_wide": (17.12, 0.695, 0.278)},
    "without DINOv3": {"close": (20.57, 0.749, 0.237), "very_wide": (20.23, 0.785, 0.203)},
    "Splatt3R": {
        "close": (18.89, 0.757, 0.233),
        "medium": (18.79, 0.760, 0.228),
        "wide": (16.71, 0.686, 0.289),
        "very_wide": (16.16, 0.662, 0.289),
        "dtu": (12.13, 0.454, 0.437),
    },
    "pixelSplat": {
        "close": (23.98, 0.817, 0.169),
        "medium": (20.31, 0.783, 0.227),
        "wide": (18.46, 0.770, 0.235),
        "very_wide": (15.36, 0.673, 0.329),
        "dtu": (13.33, 0.517, 0.329),
    },
    "MVSplat": {"dtu": (14.03, 0.522, 0.334)},
}
"""PSNR, SSIM and LPIPS, from arXiv 2607.10792."""

PSNR_IN_MASK = {"MAC-Splat": {"very_wide": 19.06}, "Splatt3R": {"very_wide": 13.04}}
"""From the same paper."""

SPLATT3R_BLACKED_OUT = {"close": 19.66, "medium": 19.66, "wide": 19.41, "very_wide": 19.18}
"""PSNR, from arXiv 2408.13912."""


def published(method: str, split: str) -> Metrics:
    """Under the names that metrics.json gives them."""
    metrics: Metrics = dict(zip(IMAGE_METRICS, FULL_IMAGE[method].get(split, ()), strict=False))
    in_mask = PSNR_IN_MASK.get(method, {}).get(split)
    return metrics if in_mask is None else metrics | {"psnr_in_mask": in_mask}
