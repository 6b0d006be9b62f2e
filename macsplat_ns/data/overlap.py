"""How much frames see of each other, and which of them therefore make a sample.

It is measured on the centre squares that samples are cut to. Frames without depth get a guess, good only for this.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from scipy.spatial import KDTree
from torch import Tensor

from macsplat_ns.data.loading import load_depth
from macsplat_ns.data.scenes import Scene
from macsplat_ns.data.undistortion import view_camera
from macsplat_ns.errors import InputError
from macsplat_ns.geometry.cameras import Camera
from macsplat_ns.progress import in_parallel

DEPTH_SIZE = (80, 80)
PROBES_A_SIDE = 16
FINELY_PROBED_FRAMES = 1000  # a larger scene gets fewer probes a frame, so that probing takes about linear time
MIN_MEASURED_SHARE = 0.1  # a depth map with less says too little about its frame

CELLS = 8
MAX_POINTS = 20_000
MIN_POINTS_IN_VIEW = 10
MIN_CONVERGENCE = math.radians(4)  # axes nearer to parallel meet wherever a shaky hand puts them
MAX_MISS = 0.25  # how far apart two axes may pass, over their distance from the cameras, and still meet
MAX_PARTNERS = 300  # whose axes are tried against each camera's
DEPTH_PER_STEP = 8  # people tend to move about an eighth of the subject's distance between photos

DEFAULT_OVERLAP = 0.3
MIN_PARALLAX = 3.0  # degrees; with less, stereo finds little depth and the baseline gives no scale

FRAME_DISTANCES = (25, 45)  # between a video's context frames, as pixelSplat trains
MAX_FIELD_OF_VIEW = 100  # degrees; pixelSplat skips wider videos

FrameMask = Bool[np.ndarray, "frames"]
PairMask = Bool[np.ndarray, "frames frames"]


@dataclass(frozen=True)
class Overlap:
    seen: Float[np.ndarray, "frames frames"]
    """[i, j] is the share of frame j that frame i sees."""
    parallax: Float[np.ndarray, "frames frames"]
    """[i, j] is the mean angle, in degrees, between the two cameras' rays to that share."""


def measure_overlap(scene: Scene) -> Overlap:
    """Lift a grid of probes from each frame, by its depth or else by a guess, and project them into every frame."""
    from macsplat_ns.data.overlap_kernels import look_at_probes  # numba is slow to import

    frames, description = scene.frames, f"Measuring the overlap in {scene.name}"
    cameras = [view_camera(frame, DEPTH_SIZE) for frame in frames]
    first = load_depth(frames[0], DEPTH_SIZE)  # alone, so that one thread reads the mesh
    measured = torch.stack([first, *in_parallel(lambda frame: load_depth(frame, DEPTH_SIZE), frames[1:], description)])
    usable = (measured > 0).float().mean((1, 2), keepdim=True) >= MIN_MEASURED_SHARE
    depths = measured if usable.all() else torch.where(usable, measured, guess_depths(cameras, scene.points_world))

    side = math.ceil(PROBES_A_SIDE * math.sqrt(min(1, FINELY_PROBED_FRAMES / len(frames))))
    rows, columns = (((torch.arange(side) + 0.5) * length / side).long() for length in DEPTH_SIZE)
    grid = rows[:, None], columns
    probes = np.empty((len(frames), 4, side * side), dtype=np.float32)
    for own, camera, depth in zip(probes, cameras, depths, strict=True):
        rays = (camera.rays()[grid] @ camera.rotation.T).flatten(0, 1).T
        own[:3], own[3] = (rays / rays.norm(dim=0)).numpy(), (depth[grid].flatten() * rays.norm(dim=0)).numpy()
    known = (probes[:, 3] > 0).sum(1).clip(min=1)
    positions = torch.stack([camera.position for camera in cameras]).numpy()

    def look_from(index: int) -> Float[np.ndarray, "2 frames"]:
        projection = (cameras[index].intrinsics @ cameras[index].rotation.T).numpy()
        seen, parallax = look_at_probes(probes, positions, index, projection, measured[index].numpy())
        return np.array([seen / known, np.degrees(parallax) / seen.clip(min=1e-6)], dtype=np.float16)

    return Overlap(*np.stack(list(in_parallel(look_from, range(len(frames)), description)), 1))


def guess_depths(
    cameras: Sequence[Camera], points_world: Float[Tensor, "count 3"] | None
) -> Float[Tensor, "cameras height width"]:
    """From the sparse points that a camera faces, or else a wall where it seems to look. Cameras share one size."""
    depths = _subject_distances(cameras)[:, None, None].repeat(1, *cameras[0].size)
    if points_world is not None:
        points_world = points_world[:: len(points_world) // MAX_POINTS + 1]
        for depth, camera in zip(depths, cameras, strict=True):
            pixels, z = camera.project(points_world)
            if (inside := camera.contains(pixels, z)).sum() >= MIN_POINTS_IN_VIEW:
                depth[:] = _nearest_in_cells(pixels[inside], z[inside], camera.size)
    return depths


def _nearest_in_cells(
    pixels: Float[Tensor, "count 2"], z: Float[Tensor, "count"], size: tuple[int, int]
) -> Float[Tensor, "height width"]:
    """The nearest point hides the others in its cell. Empty cells take the median."""
    x, y = (pixels * CELLS / pixels.new_tensor(size[::-1])).long().clamp_max(CELLS - 1).unbind(-1)
    cells = z.median().repeat(CELLS * CELLS).scatter_reduce(0, y * CELLS + x, z, "amin", include_self=False)
    return torch.nn.functional.interpolate(cells.view(1, 1, CELLS, CELLS), size)[0, 0]


def _subject_distances(cameras: Sequence[Camera]) -> Float[Tensor, "cameras"]:
    """How far along each camera's axis the other cameras' axes meet it."""
    positions = torch.stack([camera.position for camera in cameras])
    axes = torch.stack([camera.rotation[:, 2] for camera in cameras])
    partners = slice(None, None, math.ceil(len(cameras) / MAX_PARTNERS))
    offsets, cosine = positions[partners] - positions[:, None], axes @ axes[partners].T
    ahead, back = (offsets * axes[:, None]).sum(-1), -(offsets * axes[partners]).sum(-1)
    # [i, j]: where on axis i it passes closest to axis j, and the same place on axis j
    along, along_other = (ahead + cosine * back) / (1 - cosine**2), (back + cosine * ahead) / (1 - cosine**2)
    miss = (along[..., None] * axes[:, None] - along_other[..., None] * axes[partners] - offsets).norm(dim=-1)
    meet = (cosine.abs() < math.cos(MIN_CONVERGENCE)) & (miss < MAX_MISS * torch.minimum(along, along_other))
    distances = along.where(meet, torch.nan).nanmedian(1).values
    if distances.isfinite().float().mean() >= 0.5:
        return distances.nan_to_num(float(distances.nanmedian()))
    # The cameras look the same way or apart, so only their spacing hints at the scene's size.
    places = positions.unique(dim=0).numpy()
    step = torch.tensor(KDTree(places).query(positions.numpy(), 2)[0])[:, 1].float().median().nan_to_num(posinf=1.0)
    return torch.maximum(DEPTH_PER_STEP * step, offsets.norm(dim=-1).median()).repeat(len(cameras))


@dataclass(frozen=True)
class Candidates:
    pairs: PairMask
    """Context pairs that have at least one target. Symmetric."""
    covers: PairMask
    """[i, j] says that frame i, as a context, makes frame j a target."""

    def targets(self, first: int, second: int) -> Int[np.ndarray, "count"]:
        covered = self.covers[first] | self.covers[second]
        covered[[first, second]] = False
        return np.flatnonzero(covered)


@dataclass(frozen=True)
class VideoCandidates(Candidates):
    def targets(self, first: int, second: int) -> Int[np.ndarray, "count"]:
        covered = super().targets(first, second)
        return covered[(covered > min(first, second)) & (covered < max(first, second))]

    def pairs_at(self, progress: float) -> PairMask:
        """Those at one distance, which grows over the first half of a run."""
        least, most = FRAME_DISTANCES
        misses = np.abs(frame_distances(len(self.pairs)) - round(least + (most - least) * min(1, 2 * progress)))
        return self.pairs & (misses == misses[self.pairs].min())


def frame_distances(count: int) -> Int[np.ndarray, "frames frames"]:
    places = np.arange(count, dtype=np.int16)
    return np.abs(places[:, None] - places)


def video_candidates(scene: Scene, contexts: FrameMask, targets: FrameMask) -> VideoCandidates:
    """Targets lie between their context frames. A video that is too short gives its two ends."""
    camera = scene.frames[0].camera
    if (degrees := math.degrees(2 * math.atan(camera.size[1] / 2 / float(camera.focal[0])))) > MAX_FIELD_OF_VIEW:
        raise InputError(f"It is {degrees:.0f} degrees wide, and the limit for a video is {MAX_FIELD_OF_VIEW}.")
    distances, allowed = frame_distances(len(contexts)), contexts & contexts[:, None]
    least = min(FRAME_DISTANCES[0], distances[allowed].max(initial=0))
    up_to = np.cumsum(targets)
    has_target = np.triu((up_to - targets) > up_to[:, None])
    pairs = allowed & (distances >= least) & (distances <= FRAME_DISTANCES[1]) & (has_target | has_target.T)
    return VideoCandidates(pairs, np.broadcast_to(targets, pairs.shape))


def context_pairs(overlap: Overlap, threshold: float, contexts: FrameMask) -> PairMask:
    """Pairs among `contexts` in which each sees enough of the other, from far enough away."""
    good = (overlap.seen >= threshold) & (overlap.parallax >= MIN_PARALLAX) & contexts
    return good & good.T


def find_candidates(overlap: Overlap, threshold: float, contexts: FrameMask, targets: FrameMask) -> Candidates:
    covers = (overlap.seen >= threshold) & targets
    np.fill_diagonal(covers, False)
    covers_a_third = covers.sum(1, keepdims=True) > covers
    return Candidates(context_pairs(overlap, threshold, contexts) & (covers_a_third | covers_a_third.T), covers)
