"""Arrays that are used again from one call to the next, as fresh memory costs page faults."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from ._kernels import Array

_MOST_IDLE_BYTES = 256 << 20
_SEARCHED = 32


class Buffer:
    """An array, and its rows as a list, which is quicker to walk."""

    def __init__(self, array: Array, memory: Array | None = None) -> None:
        self.array, self.memory = array, memory
        self.form = array.shape, array.dtype
        self._views: dict[str, list[Array]] = {}

    @cached_property
    def rows(self) -> list[Array]:
        array = self.array
        return list(array) if array.ndim > 1 else [array[i, ...] for i in range(len(array))]

    def views(self, key: str, view: Callable[[Array, int], Array]) -> list[Array]:
        """The rows of `view(array, len(array))`. `key` tells one such function from another."""
        if (rows := self._views.get(key)) is None:
            rows = self._views[key] = Buffer(view(self.array, len(self.array))).rows
        return rows


class _Pool:
    """Idle buffers by size, rounded up to a power of two so that ragged batches share them."""

    treadle_ignore = ("idle", "bytes")  # scratch memory, which no result depends on

    def __init__(self) -> None:
        self.idle: dict[int, list[Buffer]] = {}
        self.bytes = 0
        self.lock = threading.RLock()  # a collection can end a lease in the middle of anything

    def take(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Buffer:
        needed = math.prod(shape) * dtype.itemsize
        size, form = 1 << (needed + 63).bit_length(), (shape, dtype)
        with self.lock:
            found = None
            if idle := self.idle.get(size):
                at = -1
                for i in range(1, min(len(idle), _SEARCHED) + 1):
                    if idle[-i].form == form:  # its views are ready made
                        at = -i
                        break
                found = idle.pop(at)
                self.bytes -= size
        if found and found.form == form:
            return found
        memory = found.memory if found and found.memory is not None else np.empty(size, np.uint8)
        start = -memory.ctypes.data % 64  # whole cache lines
        return Buffer(memory[start : start + needed].view(dtype).reshape(shape), memory)

    def give(self, buffers: list[Buffer]) -> None:
        with self.lock:
            for buffer in reversed(buffers):
                if buffer.memory is None:
                    continue
                size = len(buffer.memory)
                if self.bytes + size > _MOST_IDLE_BYTES:
                    self._forget_all_but(size)
                if self.bytes + size <= _MOST_IDLE_BYTES:
                    self.idle.setdefault(size, []).append(buffer)
                    self.bytes += size

    def _forget_all_but(self, size: int) -> None:
        # Otherwise one large job's leftovers would keep every later job out of the pool.
        self.idle = {size: self.idle.get(size, [])}
        self.bytes = size * len(self.idle[size])


class Lease:
    """Buffers that go back to the pool when this is dropped. No view of them may outlive it."""

    _pool = _Pool()

    def __init__(self, pooled: bool) -> None:
        self._taken: list[Buffer] = []
        self._pooled = pooled

    def take(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Buffer:
        pooled = self._pooled and not dtype.hasobject
        self._taken.append(
            self._pool.take(shape, dtype) if pooled else Buffer(np.empty(shape, dtype))
        )
        return self._taken[-1]

    def __reduce__(self) -> tuple[Any, ...]:
        return Lease, (False,)  # a copy must not hand the same buffers back again

    def __del__(self) -> None:
        self._pool.give(self._taken)
