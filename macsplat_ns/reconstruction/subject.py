"""A subject on its own: masks that leave out its backdrop, which stand only if the cameras then turn about it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Literal

import cv2
import numpy as np
import torch
from jaxtyping import Float
from PIL import Image
from rich.progress import Progress
from torch import Tensor

from macsplat_ns.data.loading import load_photo
from macsplat_ns.data.scenes import Frame
from macsplat_ns.data.undistortion import view_camera
from macsplat_ns.formats.photos import open_photo, opened
from macsplat_ns.geometry.cameras import Camera
from macsplat_ns.geometry.gaussians import Gaussians
from macsplat_ns.geometry.views import View
from macsplat_ns.reconstruction import silhouettes
from macsplat_ns.reconstruction.capture import Photo, evenly, save_copy, size_within
from macsplat_ns.reconstruction.silhouettes import Lab, Mask

Shares = Float[np.ndarray, "2"]
"""Of a photo's height and width."""

REFERENCES = 16  # the photos that each is compared with, and that carve the splat
MAX_MISSED = 0.1  # of the photos, in which no subject is found
# A plain backdrop does no harm until it is seen from the side. A still one contradicts any turn.
LEAST_TURN = {"plain": 90.0, "still": 5.0, "cut out": 0.0}  # degrees
LEAST_TO_GO_ROUND = 4  # photos
STAYING = 0.2  # the share of a turning subject's outline that is the same in most photos
MASK_SIDE = 1920
SAME_MASK = 0.005  # of the photo
MARGIN = 0.06  # of a photo's side, that a close-up adds
WORTH_CROPPING = 0.8  # the share of the area that is left
SLACK = 3.0  # pixels of a silhouette
OUTVOTED = 0.15  # the share of silhouettes that a Gaussian may lie outside


@dataclass(frozen=True)
class Subject:
    photos: list[Photo]
    """Whole, with their masks."""
    close_ups: list[Photo]
    """The same, cropped about their centres, so that the network's few pixels go to the subject."""
    backdrop: Literal["plain", "still", "cut out"]
    """The last by the user."""
    backdrop_colour: Float[Tensor, "3"]

    def is_circled_by(self, cameras: Iterable[Camera]) -> bool:
        """Not if it only passed by, or if the camera stepped sideways before a distant background."""
        axes = torch.stack([camera.rotation[:, 2] for camera in cameras])
        turn = math.degrees((axes @ axes.T).min().clamp(-1, 1).acos())
        return turn >= LEAST_TURN[self.backdrop]

    def whole_frame(self, index: int, close_up: Frame) -> Frame:
        """With the camera and lens that were found for its close-up."""
        whole = self.photos[index].frame
        top, left = ((part - side) / 2 for part, side in zip(close_up.camera.size, whole.camera.size, strict=True))
        return replace(whole, camera=close_up.camera.cropped(top, left, whole.camera.size), lens=close_up.lens)


def find_subject(photos: Sequence[Photo], folder: Path, progress: Progress) -> Subject | None:
    """The masks go into `folder`. The user's own masks and transparency are never overruled."""
    if any(photo.frame.mask_path or photo.picture.mode == "RGBA" for photo in photos):
        return _cut_out(photos, folder, progress)
    references = evenly(range(len(photos)), REFERENCES)
    reference = cache(lambda index: _lab(photos[index]))
    masked, colours, reaches, places, stills, missed = list(photos), [], [], [], 0, 0
    order = [*references, *(index for index in range(len(photos)) if index not in references)]
    for done, index in enumerate(progress.track(order, description="Looking for a backdrop")):
        lab = reference(index) if index in references else _lab(photos[index])
        others = (reference(other) for other in references if other != index)
        others = [other for other in others if other.shape == lab.shape and silhouettes.stands_still(lab, other)]
        mask = silhouettes.before_plain_backdrop(lab) if others or len(photos) >= LEAST_TO_GO_ROUND else None
        if mask is None and others:
            mask = silhouettes.before_still_backdrop(lab, others)
        if mask is None:
            missed += 1
            if missed > MAX_MISSED * max(done + 1, len(references)):
                return None
            continue
        stills += bool(others)
        reaches.append(_reach(mask))
        places.append(cv2.resize(mask.astype(np.float32), (32, 32), interpolation=cv2.INTER_AREA))
        colours.append(lab[~mask][::256])
        masked[index] = _with_mask(photos[index], mask, folder / "masks")
    backdrop = "still" if stills > len(photos) / 2 else "plain"
    if backdrop == "still" and np.quantile(places, 0.25, axis=0, method="lower").mean() < STAYING * np.mean(places):
        return None  # it passes through, and does not turn on the spot
    return Subject(masked, _close_ups(masked, reaches, folder, progress), backdrop, _typical(colours))


def carved(gaussians: Gaussians, frames: Sequence[Frame]) -> Gaussians:
    """Without what lies outside the visual hull: shadows and scraps that a mask kept, floaters, and blurred filling."""
    frames, votes, radii = evenly(frames, REFERENCES), torch.zeros(len(gaussians.means)), 2 * gaussians.scales.amax(1)
    for frame in frames:
        size = frame.camera.scaled(silhouettes.SIDE).size
        camera, is_subject = view_camera(frame, size), load_photo(frame, size)[1].byte().numpy()
        inside, outside = (cv2.distanceTransform(each, cv2.DIST_L2, 3) for each in (is_subject, 1 - is_subject))
        pixels, depth = camera.project(gaussians.means)
        # Past the photo's edge, what is at the edge goes on.
        x, y = pixels.clamp(torch.zeros(2), torch.tensor(size[::-1]) - 1.0).long().unbind(1)
        beyond = torch.from_numpy(outside - inside)[y, x] + radii * camera.focal[0] / depth
        votes += (beyond > SLACK) | (depth <= 0)
    return gaussians[votes <= OUTVOTED * len(frames)]


def _cut_out(photos: Sequence[Photo], folder: Path, progress: Progress) -> Subject | None:
    """If the user's masks surround something in every photo. One that never changes only hides a lens's rim."""
    masks, colours = [], []
    for photo in photos:
        masks.append(_as_taken(photo, photo.frame.mask_path).valid.numpy())
        if not silhouettes.is_surrounded(masks[-1]):
            return None
        colours.append(_lab(photo)[~masks[-1]][::256])
    if all(mask.shape == masks[0].shape and (mask != masks[0]).mean() < SAME_MASK for mask in masks):
        return None
    close_ups = _close_ups(photos, [_reach(mask) for mask in masks], folder, progress)
    return Subject(list(photos), close_ups, "cut out", _typical(colours))


def _as_taken(photo: Photo, mask_path: Path | None = None) -> View:
    """With its lens's distortion, as a mask must be."""
    frame = Frame(photo.frame.image_path, photo.frame.camera, mask_path=mask_path)
    return replace(photo, frame=frame).view(frame.camera.scaled(silhouettes.SIDE).size)


def _lab(photo: Photo) -> Lab:
    return silhouettes.lab_of(_as_taken(photo).image.numpy())


def _typical(colours: Sequence[Float[np.ndarray, "_ 3"]]) -> Float[Tensor, "3"]:
    """In RGB, of colours in Lab."""
    median = np.median(np.concatenate(colours), axis=0)
    return torch.from_numpy(cv2.cvtColor(median.reshape(1, 1, 3), cv2.COLOR_Lab2RGB)[0, 0])


def _reach(mask: Mask) -> Shares:
    """The least that holds it, about the photo's centre."""
    return np.abs(2 * (np.argwhere(mask) + 0.5) / mask.shape - 1).max(0)


def _with_mask(photo: Photo, mask: Mask, folder: Path) -> Photo:
    """Smoothed, and drawn in by a pixel, since those on the edge hold some of the backdrop's colour."""
    camera = photo.frame.camera
    height, width = camera.scaled(min(MASK_SIDE, max(camera.size))).size
    cover = cv2.resize(cv2.GaussianBlur(mask.astype(np.float32), (0, 0), 1.0), (width, height))
    path = save_copy(Image.fromarray(cover > 0.75), folder, photo.frame.image_path.stem)
    return replace(photo, frame=replace(photo.frame, mask_path=path))


def _close_ups(photos: Sequence[Photo], reaches: Sequence[Shares], folder: Path, progress: Progress) -> list[Photo]:
    """Every photo keeps the same shares, so those of one camera still have one size."""
    shares = (np.max(reaches, axis=0) + MARGIN).clip(max=1)
    return [_close_up(photo, shares, folder) for photo in progress.track(photos, description="Cropping photos")]


def _close_up(photo: Photo, shares: Shares, folder: Path) -> Photo:
    frame, (height, width) = photo.frame, photo.frame.camera.size
    if shares.prod() > WORTH_CROPPING or frame.depth_path or frame.lens.fisheye:
        return photo
    top, left = ((1 - shares) * (height, width) / 2).astype(int).tolist()
    box, stem = (left, top, width - left, height - top), frame.image_path.stem
    picture = open_photo(frame.image_path).picture.crop(box)
    camera = frame.camera.cropped(float(top), float(left), (picture.height, picture.width))
    close_up = Frame(save_copy(picture, folder / "close-ups", stem), camera, frame.lens)
    if frame.mask_path:
        with opened(frame.mask_path) as mask:
            mask = mask.resize((width, height), Image.Resampling.NEAREST).crop(box)
        close_up = replace(close_up, mask_path=save_copy(mask, folder / "close-up masks", stem))
    height, width = size_within(camera, photo.picture.width * photo.picture.height)
    return replace(photo, frame=close_up, picture=picture.resize((width, height), Image.Resampling.LANCZOS))
