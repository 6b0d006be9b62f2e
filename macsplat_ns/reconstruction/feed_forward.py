"""The paper's single pass: the head's Gaussians as they are, with no stereo at full size and no optimization."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from macsplat_ns.depth.depth_map import DepthMap
from macsplat_ns.depth.fusion import fuse_depth
from macsplat_ns.depth.priors import apply_sensor_depth
from macsplat_ns.errors import InputError
from macsplat_ns.formats.ply import MAX_GAUSSIANS
from macsplat_ns.geometry.cameras import Camera
from macsplat_ns.geometry.gaussians import Gaussians, concatenate
from macsplat_ns.geometry.transforms import Similarity
from macsplat_ns.optimization.densification import subsample_gaussians
from macsplat_ns.optimization.views import TrainingView
from macsplat_ns.reconstruction.capture import Photo
from macsplat_ns.reconstruction.fitting import FittedScene
from macsplat_ns.reconstruction.network_prior import NetworkPrior, ViewPrediction
from macsplat_ns.reconstruction.options import ReconstructionOptions
from macsplat_ns.reconstruction.pipeline import compute_scene_frame
from macsplat_ns.reconstruction.report import Report, compute_verified_fraction, score_views
from macsplat_ns.reconstruction.view_selection import select_reference_views
from macsplat_ns.render.projection_kernels import MIN_ALPHA
from macsplat_ns.sfm.graph import SparseModel
from macsplat_ns.sfm.images import SfmImage

MIN_VERIFIED_CONFIDENCE = 0.1
MIN_SCALE = 0.5  # in the network's pixels: at 0.4 a grid still shows, and 0.6 only blurs


def predict_feed_forward(
    photos: Mapping[int, Photo], sparse_model: SparseModel, prior: NetworkPrior, options: ReconstructionOptions
) -> FittedScene:
    """Return the scene in the frame of `sparse_model`."""
    network = prior.network
    references = select_reference_views(
        sparse_model, lambda index: SfmImage(prior.load_view(photos[index]), photos[index].name, "exact")
    )
    count = len(references.cameras)
    if count * network.settings.image_size**2 > 2 * MAX_GAUSSIANS:  # fusion may yet remove half of them
        size = network.settings.image_size
        raise InputError(f"{count} photos at {size} px could pass the limit of {MAX_GAUSSIANS:,} Gaussians.")
    views = {index: prior.load_view(photos[index]) for index in references.cameras}
    predictions = prior.predict_views(views, references)
    depth_maps = {
        index: apply_sensor_depth(predictions[index].to_depth_map(view.camera), view) for index, view in views.items()
    }
    scene_from_world = compute_scene_frame(depth_maps)
    for index, depth_map in depth_maps.items():
        verified = depth_map.confidence >= MIN_VERIFIED_CONFIDENCE
        depth_map = depth_maps[index] = replace(depth_map, verified=verified).apply_transform(scene_from_world)
        views[index] = replace(views[index], camera=depth_map.camera, depth=1 / depth_map.inverse_depth)

    # The head learned to draw each surface with two views, so a single pair is not fused.
    fused = fuse_depth(depth_maps, views, replace(options.fusion, views_per_surface=2)) if count > 2 else depth_maps
    surfaces = [_place_gaussians(predictions[index], depth_map) for index, depth_map in fused.items()]
    gaussians = concatenate([*surfaces, *network.backdrop(list(views.values()))])
    gaussians = gaussians[gaussians.opacities >= MIN_ALPHA].finite()
    gaussians = subsample_gaussians(gaussians, options.max_gaussians or MAX_GAUSSIANS)
    background = network.background(list(views.values()))
    psnr = dict(zip(views, score_views(gaussians, list(map(TrainingView, views.values())), background), strict=True))
    report = Report(
        tuple(psnr.get(index, math.nan) for index in photos), compute_verified_fraction(depth_maps.values())
    )

    full_size_cameras = {index: photo.frame.camera for index, photo in photos.items()}
    small_cameras = [view.camera for view in views.values()]
    gaussians = clamp_scales_to_footprint(gaussians, small_cameras, [full_size_cameras[index] for index in views])
    return FittedScene(gaussians, {}, background, report).to_world(scene_from_world.inverse(), full_size_cameras)


def _place_gaussians(prediction: ViewPrediction, depth_map: DepthMap) -> Gaussians:
    """Scale the Gaussians about the camera until they have the map's depth, and move them into its frame."""
    is_kept = depth_map.confidence > 0
    gaussians = prediction.gaussians[is_kept]
    factors = 1 / (depth_map.inverse_depth[is_kept] * gaussians.means[:, 2])[:, None]
    gaussians = replace(gaussians, means=factors * gaussians.means, scales=factors * gaussians.scales)
    return Similarity.into_camera(depth_map.camera).inverse().gaussians(gaussians)


def clamp_scales_to_footprint(
    gaussians: Gaussians, small_cameras: Sequence[Camera], full_size_cameras: Sequence[Camera]
) -> Gaussians:
    """Widen the Gaussians that would show as a grid of dots at the focal lengths of `full_size_cameras`.

    Every splat renderer blurs by about half of one of its own pixels. The network relies on that, and finer pixels
    give less of it.
    """
    min_scales = []
    for small, full_size in zip(small_cameras, full_size_cameras, strict=True):
        pixels, depth = small.project(gaussians.means)
        lost_blur = MIN_SCALE * (small.focal.mean() ** -2 - full_size.focal.mean() ** -2).clamp_min(0).sqrt()
        min_scales.append((lost_blur * depth).where(small.contains(pixels, depth), torch.inf))
    min_scale = torch.stack(min_scales).amin(0).nan_to_num(posinf=0)
    return replace(gaussians, scales=gaussians.scales.maximum(min_scale[:, None]))
