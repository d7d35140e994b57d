"""Evaluating a sharded model, which every rank must run equally often."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from numpy.typing import NDArray

from treadle._data.trail import checksum
from treadle._engine.world import World
from treadle._errors import ConfigError
from treadle._step.reports import context, switched

T = TypeVar("T")


def check_same_batches(world: World, batch: Any, what: str) -> None:
    """Ranks that compute one result together would otherwise mix their examples in silence."""
    if world.data_size == world.size:
        return
    first: dict[int, tuple[int, int]] = {}
    for rank, (data_rank, mine) in enumerate(world.gather((world.data_rank, checksum(batch)))):
        other, theirs = first.setdefault(data_rank, (rank, mine))
        if mine != theirs:
            raise ConfigError(
                f"ranks {other} and {rank} hold one model together, and got different {what} "
                "batches. Use treadle.SerialIterator, or split the data by world.data_rank and "
                "world.data_size instead of rank and size."
            )


class Lockstep(World):
    """The world inside `trainer.isolated()`.

    A rank that has run out of batches repeats one, unheard, for as long as the others go on. It
    does so when it comes to its next collective, or to the end of the block.
    """

    data_rank: int = 0
    data_size: int = 1

    def __init__(self, world: World, updater: Any) -> None:
        self.rank, self.size = world.rank, world.size
        self.sharded = world.sharded
        self.data_rank, self.data_size = world.data_rank, world.data_size
        self._world, self._updater, self._running = world, updater, False
        self._last: tuple[Any] | tuple[()] = ()
        self._ahead = False  # this rank has taken a turn, and the others may want more

    @contextmanager
    def standing_in(self, trainer: Any) -> Iterator[None]:
        trainer.world = self
        try:
            yield
            if self._ahead:  # else the block may be this rank's alone
                self._catch_up()
        finally:
            trainer.world = self._world

    def evaluate(self, batch: Any) -> None:
        """Have the updater evaluate a batch, with the other ranks."""
        self._last, self._ahead = (batch,), True
        self._turn(True)
        self._run()

    def _run(self) -> None:
        self._running = True
        try:
            self._updater.evaluate(*self._last)
        finally:
            self._running = False

    def _turn(self, has_batch: bool) -> bool:
        """Whether any rank is about to evaluate a batch of its own."""
        world = self._world
        going, supplied = zip(*world.gather((has_batch, bool(self._last))), strict=True)
        if not any(going):
            return False
        if not all(supplied):
            lender = going.index(True)
            lent = world.gather(self._last if world.rank == lender else ())[lender]
            self._last = self._last or lent
        check_same_batches(world, (has_batch, self._last), "evaluation")
        return True

    def _catch_up(self) -> None:
        if self._running:
            return
        self._ahead = False
        with switched(context, report=None, tag=None, isolation=context.isolation + 1):
            while self._turn(False):
                self._run()

    def gather(self, value: T) -> list[T]:
        self._catch_up()
        return self._world.gather(value)

    def broadcast(self, value: T) -> T:
        self._catch_up()
        return self._world.broadcast(value)

    def sum(self, array: NDArray[Any]) -> NDArray[Any]:
        self._catch_up()
        return self._world.sum(array)
