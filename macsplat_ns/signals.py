"""Convert termination signals into exceptions, so that cleanup code runs and the exit status reports the signal."""

import _thread
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

REDELIVERY_INTERVAL_SECONDS = 0.05


def get_exit_status(signal_number: int) -> int:
    """Return the status that shells report for a process killed by `signal_number`."""
    return 128 + signal_number


@contextmanager
def exit_on_ctrl_c() -> Iterator[None]:
    """Exit with status 130 after SIGINT. Python would print a traceback, and nerfstudio would also report success."""
    with _exit_on_signals("SIGINT"):
        yield


@contextmanager
def exit_on_termination() -> Iterator[None]:
    """Unwind the stack and exit after Ctrl-C, `kill`, a closed terminal or a scheduler's warning."""
    with _exit_on_signals("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1"):
        yield


@contextmanager
def defer_interrupt() -> Iterator[threading.Event]:
    """Within the block, the first Ctrl-C only sets the event. A second one has its usual effect."""
    interrupted = threading.Event()
    previous_handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous_handler):
        yield interrupted
        return

    def record_interrupt(_signal_number: int, _frame: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, previous_handler)

    signal.signal(signal.SIGINT, record_interrupt)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous_handler)


class _SignalHandler:
    """Raise an exception for a signal, and raise it again whenever it is swallowed.

    `except BaseException`, which trimesh uses around its imports, `__del__` methods and C callbacks all swallow it.
    """

    def __init__(self) -> None:
        self.received_signal: int | None = None
        self._closed = threading.Event()
        self._watchdog: threading.Thread | None = None

    def __call__(self, signal_number: int, _frame: object) -> None:
        if self.received_signal is None:
            self.received_signal = signal_number
            self._watchdog = threading.Thread(target=self._redeliver_signal, args=[signal_number], daemon=True)
            self._watchdog.start()
        elif self._closed.is_set() or (signal_number != signal.SIGINT and _is_main_thread_unwinding()):
            return  # Only a second Ctrl-C may abort cleanup. `timeout` and closing terminals signal twice.
        if signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(get_exit_status(signal_number))

    def close(self) -> None:
        self._closed.set()
        if self._watchdog is not None and self._watchdog.is_alive():
            self._watchdog.join()

    def _redeliver_signal(self, signal_number: int) -> None:
        while not self._closed.wait(REDELIVERY_INTERVAL_SECONDS):
            if _is_main_thread_unwinding():
                continue
            if sys.platform == "win32":
                _thread.interrupt_main(signal.Signals(signal_number))
            else:  # A real signal also interrupts a blocking system call.
                signal.pthread_kill(threading.main_thread().ident or 0, signal_number)


@contextmanager
def _exit_on_signals(*signal_names: str) -> Iterator[None]:
    """Handle the named signals, except those that are ignored, as under nohup, or already have a handler."""
    handler = _SignalHandler()
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in signal.Signals:
            if number.name in signal_names and signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                previous_handlers[number] = signal.signal(number, handler)
    try:
        yield
    except BaseException as error:
        # Libraries wrap the handler's exception in their own, such as an ImportError.
        if handler.received_signal is not None:
            raise SystemExit(get_exit_status(handler.received_signal)) from None
        if isinstance(error, KeyboardInterrupt):
            raise SystemExit(get_exit_status(signal.SIGINT)) from None
        raise
    finally:
        handler.close()
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)


def _is_main_thread_unwinding() -> bool:
    """Return whether the main thread is in an `except`, `finally` or `__exit__` block for an exit exception."""
    error = sys._current_exceptions().get(threading.main_thread().ident or 0)
    while error is not None and not isinstance(error, KeyboardInterrupt | SystemExit):
        error = error.__context__
    return error is not None
