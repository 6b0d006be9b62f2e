"""How inner loops are compiled."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numba
import numpy as np
from numba.core import event

# Each wrapper, through which C or Python could call a function, is more for a first run to compile.
COMMON: Any = {"error_model": "numpy", "no_cfunc_wrapper": True}


def compiled(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    def decorate(function: Callable[..., Any]) -> Any:
        dispatcher: Any = numba.njit(nogil=True, **COMMON, **options)(function)
        # numba looks beside the source and in the user's cache. If both are read-only, each run compiles again.
        with suppress(RuntimeError):
            dispatcher.enable_caching()
        return dispatcher

    return decorate


kernel = compiled(fastmath=True)
inlined = numba.njit(fastmath=True, inline="always", **COMMON)

# Without fast math, for a backward pass that must repeat each of its forward pass's decisions.
exact_kernel = compiled()
exact_inlined = numba.njit(forceinline=True, **COMMON)

# A literal is float64 to numba, and would widen whatever it touches. And float() leaves a float32 as it is.
single: Any = np.float32
widen: Any = np.float64
ZERO, HALF, ONE = single([0, 0.5, 1])


@contextmanager
def compiling_ahead(module: str) -> Iterator[None]:
    """If anything in the block has to be compiled, run that module meanwhile, to cache the kernels that come last.

    numba compiles one function at a time in each process, so on a first run the other cores would be idle.
    """
    helpers: list[subprocess.Popen[bytes]] = []

    class OnFirstCompilation(event.Listener):
        def on_start(self, event: Any) -> None:
            if not helpers:
                quiet = subprocess.DEVNULL
                helpers.append(subprocess.Popen([sys.executable, "-P", "-m", module], stdout=quiet, stderr=quiet))

        def on_end(self, event: Any) -> None:
            pass

    try:
        with event.install_listener("numba:compile", OnFirstCompilation()):
            yield
    finally:
        for helper in helpers:
            helper.kill()
            helper.wait()
