"""Beam search, over any engine's arrays."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from treadle import ConfigError, TreadleError, arrays


@dataclass(frozen=True)
class Hypothesis:
    """A sequence that beam search has found. It is immutable, and its arguments are attributes.

    Args:
        symbols: The symbols, including the end symbol if it was reached.
        cost: The sum of the symbols' negative log-probabilities.
        score: `cost / length ** normalize`. Lower is better.
        finished: False if the sequence was cut off at `max_length`.

    Example:
        >>> def step(state, symbols):
        ...     return state, np.log([[0.9, 0.1]])
        >>> [best] = beam_search(step, None, end=0, max_length=5, width=1)
        >>> best.symbols, round(best.cost, 3), best.finished
        ((0,), 0.105, True)
    """

    symbols: tuple[int, ...]
    cost: float
    score: float
    finished: bool


def _take_rows(state: Any, rows: npt.NDArray[np.intp]) -> Any:
    if isinstance(state, dict):
        return {key: _take_rows(item, rows) for key, item in state.items()}
    if isinstance(state, tuple | list):
        return getattr(type(state), "_make", type(state))(_take_rows(item, rows) for item in state)
    return state[rows] if getattr(state, "ndim", 0) else state  # a number is common to all


def beam_search(
    step: Callable[[Any, npt.NDArray[np.intp] | None], tuple[Any, Any]],
    state: Any,
    *,
    end: int | None,
    max_length: int,
    width: int = 5,
    normalize: float = 0.0,
    select: Callable[[Any, npt.NDArray[np.intp]], Any] | None = None,
) -> list[Hypothesis]:
    """Find likely sequences with beam search, on any engine.

    Args:
        step: Called as `state, log_probabilities = step(state, symbols)`. It gets each live
            hypothesis's latest symbol, and returns the next symbol's distribution, shaped
            (hypotheses, symbols). In the first call, `symbols` is None and there is one hypothesis.
        state: The initial state.
        end: The symbol that ends a sequence, or None.
        max_length: The largest number of symbols in a sequence.
        width: How many hypotheses to keep, and to return.
        normalize: Hypotheses are ranked by `cost / length ** normalize`. 0 favours short sequences,
            and 1 ranks by the cost per symbol.
        select: Called as `select(state, rows)`, to keep the hypotheses that continue. By default,
            it indexes the first axis of every array in nested tuples, lists and dicts.

    Returns:
        Up to `width` hypotheses, best first.

    Example:
        >>> table = np.log([[0.1, 0.5, 0.4], [0.4, 0.3, 0.3], [0.9, 0.05, 0.05]])
        >>> def step(state, symbols):
        ...     return state, table[[0] if symbols is None else symbols]
        >>> [each.symbols for each in beam_search(step, None, end=0, max_length=10, width=2)]
        [(2, 0), (1, 0)]
    """
    for name, value in (("width", width), ("max_length", max_length)):
        if not isinstance(value, int | np.integer) or value < 1:
            raise ConfigError(
                f"beam_search: {name} must be a whole number, 1 or more, not {value!r}"
            )
    if not 0 <= normalize < math.inf:
        raise ConfigError(f"beam_search: normalize must be a power, 0 or more, not {normalize!r}")
    done: list[Hypothesis] = []
    # A hypothesis is a chain of (the earlier chain, a symbol), so a step costs the same however
    # long it has grown.
    chains: list[Any] = [None]
    costs, symbols = np.zeros(1), None
    for length in range(1, max_length + 1):
        state, log_probabilities = step(state, symbols)
        totals = costs[:, None] - _checked(log_probabilities, len(costs), end)
        best = _lowest(totals.ravel(), width)
        rows, symbols = np.divmod(best, totals.shape[1])
        costs = totals.ravel()[best]
        chains = [(chains[row], int(symbol)) for row, symbol in zip(rows, symbols, strict=True)]
        over = (symbols == end) | (length == max_length)
        for i in np.flatnonzero(over):
            cost, ended = float(costs[i]), bool(symbols[i] == end)
            done.append(Hypothesis(_unrolled(chains[i]), cost, cost / length**normalize, ended))
        done = sorted(done, key=lambda hypothesis: hypothesis.score)[:width]
        # Costs only rise, so this is the best score that a live hypothesis could still get.
        bound = done[-1].score if len(done) == width else math.inf
        live = np.flatnonzero(~over & (costs / max_length**normalize < bound))
        if not len(live):
            break
        chains, costs, symbols = [chains[i] for i in live], costs[live], symbols[live]
        state = (select or _take_rows)(state, rows[live])
    return done


def _checked(log_probabilities: Any, count: int, end: int | None) -> npt.NDArray[np.float64]:
    values = np.asarray(arrays.to_host(log_probabilities), np.float64)
    if values.ndim != 2 or len(values) != count:
        raise TreadleError(
            f"beam_search: the step gave log-probabilities of shape {values.shape}, but they need "
            f"a row for each hypothesis: ({count}, symbols)"
        )
    if end is not None and not 0 <= end < values.shape[1]:
        raise ConfigError(
            f"beam_search: the end symbol is {end}, but the symbols are 0 to {values.shape[1] - 1}"
        )
    if not (values <= 1e-3).all():
        raise TreadleError(
            f"beam_search: the step gave {values.max()}, which is not a log-probability; "
            "apply log_softmax, and check the weights for NaN"
        )
    return values


def _lowest(costs: npt.NDArray[np.float64], count: int) -> npt.NDArray[np.intp]:
    """Where the lowest finite costs are, in order. The earlier wins a tie."""
    limit = np.partition(costs, count - 1)[count - 1] if count < len(costs) else math.inf
    found = np.flatnonzero((costs <= limit) & np.isfinite(costs))
    return found[np.argsort(costs[found], kind="stable")[:count]]


def _unrolled(chain: Any) -> tuple[int, ...]:
    symbols = []
    while chain is not None:
        chain, symbol = chain
        symbols.append(symbol)
    return tuple(reversed(symbols))
