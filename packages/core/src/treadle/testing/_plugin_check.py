"""Runs a plugin through what Treadle promises of every plugin."""

import copy
import enum
import fnmatch
import itertools
import math
import os
import signal
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from fractions import Fraction
from pathlib import Path, PurePath
from typing import Any

import numpy as np

import treadle
from treadle import hookimpl
from treadle._errors import warn
from treadle._plugins.triggers import durations_of
from treadle._state.generators import Generators
from treadle.testing._tiny import tiny_trainer

Factory = Callable[[], Any]
_RUN = {"iteration": 12, "epoch": 3}
_MEANT = "If it is meant to change training, pass observer=False."
_PLAIN = (type(None), int, float, complex, str, bytes, enum.Enum, Fraction, PurePath)


def check_plugin(
    factory: Factory,
    *,
    observer: bool = True,
    beside: Iterable[Factory] = (),
    ignore: Iterable[str] = (),
) -> None:
    """Raise AssertionError unless the plugins that `factory()` makes keep Treadle's promises.

    Each run is `tiny_trainer()`'s 12 steps, so give the plugin a trigger that fires within those.
    `observer=False` is for a plugin that is meant to change training. `beside` makes plugins that
    it needs. `ignore` has globs for log keys, state entries and files that differ by nature.
    """
    with Generators().kept(), tempfile.TemporaryDirectory() as folder:
        check = _Check(factory, list(beside), list(ignore), observer, Path(folder))
        check.sets_up()
        check.cleans_up()
        check.repeats()
        if observer:
            check.changes_nothing()
        check.takes_any_place()
        check.resumes()


class _Planted(Exception):
    pass


class _Neighbour:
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


class _Driver:
    """Stops, restores or breaks a run."""

    def __init__(self, stop: int = 0, state: Any = None, fail: tuple[str, int] = ("", 0)) -> None:
        self._stop, self._fail, self.state = stop, fail, state

    def _may_fail(self, hook: str, trainer: treadle.Trainer) -> None:
        if self._fail == (hook, trainer.iteration):
            raise _Planted

    @hookimpl
    def setup(self, trainer: treadle.Trainer) -> None:
        self._may_fail("setup", trainer)

    @hookimpl
    def restore(self, trainer: treadle.Trainer) -> None:
        if self.state is not None:
            trainer.load_state_dict(self.state)

    @hookimpl
    def before_update(self, trainer: treadle.Trainer) -> None:
        self._may_fail("before_update", trainer)

    @hookimpl
    def should_stop(self, trainer: treadle.Trainer) -> str | None:
        return "the check stops here" if trainer.iteration == self._stop else None

    @hookimpl
    def after_iteration(self, trainer: treadle.Trainer) -> None:
        if trainer.iteration == self._stop:
            self.state = copy.deepcopy(_saveable_state(trainer))


class _Check:
    def __init__(
        self, factory: Factory, beside: list[Factory], ignore: list[str], observer: bool, root: Path
    ) -> None:
        self._factory, self._beside, self._observer = factory, beside, observer
        self._ignore = ["elapsed", *ignore]
        self._folders = (root / str(number) for number in itertools.count())
        self._reference: dict[str, Any] = {}

    def _trainer(
        self,
        driver: _Driver | None = None,
        out: Path | None = None,
        place: slice = slice(None),
        seed: int = 0,
    ) -> treadle.Trainer:
        treadle.seed(seed)
        others = [(make(), f"beside-{number}") for number, make in enumerate(self._beside)]
        plugins = [(self._factory(), None), *others, (_Neighbour(self._observer), None)]
        trainer = tiny_trainer(out=out or next(self._folders), plugins=[driver or _Driver()])
        for plugin, name in plugins[place]:
            trainer.extend(plugin, name)
        return trainer

    def _run(self, trainer: treadle.Trainer) -> dict[str, Any]:
        trainer.run()
        state = _saveable_state(trainer)
        files = (path for path in trainer.out.rglob("*") if path.is_file())
        return {
            "files": {
                path.relative_to(trainer.out).as_posix(): path.read_bytes() for path in files
            },
            "log": {row["iteration"]: row for row in trainer.log},
            "weights": state["updater"],
            "random state": state["random"],
            "state": state["plugins"],
            "iterations": trainer.iteration,
        }

    def _compare(self, found: Mapping[str, Any], when: str, fix: str, *parts: str) -> None:
        # Only files that two unbroken runs write alike are compared: the rest hold times or ids.
        files = self._reference["files"]
        found = {**found, "files": {k: v for k, v in found["files"].items() if k in files}}
        for part in parts or self._reference:
            one, other = (
                dict(_leaves(r[part], part, self._ignore)) for r in (found, self._reference)
            )
            for path in {**other, **one}:
                a, b = one.get(path, "absent"), other.get(path, "absent")
                if not _equal(a, b):
                    raise AssertionError(f"{when}, {path} is {a!r:.200} and not {b!r:.200}. {fix}")

    def sets_up(self) -> None:
        trainer = self._trainer()
        with trainer.prepared():
            plugin = list(trainer.plugins.values())[1]
        if trainer.out.exists():
            raise AssertionError(
                "The plugin wrote to `out` without a run, as it would in `treadle check`. Write "
                "from before_training on."
            )
        lengths = durations_of(plugin)
        if lengths and all(each.amount > _RUN.get(each.unit, math.inf) for each in lengths):
            warn(f"the trigger ({plugin.trigger}) does not fire in 12 steps, so it goes unchecked")
        try:
            self._reference = self._run(self._trainer())
        except treadle.ConfigError as error:
            if "'neighbour' both write the hyperparameter" not in str(error):
                raise
            raise AssertionError(f"The plugin sets the rate. {_MEANT}") from None

    def repeats(self) -> None:
        again, files = self._run(self._trainer()), self._reference.pop("files")
        self._reference["files"] = dict(sorted(files.items() & again["files"].items()))
        self._compare(
            again,
            "In a second run from the same seed",
            "Have the factory make a new plugin that shares nothing with the last, and seed its "
            "generators. If the value is a time, name it in `ignore`.",
        )

    def changes_nothing(self) -> None:
        bare = self._run(self._trainer(place=slice(1, None)))
        if bare["iterations"] != self._reference["iterations"]:  # it may stop the run
            stop = _Driver(stop=self._reference["iterations"])
            bare = self._run(self._trainer(stop, place=slice(1, None)))
        self._compare(
            bare,
            "Without the plugin",
            "Run the model, read data and draw random numbers only in `with trainer.isolated():`, "
            f"and copy an array before changing it. {_MEANT}",
            "random state",
            "weights",
        )

    def takes_any_place(self) -> None:
        self._compare(
            self._run(self._trainer(place=slice(None, None, -1))),
            "With the plugin listed last instead of first",
            "It reads what another plugin writes in the same phase: read that in a later hook.",
        )

    def resumes(self) -> None:
        for step in range(1, self._reference["iterations"]):
            first = self._trainer(stop := _Driver(stop=step))
            first.run()
            self._compare(
                self._run(self._trainer(_Driver(state=stop.state), first.out, seed=1)),
                f"Stopped after step {step} and resumed",
                "Put all that the plugin remembers in state_dict and load_state_dict, change none "
                "of it after should_stop, and don't reset it, or its files, in before_training. "
                "Keep copies of the updater's arrays, which the next step overwrites.",
            )

    def cleans_up(self) -> None:
        failures = [("", 0), ("setup", 0), *(("before_update", step) for step in range(12))]
        for hook, step in failures:
            when = {"": "a whole run", "setup": "an error before its setup"}.get(
                hook, f"an error in step {step + 1}"
            )
            before = _surroundings()
            trainer = self._trainer(_Driver(fail=(hook, step)))
            try:
                trainer.run()
            except _Planted as error:
                if failed := error.__notes__[1:]:
                    raise AssertionError(
                        f"After {when}: {failed[0]}. on_error and finalize must work whichever "
                        "hooks have run before them."
                    ) from None
            after = _surroundings()
            left = [name for name in after if not after[name] <= before[name]]
            if vars(trainer.updater).get("_watchers"):
                left.append("an open watch()")
            if left:
                raise AssertionError(
                    f"After {when}, the plugin left behind {' and '.join(left)}. Close and put "
                    "back in finalize, which is always called."
                )


def _saveable_state(trainer: treadle.Trainer) -> dict[str, Any]:
    state = trainer.state_dict()
    for path, value in _leaves(state["plugins"], "state"):
        if not (isinstance(value, _PLAIN) or treadle.arrays.is_array(value)):
            raise AssertionError(
                f"{path} is a {type(value).__name__}, which a checkpoint cannot hold. Have "
                "state_dict return numbers, strings, arrays, lists and dicts."
            )
    return state


def _surroundings() -> dict[str, set[Any]]:
    config = treadle.config
    files = os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ()
    return {
        "a changed treadle.config": {(config.train, config.keep_graph_on_report)},
        "a running thread": set(threading.enumerate()),
        "an open file": {*range(len(files))},
        "a replaced stdout or stderr": {id(sys.stdout), id(sys.stderr)},
        "a signal handler": {(n, signal.getsignal(n)) for n in signal.valid_signals()},
        "another working directory": {os.getcwd()},
    }


def _leaves(tree: Any, path: str, ignore: Iterable[str] = ()) -> Iterator[tuple[str, Any]]:
    if isinstance(tree, set | frozenset):
        tree = sorted(tree, key=repr)
    if isinstance(tree, Mapping | list | tuple | deque):
        for key, item in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            if not any(fnmatch.fnmatchcase(str(key), pattern) for pattern in ignore):
                yield from _leaves(item, f"{path}[{key!r}]", ignore)
    else:
        yield path, tree


def _equal(one: Any, other: Any) -> bool:
    if treadle.arrays.is_array(one) or treadle.arrays.is_array(other):
        a, b = treadle.arrays.to_host(one), treadle.arrays.to_host(other)
        return a.dtype == b.dtype and np.array_equal(a, b, equal_nan=a.dtype.kind == "f")
    return bool(one == other or (one != one and other != other))
