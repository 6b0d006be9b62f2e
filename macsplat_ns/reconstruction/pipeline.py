"""From registered photos to optimized Gaussians. The stages are the same for every method and photo size."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

import torch

from macsplat_ns.depth.depth_map import DepthMap
from macsplat_ns.depth.fusion import fuse_depth
from macsplat_ns.depth.multi_view import estimate_depth, pad_to_pyramid
from macsplat_ns.depth.priors import SensorPrior
from macsplat_ns.formats.ply import MAX_GAUSSIANS
from macsplat_ns.geometry.gaussians import Gaussians, concatenate
from macsplat_ns.geometry.transforms import Similarity
from macsplat_ns.geometry.views import View
from macsplat_ns.optimization.densification import subsample_gaussians
from macsplat_ns.optimization.trainer import Trainer
from macsplat_ns.optimization.views import TrainingView
from macsplat_ns.progress import stage
from macsplat_ns.reconstruction.capture import Photo, evenly, size_within
from macsplat_ns.reconstruction.exposure import THUMBNAIL_SIZE, estimate_gains
from macsplat_ns.reconstruction.fitting import FittedScene, load_training_views, optimize_gaussians
from macsplat_ns.reconstruction.hole_filling import fill_holes
from macsplat_ns.reconstruction.initialization import compute_density, initialize_gaussians, measure_detail
from macsplat_ns.reconstruction.network_prior import NetworkPrior
from macsplat_ns.reconstruction.options import ReconstructionOptions
from macsplat_ns.reconstruction.report import compute_verified_fraction
from macsplat_ns.reconstruction.surroundings import Surroundings
from macsplat_ns.reconstruction.view_selection import select_held_out, select_reference_views
from macsplat_ns.render.renderer import rendering_device
from macsplat_ns.sfm.graph import MEDIAN_DEPTH, SparseModel
from macsplat_ns.sfm.images import SfmImage
from macsplat_ns.sfm.verticals import scene_axes
from macsplat_ns.threads import side_by_side

DETAIL_SAMPLE_COUNT = 6  # reference views


def reconstruct_gaussians(
    photos: Mapping[int, Photo],
    sparse_model: SparseModel,
    prior: NetworkPrior,
    options: ReconstructionOptions,
    is_posed: bool,
    is_isolated: bool,
) -> FittedScene:
    """Return the scene in the frame of `sparse_model`. `is_isolated` says that the masks cut a subject out."""
    held_out = select_held_out(sparse_model)
    with stage("Selecting reference views"):
        references = select_reference_views(
            sparse_model, lambda index: SfmImage(prior.load_view(photos[index]), photos[index].name, "exact"), held_out
        )
        small_views = side_by_side(prior.load_view, [photos[index] for index in references.cameras])
    priors = SensorPrior(prior).predict_depth(dict(zip(references.cameras, small_views, strict=True)), references)
    scene_from_world = compute_scene_frame(priors)
    priors = {index: depth_map.apply_transform(scene_from_world) for index, depth_map in priors.items()}
    frames = {index: photo.frame for index, photo in photos.items()}
    views = load_training_views(frames, scene_from_world, options, is_posed, is_isolated)
    neighbors = references.neighbours(options.neighbor_count)
    scene = fit_views(views, priors, neighbors, options, prior.device, held_out, has_backdrop=not is_isolated)
    return scene.to_world(scene_from_world.inverse(), {index: frame.camera for index, frame in frames.items()})


def compute_scene_frame(depth_maps: Mapping[int, DepthMap]) -> Similarity:
    """Return the first camera's frame at a median depth of 2, so that no stage depends on the user's frame or units."""
    inverse_depths = torch.cat([depth_map.inverse_depth[depth_map.confidence > 0] for depth_map in depth_maps.values()])
    scale = MEDIAN_DEPTH * float(inverse_depths.median().nan_to_num(1))
    return Similarity.into_camera(depth_maps[min(depth_maps)].camera, scale)


def fit_views(
    views: Mapping[int, TrainingView],
    priors: Mapping[int, DepthMap],
    neighbors: Mapping[int, Sequence[int]],
    options: ReconstructionOptions,
    device: torch.device,
    held_out: Collection[int] = (),
    has_backdrop: bool = True,
) -> FittedScene:
    """Estimate and fuse the depth of the views that have `priors`, create Gaussians on it, and optimize them.

    The views and priors are on the CPU, in a frame that `compute_scene_frame` gave.
    """
    options = replace(options, optimization=options.optimization.adapt_to_photo_count(len(views)))
    depth_maps, surroundings = _estimate_scene_depth(views, priors, neighbors, options)
    measured = compute_verified_fraction(depth_maps.values())
    with stage("Creating Gaussians"):
        gains = estimate_gains({index: view.to_view(THUMBNAIL_SIZE) for index, view in views.items()}, depth_maps)
        for index, view in views.items():
            view.exposure[0] = gains[index]
        gaussians, budget = _create_gaussians(views, depth_maps, options)
        device = rendering_device(device)
        active_views = [view for index, view in views.items() if index not in held_out]
        filling = fill_holes(gaussians.to(device), active_views, budget - len(gaussians.means), options.initialization)
        gaussians = subsample_gaussians(concatenate([gaussians, filling]), budget)
        step_count = options.compute_step_count(len(views), device)
        trainer = Trainer(gaussians, list(views.values()), step_count, budget, options.optimization, device)

    def add_backdrop(surfaces: Gaussians) -> Gaussians:
        max_gaussians = options.max_gaussians or MAX_GAUSSIANS
        if has_backdrop:
            with stage("Adding the backdrop"):
                backdrop = surroundings.create_backdrop(surfaces, views, list(depth_maps))
            backdrop = subsample_gaussians(backdrop, max(max_gaussians - len(surfaces.means), 0))
            surfaces = concatenate([surfaces, backdrop.to(device)])
        return subsample_gaussians(surfaces, max_gaussians)

    return optimize_gaussians(trainer, views, options, measured, held_out, add_backdrop)


def _estimate_scene_depth(
    views: Mapping[int, TrainingView],
    priors: Mapping[int, DepthMap],
    neighbors: Mapping[int, Sequence[int]],
    options: ReconstructionOptions,
) -> tuple[dict[int, DepthMap], Surroundings]:
    references = _load_reference_views(views, priors.keys(), options)
    with stage("Measuring depth"):
        axes = scene_axes(list(references.values()))
        depth_maps = estimate_depth(references, priors, neighbors, axes, options.max_stereo_cells)
    with stage("Finding the ground and sky"):
        surroundings = Surroundings(references, depth_maps, neighbors, axes, len(views) <= options.max_clearing_photos)
        return surroundings.around(depth_maps), surroundings


def _create_gaussians(
    views: Mapping[int, TrainingView], depth_maps: Mapping[int, DepthMap], options: ReconstructionOptions
) -> tuple[Gaussians, int]:
    """Return the initial Gaussians, and the budget that densification may fill."""
    references = _load_reference_views(views, depth_maps.keys(), options)
    fused = fuse_depth(depth_maps, references, options.fusion)
    densities = side_by_side(
        lambda index: compute_density(references[index], fused[index], options.initialization), fused
    )
    samples = [view for view in evenly(list(references.values()), DETAIL_SAMPLE_COUNT) if view.valid.any()]
    details = [float(measure_detail(view, options.initialization)[view.valid.numpy()].mean()) for view in samples]
    total_density = sum(float(density.sum()) for density in densities)
    budget = options.compute_budget(total_density, fmean(details or [0]), len(views))
    count = int(options.optimization.initial_fraction * budget)
    gaussians = initialize_gaussians(
        references, fused, dict(zip(fused, densities, strict=True)), count, options.initialization
    )
    return gaussians, budget


def _load_reference_views(
    views: Mapping[int, TrainingView], indices: Collection[int], options: ReconstructionOptions
) -> dict[int, View]:
    def load_view(index: int) -> View:
        size = size_within(views[index].camera, options.max_stereo_pixels // len(indices))
        return pad_to_pyramid(views[index].to_compensated_view(max(size)))

    return dict(zip(indices, side_by_side(load_view, indices), strict=True))
