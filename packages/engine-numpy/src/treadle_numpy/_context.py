"""What this thread is in the middle of, and errors that say where that is."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeAlias

from treadle import TreadleError

if TYPE_CHECKING:
    from ._model import Model
    from ._module import Module
    from ._trace import Trace

# A module that is being called, and the frame that called it.
Frame: TypeAlias = "tuple[Module, Frame | None]"


class _State(threading.local):
    def __init__(self) -> None:
        self.recording = True
        self.frame: Frame | None = None
        self.model: Model | None = None  # the modules of the updater that is running
        self.trace: Trace | None = None


class _Structure:
    """Counts changes to any module's members, so that a walk over them can be cached."""

    version = 0

    def changed(self) -> None:
        self.version += 1


state = _State()
structure = _Structure()


@contextmanager
def no_grad() -> Iterator[None]:
    """Record no graph in this block, or in the function that this decorates."""
    before, state.recording = state.recording, False
    try:
        yield
    finally:
        state.recording = before


@contextmanager
def inside(frame: Frame | None) -> Iterator[None]:
    """Run a block as if from the module of an earlier frame."""
    outer, state.frame = state.frame, frame
    try:
        yield
    finally:
        state.frame = outer


class ShapeError(TreadleError, ValueError):
    """A shape, dtype, index or label that does not fit.

    Made inside a module, it puts that module's path in front of the message.
    """

    def __init__(self, message: str) -> None:
        super().__init__(_where() + message)


def callers(frame: Frame | None) -> list[Module]:
    """The modules on a stack of frames, outermost first."""
    modules = []
    while frame is not None:
        module, frame = frame
        modules.append(module)
    return modules[::-1]


def _where() -> str:
    stack = callers(state.frame)
    if not stack:
        return ""
    module = stack[-1]
    path = None if state.model is None else state.model.path_of(module)
    for outer in stack[:-1] if path is None else ():
        path = next((p for p, m in outer.modules().items() if m is module), None)
        if path is not None:
            path = f"{type(outer).__name__}/{path}"
            break
    kind = type(module).__name__
    return f"in {kind}: " if path is None else f"in {path} ({kind}): "
