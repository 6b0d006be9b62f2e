"""Long work, and showing how far it has come."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from datetime import timedelta
from operator import length_hint
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn

QUIET_SECONDS = 1
LOG_SECONDS = 9
POLL_SECONDS = 0.5


class Bars(Progress):
    """Where bars cannot be drawn, a line names the current work every LOG_SECONDS instead."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._last_log_time = time.monotonic()
        self._stopped = threading.Event()

    def start(self) -> None:
        super().start()
        _open_bars.set(self)
        if self.disable:
            threading.Thread(target=self._log_until_stopped, daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        _open_bars.set(None)
        super().stop()

    def track[T](
        self, sequence: Iterable[T], total: float | int | None = None, *_: Any, description: str = "Working", **__: Any
    ) -> Iterable[T]:
        task = self.add_task(description, total=total or length_hint(sequence) or None)
        count = 0
        try:
            for item in sequence:
                yield item
                count += 1
                self.advance(task)
                self._log_status()
        finally:
            self.update(task, total=count)

    def _log_until_stopped(self) -> None:
        while not self._stopped.wait(POLL_SECONDS):
            self._log_status()

    def _log_status(self) -> None:
        if not self.disable or time.monotonic() - self._last_log_time < LOG_SECONDS:
            return
        self._last_log_time = time.monotonic()
        task = next((task for task in reversed(self.tasks) if not task.finished), None)
        if task is None:
            line = "Working"
        elif task.total and task.completed:
            remaining = timedelta(seconds=round((task.elapsed or 0) * (task.total / task.completed - 1)))
            line = f"{task.description}: {task.completed:.0f} of {task.total:.0f}, {remaining} left"
        else:
            line = f"{task.description}: {timedelta(seconds=round(task.elapsed or 0))} so far"
        self.console.print(line, soft_wrap=True)


_open_bars: ContextVar[Bars | None] = ContextVar("open_bars", default=None)


def progress_bars() -> Progress:
    """In a terminal or a notebook, and gone when the work is done."""
    console = Console(stderr=True, markup=False, highlight=False)
    title = TextColumn("{task.description}", markup=False)
    columns = title, BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), TimeRemainingColumn()
    is_watched = console.is_terminal or console.is_jupyter
    return Bars(*columns, console=console, transient=True, redirect_stdout=False, disable=not is_watched)


@contextmanager
def stage(description: str) -> Iterator[None]:
    """Show work of unknown length among the open bars, if there are any."""
    progress = _open_bars.get() or Progress(disable=True)
    task = progress.add_task(description, total=None)
    yield
    progress.update(task, total=1, completed=1)


def track[T](items: Iterable[T], total: int, description: str) -> Iterator[T]:
    """Short work shows nothing. Long work gets a bar of its own, or an occasional line in a log."""
    if bars := _open_bars.get():  # two sets of bars would draw over each other
        yield from bars.track(items, total, description=description)
        return
    progress, start = progress_bars(), time.monotonic()
    with ExitStack() as shown:
        for item in progress.track(items, total, description=description):
            yield item
            if not (progress.disable or progress.live.is_started) and time.monotonic() - start > QUIET_SECONDS:
                shown.enter_context(progress)


def in_parallel[T, R](work: Callable[[T], R], items: Sequence[T], description: str) -> Iterator[R]:
    """The results in order, computed on all cores."""
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count())
    try:
        yield from track(pool.map(work, items), len(items), description)
    finally:
        pool.shutdown(cancel_futures=True)
