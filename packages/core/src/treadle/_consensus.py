"""What the loop does to keep several ranks in step."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from treadle._engines import engines
from treadle._errors import ConfigError, warn
from treadle._feed import checksum
from treadle._iterator import SerialIterator

if TYPE_CHECKING:
    from treadle._trainer import Trainer

_FIX = "use treadle.SerialIterator or a DistributedSampler, or shard the data by rank"


class Consensus:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._world = trainer, trainer.world
        self.begin_together()
        self.agree(trainer.elapsed)

    def begin_together(self) -> None:
        lengths = self._world.gather(self._trainer.epoch_length)
        if len(set(lengths)) > 1:
            raise ConfigError(
                f"the ranks have {lengths} batches an epoch, and must take equally many steps: "
                f"{_FIX} into equal parts, or give the Trainer an epoch_length"
            )

    def agree(self, elapsed: float) -> None:
        """The one exchange a step, which shares rank 0's clock and anyone's wish to stop."""
        trainer, world = self._trainer, self._world
        mine = [0.0 if world.rank else elapsed, float(trainer._stop_request is not None)]
        self.elapsed, requests = world.sum(np.array(mine)).tolist()
        if requests:
            wishes = world.gather((trainer._stop_request, trainer.stop_signal))
            trainer.stop_reason = next(reason for reason, _ in wishes if reason is not None)
            trainer.stop_signal = next((number for _, number in wishes if number), None)

    def compare(self, batch: Any) -> None:
        """Warn if the first batches show that the data is not shared out."""
        trainer = self._trainer
        if isinstance(trainer.data, SerialIterator):
            return
        with trainer.isolated():
            samples = [engine.sample_of(trainer.data) for engine in engines().values()]
        mine = checksum(next((sample for sample in samples if sample is not None), batch))
        if set(self._world.gather(mine)) == {mine} and mine and self._world.rank == 0:
            warn(
                f"all {self._world.size} ranks have the same training data, so they repeat each "
                f"other's work: {_FIX}"
            )

    def end_together(self) -> None:
        """Streams of unequal length would leave some ranks evaluating while others train."""
        ended = self._world.sum(np.array([float(self._trainer._feed.index == 0)]))[0]
        if 0 < ended < self._world.size:
            raise ConfigError(
                f"the data of {ended:.0f} of {self._world.size} ranks ended before the others': "
                "give the Trainer an epoch_length, so that all take equally many steps"
            )
