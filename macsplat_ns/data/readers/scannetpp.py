"""ScanNet++'s DSLR photos: as downloaded, as its toolkit undistorts them, or in Splatt3R's raw/ and processed/ tree."""

import logging
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from macsplat_ns.data.readers.files import FileFinder, folder_name, some_of
from macsplat_ns.data.scenes import Frame, Scene
from macsplat_ns.errors import InputError
from macsplat_ns.formats.camera_files import read_json
from macsplat_ns.formats.transforms_json import FrameEntry, read_transforms


class Photos(NamedTuple):
    """Files in a scene that share one lens. Fisheye depth has the size of the pinhole photos, but not their lens."""

    cameras: str
    images: str
    masks: str
    depths: str


UNDISTORTED = Photos(
    "dslr/nerfstudio/transforms_undistorted.json",
    "dslr/resized_undistorted_images",
    "dslr/resized_undistorted_masks",
    "dslr/undistorted_depths",
)
TOOLKIT = UNDISTORTED._replace(images="dslr/undistorted_images", masks="dslr/undistorted_anon_masks")
FISHEYE = Photos(
    "dslr/nerfstudio/transforms.json", "dslr/resized_images", "dslr/resized_anon_masks", "dslr/render_depth"
)
PHOTO_LIST, MESH = "dslr/train_test_lists.json", "scans/mesh_aligned_0.05.ply"
TRAINING_LIST, HELD_OUT_LIST = "splits/nvs_sem_train.txt", "splits/nvs_sem_val.txt"


def is_scannetpp_scene(folder: Path) -> bool:
    return (folder / "dslr").is_dir()


def read_scannetpp_scene(folder: Path) -> Scene:
    """The scene's good training photos that are on disk, in order of name."""
    folder = folder.absolute()
    photos, mesh_path = _choose_photos(folder), _original(folder, MESH)
    entries = read_transforms(folder / photos.cameras).frames
    # The toolkit drops is_bad from the files that it writes.
    marked_path = _original(folder, FISHEYE.cameras) if entries[0].is_bad is None else None
    is_bad = {_stem(e.file_path): e.is_bad for e in (read_transforms(marked_path).frames if marked_path else entries)}
    numbers = _published_numbers(_original(folder, PHOTO_LIST), is_bad)

    finder, images, masks, depths = FileFinder(), folder / photos.images, folder / photos.masks, folder / photos.depths

    def read_frame(entry: FrameEntry) -> Frame | None:
        if (image_path := finder.find(images / entry.file_path)) is None:
            return None
        png, number = f"{image_path.stem}.png", (numbers or {}).get(_stem(entry.file_path))
        depth_path, mask_path = finder.find(depths / png), finder.find(masks / (entry.mask_path or png))
        return Frame(
            image_path, entry.camera, entry.lens, depth_path, mask_path, number, None if depth_path else mesh_path
        )

    good = sorted((e for e in entries if not is_bad.get(_stem(e.file_path))), key=lambda entry: entry.file_path)
    found = {entry.file_path: read_frame(entry) for entry in good}
    frames = tuple(frame for frame in found.values() if frame)
    if not frames:
        raise InputError(f"{images} has none of the good photos that {folder / photos.cameras} lists.")
    if missing := [name for name, frame in found.items() if frame is None]:
        logging.getLogger(__name__).warning("%s lacks %d listed photos: %s", images, len(missing), some_of(missing))
    if not any(frame.depth_path or frame.mesh_path for frame in frames):
        logging.getLogger(__name__).warning("%s has no %s, so its overlap is only guessed.", folder, MESH)
    return Scene(folder_name(folder), frames, "scannetpp", numbered_count=None if numbers is None else len(numbers))


def _choose_photos(folder: Path) -> Photos:
    choices = (UNDISTORTED, TOOLKIT, FISHEYE)
    present = [each for each in choices if (folder / each.cameras).is_file() and (folder / each.images).is_dir()]
    if not present:
        wanted = "; ".join(f"{each.images} with {each.cameras}" for each in choices)
        raise InputError(f"{folder} lacks DSLR photos or their cameras. Looked for {wanted}.")
    return max(present, key=lambda each: (folder / each.masks).is_dir())


def _original(folder: Path, name: str) -> Path | None:
    """A file of the download, which Splatt3R's tree keeps apart from the undistorted photos."""
    real = folder.resolve()
    places = [folder, *(each.parent.parent / "raw/data" / each.name for each in (folder, real))]
    return next((place / name for place in places if (place / name).is_file()), None)


def _published_numbers(list_path: Path | None, is_bad: dict[str, bool | None]) -> dict[str, int] | None:
    """Splatt3R's numbers: places in the list of training photos, once the bad ones are taken out."""
    if list_path is None:
        return None
    document = read_json(list_path)
    names = document.get("train") if isinstance(document, dict) else None
    if not isinstance(names, list):
        raise InputError(f'{list_path} needs "train": a list of file names.')
    stems = [_stem(str(name)) for name in names]
    if len(set(stems)) < len(stems) or any(is_bad.get(stem) is None for stem in stems):
        return None  # one photo that may or may not count could shift all the rest
    return {stem: number for number, stem in enumerate(stem for stem in stems if not is_bad[stem])}


def _stem(name: str) -> str:
    return PurePosixPath(name.strip().replace("\\", "/")).stem.lower()
