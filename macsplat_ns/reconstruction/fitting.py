"""The optimization stage: fit the Gaussians, score the held-out photos, let those join, and score the result."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from macsplat_ns.data.loading import load_view
from macsplat_ns.data.scenes import Frame
from macsplat_ns.geometry.cameras import Camera
from macsplat_ns.geometry.gaussians import Gaussians
from macsplat_ns.geometry.transforms import Similarity
from macsplat_ns.optimization.trainer import Trainer
from macsplat_ns.optimization.views import TrainingView
from macsplat_ns.progress import track
from macsplat_ns.reconstruction.capture import size_within
from macsplat_ns.reconstruction.hole_filling import fill_holes
from macsplat_ns.reconstruction.options import ReconstructionOptions
from macsplat_ns.reconstruction.report import Report, score_views
from macsplat_ns.signals import defer_interrupt
from macsplat_ns.threads import iterate_parallel


@dataclass(frozen=True)
class FittedScene:
    """On the CPU."""

    gaussians: Gaussians
    cameras: dict[int, Camera]
    background: Float[Tensor, "3"]
    report: Report
    is_interrupted: bool = False

    def to_world(self, world_from_scene: Similarity, full_size_cameras: Mapping[int, Camera]) -> "FittedScene":
        """Return the scene in the world's frame, with the intrinsics of `full_size_cameras`."""
        cameras = dict(full_size_cameras)
        for index, camera in self.cameras.items():
            cameras[index] = replace(
                cameras[index], world_from_camera=world_from_scene.camera(camera).world_from_camera
            )
        return replace(self, gaussians=world_from_scene.gaussians(self.gaussians), cameras=cameras)


def load_training_views(
    frames: Mapping[int, Frame],
    scene_from_world: Similarity,
    options: ReconstructionOptions,
    is_posed: bool,
    is_isolated: bool,
) -> dict[int, TrainingView]:
    """Unless `is_posed`, all cameras but the first may move. With `is_isolated`, masked pixels must stay empty."""
    max_pixels = min(options.max_pixels, options.max_total_pixels // len(frames))

    def load_training_view(index: int) -> TrainingView:
        frame = replace(frames[index], depth_path=None)
        view = load_view(frame, size_within(frame.camera, max_pixels), fit=True)
        view = replace(view, camera=scene_from_world.camera(view.camera))
        return TrainingView(view, is_pose_fixed=is_posed or index == min(frames), is_mask_empty=is_isolated)

    return dict(
        zip(frames, track(iterate_parallel(load_training_view, frames), len(frames), "Undistorting"), strict=True)
    )


def optimize_gaussians(
    trainer: Trainer,
    views: Mapping[int, TrainingView],
    options: ReconstructionOptions,
    measured: float | None,
    held_out: Collection[int] = (),
    add_backdrop: Callable[[Gaussians], Gaussians] = lambda gaussians: gaussians,
) -> FittedScene:
    """Run all of the trainer's steps, or fewer after Ctrl-C. `measured` goes into the report."""
    all_views = list(views.values())
    active_views = [view for index, view in views.items() if index not in held_out]
    held_out_views = [views[index] for index in held_out]
    background = compute_mean_color(active_views)
    held_out_psnr = {}
    validation_step = math.floor(options.validation_progress * trainer.step_count)
    with defer_interrupt() as interrupted:
        for step in track(range(trainer.step_count), trainer.step_count, "Optimizing"):
            if interrupted.is_set():
                break
            if held_out and step == validation_step:
                gaussians = trainer.get_gaussians()
                scores = score_views(gaussians, held_out_views, background)
                held_out_psnr = dict(zip(held_out, scores, strict=True))
                max_count = trainer.max_gaussians - len(gaussians.means)
                trainer.add_gaussians(fill_holes(gaussians, held_out_views, max_count, options.initialization))
                active_views = all_views
            trainer.run_step(active_views)
    gaussians = add_backdrop(trainer.get_gaussians())
    held_out_scores = tuple(held_out_psnr.get(index, math.nan) for index in views) if held_out_psnr else ()
    report = Report(tuple(score_views(gaussians, all_views, background)), measured, held_out_scores)
    cameras = {index: view.camera for index, view in views.items()}
    return FittedScene(gaussians.to("cpu"), cameras, background, report, interrupted.is_set())


def compute_mean_color(views: Collection[TrainingView]) -> Float[Tensor, "3"]:
    thumbnails = [view.to_view(64) for view in views]
    return torch.cat([view.image[view.valid] for view in thumbnails]).mean(0).nan_to_num()
