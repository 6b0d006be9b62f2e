"""YAML scalars in study files keep their text, and become booleans or numbers only where one is expected."""

from pathlib import Path

import pytest

from macsplat_ns.errors import InputError
from macsplat_ns.evaluation.study.jobs import plan_jobs, read_study
from macsplat_ns.plugin.methods import training_settings

NAMES = ["off", "no", "0.10", "0.1", "010", "1_000", "1:30", "null", "2026-01-05"]


@pytest.fixture
def parse_study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def parse_text(text):
        Path("study.yaml").write_text(text)
        return read_study("study.yaml", None, {}, {})

    return parse_text


def test_names_titles_and_captions_are_read_as_written(parse_study):
    runs = "".join(f"  {name}:\n" for name in NAMES)
    tables = f"tables:\n  1.50:\n    splits: [0.30]\n    runs: [{', '.join(NAMES)}]\n"
    study = parse_study(f"runs:\n{runs}  last: {{title: 0.50}}\n{tables}")
    assert [run.name for run in study.runs] == [*NAMES, "last"]
    assert [run.title for run in study.runs] == [*NAMES, "0.50"]
    assert (study.tables[0].caption, study.tables[0].splits, study.tables[0].runs) == ("1.50", ["0.30"], NAMES)


def test_a_key_without_a_value_has_its_default(parse_study):
    study = parse_study("runs:\n  a:\n    title:\ntables:\n  t:\n    splits: [wide]\n    other-methods:\n")
    assert study.runs[0].title == "a"
    assert study.tables[0].other_methods is True


def test_flags_are_converted_by_the_type_of_their_setting(parse_study):
    Path("2026_01_05").mkdir()
    study = parse_study(
        "train: {project-name: off, pipeline.model.network.fusion: off, max-num-iterations: 010}\n"
        "runs:\n"
        "  a: {train: {pipeline.model.objective.mac-weight: {times: 1e-1}}, evaluate: {posed: no}}\n"
        "  b: {train: no, evaluate: {renders: 2026_01_05}}\n"
    )
    trained, untrained = plan_jobs(study, "mac-splat", Path(), training_settings)
    assert trained.settings["project-name"] == "off"
    assert trained.settings["pipeline.model.network.fusion"] is False
    assert trained.settings["max-num-iterations"] == 10
    assert trained.settings["pipeline.model.objective.mac-weight"] == pytest.approx(0.025)
    assert trained.evaluation.posed is False
    assert untrained.training is None
    assert untrained.evaluation.renders.name == "2026_01_05"


def test_a_table_option_that_is_not_a_boolean_is_refused(parse_study):
    with pytest.raises(InputError, match=r"in-mask of the table t in study\.yaml must be true or false"):
        parse_study("runs: {a: }\ntables: {t: {splits: [wide], in-mask: flase}}")
