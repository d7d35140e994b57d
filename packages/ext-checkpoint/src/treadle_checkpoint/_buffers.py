"""The copy of the state that a background save writes from."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

# One core cannot use all of the memory's bandwidth, and a few can.
_THREADS = 4
_WORTH_A_THREAD, _PIECE = 1 << 20, 1 << 26


class Buffers:
    """Host memory that is kept from save to save: fresh pages cost more than the copy itself."""

    def __init__(self) -> None:
        self._arrays: dict[str, NDArray[Any]] = {}

    @contextmanager
    def filling(self) -> Iterator[Callable[[str, NDArray[Any]], NDArray[Any]]]:
        """Gives `copy(name, array)`, whose results are complete when the block ends."""
        spare, self._arrays = self._arrays, {}
        pieces: list[Future[None]] = []

        def copy(name: str, array: NDArray[Any]) -> NDArray[Any]:
            buffer = spare.pop(name, None)
            if buffer is None or (buffer.shape, buffer.dtype) != (array.shape, array.dtype):
                del buffer
                buffer = np.empty_like(array)
            if array.nbytes < _WORTH_A_THREAD or not array.ndim:
                np.copyto(buffer, array)
            else:
                step = max(len(array) * _PIECE // array.nbytes, 1)
                for start in range(0, len(array), step):
                    rows = slice(start, start + step)
                    pieces.append(pool.submit(np.copyto, buffer[rows], array[rows]))
            self._arrays[name] = buffer
            return buffer

        with ThreadPoolExecutor(_THREADS, "treadle-checkpoint") as pool:
            yield copy
        for piece in pieces:
            piece.result()
