"""Metrics as tables: how they are headed and printed, and the comparison of a study's runs."""

from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

COMPARED_METRICS = ("psnr", "lpips", "depth_error", "cross_view_distance", "match_precision")


@dataclass(frozen=True)
class Column:
    title: str
    digits: int
    unit: str = ""

    def number(self, value: float) -> str:
        return f"{value * (100 if self.unit == '%' else 1):,.{self.digits}f}"

    def text(self, value: float | None, spread: float | None = None) -> str:
        if value is None:
            return "-"
        return self.number(value) + self.unit + ("" if spread is None else f" ± {self.number(spread)}")


COLUMNS = {
    "psnr": Column("PSNR", 2),
    "ssim": Column("SSIM", 3),
    "lpips": Column("LPIPS", 3),
    "gaussians": Column("Gaussians", 0),
    "seconds": Column("Seconds", 1),
    "depth_error": Column("Depth error", 2, "%"),
    "cross_view_distance": Column("Cross-view distance", 2, "%"),
    "rotation_error": Column("Rotation error", 2, "°"),
    "direction_error": Column("Direction error", 2, "°"),
    "matches": Column("Matches", 0),
    "match_precision": Column("Match precision", 1, "%"),
    "unfused_matches": Column("Unfused matches", 0),
    "unfused_match_precision": Column("Unfused precision", 1, "%"),
}


def split_title(name: str) -> str:
    return "DTU" if name == "dtu" else name.replace("_", " ").capitalize()


def markdown_table(rows: list[list[str]]) -> str:
    """Padded, so that it reads in a terminal too. The first row is the heading."""
    rows = [[cell.replace("|", r"\|") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def comparison_table(results: dict[str, list[dict[str, Any]]]) -> str:
    """From each run's metrics, one for each seed."""
    rows = [["Run", "Seeds", "Samples", *(COLUMNS[name].title for name in COMPARED_METRICS)]]
    for run, seeds in results.items():
        failed = sum(metrics["failed"] for metrics in seeds) / len(seeds)
        samples = f"{seeds[0]['count']}" + (f" ({failed:.3g} failed)" if failed else "")
        if missing := seeds[0]["protocol"].get("missing_scenes"):  # version 0.1 did not count them
            samples += f" ({missing} of {seeds[0]['protocol']['listed_scenes']} scenes missing)"
        rows.append([run, str(len(seeds)), samples, *(cell(name, seeds) for name in COMPARED_METRICS)])

    def all_of(key: str) -> str:
        return " or ".join(dict.fromkeys(each["protocol"][key] for seeds in results.values() for each in seeds))

    return (
        f"{markdown_table(rows)}\n\n{all_of('method')} on {all_of('data_name')}, {all_of('scored')}. "
        f"Mean ± standard deviation over seeds. PSNR and LPIPS ({all_of('lpips_network')}) are over the full image."
    )


def cell(name: str, seeds: list[dict[str, Any]]) -> str:
    values = [metrics[name] for metrics in seeds if name in metrics]
    return COLUMNS[name].text(fmean(values) if values else None, stdev(values) if len(values) > 1 else None)
