"""Noticing when means are weighted by a number of examples that is only a guess."""

from collections.abc import Callable
from typing import Any

from treadle._engine.counts import Count, count
from treadle._errors import warn


class Tally:
    """Compares each batch of a stream with the last, as a guess is harmless among equal batches."""

    def __init__(self) -> None:
        self._last: dict[str, Count] = {}
        self._shapes: dict[str, list[Any] | None] = {}
        self._said = False

    def auditor(self, stream: str, data: Any) -> Callable[[Any], None]:
        return lambda batch: self.see(batch, stream, data)

    def see(self, batch: Any, stream: str, data: Any) -> None:
        """`batch` is from `data`, and its count is about to weigh a mean."""
        shapes = _shapes(batch)
        if self._said or (shapes and shapes == self._shapes.get(stream)):
            return
        self._shapes[stream] = shapes
        last, now = self._last.get(stream), count(batch)
        self._last[stream] = now
        size = getattr(data, "batch_size", None)
        if last is not None and (why := _doubt(last, now, size if type(size) is int else None)):
            self._said = True
            where = f"eval_data[{stream!r}]" if stream else "the training data"
            warn(
                f"cannot tell how many examples a batch of {where} has: {why}. It counts as "
                f"{now.number}, so means over batches may be weighted wrongly. Give the batch a "
                "batch_size attribute, or pass weight= to the updater and to treadle.report."
            )


def _shapes(batch: Any) -> list[Any] | None:
    """Of a batch that is only arrays. It is far quicker to compare these than to count."""
    if batch.__class__ not in (tuple, list, dict):
        return None
    try:
        return [item.shape for item in (batch.values() if batch.__class__ is dict else batch)]
    except (AttributeError, KeyError, RuntimeError):
        return None


def _doubt(last: Count, now: Count, size: int | None) -> str | None:
    """Why the ratio of the two counts may be wrong. `size` is the loader's `batch_size`."""
    if not (last.readings or now.readings):
        return "it has no array, list or length" if (size or 1) > 1 else None
    if last.own or last == now:
        return None
    for one, other in ((last, now), (now, last)):
        if one.listed and not other.listed and not other.disputed and other.readings[1:]:
            return f"it may be {_either(other)}"
    if size in (last.number, now.number):
        return None
    if (size or 1) > 1 and size == last.second and not last.listed:
        return f"its loader's batch_size, {size}, is the length of its second axis, not its first"
    if last.readings != now.readings and (last.disputed or now.disputed):
        return f"its fields have the lengths {_either(now if now.disputed else last, 'and')}"
    steady = last.number == now.number and last.readings[1:] and now.readings[1:]
    return f"it may be {_either(now)}" if steady and last.readings != now.readings else None


def _either(found: Count, word: str = "or") -> str:
    return f" {word} ".join(map(str, found.readings[:4]))
