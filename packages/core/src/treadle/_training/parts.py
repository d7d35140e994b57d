"""The parts behind a trainer, wired together. Each is given only what it needs."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import product
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from treadle._data.feed import Feed
from treadle._engine.engines import engines
from treadle._engine.world import World
from treadle._log.rows import Rows
from treadle._plugins.manager import Plugins
from treadle._position import Position
from treadle._state.memory import Memory, Roots
from treadle._state.repeat import Repeat
from treadle._state.variables import Variables
from treadle._step.reports import Collector, config, context, switched
from treadle._step.tally import Tally
from treadle._step.updater import Updater
from treadle._training.lockstep import Lockstep
from treadle._training.stop import Stop


class Parts:
    """What a run's life, its loop and its saved state share. The user's own are the trainer's."""

    updater: Updater = property(attrgetter("trainer.updater"))  # type: ignore[assignment]
    world: World = property(attrgetter("trainer.world"))  # type: ignore[assignment]

    def __init__(self, trainer: Any, data: Any, epoch_length: int | None) -> None:
        self.trainer = trainer
        self.config: Path | None = None  # the file that it was loaded from
        self.position = position = Position()
        self.memory = Memory(self._roots)
        self.random = self.memory.random
        self.repeat = Repeat(self._roots, self.random)
        self.variables = Variables()
        self.feed = Feed(data, epoch_length, position, self.memory)
        self.collector = Collector(position, self._path_of, self._audit)
        self.tally = Tally()
        self.log = Rows(position, partial(getattr, trainer, "out"))
        self.plugins, self.stop = Plugins(position), Stop(self._alone)
        self.active = self.restored = self.saw_gradients = False
        self.half_done = False  # a hand-written loop has been left in the middle of an iteration
        self.skip: bool | None = None  # whether to skip the update, inside the gradient hooks
        self.unpickled_random: dict[str, Any] | None = None

    def gradient_hooks(self) -> bool:
        hook = self.plugins.hook
        if not ((transforms := bool(hook.transform_gradients)) or hook.before_update):
            return True
        self.saw_gradients, self.skip = True, False
        try:
            if transforms:
                with self.repeat.allowed():
                    hook.transform_gradients(trainer=self.trainer)
            hook.before_update(trainer=self.trainer)
            return not (self.skip if self._alone() else self.world.sum(np.array([1.0 * self.skip])))
        finally:
            self.skip = None

    @contextmanager
    def isolated(self) -> Iterator[None]:
        if self.stop.signal is not None:
            for engine, data in product(engines().values(), self.trainer.eval_data.values()):
                engine.drop_workers(data)
        world, updater = self.world, self.updater
        together = world.sharded and not isinstance(world, Lockstep)
        with (
            self.memory.isolated(),
            switched(config, train=False, keep_graph_on_report=False),
            switched(context, report=None, isolation=context.isolation + 1),
            updater.isolated(),
            Lockstep(world, updater).standing_in(self.trainer) if together else nullcontext(),
        ):
            yield

    def evaluate(self, batch: Any) -> None:
        """Evaluate a batch of this rank's own, of which the others may have fewer."""
        world = self.world
        (world if isinstance(world, Lockstep) else self.updater).evaluate(batch)

    def _roots(self) -> Roots:
        data, trainer = self.feed.data, self.trainer
        return Roots(self.updater, data, trainer.eval_data, self.plugins.named, (self, trainer))

    def _audit(self, batch: Any) -> None:
        if self.plugins.hook.on_report:  # or nobody takes a mean over steps
            self.tally.see(batch, "", self.feed.data)

    def _alone(self) -> bool:
        return self.world.size == 1

    def _path_of(self, observer: Any) -> str:
        return self.updater.path_of(observer)

    def __getstate__(self) -> dict[str, Any]:
        begun = self.position.iteration or self.feed.taken
        random = self.unpickled_random or (self.random.get() if begun else None)
        return vars(self) | {"active": False, "unpickled_random": random}
