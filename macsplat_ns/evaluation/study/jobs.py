"""From a study file to its jobs, each with its flags checked."""

import difflib
import hashlib
import json
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import Any, get_args

import tyro
import yaml

from macsplat_ns.data.readers.files import folder_name
from macsplat_ns.errors import InputError
from macsplat_ns.evaluation.published import FULL_IMAGE
from macsplat_ns.evaluation.settings import EvaluationSettings
from macsplat_ns.evaluation.study.yaml_loader import StudyLoader, parse_boolean
from macsplat_ns.network.settings import Method

SHIPPED = Path(__file__).parents[2] / "studies"
SHARED_KEYS = ("seeds", "train", "evaluate")
Flags = dict[str, Any]
"""Values by flag name, without the leading dashes."""

# No viewer, and no scoring on the way, which the study does at the end.
QUIET = {"vis": "tensorboard", "steps-per-eval-image": 0, "steps-per-eval-all-images": 0}
RESERVED = (
    *("data", "pipeline.datamanager.data", "method", "method-name", "machine.seed", "output-dir", "experiment-name"),
    *("timestamp", "relative-model-dir", "load-config", "load-dir", "load-step", "load-checkpoint"),
)
EVALUATE_FLAGS = {field.name.replace("_", "-") for field in fields(EvaluationSettings)} - {"method", "load-config"}
BOOLEAN_EVALUATE_FLAGS = {
    field.name.replace("_", "-") for field in fields(EvaluationSettings) if bool in (field.type, *get_args(field.type))
}
SCORING = "evaluate "  # before the names of an evaluation's settings, where they stand among those of training
REMOVED_EVALUATE_FLAG = "refine-mac-weight"  # older study files and results may name it
OPTIMIZER_VERSION = 2  # a dependency of optimized scores, so that those of an earlier optimizer are not reused

TrainingSettings = Callable[[Method, Flags], dict[str, Any]]
"""Gives every setting of the `ns-train` run with those flags. It comes from the plugin, which alone knows them."""


@dataclass(frozen=True)
class Run:
    name: str
    seeds: int
    shared_train: Flags
    """The flags that all the study's runs have."""
    train: Flags | None
    """Its own, where `{times: x}` multiplies what the value would otherwise be. None if it does not train."""
    evaluate: Flags
    title: str
    only: Method | None = None
    """The one method that it is run for."""


@dataclass(frozen=True)
class TablePlan:
    caption: str
    splits: Sequence[str]
    runs: Sequence[str]
    published: Sequence[str] = ()
    in_mask: bool = False
    other_methods: bool = True
    """Whether the runs that score a folder of renders are added to `runs`."""


@dataclass(frozen=True)
class Study:
    runs: list[Run]
    tables: list[TablePlan]


def read_study(name: str, seeds: int | None, train: Flags, evaluate: Flags, renders: Sequence[str] = ()) -> Study:
    """`train` and `evaluate` overrule the file's flags for all runs, and yield to each run's own.

    Each of the `renders`, NAME=FOLDER, adds a run that scores another method.
    """
    shipped = {path.stem: path for path in sorted(SHIPPED.glob("*.yaml"))}
    if not (path := shipped.get(name, Path(name))).is_file():
        raise InputError(f"{name} is neither a file nor one of the package's studies: {', '.join(shipped)}.")
    try:
        study = mapping(yaml.load(path.read_bytes(), StudyLoader), str(path), ("runs", "tables", *SHARED_KEYS))
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from error
    train, evaluate = (
        flags(study.get(key), f"{key} in {path}") | given for key, given in (("train", train), ("evaluate", evaluate))
    )
    runs, listed = [], mapping(study.get("runs"), f"runs in {path}")
    for word in renders:
        key, _, folder = word.partition("=")
        if not (key and folder) or key in listed:
            raise InputError(f"Write each of the --renders as NAME=FOLDER with a name of its own, not as {word}.")
        listed[key] = {"train": False, "evaluate": {"renders": folder}}
    for key, content in listed.items():
        run = mapping(content, where := f"the run {key} in {path}", (*SHARED_KEYS, "title", "only"))
        if run.get("only") not in (None, *get_args(Method)):
            raise InputError(f"The key only of {where} must be {' or '.join(get_args(Method))}.")
        count = run.get("seeds", study.get("seeds", 1)) if seeds is None else seeds
        if not str(count).isdecimal() or int(count) < 1:
            source = f"The seeds of {where}" if seeds is None else "--seeds"
            raise InputError(f"{source} must be a count from 1 up, not {count}.")
        own = None if parse_boolean(run.get("train")) is False else flags(run.get("train"), f"train of {where}")
        scoring = evaluate | flags(run.get("evaluate"), f"evaluate of {where}")
        title = run.get("title") or key
        if not isinstance(title, str):
            raise InputError(f"The title of {where} must be text, not {title!r}. Put it in quotes.")
        runs.append(Run(key, 1 if own is None else int(count), train, own, scoring, title, run.get("only")))
    if not runs:
        raise InputError(f"{path} has no runs.")
    tables = mapping(study.get("tables"), f"tables in {path}")
    return Study(runs, [table_plan(key, table, runs, f"the table {key} in {path}") for key, table in tables.items()])


def table_plan(caption: str, content: Any, runs: Sequence[Run], where: str) -> TablePlan:
    table = mapping(content, where, ("splits", "runs", "published", "in-mask", "other-methods"))
    names = [run.name for run in runs]
    lists = {"splits": [], "runs": names, "published": []}
    for key, default in lists.items():
        if not isinstance(found := table.get(key, default), list) or (key == "splits" and not found):
            raise InputError(f"Expected a list of {key} for {where}.")
        lists[key] = [str(item) for item in found]
    refuse_unknown(lists["runs"], names, f"the runs of {where}")
    refuse_unknown(lists["published"], FULL_IMAGE, f"the published rows of {where}")

    def read_boolean(key: str, default: bool) -> bool:
        if (value := parse_boolean(table.get(key, default))) is None:
            raise InputError(f"The key {key} of {where} must be true or false, not {table[key]!r}.")
        return value

    in_mask = read_boolean("in-mask", False)
    return TablePlan(caption, **lists, in_mask=in_mask, other_methods=read_boolean("other-methods", True))


def mapping(content: Any, where: str, known: Collection[str] | None = None) -> dict[Any, Any]:
    """Validate a mapping. If its keys are `known`, drop those with an empty value, so that their defaults apply."""
    if not isinstance(content := {} if content is None else content, dict):
        raise InputError(f"Expected keys with values for {where}, not {content!r}.")
    if known is None:
        return content
    refuse_unknown(content, known, where)
    return {key: value for key, value in content.items() if value is not None}


def refuse_unknown(keys: Collection[Any], known: Collection[str], where: str) -> None:
    for key in keys:
        if key not in known:
            endings = [name for name in known if name.endswith(f".{key}")]
            close = endings or difflib.get_close_matches(str(key), known, 1)
            hint = f"Did you mean {close[0]}?" if close else f"It takes {', '.join(sorted(known)[:20])}."
            raise InputError(f"Unknown key {key} for {where}. {hint}")


def flags(content: Any, where: str) -> Flags:
    return {str(flag).lstrip("-").replace("_", "-"): value for flag, value in mapping(content, where).items()}


def flags_from_words(words: Sequence[str]) -> Flags:
    if bare := [word for word in words if "=" not in word]:
        raise InputError(f"Write each flag as FLAG=VALUE, not as {bare[0]}.")
    return flags(dict(word.split("=", 1) for word in words), "the command")


def parse_boolean_flags(given: Flags, boolean_flags: Collection[str]) -> Flags:
    """Convert YAML's spellings of a boolean, such as `off`, for the flags in `boolean_flags` only."""
    parsed = {flag: parse_boolean(value) for flag, value in given.items() if flag in boolean_flags}
    return given | {flag: value for flag, value in parsed.items() if value is not None}


def flag_words(given: Flags) -> list[str]:
    spelling = {"true": "True", "false": "False"}
    return [f"--{flag}={spelling.get(str(value), value)}" for flag, value in given.items()]


def parse_flags[T](default: T, given: Flags, command: str, known: Collection[str]) -> T:
    """The dataclass with those flags applied, as that command would apply them."""
    refuse_unknown(given, known, command)
    options = tyro.conf.SuppressFixed, tyro.conf.FlagConversionOff
    try:
        return tyro.cli(type(default), default=default, args=flag_words(given), prog=command, config=options)
    except SystemExit:  # tyro has said what is wrong
        raise InputError(f"{command} does not accept {' '.join(flag_words(given))}.") from None


def flattened(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """A config's settings, by their flags' names."""
    if is_dataclass(value) or isinstance(value, dict):
        for key, part in (value if isinstance(value, dict) else vars(value)).items():
            if not key.startswith("_"):
                yield from flattened(part, f"{name}.{key.replace('_', '-')}")
    else:
        yield name.removeprefix("."), value


@dataclass(frozen=True)
class Training:
    flags: Flags
    settings: dict[str, Any]
    """Defaults included."""
    defaults: dict[str, Any]


@dataclass(frozen=True)
class Job:
    run: str
    seed: int
    training: Training | None
    evaluation: EvaluationSettings
    title: str
    test: str | None = None
    """The name of the further data set that it is scored on."""
    wandb_project: str | None = None

    @property
    def name(self) -> str:
        return self.run if self.test is None else f"{self.run} on {self.test}"

    @property
    def label(self) -> str:
        return f"{self.name}, seed {self.seed}"

    @property
    def settings(self) -> dict[str, Any]:
        """As plain data."""
        return plain_settings(self.training.settings if self.training else {}, self.evaluation)

    @property
    def chosen(self) -> list[str]:
        """The names of the settings that are not at their defaults."""
        usual = EvaluationSettings(self.evaluation.data)
        defaults = plain_settings(self.training.defaults if self.training else {}, usual)
        return [name for name, value in self.settings.items() if value != defaults.get(name)]


def plain_settings(training: dict[str, Any], evaluation: EvaluationSettings) -> dict[str, Any]:
    scoring = {SCORING + name.replace("_", "-"): value for name, value in asdict(evaluation).items()}
    if evaluation.refine or evaluation.reconstruct:
        scoring[f"{SCORING}optimizer-version"] = OPTIMIZER_VERSION
    return json.loads(json.dumps(training | scoring, default=str))


def digest(settings: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode()).hexdigest()[:12]


def plan_jobs(
    study: Study, method: Method, data: Path, settings_of: TrainingSettings, tests: Sequence[Path] = ()
) -> list[Job]:
    """Every flag is checked before anything runs. First seeds come first, so that a stopped study is a whole one."""
    if missing := [path for path in (data, *tests) if not path.exists()]:
        raise InputError(f"{missing[0]} does not exist.")
    data, defaults, jobs = data.resolve(), settings_of(method, {}), []
    further = {folder_name(path): path.absolute() for path in tests}
    if len({folder_name(data), *further}) <= len(tests):
        raise InputError("Tables tell data sets apart by name, so --data and each --test need different names.")
    if not (runs := [run for run in study.runs if run.only in (None, method)]):
        raise InputError(f"The study has no run for {method}.")
    boolean_flags = {flag for flag, value in defaults.items() if isinstance(value, bool)}
    for run in runs:
        if reserved := [flag for flag in run.shared_train | (run.train or {}) if flag in RESERVED]:
            raise InputError(f"A study sets ns-train's {reserved[0]} itself. Take it out of the run {run.name}.")
        flags = QUIET | parse_boolean_flags(run.shared_train, boolean_flags)
        base = settings_of(method, flags)
        run_flags = parse_boolean_flags(run.train or {}, boolean_flags)
        flags |= {flag: multiplied(flag, value, base) for flag, value in run_flags.items()}
        settings, evaluation = settings_of(method, flags), evaluation_of(run, method, data)
        scorings: dict[str | None, EvaluationSettings] = {None: evaluation}
        if "data" not in run.evaluate:
            scorings |= {
                name: replace(evaluation, data=path, scenes="auto", lists=None) for name, path in further.items()
            }
        project = settings["project-name"] if "wandb" in settings["vis"] else None
        for seed in range(run.seeds):
            own = {"data": data, "machine.seed": seed}
            training = None if run.train is None else Training(flags | own, settings | own, defaults)
            jobs += [Job(run.name, seed, training, each, run.title, test, project) for test, each in scorings.items()]
    return sorted(jobs, key=lambda job: job.seed)


def multiplied(flag: str, value: Any, base: dict[str, Any]) -> Any:
    match value, base.get(flag):
        case {"times": str() as factor}, int() | float() as usual if len(value) == 1:
            with suppress(ValueError):  # parse_flags reports a factor that is not a number
                return type(usual)(float(factor) * usual)
    return value


def evaluation_of(run: Run, method: Method, data: Path) -> EvaluationSettings:
    """A run that does not train gets the network, and the samples, of those that do."""
    inherited = {
        name: value
        for flag, value in run.shared_train.items()
        if run.train is None and flag.startswith("pipeline.model.") and (name := flag.split(".")[-1]) in EVALUATE_FLAGS
    }
    if "point-cloud" in run.evaluate or "renders" in run.evaluate:
        if run.train is not None:
            raise InputError(f"The run {run.name} scores another method, so it needs train: false.")
        if run.evaluate.get("point-cloud") != "mast3r":  # the weights that the others start from hold MASt3R's
            inherited.pop("weights", None)
    default = EvaluationSettings(data, method, scenes="auto" if "data" in run.evaluate else "held-out")
    given = parse_boolean_flags(inherited | run.evaluate, BOOLEAN_EVALUATE_FLAGS)
    if REMOVED_EVALUATE_FLAG in given:
        del given[REMOVED_EVALUATE_FLAG]
        message = "The run %s sets %s, which is ignored: the optimizer has no MAC loss."
        logging.getLogger(__name__).warning(message, run.name, REMOVED_EVALUATE_FLAG)
    settings = parse_flags(default, given, "mac-splat evaluate", EVALUATE_FLAGS)
    paths = {name: value.resolve() for name, value in asdict(settings).items() if isinstance(value, Path)}
    if missing := [path for path in paths.values() if not path.exists()]:
        raise InputError(f"{missing[0]}, which the run {run.name} needs, does not exist.")
    return replace(settings, **paths)
