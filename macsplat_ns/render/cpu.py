"""The CPU rasterizer: distributes the kernels' work over threads, and connects them to autograd."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from torch.autograd.function import once_differentiable

from macsplat_ns.geometry.cameras import Camera
from macsplat_ns.geometry.gaussians import Gaussians
from macsplat_ns.render import blending_kernels as blending
from macsplat_ns.render import projection_kernels as projection
from macsplat_ns.render.blending_kernels import BLOCK_SIZE, PLANE_COUNT, Tile
from macsplat_ns.render.tables import GROUP_SIZE, pack_table, unpack_table
from macsplat_ns.threads import iterate_parallel, side_by_side

# Work is divided by these and never by the thread count, so sums keep their order and results are repeatable.
GROUPS_PER_TASK = 512  # a multiple of GROUP_SIZE
APPROXIMATE_BOX_ALPHA = 1 / 40
TILE_SIZE = (64, 128)  # multiples of 8 pixels

type Blocks = Float[np.ndarray, "blocks 5 16"]


class Rasterizer:
    """The stages of rendering one table of Gaussians, and their buffers, which successive views reuse."""

    def __init__(self, table: Float[np.ndarray, "groups fields 16"], is_exact: bool = True) -> None:
        """Without `is_exact` it is faster: there is no depth, and contributions of about one 8-bit level are lost."""
        self.is_exact = is_exact
        self.box_alpha = projection.MIN_ALPHA if is_exact else APPROXIMATE_BOX_ALPHA
        group_count = len(table)
        self.table = table
        self.tasks = [slice(start, start + GROUPS_PER_TASK) for start in range(0, group_count, GROUPS_PER_TASK)]
        self.splats = _allocate_aligned(group_count, GROUP_SIZE)
        self.splat_gradients = _allocate_aligned(group_count, GROUP_SIZE)
        self.boxes = _allocate_aligned(group_count, 4)
        self.group_boxes = _allocate_aligned(-(-group_count // GROUP_SIZE), 4)
        self.group_boxes.fill(np.nan)  # the padding overlaps no tile
        self.is_drawn = np.zeros(group_count, bool)

    def project_gaussians(self, camera: Camera, camera_from_world: Float[Tensor, "3 4"]) -> None:
        """Select the view that the other methods work on."""
        self.size = camera.size
        height, width = map(float, camera.size)
        self.frustum = projection.Frustum(
            *camera.pinhole_numbers(), height, width, tuple(camera.position.tolist()), self.box_alpha
        )
        self.camera_from_world = camera_from_world.detach().contiguous().numpy()

        def project_task(task: slice) -> None:
            outputs = self.splats[task], self.boxes[task], self.group_boxes[task.start // GROUP_SIZE :]
            projection.project_gaussians(self.frustum, self.camera_from_world, self.table[task], *outputs)

        side_by_side(project_task, self.tasks)

    def list_tiles(self, top: int = 0, left: int = 0) -> list[Tile]:
        """Cover the image from the pixel (`top`, `left`), with tiles of an even number of blocks along each side."""
        height, width = self.size
        return [
            Tile(y, x, 2 * -(-min(TILE_SIZE[0], height - y) // 8), 2 * -(-min(TILE_SIZE[1], width - x) // 8))
            for y in range(top, height, TILE_SIZE[0])
            for x in range(left, width, TILE_SIZE[1])
        ]

    def blend_tile(self, tile: Tile, is_recorded: bool) -> tuple[Blocks, blending.Recording]:
        splats = self.splats.reshape(-1, GROUP_SIZE)
        order = blending.sort_splats(tile, splats, self.boxes, self.group_boxes)
        return blending.blend_tile(tile, splats, order, self.is_exact, is_recorded)

    def draw_layers(self) -> Float[Tensor, "height width 5"]:
        """Return the layers that `rasterise` describes."""
        height, width = self.size
        layers = np.empty((height + -height % 8, width + -width % 8, PLANE_COUNT), np.float32)

        def draw_tile(tile: Tile) -> None:
            framebuffer = self.blend_tile(tile, is_recorded=False)[0]
            framebuffer[:, blending.ALPHA_PLANE] = 1 - np.abs(framebuffer[:, blending.TRANSMITTANCE_PLANE])
            blocks = _view_as_blocks(layers, tile)
            blocks[:] = framebuffer.reshape(blocks.shape)

        side_by_side(draw_tile, self.list_tiles())
        return torch.from_numpy(np.ascontiguousarray(layers[:height, :width]))

    def backpropagate_tiles(self, tiles: list[Tile], compute_pixel_gradients: Callable[[Tile, Blocks], Blocks]) -> None:
        """Fill `splat_gradients` and `is_drawn`. Each tile goes forward and backward while it is in the cache."""
        splats = self.splats.reshape(-1, GROUP_SIZE)

        def process_tile(tile: Tile) -> tuple[np.ndarray, np.ndarray]:
            framebuffer, recording = self.blend_tile(tile, is_recorded=True)
            gradients = compute_pixel_gradients(tile, framebuffer)
            return recording.drawn, blending.backpropagate_tile(
                tile, splats, framebuffer, recording, gradients, self.is_exact
            )

        self.is_drawn.fill(False)
        for drawn, tile_gradients in iterate_parallel(process_tile, tiles):
            blending.accumulate_gradients(drawn, tile_gradients, self.splat_gradients, self.is_drawn)

    def backpropagate_projection(
        self, task: slice, gradients: Float[np.ndarray, "groups fields 16"]
    ) -> Float[np.ndarray, "3 4"]:
        """Write the `gradients` of the drawn groups in `task`, and return their part of the camera's gradient."""
        inputs = self.table[task], self.is_drawn[task], self.splat_gradients[task]
        return projection.backpropagate_projection(
            self.frustum, self.camera_from_world, *inputs, gradients, self.is_exact
        )


def rasterise(
    gaussians: Gaussians, colours: Float[Tensor, "count 3"], camera_from_world: Float[Tensor, "3 4"], camera: Camera
) -> Float[Tensor, "height width 5"]:
    """Return red, green, blue and depth, each summed by blending weight, and then alpha."""
    rows = torch.cat([gaussians.means, gaussians.scales, gaussians.quats, gaussians.opacities[:, None], colours], 1)
    layers: Any = _Rasterize.apply(camera, camera_from_world.cpu(), rows.cpu())
    return layers.to(colours.device)


class _Rasterize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, camera: Camera, camera_from_world: Tensor, rows: Tensor) -> Tensor:
        rasterizer = Rasterizer(pack_table(rows.detach()).numpy())
        rasterizer.project_gaussians(camera, camera_from_world)
        ctx.rasterizer = rasterizer
        ctx.count = len(rows)
        return rasterizer.draw_layers()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:  # pyright: ignore[reportIncompatibleMethodOverride]
        rasterizer: Rasterizer = ctx.rasterizer
        height, width = rasterizer.size
        layer_gradients = F.pad(grad_outputs[0], (0, 0, 0, -width % 8, 0, -height % 8)).contiguous().numpy()

        def read_pixel_gradients(tile: Tile, framebuffer: Blocks) -> Blocks:
            return np.ascontiguousarray(_view_as_blocks(layer_gradients, tile)).reshape(framebuffer.shape)

        rasterizer.backpropagate_tiles(rasterizer.list_tiles(), read_pixel_gradients)
        gradients = np.zeros_like(rasterizer.table)
        parts = side_by_side(lambda task: rasterizer.backpropagate_projection(task, gradients[task]), rasterizer.tasks)
        camera_gradient = torch.from_numpy(sum(parts, np.zeros((3, 4)))).float()
        return None, camera_gradient, unpack_table(torch.from_numpy(gradients))[: ctx.count]


def _view_as_blocks(layers: Float[np.ndarray, "height width 5"], tile: Tile) -> Float[np.ndarray, "rows columns 5 4 4"]:
    """Return a view of the pixels of `tile`, in the order of a framebuffer."""
    pixels = layers[tile.top : tile.top + BLOCK_SIZE * tile.rows, tile.left : tile.left + BLOCK_SIZE * tile.columns]
    return pixels.reshape(tile.rows, BLOCK_SIZE, tile.columns, BLOCK_SIZE, PLANE_COUNT).transpose(0, 2, 4, 1, 3)


def _allocate_aligned(count: int, row_count: int) -> Float[np.ndarray, "count rows 16"]:
    """Allocate through torch, which aligns each row with a cache line."""
    return torch.empty(count, row_count, GROUP_SIZE, dtype=torch.float32).numpy()
