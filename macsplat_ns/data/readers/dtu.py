"""DTU scans in the layouts that people download. All are in metres."""

import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from jaxtyping import Float

from macsplat_ns.data.loading import photo_size
from macsplat_ns.data.readers.files import folder_name, photos_of
from macsplat_ns.data.scenes import Frame, Scene
from macsplat_ns.errors import InputError
from macsplat_ns.formats.camera_files import (
    MAX_FILE_MEGABYTES,
    check_frame_count,
    checked_camera,
    read_text,
    rigid,
)
from macsplat_ns.geometry.cameras import Camera

TEST_SCANS = frozenset({1, 8, 21, 30, 31, 34, 38, 40, 41, 45, 55, 63, 82, 103, 110, 114})
VIEW_COUNTS = (49, 64)
MILLIMETRE = 1e-3
# The sample set's archive holds the calibration for the scans of every other archive.
ARCHIVE_FOLDERS = (".", "MVS Data", "SampleSet/MVS Data")
IDR_FILES = ("cameras.npz", "cameras_sphere.npz")
RECTIFIED_PHOTO = re.compile(r"rect_(\d+)_3_r\d+", re.IGNORECASE)  # under light 3, the most diffuse
MAX_OFF_CENTRE = 0.15  # of the photo's side; DTU's principal point is off by 0.02


def is_dtu_scan(folder: Path) -> bool:
    return _is_rectified(folder) or _is_mvsnet(folder) or _idr_file(folder) is not None


def rectified_scans(root: Path) -> list[Path]:
    """The scans of an official download, or of MVSNet's training set."""
    scans = (scan for name in ARCHIVE_FOLDERS for scan in sorted((root / name / "Rectified").glob("scan*")))
    first_of_each_name = {scan.name: scan for scan in reversed(list(scans)) if scan.is_dir()}
    return sorted(first_of_each_name.values(), key=lambda scan: scan.name)


def is_test_scan(name: str) -> bool:
    return (match := re.search(r"scan(\d+)", name)) is not None and int(match[1]) in TEST_SCANS


def read_dtu_scan(folder: Path) -> Scene:
    """Frames are in the order of their views."""
    folder = folder.absolute()
    if camera_file := _idr_file(folder):
        return dtu_scene(folder, _read_idr(folder, camera_file))
    return dtu_scene(folder, _read_mvsnet(folder) if _is_mvsnet(folder) else _read_rectified(folder))


def dtu_scene(folder: Path, frames: Sequence[Frame]) -> Scene:
    if not frames:
        raise InputError(f"{folder} has no photos with the names that its DTU layout gives them.")
    check_frame_count(folder, len(frames))
    last = frames[-1].number
    count = None if last is None else next((count for count in VIEW_COUNTS if last < count), last + 1)
    return Scene(folder_name(folder), tuple(frames), "dtu", numbered_count=count)


def dtu_camera(
    camera_from_world: Float[np.ndarray, "rows 4"], intrinsics: Float[np.ndarray, "3 3"], size: tuple[int, int]
) -> Camera:
    """From millimetres, and pixel centres at integers. DTU's files give no size, so the principal point must fit it."""
    world_from_camera = rigid(camera_from_world, "the pose").double().inverse().float().contiguous()
    world_from_camera[:3, 3] *= MILLIMETRE
    (fx, _, cx), (_, fy, cy), _ = intrinsics.tolist()
    if max(abs(cx / size[1] - 0.5), abs(cy / size[0] - 0.5)) > MAX_OFF_CENTRE:
        raise ValueError(f"the principal point ({cx:.0f}, {cy:.0f}) does not fit a {size[1]} x {size[0]} photo")
    return checked_camera(world_from_camera, fx, fy, cx + 0.5, cy + 0.5, size)


@contextmanager
def naming(camera_file: Path, frame: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, OverflowError) as error:
        raise InputError(f"{camera_file}, frame {frame}: {error}.") from error


def _is_rectified(folder: Path) -> bool:
    return any(folder.glob("rect_[0-9]*"))


def _is_mvsnet(folder: Path) -> bool:
    return (folder / "cams").is_dir() and (folder / "images").is_dir()


def _idr_file(folder: Path) -> Path | None:
    return next((folder / name for name in IDR_FILES if (folder / name).is_file()), None)


def _read_rectified(folder: Path) -> list[Frame]:
    """The official layout, or MVSNet's training set, whose cameras and depth are for a quarter of the photos' side."""
    photos = {int(match[1]) - 1: path for path in photos_of(folder) if (match := RECTIFIED_PHOTO.fullmatch(path.stem))}
    name, frames = folder.resolve().name, []
    cameras = _find_above(folder, "Cameras/train" if (mvsnet := name.endswith("_train")) else "Calibration/cal18")
    for view, photo in sorted(photos.items()):
        if mvsnet:
            camera = _read_cam_txt(cameras / f"{view:08}_cam.txt", photo, zoom=4)
        else:
            with naming(path := cameras / f"pos_{view + 1:03}.txt", photo.name):
                camera = _from_projection(np.array(read_text(path).split(), dtype=float), photo)
        depth_path = cameras.parents[1] / "Depths" / name / f"depth_map_{view:04}.pfm"
        frames.append(
            Frame(photo, camera, depth_path=depth_path if mvsnet and depth_path.is_file() else None, number=view)
        )
    return frames


def _find_above(scan: Path, name: str) -> Path:
    above = (parent for path in (scan, scan.resolve()) for parent in path.parents[:3])
    for place in (parent / archive / name for parent in above for archive in ARCHIVE_FOLDERS):
        if place.is_dir():
            return place
    raise InputError(
        f"{scan} has no cameras. Put {name}, or DTU's SampleSet, beside its Rectified folder. A link will do."
    )


def _read_mvsnet(folder: Path) -> list[Frame]:
    photos = {int(path.stem): path for path in photos_of(folder / "images") if path.stem.isdecimal()}
    return [
        Frame(photo, _read_cam_txt(folder / "cams" / f"{photo.stem}_cam.txt", photo), number=view)
        for view, photo in sorted(photos.items())
    ]


def _read_cam_txt(path: Path, photo: Path, zoom: int = 1) -> Camera:
    words = read_text(path).lower().split()
    with naming(path, photo.name):
        if len(words) < 27 or (words[0], words[17]) != ("extrinsic", "intrinsic"):
            raise ValueError('it needs the word "extrinsic" and 16 numbers, then "intrinsic" and 9')
        camera_from_world, intrinsics = np.array(words[1:17], dtype=float), np.array(words[18:27], dtype=float)
        return dtu_camera(camera_from_world.reshape(4, 4), zoom * intrinsics.reshape(3, 3), photo_size(photo))


def _read_idr(folder: Path, camera_file: Path) -> list[Frame]:
    """Its masks are not read: they outline the object, and the rest of the photo is as true."""
    projections, photos = _read_projections(camera_file), photos_of(folder / "image") or photos_of(folder / "images")
    if all(photo.stem.isdecimal() and int(photo.stem) in projections for photo in photos):
        by_index = {int(photo.stem): photo for photo in photos}
    elif len(photos) == len(projections):
        by_index = dict(zip(sorted(projections), photos, strict=True))
    else:
        raise InputError(f"{camera_file} has {len(projections)} cameras, which do not match its {len(photos)} photos.")
    whole, frames = len(projections) in VIEW_COUNTS, []  # an excerpt counts from 0 again
    for index, photo in sorted(by_index.items()):
        with naming(camera_file, photo.name):
            camera = _from_projection(projections[index].astype(float).ravel()[:12], photo)
        frames.append(Frame(photo, camera, number=index if whole else None))
    return frames


def _read_projections(path: Path) -> dict[int, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_FILE_MEGABYTES * 10**6:
                raise InputError(f"{path} unpacks to more than {MAX_FILE_MEGABYTES} MB, the limit for a camera file.")
        with np.load(path) as arrays:
            return {int(match[1]): arrays[key] for key in arrays if (match := re.fullmatch(r"world_mat_(\d+)", key))}
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} cannot be read: {error}.") from error


def _from_projection(numbers: Float[np.ndarray, "count"], photo: Path) -> Camera:
    if len(numbers) != 12 or not np.isfinite(numbers).all():
        raise ValueError("the projection must be 3 rows of 4 finite numbers")
    projection = numbers.reshape(3, 4) * np.sign(np.linalg.det(numbers.reshape(3, 4)[:, :3]))
    _, intrinsics, _, *_ = cv2.RQDecomp3x3(projection[:, :3])
    intrinsics = intrinsics * np.sign(intrinsics.diagonal())
    camera_from_world = np.linalg.solve(intrinsics, projection)
    return dtu_camera(camera_from_world, intrinsics / intrinsics[2, 2], photo_size(photo))
