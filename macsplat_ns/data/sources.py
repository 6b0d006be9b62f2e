"""A scene on disk. What is learnt about it goes to the cache, so that memory does not grow with the data set."""

import functools
import os
import shutil
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from macsplat_ns.data.cache import Arrays, cached, digest, file_stamp, scene_folder
from macsplat_ns.data.overlap import Candidates, FrameMask, Overlap, find_candidates, measure_overlap, video_candidates
from macsplat_ns.data.readers.files import folder_name
from macsplat_ns.data.readers.layouts import read_scene
from macsplat_ns.data.readers.videos import read_chunked_scene
from macsplat_ns.data.scenes import Frame, Scene
from macsplat_ns.geometry.cameras import Camera, Lens

SCENES_KEPT, OVERLAPS_KEPT = 16, 2

UNKNOWN = -1


@dataclass(frozen=True)
class SceneSource:
    """Its sources are checked for changes once, on first use. A scene that cannot be read raises InputError."""

    path: Path
    key: str | None = None
    """Which scene, if `path` is a chunk of several."""

    @functools.cached_property
    def name(self) -> str:
        return self.key or folder_name(self.path if self.path.is_dir() else self.path.parent)

    @property
    def scene(self) -> Scene:
        return _open_scene(self, self._folder)

    @property
    def overlap(self) -> Overlap:
        return _open_overlap(self, self._folder)

    def candidates(self, threshold: float, contexts: FrameMask, targets: FrameMask) -> Candidates:
        """`find_candidates` of the scene's overlap, or a video's by the distance between its frames."""
        if self.scene.is_video:
            return video_candidates(self.scene, contexts, targets)

        def find() -> dict[str, np.ndarray]:
            found = find_candidates(self.overlap, threshold, contexts, targets)
            return {"bits": np.packbits([found.pairs, found.covers], axis=-1)}

        bits = cached(self._folder / f"candidates-{digest(threshold, contexts, targets)}.npz", find)["bits"]
        return Candidates(*np.unpackbits(bits, axis=-1, count=len(contexts)).view(bool))

    def _read(self) -> Scene:
        # By its real path, so that every link to the scene finds the same work done.
        path = self.path.resolve() if self.path.is_dir() else self.path.parent.resolve() / self.path.name
        return read_scene(path) if self.key is None else read_chunked_scene(path, self.key)

    @functools.cached_property
    def _folder(self) -> Path:
        """Named after the cameras, and the size and date of the files that overlap depends on."""
        if self.key is None:
            scene = self._read()
            arrays = pack_scene(scene)
            stamps = [file_stamp(frame.depth_path or frame.mesh_path) for frame in scene.frames]
            version = digest(stamps, *arrays.values())
        else:  # a chunk is slow to open, and holds everything
            arrays, version = None, digest(file_stamp(self.path))
        folder = scene_folder(self.path, self.key) / f"scene-{version}"
        for outdated in set(folder.parent.glob("scene-*")) - {folder}:
            shutil.rmtree(outdated, ignore_errors=True)
        if arrays is not None:
            cached(folder / "frames.npz", lambda: arrays)
        return folder


@functools.lru_cache(maxsize=SCENES_KEPT)
def _open_scene(source: SceneSource, folder: Path) -> Scene:
    arrays = cached(folder / "frames.npz", lambda: pack_scene(source._read()))
    return unpack_scene(arrays, source.name, folder.parent)


@functools.lru_cache(maxsize=OVERLAPS_KEPT)
def _open_overlap(source: SceneSource, folder: Path) -> Overlap:
    return Overlap(**cached(folder / "overlap.npz", lambda: vars(measure_overlap(source.scene))))


def pack_scene(scene: Scene) -> Arrays:
    """As a few arrays, which open far faster than its camera files and take a fraction of the memory."""
    frames = scene.frames
    numbers = [scene.numbered_count, *(frame.number for frame in frames)]
    return {
        "dataset": np.array(scene.dataset or ""),
        "count_and_numbers": np.array([UNKNOWN if number is None else number for number in numbers]),
        "paths": np.array([[os.fsencode(path or "") for path in frame.paths] for frame in frames]),
        "world_from_camera": torch.stack([frame.camera.world_from_camera for frame in frames]).numpy(),
        "intrinsics": torch.stack([frame.camera.intrinsics for frame in frames]).numpy(),
        "sizes": np.array([frame.camera.size for frame in frames]),
        "lenses": np.array([astuple(frame.lens) for frame in frames]),
    } | ({} if scene.points_world is None else {"points_world": scene.points_world.numpy()})


def unpack_scene(arrays: Arrays, name: str, cache: Path) -> Scene:
    points = torch.from_numpy(arrays["points_world"]) if "points_world" in arrays else None
    count = _known(arrays["count_and_numbers"][0].item())
    return Scene(name, PackedFrames(arrays), arrays["dataset"].item() or None, points, count, cache)


class PackedFrames(Sequence[Frame]):
    """Each frame is built when it is first asked for: a sample needs five of a thousand."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays, self._built = arrays, dict[int, Frame]()

    def __len__(self) -> int:
        return len(self._arrays["paths"])

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Sequence) and tuple(self) == tuple(other))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index := range(len(self))[index], range):
            return tuple(self[each] for each in index)
        if index not in self._built:
            self._built[index] = self._build(index)
        return self._built[index]

    def _build(self, index: int) -> Frame:
        arrays = self._arrays
        image, *others = (os.fsdecode(path) for path in arrays["paths"][index])
        depth, mask, mesh = (Path(path) if path else None for path in others)
        matrices = (torch.tensor(arrays[key][index]) for key in ("world_from_camera", "intrinsics"))
        camera = Camera(next(matrices), next(matrices), tuple(arrays["sizes"][index].tolist()))
        *distortion, fisheye = arrays["lenses"][index].tolist()
        number = _known(arrays["count_and_numbers"][1 + index].item())
        return Frame(Path(image), camera, Lens(*distortion, fisheye=bool(fisheye)), depth, mask, number, mesh)


def _known(number: int) -> int | None:
    return None if number == UNKNOWN else number
