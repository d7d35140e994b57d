"""Recording the operations that a piece of code applies."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ParamSpec, Self, TypeVar

from ._context import Tracing, inside, state
from ._tape import FunctionNode, Variable

P = ParamSpec("P")
R = TypeVar("R")


class Trace:
    """`with Trace(*inputs) as trace:` runs a block as usual, and lists what it does.

    `operations` has each node with its outputs, in order, those that take no gradient too.
    `watched` has the values that were meant for probes, each with a function to call instead
    with what it stands for, such as its values over all of a loop's steps.
    In the block, turning an input or a result into a Python value (`if x > 0`) is an error.
    """

    def __init__(self, *inputs: Variable) -> None:
        self.operations: list[tuple[FunctionNode, tuple[Variable, ...]]] = []
        self.watched: list[tuple[Variable, Callable[[Any], None]]] = []
        self._inputs = inputs  # kept alive, so that their ids stay theirs
        self._ids = set(map(id, inputs))
        self._outer: Tracing | None = None

    def __enter__(self) -> Self:
        self._outer = state.trace
        state.trace = Tracing(self.operations, self.watched, self._ids, self._outer)
        return self

    def __exit__(self, *error: object) -> None:
        state.trace = self._outer


def in_this_module(function: Callable[P, R]) -> Callable[P, R]:
    """`function`, to be called later as if from inside the module that is running now."""
    frame = state.frame

    def later(*args: P.args, **kwargs: P.kwargs) -> R:
        with inside(frame):
            return function(*args, **kwargs)

    return later


def is_recording() -> bool:
    """False under `no_grad`."""
    return state.recording


def options(node: FunctionNode) -> dict[str, Any]:
    """A node's settings, such as `{"axis": 0}`: its public attributes, less the tape's own."""
    tape = ("inputs", "needs_grad", "saved")
    return {name: v for name, v in vars(node).items() if name[0] != "_" and name not in tape}
