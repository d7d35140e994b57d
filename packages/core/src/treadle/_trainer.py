"""The trainer: what a run consists of, and what users and plugins may ask of it."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from fractions import Fraction
from pathlib import Path
from types import MappingProxyType
from typing import Any, TypeVar

import numpy as np

from treadle import _discovery, _run, _state
from treadle._durations import Duration
from treadle._engines import engines
from treadle._errors import ConfigError, TreadleError
from treadle._feed import Feed
from treadle._hooks import Function, Hooks, Stopwatch, check_plugin
from treadle._log import Log
from treadle._random import Generators
from treadle._reports import Collector, Report, config, context, switched
from treadle._updater import Updater
from treadle._world import DefaultWorld, World

P = TypeVar("P")
_NEEDS = (
    *("evaluate", "graph", "state_dict", "watch", "timings"),
    *("parameters", "gradients", "hyperparameters"),
    *("set_parameters", "set_gradients", "set_hyperparameter"),
)


class Trainer:
    """Feeds `data` to `updater` until `budget` is spent. Nothing touches the disk before `run`."""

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
        if not isinstance(updater, Updater) or not updater.implements("update"):
            raise ConfigError(
                "a Trainer's first argument is an instance of a treadle.Updater subclass with an "
                f"update method, such as an engine's StandardUpdater, not {type(updater).__name__}"
            )
        if type(count := updater.batches_per_step) is not int or count < 1:
            raise ConfigError(
                "accumulate, the updater's batches_per_step, is a whole number of batches, "
                f"1 or more, not {count!r}"
            )
        if not isinstance(eval_data, Mapping | None):
            raise ConfigError('eval_data names each stream, as in {"validation": data}')
        self.updater, self.eval_data = updater, dict(eval_data or {})
        self.budget, self.out = budget, out
        self.world: World = DefaultWorld()
        #: The config file's content with the command line's changes, or {} without one.
        self.settings: dict[str, Any] = {}
        self.iteration = 0
        #: Seconds of training over all resumes, as of the end of the last update.
        self.elapsed = self._elapsed_before = 0.0
        #: Why this `run()` ends before its budget does, and the signal that asked for it.
        self.stop_reason: str | None = None
        self.stop_signal: int | None = None
        self._stop_request: str | None = None
        self._turn: int | None = None  # the iteration under way, before and after its update
        self._claims: dict[tuple[str, str], tuple[int | None, str]] = {}
        self._active = self._restored = self._saw_gradients = False
        self._cut_short = False  # the weights have this iteration's update, and its row is not done
        self._read_failed = False
        self._skip: bool | None = None
        self._stopwatch: Stopwatch | None = None
        self._config: Path | None = None
        self._unpickled_random: dict[str, Any] | None = None
        self._feed = Feed(self, data, epoch_length)
        self._collector = Collector(self)
        self.log = Log(self)
        self._plugins: dict[str, Any] = {}
        for plugin in plugins:
            self.extend(plugin)

    # For users.

    @property
    def budget(self) -> Duration | None:
        return self._budget

    @budget.setter
    def budget(self, budget: str | tuple[Any, str] | None) -> None:
        self._budget = None if budget is None else Duration.parse(budget)
        self._spent = _spent_test(self._budget)

    @property
    def out(self) -> Path:
        return self._out

    @out.setter
    def out(self, out: str | os.PathLike[str]) -> None:
        self._out = Path(out)

    @property
    def data(self) -> Iterable[Any]:
        return self._feed.data

    def extend(self, plugin: P, name: str | None = None) -> P:
        """Add a plugin, and return it."""
        if isinstance(plugin, type):
            raise ConfigError(f"a plugin is an instance, not a class: write {plugin.__name__}()")
        if self._active:
            raise ConfigError("plugins cannot be added during a run")
        name = _discovery.default_name(type(plugin)) if name is None else name
        if name in self._plugins:
            raise ConfigError(f"there is already a plugin named {name!r}: give one another name")
        if any(plugin is other for other in self._plugins.values()):
            raise ConfigError(f"this plugin is there already, as {self.name_of(plugin)!r}")
        check_plugin(name, plugin)
        self._plugins[name] = plugin
        vars(self).pop("hook", None)
        return plugin

    def find_extension(self, name: str) -> Any:
        if name not in self._plugins:
            raise ConfigError.unknown("plugin", name, self._plugins)
        return self._plugins[name]

    def run(self, *, restart: bool = False) -> None:
        """Train until the budget is spent or something asks to stop.

        `restart` first moves what is in `out` to a numbered folder beside it.
        """
        _run.run(self, restart)

    # Position.

    @property
    def epoch(self) -> int:
        """Whole epochs done."""
        return self._feed.epoch

    @property
    def epoch_detail(self) -> float:
        return float(self.progress("epoch"))

    @property
    def epoch_length(self) -> int | None:
        """Batches an epoch, or None without a length. In `setup`, several ranks have None."""
        return self._feed.length

    @property
    def is_last(self) -> bool:
        """From `after_step` on: whether this iteration spends the budget."""
        return self._spent(self)

    def progress(self, unit: str) -> Fraction:
        """The exact position in a `Duration`'s unit. Without a length, epochs count when whole."""
        if unit == "epoch":
            feed = self._feed
            return feed.epoch + (Fraction(feed.index, feed.length) if feed.length else Fraction())
        if unit not in ("iteration", "second"):
            raise ConfigError.unknown("unit", unit, ("iteration", "epoch", "second"))
        return Fraction(self.iteration if unit == "iteration" else self.elapsed)

    # For plugins.

    @property
    def plugins(self) -> Mapping[str, Any]:
        return MappingProxyType(self._plugins)

    @functools.cached_property
    def hook(self) -> Hooks:
        """Every hook, to be called by keyword: `trainer.hook.evaluate_started(trainer=...)`."""
        return Hooks(self._plugins, self._stopwatch)

    @property
    def observation(self) -> Mapping[str, Report]:
        """This step's reports so far, until `on_report` is given them all."""
        observation = self._collector.observation
        return {} if observation is None else observation

    @property
    def timings(self) -> Mapping[str, float] | None:
        """After `require("timings")`: seconds so far in "data", "update" and "plugins/NAME"."""
        return self._stopwatch.seconds if self._stopwatch else None

    def name_of(self, plugin: object) -> str:
        for name, other in self._plugins.items():
            if other is plugin:
                return name
        raise ConfigError(f"this {type(plugin).__name__} is not one of the trainer's plugins")

    def require(self, *needs: str) -> None:
        """In `setup`: fail unless the updater has these methods. "timings" turns those on."""
        for need in needs:
            if need not in _NEEDS:
                raise ConfigError.unknown("requirement", need, _NEEDS)
            if need == "timings":
                self._stopwatch = self._stopwatch or Stopwatch()
            elif need != "watch" and not self.updater.implements(need):  # any updater shows tags
                raise ConfigError(
                    f"{need}() is needed, and the updater {type(self.updater).__name__} has "
                    "none: define it, build on an engine's updater, or drop the plugin"
                )

    def request_stop(self, reason: str) -> None:
        """End this `run()` when the iteration is complete. The first reason given stands."""
        if self._stop_request is None:
            self._stop_request = str(reason)
        if self.world.size == 1:  # several ranks must first agree
            self.stop_reason = self._stop_request

    def skip_update(self) -> None:
        """In a gradient hook: leave the weights and the optimizer as they are."""
        if self._skip is None:
            raise TreadleError("skip_update() is for before_update and transform_gradients")
        self._skip = True

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """A block in which running the model or reading data leaves no trace on the run."""
        if self.stop_signal is not None:
            for engine, data in itertools.product(engines().values(), self.eval_data.values()):
                engine.drop_workers(data)
        random = self._generators.get()
        try:
            with (
                switched(config, "train", False),
                switched(config, "keep_graph_on_report", False),
                switched(context, "report", None),
                switched(context, "isolation", context.isolation + 1),
                self.updater.isolated(),
            ):
                yield
        finally:
            self._generators.set(random)

    def observe(self, batch: Any, stream: str) -> dict[str, Report]:
        """Evaluate one batch, and return its reports with `stream/` in front.

        Call it in `isolated()`, unless the run is about to fail anyway.
        """
        collector = Collector(self, stream)
        collector.observation, collector.batch = {}, batch
        with switched(context, "report", collector.add):
            self.updater.evaluate(batch)
        return collector.observation

    def state_dict(self) -> dict[str, Any]:
        """All that a resume needs. Its arrays are valid until the next step. All ranks call it."""
        return _state.save(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._turn is not None:
            raise TreadleError(
                "load_state_dict is for the restore hook, or between runs: to go back, "
                "request_stop, load the state, and call run() again"
            )
        _state.load(self, state)
        self._restored, self._unpickled_random = True, None
        self._cut_short = self._read_failed = False

    def prepared(self) -> AbstractContextManager[None]:
        """A block between `setup` and `finalize`, for a command that doesn't train."""
        return _run.prepared(self)

    # For the core's other modules.

    @functools.cached_property
    def _generators(self) -> Generators:
        owners = {"data": self.data, "eval_data": self.eval_data, "updater": self.updater}
        return Generators(owners, skip=self)

    def _timed(self, key: str, function: Function) -> Function:
        return self._stopwatch.timed(key, function) if self._stopwatch else function

    def _stop_for(self, reason: object) -> None:
        if reason:
            self.request_stop("a plugin asked to" if reason is True else str(reason))

    def _claim(self, kind: str, name: str) -> None:
        if (plugin := self.hook._running) is not None:
            turn, other = self._claims.get((kind, name), (None, plugin))
            if turn == self._turn and other != plugin:
                raise ConfigError(
                    f"the plugins {other!r} and {plugin!r} both write the {kind} {name!r} in "
                    f"iteration {turn}: drop one, or have them write different ones"
                )
            self._claims[kind, name] = (self._turn, plugin)

    def _gradient_hooks(self) -> bool:
        hook = self.hook
        if not (hook.transform_gradients._calls or hook.before_update._calls):
            return True
        self._saw_gradients, self._skip = True, False
        try:
            hook.transform_gradients._call(self)
            hook.before_update._call(self)
            if self.world.size > 1:
                return not self.world.sum(np.array([float(self._skip)]))[0]
            return not self._skip
        finally:
            self._skip = None

    def __getstate__(self) -> dict[str, Any]:
        state = {k: v for k, v in vars(self).items() if k not in ("hook", "_generators", "_spent")}
        if (self.iteration or self._feed.taken) and not self._unpickled_random:
            state["_unpickled_random"] = self._generators.get()
        return state | {"_active": False, "_turn": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _spent=_spent_test(state["_budget"]))


def _spent_test(budget: Duration | None) -> Callable[[Trainer], bool]:
    """The test is made at every step, so it avoids fractions where it can."""
    if budget is None:
        return lambda trainer: False
    amount, unit = budget
    limit = float(amount)
    if unit == "iteration":
        return lambda trainer: trainer.iteration >= limit
    if unit == "second":
        return lambda trainer: trainer.elapsed >= limit
    whole = int(amount)
    return lambda trainer: trainer._feed.epoch >= whole and trainer.progress(unit) >= amount
