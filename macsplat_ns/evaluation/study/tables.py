"""A study's tables by split, beside the published rows, as Markdown, CSV and LaTeX."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from macsplat_ns.evaluation.published import IMAGE_METRICS, published
from macsplat_ns.evaluation.study.jobs import Job, TablePlan
from macsplat_ns.evaluation.tables import COLUMNS, markdown_table, split_title

Scored = Sequence[tuple[Job, dict[str, Any]]]
"""Jobs with their metrics."""

LATEX_ESCAPES = {letter: "\\" + letter for letter in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
}
LATEX_PREAMBLE = r"""\documentclass{article}
\usepackage[T1]{fontenc}
\usepackage[margin=2cm]{geometry}
\usepackage{booktabs,graphicx}
\begin{document}
"""


@dataclass(frozen=True)
class Row:
    title: str
    is_published: bool
    values: dict[tuple[str, str], list[float]]
    """By split and metric, one for each seed."""

    def cell(self, split: str, metric: str) -> tuple[float | None, float | None]:
        """The mean and the standard deviation."""
        values = self.values.get((split, metric), [])
        return fmean(values) if values else None, stdev(values) if len(values) > 1 else None


@dataclass(frozen=True)
class Table:
    caption: str
    note: str
    splits: Sequence[str]
    rows: list[Row]

    @property
    def columns(self) -> list[tuple[str, str]]:
        return [(split, metric) for split in self.splits for metric in IMAGE_METRICS]


def build_tables(plans: Sequence[TablePlan], scored: Scored) -> list[Table]:
    """Those that were planned, and one for each data set that none of those shows."""
    by_data: dict[str, list[tuple[Job, dict[str, Any]]]] = defaultdict(list)
    for job, metrics in sorted(scored, key=lambda each: each[0].test is not None):
        by_data[metrics["protocol"]["data_name"]].append((job, metrics))
    splits = {
        name: list({split: 0 for _, each in part for split in each.get("splits", ())}) for name, part in by_data.items()
    }
    tables, shown = [], set()
    for plan in plans:
        name = next((name for name in by_data if set(splits[name]) & set(plan.splits)), None)
        tables.append(build_table(plan, [] if name is None else by_data[name]))
        shown.add(name)
    for name, part in by_data.items():
        if name not in shown and splits[name]:
            tables.append(build_table(TablePlan(name, splits[name], [job.run for job, _ in part]), part))
    return tables


def build_table(plan: TablePlan, scored: Scored) -> Table:
    """From the scores on one data set."""
    mode, rows = "_in_mask" if plan.in_mask else "", []
    others = [job.run for job, _ in scored if job.evaluation.renders and plan.other_methods]
    names = list(dict.fromkeys([*others, *plan.runs]))
    scored = [(job, metrics) for job, metrics in scored if job.run in names]

    def add_row(title: str, is_published: bool, seeds: list[dict[str, Any]]) -> None:
        values = {
            (split, metric): found
            for split in plan.splits
            for metric in IMAGE_METRICS
            if (found := [each[split][metric + mode] for each in seeds if metric + mode in each.get(split, ())])
        }
        if values:
            rows.append(Row(title, is_published, values))

    for name in names:
        if own := [(job, metrics) for job, metrics in scored if job.run == name]:
            add_row(own[0][0].title, False, [metrics["splits"] for _, metrics in own])
    notes = [describe(plan, [metrics for _, metrics in scored]) if rows else "Nothing was measured on these splits."]
    failed = [
        f"{job.title}, {split_title(split)} {part['failed']}"
        for job, metrics in scored
        for split, part in metrics["splits"].items()
        if job.seed == 0 and split in plan.splits and part["failed"]
    ]
    if failed:
        notes.append(f"Refused, and scored as the plain background: {'; '.join(failed)}.")
    for name in plan.published:
        add_row(name, True, [{split: published(name, split) for split in plan.splits}])
    if any(row.is_published for row in rows):
        notes.append("Published rows are from arXiv 2607.10792, on its own data and samples.")
    return Table(plan.caption, " ".join(notes), plan.splits, rows)


def describe(plan: TablePlan, results: Sequence[dict[str, Any]]) -> str:
    parts = [each["splits"][split] for each in results for split in plan.splits if split in each["splits"]]

    def any_of(key: str, holders: Sequence[dict[str, Any]]) -> str:
        return " or ".join(dict.fromkeys(str(holder[key]) for holder in holders))

    protocols = [each["protocol"] for each in results]
    counts = [
        f"{split_title(split)} {any_of('count', found)}"
        for split in plan.splits
        if (found := [each["splits"][split] for each in results if split in each["splits"]])
    ]
    missing = max(protocol.get("missing_scenes", 0) for protocol in protocols)
    return (
        f"Measured on {any_of('data_name', protocols)} at {any_of('resolution', parts)} px, "
        f"{'inside the visibility mask' if plan.in_mask else 'over the full image'}, with LPIPS by "
        f"{any_of('lpips_network', protocols)}. Samples: {', '.join(counts)}. "
        + (f"{missing} listed scenes are missing. " if missing else "")
        + "Mean ± standard deviation over seeds."
    )


def as_markdown(tables: Sequence[Table]) -> str:
    def text(words: str) -> str:
        return re.sub(r"([\\`*_<>\[\]&#~$])", r"\\\1", " ".join(words.split()))

    parts = []
    for number, table in enumerate(tables, 1):
        lines = [["Method", *(text(f"{split_title(split)} {COLUMNS[name].title}") for split, name in table.columns)]]
        for row in table.rows:
            cells = (COLUMNS[name].text(*row.cell(split, name)) for split, name in table.columns)
            lines.append([text(row.title) + (" (published)" if row.is_published else ""), *cells])
        parts.append(f"## Table {number}: {text(table.caption)}\n\n{markdown_table(lines)}\n\n{text(table.note)}\n")
    return "\n".join(parts)


def as_csv(tables: Sequence[Table]) -> str:
    """One line for each figure, unrounded."""

    def text(words: str) -> str:
        return "'" + words if words.lstrip().startswith(tuple("=+-@")) else words  # or a spreadsheet would run it

    writer = csv.writer(file := io.StringIO(), lineterminator="\n")
    writer.writerow(["table", "caption", "method", "source", "split", "metric", "mean", "std", "seeds"])
    for number, table in enumerate(tables, 1):
        for row in table.rows:
            start = [number, text(table.caption), text(row.title), "published" if row.is_published else "measured"]
            for (split, name), values in row.values.items():
                writer.writerow(
                    [*start, text(split), name, *row.cell(split, name), "" if row.is_published else len(values)]
                )
    return file.getvalue()


def as_latex(tables: Sequence[Table]) -> str:
    """A whole document, from which each table can be copied."""
    return LATEX_PREAMBLE + "".join(map(latex_table, tables)) + "\\end{document}\n"


def latex_text(words: str) -> str:
    """In braces, so that a leading bracket is no option. pdfLaTeX stops at most letters beyond Latin-1."""
    letters = (letter if letter.isprintable() and ord(letter) < 256 else "?" for letter in " ".join(words.split()))
    return "{" + "".join(LATEX_ESCAPES.get(letter, letter) for letter in letters) + "}"


def latex_table(table: Table) -> str:
    def cell(row: Row, split: str, name: str) -> str:
        mean, spread = row.cell(split, name)
        number = COLUMNS[name].number
        return (
            "--"
            if mean is None
            else number(mean) + ("" if spread is None else rf"{{\scriptsize$\pm${number(spread)}}}")
        )

    def line(*cells: str) -> str:
        return " & ".join(cells) + r" \\"

    arrows = {"psnr": r"$\uparrow$", "ssim": r"$\uparrow$", "lpips": r"$\downarrow$"}
    lines = [
        r"\begin{table*}[tp]",
        r"\centering",
        rf"\caption{latex_text(f'{table.caption}. {table.note}')}",
        r"\medskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'c' * len(table.columns)}}}",
        r"\toprule",
        line("", *(rf"\multicolumn{{3}}{{c}}{latex_text(split_title(split))}" for split in table.splits)),
        "".join(rf"\cmidrule(lr){{{3 * place + 2}-{3 * place + 4}}}" for place in range(len(table.splits))),
        line("Method", *(COLUMNS[name].title + arrows[name] for _, name in table.columns)),
    ]
    for is_published in (False, True):
        if rows := [row for row in table.rows if row.is_published == is_published]:
            lines.append(r"\midrule")
        for row in rows:
            title = latex_text(row.title + (" (published)" if is_published else ""))
            lines.append(line(title, *(cell(row, *column) for column in table.columns)))
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}", r"\end{table*}", "", ""])
