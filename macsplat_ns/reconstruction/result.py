"""What reconstruction returns."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor

from macsplat_ns.data.readers.captures import CAMERA_FILE, read_capture
from macsplat_ns.data.scenes import Frame
from macsplat_ns.errors import InputError
from macsplat_ns.formats.camera_files import read_json
from macsplat_ns.formats.ply import read_ply
from macsplat_ns.formats.transforms_json import read_transforms
from macsplat_ns.geometry.cameras import Camera
from macsplat_ns.geometry.gaussians import Gaussians
from macsplat_ns.geometry.transforms import Similarity
from macsplat_ns.network.opening import PathLike
from macsplat_ns.reconstruction.names import SPLAT_FILE, Export
from macsplat_ns.reconstruction.report import Report
from macsplat_ns.render.renderer import Rendering, render
from macsplat_ns.sfm.graph import Units

ScaleSource = Literal["baseline", "cameras", "depth", "gps", "network"]


@dataclass(frozen=True)
class Reconstruction:
    """A splat with the cameras of its photos, on the CPU."""

    gaussians: Gaussians = field(repr=False)
    frames: tuple[Frame, ...]
    """The placed photos in the order given: each one's upright copy, with its camera and lens."""
    unplaced: dict[str, str]
    """Why each of the other photos has no camera."""
    units: Units
    background: Float[Tensor, "3"] = field(repr=False)
    report: Report | None = None
    """Results of version 0.1 have none."""
    scratch: object = field(default=None, repr=False)
    """Keeps the photos' temporary copies alive."""
    scale_source: ScaleSource | None = None
    """What determined `units`. None for arbitrary units, and in a result that was loaded from a directory."""

    is_isolated: bool = False
    """Whether the frames' masks cut out a subject, so that nothing may be drawn outside them."""

    @property
    def cameras(self) -> list[Camera]:
        return [frame.camera for frame in self.frames]

    def render(self, camera: Camera) -> Rendering:
        return render(self.gaussians, camera, self.background)

    def apply_transform(self, new_from_old: Similarity) -> "Reconstruction":
        frames = tuple(replace(frame, camera=new_from_old.camera(frame.camera)) for frame in self.frames)
        return replace(self, gaussians=new_from_old.gaussians(self.gaussians), frames=frames)

    def save(self, folder: PathLike, export: Collection[Export] = (), overwrite: bool = False) -> None:
        """Write the folder that `mac-splat reconstruct` writes: all of it or, after an error, none."""
        from macsplat_ns.reconstruction.saving import save

        save(self, Path(folder).expanduser(), export, overwrite)


class OptimizationInterrupted(KeyboardInterrupt):
    """Ctrl-C ended the optimization early. `reconstruction` is the scene as it then was."""

    def __init__(self, reconstruction: Reconstruction) -> None:
        super().__init__()
        self.reconstruction = reconstruction


def load(folder: PathLike) -> Reconstruction:
    """Read a saved reconstruction back."""
    if not ((folder := Path(folder).expanduser()) / SPLAT_FILE).is_file():
        raise InputError(f"{folder} is not a folder that `mac-splat reconstruct` wrote: it has no {SPLAT_FILE} in it.")
    gaussians, path = read_ply(folder / SPLAT_FILE), folder / CAMERA_FILE
    frames, notes = _read_frames(path), read_json(path)
    try:
        background = torch.tensor(notes["background"], dtype=torch.float32).view(3)
        report = Report.from_json(notes["report"]) if notes.get("report") else None
        return Reconstruction(
            gaussians,
            frames,
            dict(notes["unplaced"]),
            notes["units"],
            background,
            report,
            is_isolated=bool(notes.get("isolated")),
        )
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{path} is not as `mac-splat reconstruct` writes it: {error!r}.") from error


def _read_frames(path: Path) -> tuple[Frame, ...]:
    """Read the frames of the transforms.json at `path`. Their images may be missing: rendering needs only cameras."""
    try:
        return tuple(read_capture(path).frames)
    except InputError:
        entries = read_transforms(path).frames
        return tuple(Frame(path.absolute().parent / entry.file_path, entry.camera, entry.lens) for entry in entries)
