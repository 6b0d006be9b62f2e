"""Other methods: writing the test samples for them to run on, and scoring what they made of those."""

import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from macsplat_ns.errors import InputError, SampleError
from macsplat_ns.evaluation.cases import Case, Protocol, grouped, load_cases
from macsplat_ns.evaluation.metrics import depth_metrics, image_metrics
from macsplat_ns.evaluation.scoring import Score, finite
from macsplat_ns.formats.chunks import chunk_entry, write_chunks
from macsplat_ns.formats.photos import opened, to_srgb
from macsplat_ns.formats.pictures import to_picture
from macsplat_ns.formats.ply import read_ply
from macsplat_ns.geometry.views import View
from macsplat_ns.objective.photometric import truly_visible
from macsplat_ns.objective.total import Objective
from macsplat_ns.progress import track
from macsplat_ns.render.renderer import Rendering, render

INDEX_FILE, CHUNK_FOLDER = "evaluation_index.json", "test"


class NoRendersError(InputError):
    """The folder has nothing for any sample, as when its method was run on another data set."""


def render_name(case: Case) -> str:
    """As pixelSplat and its followers save them."""
    return f"{case.key}/color/{case.number(case.target):06d}.png"


def write_samples(protocol: Protocol, image_size: int, folder: Path) -> tuple[int, list[str]]:
    """As pixelSplat's chunks and index, cut and scaled as they are scored. Returns their count, and notes."""
    index, notes, groups = {}, [], grouped(protocol.cases, lambda case: case.key)

    def entries() -> Iterator[dict[str, Any]]:
        for cases in track(groups, len(groups), "Writing the samples"):
            first = cases[0]
            try:
                sample = load_cases(cases, first.target_size(image_size))
            except SampleError as error:
                notes.append(f"Left out samples of {first.source.name}: {error}")
                continue
            context, targets = [first.number(i) for i in first.context], [case.number(case.target) for case in cases]
            index[first.key] = {"context": context, "target": targets}
            views = dict(zip((*context, *targets), (*sample.context, *sample.targets), strict=True))
            photos = {number: as_png(view) for number, view in views.items()}
            # The first photo stands in for the unused frames, so that the others keep their numbers.
            numbers = [number if number in views else context[0] for number in range(max(views) + 1)]
            yield chunk_entry(first.key, [views[n].camera for n in numbers], [photos[n] for n in numbers])

    write_chunks(folder / CHUNK_FOLDER, entries())
    if not index:
        raise InputError("\n".join(["There is no sample to write.", *protocol.notes, *notes]))
    (folder / INDEX_FILE).write_bytes(json.dumps(index).encode())
    return sum(len(entry["target"]) for entry in index.values()), [*protocol.notes, *notes]


def as_png(view: View) -> bytes:
    to_picture(view.image).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@dataclass(frozen=True)
class FolderScorer:
    """Its renders, or else its Gaussians, which are in the data's own frame and units and are drawn over black."""

    folder: Path
    objective: Objective
    image_size: int

    def description(self) -> dict[str, Any]:
        unknown = dict.fromkeys(("context_poses_given", "refine", "match_threshold"))
        return unknown | {"lpips_network": self.objective.settings.lpips_network}

    def alignment(self, trust_metres: bool) -> str:
        return "the method's own"

    def file_for(self, case: Case) -> Path | None:
        return next(filter(Path.is_file, (self.folder / render_name(case), self.folder / f"{case.key}.ply")), None)

    def require_all(self, cases: Sequence[Case]) -> None:
        """A mean over the samples that a method chose to answer would compare with nothing."""
        missing = [case for case in cases if self.file_for(case) is None]
        for case in missing:
            try:
                is_scored = bool(load_cases([case], self.image_size).targets[0].valid.any())
            except SampleError:
                is_scored = False
            if is_scored:
                raise (NoRendersError if len(missing) == len(cases) else InputError)(
                    f"{self.folder} has nothing for {len(missing)} of the {len(cases)} samples. The first would be "
                    f"{render_name(case)} or {case.key}.ply. Pass the flags that chose the method's samples."
                )

    @torch.no_grad()
    def score_cases(self, cases: Sequence[Case]) -> list[Score]:
        """Without true depth there is no visibility mask, since ours comes from the network's points."""
        device, scores = next(self.objective.parameters()).device, []
        sample, read_splat = load_cases(cases, self.image_size).to(device), lru_cache(1)(read_ply)
        for case, target in zip(cases, sample.targets, strict=True):
            visible, nothing = truly_visible(sample, target), torch.zeros_like(target.image[..., 0])
            visible = nothing.bool() if visible is None else visible
            if (path := self.file_for(case)) is None:  # the target is wholly masked
                rendering, metrics = Rendering(target.image, nothing, nothing), {}
            elif path.suffix == ".ply":
                rendering = render(read_splat(path).map(lambda tensor: tensor.to(device)), target.camera)
                metrics = depth_metrics(rendering.depth, target, visible)
            else:
                rendering, metrics = Rendering(read_render(path, target).to(device), nothing, nothing), {}
            colour = rendering.colour.clamp(0, 1)
            metrics = image_metrics(colour, target.image, target.valid, visible, self.objective.lpips) | metrics
            scores.append(Score(finite(metrics), sample.context, target, rendering, visible))
        return scores


def read_render(path: Path, target: View) -> Float[Tensor, "height width 3"]:
    height, width = target.camera.size
    with opened(path) as file:
        if file.size != (width, height):
            raise InputError(
                f"{path} is {file.width} x {file.height} pixels, and its target is {width} x {height}. "
                "Render it at that size, or pass the --image-size that the samples were made with."
            )
        return torch.from_numpy(np.asarray(to_srgb(file).convert("RGB")) / np.float32(255))
