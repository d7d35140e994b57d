"""`timing`: where the time goes."""

import logging
import sys
from collections.abc import Mapping
from time import perf_counter
from typing import Any

from treadle import Trainer, Trigger, TriggerSpec, hookimpl
from treadle_monitoring._keys import prefixed

_logger = logging.getLogger("treadle")


class Timing:
    """Log the seconds spent on loading data, on the update and in each plugin.

    It also logs examples per second and peak memory, and prints a summary when the run ends.

    Args:
        trigger: When to write a row. Each row covers the time since the one before.
        prefix: Put in front of each logged key.

    Attributes:
        trigger: The `trigger` option, as a `treadle.Trigger`.

    Example:
        >>> trainer = tiny_trainer(plugins=[Timing()])
        >>> trainer.run()
        >>> 0 < trainer.log.last["time/update"] < trainer.log.last["time/total"]
        True
    """

    observer = True

    def __init__(self, trigger: TriggerSpec = "1 epoch", *, prefix: str | None = "time") -> None:
        self.trigger, self._prefix = Trigger(trigger, reads_row=False), prefix
        self._at_start: dict[str, float] = {}
        self._at_row: dict[str, float] = {}
        self._examples = 0

    @hookimpl
    def setup(self, trainer: Trainer) -> None:
        trainer.require("timings")

    @hookimpl
    def before_training(self, trainer: Trainer) -> None:
        self._at_start = {}

    @hookimpl
    def before_epoch(self, trainer: Trainer) -> None:
        self._begin(trainer)

    @hookimpl
    def before_step(self, trainer: Trainer, batch: Any) -> None:
        self._begin(trainer)
        for _, examples in trainer.updater.micro_batches(batch):
            self._examples += examples

    def _begin(self, trainer: Trainer) -> None:
        """The clock starts when all plugins have had their `before_training`."""
        if not self._at_start:
            self._at_start = self._at_row = _clocks(trainer)
            self._examples = 0

    @hookimpl
    def after_step(self, trainer: Trainer, batch: Any) -> None:
        # Not in on_report, where an evaluation would fall before or after by the plugins' order.
        if not (self.trigger(trainer) or trainer.is_last):
            return
        now = _clocks(trainer)
        ranks = trainer.world.gather((_since(self._at_row, now), self._examples, _peak_memory()))
        self._at_row, self._examples = now, 0
        copies = trainer.world.size / trainer.world.data_size  # ranks that read each example
        spent, examples, peaks = zip(*ranks, strict=True)
        values = {key: max(each.get(key, 0.0) for each in spent) for key in spent[0]}
        values["examples_per_second"] = sum(examples) / copies / values["total"]
        if peaks[0] is not None:
            values["peak_memory_mib"] = max(peaks)
        trainer.log.record({prefixed(self._prefix, key): value for key, value in values.items()})

    @hookimpl
    def after_training(self, trainer: Trainer) -> None:
        if trainer.world.rank == 0 and self._at_start:
            spent = _since(self._at_start, _clocks(trainer))
            total = spent.pop("total")
            shares = sorted(((s / total, key) for key, s in spent.items()), reverse=True)
            parts = [f"{key} {share:.0%}" for share, key in shares if share >= 0.005]
            _logger.info("%.3g seconds: %s", total, ", ".join(parts))


def _clocks(trainer: Trainer) -> dict[str, float]:
    return {"total": perf_counter(), **(trainer.timings or {})}


def _since(then: Mapping[str, float], now: Mapping[str, float]) -> dict[str, float]:
    return {key: seconds - then.get(key, 0.0) for key, seconds in now.items()}


def _peak_memory() -> float | None:
    if sys.platform == "win32":
        return None
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)
