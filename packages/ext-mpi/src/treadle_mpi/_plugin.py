"""MPI's processes as a trainer's world."""

from __future__ import annotations

import atexit
import os
import sys
from typing import Any, TypeVar

import numpy as np
from mpi4py.run import set_abort_status
from numpy.typing import NDArray

import treadle

T = TypeVar("T")


def _library() -> Any:
    """Importing it joins the job."""
    try:
        from mpi4py import MPI as library
    except (ImportError, RuntimeError) as error:
        raise treadle.ConfigError(
            f"mpi4py found no MPI library: install one, as with `pip install mpich`. ({error})"
        ) from error
    return library


def _launched_with() -> str | None:
    """The variable that shows this to be one of several processes of MPICH's or Open MPI's."""
    names = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
    return next((name for name in names if os.environ.get(name, "1") not in ("", "1")), None)


def _abort_at_exit(error: BaseException | None) -> None:
    """The other ranks may be waiting for this one, and an orderly exit would wait for them."""
    if error is not None and _library().COMM_WORLD.size > 1:
        set_abort_status(2 if isinstance(error, treadle.ConfigError) else 1)


if _launched_with():
    # A config imports its plugins before it calls the factory. Joining now lets a rank whose
    # factory fails end the job; the others would otherwise wait for it to join, for ever.
    _library()
    atexit.register(lambda: _abort_at_exit(getattr(sys, "last_value", None)))


class _World(treadle.World):
    def __init__(self) -> None:
        self._mpi = _library()
        from mpi4py.util import pkl5

        self._all = self._mpi.COMM_WORLD
        self._large = pkl5.Intracomm(self._all)  # before MPI 4, a plain message ends at 2 GiB
        self.rank, self.size = self._all.rank, self._all.size

    def gather(self, value: T) -> list[T]:
        return self._all.allgather(value)  # type: ignore[no-any-return]

    def broadcast(self, value: T) -> T:
        return self._large.bcast(value)  # type: ignore[no-any-return]

    def sum(self, array: NDArray[Any]) -> NDArray[Any]:
        array = np.require(array, requirements=["C", "W"])
        self._all.Allreduce(self._mpi.IN_PLACE, array)
        return array

    def __reduce__(self) -> tuple[Any, ...]:
        return _World, ()


class MPI:
    """Train on all the processes that `mpiexec` started, averaging their gradients.

    In a single process it does nothing, so the same config works with and without `mpiexec`.

    Example:
        >>> trainer = tiny_trainer(plugins=[MPI()])  # in a script run by `mpiexec -n 2 python`
        >>> trainer.run()  # doctest: +SKIP
        >>> trainer.world.size  # doctest: +SKIP
        2
    """

    observer = False

    @treadle.hookimpl
    def setup(self, trainer: treadle.Trainer) -> None:
        if (world := _World()).size > 1:
            trainer.world = world
        elif name := _launched_with():
            raise treadle.ConfigError(
                f"several processes were started ({name}={os.environ[name]}), but MPI sees one: "
                "start them with the mpiexec of the library that mpi4py loads"
            )

    @treadle.hookimpl
    def on_error(self, error: BaseException) -> None:
        if "mpi4py.MPI" in sys.modules:
            _abort_at_exit(error)
