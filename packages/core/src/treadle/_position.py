"""Where a run stands."""

import math
from fractions import Fraction
from typing import Any

from treadle._durations import Duration
from treadle._errors import ConfigError

_COUNTERS = {"iteration": "iteration", "epoch": "epoch", "second": "elapsed"}


class Position:
    """How far the run has come in each unit, how far it may go, and whose turn it is."""

    def __init__(self) -> None:
        self.iteration = 0
        self.elapsed = self.elapsed_before = 0.0  # seconds, at the last update and the one before
        self.epoch = 0  # whole epochs done
        self.index = 0  # batches done of this epoch
        self.length: int | None = None  # batches an epoch, where that is known
        self.stride = self.coming = 0  # batches in the last step, and in the one under way
        self.turn: int | None = None  # the iteration under way, before and after its update
        self.updated = False  # the weights have this iteration's update, and its row is not done
        self.unsettled = False  # the last step may have ended an epoch, which is not yet known
        self.plugin: str | None = None  # whose hook is running
        self.claims: dict[tuple[str, str], tuple[int | None, str]] = {}
        self.limit(None)

    def limit(self, budget: Duration | None) -> None:
        self.budget = budget
        # `spent` is asked at every step, so it tests a plain number before any fraction.
        self._counter = _COUNTERS[budget.unit] if budget else "iteration"
        self._near = int(budget.amount) if budget else math.inf

    def spent(self) -> bool:
        if getattr(self, self._counter) < self._near or (budget := self.budget) is None:
            return False
        return self.progress(budget.unit) >= budget.amount

    def progress(self, unit: str) -> Fraction:
        if unit not in _COUNTERS:
            raise ConfigError.unknown("unit", unit, _COUNTERS)
        part = Fraction(self.index, self.length) if unit == "epoch" and self.length else 0
        return Fraction(getattr(self, _COUNTERS[unit])) + part

    def length_for(self, duration: Duration) -> int:
        if self.length is None:
            raise ConfigError(
                f"{duration} cannot be counted, as the data has no length: use whole epochs or "
                "iterations, or give the Trainer an epoch_length"
            )
        return self.length

    def claim(self, kind: str, name: str) -> None:
        """The running plugin writes this, so no other may in this turn."""
        if (plugin := self.plugin) is not None:
            turn, other = self.claims.get((kind, name), (None, plugin))
            if turn == self.turn and other != plugin:
                raise ConfigError(
                    f"the plugins {other!r} and {plugin!r} both write the {kind} {name!r} in "
                    f"iteration {turn}: remove one, or make them write different ones"
                )
            self.claims[kind, name] = (self.turn, plugin)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"turn": None, "plugin": None}
