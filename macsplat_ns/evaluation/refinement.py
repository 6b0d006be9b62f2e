"""`evaluate --refine`: the reconstruction pipeline, with a single-pass prediction as its depth prior."""

from collections.abc import Sequence
from dataclasses import replace

from macsplat_ns.depth.depth_map import DepthMap
from macsplat_ns.geometry.cameras import baseline
from macsplat_ns.geometry.views import View
from macsplat_ns.network.prediction import Prediction
from macsplat_ns.optimization.views import TrainingView
from macsplat_ns.reconstruction.options import create_options
from macsplat_ns.reconstruction.pipeline import compute_scene_frame, fit_views
from macsplat_ns.threads import without_blas_threads


def refine_prediction(prediction: Prediction, context: Sequence[View], step_count: int, is_posed: bool) -> Prediction:
    """Return `prediction` with the pipeline's Gaussians, as one flat set, in place of its per-pixel maps.

    Only the images and masks of `context` are read. The cameras are the prediction's own, and unless `is_posed`, all
    but the first may move.
    """
    options = create_options("normal", step_count)
    priors = {index: _create_prior(prediction, index, view) for index, view in enumerate(context)}
    scene_from_ref = compute_scene_frame(priors)
    priors = {index: prior.apply_transform(scene_from_ref) for index, prior in priors.items()}
    views = {}
    neighbors = {}
    for index, prior in priors.items():
        view = View(context[index].image.cpu(), prior.camera, context[index].valid.cpu())
        views[index] = TrainingView(view, is_pose_fixed=is_posed or index == 0)
        distances = {other: baseline(prior.camera, priors[other].camera) for other in priors if other != index}
        neighbors[index] = sorted(distances, key=distances.__getitem__)[: options.neighbor_count]
    device = prediction.background.device
    with without_blas_threads():
        scene = fit_views(views, priors, neighbors, options, device)
    if scene.is_interrupted:
        raise KeyboardInterrupt
    gaussians = scene_from_ref.inverse().gaussians(scene.gaussians).to(device)
    return replace(prediction, gaussians=(gaussians,), backdrop=(), background=scene.background.to(device))


def _create_prior(prediction: Prediction, index: int, view: View) -> DepthMap:
    """Return the depth of view `index`'s Gaussians, on the CPU and in the prediction's ref frame."""
    camera = prediction.cameras_ref[index]
    _, depth = camera.project(prediction.gaussians[index].means)
    confidence = prediction.geometry[index].confidence * view.valid
    return DepthMap.from_depth(camera.to("cpu"), depth.cpu(), confidence.cpu())
