"""The config of a run. It works from any directory, and after the run's folder has moved."""

import sys
import traceback
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import yaml
from nerfstudio.configs.base_config import ViewerConfig
from nerfstudio.engine.trainer import TrainerConfig
from tyro.conf import Suppress

from macsplat_ns.devices import choose_device
from macsplat_ns.errors import InputError, exit_on_input_error
from macsplat_ns.formats.writing import write_whole
from macsplat_ns.network.settings import absolute_if_local
from macsplat_ns.network.weights.trained import newest_checkpoint, step_of
from macsplat_ns.plugin.loop import MacSplatTrainer
from macsplat_ns.plugin.model import PARAMETER_GROUP
from macsplat_ns.plugin.pipeline import MacSplatPipelineConfig
from macsplat_ns.plugin.preview import CHOICE_FILE
from macsplat_ns.plugin.resuming import choose_start_and_folder, pass_signals_to_ranks, take_up_earlier_run
from macsplat_ns.plugin.viewing import LOOPBACK


@dataclass
class MacSplatTrainerConfig(TrainerConfig):
    """Train MAC-Splat on pairs of photos from many scenes."""

    _target: type = field(default_factory=lambda: MacSplatTrainer)
    pipeline: MacSplatPipelineConfig = field(default_factory=MacSplatPipelineConfig)
    gradient_accumulation_steps: dict[str, int] = field(default_factory=lambda: {PARAMETER_GROUP: 1})
    """Batches in each step. It gives the same update as that many times the pairs."""
    moved_to: Suppress[Path | None] = None
    """The run's folder, if it is not where the other fields say."""

    # Inherited options that would have no effect, hidden from --help.
    mixed_precision: Suppress[bool] = False  # half precision would reach the camera geometry
    use_grad_scaler: Suppress[bool] = False
    log_gradients: Suppress[bool] = False
    load_scheduler: Suppress[bool] = True

    def pairs_per_rank(self) -> int:
        return self.pipeline.datamanager.pairs_per_step * self.gradient_accumulation_steps.get(PARAMETER_GROUP, 1)

    def get_base_dir(self) -> Path:
        return self.moved_to or super().get_base_dir()

    def __setattr__(self, name: str, value: Any) -> None:
        """`ns-viewer` replaces a run's viewer settings with its own, whose default host is every interface."""
        is_default_host = name == "viewer" and value.websocket_host == ViewerConfig.websocket_host
        if is_default_host and not was_typed("--viewer.websocket-host"):
            value = replace(value, websocket_host=LOOPBACK)
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """YAML calls this. A config.yml that lies beside checkpoints belongs to them, wherever they were written."""
        vars(self).update(state)
        resumed = opened_to_train()
        if resumed:  # for `save_config`, which must leave the record of the run's own command as it is
            vars(self)["_is_reopened"] = True
        if (path := resumed or opened_to_view()) is None:
            return
        folder = path.resolve().parent
        if (newest := newest_checkpoint(folder / self.relative_model_dir)) is None:
            return
        if folder != self.get_base_dir():
            self.moved_to = folder
        self.pipeline.datamanager.preview_file = folder / CHOICE_FILE
        if resumed:
            self.load_dir = newest.parent
        if self.load_step is None:
            self.load_step = step_of(newest)  # nerfstudio's own search trips over stray files

    @exit_on_input_error()
    def save_config(self) -> None:
        """`ns-train` calls this once, with every flag applied and before it builds anything."""
        self.check_flags()
        data, model = self.pipeline.datamanager, self.pipeline.model
        self.data = data.data = data.data and data.data.expanduser().resolve()
        self.output_dir = self.output_dir.expanduser().resolve()
        model.network = model.network.with_absolute_paths()
        if model.objective.lpips_weights is not None:
            model.objective = replace(model.objective, lpips_weights=absolute_if_local(model.objective.lpips_weights))
        self.set_experiment_name()
        launch = None if vars(self).pop("_is_reopened", False) else take_up_earlier_run(self)
        choose_start_and_folder(self)
        data.seed, data.image_size = self.machine.seed, model.network.image_size
        data.context_views, data.total_steps = model.network.context_views, self.max_num_iterations
        data.preview_file = self.get_base_dir() / CHOICE_FILE
        if self.machine.machine_rank == 0:
            write_whole(self.get_base_dir() / "config.yml", yaml.dump(self).encode())
            if launch is not None:
                launch.write(self.get_base_dir())
        if self.machine.num_devices * self.machine.num_machines > 1:
            pass_signals_to_ranks()

    def check_flags(self) -> None:
        if self.pipeline.datamanager.data is None:
            raise InputError(
                "Name the photos to train on with --data PATH, or resume with --load-config RUN/config.yml."
            )
        if min(self.max_num_iterations, self.pipeline.datamanager.pairs_per_step, self.pairs_per_rank()) < 1:
            raise InputError("A run needs at least one step, and a step at least one pair.")
        self.pipeline.model.network.check()
        self.pipeline.model.objective.check()
        devices, gpus = self.machine.num_devices, torch.cuda.device_count()
        if devices * self.machine.num_machines > 1 and gpus < devices:
            raise InputError(
                f"nerfstudio needs a GPU for each of several ranks. --machine.num-devices is {devices}, "
                f"and this machine has {gpus}."
            )
        self.check_device()

    def check_device(self) -> None:
        """A run takes days, so it does not settle for the CPU. It builds gsplat now, while no rank can time out."""
        try:
            if (device := choose_device(self.machine.device_type)).type == "cuda":
                from macsplat_ns.render.gsplat_build import load_gsplat

                load_gsplat(device, retry=True)
        except InputError as error:
            raise InputError(f"{error}\nTo train on the CPU, pass --machine.device-type cpu.") from error


def opened_to_view() -> Path | None:
    """By `ns-eval`, `ns-viewer`, `ns-render` or `ns-export`."""
    return variables_of("nerfstudio/utils/eval_utils.py", "eval_setup").get("config_path")


def opened_to_train() -> Path | None:
    """By `ns-train --load-config`."""
    return getattr(variables_of("nerfstudio/scripts/train.py", "main").get("config"), "load_config", None)


def was_typed(flag: str) -> bool:
    """tyro takes underscores for hyphens, and a value after an equals sign."""
    return any(word.partition("=")[0].replace("_", "-") == flag for word in sys.argv[1:])


def variables_of(file: str, function: str) -> dict:
    """nerfstudio hands YAML only a file's text, so the path is taken from its stack frame."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == function and Path(frame.f_code.co_filename).match(file):
            return frame.f_locals
    return {}
