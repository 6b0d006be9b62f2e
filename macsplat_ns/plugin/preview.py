"""The pair on show. nerfstudio's viewer, renderer and exporter expect one scene, and this is the one they get."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import UInt8
from nerfstudio.data.datasets.base_dataset import InputDataset

from macsplat_ns.data.sampling import Sampler, Selection, load_sample
from macsplat_ns.errors import InputError
from macsplat_ns.geometry.views import Sample
from macsplat_ns.plugin.viewing import as_parsed

CHOICE_FILE = "preview.json"


@dataclass(frozen=True)
class Preview:
    scene: str
    pair: str
    sample: Sample
    dataset: "PreviewDataset"


class Previews:
    """The pairs to choose from. The choice is kept in the run's folder, so `ns-render` and `ns-export` follow it."""

    def __init__(self, sampler: Sampler, image_size: int, choice_file: Path | None) -> None:
        self.sampler, self.image_size, self.choice_file = sampler, image_size, choice_file
        choice = read_choice(choice_file)
        self.current = self.first_readable(choice.get("scene"), choice.get("pair"))

    def first_readable(self, chosen_scene: str | None, chosen_pair: str | None) -> Preview:
        """One damaged photo must not keep a run from starting."""
        fault = InputError(f"No scene has two photos that overlap by {self.sampler.overlap}. Lower the overlap.")
        for scene in sorted(self.sampler.scene_names, key=lambda name: name != chosen_scene):
            for pair in sorted(self.pairs(scene), key=lambda name: name != chosen_pair):
                try:
                    return self.load(scene, pair)
                except InputError as error:
                    fault = error
        raise fault

    def pairs(self, scene: str) -> dict[str, Selection]:
        return {pair_name(selection): selection for selection in self.sampler.previews(scene)}

    def load(self, scene: str, pair: str | None) -> Preview:
        """That pair of the scene or, if it has no such pair, its first."""
        pairs = self.pairs(scene)
        if not pairs:
            raise InputError(f"{scene} has no two photos that overlap enough and were taken from different places.")
        pair = pair if pair in pairs else next(iter(pairs))
        sample = load_sample(pairs[pair], self.image_size)
        return Preview(scene, pair, sample, PreviewDataset(pairs[pair], sample))

    def choose(self, scene: str, pair: str | None) -> None:
        self.current = self.load(scene, pair)
        if self.choice_file is not None:
            with suppress(OSError):  # a read-only run can still be viewed
                self.choice_file.write_text(json.dumps({"scene": scene, "pair": self.current.pair}))


def pair_name(selection: Selection) -> str:
    return " + ".join(frame.image_path.name for frame in selection.context)


def read_choice(path: Path | None) -> dict[str, str]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes())) if path else {}
    return {}


class PreviewDataset(InputDataset):
    """The sample's views in order from one context camera to the other, which `ns-render interpolate` follows."""

    def __init__(self, selection: Selection, sample: Sample) -> None:
        direction = sample.context[1].camera.position - sample.context[0].camera.position
        members = zip((*selection.context, *selection.targets), (*sample.context, *sample.targets), strict=True)
        frames, self.views = zip(*sorted(members, key=lambda m: float(m[1].camera.position @ direction)), strict=True)
        self.outputs = as_parsed([frame.image_path for frame in frames], [view.camera for view in self.views])
        super().__init__(self.outputs)

    def get_numpy_image(self, image_idx: int) -> UInt8[np.ndarray, "height width 3"]:
        return (255 * self.views[image_idx].image).round().byte().numpy()
