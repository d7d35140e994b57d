"""Recording the operations that a piece of code applies."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ParamSpec, Self, TypeVar

from ._context import Tracing, inside, state
from ._tape import FunctionNode, Variable

P = ParamSpec("P")
R = TypeVar("R")


class Trace:
    """Record the operations that a `with` block applies. The block runs as usual.

    Inside the block, it is an error to turn an input or a result into a Python value, as `if x > 0`
    does.

    Args:
        *inputs: The variables that the block takes as its inputs.

    Attributes:
        operations: Each `FunctionNode` with its outputs, in order. It includes those that take no
            gradient.
        watched: Each value that a probe asked for, with a function. Call that function with the
            array that the probe should see instead, such as the value over all steps of a loop.

    Example:
        >>> x = as_variable([1.0, 2.0])
        >>> with Trace(x) as trace:
        ...     y = (x * x).sum()
        >>> [node.label for node, outputs in trace.operations]
        ['Mul', 'Sum']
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
    """Wrap a function, so that a later call counts as part of the module that is running now.

    Graphs and error messages then show that module's path.

    Args:
        function: The function to wrap.

    Example:
        >>> in_this_module(lambda x: x + 1)(2)
        3
    """
    frame = state.frame

    def later(*args: P.args, **kwargs: P.kwargs) -> R:
        with inside(frame):
            return function(*args, **kwargs)

    return later


def is_recording() -> bool:
    """Return whether operations are being recorded. It is false inside `no_grad()`.

    Example:
        >>> from treadle_numpy import no_grad
        >>> with no_grad():
        ...     is_recording()
        False
    """
    return state.recording


def options(node: FunctionNode) -> dict[str, Any]:
    """Return an operation's settings: the public attributes that its own class has set.

    Args:
        node: The operation, such as a variable's `creator`.

    Example:
        >>> from treadle_numpy import Variable
        >>> options(Variable([1.0, 2.0]).sum(0).creator)
        {'axis': 0, 'keepdims': False}
    """
    tape = ("inputs", "needs_grad", "saved")
    return {name: v for name, v in vars(node).items() if name[0] != "_" and name not in tape}
