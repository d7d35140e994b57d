"""A step's raw values, and the per-thread switches that go with them."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from treadle import arrays
from treadle._engine.engines import engine_of
from treadle._engine.world import World
from treadle._errors import ConfigError, TreadleError
from treadle._position import Position

T = TypeVar("T")
ReportSink = Callable[[Mapping[str, Any], Any, Any], None]
TagSink = Callable[[Any, str], None]


class Report(NamedTuple):
    """A reported value with its weight. Either may be an array on a device.

    Args:
        value: The value, as it was reported.
        weight: How much it counts in a mean. By default, the number of examples in the batch.

    Example:
        >>> trainer = tiny_trainer()
        >>> with trainer.isolated():
        ...     reports = trainer.observe((np.zeros((2, 3)), np.ones(2)), "test")
        >>> reports["test/main/loss"]
        Report(value=1.0, weight=2)
    """

    value: Any
    weight: Any


# No defaults on these classes: older torch.compile would read those, and not the thread's values.
class _Config(threading.local):
    """Switches that a model can read. Each thread has its own. Set them with `using_config`.

    Attributes:
        train: True in training, and False in an evaluation.
        keep_graph_on_report: Whether reported values keep their autodiff graph.
    """

    train: bool
    keep_graph_on_report: bool

    def __init__(self) -> None:
        self.train, self.keep_graph_on_report = True, False


class _Context(threading.local):
    def __init__(self) -> None:
        self.report: ReportSink | None = None
        self.tag: TagSink | None = None
        self.world = World()
        self.isolation = 0  # how many `trainer.isolated()` blocks are open
        self.filler: Any = object()  # the batch that stands in for an empty share of a tail
        self.blocks: dict[str, dict[object, Any]] = {}


config = _Config()
context = _Context()


@contextmanager
def switched(holder: object, **values: Any) -> Iterator[None]:
    # Plugins open a block in one hook and close it in another, so blocks don't always nest:
    # the newest one still open decides, and the last to close puts back what the first found.
    token, opened = object(), context.blocks
    for name, value in values.items():
        opened.setdefault(name, {None: getattr(holder, name)})[token] = value
        setattr(holder, name, value)
    try:
        yield
    finally:
        for name in values:
            del opened[name][token]
            setattr(holder, name, next(reversed(opened[name].values())))
            if len(opened[name]) == 1:
                del opened[name]


@contextmanager
def using_config(name: str, value: bool) -> Iterator[None]:
    """Change one of the switches in `treadle.config` inside a `with` block, for this thread.

    Args:
        name: "train" or "keep_graph_on_report".
        value: Its value inside the block.

    Example:
        >>> with using_config("train", False):
        ...     print(config.train)
        False
    """
    if name not in _Config.__annotations__:
        raise ConfigError.unknown("config name", name, _Config.__annotations__)
    with switched(config, **{name: value}):
        yield


def report(values: Mapping[str, Any], observer: Any = None, weight: Any = None) -> None:
    """Report values from a step, such as the loss, for plugins to average and log.

    You can call it anywhere in your model or updater. Outside a trainer it does nothing.

    Args:
        values: Numbers or arrays by name. In an updater, "loss" gets the key "main/loss".
        observer: The module that is reporting, whose path then prefixes the keys. You can also
            give the prefix as a string, or "" for none.
        weight: How much these values count in a mean. The default is the number of examples in
            the batch.

    Example:
        >>> class Example(Updater):
        ...     def update(self, batch):
        ...         report({"largest": max(batch)})
        ...         print(self.trainer.observation)
        >>> Trainer(Example(), [np.array([1, 5, 2])], "1 epoch").run()
        {'main/largest': Report(value=...5..., weight=3)}
    """
    if (sink := context.report) is not None:
        sink(values, observer, weight)


def tag(value: T, name: str) -> T:
    """Give a value inside your model a name, so that probes can see it. Returns the value.

    Args:
        value: An array.
        name: The name by which a probe selects it.

    Example:
        >>> hidden = tag(np.tanh(np.zeros(2)), "hidden")
        >>> hidden
        array([0., 0.])
    """
    if (sink := context.tag) is not None:
        sink(value, name)
    return value


class Sinks(NamedTuple):
    """The functions that receive `report` and `tag` calls outside an `intercept` block.

    Attributes:
        report: Takes `values`, `observer` and `weight`. It is None if nothing is listening.
        tag: Takes `value` and `name`. It is None if nothing is listening.
    """

    report: ReportSink | None
    tag: TagSink | None


@contextmanager
def intercept(*, report: ReportSink | None = None, tag: TagSink | None = None) -> Iterator[Sinks]:
    """Redirect the `report` and `tag` calls inside a `with` block to your own functions.

    Use it when you trace a function and pass on the real values afterwards. The block gives an
    object whose `report` and `tag` are the functions in use outside it. Either may be None.

    Args:
        report: Is called with the `values`, `observer` and `weight` of each `report` call.
        tag: Is called with the `value` and `name` of each `tag` call.

    Example:
        >>> with intercept(report=lambda values, observer, weight: print(values)):
        ...     report({"loss": 0.5})
        {'loss': 0.5}
    """
    outer = Sinks(context.report, context.tag)
    with switched(context, report=report or outer.report, tag=tag or outer.tag):
        yield outer


def examples_in(batch: Any) -> int:
    return 0 if batch is context.filler else arrays.length(batch)


class Collector:
    """Gathers the reports of a training step or, with a `stream` ("name/"), of an evaluation."""

    def __init__(
        self,
        position: Position,
        path_of: Callable[[Any], str],
        audit: Callable[[Any], None],
        stream: str = "",
    ) -> None:
        """`audit` is given each batch whose count weighs a report, unless the last had the same."""
        self._audit, self._audited = audit, -1
        self._position, self._path_of, self._stream = position, path_of, stream
        self.observation: dict[str, Report] | None = None
        self.batch: Any = None
        self.weight: int | None = None  # the batch's, worked out at the first report

    def add(self, values: Mapping[str, Any], observer: Any, weight: Any) -> None:
        if (observation := self.observation) is None:
            raise TreadleError(
                f"{list(values)} was reported outside a step. Report in the hooks from "
                "before_epoch to after_step. In later hooks, use trainer.log.record, and run the "
                "model inside trainer.isolated()."
            )
        if observer is None:
            prefix = "main/" if self._stream or self._position.plugin is None else ""
        else:
            path = observer if isinstance(observer, str) else self._path_of(observer)
            prefix = path and f"{path}/"
        if weight is not None:
            weight = arrays.detach(weight)
        elif (weight := self.weight) is None:
            weight = self.weight = arrays.length(self.batch)
            if weight != self._audited:
                self._audited = weight
                self._audit(self.batch)
        if self.weight == 0:  # a filler batch counts for nothing
            return
        try:
            items = values.items()
        except AttributeError:
            raise ConfigError(f"report takes a dict, not a {type(values).__name__}") from None
        prefix = self._stream + prefix
        for name, value in items:
            if value.__class__ is not float and not config.keep_graph_on_report:
                value = engine_of(value.__class__)[1].detach(value)
            key = f"{prefix}{name}"
            if key in observation:
                observation[key] = _mean(key, observation[key], Report(value, weight))
            else:
                observation[key] = _new(Report, (value, weight))


_new = tuple.__new__  # half the cost of Report(...)


def _mean(key: str, old: Report, new: Report) -> Report:
    for nothing, other in ((new, old), (old, new)):
        if isinstance(nothing.weight, int | float) and nothing.weight == 0:
            return other
    shapes = [tuple(getattr(each.value, "shape", ())) for each in (old, new)]
    if shapes[0] != shapes[1] or isinstance(new.value, str | list | tuple | dict | None):
        raise TreadleError(
            f"{key!r} was reported twice in one step, so it must be a number or an array of one "
            f"shape to be averaged; it is a {type(new.value).__name__} of shapes {shapes}"
        )
    total = old.weight + new.weight
    divisor = total + (total == 0)  # weights on a device cannot be tested without reading them
    return Report(old.value * (old.weight / divisor) + new.value * (new.weight / divisor), total)
