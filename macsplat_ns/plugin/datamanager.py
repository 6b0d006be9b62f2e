"""The data manager: samples of context views and their targets, from many scenes."""

import itertools
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from nerfstudio.data.datamanagers.base_datamanager import DataManager, VanillaDataManager, VanillaDataManagerConfig
from nerfstudio.data.dataparsers.base_dataparser import DataparserOutputs
from nerfstudio.data.utils.dataloaders import FixedIndicesEvalDataloader
from nerfstudio.utils import comms
from tyro.conf import Suppress

from macsplat_ns.data.datasets import read_splits
from macsplat_ns.data.overlap import DEFAULT_OVERLAP
from macsplat_ns.data.sampling import Pending, Sampler, Selection, load_sample, prefetch
from macsplat_ns.evaluation.cases import Protocol, Split
from macsplat_ns.evaluation.protocols import case_of, choose_protocol
from macsplat_ns.evaluation.settings import EvaluationSettings
from macsplat_ns.evaluation.subjects import Subject
from macsplat_ns.geometry.views import Sample
from macsplat_ns.plugin.preview import PreviewDataset, Previews, pair_name


# `ns-render dataset` and `spiral` accept only the vanilla classes and their subclasses.
@dataclass
class PairDataManagerConfig(VanillaDataManagerConfig):
    """How samples are drawn."""

    _target: type = field(default_factory=lambda: PairDataManager)
    data: Path | None = None
    """A ScanNet++ root, a folder of captures, or one scene."""
    pairs_per_step: int = 4
    """Context pairs in each training step, on each device."""
    targets_per_pair: int = 3
    """Target views rendered from each pair."""
    targets_between: bool = False
    """Train on the targets nearest to the middle of each pair. Far ones teach a small network to blur."""
    overlap: float = DEFAULT_OVERLAP
    """The least share of a view that a context view must see."""
    pose_noise: float = 0.0
    """For studies: turn each training camera at random, by this many degrees about each axis."""
    eval_samples_per_scene: int = EvaluationSettings.samples_per_scene
    """Samples that `ns-eval` scores for each held-out scene, in each split."""
    eval_samples_while_training: int = 200
    """Held-out samples scored during training, at most."""

    # The trainer's config fills these in.
    seed: Suppress[int] = 0
    image_size: Suppress[int] = 512
    context_views: Suppress[int] = 2
    total_steps: Suppress[int] = 1
    preview_file: Suppress[Path | None] = None

    # Inherited options about rays, hidden from --help.
    dataparser: Suppress[Any] = None
    masks_on_gpu: Suppress[bool] = False
    images_on_gpu: Suppress[bool] = False
    train_num_rays_per_batch: Suppress[int] = 0
    train_num_images_to_sample_from: Suppress[int] = -1
    train_num_times_to_repeat_images: Suppress[int] = -1
    eval_num_rays_per_batch: Suppress[int] = 0
    eval_num_images_to_sample_from: Suppress[int] = -1
    eval_num_times_to_repeat_images: Suppress[int] = -1
    eval_image_indices: Suppress[Any] = None
    collate_fn: Suppress[Any] = None
    camera_res_scale_factor: Suppress[float] = 1.0
    patch_size: Suppress[int] = 1
    pixel_sampler: Suppress[Any] = None


@dataclass(frozen=True)
class Draw:
    """A training sample, which may still be loading or may fail to."""

    selection: Selection
    sample: Future[Sample]
    seed: int
    """For whatever is random in its losses."""

    @property
    def name(self) -> str:
        return f"{self.selection.scene.name}, {pair_name(self.selection)}"


def sample_seed(run_seed: int, index: int) -> int:
    return hash((run_seed, index)) % 2**32  # Python salts the hashes of strings, but not of numbers


class PairDataManager(VanillaDataManager):
    config: PairDataManagerConfig

    def __init__(
        self,
        config: PairDataManagerConfig,
        device: torch.device | str = "cpu",
        test_mode: str = "val",
        world_size: int = 1,
        **_: Any,
    ) -> None:
        self.config, self.device, self.test_mode, self.world_size = config, device, test_mode, world_size
        self.sampler = Sampler(
            read_splits(self.get_datapath()),
            config.overlap,
            config.targets_per_pair,
            config.targets_between,
            config.context_views,
        )
        self.previews = Previews(self.sampler, config.image_size, config.preview_file)
        self._training: Iterator[Pending] | None = None
        DataManager.__init__(self)  # the vanilla constructor would read one scene and cache all its images

    def draws(self, step: int, count: int) -> list[Draw]:
        """This rank's share of the step. The ranks together get what one would, with a larger batch."""
        seed, stride = self.config.seed, self.world_size * count
        first = step * stride + comms.get_rank() * count
        if self._training is None:
            indices = (start + offset for start in itertools.count(first, stride) for offset in range(count))
            total = stride * self.config.total_steps
            selections = (self.sampler.training(seed, index, index / total) for index in indices)
            self._training = prefetch(
                (replace(each, pose_noise=self.config.pose_noise) for each in selections), self.config.image_size
            )
        return [Draw(*next(self._training), sample_seed(seed, first + i)) for i in range(count)]

    def protocol(self) -> Protocol:
        subject = Subject.held_out(self.sampler.splits)
        count, views = self.config.eval_samples_per_scene, self.config.context_views
        return choose_protocol(subject, self.get_datapath(), None, count, views)

    def training_protocol(self) -> Protocol:
        """This rank's share of a few held-out samples, as hard as those that are trained on."""
        subject = Subject.held_out(self.sampler.splits)
        sources = {source.name: source for source in subject.sources}
        limit = min(self.config.eval_samples_while_training, self.config.eval_samples_per_scene * len(sources))
        cases = [case_of(sources[each.scene.name], each) for each in self.sampler.evaluation(limit)]
        return Protocol(subject.description, [Split("held_out", "seeded", cases[comms.get_rank() :: self.world_size])])

    def held_out(self, count: int) -> list[Sample]:
        return [load_sample(each, self.config.image_size).to(self.device) for each in self.sampler.evaluation(count)]

    # What nerfstudio's commands ask for. They are shown only the previewed pair.

    @property
    def train_dataset(self) -> PreviewDataset:
        return self.previews.current.dataset

    @property
    def eval_dataset(self) -> PreviewDataset:
        return self.train_dataset

    @property
    def train_dataparser_outputs(self) -> DataparserOutputs:
        return self.train_dataset.outputs

    @property
    def eval_dataloader(self) -> FixedIndicesEvalDataloader:
        return FixedIndicesEvalDataloader(self.eval_dataset, device=self.device)

    def setup_train(self) -> None:
        pass

    setup_eval = setup_train

    def get_datapath(self) -> Path:
        assert self.config.data is not None
        return self.config.data

    def get_train_rays_per_batch(self) -> int:
        return self.config.pairs_per_step * self.config.targets_per_pair * self.config.image_size**2
