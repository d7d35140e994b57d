"""Avoiding the costs of making arrays."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import numpy.typing as npt


@functools.cache
def warm_allocator() -> None:
    """Have glibc recycle a step's temporaries, and not fault in fresh pages for them each time.

    It maps large blocks afresh, but freeing one raises that threshold to the block's size (32 MiB
    at most; see mallopt(3)), and the free memory it keeps to twice that. This can halve a step.
    The block is never touched, so with any other allocator this does nothing.
    """
    np.empty(31 << 20, np.uint8)


def _read_only(array: npt.NDArray[Any]) -> npt.NDArray[Any]:
    array.flags.writeable = False
    return array


@functools.lru_cache(maxsize=64)
def ones(size: int, dtype: np.dtype[Any]) -> npt.NDArray[Any]:
    """A product with these is a sum, several times as fast as NumPy's own."""
    return _read_only(np.ones(size, dtype))


@functools.lru_cache(maxsize=16)
def positions(size: int) -> npt.NDArray[Any]:
    return _read_only(np.arange(size))


@functools.lru_cache(maxsize=256)
def scalar(value: float, dtype: np.dtype[Any]) -> npt.NDArray[Any]:
    """A number as an array, which saves each operation that takes it a conversion."""
    return _read_only(np.array(value, dtype))
