"""A program that optimizes one Gaussian, which leaves the CPU's kernels compiled in numba's cache."""

import torch

from macsplat_ns.geometry.cameras import Camera, pinhole
from macsplat_ns.geometry.gaussians import Gaussians
from macsplat_ns.geometry.views import View
from macsplat_ns.optimization.options import OptimizationOptions
from macsplat_ns.optimization.trainer import Trainer
from macsplat_ns.optimization.views import TrainingView

if __name__ == "__main__":
    camera = Camera(torch.eye(4), pinhole(8.0, 8.0, 8.0, 8.0), (16, 16))
    views = [TrainingView(View(torch.zeros(16, 16, 3), camera, torch.ones(16, 16, dtype=torch.bool)))]
    gaussian = Gaussians(torch.eye(3)[2:], torch.ones(1, 3), torch.eye(4)[:1], torch.ones(1), torch.ones(1, 1, 3))
    Trainer(gaussian, views, 2, 2, OptimizationOptions()).run_step(views)
