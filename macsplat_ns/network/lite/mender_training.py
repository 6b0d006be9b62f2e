"""Training the mender against true depth. Nothing is rendered, so a step is many times quicker than the head's."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from macsplat_ns.depth.stereo import StereoDepth, estimate_depths
from macsplat_ns.geometry.cameras import Camera
from macsplat_ns.geometry.maps import box_mean
from macsplat_ns.geometry.views import Pair, View, as_pair
from macsplat_ns.network.lite.backbone import in_baselines, moved
from macsplat_ns.network.lite.mender import DepthMender, error_rate, pair_on_lattice

Example = tuple[Pair[View], Pair[StereoDepth]]
"""On the lattice, and in baselines. The views carry true depth."""

OVERLAP, SIDES = 0.4, (256, 128)  # of the pairs that it learns from
VIEWS_PER_STEP, CELLS_PER_VIEW = 4, 512
LEARNING_RATE, MATRIX_RATE, WARM_UP_SHARE = 3e-3, 0.015, 0.03
TOLERANCE = 1.5  # pixels; past this an error costs ever less, since a misplaced surface can only be so wrong
TRANSPOSED_SHARE = 0.15
PLAIN_WEIGHT, CONTRAST = 0.35, 0.03
LEAST_KNOWN = 0.1  # of a depth map


def example_of(views: Pair[View]) -> Example | None:
    """None unless both views have true depth."""
    frame = in_baselines(views)
    scaled = [
        replace(new, depth=old.depth * frame.scale)
        for new, old in zip(moved(views, frame), views, strict=True)
        if old.depth is not None and (old.depth > 0).float().mean() > LEAST_KNOWN
    ]
    if len(scaled) < 2:
        return None
    return pair_on_lattice(as_pair(scaled), as_pair(estimate_depths(scaled)))


def training_steps(mender: DepthMender, examples: Sequence[Example], steps: int) -> Iterator[float]:
    """Gives each step's loss. It draws from torch's random numbers."""
    matrices = [each for each in mender.parameters() if each.ndim > 1 and len(each) > 2]
    momenta = [torch.zeros_like(each) for each in matrices]
    rest = [each for each in mender.parameters() if each.ndim == 1 or len(each) <= 2]
    optimiser = torch.optim.Adam(rest, betas=(0.9, 0.99))
    for step in range(steps):
        mender.zero_grad()
        total = 0.0
        for index in torch.randint(len(examples), (VIEWS_PER_STEP,)).tolist():
            loss = depth_loss(mender, augmented(examples[index])) / VIEWS_PER_STEP
            loss.backward()
            total += loss.item()
        if not torch.nn.utils.clip_grad_norm_(mender.parameters(), 1.0).isfinite():
            continue
        progress = (step + 0.5) / steps
        rate = min(progress / WARM_UP_SHARE, 1 - progress)
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * rate
        optimiser.step()
        for matrix, momentum in zip(matrices, momenta, strict=True):
            assert matrix.grad is not None
            update = orthogonalised(matrix.grad.lerp(momentum.lerp_(matrix.grad, 0.1), 0.9).flatten(1))
            matrix.data.mul_(1 - 0.03 * MATRIX_RATE * rate).sub_(update.view_as(matrix), alpha=MATRIX_RATE * rate)
        yield total


def orthogonalised(matrix: Float[Tensor, "rows columns"]) -> Float[Tensor, "rows columns"]:
    """Muon's update: every singular value is brought to about 1. torch's own Muon takes no convolutions."""
    matrix = matrix / matrix.norm().clamp_min(1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.775 * gram) @ matrix
    return matrix


def depth_loss(mender: DepthMender, example: Example) -> Float[Tensor, ""]:
    """On a few of the first view's cells. Those that stereo has wrong are drawn more often, and weigh less for it."""
    views, depths = example
    truth, stereo, rate = views[0].depth, depths[0].inverse, error_rate(views, depths[0].inverse)
    assert truth is not None
    known, truth = (truth > 0).flatten(), 1 / truth.flatten().clamp_min(1e-6)
    chances = known * (0.4 + ((stereo.flatten() - truth).abs() * rate > TOLERANCE))
    cells = torch.multinomial(chances, CELLS_PER_VIEW, replacement=True)
    # A wrong depth shows most where the photo has contrast.
    contrast = box_mean((views[0].image - box_mean(views[0].image, 3)).abs().mean(-1), 5).flatten()[cells]
    weights = (PLAIN_WEIGHT + (contrast / CONTRAST).tanh()) * chances[known].mean() / chances[cells]
    choices = mender(views, depths, cells)
    error = (choices.inverse - truth[cells]).abs() * rate
    each = ((choices.planes[..., 0] - truth[cells, None]).abs() * rate / TOLERANCE).log1p()
    # The second term makes the gate choose and not blend, and the third keeps a choice learning while it is unused.
    losses = (error / TOLERANCE).log1p() + 0.3 * (choices.weights * each).sum(-1) + 0.1 * each[:, 1:].mean(-1)
    return (weights * (losses + 0.1 * (choices.doubt - error.detach().log1p()).square())).mean()


def augmented(example: Example) -> Example:
    """In either order and other colours, perhaps mirrored, and sometimes on its side."""
    swap, mirror, transpose = (torch.rand(3) < torch.tensor([0.5, 0.5, TRANSPOSED_SHARE])).tolist()
    channels = torch.randperm(3) if torch.rand(()) < 0.5 else torch.arange(3)
    gain, gamma = (0.2 * torch.randn(()) + 0.05 * torch.randn(3)).exp(), math.exp(0.2 * torch.randn(()))
    axes = torch.eye(4)[[1, 0, 2, 3] if transpose else [0, 1, 2, 3]]
    axes[0] *= -1 if mirror else 1

    def turned(values: Tensor) -> Tensor:
        values = values.transpose(0, 1) if transpose else values
        return (values.flip(1) if mirror else values).contiguous()

    def changed(view: View, depth: StereoDepth) -> tuple[View, StereoDepth]:
        assert view.depth is not None
        image = turned((view.image[..., channels] * gain).clamp(1e-4, 1) ** gamma)
        intrinsics = axes[:3, :3] @ view.camera.intrinsics @ axes[:3, :3].T
        intrinsics[0, 2] += image.shape[1] * mirror
        camera = Camera(axes @ view.camera.world_from_camera @ axes.T, intrinsics, (image.shape[0], image.shape[1]))
        depth = StereoDepth(*map(turned, depth._replace(normals=depth.normals @ axes[:3, :3].T)))
        return View(image, camera, turned(view.valid), turned(view.depth)), depth

    (view, own), (other, theirs) = list(map(changed, *example))[:: -1 if swap else 1]
    return (view, other), (own, theirs)
