"""The ways to turn many values into one.

Each folds blocks of host values into a plain state, and reads the states of all ranks. Sums are
taken in double precision and strictly in order, so where one block ends and the next begins,
which a checkpoint changes, makes no difference to a single bit.
"""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from treadle import ConfigError

Array: TypeAlias = NDArray[Any]
#: A name, or a function of a window's values and weights.
How: TypeAlias = str | Callable[[Array, Array], Any]


class Aggregation:
    name: str
    #: Whether values may differ in length.
    ragged = False
    #: Whether the state holds the values themselves, in their own type.
    keeps_values = False

    def fold(self, state: Any, values: Array, weights: Array) -> Any:
        """`state`, at first None, with these steps added. A list may grow; no array changes."""
        raise NotImplementedError

    def read(self, states: Sequence[Any]) -> Any:
        raise NotImplementedError

    def kept(self, state: Any) -> Any:
        """`state` in a form that later folds leave as it is."""
        return list(state) if self.keeps_values else state


def _add(total: Array | None, terms: Array) -> Array:
    if total is not None:
        terms = np.concatenate([total[None], terms])
    return np.array(np.add.accumulate(terms)[-1])  # `sum` would add pairwise


def _aligned(values: Array, weights: Array) -> tuple[Array, Array]:
    """Both in double precision and of one shape."""
    values, weights = np.asarray(values, np.float64), np.asarray(weights, np.float64)
    if weights.shape != values.shape:
        shape = (len(weights), *(1,) * (values.ndim - weights.ndim), *weights.shape[1:])
        weights = np.broadcast_to(weights.reshape(shape), values.shape)
    return values, weights


def _counted(values: Array, weights: Array, neutral: float = 0.0) -> Array:
    """What has no weight adds nothing, not even the NaN of a mean over no tokens."""
    return (
        values
        if np.count_nonzero(weights) == weights.size
        else np.where(weights != 0, values, neutral)
    )


class Mean(Aggregation):
    name = "mean"

    def fold(self, state: Any, values: Array, weights: Array) -> Any:
        total, weight = state or (None, None)
        values, weights = _aligned(values, weights)
        return [_add(total, _counted(values, weights) * weights), _add(weight, weights)]

    def read(self, states: Sequence[Any]) -> Any:
        totals, weights = zip(*states, strict=True)
        return sum(totals) / sum(weights)


class Perplexity(Mean):
    name = "perplexity"

    def read(self, states: Sequence[Any]) -> Any:
        return np.exp(super().read(states))


class Sum(Aggregation):
    name = "sum"

    def fold(self, state: Any, values: Array, weights: Array) -> Any:
        return _add(state, _counted(*_aligned(values, weights)))

    def read(self, states: Sequence[Any]) -> Any:
        return sum(states)


class Extreme(Aggregation):
    def __init__(self, name: str, pick: np.ufunc, neutral: float) -> None:
        self.name, self._pick, self._neutral = name, pick, neutral

    def fold(self, state: Any, values: Array, weights: Array) -> Any:
        found = self._pick.reduce(_counted(*_aligned(values, weights), self._neutral))
        return np.array(found if state is None else self._pick(state, found))

    def read(self, states: Sequence[Any]) -> Any:
        return self._pick.reduce(states)


class Std(Aggregation):
    """Sums are taken around the first value, so that a large mean cancels nothing."""

    name = "std"

    def fold(self, state: Any, values: Array, weights: Array) -> Any:
        values, weights = _aligned(values, weights)
        first = np.take_along_axis(values, (weights != 0).argmax(0, keepdims=True), 0)[0]
        origin, weight, total, squares = state or (first, None, None, None)
        origin = np.array(origin if weight is None else np.where(weight == 0, first, origin))
        offsets = _counted(values - origin, weights)
        terms = offsets * weights
        return [origin, _add(weight, weights), _add(total, terms), _add(squares, terms * offsets)]

    def read(self, states: Sequence[Any]) -> Any:
        origins, weights, totals, squares = map(np.array, zip(*states, strict=True))
        means = _counted(origins + totals / weights, weights)
        within = _counted(squares - totals**2 / weights, weights)
        between = weights * (means - (means * weights).sum(0) / weights.sum(0)) ** 2
        return np.sqrt(np.maximum((within + between).sum(0) / weights.sum(0), 0))


class Last(Aggregation):
    """Its state is a step, a value and a weight, which the window sets: nothing is folded."""

    name = "last"

    def read(self, states: Sequence[Any]) -> Any:
        newest = max(step for step, _, _ in states)
        values, weights = zip(*((v, w) for step, v, w in states if step == newest), strict=True)
        first = values[0]
        numeric = isinstance(first, np.ndarray) and first.dtype.kind in "biuf"
        if not numeric or any(np.shape(value) != first.shape for value in values):
            return first
        if all(np.array_equal(value, first) for value in values):
            return first
        # The ranks' shares of one step.
        return Mean().read([Mean().fold(None, np.array(values), np.array(weights))])


def _grown(blocks: list[Any] | None, block: Any) -> list[Any]:
    blocks = blocks or []
    blocks.append(block)
    return blocks


class Concatenate(Aggregation):
    name, ragged, keeps_values = "concatenate", True, True

    def fold(self, state: Any, values: Array, weights: Array) -> Any:
        return _grown(state, np.concatenate(values) if values.ndim > 1 else values)

    def read(self, states: Sequence[Any]) -> Any:
        return np.concatenate([block for state in states for block in state])

    def kept(self, state: Any) -> Any:
        # A checkpoint has room for only so many arrays, and there is a block for each step.
        return [np.concatenate(list(alike)) for _, alike in groupby(state, lambda b: b.dtype)]


class Own(Aggregation):
    name, keeps_values = "a function", True

    def __init__(self, function: Callable[[Array, Array], Any]) -> None:
        self._function = function

    def fold(self, state: Any, values: Array, weights: Array) -> Any:
        return _grown(state, [values, weights])

    def read(self, states: Sequence[Any]) -> Any:
        blocks = [block for state in states for block in state]
        return self._function(*map(np.concatenate, zip(*blocks, strict=True)))


_NAMED = {
    each.name: each
    for each in (
        *(Mean(), Sum(), Last(), Std(), Perplexity(), Concatenate()),
        *(Extreme("min", np.minimum, np.inf), Extreme("max", np.maximum, -np.inf)),
    )
}


def aggregation(how: How) -> Aggregation:
    if callable(how):
        return Own(how)
    if not isinstance(how, str) or how not in _NAMED:
        error = ConfigError.unknown("aggregation", how, _NAMED)
        raise ConfigError(f'{error} For a function of your own, write "module:function".')
    return _NAMED[how]
