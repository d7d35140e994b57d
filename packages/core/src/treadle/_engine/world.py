"""The processes that train together."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from treadle._errors import ConfigError

T = TypeVar("T")


class World:
    """The processes that train together: `trainer.world`. This class is a single process.

    Every method is a collective operation: all ranks must call it, in the same order. To support
    another launcher, write a subclass that sets `rank` and `size` and overrides `gather` and `sum`.

    Attributes:
        rank: This process's number, from 0.
        size: The number of processes.
        sharded: Whether the ranks hold one model together, so that none can run it alone.

    Example:
        >>> world = tiny_trainer().world
        >>> world.gather(f"rank {world.rank} of {world.size}")
        ['rank 0 of 1']
    """

    rank: int = 0
    size: int = 1
    sharded: bool = False

    @property
    def data_rank(self) -> int:
        """Which share of the data this rank reads. Tensor-parallel ranks read the same share."""
        return self.rank

    @property
    def data_size(self) -> int:
        """The number of shares that the data is split into."""
        return self.size

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in rank order, on every rank.

        Args:
            value: This rank's value.
        """
        return [value]

    def sum(self, array: NDArray[Any]) -> NDArray[Any]:
        """Return the element-wise sum over all ranks, on every rank.

        Args:
            array: This rank's NumPy array. It may be overwritten.
        """
        return array

    def gather_data(self, value: T) -> list[T]:
        """Return one value for each share of the data, so that no example is counted twice.

        Args:
            value: This rank's value.
        """
        if self.data_size == self.size:
            return self.gather(value)
        first = dict(reversed(self.gather((self.data_rank, value))))
        return [first[share] for share in range(self.data_size)]

    def _start_sum(self, array: NDArray[Any]) -> Callable[[], NDArray[Any]]:
        """Start a `sum`, and return a function that waits for it. A subclass may overlap it."""
        total = self.sum(array)
        return lambda: total

    def broadcast(self, value: T) -> T:
        """Return rank 0's value, on every rank.

        Args:
            value: The value to send. It is ignored on the other ranks.
        """
        return self.gather(value if self.rank == 0 else None)[0]  # type: ignore[return-value]

    def barrier(self) -> None:
        """Wait for all ranks."""
        self.gather(None)

    def mean(self, arrays: Sequence[NDArray[Any]], weight: float) -> list[NDArray[Any]]:
        """Return each array's weighted mean over all ranks, using a single `sum`.

        Args:
            arrays: This rank's NumPy arrays.
            weight: How much this rank counts, such as its number of examples.
        """
        ends = np.cumsum([0, *(array.size for array in arrays)])
        flat = np.zeros(ends[-1] + 1, np.result_type(np.float32, *{a.dtype for a in arrays}))
        parts = list(zip(arrays, ends, ends[1:], strict=False))
        if weight:  # a rank without examples adds nothing, not even a NaN
            for array, start, end in parts:
                np.multiply(array, weight, out=flat[start:end].reshape(array.shape))
            flat[-1] = weight
        flat = self.sum(flat)
        flat /= float(flat[-1]) or 1.0
        return [flat[i:j].reshape(a.shape).astype(a.dtype, copy=False) for a, i, j in parts]


class DefaultWorld(World):
    """The world of a trainer that was given none."""


def launcher() -> str | None:
    """The variable which shows this to be one of several processes, with its value."""
    names = ["WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"]
    # srun's count stands unless its task is a launcher, or a shell, which `--pty` starts just once.
    if not any(map(os.environ.get, [*names, "SLURM_PTY_PORT"])):
        names.append("SLURM_STEP_NUM_TASKS")
    for name in names:
        if os.environ.get(name, "1") not in ("", "1"):
            return f"{name}={os.environ[name]}"
    return None


def check_joined(world: World) -> None:
    if isinstance(world, DefaultWorld) and (variable := launcher()):
        raise ConfigError(
            f"this is one of several processes ({variable}) but nothing joins them, so they would "
            "all write to one folder. Under mpiexec or `srun --mpi=pmi2`, add [plugins.mpi] from "
            "treadle-mpi. torchrun needs the PyTorch engine, and srun should start it once a node. "
            "For separate runs, set trainer.world = treadle.World()."
        )
