"""Recognising one scene from its files, and reading it."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from macsplat_ns.data.readers.captures import (
    is_capture,
    is_colmap_project,
    is_llff_scene,
    read_capture,
    read_colmap_project,
    read_llff_scene,
)
from macsplat_ns.data.readers.dtu import is_dtu_scan, read_dtu_scan, rectified_scans
from macsplat_ns.data.readers.files import describe_contents, folder_name
from macsplat_ns.data.readers.scannetpp import is_scannetpp_scene, read_scannetpp_scene
from macsplat_ns.data.readers.videos import is_dl3dv_scene, read_dl3dv_scene
from macsplat_ns.data.scenes import Scene
from macsplat_ns.errors import InputError

LOOKED_FOR = (
    "a nerfstudio capture or DL3DV scene (transforms.json), a COLMAP project (images/ with sparse/0), "
    "an LLFF scene (poses_bounds.npy), "
    "a ScanNet++ scene (dslr/), or a DTU scan (rect_001_3_r5000.png, images/ with cams/, or image/ with cameras.npz)"
)


def is_scene(path: Path) -> bool:
    return _reader(path) is not None


def read_scene(path: Path) -> Scene:
    """One scene in any layout. Nothing is prepared or cached."""
    try:
        if reader := _reader(path):
            return reader(path)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error}.") from error
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    contents = f" {describe_contents(path)}" if path.is_dir() else ""
    raise InputError(f"{path} is not a scene.{contents} Looked for {LOOKED_FOR}.")


def _reader(path: Path) -> Callable[[Path], Scene] | None:
    for recognises, reader in (
        (is_scannetpp_scene, read_scannetpp_scene),
        (is_dl3dv_scene, read_dl3dv_scene),
        (is_capture, read_capture),
        (is_colmap_project, read_colmap_project),
        (is_llff_scene, read_llff_scene),
        (is_dtu_scan, read_dtu_scan),
        (lambda root: len(rectified_scans(root)) == 1, _read_only_scan),
    ):
        if recognises(path):
            return reader
    return None


def _read_only_scan(root: Path) -> Scene:
    return replace(read_dtu_scan(rectified_scans(root)[0]), name=folder_name(root))
