"""Each command on a small input, on any device. Each returns figures that must not depend on the device."""

import json
from dataclasses import replace
from unittest import mock

import numpy as np
import torch
from PIL import Image

import macsplat_ns
from macsplat_ns.cli import main
from macsplat_ns.geometry.solvers import solve_camera
from macsplat_ns.optimization.views import TrainingView
from macsplat_ns.reconstruction.options import ReconstructionOptions
from macsplat_ns.reconstruction.pipeline import fit_views
from tests.plugin.tiny_runs import saved, shared_objective, tiny_config, train
from tests.reconstruction.room import photograph
from tests.reconstruction.walls import create_depth_map, create_wall_view

BESIDE = torch.tensor([[1, 0, 0, 0.3], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
# A MASt3R of random weights gives noise, in which RANSAC finds another camera after any change in rounding, or none.
placing_cameras_alike = mock.patch(
    "macsplat_ns.network.mast3r.backbone.solve_camera",
    lambda *given: replace(solve_camera(*given), world_from_camera=BESIDE.to(given[0].device)),
)


@placing_cameras_alike
def training(method, stand_ins, folder, device):
    config = tiny_config(stand_ins, folder, method, max_num_iterations=1)
    config.machine.device_type = device
    config.pipeline.model.network = replace(config.pipeline.model.network, sh_degree=1)
    train(config)
    state = saved(config.get_base_dir())["optimizers"]["network"]["state"]
    gradient = torch.cat([moments["exp_avg"].flatten() for moments in state.values()])
    return [float(gradient.norm()), float(gradient.norm(1))]  # clipping sets the first


@placing_cameras_alike
def evaluation(method, stand_ins, folder, device):
    folder.mkdir(exist_ok=True)
    (folder / "list.json").write_text(json.dumps([["room_002", 0, 2, 1]]))
    flags = {"data": stand_ins / "rooms", "lists": folder / "list.json", "load-config": run_beside(folder)}
    flags |= {"output": folder / "scores", "device": device, "refine": 1, "align": "target"}
    with (
        mock.patch("macsplat_ns.evaluation.running.Objective", shared_objective),
        mock.patch("macsplat_ns.evaluation.scoring.ALIGNMENT_STEPS", 2),
    ):
        main(["evaluate", "--save-ply", *(f"--{name}={value}" for name, value in flags.items())])
    metrics = json.loads((folder / "scores/metrics.json").read_bytes())
    return [metrics[name] for name in ("psnr", "ssim", "lpips")]


@placing_cameras_alike
def reconstruction(method, stand_ins, folder, device):
    views = [photograph(index, (60, 80)) for index in (3, 4)]
    given = {"cameras": [view.camera for view in views], "load_config": run_beside(folder)}
    scene = macsplat_ns.reconstruct([view.image for view in views], refine=2, device=device, **given)
    scene.save(folder / "splat")
    cameras, renders = folder / "splat/transforms.json", folder / "renders"
    main(["render", str(folder / "splat"), f"--cameras={cameras}", f"--output={renders}", f"--device={device}"])
    refined = macsplat_ns.refine(scene, steps=2, device=device)
    mean_color = float(np.mean(Image.open(renders / "00000.png")))
    return [*scene.report.psnr, mean_color, *refined.report.psnr, compute_held_out_psnr(device)]


def compute_held_out_psnr(device):
    """Fit a wall to three views. The last is held out, and shows a part that hole filling must add."""
    views = {index: create_wall_view(0.25 * index) for index in range(3)}
    priors = {index: create_depth_map(views[index]) for index in (0, 1)}
    training_views = {index: TrainingView(view) for index, view in views.items()}
    options = ReconstructionOptions(step_count=4, max_gaussians=5000)
    scene = fit_views(training_views, priors, {0: [1], 1: [0]}, options, torch.device(device), held_out=[2])
    return scene.report.held_out_psnr[2]


def run_beside(folder):
    """The one that was trained on the CPU."""
    (config,) = folder.parent.glob("cpu/*/*/run/config.yml")
    return config


WORKS = training, evaluation, reconstruction
