"""Noticing that a logged value has stopped improving."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from treadle import Trainer, Trigger


@dataclass
class Tally:
    """What a plateau has seen so far."""

    best: float = math.inf  # negated for max, so that lower is always better
    waited: int = 0
    resting: int = 0
    drops: int = 0


@dataclass(frozen=True)
class Plateau:
    direction: str
    key: str
    patience: int
    threshold: float
    cooldown: int

    def check_key(self, trainer: Trainer) -> None:
        """A trigger knows when a key is misspelt, or is no number, and raises the error."""
        Trigger({self.direction: self.key})(trainer)

    def count(self, tally: Tally, row: Mapping[str, Any]) -> bool:
        """Add a row that has the key to `tally`, and return whether it brought a drop."""
        score = row[self.key] if self.direction == "min" else -row[self.key]
        margin = self.threshold * abs(tally.best) if math.isfinite(tally.best) else 0
        if score < tally.best - margin:  # never true of NaN
            tally.best, tally.waited = score, 0
        else:
            tally.waited += 1
        if tally.resting:
            tally.resting, tally.waited = tally.resting - 1, 0
        if tally.waited < self.patience:
            return False
        tally.waited, tally.resting, tally.drops = 0, self.cooldown, tally.drops + 1
        return True
