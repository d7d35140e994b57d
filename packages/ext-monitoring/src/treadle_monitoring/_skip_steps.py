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
    """Skip the updates of the given iterations, to get past bad data.

    The batch is still read and the model still runs, so later steps get the same batches and random
    numbers as without the plugin. The weights, the optimizer and the buffers do not change.

    Args:
        iterations: Iteration numbers, counted from 1, and ranges such as `"1200..1210"`. A range
            includes both ends.

    Example:
        >>> trainer = tiny_trainer(plugins=[SkipSteps([2, "5..7"])])
        >>> trainer.run()
        >>> trainer.log.last
        {'skip-steps/skipped': 4}
    """

    observer, replicated = False, True

    def __init__(self, iterations: Sequence[int | str] | int | str) -> None:
        listed = [iterations] if isinstance(iterations, int | str) else iterations
        self._ranges = [_parse(each) for each in listed]
        self._buffers: Buffers | None = None
        self._skipped, self._due = 0, False

    def _lists(self, iteration: int) -> bool:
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
                "To skip those too, first take the run back with `treadle rewind`."
            )

    @hookimpl
    def before_step(self, trainer: Trainer) -> None:
        self._due, self._buffers = self._lists(trainer.iteration + 1), None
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
        """Return the number of skipped steps, for a checkpoint."""
        return {"skipped": self._skipped}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the plugin on a resume.

        Args:
            state: What `state_dict` returned.
        """
        self._skipped = state["skipped"]


def is_listed(trainer: Trainer, iteration: int) -> bool:
    """Whether a `skip-steps` leaves this iteration out, so that no guard need look at it."""
    plugins = trainer.plugins.values()
    return any(isinstance(x, SkipSteps) and x._lists(iteration) for x in plugins)  # noqa: SLF001


def _parse(written: object) -> range:
    if match := _RANGE.fullmatch(str(written)):
        first, last = (int(each.replace("_", "")) for each in (match[1], match[2] or match[1]))
        if 0 < first <= last:
            return range(first, last + 1)
    raise ConfigError(
        'iterations must be numbers from 1, or increasing ranges such as "1200..1210", '
        f"not {written!r}"
    )
