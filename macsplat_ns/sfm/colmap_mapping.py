"""Cameras from feature matches by COLMAP's mapper, which is quick and sure wherever matches are plenty."""

import json
import logging
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from macsplat_ns.errors import report_full_temporary_directory
from macsplat_ns.geometry.camera_rows import CENTRE, LOG_FOCAL, Row, focals_of, moved
from macsplat_ns.geometry.cameras import Lens
from macsplat_ns.geometry.views import Pair
from macsplat_ns.progress import track
from macsplat_ns.sfm.features import Matches
from macsplat_ns.sfm.images import SfmImage
from macsplat_ns.sfm.lenses import lens_of, with_lens

LONG_SIDE = 640  # of every photo, as COLMAP is told it
MIN_MATCHES = 15
PROGRAM = Path(__file__).with_name("colmap_process.py")

Model = dict[int, Row]
"""Photos that were placed together, in a frame of their own."""

log = logging.getLogger(__name__)


def colmap_models(images: Sequence[SfmImage], matches: Mapping[Pair[int], Matches]) -> list[Model]:
    """The largest first. No photo is in two of them."""
    matches = {pair: found for pair, found in matches.items() if len(found) >= MIN_MATCHES}
    if len(matches) < 2:
        return []
    if find_spec("pycolmap") is None:
        log.warning("pycolmap is not installed, so finding the cameras of three or more photos is slower.")
        return []
    with tempfile.TemporaryDirectory(prefix="mac-splat-") as scratch, report_full_temporary_directory():
        _write_problem(folder := Path(scratch), images, matches)
        _run(folder, len(matches), len(images))
        found = json.loads((folder / "models.json").read_text())
    models, taken = [], set()
    for photos in sorted(found, key=len, reverse=True):
        model = {each["index"]: _row(images[each["index"]], each) for each in photos if each["index"] not in taken}
        if len(model) > 1:
            models.append(model)
            taken |= model.keys()
    return models


def _run(folder: Path, pair_count: int, photo_count: int) -> None:
    # With -P, the modules beside the program do not hide others of the same name.
    command = [sys.executable, "-P", PROGRAM, folder]
    with (
        (folder / "log.txt").open("wb") as errors,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors) as process,
    ):
        try:
            lines = iter(process.stdout or ())
            list(track(islice(lines, pair_count), pair_count, "Verifying matches"))
            list(track(lines, photo_count, "Placing photos"))
        except BaseException:
            process.kill()
            raise
    if process.returncode:
        said = (folder / "log.txt").read_text(errors="replace")[-1000:]
        raise RuntimeError(f"COLMAP's mapper ended with status {process.returncode}. {said}")


def _write_problem(folder: Path, images: Sequence[SfmImage], matches: Mapping[Pair[int], Matches]) -> None:
    """A keypoint is any pixel that some match has."""
    keys = [[np.zeros(0, complex)] for _ in images]
    for (a, b), found in matches.items():
        keys[a].append(found.pixels @ [1, 1j])
        keys[b].append(found.matched @ [1, 1j])
    keys = [np.unique(np.concatenate(parts)) for parts in keys]
    arrays: dict[str, Any] = {
        f"{index}": _zoom(images[index]) * np.column_stack([np.real(own), np.imag(own)])
        for index, own in enumerate(keys)
    }
    for (a, b), found in matches.items():
        ends = keys[a].searchsorted(found.pixels @ [1, 1j]), keys[b].searchsorted(found.matched @ [1, 1j])
        indices = np.column_stack(ends).astype(np.uint32)
        for side in range(2):  # SIFT finds one place at several angles
            indices = indices[np.unique(indices[:, side], return_index=True)[1]]
        arrays[f"{a}_{b}"] = indices
    np.savez(folder / "matches.npz", **arrays)

    described = [_camera(image) for image in images]
    cameras = [each for index, each in enumerate(described) if described.index(each) == index]
    problem = {"cameras": cameras, "camera_of_photo": [*map(cameras.index, described)], "pairs": [*matches]}
    (folder / "problem.json").write_text(json.dumps(problem))


def _zoom(image: SfmImage) -> float:
    return LONG_SIDE / max(image.view.camera.size)


def _camera(image: SfmImage) -> dict[str, Any]:
    zoom, lens = _zoom(image), lens_of(image.row, image.view.camera.size)
    (fx, fy), (cx, cy) = (zoom * focals_of(image.row)).tolist(), (zoom * image.row[CENTRE]).tolist()
    if image.calibration == "exact":
        model, parameters = "PINHOLE", [fx, fy, cx, cy]
    elif lens.fisheye:
        model, parameters = "RADIAL_FISHEYE", [fx, cx, cy, lens.k1, lens.k2]
    elif image.lens_guess is not None:
        model, parameters = "RADIAL", [fx, cx, cy, lens.k1, lens.k2]
    else:
        model, parameters = "SIMPLE_RADIAL", [fx, cx, cy, lens.k1]
    height, width = (round(zoom * side) for side in image.view.camera.size)
    is_known = image.calibration != "unknown"
    return {"model": model, "width": width, "height": height, "params": parameters, "has_prior_focal_length": is_known}


def _row(image: SfmImage, found: dict[str, Any]) -> Row:
    matrix = np.array(found["world_from_camera"])
    row = moved(image.row, matrix[:, :3], matrix[:, 3])
    if image.calibration == "exact":
        return row
    focal, _, _, *coefficients = found["params"]
    row[LOG_FOCAL] = np.log(focal / _zoom(image))
    return with_lens(row, Lens(*coefficients, fisheye="FISHEYE" in _camera(image)["model"]), image.view.camera.size)
