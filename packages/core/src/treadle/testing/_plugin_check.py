"""Runs a plugin through what Treadle promises of every plugin."""

import itertools
import math
import shutil
import signal
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import treadle
from treadle._errors import warn
from treadle._plugins.triggers import durations_of
from treadle._state.generators import Generators
from treadle.testing._drivers import Driver, Neighbour, Planted
from treadle.testing._outcomes import close, equal, leaves, outcome, surroundings
from treadle.testing._portable import PortableArray, PortableUpdater, portable_engine
from treadle.testing._tiny import tiny_trainer, trainer_of

Factory = Callable[[], Any]
Maker = Callable[..., treadle.Trainer]
_RUN = {"iteration": 12, "epoch": 3}
# The step of the last checkpoint, or 0 for none, and the later step at which the run dies.
_KILLS, _ERRORS = ((0, 2), (1, 5), (4, 9), (9, 12)), ((2, 6), (8, 11))
_MEANT = "If it is meant to change training, pass observer=False."
_PORTABLE = "Use treadle.arrays, and only the operators and methods that all engines' arrays have."
_RESUMABLE = (
    "Save everything that the plugin remembers in state_dict, and restore it in load_state_dict. "
    "If you already do, check that the plugin does not change that state after should_stop, or "
    "reset it or its files in before_training. If it keeps the updater's arrays, it must copy "
    "them, because the next step overwrites them."
)
_REPEATED = (
    "The steps after a checkpoint are taken again, and a killed process closes no file. To append "
    "to a file, use trainer.log.file(name), which a resume cuts back."
)


def check_plugin(
    factory: Factory,
    *,
    observer: bool = True,
    beside: Iterable[Factory] = (),
    ignore: Iterable[str] = (),
    engine: str | None = None,
) -> None:
    """Test that a plugin keeps Treadle's promises, and raise `AssertionError` if it does not.

    The plugin goes through many short runs, which are stopped, crashed and resumed. Each has 12
    steps, so give the plugin a trigger that fires within those.

    Args:
        factory: Returns a new instance of the plugin each time it is called.
        observer: Pass False for a plugin that is meant to change training.
        beside: Factories of the other plugins that it needs.
        ignore: Globs for log keys, state entries and files that are expected to differ between
            runs, such as times.
        engine: "numpy", "torch" or "jax", to train on that engine. By default the runs use
            `tiny_trainer()`, some with arrays that support only what all engines' arrays do.

    Example:
        >>> check_plugin(lambda: treadle.FinishAfter("7 iterations"))
    """
    make = tiny_trainer if engine is None else _on_engine(engine)
    with Generators().kept(), tempfile.TemporaryDirectory() as folder:
        check = _Check(factory, list(beside), list(ignore), observer, Path(folder), make)
        if engine is None:
            check.sets_up()
        else:
            with _blaming(f"On the engine {engine!r}"):
                check.sets_up()
        check.cleans_up()
        check.repeats()
        if observer:
            check.changes_nothing()
        check.takes_any_place()
        check.resumes()
        check.survives_crashes()
        if engine is None:
            check.takes_any_array()


def _on_engine(name: str) -> Maker:
    points = metadata.entry_points(group="treadle.testing")
    if name not in points.names:
        error = treadle.ConfigError.unknown("engine", name, sorted(points.names))
        raise treadle.ConfigError(f"{error} If it comes from another package, install that.")
    make_updater = points[name].load()

    def make(**options: Any) -> treadle.Trainer:
        updater = make_updater()
        template = next(iter(updater.parameters().values()))
        return trainer_of(updater, lambda data: treadle.arrays.like(data, template), **options)

    return make


@contextmanager
def _blaming(when: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        if isinstance(error, treadle.TreadleError):
            raise
        where = "".join(f" {note}" for note in getattr(error, "__notes__", ()))
        raise AssertionError(f"{when}: {error!r}{where}. {_PORTABLE}") from error


def _run(trainer: treadle.Trainer) -> None:
    """A run takes a signal as a request to stop, but it was meant for the whole check."""
    try:
        trainer.run()
    finally:
        if trainer.stop_signal is not None:
            if trainer.stop_signal != signal.SIGINT:
                signal.raise_signal(trainer.stop_signal)
            raise KeyboardInterrupt from None


def _outcome(trainer: treadle.Trainer) -> dict[str, Any]:
    _run(trainer)
    return outcome(trainer)


class _Check:
    def __init__(
        self,
        factory: Factory,
        beside: list[Factory],
        ignore: list[str],
        observer: bool,
        root: Path,
        make: Maker,
    ) -> None:
        self._factory, self._beside, self._observer = factory, beside, observer
        self._make, self._ignore = make, ["elapsed", *ignore]
        self._folders = (root / str(number) for number in itertools.count())
        self._reference: dict[str, Any] = {}

    def _trainer(
        self,
        driver: Driver | None = None,
        out: Path | None = None,
        place: slice = slice(None),
        seed: int = 0,
    ) -> treadle.Trainer:
        treadle.seed(seed)
        others = [(make(), f"beside-{number}") for number, make in enumerate(self._beside)]
        plugins = [(self._factory(), None), *others, (Neighbour(self._observer), None)]
        trainer = self._make(out=out or next(self._folders), plugins=[driver or Driver()])
        for plugin, name in plugins[place]:
            trainer.extend(plugin, name)
        return trainer

    def _compare(
        self, found: Mapping[str, Any], when: str, fix: str, *parts: str, same: Any = equal
    ) -> None:
        # Only files that two unbroken runs write alike are compared: the rest hold times or ids.
        files = self._reference["files"]
        found = {**found, "files": {k: v for k, v in found["files"].items() if k in files}}
        for part in parts or self._reference:
            one, other = (
                dict(leaves(r[part], part, self._ignore)) for r in (found, self._reference)
            )
            for path in {**other, **one}:
                a, b = one.get(path, "absent"), other.get(path, "absent")
                if not same(a, b):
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
            self._reference = _outcome(self._trainer())
        except treadle.ConfigError as error:
            if "'neighbour' both write the hyperparameter" not in str(error):
                raise
            raise AssertionError(f"The plugin sets the learning rate. {_MEANT}") from None

    def repeats(self) -> None:
        again, files = _outcome(self._trainer()), self._reference.pop("files")
        self._reference["files"] = dict(sorted(files.items() & again["files"].items()))
        self._compare(
            again,
            "In a second run from the same seed",
            "Have the factory make a new plugin that shares nothing with the last, and seed its "
            "generators. If the value is a time, name it in `ignore`.",
        )

    def changes_nothing(self) -> None:
        bare = _outcome(self._trainer(place=slice(1, None)))
        if bare["iterations"] != self._reference["iterations"]:  # it may stop the run
            stop = Driver(stop=self._reference["iterations"])
            bare = _outcome(self._trainer(stop, place=slice(1, None)))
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
            _outcome(self._trainer(place=slice(None, None, -1))),
            "With the plugin listed last instead of first",
            "It reads what another plugin writes in the same phase: read that in a later hook.",
        )

    def _resumed(self, state: Any, out: Path) -> dict[str, Any]:
        return _outcome(self._trainer(Driver(state=state), out, seed=int(state is not None)))

    def _stopped_and_resumed(self, *steps: int) -> dict[str, Any]:
        state, out = None, next(self._folders)
        for step in steps:
            driver = Driver(stop=step, state=state)
            _run(self._trainer(driver, out, seed=int(state is not None)))
            state = driver.states.get(step, state)  # the plugin may have stopped it sooner
        return self._resumed(state, out)

    def resumes(self) -> None:
        steps = range(1, self._reference["iterations"])
        try:
            when = "Stopped and resumed after every step"
            self._compare(self._stopped_and_resumed(*steps), when, _RESUMABLE)
            return
        except AssertionError as error:
            fault = error
        for step in steps:  # it takes twice the runs, so it is only for finding the first
            when = f"Stopped after step {step} and resumed"
            self._compare(self._stopped_and_resumed(step), when, _RESUMABLE)
        raise fault

    def survives_crashes(self) -> None:
        last = self._reference["iterations"]
        kills = [(saved, min(died, last)) for saved, died in _KILLS if saved < last]
        driver = Driver(save={saved for saved, _ in kills}, kill={died for _, died in kills})
        _run(whole := self._trainer(driver))
        for saved, died in kills:
            shutil.rmtree(whole.out)
            shutil.copytree(driver.remains[died], whole.out, symlinks=True)
            how = f"resumed from step {saved}" if saved else "begun again, with no checkpoint"
            when = f"Killed after step {died} and {how}"
            self._compare(self._resumed(driver.states[saved], whole.out), when, _REPEATED)
        for saved, died in ((saved, died) for saved, died in _ERRORS if died < last):
            first = self._trainer(driver := Driver(save=[saved], fail=("before_update", died)))
            with suppress(Planted):
                _run(first)
            when = f"After an error in step {died + 1}, and resumed from step {saved}"
            self._compare(self._resumed(driver.states[saved], first.out), when, _REPEATED)

    def takes_any_array(self) -> None:
        when = "On arrays that are not NumPy's"
        self._make = lambda **options: trainer_of(PortableUpdater(), PortableArray, **options)
        with portable_engine(), _blaming(when):
            found = self._stopped_and_resumed(max(self._reference["iterations"] // 2, 1))
            self._compare(found, when, _PORTABLE, "log", "weights", same=close)

    def cleans_up(self) -> None:
        failures = [("", 0), ("setup", 0), *(("before_update", step) for step in range(12))]
        for hook, step in failures:
            when = {"": "a whole run", "setup": "an error before its setup"}.get(
                hook, f"an error in step {step + 1}"
            )
            before = surroundings()
            trainer = self._trainer(Driver(fail=(hook, step)))
            try:
                _run(trainer)
            except Planted as error:
                if failed := error.__notes__[1:]:
                    raise AssertionError(
                        f"After {when}: {failed[0]}. on_error and finalize must work whichever "
                        "hooks have run before them."
                    ) from None
            after = surroundings()
            left = [name for name in after if not after[name] <= before[name]]
            if vars(trainer.updater).get("_watchers"):
                left.append("an open watch()")
            if left:
                raise AssertionError(
                    f"After {when}, the plugin left behind {' and '.join(left)}. Close and put "
                    "back in finalize, which is always called."
                )
