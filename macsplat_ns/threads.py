"""Sharing short pieces of work among the processor's cores."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from threadpoolctl import ThreadpoolController

WORKER = "mac-splat"


def side_by_side[Result](work: Callable[..., Result], *arguments: Iterable[Any]) -> list[Result]:
    """Return all the results of `iterate_parallel`."""
    return list(iterate_parallel(work, *arguments))


def iterate_parallel[Result](work: Callable[..., Result], *arguments: Iterable[Any]) -> Iterator[Result]:
    """As `map`, for work that releases the GIL and needs no gradients.

    Numba's own threads would not do: its fallback layer aborts the process when two threads enter it.
    All callers share one pool of torch's size, so more of them do not mean more workers.
    """
    if torch.get_num_threads() == 1 or threading.current_thread().name.startswith(WORKER):
        return map(work, *arguments)
    return _pool(torch.get_num_threads(), os.getpid()).map(work, *arguments)


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """One for each process, because a fork inherits the pool but not its threads."""
    openmp = _libraries().select(prefix=["libgomp", "libiomp", "libomp"])  # these keep a limit for each thread

    def keep_to_one_thread() -> None:
        """Or each worker would start as many OpenMP threads again."""
        torch.get_num_threads()  # on a thread's first call, torch sets its own
        openmp.limit(limits=1)

    return ThreadPoolExecutor(threads, WORKER, keep_to_one_thread)


@contextmanager
def without_blas_threads() -> Iterator[None]:
    """After the smallest product, numpy's threads spin for a tenth of a second, on cores that the kernels need."""
    with _libraries().select(threading_layer="pthreads").limit(limits=1):  # torch's own uses OpenMP
        yield


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()
