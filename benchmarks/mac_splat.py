"""The paper's method at full size: MASt3R's forward pass, and a training step."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.inputs import room_sample, write_dino_and_alexnet, write_room, write_splatt3r
from benchmarks.measuring import DEVICE, ON_GPU, Bench, Skipped, Timing, isolated, timed
from benchmarks.peers import use_peers
from benchmarks.render import facing_wall, wall
from benchmarks.table import Claim, Line, faster
from macsplat_ns.geometry.views import Pair, Sample
from macsplat_ns.network.building import build_network
from macsplat_ns.network.mac_splat import MacSplat
from macsplat_ns.network.mast3r.backbone import activate_descriptors, activate_points
from macsplat_ns.network.mast3r.blocks import HAS_AVX512
from macsplat_ns.network.mast3r.dpt import Hooks
from macsplat_ns.network.mast3r.loading import load_mast3r
from macsplat_ns.network.precision import run_frozen
from macsplat_ns.network.settings import METHODS
from macsplat_ns.network.weights.files import read_tensors
from macsplat_ns.objective.correspondence_filtering import MAX_MATCHES, Correspondences
from macsplat_ns.objective.multi_attribute_consistency import multi_attribute_consistency
from macsplat_ns.objective.settings import ObjectiveSettings
from macsplat_ns.objective.total import Objective

# Of the authors' modules: MASt3R, DINOv3, and with their backward passes the Gaussian heads and LPIPS.
STEP_GFLOP = 2806 + 330 + 1493 + 66
TOLERANCE = 2e-2 if ON_GPU else 1e-4  # on a GPU they use TF32
WARM_UP_SIDE = 64
AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
OUTPUTS = "pts3d", "conf", "desc", "desc_conf"


def forward(bench: Bench) -> Iterator[Line]:
    # The authors' heads come in one size only.
    weights, side = bench.made(write_splatt3r, "full") / "splatt3r.ckpt", 96 if bench.small else 512
    inputs = weights, bench.made(write_room, side, side), side
    theirs, exact = isolated(_authors_forward, *inputs), isolated(_our_forward, *inputs, True)
    work, agreement = f"MASt3R, {side} px pair", _within(exact, theirs)
    target = faster(exact, theirs, 2 if HAS_AVX512 else 1.35)
    yield Line(f"{work} in float32, against the authors'", exact, theirs, cpu_target=target, agreement=agreement)
    if ON_GPU:
        rough = isolated(_our_forward, *inputs, False)
        points = [np.stack(run.output[:: len(OUTPUTS)]) for run in (rough, exact)]
        error = np.quantile(np.linalg.norm(points[0] - points[1], axis=-1) / np.linalg.norm(points[1], axis=-1), 0.99)
        yield Line(
            "The same with float16 products, as by default",
            rough,
            theirs,
            gpu_target=faster(rough, theirs, 3),
            agreement=Claim(f"99% of points within {error:.2%} of float32", error <= 0.01),
        )


def forward_with_avx2(bench: Bench) -> Iterator[Line]:
    if ON_GPU or not HAS_AVX512:
        raise Skipped("it is for a CPU with AVX-512")
    weights, side = bench.made(write_splatt3r, "full") / "splatt3r.ckpt", 96 if bench.small else 512
    inputs = weights, bench.made(write_room, side, side), side
    theirs, ours = isolated(_authors_forward, *inputs, **AVX2), isolated(_our_forward, *inputs, True, **AVX2)
    work, target = "MASt3R in float32 with both held to AVX2", faster(ours, theirs, 1.35)
    yield Line(work, ours, theirs, cpu_target=target, agreement=_within(ours, theirs))


def _within(ours: Timing, theirs: Timing) -> Claim:
    error = np.max([abs(a - b).max() / abs(b).max() for a, b in zip(ours.output, theirs.output, strict=True)])
    return Claim(f"within {error:.1e}", error <= TOLERANCE)


def step(bench: Bench) -> Iterator[Line]:
    size, side = ("tiny", 96) if bench.small else ("full", 512)
    files = bench.made(write_splatt3r, size), bench.made(write_dino_and_alexnet, size)
    whole = isolated(_step, *files, bench.made(write_room, side, side), side)
    slowness, fits = whole.seconds * bench.gflops / STEP_GFLOP, whole.peak_bytes < 8e9
    yield Line(
        f"`mac-splat` step, one {side} px pair and three targets",
        whole,
        result="" if ON_GPU else f"{slowness:.2f} times its FLOPs",
        cpu_target=Claim("1.4 times, 8 GB", slowness <= 1.4 and fits),
        gpu_target=Claim("0.1 s, 8 GB", whole.seconds <= 0.1 and fits),
    )
    mac = isolated(_mac_loss, side)
    share = mac.seconds / whole.seconds
    yield Line(
        f"MAC loss, {MAX_MATCHES} matches, with backward",
        mac,
        result=f"{share:.2%} of a step",
        cpu_target=Claim("1%", share < 0.01),
    )


def training_step(network: MacSplat, objective: Objective) -> Callable[[Sample], None]:
    parameters = list(network.trained_parameters().values())
    optimiser = torch.optim.AdamW(parameters, 1e-5)

    def train_on(sample: Sample) -> None:
        optimiser.zero_grad()
        sum(objective(network, sample).weighted.values()).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 0.5)
        optimiser.step()

    return train_on


def _our_forward(weights: Path, room: Path, side: int, is_exact: bool) -> Timing:
    torch.backends.cudnn.allow_tf32 = not is_exact
    network = load_mast3r(str(weights), 0, fresh_head=False)[0].network.to(DEVICE)

    def points(hooks: Pair[Hooks]) -> list[tuple[Tensor, Tensor]]:
        return [activate_points(network.raw_points(index, hooks[index])) for index in (0, 1)]

    def run(images: Pair[Tensor]) -> list[Tensor]:
        hooks = run_frozen(network, images, lambda hooks: [xyz for xyz, _ in points(hooks)])
        described = (activate_descriptors(network.raw_descriptors(index, hooks[index])) for index in (0, 1))
        outputs = []
        for (xyz, confidence), descriptors in zip(points(hooks), described, strict=True):
            outputs += xyz, 1 + confidence, descriptors.vectors, descriptors.confidence  # as the authors give them
        return outputs

    return _time_forward(run, room, side)


def _authors_forward(weights: Path, room: Path, side: int) -> Timing:
    use_peers()
    from mast3r.model import AsymmetricMASt3R

    with torch.device("meta"):
        model = AsymmetricMASt3R(
            **{"enc_embed_dim": 1024, "enc_depth": 24, "enc_num_heads": 16},
            **{"dec_embed_dim": 768, "dec_depth": 12, "dec_num_heads": 12},
            pos_embed="RoPE100",
            patch_embed_cls="PatchEmbedDust3R",
            img_size=(512, 512),
            landscape_only=False,
            head_type="catmlp+dpt",
            output_mode="pts3d+desc24",
            two_confs=True,
            depth_mode=("exp", -math.inf, math.inf),
            conf_mode=("exp", 1, math.inf),
            desc_conf_mode=("exp", 0, math.inf),
        )
    tensors = read_tensors(weights)
    model.load_state_dict({key: tensors[f"encoder.{key}"] for key in model.state_dict()}, assign=True)
    model.to(DEVICE).eval()

    def run(images: Pair[Tensor]) -> list[Tensor]:
        shape = torch.tensor([images[0].shape[:2]])
        views = [
            {"img": (2 * image - 1).permute(2, 0, 1)[None].contiguous(), "true_shape": shape, "instance": [str(index)]}
            for index, image in enumerate(images)
        ]
        first, second = model(*views)
        second["pts3d"] = second["pts3d_in_other_view"]
        return [view[name][0] for view in (first, second) for name in OUTPUTS]

    return _time_forward(run, room, side)


@torch.no_grad()
def _time_forward(run: Callable[[Pair[Tensor]], list[Tensor]], room: Path, side: int) -> Timing:
    small, images = (tuple(view.image for view in sample.context) for sample in _samples(room, side))
    run(small)
    return timed(lambda: run(images), 1, keep=lambda maps: [each.cpu().numpy() for each in maps])


def _step(splatt3r: Path, others: Path, room: Path, side: int) -> Timing:
    # A fresh head, because the recipe's Gaussians are far larger than any that a trained head predicts.
    settings = replace(METHODS["mac-splat"], weights=str(splatt3r), semantics=str(others), fresh_head=True)
    objective = Objective(ObjectiveSettings(lpips_weights=str(others / "alexnet.pth")))
    train_on = training_step(build_network(settings).to(DEVICE), objective.to(DEVICE))
    small, sample = _samples(room, side)
    train_on(small)
    return timed(lambda: train_on(sample), 1)


def _samples(room: Path, side: int) -> list[Sample]:
    """One to warm up with, which reads every weight, and one to time. A GPU records the first shape that it sees."""
    return [room_sample(room, each).to(DEVICE) for each in (side if ON_GPU else WARM_UP_SIDE, side)]


def _mac_loss(side: int) -> Timing:
    maps = [wall(side**2, side).map(lambda field: field.unflatten(0, (side, side)).requires_grad_()) for _ in range(2)]
    camera = facing_wall(side)
    matches = Correspondences(
        side * torch.rand(2, MAX_MATCHES, 2, device=DEVICE), torch.rand(MAX_MATCHES, device=DEVICE)
    )

    def run() -> None:
        mac = multi_attribute_consistency((maps[0], maps[1]), (camera, camera), matches)
        sum(mac.weighted(ObjectiveSettings()).values()).backward()

    return timed(run)
