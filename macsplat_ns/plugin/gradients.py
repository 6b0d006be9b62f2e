"""One step's gradient: the mean over the usable samples of all ranks, one at a time. The others are counted."""

import math
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import torch
from jaxtyping import Float
from nerfstudio.utils import comms
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from macsplat_ns.errors import InputError, SampleError
from macsplat_ns.evaluation.metrics import Metrics
from macsplat_ns.objective.total import Losses
from macsplat_ns.plugin.datamanager import Draw
from macsplat_ns.plugin.model import MacSplatModel
from macsplat_ns.plugin.ranks import gather

LOG_FILE = "skipped.txt"
MOST_IN_A_ROW = 20


@dataclass(frozen=True)
class Outcome:
    """Of one sample."""

    losses: Metrics = field(default_factory=dict)
    metrics: Metrics = field(default_factory=dict)
    fault: str | None = None
    """Why it was skipped."""
    error: InputError | OSError | None = None
    """What went wrong that is not the sample's fault, such as a missing compiler. It stops the run."""

    @staticmethod
    def of(losses: Losses) -> "Outcome":
        return Outcome({name: loss.item() for name, loss in losses.weighted.items()}, losses.metrics)


class SampleLoss(nn.Module):
    """It lists only the trained parameters, so that DistributedDataParallel leaves the frozen ones alone."""

    def __init__(self, model: MacSplatModel) -> None:
        super().__init__()
        self.trained = nn.ParameterList(model.network.trained_parameters().values())
        self.losses_of = model.forward

    def forward(self, draw: Draw) -> tuple[Float[Tensor, ""], Outcome]:
        torch.manual_seed(draw.seed)
        try:
            losses = self.losses_of(draw.sample.result())
            require_finite(outcome := Outcome.of(losses))
            return torch.stack(list(losses.weighted.values())).sum(), outcome
        except (SampleError, torch.linalg.LinAlgError) as error:  # pyright: ignore[reportPrivateImportUsage]
            outcome = Outcome(fault=f"{draw.name}: {error}")
        except (InputError, OSError) as error:
            outcome = Outcome(error=error)
        # The other ranks wait for this one's backward pass, so it has one, of zeros.
        return 0 * torch.stack([parameter.sum() for parameter in self.trained]).sum(), outcome


def require_finite(outcome: Outcome) -> None:
    if broken := [name for name, loss in outcome.losses.items() if not math.isfinite(loss)]:
        raise SampleError(f"The {broken[0]} loss is not finite. If no photo is to blame, lower the learning rate.")


class Gradients:
    def __init__(self, model: MacSplatModel) -> None:
        loss = SampleLoss(model)
        self.parameters = list(loss.trained)
        self.loss = loss if comms.get_world_size() == 1 else DistributedDataParallel(loss, find_unused_parameters=True)

    def compute(self, draws: list[Draw]) -> list[Outcome]:
        """Sets the gradients, or clears them if no sample is usable. Returns every rank's outcomes."""
        self.loss.zero_grad()
        outcomes = []
        for draw in draws:
            keeps_own = isinstance(self.loss, DistributedDataParallel) and draw is not draws[-1]
            with self.loss.no_sync() if keeps_own else nullcontext():  # pyright: ignore[reportCallIssue]
                loss, outcome = self.loss(draw)
                loss.backward()
            outcomes.append(outcome)
        outcomes = gather(outcomes)
        for outcome in outcomes:
            if outcome.error is not None:
                raise outcome.error

        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        if not torch.nn.utils.get_total_norm(gradients).isfinite():  # the ranks hold the same ones by now
            outcomes = [Outcome(fault="A gradient is not finite. If no photo is to blame, lower the learning rate.")]
        if usable := sum(outcome.fault is None for outcome in outcomes):
            for gradient in gradients:
                gradient *= comms.get_world_size() / usable  # the ranks' sums have been averaged
        else:
            self.loss.zero_grad()
        return outcomes


@dataclass
class Skips:
    log: Path
    """Reasons go to a file, because nerfstudio's progress table draws over the terminal."""
    total: int = 0
    in_a_row: int = 0

    def count(self, step: int, outcomes: list[Outcome]) -> None:
        faults = [outcome.fault for outcome in outcomes if outcome.fault is not None]
        self.total += len(faults)
        self.in_a_row = self.in_a_row + len(faults) if len(faults) == len(outcomes) else 0
        for fault in faults:
            self.note(step, fault)
        if self.in_a_row >= MOST_IN_A_ROW:
            raise InputError(f"{self.in_a_row} samples in a row were skipped; see {self.log}. The last:\n{faults[-1]}")

    def note(self, step: int, fault: str) -> None:
        if comms.is_main_process():
            with self.log.open("a", encoding="utf-8", errors="backslashreplace") as log:
                print(f"Step {step}: {fault}", file=log)
