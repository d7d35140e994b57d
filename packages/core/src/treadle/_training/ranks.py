"""What the loop does to keep several ranks in step."""

from collections.abc import Callable
from typing import Any

import numpy as np

from treadle._data.feed import checksum
from treadle._data.iterator import SerialIterator
from treadle._engine.engines import engines
from treadle._engine.world import World
from treadle._errors import ConfigError, warn
from treadle._position import Position
from treadle._training.stop import Stop

_FIX = "use treadle.SerialIterator or a DistributedSampler, or shard the data by rank"


class Ranks:
    def __init__(self, world: World, position: Position, stop: Stop) -> None:
        self._world, self._position, self._stop = world, position, stop
        self.begin_together()
        self.agree(position.elapsed)

    def begin_together(self) -> None:
        lengths = self._world.gather(self._position.length)
        if len(set(lengths)) > 1:
            raise ConfigError(
                f"the ranks have {lengths} batches an epoch, and must take equally many steps: "
                f"{_FIX} into equal parts, or give the Trainer an epoch_length"
            )

    def agree(self, elapsed: float) -> None:
        """The one exchange a step, which shares rank 0's clock and anyone's wish to stop."""
        stop, world = self._stop, self._world
        mine = [0.0 if world.rank else elapsed, float(stop.request is not None)]
        self.elapsed, requests = world.sum(np.array(mine)).tolist()
        if requests:
            wishes = world.gather((stop.request, stop.signal))
            stop.reason = next(reason for reason, _ in wishes if reason is not None)
            stop.signal = next((number for _, number in wishes if number), None)

    def compare(self, data: Any, batch: Any, isolated: Callable[[], Any]) -> None:
        """Warn if the first batches show that the data is not shared out."""
        if isinstance(data, SerialIterator):
            return
        with isolated():
            samples = [engine.sample_of(data) for engine in engines().values()]
        mine = checksum(next((sample for sample in samples if sample is not None), batch))
        if set(self._world.gather(mine)) == {mine} and mine and self._world.rank == 0:
            warn(
                f"all {self._world.size} ranks have the same training data, so they repeat each "
                f"other's work: {_FIX}"
            )

    def end_together(self) -> None:
        """Streams of unequal length would leave some ranks evaluating while others train."""
        ended = self._world.sum(np.array([float(self._position.index == 0)]))[0]
        if 0 < ended < self._world.size:
            raise ConfigError(
                f"the data of {ended:.0f} of {self._world.size} ranks ended before the others': "
                "give the Trainer an epoch_length, so that all take equally many steps"
            )
