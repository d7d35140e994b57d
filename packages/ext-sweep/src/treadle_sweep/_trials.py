"""A trial: one choice of values, with a run for each seed."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Any

from treadle_sweep._job import Job
from treadle_sweep._plan import Plan, Values


@dataclass
class Trial:
    """How it stands at the last point to which it was sent."""

    plan: Plan
    number: int
    values: Values
    stage: int = 0
    rows: dict[str, dict[str, Any]] = field(default_factory=dict)  # both are by the run's name
    errors: dict[str, str] = field(default_factory=dict)

    def name(self, seed: int) -> str:
        return f"trial-{self.number:03d}-seed-{seed}"

    def send(self, stage: int, until: str) -> list[Job]:
        plan, jobs = self.plan, []
        self.stage, self.rows = stage, {}
        for seed in plan.seeds:
            name, sets = self.name(seed), plan.sets(self.values, seed)
            for plugin, url in plan.mirrors().items():
                sets.append(f"plugins.{plugin}.url={url.rstrip('/')}/{name}")
            jobs.append(plan.job(name, sets, until=until))
        return jobs

    @property
    def scores(self) -> dict[str, float]:
        return {name: float(row[self.plan.goal]) for name, row in self.rows.items()}

    @property
    def ignores_seed(self) -> bool:
        first, *others = list(self.rows.values()) or [{}]
        return self.done and self.ranked and bool(others) and all(row == first for row in others)

    @property
    def done(self) -> bool:
        return len(self.rows) + len(self.errors) == len(self.plan.seeds)

    @property
    def ranked(self) -> bool:
        """A mean over only the seeds that survived would flatter it."""
        return not self.errors and all(map(math.isfinite, self.scores.values()))

    @property
    def mean(self) -> float:
        return statistics.mean(self.scores.values())

    @property
    def cost(self) -> float:
        """Lower is better."""
        return (self.mean if self.plan.way == "min" else -self.mean) if self.ranked else math.inf
