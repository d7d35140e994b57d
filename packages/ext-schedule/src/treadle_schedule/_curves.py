"""The kinds of schedule that are pure functions of position."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from treadle import Duration, Trainer
from treadle_schedule._positions import reached

#: These lead from `start` to `end`, and arrive at `over`.
SPANNING = ("linear", "cosine", "polynomial")
#: These begin where the warm-up ends. The others count from the run's beginning.
SMOOTH = (*SPANNING, "exponential", "inverse")


@dataclass(frozen=True)
class Curve:
    kind: str
    end: float | None = None
    over: Duration | None = None
    every: Duration | None = None
    factor: float = 1.0
    power: float = 1.0
    milestones: Sequence[Duration] = ()

    def value(self, trainer: Trainer, start: float, origin: Fraction) -> float:
        """`origin` is where a smooth curve begins, in the unit of `over` or `every`."""
        if self.over:
            amount, unit = self.over
            done = float(trainer.progress(unit) - origin) / float(amount - origin)
            done = min(max(done, 0.0), 1.0)
            cosine = self.kind == "cosine"
            left = (1 + math.cos(math.pi * done)) / 2 if cosine else (1 - done) ** self.power
            return start * left + (self.end or 0.0) * (1 - left)
        if self.every is None:
            return self.scaled(start, sum(reached(trainer, point) for point in self.milestones))
        periods = max((trainer.progress(self.every.unit) - origin) / self.every.amount, Fraction())
        if self.kind == "inverse":
            return self._bounded(start, start * math.pow(1 + periods, -self.power))
        return self.scaled(start, periods // 1 if self.kind == "step" else float(periods))

    def scaled(self, start: float, times: float) -> float:
        try:
            return self._bounded(start, start * math.pow(self.factor, times))
        except OverflowError:  # a growing value may have been at `end` for long
            return self._bounded(start, start * math.inf)

    def _bounded(self, start: float, value: float) -> float:
        if self.end is None:
            return value
        low, high = sorted((start, self.end))
        return min(max(value, low), high)
