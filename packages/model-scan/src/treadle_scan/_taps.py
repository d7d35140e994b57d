"""Reading several steps of a sequence, or of a state's past, at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle import ConfigError

from ._trees import leaves, refill


def _offsets(offsets: Sequence[int]) -> list[int]:
    listed = np.asarray(offsets)
    if listed.ndim != 1 or listed.dtype.kind != "i":
        raise ConfigError(
            f"taps are a list of one or more integers, such as [-2, -1], not {offsets!r}"
        )
    return [int(offset) for offset in listed]


def taps(xs: Any, offsets: Sequence[int]) -> tuple[Any, ...]:
    """Make inputs for `scan` so that each step gets `xs[t + k]` for several offsets k.

    The steps cover only the times t for which t and every `t + k` lie inside `xs`.

    Args:
        xs: Tensors or arrays with time as the first axis, nested as for `scan`.
        offsets: The values of k. The step's `x` is a tuple with one item for each.

    Example:
        >>> squares = np.arange(5.0) ** 2
        >>> _, slopes = scan(lambda _, x: (None, x[1] - x[0]), None, taps(squares, [-1, 1]))
        >>> slopes.data.tolist()  # at times 1, 2 and 3
        [4.0, 8.0, 12.0]
    """
    offsets = _offsets(offsets)
    low, high, arrays = min(0, *offsets), max(0, *offsets), leaves(xs, "xs")
    for path, x in arrays.items():
        if not getattr(x, "ndim", 0):
            raise ConfigError(f"taps: {path} must be an array with time as its first axis")
    return tuple(
        refill(xs, (x[k - low : k - low + max(0, len(x) - high + low)] for x in arrays.values()))
        for k in offsets
    )


def with_past(
    step: Callable[[Any, Any], tuple[Any, Any]], offsets: Sequence[int]
) -> Callable[[Any, Any], tuple[Any, Any]]:
    """Make a step for `scan` from a function that reads several past states.

    The carry is then a tuple of the latest states, oldest first, back to the furthest offset.

    Args:
        step: A function of `(past, x)` that returns `(state, y)`. `past` has one state for each
            offset.
        offsets: Negative integers. The latest state is at -1.

    Example:
        >>> fibonacci = with_past(lambda past, _: (past[0] + past[1], past[1]), [-2, -1])
        >>> scan(fibonacci, (0, 1), None, length=6)[1].data.tolist()
        [1, 1, 2, 3, 5, 8]
    """
    offsets = _offsets(offsets)
    if max(offsets) >= 0:
        raise ConfigError(f"past states have negative offsets, -1 for the latest, not {offsets}")
    depth = -min(offsets)

    def shifting(past: Any, x: Any) -> tuple[Any, Any]:
        if not isinstance(past, tuple | list) or len(past) != depth:
            raise ConfigError(
                f"with offsets {offsets}, the carry must be a tuple of {depth} states, oldest first"
            )
        state, y = step(tuple(past[k] for k in offsets), x)
        return (*past[1:], state), y

    shifting.__wrapped__ = step  # type: ignore[attr-defined]  # so that its Python state is seen
    return shifting
