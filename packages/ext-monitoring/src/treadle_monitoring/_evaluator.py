"""`evaluate`: the model's reports on held-out data."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from treadle import ConfigError, Report, Trainer, Trigger, TriggerSpec, hookimpl, hookspec
from treadle_monitoring._aggregations import Array
from treadle_monitoring._keys import Globs, check_globs, prefixed
from treadle_monitoring._window import Aggregate, Selection, Summary, Window, on_host, snapshot

Observation = dict[str, Report]


@hookspec
def evaluate_weights(trainer: Trainer) -> AbstractContextManager[Any] | None:
    """Return a block in which the model has the weights to score. It opens before `eval()`."""


@hookspec
def evaluate_started(trainer: Trainer) -> None:
    """An evaluation of all streams begins, inside `trainer.isolated()`."""


@hookspec
def evaluate_finished(trainer: Trainer) -> None:
    """The evaluation is over, or has failed: put back what `evaluate_started` changed."""


@hookspec(firstresult=True)
def evaluate_load(trainer: Trainer, path: Path | None) -> Path | None:
    """For `treadle evaluate`: load that file, or the newest checkpoint, and return its path."""


class Evaluator:
    """Run the model over each stream of `eval_data`, and log "STREAM/main/loss" and the like.

    `keys` and `aggregate` are as for `monitor`; their globs leave out the stream's name.
    `metrics` names functions of a whole stream: each gets a mapping from key to all the values
    reported under it, joined. `at_start` and `at_end` add an evaluation at iteration 0 and
    at the one that spends the budget.
    """

    hookspecs = (evaluate_weights, evaluate_started, evaluate_finished, evaluate_load)

    def __init__(
        self,
        trigger: TriggerSpec = "1 epoch",
        *,
        streams: str | Sequence[str] | None = None,
        keys: Globs | None = None,
        aggregate: Aggregate = "mean",
        metrics: Mapping[str, Callable[[Mapping[str, Array]], Any]] | None = None,
        max_batches: int | None = None,
        at_start: bool = False,
        at_end: bool = False,
        prefix: str | None = None,
    ) -> None:
        if max_batches is not None and (type(max_batches) is not int or max_batches < 1):
            raise ConfigError(f"max_batches is a whole number, 1 or more, not {max_batches!r}")
        self.trigger = Trigger(trigger, reads_row=False)
        self._streams = [streams] if isinstance(streams, str) else streams
        self._selection, self._metrics = Selection(keys, aggregate), dict(metrics or {})
        self._max_batches, self._prefix = max_batches, prefix
        self._at_start, self._at_end = at_start, at_end
        for name, metric in self._metrics.items():
            if not callable(metric):
                raise ConfigError(f"the metric {name!r} must be a function, not {metric!r}")

    def _streams_of(self, trainer: Trainer) -> list[str]:
        """The names of the streams that it evaluates."""
        return list(self._streams or trainer.eval_data)

    @hookimpl
    def setup(self, trainer: Trainer) -> None:
        trainer.require("evaluate")
        if not trainer.eval_data:
            raise ConfigError(
                'there is nothing to evaluate: give the Trainer eval_data={"validation": data}'
            )
        for stream in self._streams_of(trainer):
            if stream not in trainer.eval_data:
                raise ConfigError.unknown("stream", stream, trainer.eval_data)
            data = trainer.eval_data[stream]
            iterable = hasattr(data, "__iter__") or hasattr(data, "__getitem__")
            if not iterable or isinstance(data, Iterator):
                raise ConfigError(
                    f"eval_data[{stream!r}] is a {type(data).__name__}, which cannot be iterated "
                    "again and again. Pass a list, or an object whose __iter__ starts afresh."
                )

    @hookimpl
    def before_training(self, trainer: Trainer) -> None:
        if self._at_start and trainer.iteration == 0:
            trainer.log.record(self.evaluate(trainer))

    @hookimpl
    def on_report(self, trainer: Trainer, observation: Mapping[str, Report]) -> None:
        if self.trigger(trainer) or (self._at_end and trainer.is_last):
            trainer.log.record(self.evaluate(trainer))

    def evaluate(self, trainer: Trainer) -> dict[str, Any]:
        """Every stream's values by log key. All ranks call it, in a run or in `prepared()`."""
        values: dict[str, Any] = {}
        seen: set[str] = set()
        with ExitStack() as stack:
            # First the weights, since a change of mode may fold them or derive others from them.
            for block in trainer.hook.evaluate_weights(trainer=trainer):
                stack.enter_context(block)
            stack.enter_context(trainer.isolated())
            try:
                trainer.hook.evaluate_started(trainer=trainer)
                for stream in self._streams_of(trainer):
                    summary = self._score(trainer, stream)
                    seen |= summary.seen
                    values |= {f"{stream}/{key}": value for key, value in summary.values.items()}
            finally:
                trainer.hook.evaluate_finished(trainer=trainer)
        check_globs(self._selection.globs, seen, sure=True)
        return {prefixed(self._prefix, key): value for key, value in values.items()}

    def _score(self, trainer: Trainer, stream: str) -> Summary:
        try:
            window, kept = self._pass(trainer, stream)
        except Exception:
            if trainer.stop_signal is None:
                raise
            # The signal killed the loader's workers. New ones let this iteration end and be saved.
            window, kept = self._pass(trainer, stream)
        scores: dict[str, Any] = {}
        if self._metrics:
            whole = _Whole([each for part in trainer.world.gather(kept) for each in part])
            if whole.observations:
                scores = {name: metric(whole) for name, metric in self._metrics.items()}
            for observation in kept:
                window.add({k: v for k, v in observation.items() if k not in whole.per_example})
        summary = window.read(trainer.world)
        if not summary.steps:
            raise ConfigError(f"eval_data[{stream!r}] is empty: it has no batches")
        if not (summary.seen or scores):
            raise ConfigError(
                f"nothing was reported on eval_data[{stream!r}]: the updater's evaluate() must "
                'call treadle.report({"loss": ...})'
            )
        if clashes := scores.keys() & summary.values.keys():
            raise ConfigError(f"the metric {min(clashes)!r} is also a reported key: rename it")
        summary.seen.update(key for observation in kept for key in observation)
        return summary._replace(values=summary.values | scores)

    def _pass(self, trainer: Trainer, stream: str) -> tuple[Window, list[Observation]]:
        """This rank's batches: in a window or, for metrics, each one kept on the host."""
        window, kept, start = Window(self._selection), [], len(stream) + 1
        with trainer.isolated():  # so that no stream, and no second try, depends on an earlier one
            for batch in islice(trainer.eval_data[stream], self._max_batches):
                reports = {k[start:]: v for k, v in trainer.observe(batch, stream).items()}
                if self._metrics:
                    kept.append({k: Report(*map(_kept, v)) for k, v in reports.items()})
                else:
                    window.add(reports)
        return window, kept


def streams_of(evaluator: Evaluator, trainer: Trainer) -> list[str]:
    return evaluator._streams_of(trainer)  # noqa: SLF001


def _kept(value: Any) -> Any:
    value = snapshot(value)
    if isinstance(value, str | dict | None):
        return value
    with suppress(ValueError):  # a list of sentences of several lengths stays a list
        return on_host(value)
    return value


class _Whole(Mapping[str, Array]):
    """A stream's values by key. Arrays that a metric reads are its input, and are not logged."""

    def __init__(self, observations: list[Observation]) -> None:
        self.observations = observations
        self.per_example: set[str] = set()
        self._keys = dict.fromkeys(key for observation in observations for key in observation)

    def __getitem__(self, key: str) -> Array:
        if key not in self._keys:
            raise _Missing(str(ConfigError.unknown("key in a metric:", key, self._keys)))
        values = [each[key].value for each in self.observations if key in each]
        if not isinstance(values[0], np.ndarray) or values[0].ndim:
            self.per_example.add(key)
        with suppress(ValueError):
            return np.concatenate([np.atleast_1d(value) for value in values])
        # Padded to each batch's own length: one array an example.
        return np.fromiter((example for value in values for example in value), object)

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


class _Missing(ConfigError, KeyError):
    """A KeyError too, so that `get` and `in` work."""

    __str__ = Exception.__str__
