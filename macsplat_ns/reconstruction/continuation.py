"""`refine`: continue the optimization of a finished reconstruction."""

from dataclasses import replace

import torch

from macsplat_ns.devices import choose_device
from macsplat_ns.errors import InputError
from macsplat_ns.geometry.transforms import Similarity
from macsplat_ns.network.opening import PathLike
from macsplat_ns.optimization.densification import subsample_gaussians
from macsplat_ns.optimization.trainer import Trainer
from macsplat_ns.progress import progress_bars
from macsplat_ns.reconstruction.capture import evenly
from macsplat_ns.reconstruction.exposure import THUMBNAIL_SIZE, estimate_gains
from macsplat_ns.reconstruction.fitting import load_training_views, optimize_gaussians
from macsplat_ns.reconstruction.hole_filling import render_depth_maps
from macsplat_ns.reconstruction.names import Quality
from macsplat_ns.reconstruction.options import create_options
from macsplat_ns.reconstruction.result import OptimizationInterrupted, Reconstruction, load
from macsplat_ns.reconstruction.view_selection import MAX_REFERENCE_VIEWS
from macsplat_ns.render.renderer import rendering_device
from macsplat_ns.sfm.graph import MEDIAN_DEPTH
from macsplat_ns.threads import without_blas_threads


@torch.no_grad()
def refine(
    result: Reconstruction | PathLike,
    *,
    quality: Quality = "normal",
    steps: int | None = None,
    max_gaussians: int | None = None,
    device: torch.device | str = "auto",
) -> Reconstruction:
    """Optimize a reconstruction, or the one saved in a directory, against its photos. Its cameras stay as they are."""
    options = create_options(quality, steps, max_gaussians, steps_flag="--steps")
    device = rendering_device(choose_device(device))
    scene = result if isinstance(result, Reconstruction) else load(result)
    for frame in scene.frames:
        if not frame.image_path.is_file():
            raise InputError(f"{frame.image_path} is missing. refine needs the photos that were saved with the result.")
    if not len(scene.gaussians.means):
        raise InputError("The result has no Gaussians to refine.")
    distance = float((scene.gaussians.means - scene.cameras[0].position).norm(dim=1).median())
    scene_from_world = Similarity.into_camera(scene.cameras[0], MEDIAN_DEPTH / distance)
    budget = max_gaussians or len(scene.gaussians.means)
    gaussians = scene_from_world.gaussians(subsample_gaussians(scene.gaussians.finite(), budget)).to(device)

    with progress_bars(), without_blas_threads():
        frames = dict(enumerate(scene.frames))
        views = load_training_views(frames, scene_from_world, options, is_posed=True, is_isolated=scene.is_isolated)
        references = evenly(list(views), MAX_REFERENCE_VIEWS)
        rendered = render_depth_maps(gaussians, [views[index].camera for index in references])
        depth_maps = [replace(depth_map, verified=depth_map.confidence > 0.9) for depth_map in rendered]
        thumbnails = {index: view.to_view(THUMBNAIL_SIZE) for index, view in views.items()}
        for index, gains in estimate_gains(thumbnails, dict(zip(references, depth_maps, strict=True))).items():
            views[index].exposure[0] = gains
        step_count = options.compute_step_count(len(views), device)
        trainer = Trainer(gaussians, list(views.values()), step_count, budget, options.continuation, device)
        fit = optimize_gaussians(trainer, views, options, scene.report.measured if scene.report else None)
    refined = replace(scene, gaussians=scene_from_world.inverse().gaussians(fit.gaussians), report=fit.report)
    if fit.is_interrupted:
        raise OptimizationInterrupted(refined)
    return refined
