"""What the page saves. Each is a new file beside the splat, so nothing is ever replaced."""

import json
import os
import shlex
from itertools import count
from pathlib import Path
from typing import Any

from macsplat_ns.errors import InputError
from macsplat_ns.formats.crop import parse_crop
from macsplat_ns.formats.ply_rows import encode_rows
from macsplat_ns.formats.writing import COPY_SPLAT_ADVICE, Output
from macsplat_ns.viewer.scene import Scene


def save_crop(scene: Scene, box: Any) -> dict[str, str]:
    """The rows of the file itself, so nothing is lost to the page's rounding."""
    crop = parse_crop(box)
    kept = crop.keep(scene.rows)
    if not len(kept):
        raise InputError("The box holds no Gaussians. Make it larger.")
    colour = bytes(round(255 * value) for value in crop.background or scene.background)
    contents = encode_rows(kept, *scene.comments, f"Background: #{colour.hex()}")
    path = _write_new(scene.splat.with_name(f"{scene.splat.stem}-cropped.ply"), contents)
    return {
        "message": f"Saved {len(kept):,} Gaussians as {path.name}. To make a page of them to send:",
        "command": shlex.join(["mac-splat", "export", str(path), "html"]),
    }


def save_path(scene: Scene, document: Any) -> dict[str, str]:
    folder, frames = scene.splat.parent, len(document["camera_path"])
    path = _write_new(folder / "camera_paths/tour.json", json.dumps(document).encode())
    flags = ["--cameras", str(path), "--output", str(folder / "renders" / path.stem), "--video"]
    return {
        "message": f"Saved {frames:,} frames as camera_paths/{path.name}. To render the video:",
        "command": shlex.join(["mac-splat", "render", str(scene.splat), *flags]),
    }


def _write_new(wanted: Path, contents: bytes) -> Path:
    numbered = (wanted.with_stem(f"{wanted.stem}-{number}") if number > 1 else wanted for number in count(1))
    path = next(path for path in numbered if not os.path.lexists(path))
    with Output(path.parent, f"view-{path.stem}", relocation_advice=COPY_SPLAT_ADVICE).staged() as new:
        (new / path.name).write_bytes(contents)
    return path
