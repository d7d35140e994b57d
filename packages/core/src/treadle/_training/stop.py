"""Requests to stop, signals among them."""

import ctypes
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

_URGENT = (signal.SIGINT, signal.SIGTERM)  # a second of these interrupts
# A lost terminal, and the schedulers' notices. They often come twice, or just before a SIGTERM.
_WARNINGS = [x for x in signal.Signals if x.name in ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")]


class Stop:
    """Why this `run()` ends before its budget does."""

    def __init__(self, alone: Callable[[], bool]) -> None:
        self.alone = alone  # else the ranks must first agree
        self.request: str | None = None  # this rank's
        self.reason: str | None = None
        self.signal: int | None = None

    def ask(self, reason: object) -> None:
        if self.request is None:
            self.request = str(reason)
        if self.alone():
            self.reason = self.request


def heed(answers: Iterable[object], ask: Callable[[str], None]) -> None:
    """Pass on what `should_stop` returned."""
    for reason in filter(None, answers):
        ask("a plugin asked to" if reason is True else str(reason))


def _is_unclaimed(number: int) -> bool:
    """`signal.getsignal` misses what C code has set, such as MPI or `faulthandler.register`."""
    getsig = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    return not getsig(number)


@contextmanager
def stopping_on_signals(stop: Stop, ask: Callable[[str], None]) -> Iterator[None]:
    earlier: dict[int, Any] = {}
    pid, echoes_until = os.getpid(), 0.0

    def handle(number: int, frame: object) -> None:
        nonlocal echoes_until
        if os.getpid() != pid:  # a forked worker inherits this, and must still be stoppable
            if number == signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            return
        if stop.signal is None:
            stop.signal = number
            ask(signal.Signals(number).name)
        # Loader workers die of the same signal, and PyTorch's handler would then raise in
        # the middle of the step that is being finished.
        if (child := getattr(signal, "SIGCHLD", None)) and callable(signal.getsignal(child)):
            earlier[child] = signal.signal(child, signal.SIG_DFL)
        if number not in _URGENT:
            return
        if not echoes_until:
            # `timeout`, sudo and launchers pass on a signal that the whole group has had already.
            # That is no second one, so let it arrive now, or within a second from a launcher.
            echoes_until = math.inf
            time.sleep(0.1)
            echoes_until = time.monotonic() + (0 if stop.alone() else 1)
        elif time.monotonic() >= echoes_until:
            stop.signal = number
            raise KeyboardInterrupt

    if threading.current_thread() is threading.main_thread():
        for number in (*_URGENT, *filter(_is_unclaimed, _WARNINGS)):
            earlier[number] = signal.signal(number, handle)
    try:
        yield
    finally:
        for each, handler in earlier.items():
            signal.signal(each, signal.SIG_DFL if handler is None else handler)
