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
_MOST_FORMS = 6


class Buffer:
    """An array, and its rows as a list, which is quicker to walk."""

    def __init__(self, array: Array) -> None:
        self.array = array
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


class _Memory:
    """Some bytes, and the latest buffers laid over them, whose rows take time to list."""

    def __init__(self, size: int) -> None:
        whole = np.empty(size, np.uint8)
        self.size, self._bytes = size, whole[-whole.ctypes.data % 64 :]  # whole cache lines
        self._buffers: dict[tuple[tuple[int, ...], np.dtype[Any]], Buffer] = {}

    def buffer(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Buffer:
        if (found := self._buffers.get((shape, dtype))) is None:
            if len(self._buffers) == _MOST_FORMS:
                del self._buffers[next(iter(self._buffers))]
            array = self._bytes[: math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)
            found = self._buffers[shape, dtype] = Buffer(array)
        return found


class _Pool:
    """Idle memory by size, rounded up to a power of two so that ragged batches share it."""

    treadle_ignore = ("idle", "bytes")  # scratch memory, which no result depends on

    def __init__(self) -> None:
        self.idle: dict[int, list[_Memory]] = {}
        self.bytes = 0
        self.lock = threading.RLock()  # a collection can end a lease in the middle of anything

    def take(self, needed: int) -> _Memory:
        size = 1 << (needed + 63).bit_length()
        with self.lock:
            if idle := self.idle.get(size):
                self.bytes -= size
                return idle.pop()
        return _Memory(size)

    def give(self, taken: list[_Memory]) -> None:
        with self.lock:
            for memory in reversed(taken):
                size = memory.size
                if self.bytes + size > _MOST_IDLE_BYTES:
                    self._forget_all_but(size)
                if self.bytes + size <= _MOST_IDLE_BYTES:
                    self.idle.setdefault(size, []).append(memory)
                    self.bytes += size

    def _forget_all_but(self, size: int) -> None:
        # Otherwise one large job's leftovers would keep every later job out of the pool.
        self.idle = {size: self.idle.get(size, [])}
        self.bytes = size * len(self.idle[size])


class Lease:
    """Buffers that go back to the pool when this is dropped. No view of them may outlive it."""

    _pool = _Pool()

    def __init__(self, pooled: bool) -> None:
        self._taken: list[_Memory] = []
        self._own: list[Buffer] = []  # not from the pool, but held for just as long
        self._pooled = pooled

    def take(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Buffer:
        if not self._pooled or dtype.hasobject:
            self._own.append(Buffer(np.empty(shape, dtype)))
            return self._own[-1]
        self._taken.append(memory := self._pool.take(math.prod(shape) * dtype.itemsize))
        return memory.buffer(shape, dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return Lease, (False,)  # a copy must not hand the same buffers back again

    def __del__(self) -> None:
        self._pool.give(self._taken)
