"""What the loop does to keep several ranks in step."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from traceback import walk_stack
from types import CodeType
from typing import Any

import numpy as np

from treadle._data.iterator import SerialIterator
from treadle._data.trail import checksum
from treadle._engine.engines import engines
from treadle._engine.world import World
from treadle._errors import ConfigError, TreadleError, logger, warn
from treadle._position import Position
from treadle._training.lockstep import check_same_batches
from treadle._training.stop import Stop

_FIX = "use treadle.SerialIterator or a DistributedSampler, or shard the data by rank"
PATIENCE, AFTER_A_SIGNAL = 30.0, 5.0  # seconds before a notice, which then doubles them
Stack = list[tuple[CodeType, int]]


class Ranks:
    # Whether the next read, on any rank, may depend on processes that a signal would kill.
    _fragile: bool

    def __init__(self, world: World, position: Position, stop: Stop, data: Any) -> None:
        self._world, self._position, self._stop = world, position, stop
        self._in_memory = type(data) in (SerialIterator, list, tuple, range)
        self.compared = False
        self._pending: Callable[[], Any] | None = None
        self._overlaps = type(world)._start_sum is not World._start_sum
        self.begin_together()
        self.agree(position.elapsed)
        self._fragile, self._starting = True, self._overlaps

    def begin_together(self) -> None:
        # A pass may be about to start its workers, and the news of those comes a step late.
        self._fragile, self._starting = True, self._overlaps
        lengths = self._world.gather(self._position.length)
        if len(set(lengths)) > 1:
            raise ConfigError(
                f"the ranks have {lengths} batches per epoch, but must take equally many steps: "
                f"{_FIX} into equal parts, or give the Trainer an epoch_length"
            )

    def agree(self, elapsed: float) -> None:
        """The one exchange a step, which shares rank 0's clock and anyone's wish to stop.

        It runs during the next step. Only a rank that wishes to stop waits for it at once, so
        that a wish which all ranks have takes effect in this step, and any other in the next.
        """
        stop, world = self._stop, self._world
        workers = not self._in_memory and _has_children()
        asked, base = stop.request is not None, world.size + 1
        mine = [0.0 if world.rank else elapsed, workers * base + asked]  # two counts in one sum
        earlier, self._pending = self._pending, world._start_sum(np.array(mine, float))
        if earlier is None or not self._overlaps or self._position.spent():
            earlier = self._pending
        self.elapsed, counts = earlier().tolist()
        any_workers, requests = divmod(counts, base)
        self._fragile, self._starting = bool(any_workers) or self._starting, False
        if requests or (asked and self._pending()[1] % base == world.size):
            self._stop_together()

    def all_read(self, read: bool) -> bool:
        """Whether every rank has its batch. One whose workers died of a signal can take no step,
        and the others must know before they begin theirs. Only data with workers pays for this."""
        if not self._fragile:
            if not read:
                raise TreadleError("the data failed after a signal, too late to tell other ranks")
        elif self._world.sum(np.array([float(not read)]))[0]:
            self._stop_together()
            return False
        return True

    def _stop_together(self) -> None:
        stop = self._stop
        wishes = self._world.gather((stop.request, stop.signal))
        stop.reason = next(reason for reason, _ in wishes if reason is not None)
        stop.signal = next((number for _, number in wishes if number), None)

    def compare(self, data: Any, batch: Any, isolated: Callable[[], Any]) -> None:
        """Warn if the first batches show that the data is not shared out."""
        self.compared = True
        check_same_batches(self._world, batch, "training")
        shared_out = isinstance(data, SerialIterator) or self._world.data_size == 1
        if shared_out or self._position.iteration:
            return
        with isolated():
            samples = [engine.sample_of(data) for engine in engines().values()]
        mine = checksum(next((sample for sample in samples if sample is not None), batch))
        if set(self._world.gather(mine)) == {mine} and mine and self._world.rank == 0:
            warn(
                f"all {self._world.size} ranks have the same training data, so they repeat each "
                f"other's work: {_FIX}"
            )

    def end_together(self, failed: bool) -> bool:
        """Whether the epoch has ended, which a rank whose read failed learns from the others.

        Streams of unequal length would leave some ranks evaluating while others train.
        """
        ended, unsure = self._world.sum(np.array([self._position.index == 0, failed], float))
        if 0 < ended < self._world.size - unsure:
            raise ConfigError(
                f"the data of {ended:.0f} of {self._world.size} ranks ended before the others': "
                "give the Trainer an epoch_length, so that all take equally many steps"
            )
        return bool(ended)


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # it only looks
    except ChildProcessError:
        return False
    except AttributeError:  # this system cannot say
        pass
    return True


@contextmanager
def reporting_waits(world: World, at: Position, stop: Stop) -> Iterator[None]:
    """Say when this rank stands still, since the others would wait for it in silence.

    A thread looks at this one's stack once a second, which costs the loop nothing.
    """
    ended, watched = threading.Event(), threading.get_ident()

    def watch() -> None:
        patience, seen, since = {False: PATIENCE, True: AFTER_A_SIGNAL}, None, monotonic()
        while not ended.wait(1):
            frames = walk_stack(sys._current_frames().get(watched))  # noqa: SLF001
            stack = [(frame.f_code, line) for frame, line in frames]
            if seen != (seen := (at.iteration, stack)):
                since = monotonic()
            elif (still := monotonic() - since) >= patience[signalled := bool(stop.signal)]:
                patience[signalled] = 2 * still
                logger.warning("%s", _notice(world, at, stop, stack, still))

    thread = threading.Thread(target=watch, name="treadle-waits", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _notice(world: World, at: Position, stop: Stop, stack: Stack, seconds: float) -> str:
    exchanges = {getattr(x, "__code__", None) for x in (world.gather, world.sum, world.broadcast)}
    code, line = stack[0]
    doing = f"been at {code.co_filename}:{line} ({code.co_name})"
    if any(code in exchanges for code, _ in stack):
        doing = "waited for another rank"
    where = f"after iteration {at.iteration}" if at.turn is None else f"in iteration {at.turn}"
    where += f", in the plugin {at.plugin!r}" if at.plugin else ""
    text = f"rank {world.rank} has {doing} for {seconds:.0f} seconds, {where}"
    if stop.signal:
        return f"{text}. No rank can stop for {signal.Signals(stop.signal).name} until it moves."
    return f"{text}. The watchdog plugin can end a job that is stuck."
