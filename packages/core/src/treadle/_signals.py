"""SIGINT and SIGTERM as requests to stop."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle._trainer import Trainer


@contextmanager
def stopping_on_signals(trainer: Trainer) -> Iterator[None]:
    earlier: dict[int, Any] = {}
    pid, first_at = os.getpid(), 0.0

    def handle(number: int, frame: object) -> None:
        nonlocal first_at
        if os.getpid() != pid:  # a forked worker inherits this, and must still be stoppable
            if number == signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
        elif not first_at:
            first_at, trainer.stop_signal = time.monotonic(), number
            trainer.request_stop(signal.Signals(number).name)
            # Loader workers die of the same signal, and PyTorch's handler would then raise in
            # the middle of the step that is being finished.
            child = getattr(signal, "SIGCHLD", None)
            if child and callable(signal.getsignal(child)):
                earlier[child] = signal.signal(child, signal.SIG_DFL)
        elif trainer.world.size == 1 or time.monotonic() > first_at + 1:
            # A launcher passes on the signal that its ranks have had already: that is no second.
            trainer.stop_signal = number
            raise KeyboardInterrupt

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            earlier[number] = signal.signal(number, handle)
    try:
        yield
    finally:
        for each, handler in earlier.items():
            signal.signal(each, signal.SIG_DFL if handler is None else handler)
