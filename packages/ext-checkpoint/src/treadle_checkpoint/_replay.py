"""`treadle replay`: some iterations of a past run again, with other plugins on."""

import argparse
import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import treadle
from treadle import ConfigError, Trainer, TreadleError, Trigger, arrays, hookimpl, printable
from treadle_checkpoint import _elsewhere, _faithful, _format, _loading, _snapshot
from treadle_checkpoint._plugin import Checkpoint
from treadle_checkpoint._runs import Run

logger = logging.getLogger("treadle")
_RANGE = re.compile(r"\s*(\d[\d_]{0,20})\s*(?:\.\.\s*(\d[\d_]{0,20})\s*)?")
_FAILURES = "failure*.txt"
_NAMED = re.compile(r"""\s*plugins\s*\.\s*["']?([^"'.=\s]+)""")
_RECORDING = (
    "before_epoch",
    "before_step",
    "before_update",
    "after_step",
    "on_report",
    "after_epoch",
)


def replay(argv: Sequence[str]) -> int:
    """Train some iterations of a past run again, with more plugins.

    Add the plugins with --set. The replay goes to its own folder, and the original run is only
    read. The exit code is 1 if the replay differs from the original.
    """
    parser = _elsewhere.parser_for("replay", replay.__doc__)
    parser.add_argument(
        "--iterations",
        required=True,
        metavar="A..B",
        help="the iterations to replay, including both ends, or just one. The first step is 1",
    )
    parser.add_argument(
        "--output",
        required=True,
        type=Path,
        metavar="DIR",
        help="a new or empty folder for the replay, outside the original run's",
    )
    parser.add_argument(
        "--out", metavar="DIR", help="the original run's folder, if it is not the config's out"
    )
    parser.add_argument("--debug", action="store_true", help="call breakpoint() before step A")
    args = parser.parse_args(argv)
    first, last = _range(args.iterations)
    output = args.output
    # One that was refused before it trained has left only the record of that.
    if output.is_file() or set(output.glob("[!.]*")) - set(output.glob(_FAILURES)):
        raise ConfigError(f"--output must be a new or empty folder, and {output} is not")
    trainer = treadle.load_config(args.config, args.set, out=args.out)
    past = Run.at(trainer.out)
    if output.resolve().is_relative_to(past.folder.resolve()):
        raise ConfigError(f"--output is inside {past.folder}, which a replay leaves untouched")
    for entry in (each for each in past.checkpoints() if each.iteration < first):
        try:
            return _Replay(trainer, past, args, first, last).run(entry.path, entry.iteration)
        except _format.Unsound as error:
            if trainer.iteration:
                raise
            _loading.warn(f"{error}; skipping it")
            for path in output.glob(_FAILURES):
                path.unlink(missing_ok=True)
            trainer = treadle.load_config(args.config, args.set, out=args.out)
    return _Replay(trainer, past, args, first, last).run(None, 0)


def _range(text: str) -> tuple[int, int]:
    if match := _RANGE.fullmatch(text):
        first, last = (int(each.replace("_", "")) for each in (match[1], match[2] or match[1]))
        if 0 < first <= last:
            return first, last
    raise ConfigError(
        f"--iterations must be one iteration or an increasing range, such as 1200..1210, not "
        f"{text!r}. The first iteration is 1."
    )


class _Replay:
    """It runs the trainer up to the range and then through it, and is a plugin of both runs."""

    def __init__(
        self, trainer: Trainer, past: Run, args: argparse.Namespace, first: int, last: int
    ):
        self._trainer, self._past, self._first, self._last = trainer, past, first, last
        self._debug, self._stop, self._start = args.debug, last, -1
        self._named = {match[1] for change in args.set if (match := _NAMED.match(change))}
        self._external = _elsewhere.move(trainer, args.output.absolute())
        #: The log keys that may differ from the past run's, however faithful the replay is.
        self._incomparable: set[str] = set()

    def run(self, source: Path | None, iteration: int) -> int:
        trainer = self._trainer
        self._resume_from(source)
        added = self._set_up_plugins()
        trainer.extend(self, _elsewhere.unused_name(trainer, "replay"))
        try:
            if iteration < self._first - 1:  # the new plugins would only slow this part down
                for name in added:
                    trainer.remove(name)
                self._train(self._first - 1)
                for name, plugin in added.items():
                    trainer.extend(plugin, name)
            if trainer.stop_reason in (None, "replayed") and not trainer.stop_signal:
                self._train(self._last)
        except Exception:  # such as nan-guard's, or the very crash that is being looked into
            if trainer.iteration > self._start >= 0 and trainer.world.rank == 0:
                self._verdict(bool(added))
            raise
        if trainer.stop_signal:
            return 128 + trainer.stop_signal
        if trainer.iteration < self._first:
            why = trainer.stop_reason or f"its budget is {trainer.budget}"
            raise ConfigError(
                f"the run ends at iteration {trainer.iteration} ({why}), before the range"
            )
        faithful = True
        if trainer.world.rank == 0:
            print(
                printable(
                    f"Replayed iterations {self._first}..{trainer.iteration} in {trainer.out}."
                )
            )
            faithful = self._verdict(bool(added))
        return 0 if trainer.world.broadcast(faithful) else 1

    def _train(self, stop: int) -> None:
        self._stop = stop
        self._trainer.run()

    def _verdict(self, added: bool) -> bool:
        faithful, lines = _faithful.check(
            self._trainer, self._past, self._start, self._first, self._incomparable, added
        )
        print(*map(printable, lines), sep="\n", flush=True)
        return faithful

    def _resume_from(self, source: Path | None) -> None:
        """One checkpoint plugin takes the place of the config's. It saves only when a run ends."""
        trainer = self._trainer
        savers = _elsewhere.savers(trainer)
        sources = {key: path for each in savers.values() for key, path in each.sources.items()}
        frozen = False if any(each.frozen is False for each in savers.values()) else None
        if source is not None:  # only frozen weights are still to be had from init_from
            sources = {key: path for key, path in sources.items() if frozen is False}
            sources["resume_from"] = source
        for name in savers:
            trainer.remove(name)
        allowed = [key for each in savers.values() for key in each.allow_changes]
        options: dict[str, Any] = {"frozen": frozen, "allow_changes": allowed, **sources}
        trainer.extend(Checkpoint([], **options), _elsewhere.unused_name(trainer, "checkpoint"))

    def _set_up_plugins(self) -> dict[str, Any]:
        """Aim the triggers of those that are asked for at the range, and return the new ones."""
        trainer, added, unsteady = self._trainer, {}, []
        tables = _snapshot.as_json(trainer.settings).get("plugins", {})
        then = _snapshot.as_json(self._past.settings).get("plugins", {})
        for name, plugin in trainer.plugins.items():
            if isinstance(plugin, Checkpoint):
                continue
            # A run that was built in Python has no config to compare with.
            new = name not in then and name in (tables if self._past.settings else self._named)
            # One that joins the ranks, or restores something, is needed from the start.
            if new and _acts_in_steps(trainer, name):
                added[name] = plugin
            trigger = getattr(plugin, "trigger", None)
            if isinstance(trigger, Trigger) and "trigger" not in tables.get(name, ["trigger"]):
                if _elsewhere.fires_once(trigger) and (new or name in self._named):
                    plugin.trigger = Trigger({"at": (self._first, "iteration")})
                elif new:
                    plugin.trigger = Trigger("1 iteration")
            edited = name in then and then[name] != tables.get(name)
            if edited or re.search("second|minute|hour", str(trigger)):
                unsteady.append(name)
        _elsewhere.wrap_hooks(trainer, unsteady, _RECORDING, self._noting_keys)
        others = trainer.plugins.keys() - _elsewhere.savers(trainer).keys()
        _elsewhere.wrap_hooks(trainer, others, ["after_training"], self._only_at_the_end)
        return added

    def _only_at_the_end(self, plugin: str, hook: str, call: Callable[[], Any]) -> Any:
        """The original did not end just before the range, and an ending may change the model."""
        return call() if self._stop == self._last else None

    def _noting_keys(self, plugin: str, hook: str, call: Callable[[], Any]) -> Any:
        """A monitor with another trigger averages other steps, under the same keys."""
        log, iteration = self._trainer.log, self._trainer.iteration + hook.startswith("before")
        before, result = set(log[iteration]), call()
        self._incomparable |= log[iteration].keys() - before
        return result

    @hookimpl
    def before_training(self, trainer: Trainer) -> None:
        if self._start >= 0:
            return
        if trainer.iteration >= self._first:
            raise ConfigError(
                f"the run began at iteration {trainer.iteration}, after the start of the range"
            )
        self._start = trainer.iteration
        if trainer.world.rank == 0:
            if not trainer.iteration:
                logger.info("no checkpoint is before the range, so the replay starts from scratch")
            if self._external:
                names = _elsewhere.listed(self._external, 20)
                logger.info("turned off, because they write outside the run's folder: %s", names)

    @hookimpl
    def before_step(self, trainer: Trainer, batch: Any) -> None:
        if trainer.iteration + 1 >= self._first:
            _keep(trainer, batch)
        if self._debug and trainer.iteration + 1 == self._first and trainer.world.rank == 0:
            _debug(trainer, batch)

    @hookimpl
    def should_stop(self, trainer: Trainer) -> str | None:
        return "replayed" if trainer.iteration == self._stop else None


def _acts_in_steps(trainer: Trainer, name: str) -> bool:
    hooks = (*_RECORDING, "transform_batch", "transform_gradients", "on_log", "after_iteration")
    return name in _elsewhere.using(trainer, *hooks, "should_stop")


def _debug(trainer: Trainer, batch: Any) -> None:
    print("The step is next. `trainer` and `batch` are here; set a breakpoint, and continue.")
    breakpoint()


def _keep(trainer: Trainer, batch: Any) -> None:
    """Write the batch's arrays, and its lists of names or numbers, as nan-guard names them."""

    def is_column(value: Any) -> bool:
        kinds = set(map(type, value)) if isinstance(value, list | tuple) else None
        return kinds in ({str}, {int}, {float})

    batch = arrays.map_fields(lambda x: np.array(x) if is_column(x) else x, batch, is_column)
    fields = {name: x for name, x in arrays.fields(batch) if str(x.dtype) != "object"}
    rank = f"-rank-{trainer.world.rank}" * (trainer.world.size > 1)
    path = trainer.out / "batches" / f"batch-{trainer.iteration + 1}{rank}.npz"
    try:
        treadle.files.write_npz(path, fields)
    except OSError as error:
        raise TreadleError(f"cannot write {path}: {error.strerror}") from error
    except (TypeError, ValueError, RuntimeError) as error:  # such as a nested tensor
        _loading.warn(f"the batches cannot be saved as NumPy arrays: {error}")
