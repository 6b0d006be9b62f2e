"""The rasteriser against metal-gauss's PyTorch one, its growth with the scene, and the viewer's frames."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from benchmarks.measuring import DEVICE, Bench, Timing, isolated, timed
from benchmarks.peers import use_peers
from benchmarks.table import Claim, Line, faster
from macsplat_ns.geometry.cameras import Camera, pinhole
from macsplat_ns.geometry.gaussians import Gaussians
from macsplat_ns.render.renderer import render

Draw = Callable[[Gaussians, Camera], Tensor]


def rasteriser(bench: Bench) -> Iterator[Line]:
    side, most = (64, 100_000) if bench.small else (256, 5_000_000)
    ours, theirs = (isolated(_time, draw, 2 * side**2, side) for draw in (_ours, _metal_gauss))
    colour, gradient = (
        np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(ours.output, theirs.output, strict=True)
    )
    yield Line(
        f"Rasteriser, {2 * side**2:,} Gaussians at {side} px, with backward, against metal-gauss",
        ours,
        theirs,
        cpu_target=faster(ours, theirs, 10),
        agreement=Claim(f"colours within {colour:.1e}, gradients {gradient:.1e}", colour < 0.01 and gradient < 0.05),
    )
    # As many Gaussians to a pixel, so that no more of them are hidden.
    wide = math.isqrt(most // 2)
    large = isolated(_time, _ours, most, wide, 2)
    growth = (large.seconds / most) / (ours.seconds / (2 * side**2))
    yield Line(
        f"The same with {most:,} at {wide} px",
        large,
        result=f"{growth:.2f} times the time for each",
        cpu_target=Claim("linear, within 1.5 times", growth <= 1.5),
    )


def viewer(bench: Bench) -> Iterator[Line]:
    side = 64 if bench.small else 512
    frame = isolated(_frame, 2 * side**2, side)
    yield Line(
        f"Viewer frame, {2 * side**2:,} Gaussians at {side} px",
        frame,
        result=f"{1 / frame.seconds:.1f} frames a second",
        cpu_target=Claim("10", frame.seconds <= 0.1),
    )


def wall(count: int, side: int) -> Gaussians:
    """A rough wall of pixel-sized Gaussians that fills the view, listed row by row as a network predicts it."""
    columns = math.isqrt(count)
    index = torch.arange(count)
    slopes = torch.stack([index % columns / columns, index / count], 1) - 0.5
    depth = 2 + 0.1 * torch.rand(count, 1)
    return Gaussians(
        means=torch.cat([slopes * depth, depth], 1),
        scales=0.5 * depth / side * (0.5 + torch.rand(count, 3)),
        quats=torch.randn(count, 4),
        opacities=torch.full((count,), 0.8),
        sh=torch.randn(count, 1, 3),
    ).map(lambda field: field.to(DEVICE))


def facing_wall(side: int) -> Camera:
    return Camera(torch.eye(4), pinhole(side, side, side / 2, side / 2), (side, side)).to(DEVICE)


def _time(draw: Draw, count: int, side: int, repeats: int = 5) -> Timing:
    gaussians, camera = wall(count, side).map(Tensor.requires_grad_), facing_wall(side)

    def run() -> tuple[Tensor, Tensor]:
        colour = draw(gaussians, camera)
        return colour.detach(), torch.autograd.grad(colour.square().mean(), gaussians.tensors())[0]

    return timed(run, repeats, keep=lambda tensors: [tensor.cpu().numpy() for tensor in tensors])


def _frame(count: int, side: int) -> Timing:
    gaussians, camera = wall(count, side), facing_wall(side)
    return timed(lambda: render(gaussians, camera, torch.zeros(3)).colour.clamp(0, 1), 10)


def _ours(gaussians: Gaussians, camera: Camera) -> Tensor:
    return render(gaussians, camera).colour


def _metal_gauss(gaussians: Gaussians, camera: Camera) -> Tensor:
    use_peers()
    from metal_gauss import torch_ref

    view, (height, width) = camera.world_from_camera.inverse(), camera.size
    fields = gaussians.means, gaussians.quats, gaussians.scales, gaussians.opacities, gaussians.sh
    return torch_ref.render(*fields, camera.intrinsics, view, width, height, sh_degree=0, tile=4)[0]
