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
    """`cost` is the summed -log p, and `score` is the cost after length normalisation.

    A `finished` one has the end symbol as its last; the others were cut at the length limit.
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
    """The best `width` sequences found, lowest score first.

    `state, log_probabilities = step(state, symbols)` advances every live hypothesis by its latest
    symbol, and gives the next one's distribution, shaped (hypotheses, symbols). At first `symbols`
    is None and there is one hypothesis. `select(state, rows)` picks the hypotheses that go on; by
    default it indexes the first axis of every array in nested tuples, lists and dicts.

    The score is the cost over `length ** normalize`: 0 leaves it alone, and 1 is the cost a symbol.
    """
    for name, value in (("width", width), ("max_length", max_length)):
        if not isinstance(value, int | np.integer) or value < 1:
            raise ConfigError(f"beam_search: {name} is a whole number, 1 or more, not {value!r}")
    if not 0 <= normalize < math.inf:
        raise ConfigError(f"beam_search: normalize is a power, 0 or more, not {normalize!r}")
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
