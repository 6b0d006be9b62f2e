"""Stopping and resuming: signals, which checkpoint a run starts from, and which folder it then writes to."""

import multiprocessing
import os
import shlex
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from nerfstudio.utils.rich_utils import CONSOLE

from macsplat_ns import slurm
from macsplat_ns.errors import InputError
from macsplat_ns.network.weights.trained import checkpoint_name, newest_checkpoint, read_checkpoint
from macsplat_ns.plugin.launches import Launch
from macsplat_ns.signals import get_exit_status

if TYPE_CHECKING:
    from macsplat_ns.plugin.trainer import MacSplatTrainerConfig

STEPS = "max-num-iterations"

SCHEDULER_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGUSR1")]
SIGNALS = (signal.SIGINT, *SCHEDULER_SIGNALS)
ECHO_SECONDS = 1.0  # launchers pass on a Ctrl-C that the terminal has already delivered


def plan_of(config: "MacSplatTrainerConfig") -> dict[str, int]:
    """What sets the schedule and the samples. A checkpoint carries it."""
    ranks = config.machine.num_devices * config.machine.num_machines
    return {STEPS: config.max_num_iterations, "seed": config.machine.seed, "batch": ranks * config.pairs_per_rank()}


def take_up_earlier_run(config: "MacSplatTrainerConfig") -> Launch:
    """Point the config at the run that its command began before a requeue, if there is one."""
    launch = Launch.of(config)
    if earlier := launch.earlier_run(config):
        folder, launch = earlier
        say(f"This command began the run in {folder}. For a new run, pass a new --timestamp NAME.")
        config.timestamp, config.moved_to = folder.name, None
        config.load_dir, config.load_step = config.get_checkpoint_dir(), None
    elif slurm.was_requeued() and config.load_dir is None:
        say(f"The job was requeued, but {config.get_base_dir().parent} has no checkpoint of this command's run.")
    return launch


def choose_start_and_folder(config: "MacSplatTrainerConfig") -> None:
    """A run writes into a folder that has checkpoints only to carry on from the newest, and only if unfinished."""
    start = config.load_checkpoint = named_checkpoint(config)
    config.load_dir = config.load_step = None  # or ns-eval would look for that step among this run's checkpoints
    if start is not None:
        state = read_checkpoint(start)
        done, plan = state["step"] + 1, state.get("plan", {})
        if done >= config.max_num_iterations:
            flags = f"--load-dir {shlex.quote(str(start.parent))} and a higher --{STEPS}"
            say(f"The run has finished {done} steps, so there is nothing to do.")
            say(f"To go on, repeat its first command with {flags}.")
            raise SystemExit(0)
        for name, now in plan_of(config).items():
            if plan.get(name, now) != now:
                say(f"The checkpoint's run had {name} {plan[name]}, and this one has {now}.")
        if done < plan.get(STEPS, 0) and start == newest_checkpoint(config.get_checkpoint_dir()):
            return
    while any(config.get_checkpoint_dir().glob("*.ckpt")):
        time.sleep(0.1)  # until the time makes a new name
        config.timestamp = "{timestamp}"
        config.set_timestamp()
        config.moved_to = config.moved_to and config.moved_to.with_name(config.timestamp)


def named_checkpoint(config: "MacSplatTrainerConfig") -> Path | None:
    if config.load_dir is None:
        return config.load_checkpoint and config.load_checkpoint.expanduser().resolve()
    newest = newest_checkpoint(config.load_dir.expanduser().resolve())
    if newest is None:
        raise InputError(f"{config.load_dir} holds no checkpoint. Point --load-dir at a run's folder.")
    return newest if config.load_step is None else newest.with_name(checkpoint_name(config.load_step))


def how_to_resume(config: "MacSplatTrainerConfig") -> str:
    start = newest_checkpoint(config.get_checkpoint_dir()) or config.load_checkpoint
    if start is None:
        return "There is no checkpoint yet."
    if config.machine.num_machines > 1:  # --load-config would give every machine the first one's rank
        command = f"repeat each machine's command with --load-dir {shlex.quote(str(start.parent))}"
    else:
        command = (
            f"ns-train {config.method_name} --load-config {shlex.quote(str(config.get_base_dir() / 'config.yml'))}"
        )
    return f"The last good checkpoint is {start}. To resume:\n  {command}"


def say(message: str) -> None:
    """As it is, so that paths and commands can be copied."""
    CONSOLE.print(message, style="yellow", markup=False, emoji=False, highlight=False, soft_wrap=True)


def pass_signals_to_ranks() -> None:
    """With several GPUs, the process that a scheduler signals only waits for those that train."""

    def pass_on(number: int, _: object) -> None:
        ranks = multiprocessing.active_children()
        for rank in ranks:
            if rank.pid is not None:
                os.kill(rank.pid, number)
        for rank in ranks:
            rank.join()
        raise SystemExit(get_exit_status(number))

    for number in SCHEDULER_SIGNALS:
        signal.signal(number, pass_on)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """A list that fills with signals, which training answers between steps. A second Ctrl-C is not deferred."""
    received, first_time = [], 0.0

    def note(number: int, _: object) -> None:
        nonlocal first_time
        if not received:
            first_time = time.monotonic()
        elif number == received[0] == signal.SIGINT and time.monotonic() > first_time + ECHO_SECONDS:
            raise KeyboardInterrupt
        received.append(number)

    previous = {number: signal.signal(number, note) for number in SIGNALS}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
