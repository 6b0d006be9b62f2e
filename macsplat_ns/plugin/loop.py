"""The training loop. A step depends only on its number and the state that is saved, so a run resumes exactly."""

import os
import time
import uuid
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from filelock import FileLock, Timeout
from nerfstudio.engine.optimizers import Optimizers
from nerfstudio.engine.trainer import Trainer, TrainerConfig
from nerfstudio.utils import comms, profiler, writer
from nerfstudio.utils.decorators import check_eval_enabled
from nerfstudio.utils.misc import step_check
from nerfstudio.utils.writer import EventName, TimeWriter

from macsplat_ns.errors import InputError, SampleError, exit_on_input_error
from macsplat_ns.evaluation.metrics import average
from macsplat_ns.evaluation.subjects import RunRecord
from macsplat_ns.network.weights.trained import read_checkpoint, write_checkpoint
from macsplat_ns.plugin.gradients import LOG_FILE, Gradients, Outcome, Skips
from macsplat_ns.plugin.launches import note_interruption
from macsplat_ns.plugin.model import PARAMETER_GROUP
from macsplat_ns.plugin.pipeline import MacSplatPipeline
from macsplat_ns.plugin.ranks import failing_together, gather
from macsplat_ns.plugin.resuming import SCHEDULER_SIGNALS, STEPS, deferred_signals, how_to_resume, plan_of, say
from macsplat_ns.signals import exit_on_ctrl_c, get_exit_status

if TYPE_CHECKING:
    from macsplat_ns.plugin.trainer import MacSplatTrainerConfig


class MacSplatTrainer(Trainer):
    config: "MacSplatTrainerConfig"
    pipeline: MacSplatPipeline

    @exit_on_input_error()
    @exit_on_ctrl_c()
    def setup(self, test_mode: Any = "val") -> None:
        self.skips = Skips(self.base_dir / LOG_FILE)
        self.log_id = uuid.uuid4().hex[:16]
        super().setup(test_mode)
        if len(set(gather([self._start_step]))) > 1:
            raise InputError("The machines found different checkpoints. Give each the same one.")
        self.step = self.saved_step = self._start_step - 1
        self.gradients = Gradients(self.pipeline.model)

    def setup_optimizers(self) -> Optimizers:
        """With no scheduler, whose state would overrule the flags of a resumed run."""
        group = self.config.optimizers[PARAMETER_GROUP] | {"scheduler": None}
        optimisers = Optimizers({PARAMETER_GROUP: group}, self.pipeline.get_param_groups())
        # One optimiser with a second rate, so that the gradient is clipped as a whole.
        optimiser = optimisers.optimizers[PARAMETER_GROUP]
        if backbone := [each for each in self.pipeline.model.network.backbone.parameters() if each.requires_grad]:
            optimiser.param_groups[0]["params"] = optimiser.param_groups[0]["params"][: -len(backbone)]
            optimiser.add_param_group({"params": backbone})
        return optimisers

    @exit_on_ctrl_c()
    def train(self) -> None:
        lock = FileLock(self.base_dir / ".lock", blocking=False) if comms.is_main_process() else nullcontext()
        try:
            with lock, deferred_signals() as signals:
                self.run_steps(signals)
        except Timeout:
            raise SystemExit(f"Error: Another process is training in {self.base_dir}.") from None
        except (InputError, OSError) as error:  # such as a full disk
            message = f"Error: {error}\n{how_to_resume(self.config)}"
            raise SystemExit(message if comms.is_main_process() else 1) from None
        if comms.is_main_process():
            if self.skips.total:
                say(f"Skipped samples: {self.skips.total}. {self.skips.log} says why.")
            self._after_train()

    def run_steps(self, signals: list[int]) -> None:
        config = self.config
        if comms.is_main_process():
            RunRecord.of(self.pipeline.datamanager.sampler.splits, config.pipeline.model.objective).write(self.base_dir)
        self._init_viewer_state()
        for step in range(self._start_step, config.max_num_iterations):
            self.leave_if_asked(signals)
            # Only the first rank has the viewer. The others would time out if they waited for it inside a step.
            while any(gather([self.training_state == "paused"])):
                time.sleep(0.05)
                self.leave_if_asked(signals)
            with self.train_lock, TimeWriter(writer, EventName.ITER_TRAIN_TIME, step=step) as timer:
                outcomes = self.train_iteration(step)
            self.step = step
            self.skips.count(step, outcomes)
            self.log(outcomes, timer.duration)
            if step_check(step, config.steps_per_save) or step + 1 == config.max_num_iterations:
                self.save_checkpoint(step)
            self.leave_if_asked(signals)
            with self.train_lock:
                self.eval_iteration(step)
            self._update_viewer_state(step)
            writer.write_out_storage()

    @profiler.time_function
    def train_iteration(self, step: int) -> list[Outcome]:
        self.pipeline.train()
        outcomes = self.gradients.compute(self.pipeline.datamanager.draws(step, self.config.pairs_per_rank()))
        settings = self.config.optimizers[PARAMETER_GROUP]
        factor = settings["scheduler"].setup().factor(step, self.config.max_num_iterations)
        rates = {PARAMETER_GROUP: settings["optimizer"].lr, "backbone": self.config.pipeline.model.network.backbone_lr}
        for name, group in zip(rates, self.optimizers.optimizers[PARAMETER_GROUP].param_groups, strict=False):
            group["lr"] = rates[name] * factor
            writer.put_scalar(f"learning_rate/{name}", group["lr"], step)
        self.optimizers.optimizer_step_all()  # it leaves a parameter that has no gradient alone
        return outcomes

    def log(self, outcomes: list[Outcome], seconds: float) -> None:
        step, rays = self.step, self.world_size * self.pipeline.datamanager.get_train_rays_per_batch()
        writer.put_time(EventName.TRAIN_RAYS_PER_SEC.value, rays / max(seconds, 1e-3), step)  # it paces the viewer
        if step_check(step, self.config.logging.steps_per_log, run_at_zero=True):
            log_outcomes("Train", outcomes, step)
            writer.put_scalar("Skipped Samples", self.skips.total, step)
            writer.put_scalar("GPU Memory (MB)", torch.cuda.max_memory_allocated() / 2**20, step)

    @check_eval_enabled
    @profiler.time_function
    def eval_iteration(self, step: int) -> None:
        try:
            log_evaluation(self.pipeline, self.config, step)
        except SampleError as error:  # a damaged held-out photo is no reason to stop
            self.skips.note(step, f"Evaluation: {error}")

    def leave_if_asked(self, signals: list[int]) -> None:
        """A signal to one rank stops them all."""
        if received := gather(signals[:1]):
            self.save_checkpoint(self.step)
            if comms.is_main_process():
                if received[0] in SCHEDULER_SIGNALS:
                    note_interruption(self.base_dir)
                say(f"\nStopped after {self.step + 1} steps. {how_to_resume(self.config)}")
            raise SystemExit(get_exit_status(received[0]))

    def save_checkpoint(self, step: int) -> None:
        if step != self.saved_step:
            with failing_together():
                if comms.is_main_process():
                    write_checkpoint(self.checkpoint_dir, self.state(step), self.config.save_only_latest_checkpoint)
            self.saved_step = step

    def state(self, step: int) -> dict[str, Any]:
        return {
            "step": step,
            "pipeline": self.pipeline.state_dict(),
            "optimizers": {name: optimiser.state_dict() for name, optimiser in self.optimizers.optimizers.items()},
            "plan": plan_of(self.config),
            "skipped": self.skips.total,
            "log_id": self.log_id,
        }

    def _load_checkpoint(self) -> None:
        """nerfstudio calls this just before it opens its logs. It takes Weights & Biases' run from the environment."""
        if self.config.load_checkpoint is not None:
            self.restore(read_checkpoint(self.config.load_checkpoint))
        if self.config.is_wandb_enabled():
            self.log_id = os.environ.setdefault("WANDB_RUN_ID", self.log_id)
            os.environ.setdefault("WANDB_RESUME", "allow")

    def restore(self, state: dict[str, Any]) -> None:
        self.pipeline.load_pipeline(state["pipeline"], state["step"])
        # By name, since the parameters' order may change between releases. The optimiser's settings stay the flags'.
        names, optimiser = list(state["pipeline"]), self.optimizers.optimizers[PARAMETER_GROUP]
        places = {name: place for place, name in enumerate(self.pipeline.model.network.trained_parameters())}
        moments = {places[names[then]]: value for then, value in state["optimizers"][PARAMETER_GROUP]["state"].items()}
        optimiser.load_state_dict(optimiser.state_dict() | {"state": moments})
        self._start_step, self.skips.total = state["step"] + 1, state.get("skipped", 0)
        if self._start_step < state.get("plan", {}).get(STEPS, 0):  # what follows a finished run is another run
            self.log_id = state.get("log_id", self.log_id)
        say(f"Resuming after {self._start_step} steps, from {self.config.load_checkpoint}.")


def log_outcomes(kind: str, outcomes: list[Outcome], step: int) -> None:
    """To TensorBoard, under nerfstudio's names."""
    if losses := average([outcome.losses for outcome in outcomes]):
        writer.put_scalar(f"{kind} Loss", sum(losses.values()), step)
        writer.put_dict(f"{kind} Loss Dict", losses, step)
        writer.put_dict(f"{kind} Metrics Dict", average([outcome.metrics for outcome in outcomes]), step)


def log_evaluation(pipeline: MacSplatPipeline, config: TrainerConfig, step: int) -> None:
    """What the ranks share comes first, so that a failure of the rest leaves none of them waiting."""
    if step_check(step, config.steps_per_eval_all_images):
        writer.put_dict("Eval Images Metrics Dict (all images)", pipeline.held_out_metrics(), step)
    if comms.is_main_process() and step_check(step, config.steps_per_eval_image):
        metrics, images = pipeline.get_eval_image_metrics_and_images(step)
        writer.put_dict("Eval Images Metrics", metrics, step)
        for name, image in images.items():
            writer.put_image(f"Eval Images/{name}", image, step)
    if comms.is_main_process() and step_check(step, config.steps_per_eval_batch):
        log_outcomes("Eval", [Outcome.of(losses) for losses in pipeline.held_out_losses()], step)
