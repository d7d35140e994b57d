"""The program of one rank of one job: `python -m treadle_checkpoint._verify.trial JOB.json`."""

import json
import logging
import math
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import treadle
from treadle import ConfigError, Report, Trainer, Trigger, hookimpl
from treadle_checkpoint import Checkpoint, _elsewhere, _folder, _rows
from treadle_checkpoint._verify import effects, launching, prints
from treadle_checkpoint._verify.jobs import DOUBT, Job, trace_of

Tell = Callable[..., None]
EVALUATED = 4  # batches of each stream
_READING, _SAVING = 1.5, 600  # seconds that a pass over the data may take, and a save
_LANGUAGE = ("builtins", "itertools")  # their iterators give one pass only
_STEERING = ("restore", "transform_batch", "transform_gradients")


class Scout:
    """Finds out what the command needs for its plan, and leaves before the first step."""

    def __init__(self, trainer: Trainer, tell: Tell, facts: dict[str, Any]) -> None:
        self._tell, self._facts, self._given = tell, facts, trainer.epoch_length

    @hookimpl
    def before_training(self, trainer: Trainer) -> None:
        count = self._given or _count(trainer.data, trainer.epoch_length)
        quick = all(trainer.world.gather(count is not None))
        batches = trainer.epoch_length or (count if quick else None)
        updater, budget = trainer.updater, trainer.budget
        facts = {
            "steps": batches and math.ceil(batches / updater.batches_per_step),
            "quick": quick and not self._given,
            "given": bool(self._given),
            "epochs": float(budget.amount) if budget and budget.unit == "epoch" else None,
            "once": type(trainer.data).__module__ in _LANGUAGE
            and hasattr(trainer.data, "__next__"),
            "seeded": "seed" in trainer.settings,
            "streams": list(trainer.eval_data),
            "jax": _elsewhere.is_jax(trainer),
            "start": trainer.iteration,
        }
        self._tell("done", self._facts | facts)
        _die(trainer)


class Tracer:
    """Writes down every iteration, cuts the epochs short, and ends the run."""

    def __init__(self, job: Job, tell: Tell) -> None:
        self._job, self._tell, self._saved, self._epoch = job, tell, 0, 0

    @hookimpl
    def setup(self, trainer: Trainer) -> None:
        for name, stream in trainer.eval_data.items():
            if (_length(stream) or math.inf) > EVALUATED:
                trainer.eval_data[name] = _Beginning(stream)

    @hookimpl
    def before_training(self, trainer: Trainer) -> None:
        self._tell("start", trainer.iteration)
        self._epoch = trainer.epoch
        if not trainer.iteration:
            self._stand_in(trainer, 1)
        self._look(trainer)

    @hookimpl
    def before_step(self, trainer: Trainer, batch: Any) -> None:
        self._tell("prints", "batch", trainer.iteration + 1, prints.of_tree(batch))
        if trainer.iteration + 1 in self._job.cuts:
            trainer.skip_rest_of_epoch(read=self._job.read_rest)

    @hookimpl
    def on_report(self, trainer: Trainer, observation: Mapping[str, Report]) -> None:
        values = {key: each.value for key, each in observation.items() if not _rows.is_time(key)}
        self._tell("prints", "reports", trainer.iteration, prints.of_tree(values))
        self._tell("early keys", [trainer.iteration, list(trainer.log[trainer.iteration])])
        self._stand_in(trainer, 0)

    @hookimpl
    def after_epoch(self, trainer: Trainer) -> None:
        self._tell("epoch ends", trainer.iteration)
        self._stand_in(trainer, 1)

    @hookimpl
    def should_stop(self, trainer: Trainer) -> str | None:
        return "verify has seen enough" if trainer.iteration == self._job.last else None

    @hookimpl
    def after_iteration(self, trainer: Trainer) -> None:
        self._look(trainer)
        if self._job.killed and (trainer.stop_reason or trainer.is_last):
            self._wait_for_the_save(trainer)
            self._tell("done", self._saved)
            _die(trainer)

    def saves(self, trainer: Trainer) -> bool:
        """The checkpoint plugin's trigger."""
        save = self._job.save
        due = trainer.epoch > self._epoch if save == "epoch" else trainer.iteration == save
        if due and not self._saved:
            self._saved = trainer.iteration
        return due and self._saved == trainer.iteration

    def _wait_for_the_save(self, trainer: Trainer) -> None:
        deadline = time.monotonic() + _SAVING
        while self._saved and not _folder.entries(trainer.out / _folder.NAME):
            if time.monotonic() > deadline:
                raise treadle.TreadleError(f"iteration {self._saved} was not saved in {_SAVING} s")
            time.sleep(0.01)
            for saver in _elsewhere.savers(trainer).values():
                assert saver.keeper is not None
                saver.keeper.collect()  # a full disk must show now

    def _look(self, trainer: Trainer) -> None:
        if self._job.bare:  # asking for the whole state is observing too
            state = prints.of_tree(trainer.updater.state_dict().get("model", {}), "updater/model")
        else:
            state = prints.of_state(trainer)
            self._tell("prints", "attributes", trainer.iteration, prints.of_attributes(trainer))
        self._tell("prints", "state", trainer.iteration, state)

    def _stand_in(self, trainer: Trainer, phase: int) -> None:
        """Record what the missing plugins did, as a schedule may follow the validation loss."""
        if rows := self._job.rows.get(str(trainer.iteration)):
            taken = {*trainer.log[trainer.iteration], *_rows.POSITION}
            trainer.log.record({k: v for k, v in rows[phase].items() if k not in taken})


class _Beginning:
    """The first few batches of an evaluation stream."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def __iter__(self) -> Iterator[Any]:
        return islice(self.stream, EVALUATED)

    def __len__(self) -> int:
        return min(len(self.stream), EVALUATED)

    def __getattr__(self, name: str) -> Any:
        if name == "stream" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.stream, name)


def _length(data: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):
        return len(data)
    return None


def _count(data: Any, length: int | None) -> int | None:
    """The batches in a pass, or None if reading them all takes too long."""
    count, began = 0, math.inf
    for count, _ in enumerate(data, 1):
        began = min(began, time.monotonic())  # from the first batch, as workers start slowly
        spent = time.monotonic() - began
        if spent > _READING or (length and spent > 0.2 and spent / count * length > 2 * _READING):
            return None
    return count


def _die(trainer: Trainer) -> None:
    trainer.world.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def _roles(trainer: Trainer) -> dict[str, Any]:
    """Which plugins may be observers, and which of those say that they are."""

    roles = {}
    for name, plugin in trainer.plugins.items():
        said = getattr(plugin, "observer", None)
        if said is True or (
            said is not False and name not in _elsewhere.using(trainer, *_STEERING)
        ):
            roles[name] = said is True
    return {
        "observers": roles,
        "inside": sorted(_elsewhere.using(trainer, "before_step", "before_update")),
    }


def _hasten(trainer: Trainer, job: Job) -> None:
    """Have the plugins act within these few iterations, and not by the clock."""
    for name, plugin in trainer.plugins.items():
        trigger = getattr(plugin, "trigger", None)
        if not isinstance(trigger, Trigger) or name in _elsewhere.using(trainer, "should_stop"):
            continue
        points = job.fire[:1] if _elsewhere.fires_once(trigger) else job.fire
        with suppress(ConfigError, AttributeError):  # it follows the log, or cannot be set
            Trigger(trigger, reads_row=False)
            plugin.trigger = Trigger({"at": [(n, "iteration") for n in points]})


def _run(job: Job, tell: Tell) -> None:
    trainer = treadle.load_config(job.config, job.changes, out=job.out)
    external = _elsewhere.move(trainer, Path(job.out))
    savers = {name: each for name, each in trainer.plugins.items() if isinstance(each, Checkpoint)}
    for name in [*savers, *job.without]:
        trainer.remove(name)
    trainer.budget = job.budget or trainer.budget
    tracer = Tracer(job, tell)
    if job.last is None:
        facts = _roles(trainer) | {"external": external, "saves": bool(savers)}
        trainer.extend(Scout(trainer, tell, facts), _elsewhere.unused_name(trainer, "verify"))
    else:
        _hasten(trainer, job)
        trainer.extend(tracer, _elsewhere.unused_name(trainer, "verify"))
    # They come after the tracer, so that a kill comes before the save at the run's end.
    savers = savers or {_elsewhere.unused_name(trainer, "checkpoint"): Checkpoint()}
    for number, (name, saver) in enumerate(savers.items()):
        saver.trigger = [] if number or job.save is None else tracer.saves
        trainer.extend(saver, name)
    if job.watched:
        effects.Watch(trainer, job.watched, lambda effect: tell("effect", effect))
    trainer.run()
    tell("done", 0)


def main(path: Path) -> int:
    sys.path[:], job = json.loads(path.read_text())
    with trace_of(path, launching.rank()).open("w", buffering=1) as trace:

        def tell(*entry: Any) -> None:
            trace.write(json.dumps(entry) + "\n")

        class Notices(logging.Handler):
            def emit(self, record: logging.LogRecord) -> None:
                if DOUBT.search(record.getMessage()):
                    tell("warning", record.getMessage())

        def show(message: Warning | str, category: type[Warning], *rest: Any) -> None:
            if issubclass(category, treadle.TreadleWarning):
                tell("warning", str(message))

        logging.getLogger("treadle").addHandler(Notices())
        warnings.showwarning = show  # type: ignore[assignment]
        try:
            _run(Job(**job), tell)
        except ConfigError as error:
            sys.last_value = error  # as for an uncaught error, so that exit handlers can tell
            tell("refused", "\n".join([str(error), *getattr(error, "__notes__", ())]))
            return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
