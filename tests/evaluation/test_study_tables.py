"""A study's tables and figure, from scores that are made up."""

import csv
import io
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from PIL import Image

from macsplat_ns.errors import InputError
from macsplat_ns.evaluation.settings import EvaluationSettings
from macsplat_ns.evaluation.study.grid import GAP, MARGIN, TILE, draw_grid
from macsplat_ns.evaluation.study.jobs import Job, read_study
from macsplat_ns.evaluation.study.tables import as_csv, as_latex, as_markdown, build_tables

ODD = r"=[a]_b & 5% \input{x} <b>|é語"


def scored(run, psnr, seed=0, test=None, splits=("close", "very_wide"), renders=None, target="c"):
    psnr = float(psnr)
    part = {
        "psnr": psnr,
        "ssim": 0.5,
        "lpips": 0.25,
        "psnr_in_mask": psnr + 3,
        "count": 7,
        "failed": int(psnr == 18),
        "resolution": 512,
    }
    metrics = {
        "protocol": {"data_name": test or "rooms", "lpips_network": "alex"},
        "splits": dict.fromkeys(splits, part),
        "examples": {splits[0]: 0},
        "samples": [{"scene": "s", "context": ["a", "b"], "target": target, "psnr": psnr}],
    }
    return Job(run, seed, None, EvaluationSettings(Path(), renders=renders), run, test), metrics


@pytest.fixture(scope="module")
def tables():
    results = [scored("full", 20), scored("full", 22, seed=1), scored("without-mac", 18)]
    results += [scored("full", 15, test="scans", splits=["dtu"]), scored("full", 25, test="re10k", splits=["video"])]
    return build_tables(read_study("paper", None, {}, {}).tables, [*results, scored(ODD, 10, renders=Path("odd"))])


def test_the_papers_tables_hold_the_right_figures_beside_the_published_ones(tables):
    rows = list(csv.DictReader(io.StringIO(as_csv(tables))))
    psnr = {(r["table"], r["method"], r["split"]): (r["mean"], r["std"][:4]) for r in rows if r["metric"] == "psnr"}
    assert psnr["1", "full", "close"] == psnr["4", "full", "close"] == ("21.0", "1.41")
    assert psnr["2", "full", "dtu"] == ("15.0", "") and psnr["2", "MVSplat", "dtu"] == ("14.03", "")
    assert psnr["3", "full", "very_wide"][0] == "24.0" and psnr["3", "MAC-Splat", "very_wide"][0] == "19.06"
    assert psnr["4", "without-mac", "close"][0] == "18.0" and psnr["4", "without MAC", "close"][0] == "19.94"
    assert psnr["5", "full", "video"][0] == "25.0" and ("1", "without-mac", "close") not in psnr
    assert {table for table, method, _ in psnr if method == f"'{ODD}"} == {"1", "3"}
    assert re.search(r"\| full +\| 21\.00 ± 1\.41 +\| 0\.500 ± 0\.000 ", as_markdown(tables))


def test_refused_samples_are_named_under_the_table(tables):
    assert "background: without-mac, Close 1;" in tables[3].note and "Refused" not in tables[0].note


def test_a_name_stays_text(tables):
    assert r"=\[a\]\_b \& 5% \\input{x} \<b\>\|é語" in as_markdown(tables)
    assert r"{=[a]\_b \& 5\% \textbackslash{}input\{x\} <b>|é?} & 10.00 & 0.500 & 0.250 & --" in as_latex(tables)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles(tables, tmp_path):
    (tmp_path / "tables.tex").write_text(as_latex(tables), "utf-8")
    subprocess.run(["pdflatex", "-halt-on-error", "tables.tex"], cwd=tmp_path, stdin=subprocess.DEVNULL, check=True)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("{runs: [a]}", "list of splits"),
        ("{splits: [dtu], runs: [b]}", "Unknown key b"),
        ("{splits: [dtu], published: [MVsplat]}", "Did you mean MVSplat"),
    ],
)
def test_a_mistake_in_a_table_is_refused(tmp_path, table, message):
    (tmp_path / "mine.yaml").write_text(f"runs: {{a: null}}\ntables: {{Mine: {table}}}")
    with pytest.raises(InputError, match=message):
        read_study(str(tmp_path / "mine.yaml"), None, {}, {})


def test_the_grid_has_inputs_each_method_and_the_truth_of_one_sample(tmp_path):
    results = []
    for run, shade, target in (("one", 100, "c"), ("two", 150, "c"), ("elsewhere", 200, "d")):
        (tmp_path / run / "examples").mkdir(parents=True)
        strip = Image.frombytes("L", (4, 1), bytes([10, 20, shade, 30])).resize((32, 8), Image.Resampling.NEAREST)
        strip.save(tmp_path / run / "examples/0000.png")
        results.append((*scored(run, 20, target=target), tmp_path / run))
    grid = draw_grid(results)
    centres = range(MARGIN + TILE // 2, grid.width, TILE + GAP)
    assert [grid.getpixel((x, MARGIN + TILE // 2))[0] for x in centres] == [10, 20, 100, 150, 30]
