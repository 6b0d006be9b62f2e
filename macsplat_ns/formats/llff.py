"""LLFF's poses_bounds.npy: for each photo a 3 x 5 matrix, and two depth bounds that we do not need."""

from pathlib import Path

import numpy as np

from macsplat_ns.errors import InputError
from macsplat_ns.formats.camera_files import check_file_size, check_frame_count, checked_camera, rigid
from macsplat_ns.geometry.cameras import Camera


def read_llff(path: Path) -> list[Camera]:
    """In the order of the photos' names."""
    check_file_size(path)
    try:
        rows = np.asarray(np.lib.format.open_memmap(path, "r"), np.float64)
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} cannot be read: {error}.") from error
    if rows.shape[1:] != (17,) or not len(rows):
        raise InputError(f"{path} must have a row of 17 numbers for each photo, but its shape is {rows.shape}.")
    check_frame_count(path, len(rows))
    cameras = []
    for index, row in enumerate(rows):
        down, right, backward, position, lens = row[:15].reshape(3, 5).T
        height, width, focal = lens.tolist()
        try:
            world_from_camera = rigid(np.column_stack([right, down, -backward, position]), "the pose")
            size = round(height), round(width)
            cameras.append(checked_camera(world_from_camera, focal, focal, width / 2, height / 2, size))
        except (ValueError, OverflowError) as error:
            raise InputError(f"{path}, row {index}: {error}.") from error
    return cameras
