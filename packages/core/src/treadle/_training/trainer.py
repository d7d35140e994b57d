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
    """Runs the training loop: it gives batches to an updater, and calls the plugins' hooks.

    Nothing is written to disk until you call `run` or `steps`.

    Args:
        updater: What takes a step on each batch, such as an engine's `StandardUpdater`.
        data: The training batches, as anything that can be iterated more than once. One pass
            over it is one epoch.
        budget: How long to train, such as "20 epochs", "500 iterations" or "2 hours". With
            None, the run lasts until something stops it.
        out: The folder for the log, the checkpoints and other results.
        eval_data: Data to evaluate on, by name, such as `{"validation": loader}`.
        epoch_length: The number of batches that count as an epoch. Use it for an endless
            stream, which is not restarted between epochs.
        plugins: The plugins, as instances.

    Attributes:
        updater: The updater.
        data: The training data.
        eval_data: The evaluation data, by name.
        log: The run's `Log`.
        settings: The config file's content with the command line's changes, or {} without one.
        world: The processes that train together, as a `World`.
        iteration: The number of updates made so far, over all resumes.
        epoch: The number of whole epochs completed.
        epoch_length: The number of batches in an epoch, or None if the data has no length.
            With several processes, it is still None in the `setup` hook.
        elapsed: Seconds of training over all resumes, at the end of the last update.
        stop_reason: Why the run stopped before the end of its budget, or None.
        stop_signal: The number of the signal that stopped the run, or None.
        running_plugin: The name of the plugin whose hook is running, or None. Any thread may
            read it.
        hook: Every hook, to be called with keywords: `trainer.hook.my_hook(trainer=trainer)`.
        timings: The seconds spent so far in "data", "update" and "plugins/NAME". It is None
            until a plugin calls `require("timings")`.

    Example:
        >>> class Mean(Updater):
        ...     estimate = 0.0
        ...
        ...     def update(self, batch):
        ...         self.estimate += 0.5 * (batch - self.estimate)
        >>> trainer = Trainer(Mean(), [4.0, 4.0], "2 epochs")
        >>> trainer.run()
        >>> trainer.iteration, trainer.updater.estimate
        (4, 3.75)
    """

    iteration: int = _kept("_position.iteration")
    elapsed: float = _kept("_position.elapsed")
    stop_reason: str | None = _kept("_parts.stop.reason")
    stop_signal: int | None = _kept("_parts.stop.signal")
    data: Iterable[Any] = _shown("_parts.feed.data")
    epoch: int = _shown("_position.epoch")
    epoch_length: int | None = _shown("_position.length")
    running_plugin: str | None = _shown("_position.plugin")
    hook: pluggy.HookRelay = _shown("_plugins.hook")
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
            raise ConfigError(
                'eval_data is a dict that names each stream, as in {"validation": data}'
            )
        self.updater, self.eval_data = updater, dict(eval_data or {})
        self.world: World = DefaultWorld()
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
        """How long to train, or None. Set it to a longer duration and call `run` to train on."""
        return self._position.budget

    @budget.setter
    def budget(self, budget: str | tuple[Any, str] | None) -> None:
        self._position.limit(None if budget is None else Duration.parse(budget))

    @property
    def out(self) -> Path:
        """The run's folder. When you set it, `~` and environment variables are expanded."""
        return self._out

    @out.setter
    def out(self, out: str | os.PathLike[str]) -> None:
        self._out = out_folder(out)

    def extend(self, plugin: P, name: str | None = None) -> P:
        """Add a plugin before the run starts, and return it.

        Args:
            plugin: An object with methods marked by `hookimpl`.
            name: A name for it. The default is the name it is installed under, or else its
                class's name in lower case, with hyphens between the words.
        """
        if self._parts.active:
            raise ConfigError("plugins cannot be added during a run")
        self._plugins.add(plugin, name)
        return plugin

    def remove(self, name: str) -> None:
        """Remove a plugin before the run starts, such as one that a config's factory added.

        Args:
            name: The plugin's name.
        """
        if self._parts.active:
            raise ConfigError("plugins cannot be removed during a run")
        self.find_extension(name)
        self._plugins.remove(name)

    def find_extension(self, name: str) -> Any:
        """Return the plugin with this name, or raise `ConfigError` if there is none.

        Args:
            name: The plugin's name.
        """
        if name not in self.plugins:
            raise ConfigError.unknown("plugin", name, self.plugins)
        return self.plugins[name]

    def run(self, *, restart: bool = False) -> None:
        """Train until the budget is used up, or until something asks to stop.

        Args:
            restart: Start from scratch, after moving the content of `out` to a numbered folder
                beside it.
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
        """Train with your own code as the body of the loop. Use it in a `with` statement.

        The plugins run as they do under `run`. Variables that your loop changes, such as a
        counter or a scheduler, are saved in checkpoints.

        Args:
            restart: As for `run`.
            ignore: The names of variables that should not be saved or restored.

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
        """The number of epochs completed, with the fraction of the current one."""
        return float(self.progress("epoch"))

    @property
    def is_last(self) -> bool:
        """Whether this iteration is the last of the budget. Read it from `after_step` on."""
        return self._position.spent()

    def progress(self, unit: str) -> Fraction:
        """Return how far the run has come, as an exact fraction.

        If the data has no length, only whole epochs are counted.

        Args:
            unit: "iteration", "epoch" or "second".
        """
        return self._position.progress(unit)

    # For plugins.

    @property
    def plugins(self) -> Mapping[str, Any]:
        """The plugins by name, in the order in which they were added. It is read-only."""
        return MappingProxyType(self._plugins.named)

    @property
    def observation(self) -> Mapping[str, Report]:
        """The values reported so far in this step. It is empty from `on_report` on."""
        return {} if (reports := self._parts.collector.observation) is None else reports

    def name_of(self, plugin: object) -> str:
        """Return the name under which a plugin was added.

        Args:
            plugin: One of this trainer's plugins.
        """
        if (name := self._plugins.name_of(plugin)) is None:
            raise ConfigError(f"this {type(plugin).__name__} is not one of the trainer's plugins")
        return name

    def require(self, *needs: str) -> None:
        """Raise `ConfigError` unless the updater can do what a plugin needs. Call it in `setup`.

        Args:
            *needs: The names of `Updater` methods, such as "gradients". "timings" turns on
                `timings`.
        """
        for need in needs:
            if need not in _NEEDS:
                raise ConfigError.unknown("requirement", need, _NEEDS)
            if need == "timings":
                self._plugins.start_timing()
            elif need != "watch" and not self.updater.implements(need):  # any updater shows tags
                raise ConfigError(
                    f"{need}() is needed, but the updater {type(self.updater).__name__} does not "
                    "have it. Define it, use an engine's updater, or remove the plugin."
                )
        self._parts.repeat.expected |= "recompute_gradients" in needs

    def request_stop(self, reason: str) -> None:
        """Stop the run once the current iteration is complete.

        Args:
            reason: The text for `stop_reason`. If several are given, the first is kept.
        """
        self._parts.stop.ask(reason)

    def skip_update(self) -> None:
        """Skip this step's update. Call it in `transform_gradients` or `before_update`."""
        if self._parts.skip is None:
            raise TreadleError(
                "skip_update() can only be called in before_update and transform_gradients"
            )
        self._parts.skip = True

    def skip_rest_of_epoch(self, *, read: bool = True) -> None:
        """Make this step the last of its epoch. Call it in `before_step`, on every rank.

        Args:
            read: Read the remaining batches without training on them, so that the data reaches
                its own end. With False, data that has a length and no state starts again, as it
                would after a `break`. Other data continues from where it is, as all data does
                under `epoch_length`.
        """
        self._parts.feed.skip_rest(read)

    def isolated(self) -> AbstractContextManager[None]:
        """Return a block in which you can run the model or read data without changing the run.

        Inside it, `config.train` is False and reports are ignored. Afterwards, the random
        generators and whatever the block changed in the model and the data are restored.
        """
        return self._parts.isolated()

    def observe(self, batch: Any, stream: str) -> dict[str, Report]:
        """Evaluate one batch, and return what the model reported. Call it inside `isolated()`.

        Args:
            batch: The batch.
            stream: The prefix for the keys, as in "validation/main/loss".
        """
        audit = self._parts.tally.auditor(stream, self.eval_data.get(stream))
        collector = Collector(self._position, self.updater.path_of, audit, f"{stream}/")
        collector.observation, collector.batch = {}, batch
        with switched(context, report=collector.add):
            self._parts.evaluate(batch)
        return collector.observation

    def state_dict(self) -> dict[str, Any]:
        """Return everything that a resume needs. With several processes, all must call it.

        The arrays are not copies, so they are valid only until the next step.
        """
        return saved_state.save(self._parts)

    def load_state_dict(self, state: Mapping[str, Any], *, replay: bool = True) -> None:
        """Restore a saved state. Call it in the `restore` hook, or between runs.

        Args:
            state: What `state_dict` returned.
            replay: Allow reading the data again to find the saved position. With False, the
                resume is quick but may not be exact.
        """
        saved_state.load(self._parts, state, replay)

    def prepared(self) -> AbstractContextManager[None]:
        """Return a block between the `setup` and `finalize` hooks, for work without training."""
        return run.prepared(self._parts)
