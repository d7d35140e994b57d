"""`skip-steps`: leave out the updates of given iterations."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from treadle import ConfigError, Trainer, hookimpl
from treadle_monitoring._keys import warn
from treadle_monitoring._monitor import record_skip
from treadle_monitoring._skipping import Buffers

_RANGE = re.compile(r"\s*(\d[\d_]{0,20})\s*(?:\.\.\s*(\d[\d_]{0,20})\s*)?")


class SkipSteps:
    """Leave out the updates of given iterations, to get past bad data.

    The batch is still read and the model still runs, so every later step has the batch and the
    random numbers that it would have had. Weights, optimizer and buffers stay as they were.

    Args:
        iterations: Numbers, and ranges such as "1200..1210", which include both ends.

    Example:
        >>> plugin = SkipSteps([950, "1200..1210"])
    """

    observer, replicated = False, True

    def __init__(self, iterations: Sequence[int | str] | int | str) -> None:
        listed = [iterations] if isinstance(iterations, int | str) else iterations
        self._ranges = [_parse(each) for each in listed]
        self._buffers: Buffers | None = None
        self._skipped, self._due = 0, False

    def __contains__(self, iteration: int) -> bool:
        return any(iteration in each for each in self._ranges)

    @hookimpl
    def setup(self, trainer: Trainer) -> None:
        trainer.require("gradients")

    @hookimpl
    def before_training(self, trainer: Trainer) -> None:
        passed = end = 0  # the ranges may overlap
        for each in sorted(self._ranges, key=lambda each: each.start):
            passed += len(range(max(each.start, end), min(each.stop, trainer.iteration + 1)))
            end = max(end, each.stop)
        if passed > self._skipped and trainer.world.rank == 0:
            warn(
                f"the run is at iteration {trainer.iteration}, and has trained on "
                f"{passed - self._skipped} of the iterations that {trainer.name_of(self)!r} lists. "
                "To leave those out too, take the run back with `treadle rewind`."
            )

    @hookimpl
    def before_step(self, trainer: Trainer) -> None:
        self._due, self._buffers = trainer.iteration + 1 in self, None
        if self._due and trainer.updater.implements("state_dict"):
            self._buffers = Buffers()
            self._buffers.remember(trainer)

    @hookimpl
    def before_update(self, trainer: Trainer) -> None:
        if self._due:
            trainer.skip_update()

    @hookimpl
    def after_step(self, trainer: Trainer) -> None:
        buffers, self._buffers = self._buffers, None
        if buffers:
            buffers.put_back(trainer)
        if self._due:
            self._skipped += 1
            record_skip(trainer, self, self._skipped)

    def state_dict(self) -> dict[str, Any]:
        return {"skipped": self._skipped}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._skipped = state["skipped"]


def is_listed(trainer: Trainer, iteration: int) -> bool:
    """Whether a `skip-steps` leaves this iteration out, so that no guard need look at it."""
    return any(isinstance(x, SkipSteps) and iteration in x for x in trainer.plugins.values())


def _parse(written: object) -> range:
    if match := _RANGE.fullmatch(str(written)):
        first, last = (int(each.replace("_", "")) for each in (match[1], match[2] or match[1]))
        if 0 < first <= last:
            return range(first, last + 1)
    raise ConfigError(
        f'iterations has numbers from 1, and rising ranges such as "1200..1210", not {written!r}'
    )
