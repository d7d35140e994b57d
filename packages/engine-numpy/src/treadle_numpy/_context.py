"""What this thread is in the middle of, and errors that say where that is."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol, TypeAlias

from treadle import TreadleError


class Caller(Protocol):
    """What an error needs of a `Module`, to say where it happened."""

    def modules(self) -> Mapping[str, Any]: ...


# A module that is being called, and the frame that called it.
Frame: TypeAlias = "tuple[Caller, Frame | None]"


class Index(Protocol):
    """What a module needs of the `Model` that it runs in."""

    plain: set[int]

    def path_of(self, member: object) -> str | None: ...

    def call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...


class Tracing:
    """An open `Trace` block: it fills the trace's lists, and knows which variables are traced."""

    def __init__(
        self,
        operations: list[tuple[Any, tuple[Any, ...]]],
        watched: list[tuple[Any, Callable[[Any], None]]],
        ids: set[int],
        outer: Tracing | None,
    ) -> None:
        self.watched, self._outer = watched, outer
        self._operations, self._ids = operations, ids

    def add(self, node: object, outputs: tuple[Any, ...]) -> None:
        self._operations.append((node, outputs))
        self._ids.update(map(id, outputs))

    def holds(self, value: object) -> bool:
        """Whether the value is one of the inputs, or was computed in this or an enclosing block."""
        return id(value) in self._ids or (self._outer is not None and self._outer.holds(value))


class _State(threading.local):
    def __init__(self) -> None:
        self.recording = True
        self.frame: Frame | None = None
        self.model: Index | None = None  # the modules of the updater that is running
        self.trace: Tracing | None = None


class _Structure:
    """Counts changes to any module's members, so that a walk over them can be cached."""

    version = 0

    def changed(self) -> None:
        self.version += 1


state = _State()
structure = _Structure()


@contextmanager
def no_grad() -> Iterator[None]:
    """Record no graph inside a `with` block, or inside a decorated function.

    Example:
        >>> with no_grad():
        ...     y = Variable(1.0) * 2
        >>> y.requires_grad
        False
    """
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
    """Raised when a shape, dtype, index or label does not fit.

    If it is created while a module is running, its message begins with that module's path.

    Args:
        message: What does not fit.

    Example:
        >>> try:
        ...     Linear(2, in_size=3)(np.ones((1, 4), np.float32))
        ... except ShapeError as error:
        ...     print(error)
        in Linear: the input has shape (1, 4), but the weight has shape (2, 3) ...
    """

    def __init__(self, message: str) -> None:
        super().__init__(_where() + message)


def callers(frame: Frame | None) -> list[Any]:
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
