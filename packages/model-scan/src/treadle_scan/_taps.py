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
    """One shifted copy of `xs` for each offset, so that a step gets `xs[t + k]` for each k.

    Only the times t that lie in `xs`, with all their taps, are left.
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
    """A step for `scan`, from one that takes the states at negative offsets and gives the next.

    The carry is then a tuple of the latest states, oldest first, back to the furthest offset.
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

    return shifting
