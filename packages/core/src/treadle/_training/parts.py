"""The parts behind a trainer, wired together. Each is given only what it needs."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from treadle._data.feed import Feed
from treadle._data.generators import Generators
from treadle._engine.engines import engines
from treadle._engine.world import DefaultWorld, World
from treadle._log.rows import Rows
from treadle._plugins.manager import Plugins
from treadle._position import Position
from treadle._step.reports import Collector, config, context, switched
from treadle._step.updater import Updater
from treadle._training.stop import Stop


class Parts:
    def __init__(
        self,
        trainer: object,
        updater: Updater,
        data: Iterable[Any],
        eval_data: dict[str, Iterable[Any]],
        epoch_length: int | None,
    ) -> None:
        self.trainer: Any = trainer  # only ever passed on, to hooks and the updater
        self.updater, self.eval_data = updater, eval_data
        self.world: World = DefaultWorld()
        self.settings: dict[str, Any] = {}
        self.position = position = Position()
        self.feed = Feed(data, epoch_length, position, self.generators)
        self.collector = Collector(position, self._path_of)
        self.log, self.plugins, self.stop = Rows(position), Plugins(position), Stop(self._alone)
        self.active = self.restored = self.saw_gradients = False
        self.skip: bool | None = None  # whether to skip the update, inside the gradient hooks
        self.unpickled_random: dict[str, Any] | None = None
        self._generators: Generators | None = None

    def generators(self) -> Generators:
        if self._generators is None:
            owners = {"data": self.feed.data, "eval_data": self.eval_data, "updater": self.updater}
            self._generators = Generators(owners, skip=(self, self.trainer))
        return self._generators

    def timed(self, key: str, function: Callable[..., Any]) -> Callable[..., Any]:
        stopwatch = self.plugins.stopwatch
        return functools.partial(stopwatch.call, key, function) if stopwatch else function

    def gradient_hooks(self) -> bool:
        hook = self.plugins.hook
        hooks = [each for each in (hook.transform_gradients, hook.before_update) if each]
        if not hooks:
            return True
        self.saw_gradients, self.skip = True, False
        try:
            for each in hooks:
                each(trainer=self.trainer)
            return not (
                self.skip if self._alone() else self.world.sum(np.array([float(self.skip)]))[0]
            )
        finally:
            self.skip = None

    @contextmanager
    def isolated(self) -> Iterator[None]:
        if self.stop.signal is not None:
            for engine, data in itertools.product(engines().values(), self.eval_data.values()):
                engine.drop_workers(data)
        random = self.generators().get()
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
            self.generators().set(random)

    def _alone(self) -> bool:
        return self.world.size == 1

    def _path_of(self, observer: Any) -> str:
        return self.updater.path_of(observer)

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"active": False, "_generators": None}
        if (self.position.iteration or self.feed.taken) and not self.unpickled_random:
            state["unpickled_random"] = self.generators().get()
        return state
