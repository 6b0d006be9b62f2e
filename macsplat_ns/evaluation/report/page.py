"""The page, from the contents of metrics.json and the pictures of three samples."""

from pathlib import Path
from typing import Any

import jinja2

from macsplat_ns.evaluation import published
from macsplat_ns.evaluation.cases import by_context
from macsplat_ns.evaluation.pictures import BRIGHTEST_ERROR, draw_matches, error_picture, rendered_depth
from macsplat_ns.evaluation.report import chart
from macsplat_ns.evaluation.results import Results
from macsplat_ns.evaluation.scoring import Score
from macsplat_ns.evaluation.tables import COLUMNS, split_title
from macsplat_ns.formats.pictures import data_address, to_picture


def render_report(metrics: dict[str, Any], results: Results) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["split_title"] = split_title
    return environment.get_template("report.html").render(
        metrics=metrics,
        columns=COLUMNS,
        paper=published,
        chart=None if "reconstruct" in metrics["protocol"] else chart.lay_out(metrics["samples"]),
        gallery=gallery(metrics["samples"], results),
        brightest_error=BRIGHTEST_ERROR,
    )


def gallery(samples: list[dict[str, Any]], results: Results) -> list[tuple[str, dict[str, Any], dict[str, str]]]:
    """The three are predicted again, which costs less than keeping every sample's pictures."""
    cases, titles = list(results.metrics), pick([sample["psnr"] for sample in samples])
    scorer, scores = results.scorer, {}
    for group in by_context(cases[index] for index in titles):
        scores.update(zip(group, scorer.score_cases(group), strict=True))
    return [(title, samples[index], pictures(scores[cases[index]])) for index, title in titles.items()]


def pick(psnrs: list[float]) -> dict[int, str]:
    """Titles by index, best first. Among an even number, no sample is the median."""
    ranked, middle = sorted(range(len(psnrs)), key=lambda index: -psnrs[index]), (len(psnrs) - 1) // 2
    title = "Median" if len(psnrs) % 2 else f"Rank {middle + 1} of {len(psnrs)}"
    titles = {0: "Best"} | ({middle: title} if middle else {})
    titles.setdefault(len(psnrs) - 1, "Worst")
    return {ranked[rank]: title for rank, title in titles.items()}


def pictures(score: Score) -> dict[str, str]:
    images = {f"input {number}": to_picture(view.image) for number, view in enumerate(score.context, 1)}
    images |= {
        "render": to_picture(score.rendering.colour),
        "photo": to_picture(score.target.image),
        "depth": rendered_depth(score),
        "error": error_picture(score),
    }
    if score.matches is not None:
        images["matches"] = draw_matches(score.context, score.matches)
    return {name: data_address(image) for name, image in images.items()}
