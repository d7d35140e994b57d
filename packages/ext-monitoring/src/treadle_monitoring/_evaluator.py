"""`evaluate`: the model's reports on held-out data."""

import collections
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np

from treadle import ConfigError, Report, Trainer, Trigger, TriggerSpec, hookimpl, hookspec
from treadle_monitoring import _metrics
from treadle_monitoring._aggregations import Array, How
from treadle_monitoring._keys import Globs, check_globs, prefixed
from treadle_monitoring._window import Aggregate, Selection, Summary, Window, on_host, snapshot

Observation = dict[str, Report]


@hookspec
def evaluate_weights(trainer: Trainer) -> AbstractContextManager[Any] | None:
    """Return a context manager that swaps in the weights to score, before evaluation mode."""


@hookspec
def evaluate_started(trainer: Trainer) -> None:
    """Called before the first stream is evaluated, inside `trainer.isolated()`."""


@hookspec
def evaluate_finished(trainer: Trainer) -> None:
    """Called after the last stream, or after an error. Undo what `evaluate_started` did."""


@hookspec(firstresult=True)
def evaluate_load(trainer: Trainer, path: Path | None) -> Path | None:
    """For `treadle evaluate`: load that file, or the newest checkpoint, and return its path."""


class Evaluator:
    """Evaluate the model on the trainer's `eval_data`, and log the scores.

    Each entry of `eval_data` is called a stream. Its keys are logged under its name, as in
    `validation/main/loss`.

    Args:
        trigger: When to evaluate.
        streams: The names of the streams to evaluate. By default, all.
        keys: Globs of the reported keys to log, without the stream's name: `"main/loss"`. By
            default, all keys.
        aggregate: How to combine the batches' values, as for `monitor`. With a list, such as
            `["mean", "perplexity"]`, the first is logged as `STREAM/KEY` and the others as
            `STREAM/KEY/perplexity` and so on.
        metrics: Metrics by name, logged as `STREAM/NAME`. Each is an object with `update`,
            `compute` and `reset`, or a class or function of no arguments that makes one. It can
            also be a function of one argument, which maps each reported key to all of the stream's
            values.
        max_batches: Evaluate at most this many batches of each stream, on each rank.
        at_start: Also evaluate before the first step.
        at_end: Also evaluate when the budget is reached.
        prefix: Put in front of each logged key.

    Attributes:
        trigger: The `trigger` option, as a `treadle.Trigger`.

    Example:
        >>> trainer = tiny_trainer("2 epochs", plugins=[Evaluator(at_start=True)])
        >>> trainer.run()
        >>> [row["iteration"] for row in trainer.log if "validation/main/loss" in row]
        [0, 4, 8]
    """

    observer = True
    hookspecs = (evaluate_weights, evaluate_started, evaluate_finished, evaluate_load)

    def __init__(
        self,
        trigger: TriggerSpec = "1 epoch",
        *,
        streams: str | Sequence[str] | None = None,
        keys: Globs | None = None,
        aggregate: Aggregate | Sequence[How] | Mapping[str, How | Sequence[How]] = "mean",
        metrics: Mapping[str, Callable[..., Any] | _metrics.Metric] | None = None,
        max_batches: int | None = None,
        at_start: bool = False,
        at_end: bool = False,
        prefix: str | None = None,
    ) -> None:
        if max_batches is not None and (type(max_batches) is not int or max_batches < 1):
            raise ConfigError(f"max_batches must be a whole number, 1 or more, not {max_batches!r}")
        self.trigger = Trigger(trigger, reads_row=False)
        self._streams = [streams] if isinstance(streams, str) else streams
        self._selections = _selections(keys, aggregate)
        self._metrics: dict[str, Any] = dict(metrics or {})
        self._max_batches, self._prefix = max_batches, prefix
        self._at_start, self._at_end = at_start, at_end
        for name, metric in self._metrics.items():
            if not (callable(metric) or _metrics.is_metric(metric)):
                raise ConfigError(
                    f"the metric {name!r} must be a function, or have update, compute and reset; "
                    f"it is {metric!r}"
                )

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
            check_stream(trainer, stream)

    @hookimpl
    def before_training(self, trainer: Trainer) -> None:
        if self._metrics:
            with trainer.isolated():
                _ = self._objects  # so that a mistake shows before the first step
        if self._at_start and trainer.iteration == 0:
            trainer.log.record(self.evaluate(trainer))

    @hookimpl
    def on_report(self, trainer: Trainer, observation: Mapping[str, Report]) -> None:
        if self.trigger(trainer) or (self._at_end and trainer.is_last):
            trainer.log.record(self.evaluate(trainer))

    def evaluate(self, trainer: Trainer) -> dict[str, Any]:
        """Evaluate now, and return the scores by log key without logging them.

        Call it on every rank, from a hook or inside `with trainer.prepared():`.

        Args:
            trainer: The trainer whose model and `eval_data` to use.
        """
        return self._evaluate(trainer, self._streams_of(trainer), self._max_batches)

    def _evaluate(self, trainer: Trainer, streams: list[str], limit: int | None) -> dict[str, Any]:
        values: dict[str, Any] = {}
        seen: set[str] = set()
        with evaluation(trainer):
            for stream in streams:
                summary = self._score(trainer, stream, limit)
                seen |= summary.seen
                values |= {f"{stream}/{key}": value for key, value in summary.values.items()}
        check_globs(self._selections[""].globs, seen, sure=True)
        return {prefixed(self._prefix, key): value for key, value in values.items()}

    @functools.cached_property
    def _objects(self) -> dict[str, Any]:
        """The metrics that are objects. Making one may draw random numbers, so isolate it."""
        made = {name: _metrics.made(name, given) for name, given in self._metrics.items()}
        return {name: metric for name, metric in made.items() if metric is not None}

    def _score(self, trainer: Trainer, stream: str, limit: int | None) -> Summary:
        world, data = trainer.world, trainer.eval_data[stream]
        functions = {k: v for k, v in self._metrics.items() if k not in self._objects}
        feeder = _metrics.Feeder(self._objects, world, data)
        one_pass = functools.partial(self._pass, trainer, stream, limit, feeder, bool(functions))
        try:
            windows, kept, scores = one_pass()
        except Exception:
            if trainer.stop_signal is None:
                raise
            # The signal killed the loader's workers. New ones let this iteration end and be saved.
            windows, kept, scores = one_pass()
        if functions:
            whole = _Whole([each for part in world.gather_data(kept) for each in part])
            if whole.observations:
                scores |= {name: function(whole) for name, function in functions.items()}
            for observation, window in product(kept, windows.values()):
                window.add({k: v for k, v in observation.items() if k not in whole.per_example})
        summary = windows.pop("").read(world)
        for way, window in windows.items():
            values = window.read(world).values.items()
            scores |= {f"{key}/{way}": value for key, value in values if key in summary.values}
        if not summary.steps:
            raise ConfigError(f"eval_data[{stream!r}] is empty: it has no batches")
        if not (summary.seen or scores):
            raise ConfigError(
                f"nothing was reported on eval_data[{stream!r}]: the updater's evaluate() must "
                'call treadle.report({"loss": ...})'
            )
        if clashes := scores.keys() & summary.values.keys():
            raise ConfigError(f"the metric {min(clashes)!r} is also a reported key: rename it")
        summary.seen.update(key for observation in (*kept, scores) for key in observation)
        return summary._replace(values=summary.values | scores)

    def _pass(
        self, trainer: Trainer, stream: str, limit: int | None, feeder: _metrics.Feeder, keep: bool
    ) -> tuple[dict[str, Window], list[Observation], dict[str, Any]]:
        """This rank's batches, in windows or with `keep` each on the host, and whole scores."""
        windows = {way: Window(selection) for way, selection in self._selections.items()}
        kept, start = [], len(stream) + 1
        # So that no stream, and no second try, depends on an earlier one.
        with trainer.isolated(), trainer.updater.evaluating(stream) as own:
            for number, batch in enumerate(islice(trainer.eval_data[stream], limit)):
                with feeder.batch(number, batch):
                    try:
                        reports = {k[start:]: v for k, v in trainer.observe(batch, stream).items()}
                    except Exception as error:
                        error.add_note(f"while evaluating eval_data[{stream!r}]")
                        raise
                if keep:
                    kept.append({k: Report(*map(_kept, v)) for k, v in reports.items()})
                for window in () if keep else windows.values():
                    window.add(reports)
            scores = feeder.scores()
        return windows, kept, {**own, **scores}


@contextmanager
def evaluation(trainer: Trainer) -> Iterator[None]:
    """A block in which the model is as it is to be scored."""
    with ExitStack() as stack:
        # First the weights, since a change of mode may fold them or derive others from them.
        for block in trainer.hook.evaluate_weights(trainer=trainer):
            stack.enter_context(block)
        stack.enter_context(trainer.isolated())
        try:
            trainer.hook.evaluate_started(trainer=trainer)
            yield
        finally:
            trainer.hook.evaluate_finished(trainer=trainer)


def check_stream(trainer: Trainer, stream: str) -> None:
    if stream not in trainer.eval_data:
        raise ConfigError.unknown("stream", stream, trainer.eval_data)
    data = trainer.eval_data[stream]
    if not (hasattr(data, "__iter__") or hasattr(data, "__getitem__")) or isinstance(
        data, Iterator
    ):
        raise ConfigError(
            f"eval_data[{stream!r}] is a {type(data).__name__}, which cannot be iterated "
            "more than once. Pass a list, or an object whose __iter__ starts a new pass."
        )


def score_all(trainer: Trainer, evaluators: list[Evaluator], streams: list[str]) -> dict[str, Any]:
    """These streams' values. One that no evaluator names is scored whole, in the way of each."""
    named = [(each, each._streams_of(trainer)) for each in evaluators]  # noqa: SLF001
    rest = [stream for stream in streams if not any(stream in own for _, own in named)]
    scores: dict[str, Any] = {}
    for each, own in named:
        if chosen := [stream for stream in own if stream in streams]:
            scores |= each._evaluate(trainer, chosen, each._max_batches)  # noqa: SLF001
    unprefixed = not all(each._prefix for each in evaluators)  # noqa: SLF001
    for each in [*evaluators, *([] if unprefixed else [Evaluator()])] if rest else ():
        scores |= each._evaluate(trainer, rest, None)  # noqa: SLF001
    return scores


def _selections(keys: Globs | None, aggregate: Any) -> dict[str, Selection]:
    """Of a list of ways, the first gives a key its own value, and another gives KEY/WAY."""
    first: dict[str, Any] = {}
    more: dict[Any, list[str]] = collections.defaultdict(list)
    for glob, ways in (aggregate if isinstance(aggregate, Mapping) else {"*": aggregate}).items():
        first[glob], *others = ways if isinstance(ways, list | tuple) and ways else [ways]
        for way in others:
            more[way] += [glob] if isinstance(aggregate, Mapping) else _listed(keys or "*")
    own = {"": Selection(keys, first if isinstance(aggregate, Mapping) else first["*"])}
    return own | {getattr(way, "__name__", way): Selection(more[way], way) for way in more}


def _listed(globs: Globs) -> Sequence[str]:
    return [globs] if isinstance(globs, str) else globs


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
