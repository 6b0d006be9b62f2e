"""What the rows work on: a procedural room, and recipe weights in place of those that cannot be shipped."""

from pathlib import Path

from macsplat_ns.data.datasets import read_splits
from macsplat_ns.data.rooms import write_rooms
from macsplat_ns.data.sampling import Sampler, load_sample
from macsplat_ns.geometry.views import Sample


def write_room(folder: Path, height: int, width: int, frames: int = 12) -> None:
    write_rooms(folder, count=2, seed=1, frames=frames, size=(height, width))  # the second is held out


def room_sample(room: Path, side: int, targets: int = 3) -> Sample:
    sampler = Sampler(read_splits(room), overlap=0.6, target_count=targets)
    return load_sample(sampler.previews(sampler.scene_names[-1])[0], side)


def write_splatt3r(folder: Path, size: str) -> None:
    from tests import recipe

    recipe.write_splatt3r(folder / "splatt3r.ckpt", size)


def write_dino_and_alexnet(folder: Path, size: str) -> None:
    from tests import recipe

    recipe.write_dinov3(folder, size)
    recipe.write_alexnet(folder / "alexnet.pth")
