"""The pipeline: joins data and model for training and evaluation, and decides what a checkpoint holds."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nerfstudio.pipelines.base_pipeline import Pipeline, VanillaPipeline, VanillaPipelineConfig
from nerfstudio.utils.rich_utils import CONSOLE
from nerfstudio.viewer.viewer_elements import ViewerControl
from PIL.Image import Image
from torch import Tensor

from macsplat_ns.devices import working_or_cpu
from macsplat_ns.errors import InputError, SampleError, exit_on_input_error
from macsplat_ns.evaluation.cases import Case
from macsplat_ns.evaluation.metrics import Metrics, average
from macsplat_ns.evaluation.pictures import comparison, rendered_depth
from macsplat_ns.evaluation.results import score_protocol
from macsplat_ns.evaluation.scoring import Score, Scorer
from macsplat_ns.network.weights.trained import TrainedWeights
from macsplat_ns.objective.total import Losses, Objective
from macsplat_ns.plugin.datamanager import PairDataManager, PairDataManagerConfig
from macsplat_ns.plugin.model import MacSplatModel, MacSplatModelConfig
from macsplat_ns.plugin.panel import PairPanel
from macsplat_ns.plugin.ranks import failing_together, gather


@dataclass
class MacSplatPipelineConfig(VanillaPipelineConfig):
    """The data, the network and the losses."""

    _target: type = field(default_factory=lambda: MacSplatPipeline)
    datamanager: PairDataManagerConfig = field(default_factory=PairDataManagerConfig)
    model: MacSplatModelConfig = field(default_factory=MacSplatModelConfig)


class MacSplatPipeline(VanillaPipeline):
    datamanager: PairDataManager
    model: MacSplatModel

    @exit_on_input_error()
    def __init__(
        self,
        config: MacSplatPipelineConfig,
        device: torch.device | str,
        test_mode: str = "val",
        world_size: int = 1,
        local_rank: int = 0,
        **_: Any,
    ) -> None:
        Pipeline.__init__(self)  # the vanilla constructor gives the model no way to reach the data
        if world_size > 1 and torch.device(device).type == "cuda":
            torch.cuda.set_device(local_rank)
        if test_mode != "val":  # nerfstudio's other commands take any card that PyTorch lists
            device = working_or_cpu(device)
        self.config, self.test_mode, self.world_size = config, test_mode, world_size
        self.datamanager = config.datamanager.setup(device=device, test_mode=test_mode, world_size=world_size)
        previews, model = self.datamanager.previews, config.model
        if test_mode == "val" and model.objective.correspondence_weight:
            self.require_depth()
        if test_mode != "val":  # a checkpoint follows, and the head that training began from may be gone
            model = replace(model, network=replace(model.network, fresh_head=True))
        self._model = model.setup(scene_box=None, num_train_data=0, previews=previews).to(device)
        self.viewer_control = ViewerControl()
        self.pair_panel = PairPanel(self.model, self.viewer_control)
        if test_mode == "val":
            # Missing LPIPS weights or held-out samples should stop a run before it starts.
            self.model.objective()
            self.datamanager.sampler.evaluation(1)
        if test_mode == "inference":
            CONSOLE.print(f"Scene {previews.current.scene}, photos {previews.current.pair}.", markup=False)

    def require_depth(self) -> None:
        if not self.datamanager.sampler.trains_on_depth():
            raise InputError(
                f"The correspondence loss needs true depth, and no training pair in {self.datamanager.get_datapath()} "
                "has any. Set --pipeline.model.objective.correspondence-weight to 0, or use data with depth."
            )

    def scorer(self) -> Scorer:
        return Scorer(self.model.network, self.model.objective())

    @torch.no_grad()
    def held_out_losses(self) -> list[Losses]:
        return [self.model(sample) for sample in self.datamanager.held_out(self.config.datamanager.pairs_per_step)]

    def held_out_metrics(self) -> Metrics:
        """Means over the few samples that are scored while training. The ranks share them."""
        rows = []
        with failing_together(), suppress(SampleError):  # this rank's share is empty, or none of it can be read
            rows = list(score_protocol(self.scorer(), self.datamanager.training_protocol()).metrics.values())
        return average(gather(rows))

    def get_eval_image_metrics_and_images(self, step: int) -> tuple[dict[str, float], dict[str, Tensor]]:
        """Always the first held-out sample, so that its pictures can be compared over the run."""
        score = self.scorer().scores(self.datamanager.held_out(1)[0])[0]
        images = {name: torch.from_numpy(np.array(picture)) / 255 for name, picture in pictures(score).items()}
        return score.metrics, images

    @exit_on_input_error()
    def get_average_eval_image_metrics(
        self, step: int | None = None, output_path: Path | None = None, get_std: bool = False
    ) -> dict[str, Any]:
        """For `ns-eval`: the whole protocol."""

        def save_pictures(index: int, _: Case, score: Score) -> None:
            if output_path is not None:
                for name, picture in pictures(score).items():
                    picture.save(output_path / f"eval_{name}_{index:04d}.png")

        protocol = self.datamanager.protocol()
        objective = Objective(protocol.scored_with(self.config.model.objective)).to(self.device)
        return score_protocol(Scorer(self.model.network, objective), protocol, save_pictures).summary()

    def state_dict(self, *_: Any, **__: Any) -> dict[str, Any]:
        trained = TrainedWeights.of(self.model.network)
        if not all(tensor.isfinite().all() for tensor in trained.tensors.values()):
            raise InputError("The weights are no longer finite, so they were not saved. Lower the learning rate.")
        return trained.to_state()

    @exit_on_input_error()
    def load_pipeline(self, loaded_state: Mapping[str, Any], step: int) -> None:
        origin = f"the checkpoint of step {step}"
        trained = TrainedWeights.from_state(loaded_state, origin)
        trained.load_into(self.model.network, origin)
        for name in ("image_size", "semantics_size", "background"):  # the weights fit whatever these are
            if (then := getattr(trained.settings, name)) != (now := getattr(self.model.network.settings, name)):
                CONSOLE.print(f"The checkpoint was trained with {name} {then}, and this run has {now}.", style="yellow")
        self.model.forget_prediction()


def pictures(score: Score) -> dict[str, Image]:
    return {"img": comparison(score), "depth": rendered_depth(score)}
