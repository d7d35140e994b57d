"""The process that does a job. It is started with the job as JSON."""

import json
import logging
import math
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
from contextlib import ExitStack
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from treadle import (
    ConfigError,
    Duration,
    Trainer,
    TreadleWarning,
    Trigger,
    files,
    hookimpl,
    load_config,
)
from treadle_sweep import _toml
from treadle_sweep._job import END, Job, load, store

_PAUSED = "paused by the sweep"
_REHEARSAL = 20  # seconds, at most, of training in search of the goal's key
_trainers: list[Trainer] = []
_warnings: list[str] = []  # for the sweep to show: nobody reads every run's output


class Pause:
    """Stops the run and leaves its budget alone, so schedules are those of an unbroken run."""

    def __init__(self, until: str, at_once: bool) -> None:
        self._until, self._at_once = None if until == END else Duration.parse(until), at_once

    @hookimpl
    def before_training(self, trainer: Trainer) -> None:
        self.began_at = trainer.iteration

    @hookimpl
    def should_stop(self, trainer: Trainer) -> str | None:
        reached = self._until and trainer.progress(self._until.unit) >= self._until.amount
        return _PAUSED if (reached or self._at_once) and not trainer.is_last else None


class Rehearsal:
    """Trains until the goal's key is logged, or is known to be wrong."""

    def __init__(self, trainer: Trainer, goal: str) -> None:
        self._goal, self._budget = goal, trainer.budget

    @hookimpl
    def after_step(self, trainer: Trainer) -> None:
        if trainer.iteration == 1:  # plugins that measure all write in a run's last iteration
            trainer.budget = "1 iteration"

    @hookimpl
    def should_stop(self, trainer: Trainer) -> bool:
        trainer.budget = self._budget
        if self._goal in (last := trainer.log.last):
            if not isinstance(last[self._goal], int | float):
                raise ConfigError(f"goal: {self._goal} is not a single number")
            return True
        if not (trainer.hook.on_report or trainer.hook.after_epoch or last):
            raise ConfigError("goal: nothing is logged. Add [plugins.evaluate] to the config.")
        try:
            Trigger({"max": self._goal})(trainer)  # it knows when a key can no longer come
        except ConfigError:
            raise ConfigError(f"goal: {ConfigError.unknown('key', self._goal, last)}") from None
        return trainer.epoch > 0 or trainer.elapsed > _REHEARSAL


def _saves(plugin: object) -> bool:
    return any(spec.__name__ == "checkpoint_saved" for spec in getattr(plugin, "hookspecs", ()))


def _check(job: Job) -> dict[str, Any]:
    """Refuse what fails for every trial tried. Anything else is that trial's own failure."""
    errors = []
    for sets in job.checks or ():
        try:
            with tempfile.TemporaryDirectory(dir=job.folder) as scratch:
                trainer = load_config(job.config, sets, out=scratch)
                for name, plugin in list(trainer.plugins.items()):
                    if getattr(plugin, "external", False) or _saves(plugin):
                        trainer.remove(name)
                trainer.extend(Rehearsal(trainer, job.goal), "sweep")
                trainer.run()
            return {} if trainer.stop_signal else {"logged": list(trainer.log.last)}
        except ConfigError as error:
            errors.append(str(error))
        except Exception:
            traceback.print_exc()
    return {"refused": errors[0]} if len(errors) == len(job.checks or ()) else {}


def _train(job: Job) -> dict[str, Any]:
    if not job.has_work():
        return {}
    scored = job.row() is not None  # then it is started only to let a tracker or mirror catch up
    if _toml.digest(_toml.read(Path(job.config), may_extend=True)) != job.digest:
        raise ConfigError(f"{job.config} was changed while the sweep ran")
    _trainers.append(trainer := load_config(job.config, job.sets, out=job.folder))
    if not any(map(_saves, trainer.plugins.values())):
        trainer.extend(entry_points(group="treadle.plugins")["checkpoint"].load()(), "checkpoint")
    pause = trainer.extend(Pause(job.until, at_once=scored), "sweep")
    trainer.run()
    if any("is not up to date" in text for text in _warnings):  # as trackers and mirrors say
        job.unsent.touch()
    else:
        job.unsent.unlink(missing_ok=True)
    if scored:
        return {}
    if trainer.stop_signal and not trainer.is_last:
        name = signal.Signals(trainer.stop_signal).name
        advanced = trainer.iteration > pause.began_at
        again = advanced and name in ("SIGUSR1", "SIGUSR2", "SIGXCPU")  # its time was up
        return {"error": f"stopped by {name} at iteration {trainer.iteration}", "again": again}
    row = {
        key: value if math.isfinite(value) else json.dumps(value)
        for key, value in trainer.log.last.items()
        if isinstance(value, int | float)
    }
    point = job.until if trainer.stop_reason == _PAUSED else END
    store(job.scores, load(job.scores) | {point: row | {"iteration": trainer.iteration}})
    return {}


def _stop_with_the_sweep(pipe: int) -> None:
    """The pipe closes when the sweep ends, however it ends."""
    os.read(pipe, 1)
    if not any(trainer.stop_signal for trainer in _trainers):  # a second one would save nothing
        os.kill(os.getpid(), signal.SIGTERM)


def _wait_for_lock(folder: Path, held: ExitStack) -> None:
    """A process of a sweep that was killed may still be saving this run."""
    while True:
        try:
            return held.enter_context(files.locked(folder))
        except ConfigError as error:
            if not isinstance(error.__context__, BlockingIOError):
                raise
        time.sleep(0.2)


def _note_warnings() -> None:
    """Treadle's warnings, and its notices that a resume may not be exact."""
    show = warnings.showwarning

    def shown(message: Warning | str, category: type[Warning], *where: Any) -> None:
        if issubclass(category, TreadleWarning):
            _warnings.append(str(message))
        show(message, category, *where)

    def logged(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING and "exact" in str(record.msg):
            _warnings.append(record.getMessage())
        return True

    warnings.showwarning = shown  # type: ignore[assignment]
    logging.getLogger("treadle").addFilter(logged)


def main(written: str, *flags: str) -> None:
    job = Job(**json.loads(written))
    if "--tied" in flags:
        threading.Thread(target=_stop_with_the_sweep, args=[os.dup(0)], daemon=True).start()
    with open(os.devnull) as nothing, job.output.open("ab") as output:
        for number, file in enumerate([nothing, output, output]):
            os.dup2(file.fileno(), number)
    logging.getLogger("treadle").addHandler(logging.StreamHandler())
    logging.getLogger("treadle").setLevel(logging.INFO)
    _note_warnings()
    with ExitStack() as held:
        _wait_for_lock(job.ending.parent, held)
        job.ending.unlink(missing_ok=True)
        try:
            ending = _check(job) if job.checks else _train(job)
        except Exception as error:
            traceback.print_exc()
            ending = {"error": f"{type(error).__name__}: {error}"}
        store(job.ending, ending | {"warnings": list(dict.fromkeys(_warnings))[:20]})
    sys.exit("error" in ending)


if __name__ == "__main__":
    main(*sys.argv[1:])
