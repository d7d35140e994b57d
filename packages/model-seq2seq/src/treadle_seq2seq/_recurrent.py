"""Layers that run a cell along the time axis."""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle import ConfigError
from treadle_numpy import LSTMCell, Module, ShapeError, Variable
from treadle_numpy import functions as F
from treadle_numpy.extend import Operand, as_variable
from treadle_scan import Scan, scan_all

from ._padding import checked_mask, cleared


def checked_cell(cell: Any) -> Any:
    if not isinstance(cell, Module) or not (
        hasattr(cell, "out_size") or hasattr(cell, "zero_state")
    ):
        raise ConfigError(
            "a cell must be a module such as GRUCell(64), with an `out_size` or a `zero_state`, "
            f"not {cell!r}"
        )
    return cell


def zero_state(cell: Any, batch: int, dtype: np.dtype[Any]) -> Any:
    if hasattr(cell, "zero_state"):
        return cell.zero_state(batch, dtype)
    zeros = np.zeros((batch, cell.out_size), dtype)
    return (zeros, zeros) if isinstance(cell, LSTMCell) else zeros


def output_of(state: Any) -> Any:
    return state[0] if isinstance(state, tuple | list) else state


def _masked(keep: Variable, new: Any, old: Any) -> Any:
    if isinstance(new, tuple | list):
        return tuple(_masked(keep, *pair) for pair in zip(new, old, strict=True))
    return F.where(keep.reshape(-1, *[1] * (new.ndim - 1)), new, old)


def _scan(cell: Any, xs: Operand, mask: Any, state: Any, reverse: bool) -> Scan:
    xs = as_variable(xs)
    if xs.ndim < 3 or xs.dtype.kind != "f":
        raise ShapeError(
            f"the input is {xs.dtype} {xs.shape}, but needs floats of shape (batch, time, "
            "features); pass symbol ids through an Embedding first"
        )
    mask = checked_mask(mask, xs.shape)

    def step(old: Any, given: Any) -> tuple[Any, Any]:
        x, keep = given
        new = cell(x, old) if keep is None else _masked(keep, cell(x, old), old)
        return new, output_of(new)

    xs = cleared(xs, mask)
    state = zero_state(cell, len(xs), xs.dtype) if state is None else state
    steps = F.swapaxes(xs, 0, 1), None if mask is None else mask.T
    return Scan(step, state, steps, reverse=reverse)


class Recurrent(Module):
    """Run a recurrent cell over the time axis: `outputs, last = layer(xs, mask, state)`.

    `xs` is shaped (batch, time, features). Where the optional mask is false, the state does not
    change, so `last` is the state at each sequence's end. The initial `state` is zeros by default.

    Args:
        cell: A `GRUCell`, an `LSTMCell`, or a module for which `cell(x, state)` returns the next
            state. That state is an array, or a tuple that begins with the output.
        reverse: Whether to run from the last step to the first.

    Attributes:
        cell: The cell.

    Example:
        >>> from treadle_numpy import GRUCell
        >>> outputs, last = Recurrent(GRUCell(8))(np.ones((2, 5, 3), np.float32))
        >>> outputs.shape, last.shape
        ((2, 5, 8), (2, 8))
    """

    def __init__(self, cell: Module, *, reverse: bool = False) -> None:
        self.cell, self._reverse = checked_cell(cell), reverse

    def forward(
        self, xs: Operand, mask: Operand | None = None, state: Any = None
    ) -> tuple[Variable, Any]:
        [(last, outputs)] = scan_all(_scan(self.cell, xs, mask, state, self._reverse))
        return F.swapaxes(outputs, 0, 1), last


class Bidirectional(Module):
    """Run two cells over the time axis, one in each direction. Call it like `Recurrent`.

    The two outputs are joined on the last axis, in the input's order. The state is a pair.

    Args:
        forward_cell: The cell that runs from the first step to the last.
        backward_cell: The cell that runs from the last step to the first.

    Attributes:
        forward_cell: The first cell.
        backward_cell: The second cell.

    Example:
        >>> from treadle_numpy import GRUCell
        >>> layer = Bidirectional(GRUCell(8), GRUCell(8))
        >>> outputs, last = layer(np.ones((2, 5, 3), np.float32))
        >>> outputs.shape
        (2, 5, 16)
    """

    def __init__(self, forward_cell: Module, backward_cell: Module) -> None:
        self.forward_cell = checked_cell(forward_cell)
        self.backward_cell = checked_cell(backward_cell)

    def forward(
        self,
        xs: Operand,
        mask: Operand | None = None,
        state: tuple[Any, Any] | None = None,
    ) -> tuple[Variable, tuple[Any, Any]]:
        state = (None, None) if state is None else state
        if not isinstance(state, tuple | list) or len(state) != 2:
            raise ShapeError("the state must be a pair: the forward cell's, and the backward's")
        (end, ahead), (start, back) = scan_all(
            _scan(self.forward_cell, xs, mask, state[0], False),
            _scan(self.backward_cell, xs, mask, state[1], True),
        )
        return F.swapaxes(F.concatenate([ahead, back], -1), 0, 1), (end, start)
