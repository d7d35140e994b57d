"""The trainer: what a run consists of, and what users and plugins may ask of it."""

import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from fractions import Fraction
from operator import attrgetter
from pathlib import Path
from types import MappingProxyType
from typing import Any, TypeVar

import pluggy

from treadle._durations import Duration
from treadle._engine.world import DefaultWorld, World
from treadle._errors import ConfigError, TreadleError
from treadle._log.rows import Log
from treadle._step.reports import Collector, Report, context, switched
from treadle._step.updater import Updater
from treadle._training import own_loop, run, saved_state
from treadle._training.parts import Parts
from treadle.files._paths import out_folder

P = TypeVar("P")
_NEEDS = (
    *("evaluate", "predict", "graph", "state_dict", "watch", "timings"),
    *("parameters", "gradients", "hyperparameters"),
    *("set_parameters", "set_gradients", "set_hyperparameter"),
    *("freeze", "unfreeze", "recompute_gradients"),
)


def _shown(path: str) -> Any:
    """An attribute that one of the trainer's parts owns, to be read."""
    return property(attrgetter(path))


def _kept(path: str) -> Any:
    """The same, to be read or set."""
    owner, _, name = path.rpartition(".")
    return _shown(path).setter(lambda self, value: setattr(attrgetter(owner)(self), name, value))


class Trainer:
    """Feeds `data` to `updater` until `budget` is spent. Nothing touches the disk before `run`."""

    iteration: int = _kept("_position.iteration")
    #: Seconds of training over all resumes, as of the end of the last update.
    elapsed: float = _kept("_position.elapsed")
    #: Why this `run()` ends before its budget does, and the signal that asked for it.
    stop_reason: str | None = _kept("_parts.stop.reason")
    stop_signal: int | None = _kept("_parts.stop.signal")
    data: Iterable[Any] = _shown("_parts.feed.data")
    #: Whole epochs done.
    epoch: int = _shown("_position.epoch")
    #: Batches an epoch, or None without a length. In `setup`, several ranks have None.
    epoch_length: int | None = _shown("_position.length")
    #: The name of the plugin whose hook is running, or None. Any thread may read it.
    running_plugin: str | None = _shown("_position.plugin")
    #: Every hook, to be called by keyword: `trainer.hook.evaluate_started(trainer=...)`.
    hook: pluggy.HookRelay = _shown("_plugins.hook")
    #: After `require("timings")`: seconds so far in "data", "update" and "plugins/NAME".
    timings: Mapping[str, float] | None = _shown("_plugins.seconds")

    def __init__(
        self,
        updater: Updater,
        data: Iterable[Any],
        budget: str | tuple[Any, str] | None = None,
        *,
        out: str | os.PathLike[str] = "result",
        eval_data: Mapping[str, Iterable[Any]] | None = None,
        epoch_length: int | None = None,
        plugins: Iterable[Any] = (),
    ) -> None:
        if not isinstance(updater, Updater):
            raise ConfigError(
                "a Trainer's first argument is an instance of treadle.Updater or a subclass, "
                f"such as an engine's StandardUpdater, not {type(updater).__name__}"
            )
        if type(count := updater.batches_per_step) is not int or count < 1:
            raise ConfigError(
                "accumulate, the updater's batches_per_step, is a whole number of batches, "
                f"1 or more, not {count!r}"
            )
        if not isinstance(eval_data, Mapping | None):
            raise ConfigError('eval_data names each stream, as in {"validation": data}')
        self.updater, self.eval_data = updater, dict(eval_data or {})
        self.world: World = DefaultWorld()
        #: The config file's content with the command line's changes, or {} without one.
        self.settings: dict[str, Any] = {}
        self._parts = parts = Parts(self, data, epoch_length)
        self._position, self._plugins = parts.position, parts.plugins
        self.log: Log = parts.log
        self.budget, self.out = budget, out
        for plugin in plugins:
            self.extend(plugin)

    # For users.

    @property
    def budget(self) -> Duration | None:
        return self._position.budget

    @budget.setter
    def budget(self, budget: str | tuple[Any, str] | None) -> None:
        self._position.limit(None if budget is None else Duration.parse(budget))

    @property
    def out(self) -> Path:
        return self._out

    @out.setter
    def out(self, out: str | os.PathLike[str]) -> None:
        self._out = out_folder(out)

    def extend(self, plugin: P, name: str | None = None) -> P:
        """Add a plugin, and return it."""
        if self._parts.active:
            raise ConfigError("plugins cannot be added during a run")
        self._plugins.add(plugin, name)
        return plugin

    def remove(self, name: str) -> None:
        """Take a plugin out, such as one that the factory added."""
        if self._parts.active:
            raise ConfigError("plugins cannot be removed during a run")
        self.find_extension(name)
        self._plugins.remove(name)

    def find_extension(self, name: str) -> Any:
        if name not in self.plugins:
            raise ConfigError.unknown("plugin", name, self.plugins)
        return self.plugins[name]

    def run(self, *, restart: bool = False) -> None:
        """Train until the budget is spent or something asks to stop.

        `restart` first moves what is in `out` to a numbered folder beside it.
        """
        if not self.updater.implements("update"):
            raise ConfigError(
                f"the updater {type(self.updater).__name__} has no update method: define it, use "
                "an engine's StandardUpdater, or write the loop yourself with trainer.steps()"
            )
        with run.steps(self._parts, restart) as batches:
            update = self._plugins.timed("update", self.updater.update)
            for batch in batches:
                update(batch)

    def steps(
        self, *, restart: bool = False, ignore: Collection[str] = ()
    ) -> AbstractContextManager[Iterator[Any]]:
        """`run`, with your own code as the loop's body.

        What the loop changes in its own variables, such as a counter or a scheduler, is saved.

        Args:
            restart: As for `run`.
            ignore: Names of variables that are neither saved nor restored.

        Example:
            >>> trainer, total = Trainer(Updater(), [1, 2, 3], "2 epochs"), 0
            >>> with trainer.steps() as steps:
            ...     for batch in steps:
            ...         total += batch
            >>> total
            12
        """
        return own_loop.steps(self._parts, restart, ignore, sys._getframe(1))  # noqa: SLF001

    # Position.

    @property
    def epoch_detail(self) -> float:
        return float(self.progress("epoch"))

    @property
    def is_last(self) -> bool:
        """From `after_step` on: whether this iteration spends the budget."""
        return self._position.spent()

    def progress(self, unit: str) -> Fraction:
        """The exact position in a `Duration`'s unit. Without a length, epochs count when whole."""
        return self._position.progress(unit)

    # For plugins.

    @property
    def plugins(self) -> Mapping[str, Any]:
        return MappingProxyType(self._plugins.named)

    @property
    def observation(self) -> Mapping[str, Report]:
        """This step's reports so far, until `on_report` is given them all."""
        return {} if (reports := self._parts.collector.observation) is None else reports

    def name_of(self, plugin: object) -> str:
        if (name := self._plugins.name_of(plugin)) is None:
            raise ConfigError(f"this {type(plugin).__name__} is not one of the trainer's plugins")
        return name

    def require(self, *needs: str) -> None:
        """In `setup`: fail unless the updater has these methods. "timings" turns those on."""
        for need in needs:
            if need not in _NEEDS:
                raise ConfigError.unknown("requirement", need, _NEEDS)
            if need == "timings":
                self._plugins.start_timing()
            elif need != "watch" and not self.updater.implements(need):  # any updater shows tags
                raise ConfigError(
                    f"{need}() is needed, and the updater {type(self.updater).__name__} has "
                    "none: define it, build on an engine's updater, or drop the plugin"
                )
        self._parts.repeat.expected |= "recompute_gradients" in needs

    def request_stop(self, reason: str) -> None:
        """End this `run()` when the iteration is complete. The first reason given stands."""
        self._parts.stop.ask(reason)

    def skip_update(self) -> None:
        """In a gradient hook: leave the weights and the optimizer as they are."""
        if self._parts.skip is None:
            raise TreadleError("skip_update() is for before_update and transform_gradients")
        self._parts.skip = True

    def skip_rest_of_epoch(self, *, read: bool = True) -> None:
        """In `before_step`, on all ranks: make this step the last of its epoch.

        Args:
            read: Read the remaining batches, without training, so that the data comes to its own
                end. With False, data that has a length and no state begins anew, as after a
                `break`. Other data goes on from where it is, as all does under `epoch_length`.
        """
        self._parts.feed.skip_rest(read)

    def isolated(self) -> AbstractContextManager[None]:
        """A block in which running the model or reading data leaves no trace on the run."""
        return self._parts.isolated()

    def observe(self, batch: Any, stream: str) -> dict[str, Report]:
        """Evaluate one batch, and return its reports with `stream/` in front.

        Call it in `isolated()`, unless the run is about to fail anyway.
        """
        audit = self._parts.tally.auditor(stream, self.eval_data.get(stream))
        collector = Collector(self._position, self.updater.path_of, audit, f"{stream}/")
        collector.observation, collector.batch = {}, batch
        with switched(context, report=collector.add):
            self._parts.evaluate(batch)
        return collector.observation

    def state_dict(self) -> dict[str, Any]:
        """All that a resume needs. Its arrays are valid until the next step. All ranks call it."""
        return saved_state.save(self._parts)

    def load_state_dict(self, state: Mapping[str, Any], *, replay: bool = True) -> None:
        """Go back to a state. Without `replay`, no data is read again, even if that is inexact."""
        saved_state.load(self._parts, state, replay)

    def prepared(self) -> AbstractContextManager[None]:
        """A block between `setup` and `finalize`, for a command that doesn't train."""
        return run.prepared(self._parts)
