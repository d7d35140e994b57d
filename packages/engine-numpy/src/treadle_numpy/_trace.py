"""Recording the operations that a piece of code applies."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

from ._context import state
from ._tape import FunctionNode, Variable

P = ParamSpec("P")
R = TypeVar("R")


class Trace:
    """What a `trace` block did.

    `operations` lists each node with its outputs, in order; its inputs are `node.inputs`.
    `watched` lists the values that were meant for probes, each with a function to call instead
    with what it stands for, such as its values over all of a loop's steps.
    """

    def __init__(self, inputs: tuple[Variable, ...]) -> None:
        self.inputs = inputs
        self.operations: list[tuple[FunctionNode, tuple[Variable, ...]]] = []
        self.watched: list[tuple[Variable, Callable[[Any], None]]] = []
        self._ids = set(map(id, inputs))
        self._outer = state.trace

    def add(self, node: FunctionNode, outputs: tuple[Variable, ...]) -> None:
        self.operations.append((node, outputs))
        self._ids.update(map(id, outputs))

    def __contains__(self, value: object) -> bool:
        """Whether the value is one of the inputs, or was computed in this or an enclosing block."""
        return id(value) in self._ids or (self._outer is not None and value in self._outer)


@contextmanager
def trace(*inputs: Variable) -> Iterator[Trace]:
    """Run a block as usual and list its operations, those that take no gradient too.

    In the block, turning an input or a result into a Python value (`if x > 0`) is an error.
    """
    outer = state.trace
    state.trace = own = Trace(inputs)
    try:
        yield own
    finally:
        state.trace = outer


def in_this_module(function: Callable[P, R]) -> Callable[P, R]:
    """`function`, to be called later as if from inside the module that is running now."""
    frame = state.frame

    def later(*args: P.args, **kwargs: P.kwargs) -> R:
        outer, state.frame = state.frame, frame
        try:
            return function(*args, **kwargs)
        finally:
            state.frame = outer

    return later


def is_recording() -> bool:
    """False under `no_grad`."""
    return state.recording


def options(node: FunctionNode) -> dict[str, Any]:
    """A node's settings, such as `{"axis": 0}`: its public attributes, less the tape's own."""
    tape = ("inputs", "needs_grad", "saved")
    return {name: v for name, v in vars(node).items() if name[0] != "_" and name not in tape}
