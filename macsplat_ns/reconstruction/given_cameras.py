"""Checking given cameras against the photos."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np
from jaxtyping import Float
from torch import Tensor

from macsplat_ns.errors import InputError
from macsplat_ns.geometry.camera_rows import POSITION, rays_of, row_of
from macsplat_ns.geometry.cameras import Camera, baseline, pinhole, swap_opengl_axes
from macsplat_ns.geometry.epipolar import epipolar_errors, parallax
from macsplat_ns.geometry.solvers import fundamental_matrix
from macsplat_ns.geometry.views import Pair
from macsplat_ns.network.backbone import Backbone
from macsplat_ns.reconstruction.capture import Photo
from macsplat_ns.sfm.features import Matches
from macsplat_ns.sfm.graph import GIVEN_CAMERA_ERROR, MAX_NAMES, list_names, pair_worths, ranked_partners
from macsplat_ns.sfm.images import SfmImage
from macsplat_ns.sfm.refinement import MAX_ERROR, mended

SHORTEST_FOCAL = 0.15  # as a share of the long side: a pinhole of 147 degrees
CONVINCING_MATCHES = 25  # that one pose explains. Unrelated photos reach about half of this.
EXACT_ERROR, CLOSE_ERROR = 0.002, 0.015  # as shares of the long side
CLEARLY_BETTER = 4
# Stereo is this sure of a tenth or more of most pairs, and of 2% at most when the cameras are wrong.
SURE, CONVINCING_SHARE, CHANCE_SHARE = 0.75, 0.05, 0.02
PARTNERS = 2  # that a doubtful photo is tried with
SAMPLED_PAIRS = 70  # that a mistake in all the cameras is looked for in
SWAPS_UP_TO = 12  # photos. Among more, two that are swapped are left out by name.
WRONG_CAMERA = "its given camera does not fit what the other photos show"
NOTHING_SHARED = "from its given camera, it shows no surface that the other photos show"

# From the matrix in the file to world_from_camera, had the file been written in each of these ways.
OTHER_CONVENTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "camera-to-world in OpenCV axes": lambda matrix: matrix,
    "world-to-camera in OpenCV axes": lambda matrix: matrix.inverse(),
    "world-to-camera in OpenGL axes": lambda matrix: swap_opengl_axes(matrix.inverse()),
}
OTHER_ZOOMS = {"a quarter of": 4, "half": 2, "twice": 0.5, "four times": 0.25}

Mistake = tuple[str, list[Camera]]
"""In words, and the cameras without it."""


def check_cameras(
    photos: Sequence[Photo], images: Sequence[SfmImage], matches: Mapping[Pair[int], Matches], backbone: Backbone
) -> dict[int, str]:
    """Refuses cameras that are wrong as a whole, and returns why single photos must be left out.

    Matched features settle most cases at once. Stereo is slower, but also sees into plain and hard pairs.
    """
    given = [image.view.camera for image in images]
    matches = {(a, b): m for (a, b), m in matches.items() if baseline(given[a], given[b]) > 0}
    sound = {pair: kept for pair, found in matches.items() if len(kept := _of_one_pose(found)) >= CONVINCING_MATCHES}

    def refusal(cause: str) -> InputError:
        return InputError(f"{photos[0].posed_by} do not fit the photos: {cause}.")

    def sure_share(pair: Pair[int], cameras: Sequence[Camera] = given) -> float:
        first, second = (replace(images[index].view, camera=cameras[index]) for index in pair)
        return max(float((view.confidence > SURE).float().mean()) for view in backbone(mended((first, second))))

    for photo in photos:
        focal, side = float(photo.frame.camera.focal.min()), max(photo.frame.camera.size)
        if focal < SHORTEST_FOCAL * side:
            raise refusal(f"a focal length of {focal:g} is too short for {photo.name}. Give it in pixels, not in mm")
    if not matches:
        return {}
    if sound and (cause := _mistake_in(images, sound)):
        raise refusal(cause)

    agreeing = {pair for pair in sound if np.median(_errors(given, pair, sound[pair])) < MAX_ERROR}
    contradicted = {index for pair in sound.keys() - agreeing for index in pair}
    if not agreeing and not contradicted:
        best = max(matches, key=lambda pair: len(matches[pair]))
        if backbone.needs_poses and (share := sure_share(best)) < CONVINCING_SHARE:
            shares = {cause: sure_share(best, cameras) for cause, cameras in _other_conventions(given)}
            if shares[cause := max(shares, key=shares.__getitem__)] >= max(CONVINCING_SHARE, 3 * share):
                raise refusal(cause)
            if share == 0:
                raise InputError(
                    f"Cannot reconstruct {list_names([images[index] for index in best])}: found no surface that both "
                    "show. Check that they overlap, and check their cameras."
                )
        return {}

    partners, left_out = ranked_partners(pair_worths(dict(enumerate(given)), matches)), {}
    for index in sorted(set(range(len(images))).difference(*agreeing)):
        pairs = [(min(index, other), max(index, other)) for other, _ in partners.get(index, [])[:PARTNERS]]
        needed = CONVINCING_SHARE if index in contradicted else CHANCE_SHARE
        is_kept = (
            any(sure_share(pair) >= needed for pair in pairs) if backbone.needs_poses else index not in contradicted
        )
        if not is_kept:
            left_out[index] = WRONG_CAMERA if index in contradicted else NOTHING_SHARED
    wrong, kept_count = sorted(left_out.keys() & contradicted), len(images) - len(left_out)
    if kept_count < max(2, len(wrong) + 1):
        names = ", ".join(images[index].name for index in [*(wrong or left_out)][:MAX_NAMES])
        raise refusal(f"what {names} show is not where they put it. Check that they are these photos' own, in order")
    return left_out


def _of_one_pose(matches: Matches) -> Matches:
    """The most matches that any two cameras could explain."""
    if len(matches) < CONVINCING_MATCHES:
        return matches
    fitted = fundamental_matrix(matches.pixels, matches.matched, 1.0)
    return matches[fitted[1]] if fitted else matches[:0]


def _mistake_in(images: Sequence[SfmImage], sound: Mapping[Pair[int], Matches]) -> str | None:
    """A common mistake without which the cameras fit far better. If they are only a little off, it must fit exactly."""
    sample = [*sound.items()][:: len(sound) // SAMPLED_PAIRS + 1]

    def misfit(cameras: Sequence[Camera]) -> float:
        return float(np.median(np.concatenate([_errors(cameras, pair, found) for pair, found in sample])))

    given = [image.view.camera for image in images]
    if (own := misfit(given)) < EXACT_ERROR:
        return None
    misfits = {cause: misfit(cameras) for cause, cameras in (*_other_conventions(given), *_other_mistakes(images))}
    cause = min(misfits, key=misfits.__getitem__)
    needed = min(own / CLEARLY_BETTER, CLOSE_ERROR if own > MAX_ERROR else EXACT_ERROR)
    return cause if misfits[cause] < needed else None


def _other_conventions(given: Sequence[Camera]) -> Iterator[Mistake]:
    for convention, read in OTHER_CONVENTIONS.items():
        cause = (
            f"their matrices seem to be {convention}. In a transforms.json, each must be camera-to-world in OpenGL "
            "axes (y up, z backward)"
        )
        yield cause, [replace(c, world_from_camera=read(swap_opengl_axes(c.world_from_camera))) for c in given]


def _other_mistakes(images: Sequence[SfmImage]) -> Iterator[Mistake]:
    given = [image.view.camera for image in images]
    for words, zoom in OTHER_ZOOMS.items():
        zoomed = [
            replace(c, intrinsics=pinhole(*(zoom * c.focal).tolist(), *c.principal_point.tolist())) for c in given
        ]
        yield f"their focal lengths seem to be {words} the true ones", zoomed
    for a, b in combinations(range(len(given)), 2) if len(given) <= SWAPS_UP_TO else ():
        swapped = list(given)
        for own, other in ((a, b), (b, a)):
            swapped[own] = replace(given[own], world_from_camera=given[other].world_from_camera)
        yield f"the poses of {images[a].name} and {images[b].name} seem to be swapped", swapped


def _errors(cameras: Sequence[Camera], pair: Pair[int], matches: Matches) -> Float[np.ndarray, " count"]:
    """How far each match is from its epipolar line, as a share of the long side. 1 if its rays meet behind a camera."""
    first, second = (cameras[index] for index in pair)
    rows, side = (row_of(first), row_of(second)), max(second.size)
    rays, step = (rays_of(rows[0], matches.pixels), rays_of(rows[1], matches.matched)), rows[1] - rows[0]
    in_front = np.all([(np.cross(*rays) * np.cross(step[POSITION], own)).sum(1) > 0 for own in rays], 0)
    # A camera that is a little off puts distant points beyond infinity.
    shift = np.radians(parallax(*rows, matches.pixels, matches.matched)) * float(second.focal[0]) / side
    errors = epipolar_errors(*rows, matches.pixels, matches.matched) / side
    return np.where(in_front | (shift < GIVEN_CAMERA_ERROR), errors, 1.0)
