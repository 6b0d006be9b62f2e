"""One optimization step on the CPU, without autograd: each tile and each range of Gaussians stays in the cache."""

import numpy as np
import torch
from jaxtyping import Float

from macsplat_ns.optimization.kernels import AdamSettings, compute_loss_gradients, update_gaussians
from macsplat_ns.optimization.state import OptimizerState
from macsplat_ns.optimization.step import StepInput, ViewGradients
from macsplat_ns.render.blending_kernels import Tile
from macsplat_ns.render.cpu import Blocks, Rasterizer
from macsplat_ns.render.renderer import compute_camera_from_world
from macsplat_ns.threads import side_by_side


class FusedStep:
    def __init__(self, state: OptimizerState) -> None:
        self.tables = state.attributes.numpy(), state.moments.numpy(), state.metadata.numpy()
        self.rasterizer = Rasterizer(self.tables[0], is_exact=False)

    def __call__(self, inputs: StepInput, settings: AdamSettings) -> ViewGradients:
        rasterizer = self.rasterizer
        rasterizer.project_gaussians(inputs.camera, compute_camera_from_world(inputs.camera))
        tiles = rasterizer.list_tiles(-inputs.window_offset[0], -inputs.window_offset[1])
        exposure_gradients = {tile: np.empty((2, 3), np.float32) for tile in tiles}
        target = inputs.target.numpy().view(np.uint32)[..., 0]
        loss_inputs = target, inputs.exposure.numpy(), inputs.background.numpy(), np.float32(inputs.ssim_weight)

        def compute_pixel_gradients(tile: Tile, framebuffer: Blocks) -> Blocks:
            return compute_loss_gradients(tile, framebuffer, *loss_inputs, exposure_gradients[tile])

        def update_task(task: slice) -> Float[np.ndarray, "3 4"]:
            tables = [table[task] for table in self.tables]
            gradients = np.empty_like(tables[0])
            camera_gradient = rasterizer.backpropagate_projection(task, gradients)
            update_gaussians(settings, rasterizer.is_drawn[task], rasterizer.splat_gradients[task], gradients, *tables)
            return camera_gradient

        rasterizer.backpropagate_tiles(tiles, compute_pixel_gradients)
        drawn_tasks = [task for task in rasterizer.tasks if rasterizer.is_drawn[task].any()]
        camera_gradient = sum(side_by_side(update_task, drawn_tasks), np.zeros((3, 4)))
        exposure_gradient = np.sum(list(exposure_gradients.values()), 0)
        return ViewGradients(torch.from_numpy(camera_gradient).float(), torch.from_numpy(exposure_gradient))
