"""AdamW and the learning-rate schedules. nerfstudio has no AdamW, and its schedules do not stretch to the run."""

import math
from dataclasses import dataclass, field
from typing import Literal

from nerfstudio.engine.optimizers import OptimizerConfig
from nerfstudio.engine.schedulers import Scheduler, SchedulerConfig
from torch.optim import AdamW

WARM_UP_SHARE = 0.03


@dataclass
class AdamWConfig(OptimizerConfig):
    """AdamW, with gradient clipping."""

    _target: type = AdamW
    lr: float = 1e-5
    """The highest learning rate."""
    max_norm: float | None = 0.5
    """Gradients are clipped to this norm."""
    weight_decay: float = 0.05
    """Decoupled from the gradient."""


@dataclass
class ScheduleConfig(SchedulerConfig):
    """The learning rate over the run, whatever its length."""

    _target: type = field(default_factory=lambda: Schedule)
    shape: Literal["drop", "cosine"] = "drop"
    """Divide the rate by 10 halfway, or warm up and then follow a cosine to zero."""


class Schedule(Scheduler):
    config: ScheduleConfig

    def factor(self, step: int, total_steps: int) -> float:
        progress = (step + 0.5) / total_steps
        if self.config.shape == "drop":
            return 1.0 if progress < 0.5 else 0.1
        return min(progress / WARM_UP_SHARE, 1) * (1 + math.cos(math.pi * progress)) / 2
