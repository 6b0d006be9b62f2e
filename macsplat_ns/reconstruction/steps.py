"""`reconstruct`: from what a user gives to a splat in the frame and units that they expect."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from macsplat_ns.devices import choose_device
from macsplat_ns.errors import InputError
from macsplat_ns.geometry.cameras import Camera
from macsplat_ns.geometry.cameras import baseline as distance
from macsplat_ns.geometry.transforms import Similarity
from macsplat_ns.network.mac_splat import MacSplat
from macsplat_ns.network.opening import PathLike, open_network
from macsplat_ns.network.settings import Method
from macsplat_ns.progress import progress_bars, stage
from macsplat_ns.reconstruction.cameras import find_cameras
from macsplat_ns.reconstruction.capture import Photo, Scratch, read_photos, without_duplicates
from macsplat_ns.reconstruction.feed_forward import predict_feed_forward
from macsplat_ns.reconstruction.given_depth import align_given_depth
from macsplat_ns.reconstruction.levelling import find_down, level_frame, metres_per_unit
from macsplat_ns.reconstruction.names import Quality
from macsplat_ns.reconstruction.network_prior import NetworkPrior
from macsplat_ns.reconstruction.options import create_options
from macsplat_ns.reconstruction.pipeline import reconstruct_gaussians
from macsplat_ns.reconstruction.result import OptimizationInterrupted, Reconstruction, ScaleSource
from macsplat_ns.reconstruction.sources import Intrinsics, Photos, find_sources, read_camera_units
from macsplat_ns.reconstruction.subject import Subject, carved, find_subject
from macsplat_ns.sfm.graph import SparseModel, Units
from macsplat_ns.threads import without_blas_threads

MIN_BASELINE, MAX_BASELINE = 0.01, 1_000_000  # splat renderers draw nothing nearer than 0.01

log = logging.getLogger(__name__)


def reconstruct(
    photos: Photos,
    method: Method | None = None,
    *,
    quality: Quality = "normal",
    refine: int | None = None,
    max_gaussians: int | None = None,
    cameras: PathLike | Sequence[Camera] | None = None,
    intrinsics: Intrinsics | None = None,
    baseline: float | int | None = None,
    weights: PathLike | None = None,
    load_config: PathLike | None = None,
    semantics: PathLike | None = None,
    device: torch.device | str = "auto",
    model: MacSplat | None = None,
) -> Reconstruction:
    """Turn 2 to 500 photos, or a video, into a Gaussian splat. What the caller can mend raises InputError.

    `photos` is a folder, or a list of paths, PIL images or (height, width, channels) arrays. A `model` from
    `open_network` takes the place of `method`, the weights and `device`. The rest are the command's flags.
    """
    options = create_options(quality, refine, max_gaussians)
    _check_baseline(baseline)
    device = device if model else choose_device(device)
    sources, unlisted = find_sources(photos, cameras, intrinsics)
    is_posed = sources[0].frame is not None
    scratch = Scratch()
    with progress_bars() as progress, torch.no_grad(), without_blas_threads():
        given, duplicates = without_duplicates(read_photos(sources, options.max_pixels, scratch.path, progress))
        with stage("Loading the network"):
            prior = NetworkPrior(model or open_network(method, weights, load_config, semantics, device))
        subject = find_subject(given, scratch.path, progress)
        with stage("Placing the cameras"):
            placed, graph, subject = _place(given, subject, is_posed, prior, options.max_pixels)
            placed, has_metric_depth = align_given_depth(placed, graph)
        if subject and subject.backdrop != "cut out":
            log.warning("The photos go round a subject before a %s backdrop, which is left out.", subject.backdrop)
        unplaced = unlisted | duplicates | {given[index].name: reason for index, reason in graph.unplaced.items()}
        for name, reason in unplaced.items():
            log.warning("%s was left out: %s.", name, reason.rstrip("."))
        if baseline is not None and not ({0, 1} <= placed.keys() and given[1].name == sources[1].name):
            raise InputError("--baseline is between the first two photos, and one of them could not be placed.")
        if refine == 0:
            fit = predict_feed_forward(placed, graph, prior, options)
        else:
            fit = reconstruct_gaussians(placed, graph, prior, options, is_posed, is_isolated=subject is not None)

    gaussians = fit.gaussians
    background = fit.background
    photos_used = subject.close_ups if subject else given
    cameras_used = {index: photos_used[index].frame.camera for index in placed} if is_posed else fit.cameras
    frames = tuple(replace(placed[index].frame, camera=cameras_used[index]) for index in placed)
    if subject:
        gaussians, background = carved(gaussians, frames), subject.backdrop_colour
        frames = tuple(map(subject.whole_frame, placed, frames))
    if not len(gaussians.means):
        raise InputError("Nothing is left of the photos: they are transparent or masked all over.")
    for concern in fit.report.list_warnings(photo.name for photo in placed.values()):
        log.warning("%s", concern)
    camera_units = read_camera_units(photos, cameras) if is_posed else graph.units
    units, scale_source = _resolve_units(camera_units, is_posed, has_metric_depth)
    scene = Reconstruction(
        gaussians=gaussians,
        frames=tuple(replace(frame, depth_path=None) for frame in frames),
        unplaced=unplaced,
        units=units,
        scale_source=scale_source,
        background=background,
        report=fit.report,
        scratch=scratch,
        is_isolated=subject is not None,
    )
    if not is_posed:
        scene = scene.apply_transform(level_frame(scene.cameras[0], find_down([*placed.values()], subject is not None)))
        if scale := metres_per_unit(scene.cameras, [photo.geotags.place for photo in placed.values()]):
            scaling = Similarity(torch.eye(3), torch.zeros(3), scale)
            scene = replace(scene.apply_transform(scaling), units="metres", scale_source="gps")
    if baseline is not None:
        scaling = Similarity(torch.eye(3), torch.zeros(3), baseline / distance(*scene.cameras[:2]))
        scene = replace(scene.apply_transform(scaling), units="given", scale_source="baseline")
    if fit.is_interrupted:
        raise OptimizationInterrupted(scene)
    return scene


def _place(
    photos: Sequence[Photo], subject: Subject | None, is_posed: bool, prior: NetworkPrior, pixels: int
) -> tuple[dict[int, Photo], SparseModel, Subject | None]:
    """By the subject alone, if the cameras then bear it out."""
    if subject:
        with suppress(InputError):
            placed, graph = find_cameras(subject.close_ups, is_posed, prior, pixels)
            if subject.is_circled_by(graph.cameras.values()):
                return placed, graph, subject
        prior.pairs.clear()
    return *find_cameras(photos, is_posed, prior, pixels), None


def _resolve_units(camera_units: Units, is_posed: bool, has_metric_depth: bool) -> tuple[Units, ScaleSource | None]:
    """Return the scene's units and their source, before GPS or `baseline` rescales it."""
    if has_metric_depth:
        return "metres", "depth"
    if camera_units == "arbitrary":
        return camera_units, None
    return camera_units, "cameras" if is_posed else "network"


def _check_baseline(baseline: float | int | None) -> None:
    if baseline is not None and not MIN_BASELINE <= baseline <= MAX_BASELINE:
        raise InputError(
            f"--baseline takes the distance between the first two cameras, not {baseline}. "
            f"Give it in a unit that puts it between {MIN_BASELINE} and {MAX_BASELINE:,}."
        )
