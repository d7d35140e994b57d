"""The processes of `jax.distributed`, as a trainer's world."""

import pickle
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from numpy.typing import NDArray

import treadle

T = TypeVar("T")
_FIRST = 1024  # bytes of a value that travel with its length


class JaxWorld(treadle.World):
    data_rank: int = 0
    data_size: int = 1

    def __init__(self, share: tuple[int, int] | None = None) -> None:
        self.rank, self.size = jax.process_index(), jax.process_count()
        self.data_rank, self.data_size = share or (self.rank, self.size)
        self.sharded = share is not None

    def gather(self, value: T) -> list[T]:
        sent = pickle.dumps(value)
        heads = self._exchange(len(sent).to_bytes(8, "little") + sent[:_FIRST], 8 + _FIRST)
        longest = max(int.from_bytes(head[:8], "little") for head in heads)
        if longest <= _FIRST:
            return [pickle.loads(head[8:]) for head in heads]
        # Each size is a program to compile, so there are few.
        return [pickle.loads(each) for each in self._exchange(sent, 1 << longest.bit_length())]

    def sum(self, array: NDArray[Any]) -> NDArray[Any]:
        # As bytes, since JAX would make doubles single.
        parts = self._exchange(array.tobytes(), array.nbytes)
        return np.sum([np.frombuffer(part, array.dtype) for part in parts], 0).reshape(array.shape)  # type: ignore[no-any-return]

    def _exchange(self, sent: bytes, size: int) -> list[bytes]:
        try:
            rows = multihost_utils.process_allgather(np.frombuffer(sent.ljust(size), np.uint8))
        except jax.errors.JaxRuntimeError as error:
            raise treadle.TreadleError(
                f"rank {self.rank} lost touch with another rank. Look for the cause in that "
                f"rank's error. ({error})"
            ) from error
        return [row.tobytes() for row in rows]
