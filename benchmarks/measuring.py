"""Timing one piece of work in a process of its own, so that its peak memory is its own too."""

import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
RSS_UNIT = 1 if sys.platform == "darwin" else 1024
GPU_REPEATS = 5


class Skipped(Exception):
    """Says why a row cannot run here."""


@dataclass(frozen=True)
class Timing:
    seconds: float
    cpu_seconds: float
    """Summed over the threads."""
    peak_bytes: int | None = None
    output: Any = None
    """Arrays, not tensors, which would not outlive their process."""


@dataclass(frozen=True)
class Bench:
    folder: Path
    small: bool

    @cached_property
    def gflops(self) -> float:
        side = 512 if self.small else 4096
        return 2 * side**3 / isolated(_matrix_product, side).seconds / 1e9

    def made(self, write: Callable[..., object], *arguments: Any) -> Path:
        """The folder that `write(folder, *arguments)` fills. Rows that ask for the same one share it."""
        folder = self.folder / "-".join(map(str, (write.__name__, *arguments)))
        if not folder.exists():
            isolated(write, folder, *arguments)
        return folder


def isolated(function: Callable[..., Any], *arguments: Any, **environment: str) -> Any:
    with patch.dict(os.environ, environment), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_beside_the_table, function, *arguments).result()


def timed(work: Callable[[], Any], repeats: int = 5, keep: Callable[[Any], Any] = lambda _: None) -> Timing:
    """The best run, and what `keep` makes of the last result. On a GPU everything is quick enough to repeat."""
    runs = []
    for _ in range(GPU_REPEATS if ON_GPU else repeats):
        start, cpu_start = time.perf_counter(), time.process_time()
        result = work()
        if ON_GPU:
            torch.cuda.synchronize()
        runs.append((time.perf_counter() - start, time.process_time() - cpu_start))
    peak = torch.cuda.max_memory_reserved() if ON_GPU else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_UNIT
    return Timing(*min(runs), peak, keep(result))


def require_nerfstudio() -> None:
    if find_spec("nerfstudio") is None:
        raise Skipped("nerfstudio is not installed")


def _beside_the_table(function: Callable[..., Any], *arguments: Any) -> Any:
    torch.manual_seed(0)
    with redirect_stdout(sys.stderr):
        return function(*arguments)


def _matrix_product(side: int) -> Timing:
    first, second, product = torch.randn(3, side, side, device=DEVICE)
    return timed(lambda: torch.mm(first, second, out=product), repeats=3)
