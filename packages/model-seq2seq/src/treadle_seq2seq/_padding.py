"""Ragged batches as one array and a mask."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from treadle import ConfigError
from treadle_numpy import ShapeError, Variable
from treadle_numpy import functions as F
from treadle_numpy.extend import Operand, as_variable

Array: TypeAlias = npt.NDArray[Any]


def pad(sequences: Iterable[npt.ArrayLike], value: float = 0) -> tuple[Array, Array]:
    """Pad sequences at their ends to one length.

    Args:
        sequences: Sequences of numbers, or arrays that differ only in their first axis.
        value: The value to pad with.

    Returns:
        An array shaped (batch, time, ...), and a (batch, time) mask that is true where there is
        data.

    Example:
        >>> padded, mask = pad([[3, 1, 4], [5]])
        >>> padded.tolist(), mask.sum(1).tolist()
        ([[3, 1, 4], [5, 0, 0]], [3, 1])
    """
    arrays = [np.asarray(sequence) for sequence in sequences]
    if not arrays:
        raise ConfigError("pad was given no sequences")
    # An empty list has no dtype or features of its own.
    filled = [x for x in arrays if x.shape != (0,)] or [np.full(0, value)]
    for i, x in enumerate(arrays):
        if not x.ndim or x.dtype.kind not in "biuf":
            raise ConfigError(
                f"pad takes sequences of numbers, but number {i} is {x.dtype} {x.shape}; "
                "turn text into symbol ids first"
            )
        if x.shape != (0,) and x.shape[1:] != filled[0].shape[1:]:
            raise ConfigError(
                f"sequences may differ only in length, but one has shape {filled[0].shape} and "
                f"number {i} has {x.shape}"
            )
    lengths = np.array([len(x) for x in arrays])
    mask = np.arange(lengths.max()) < lengths[:, None]
    steps = np.concatenate(filled)
    if steps.dtype.kind != "f" and not _holds(steps.dtype, value):
        raise ConfigError(f"the sequences are {steps.dtype}, which cannot hold the padding {value}")
    padded = np.full((*mask.shape, *steps.shape[1:]), value, steps.dtype)
    padded[mask] = steps
    return padded, mask


def _holds(dtype: np.dtype[Any], value: float) -> bool:
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low <= value <= high and value == int(value)


def cleared(xs: Operand, mask: Variable | None) -> Variable:
    """With zeros for padding, which may hold anything, NaN included."""
    xs = as_variable(xs)
    return xs if mask is None else F.where(mask.reshape(*mask.shape, *[1] * (xs.ndim - 2)), xs, 0)


def checked_mask(mask: Operand | None, shape: tuple[int, ...]) -> Variable | None:
    """A mask of booleans, or of ones and zeros, for an array of this shape, as booleans."""
    if mask is None:
        return None
    mask = as_variable(mask)
    if mask.shape != shape[:2]:
        raise ShapeError(
            f"the mask has shape {mask.shape}, but needs (batch, time), here {shape[:2]}"
        )
    return mask if mask.dtype == bool else mask != 0
