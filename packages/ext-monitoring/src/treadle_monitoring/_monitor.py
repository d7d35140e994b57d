"""`monitor`: the training steps' reports, aggregated into rows."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from treadle import ConfigError, Report, Trainer, Trigger, TriggerSpec, hookimpl
from treadle_monitoring._keys import Globs, Keys, check_globs, prefixed, warn_at_end
from treadle_monitoring._window import Aggregate, Selection, Window


class TrainingDataMonitoring:
    """Log the values that the training steps report, such as the mean loss of each epoch.

    It aggregates the reports made since its last row, and does not run the model again.

    Args:
        keys: Globs of the reported keys to log, such as `"main/*"`. `"!glob"` leaves keys out. By
            default, all keys. With a `prefix`, it may also name keys that `statistics` or `probe`
            measures.
        trigger: When to write a row. A row is also written when the budget is reached.
        prefix: Put in front of each logged key, as in `PREFIX/main/loss`.
        aggregate: How to combine the steps' values: `"mean"` (weighted), `"sum"`, `"last"`,
            `"min"`, `"max"`, `"std"`, `"perplexity"`, `"concatenate"`, or a function of the values
            and their weights. A dict maps keys or globs to these.

    Attributes:
        trigger: The `trigger` option, as a `treadle.Trigger`.

    Example:
        >>> trainer = tiny_trainer("3 epochs", plugins=[TrainingDataMonitoring()])
        >>> trainer.run()
        >>> [row["iteration"] for row in trainer.log if "main/loss" in row]
        [4, 8, 12]
    """

    observer = True

    def __init__(
        self,
        keys: Globs | None = None,
        trigger: TriggerSpec = "1 epoch",
        prefix: str | None = None,
        *,
        aggregate: Aggregate = "mean",
    ) -> None:
        self.trigger, self._prefix = Trigger(trigger, reads_row=False), prefix
        selection = Selection(keys, aggregate)
        self._window, self._unmatched = Window(selection), selection.globs
        self._has_own = selection.has_own
        self._named = Keys(keys).wanted
        self._measured: dict[str, Report] = {}
        self._skipped: int | None = None  # an iteration whose reports are left out

    @hookimpl
    def on_report(self, trainer: Trainer, observation: Mapping[str, Report]) -> None:
        if self._measured:
            observation, self._measured = {**self._measured, **observation}, {}
        if self._skipped == trainer.iteration:
            self._skipped = None
            self._window.name(observation)
        else:
            self._window.add(observation)
        if self._unmatched and trainer.iteration == 1:
            seen = {key for keys in trainer.world.gather(list(observation)) for key in keys}
            self._unmatched = check_globs(self._unmatched, seen, sure=False)
        if self.trigger(trainer):
            self._write(trainer)
            self._window.clear()
        elif trainer.is_last:  # left open, in case the budget is raised
            self._write(trainer)

    def _take(self, trainer: Trainer, values: Mapping[str, Any]) -> None:
        if not self._prefix:  # the aggregate would need the key that the value itself has
            for key in values.keys() & set(self._named) - trainer.observation.keys():
                raise ConfigError(
                    f"{key!r} is in the log already, so {trainer.name_of(self)!r} needs another "
                    'name for its aggregate: give it a prefix, such as "average"'
                )
        elif self._named and trainer.world.rank == 0:  # every rank has measured the same
            self._measured |= {
                key: Report(value, 1) for key, value in values.items() if not key.endswith("/shape")
            }

    def _write(self, trainer: Trainer) -> None:
        with trainer.isolated() if self._has_own else nullcontext():  # it may draw a bootstrap
            values, seen, _ = self._window.read(trainer.world)
        if self._unmatched:
            # Some keys are reported only now and then, so each has an epoch to appear.
            self._unmatched = check_globs(self._unmatched, seen, sure=trainer.epoch > 0)
            warn_at_end(trainer, self, self._unmatched, seen)
        trainer.log.record({prefixed(self._prefix, key): value for key, value in values.items()})

    def state_dict(self) -> dict[str, Any]:
        """Return what has been aggregated since the last row, for a checkpoint."""
        return self._window.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the plugin on a resume.

        Args:
            state: What `state_dict` returned.
        """
        self._window.load_state_dict(state)


def record_measured(trainer: Trainer, values: Mapping[str, Any]) -> None:
    """In `after_step`: log one step's values, and show them to the monitors."""
    trainer.log.record(values)
    for monitor in _monitors(trainer):
        monitor._take(trainer, values)  # noqa: SLF001


def record_skip(trainer: Trainer, plugin: object, count: int) -> None:
    """In `after_step`: log the plugin's count of skips, and keep this step out of the monitors."""
    trainer.log.record({f"{trainer.name_of(plugin)}/skipped": count})
    for monitor in _monitors(trainer):
        monitor._skipped = trainer.iteration  # noqa: SLF001


def _monitors(trainer: Trainer) -> list[TrainingDataMonitoring]:
    return [each for each in trainer.plugins.values() if isinstance(each, TrainingDataMonitoring)]
