"""The plugins with which `check_plugin` steers a run."""

import copy
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import treadle
from treadle import hookimpl
from treadle.testing._outcomes import saveable_state


class Planted(Exception):
    pass


class Neighbour:
    """Writes in every phase, so that a plugin which reads in the same phase shows it."""

    def __init__(self, drives: bool) -> None:
        self._drives = drives

    @hookimpl
    def before_step(self, trainer: treadle.Trainer) -> None:
        if self._drives:
            trainer.updater.set_hyperparameter("lr", 0.05 / (1 + trainer.iteration))

    @hookimpl
    def after_step(self, trainer: treadle.Trainer) -> None:
        treadle.report({"neighbour/reported": float(trainer.iteration)})

    @hookimpl
    def on_report(self, trainer: treadle.Trainer) -> None:
        trainer.log.record({"neighbour/recorded": trainer.iteration})

    @hookimpl
    def after_epoch(self, trainer: treadle.Trainer) -> None:
        trainer.log.record({"neighbour/epoch": trainer.epoch})


class Driver:
    """Stops, restores or breaks a run.

    It keeps the `states` of the steps in `save` and of the one where it stops. After each step in
    `kill`, it copies the run's folder to one of `remains`: what is on disk then is all that a
    killed process leaves.
    """

    def __init__(
        self,
        stop: int = 0,
        state: Any = None,
        fail: tuple[str, int] = ("", 0),
        save: Collection[int] = (),
        kill: Collection[int] = (),
    ) -> None:
        self._stop, self._fail, self._state = stop, fail, state
        self._save, self._kill = {stop, *save}, kill
        self.states: dict[int, Any] = {0: None}
        self.remains: dict[int, Path] = {}

    def _may_fail(self, hook: str, trainer: treadle.Trainer) -> None:
        if self._fail == (hook, trainer.iteration):
            raise Planted

    @hookimpl
    def setup(self, trainer: treadle.Trainer) -> None:
        self._may_fail("setup", trainer)

    @hookimpl
    def restore(self, trainer: treadle.Trainer) -> None:
        if self._state is not None:
            trainer.load_state_dict(self._state)

    @hookimpl
    def before_update(self, trainer: treadle.Trainer) -> None:
        self._may_fail("before_update", trainer)

    @hookimpl
    def should_stop(self, trainer: treadle.Trainer) -> str | None:
        return "the check stops here" if trainer.iteration == self._stop else None

    @hookimpl
    def after_iteration(self, trainer: treadle.Trainer) -> None:
        if (step := trainer.iteration) in self._kill:
            self.remains[step] = Path(f"{trainer.out}-{step}")
            with suppress(shutil.Error):  # a thread may be renaming a file
                shutil.copytree(trainer.out, self.remains[step], symlinks=True)
        if step in self._save:
            self.states[step] = copy.deepcopy(saveable_state(trainer))
