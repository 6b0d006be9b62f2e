"""The page as one file: either to be served, or with the splat inside."""

import base64
import gzip
import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from jinja2 import Environment

from macsplat_ns.viewer.packing import Packing, compact
from macsplat_ns.viewer.scene import Scene

STATIC = Path(__file__).with_name("static")
# They share one scope, because a page that is opened from a file cannot import modules.
SCRIPTS = ("vectors.js", "views.js", "renderer.js", "loading.js", "stage.js", "controls.js")
EDITING_SCRIPTS = ("crop.js", "path.js", "panel.js")
SOURCES = ("sorter.js", "splat.vert", "splat.frag", "screen.vert", "screen.frag")  # which the scripts compile


def served_page(scene: Scene, packing: Packing, splat_id: str) -> bytes:
    return b"".join(_page(scene, packing, None, splat_id))


def write_page(path: Path, scene: Scene) -> None:
    """To send to anyone. It holds no photo and no file's name, and has no server to save edits with."""
    packing = compact(scene.rows)
    blocks = (gzip.compress(packing.block(index), 6, mtime=0) for index in range(packing.block_count))
    with path.open("wb") as file:
        file.writelines(_page(scene, packing, (base64.b64encode(block).decode() for block in blocks)))


def _page(scene: Scene, packing: Packing, blocks: Iterable[str] | None, splat_id: str | None = None) -> Iterator[bytes]:
    is_served = blocks is None
    viewpoints = [
        {"axes": each.world_from_camera[:, :3].T.tolist(), "position": each.world_from_camera[:, 3].tolist()}
        | {"optics": each.optics, "photo": each.photo.name if is_served and each.photo else None}
        for each in scene.viewpoints
    ]
    description = {
        "isServed": is_served,
        "splatId": splat_id,
        "packing": packing.describe(),
        "viewpoints": viewpoints,
        "down": scene.down.tolist(),
        "background": scene.background,
        "sources": {name: _read(name) for name in SOURCES},
    }
    script = "\n".join(map(_read, (*SCRIPTS, *(EDITING_SCRIPTS if is_served else ()), "main.js")))
    template = Environment(autoescape=True, trim_blocks=True).from_string(_read("page.html"))
    pieces = template.generate(
        name=scene.name,
        description=description,
        style=_read("page.css"),
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        blocks=blocks or (),
    )
    return (piece.encode(errors="replace") for piece in pieces)  # a folder's name need not be UTF-8


def _read(name: str) -> str:
    return (STATIC / name).read_text("utf-8")
