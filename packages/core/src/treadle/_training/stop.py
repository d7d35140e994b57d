"""Requests to stop, SIGINT and SIGTERM among them."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any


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


@contextmanager
def stopping_on_signals(stop: Stop, ask: Callable[[str], None]) -> Iterator[None]:
    earlier: dict[int, Any] = {}
    pid, first_at = os.getpid(), 0.0

    def handle(number: int, frame: object) -> None:
        nonlocal first_at
        if os.getpid() != pid:  # a forked worker inherits this, and must still be stoppable
            if number == signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
        elif not first_at:
            first_at, stop.signal = time.monotonic(), number
            ask(signal.Signals(number).name)
            # Loader workers die of the same signal, and PyTorch's handler would then raise in
            # the middle of the step that is being finished.
            if (child := getattr(signal, "SIGCHLD", None)) and callable(signal.getsignal(child)):
                earlier[child] = signal.signal(child, signal.SIG_DFL)
        elif stop.alone() or time.monotonic() > first_at + 1:
            # A launcher passes on the signal that its ranks have had already: that is no second.
            stop.signal = number
            raise KeyboardInterrupt

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            earlier[number] = signal.signal(number, handle)
    try:
        yield
    finally:
        for each, handler in earlier.items():
            signal.signal(each, signal.SIG_DFL if handler is None else handler)
