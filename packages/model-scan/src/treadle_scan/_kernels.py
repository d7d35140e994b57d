"""What generated code calls, beside NumPy's own functions."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from treadle import TreadleError

Array: TypeAlias = npt.NDArray[Any]


def rows_of(x: Array) -> Array:
    """What the steps walk through, forwards or backwards."""
    return x


def spread(x: Array, shape: tuple[int, ...]) -> Array:
    out = np.empty(shape, x.dtype)
    out[...] = x
    return out


def pad(x: Array, shape: tuple[int, ...], key: Any) -> Array:
    out = np.zeros(shape, x.dtype)
    out[key] = x
    return out


def row_order(rows: int, parts: tuple[int, ...], whole: int, packs: bool) -> Array:
    """Where to find these parts of each row, if a row has `whole` parts; or the way back."""
    order = np.add.outer(parts, np.arange(rows) * whole).ravel()
    return order.argsort() if packs else order


def _shifted(x: Array, axis: int, out: Array | None, empty_rows: bool) -> Any:
    # With a finite maximum, a row of -inf gives no NaN.
    lowest = np.finfo(x.dtype).min if empty_rows else -np.inf
    return np.subtract(x, np.maximum.reduce(x, axis, keepdims=True, initial=lowest), out)


def softmax(x: Array, axis: int, out: Array | None = None, empty_rows: bool = True) -> Any:
    y = _shifted(x, axis, out, empty_rows)
    np.exp(y, y)
    y /= np.maximum(np.add.reduce(y, axis, keepdims=True), 1)
    return y


def log_softmax(x: Array, axis: int, empty_rows: bool = True) -> Any:
    y = _shifted(x, axis, None, empty_rows)
    y -= np.log(np.maximum(np.add.reduce(np.exp(y), axis, keepdims=True), 1))
    return y


def take(table: Array, ids: Array, negative: bool) -> Any:
    low = -len(table) * negative
    if ids.size and not low <= ids.min() <= ids.max() < len(table):
        bad = ids.min() if ids.min() < low else ids.max()
        raise TreadleError(
            f"in a scan's step, index {bad} is out of range: the table has shape {table.shape}, "
            f"so it must be {low} to {len(table) - 1}"
        )
    return table.take(ids, 0)


def add_rows(total: Array, ids: Array, rows: Array) -> Array:
    # np.add.at is several times faster on a flat array.
    width = math.prod(total.shape[1:])
    flat = ids.reshape(-1, 1).astype(np.intp) * width + np.arange(width)
    np.add.at(total.reshape(-1), flat.reshape(-1), rows.reshape(-1))
    return total


@lru_cache(maxsize=32)
def _ones(count: int, dtype: np.dtype[Any]) -> Array:
    return np.ones(count, dtype)


def add_steps(total: Array, x: Array) -> None:
    """Add up `x` over its first axis, and over those along which `total` has size 1."""
    if total.size > 1 and x.shape[-1] == total.shape[-1] == total.size:
        rows = x.reshape(-1, total.size)
        total += _ones(len(rows), x.dtype).dot(rows)  # several times as fast as a reduction
    else:
        axes = (0, *(i for i, size in enumerate(total.shape, 1) if size == 1))
        total += np.add.reduce(x, axes).reshape(total.shape)


def add_products(total: Array, a: Array, b: Array) -> None:
    """Add every `a[t] @ b[t]`, as one product whose inner axis takes in time."""
    inner = len(a) * a.shape[-1]
    if a.ndim == 3:
        total += a.swapaxes(0, 1).reshape(len(total), inner).dot(b.reshape(inner, b.shape[-1]))
        return
    lead = range(1, a.ndim - 2)
    a = a.transpose(*lead, -2, 0, -1).reshape(*total.shape[:-1], inner)
    b = b.transpose(*lead, 0, -2, -1).reshape(*total.shape[:-2], inner, total.shape[-1])
    total += a @ b
