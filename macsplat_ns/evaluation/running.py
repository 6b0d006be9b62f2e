"""`mac-splat evaluate`: from settings to metrics.json and report.html."""

import json
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from macsplat_ns.data.readers.files import folder_name
from macsplat_ns.devices import choose_device
from macsplat_ns.errors import InputError, with_short_flags
from macsplat_ns.evaluation import foreign
from macsplat_ns.evaluation.cases import Case, Protocol
from macsplat_ns.evaluation.held_out_photos import ReconstructionScorer, create_held_out_protocol
from macsplat_ns.evaluation.pictures import comparison, error_picture, rendered_depth
from macsplat_ns.evaluation.protocols import choose_protocol
from macsplat_ns.evaluation.report.page import render_report
from macsplat_ns.evaluation.results import AnyScorer, score_protocol
from macsplat_ns.evaluation.scoring import Score, Scorer
from macsplat_ns.evaluation.settings import EvaluationSettings
from macsplat_ns.evaluation.subjects import RunRecord, Subject, choose_subject
from macsplat_ns.evaluation.tables import COLUMNS, markdown_table, split_title
from macsplat_ns.formats.pictures import to_picture
from macsplat_ns.formats.ply import write_ply
from macsplat_ns.formats.writing import Output
from macsplat_ns.network.mac_splat import MacSplat
from macsplat_ns.network.opening import open_network
from macsplat_ns.network.point_clouds import build_point_cloud
from macsplat_ns.network.settings import METHODS
from macsplat_ns.network.weights.trained import newest_checkpoint, run_folder, step_of
from macsplat_ns.objective.settings import OBJECTIVES
from macsplat_ns.objective.total import Objective

METRICS_FILE = "metrics.json"
REPORT_FILE = "report.html"
SPLAT_FOLDER, RENDER_FOLDER, EXAMPLE_FOLDER = "splats", "renders", "examples"
NUMBER = "[0-9][0-9][0-9]*[0-9]"


def evaluate(
    settings: EvaluationSettings,
    output: Path,
    save_ply: bool = False,
    overwrite: bool = False,
    save_samples: Collection[int] = (),
    save_renders: bool = False,
) -> dict[str, Any]:
    """Returns what it writes to metrics.json."""
    if settings.reconstruct and (save_ply or save_samples or save_renders):
        raise InputError(
            "--reconstruct cannot be combined with --save-ply, --save-samples or --save-renders. "
            "To keep a splat, run `mac-splat reconstruct`."
        )
    destination, patterns = Output(output, "evaluate", overwrite), [f"{EXAMPLE_FOLDER}/{NUMBER}.png"]
    if save_ply or save_samples:
        patterns += [f"{SPLAT_FOLDER}/{NUMBER}{end}" for end in (".ply", "-render.png", "-depth.png", "-error.png")]
    destination.check([METRICS_FILE, REPORT_FILE], patterns + [f"{RENDER_FOLDER}/*/color/*.png"] * save_renders)
    run = RunRecord.read(run_folder(settings.load_config)) if settings.load_config else None
    subject = choose_subject(settings, run)
    checkpoint = newest_checkpoint(run_folder(settings.load_config)) if settings.load_config else None
    network = None if settings.renders else open_scored_network(settings)
    protocol = protocol_for(settings, subject, network.settings.context_views if network else 2)
    if unknown := [number for number in save_samples if not 0 <= number < len(protocol.cases)]:
        raise InputError(f"There is no sample {unknown[0]} to save: the {len(protocol.cases)} are numbered from 0.")
    scorer = open_scorer(settings, network, run, protocol)
    # Chosen before any score is known, so that every method shows the same ones.
    example_splits = [] if settings.reconstruct else protocol.splits
    examples = {split.name: split.cases[len(split.cases) // 2] for split in example_splits if split.cases}
    with destination.staged() as new:

        def keep(index: int, case: Case, score: Score) -> None:
            if case in examples.values():
                comparison(score).save(with_folder(new / EXAMPLE_FOLDER / f"{index:04d}.png"))
            if save_renders:
                to_picture(score.rendering.colour).save(with_folder(new / RENDER_FOLDER / foreign.render_name(case)))
            if save_ply or index in save_samples:
                save_sample(score, with_folder(new / SPLAT_FOLDER / f"{index:04d}.ply"))

        results = score_protocol(scorer, protocol, keep)
        places = {case: index for index, case in enumerate(results.metrics)}
        metrics: dict[str, Any] = results.summary()
        metrics["examples"] = {name: places[case] for name, case in examples.items() if case in places}
        metrics["samples"] = results.samples()
        metrics["protocol"] = {
            **names_of(settings, network),
            "checkpoint_step": step_of(checkpoint) if checkpoint else None,
            "data_name": folder_name(settings.data),
        } | metrics["protocol"]
        (new / METRICS_FILE).write_bytes(json.dumps(metrics, indent=1).encode())
        (new / REPORT_FILE).write_bytes(render_report(metrics, results).encode(errors="replace"))
    return metrics


def export_samples(settings: EvaluationSettings, output: Path, overwrite: bool = False) -> tuple[int, list[str]]:
    """Those that `evaluate` would score. Returns their count, and notes on what was left out."""
    destination = Output(output, "export-samples", overwrite)
    destination.check([foreign.INDEX_FILE], [f"{foreign.CHUNK_FOLDER}/*.torch", f"{foreign.CHUNK_FOLDER}/index.json"])
    protocol = protocol_for(settings, choose_subject(settings, None), 2)
    with destination.staged() as new:
        return foreign.write_samples(protocol, settings.image_size or METHODS[settings.method].image_size, new)


def protocol_for(settings: EvaluationSettings, subject: Subject, usual_views: int) -> Protocol:
    if settings.reconstruct:
        return create_held_out_protocol(subject, settings.data, settings.hold_out_every)
    asked = settings.context_views
    protocol = choose_protocol(subject, settings.data, settings.lists, settings.samples_per_scene, asked or usual_views)
    for split in protocol.splits:
        if asked and (other := {len(case.context) for case in split.cases} - {asked}):
            raise InputError(
                f"{split.origin} has samples of {min(other)} context views, and --context-views is {asked}."
            )
    return protocol


def with_folder(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def save_sample(score: Score, ply_path: Path) -> None:
    if score.prediction is not None:
        write_ply(ply_path, score.prediction.gaussians_world())
    pictures = {
        "render": to_picture(score.rendering.colour),
        "depth": rendered_depth(score),
        "error": error_picture(score),
    }
    for name, picture in pictures.items():
        picture.save(ply_path.with_name(f"{ply_path.stem}-{name}.png"))


def given(settings: EvaluationSettings, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(settings, name)) is not None}


def open_scored_network(settings: EvaluationSettings) -> MacSplat:
    if settings.point_cloud:
        with with_short_flags():
            network = build_point_cloud(settings.point_cloud, str(settings.weights) if settings.weights else None)
        network = network.to(choose_device(settings.device)).eval()
    else:
        # Pretrained weights are scored whole, with the DINO that reconstruction does without.
        is_pretrained = not (settings.weights or settings.load_config)
        own = None if settings.reconstruct or not is_pretrained else METHODS[settings.method].semantics
        semantics = settings.semantics or own
        network = open_network(settings.method, settings.weights, settings.load_config, semantics, settings.device)
    network.settings = replace(network.settings, **given(settings, "image_size", "posed", "context_views"))
    network.check_settings()
    if settings.align == "none" and not network.backbone.is_metric:
        method = names_of(settings, network)["method"]
        raise InputError(f"{method} does not predict metres, so it cannot be scored with --align none.")
    return network


def open_scorer(
    settings: EvaluationSettings, network: MacSplat | None, run: RunRecord | None, protocol: Protocol
) -> AnyScorer:
    # Stored weights overrule --method, but a baseline is scored as the method that it is compared with.
    method = network.settings.method if network and not settings.point_cloud else settings.method
    losses = run.objective if run else OBJECTIVES.get(method, OBJECTIVES[settings.method])
    losses = protocol.scored_with(losses, settings.lpips_network)
    with with_short_flags():
        objective = Objective(replace(losses, **given(settings, "lpips_weights", "match_threshold")))
    objective.to(choose_device(settings.device))
    if network is None:
        assert settings.renders is not None
        if not settings.renders.is_dir():
            raise InputError(f"{settings.renders} is not a folder.")
        scorer = foreign.FolderScorer(
            settings.renders, objective, settings.image_size or METHODS[settings.method].image_size
        )
        scorer.require_all(protocol.cases)
        return scorer
    if settings.reconstruct:
        return ReconstructionScorer(network, objective, settings.reconstruct, settings.refine or None)
    align = None if settings.align == "auto" else settings.align
    return Scorer(network, objective, align, settings.refine)


def names_of(settings: EvaluationSettings, network: MacSplat | None) -> dict[str, str]:
    """Of the method and its weights. With no path, because results are shared."""
    if network is None:
        return {"method": folder_name(settings.renders or Path()), "weights": "unknown: it was scored from its files"}
    if settings.load_config:
        weights = f"the run {folder_name(settings.load_config.parent)}"
    else:
        weights = settings.weights.name if settings.weights else network.settings.weights or "those in the package"
    return {
        "method": f"{settings.point_cloud} points" if settings.point_cloud else network.settings.method,
        "weights": weights,
    }


def summary_table(metrics: dict[str, Any]) -> str:
    names = ["psnr", "ssim", "lpips", *(name for name in ("gaussians", "seconds") if name in metrics)]
    parts = metrics["splits"] | ({"all": metrics} if len(metrics["splits"]) > 1 else {})
    rows = [["Split", "Samples", "Failed", *(COLUMNS[name].title for name in names)]]
    for split, part in parts.items():
        cells = (COLUMNS[name].text(part.get(name), part["intervals"].get(name)) for name in names)
        rows.append([split_title(split), str(part["count"]), str(part["failed"]), *cells])
    return markdown_table(rows)
