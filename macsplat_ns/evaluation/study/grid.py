"""A study's figure: a row for each split's example, with the inputs, each method's render and the truth."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from macsplat_ns.evaluation.running import EXAMPLE_FOLDER
from macsplat_ns.evaluation.study.jobs import Job
from macsplat_ns.evaluation.tables import split_title
from macsplat_ns.formats.photos import opened

TILE, GAP, MARGIN, FONT_SIZE = 256, 4, 32, 19
TRUTH = "Ground truth"


@dataclass
class Example:
    title: str
    sample: tuple[str, str, str]
    """Its scene, first context photo and target."""
    inputs: list[Image.Image]
    truth: Image.Image
    renders: dict[str, tuple[Image.Image, float]] = field(default_factory=dict)
    """By run, with their PSNR."""


def find_examples(scored: Sequence[tuple[Job, dict[str, Any], Path]]) -> list[Example]:
    """Of each run's first seed. A run that was scored on other samples than the first run leaves a gap."""
    examples: dict[tuple[str, str], Example] = {}
    for job, metrics, folder in scored:
        for split, index in metrics.get("examples", {}).items():
            if job.seed or not (path := folder / EXAMPLE_FOLDER / f"{index:04d}.png").is_file():
                continue
            with opened(path) as strip:
                side = strip.height
                tiles = [strip.crop((left, 0, left + side, side)) for left in range(0, strip.width, side)]
            *inputs, rendered, truth = (tile.resize((TILE, TILE), Image.Resampling.LANCZOS) for tile in tiles)
            sample = metrics["samples"][index]
            names = sample["scene"], sample["context"][0], sample["target"]
            new = Example(split_title(split), names, inputs, truth)
            example = examples.setdefault((metrics["protocol"]["data_name"], split), new)
            if example.sample == names:
                example.inputs = max(example.inputs, inputs, key=len)
                example.renders[job.run] = rendered, sample["psnr"]
    return list(examples.values())


def draw_grid(scored: Sequence[tuple[Job, dict[str, Any], Path]]) -> Image.Image | None:
    if not (examples := find_examples(scored)):
        return None
    runs = {job.run: job.title for job, *_ in scored if any(job.run in example.renders for example in examples)}
    input_count = max(len(example.inputs) for example in examples)
    titles, step = [*(f"Input {number + 1}" for number in range(input_count)), *runs.values(), TRUTH], TILE + GAP
    grid = Image.new("RGB", (MARGIN + step * len(titles), MARGIN + step * len(examples)), "white")
    pen, font = ImageDraw.Draw(grid), ImageFont.load_default(FONT_SIZE)
    for column, title in enumerate(titles):
        grid.paste(heading(title), (MARGIN + step * column, 0))
    for row, example in enumerate(examples):
        top = MARGIN + step * row
        grid.paste(heading(example.title).rotate(90, expand=True), (0, top))
        for column, tile in [*enumerate(example.inputs), (len(titles) - 1, example.truth)]:
            grid.paste(tile, (MARGIN + step * column, top))
        for column, run in enumerate(runs, input_count):
            if run in example.renders:
                (tile, psnr), left = example.renders[run], MARGIN + step * column
                grid.paste(tile, (left, top))
                corner = left + TILE - 6, top + TILE - 6
                pen.text(corner, f"{psnr:.2f} dB", "white", font, "rs", stroke_width=2, stroke_fill="black")
    return grid


def heading(title: str) -> Image.Image:
    """As wide as a tile, in smaller letters if it must be."""
    title, picture = " ".join(title.split()), Image.new("RGB", (TILE, MARGIN), "white")
    length = ImageFont.load_default(FONT_SIZE).getlength(title)
    font = ImageFont.load_default(max(8, FONT_SIZE * min(1, (TILE - 8) / max(length, 1))))
    ImageDraw.Draw(picture).text((TILE / 2, MARGIN / 2), title, "black", font, "mm")
    return picture
