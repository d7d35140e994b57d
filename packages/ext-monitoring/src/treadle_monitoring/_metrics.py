"""Metrics that are objects, as torchmetrics' and torcheval's are."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

import treadle
from treadle import ConfigError, World, arrays
from treadle_monitoring import _shares

_METHODS = ("update", "compute", "reset")
_TAGS = ("output", "target")
_FIX = (
    "give StandardUpdater a loss=, or have the model or its loss call "
    'treadle.tag(scores, "output") and treadle.tag(labels, "target")'
)


class Metric(Protocol):
    def update(self, output: Any, target: Any, /) -> object: ...
    def compute(self) -> Any: ...
    def reset(self) -> object: ...


def is_metric(value: object) -> bool:
    return not isinstance(value, type) and all(callable(getattr(value, m, None)) for m in _METHODS)


def made(name: str, given: Any) -> Any:
    """The metric object that `given` is or makes, or None if it is a function of the values."""
    if is_metric(given):
        return given
    maker = getattr(given, "func", given)
    is_class = isinstance(maker, type) and all(hasattr(maker, method) for method in _METHODS)
    takes_values = not is_class and _takes(given, None)
    if not _takes(given):
        if is_class:
            raise ConfigError(
                f"the metric {name!r} cannot be made without arguments: name a function that "
                "makes it"
            )
        return None
    try:
        metric = given()
    except Exception:
        if takes_values:  # its one argument merely has a default
            return None
        raise
    if not (is_metric(metric) or takes_values):
        raise ConfigError(
            f"the metric {name!r} takes no arguments, so it must return an object with update, "
            f"compute and reset, and not a {type(metric).__name__}"
        )
    return metric if is_metric(metric) else None


def _takes(function: Any, *arguments: Any) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except (TypeError, ValueError):
        return False
    return True


class Feeder:
    """Gives metrics one stream's outputs and targets.

    On each rank they get all ranks' batches, so a metric needs no way to merge its states.
    """

    def __init__(self, metrics: Mapping[str, Any], world: World, data: Any) -> None:
        self._metrics, self._world = metrics, world
        #: Whether the ranks have different batches. The first may have to show it.
        self._shared: bool | None = _shares.is_interleaved(data) or None
        self._batches = 0
        for metric in metrics.values():
            metric.reset()

    @contextmanager
    def batch(self, number: int, batch: Any) -> Iterator[None]:
        """A block that evaluates one batch. One that a second try reads again counts once."""
        if not self._metrics or number < self._batches:
            yield
            return
        found: dict[str, list[Any]] = {name: [] for name in _TAGS}

        def catch(value: Any, name: str) -> None:
            if name in found:
                found[name].append(arrays.map_fields(arrays.detach, value))
            if outer.tag:
                outer.tag(value, name)

        with treadle.intercept(tag=catch) as outer:
            yield
        if [len(values) for values in found.values()] != [1, 1]:
            counts = " and ".join(f"{len(found[name])} {name}s" for name in _TAGS)
            raise ConfigError(
                f"the metric {next(iter(self._metrics))!r} needs one output and one target per "
                f"batch, and the evaluation gave {counts}: {_FIX}"
            )
        self._batches += 1
        self._round([found[name][0] for name in _TAGS], batch)

    def scores(self) -> dict[str, Any]:
        """Each metric's value, or its values under NAME/KEY. All ranks call it."""
        while self._metrics and self._world.size > 1 and self._round(None, None):
            pass
        scores: dict[str, Any] = {}
        for name, metric in self._metrics.items() if self._batches else ():
            with _alone(metric):
                scores |= _flat(name, metric.compute())
            metric.reset()
        return scores

    def _round(self, pair: list[Any] | None, batch: Any) -> bool:
        """Feed one batch of each rank that has any left, and say whether there was one."""
        pairs = [pair]
        if self._world.size > 1:
            mark = _shares.checksum(batch) if self._shared is None else 0
            marks, pairs = zip(*_shares.gather(self._world, (mark, pair)), strict=True)  # type: ignore[assignment]
            if self._shared is None:
                self._shared = len(set(marks)) > 1
            pairs = [each for each in (pairs if self._shared else pairs[:1]) if each is not None]
            self._batches = self._batches or len(pairs)  # this rank's share may be empty
        for each in filter(None, pairs):
            for name, metric in self._metrics.items():
                try:
                    metric.update(*_for(metric, each))
                except Exception as error:
                    error.add_note(f"in update(output, target) of the metric {name!r}")
                    raise
        return any(pairs)


def _for(metric: Any, pair: Any) -> Any:
    """PyTorch's metrics take only its tensors, on their own device."""
    if not any(cls.__module__.startswith("torch") for cls in type(metric).__mro__):
        return pair

    def tensor(array: Any) -> Any:
        if type(array).__module__.startswith("torch"):
            return array
        host = arrays.to_host(array).copy()
        return arrays.from_bits(arrays.Bits(host, host.dtype.name, "torch"))

    pair = arrays.map_fields(tensor, pair)
    device = next((array.device for _, array in arrays.fields(pair)), None)
    if device is not None and getattr(metric, "device", None) != device and hasattr(metric, "to"):
        metric.to(device)
    return pair


@contextmanager
def _alone(metric: Any) -> Iterator[None]:
    """Keep torchmetrics from adding up the ranks, each of which has seen everything."""
    parts = metric.modules() if callable(getattr(metric, "modules", None)) else ()
    asks = [(p, ask) for p in parts if (ask := getattr(p, "distributed_available_fn", None))]
    for part, _ in asks:
        part.distributed_available_fn = lambda: False
    try:
        yield
    finally:
        for part, ask in asks:
            part.distributed_available_fn = ask


def _flat(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return {
            k: v for key, item in value.items() for k, v in _flat(f"{name}/{key}", item).items()
        }
    return {name: _plain(value)}


def _plain(value: Any) -> Any:
    """A copy, as a result may be the metric's own state."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return arrays.to_host(value).tolist() if arrays.is_array(value) else value
