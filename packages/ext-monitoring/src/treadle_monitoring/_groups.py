"""Runs that differ only by seed, as one."""

import json
import math
import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from treadle_monitoring._curves import Curve
from treadle_monitoring._runs import Run, better_ways, leaves

_SEEDS = ("seed", "experiment.seed")


@dataclass
class Group:
    settings: dict[str, str]  # as JSON, by dotted key
    runs: list[Run] = field(default_factory=list)

    def finals(self, key: str) -> list[float]:
        """Every run's last value, or none: a mean over some of the seeds would mislead."""
        values: list[Any] = [run.last.get(key) for run in self.runs]
        fine = all(isinstance(v, int | float) and abs(v) < 1e300 for v in values)
        return values if fine else []

    @property
    def unfinished(self) -> bool:
        """As far as can be known: a sweep notes each run's end."""
        swept = (run.folder for run in self.runs if _in_sweep(run))
        return any("end" not in _read(folder / "scores.json") for folder in swept)

    def band(self, key: str, place: str) -> tuple[Curve, list[tuple[float, float, float]]] | None:
        """The mean curve, and a deviation below and above it, as far as every run has come."""
        curves = [run.curves.curves.get(key, {}).get(place) for run in self.runs]
        if not all(curves):
            return None
        tracks = [np.array(curve.means()).T for curve in curves if curve]
        xs = max((x for x, _ in tracks), key=len)
        xs = xs[(xs >= max(x[0] for x, _ in tracks)) & (xs <= min(x[-1] for x, _ in tracks))]
        with np.errstate(all="ignore"):
            ys = np.array([np.interp(xs, x, y) for x, y in tracks])
            middle = ys.mean(0)
            spread = ys.std(0, ddof=1) if tracks[1:] else middle * math.nan
            edges = zip(xs, middle - spread, middle + spread, strict=True)
        mean = Curve()
        for x, y in zip(xs.tolist(), middle.tolist(), strict=True):
            mean.add(round(x), y)
        return mean, [(float(x), float(low), float(high)) for x, low, high in edges]


def _in_sweep(run: Run) -> bool:
    return (run.folder / "output.txt").exists() and (run.folder / ".." / "sweep.json").exists()


def _read(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


def _seed_of(run: Run) -> str | None:
    seeds = (value for path, value in leaves(run.settings) if ".".join(path) in _SEEDS)
    return next(map(json.dumps, seeds), None)


def _nameless(key: str, value: Any, run: Run) -> Any:
    """Like `out`, a mirror's url is each run's own."""
    own = key.startswith("plugins.") and str(value).endswith(end := f"/{run.folder.name}")
    return f"{value.removesuffix(end)}/RUN" if own else value


def groups_of(runs: Sequence[Run]) -> list[Group]:
    """A run without a seed stays alone, and so does the repeat of a seed."""
    alike: dict[str, list[Group]] = {}
    for run in runs:
        settings = {
            key: json.dumps(_nameless(key, value, run), ensure_ascii=False)
            for path, value in leaves(run.settings)
            if (key := ".".join(path)) not in (*_SEEDS, "out")
        }
        groups, seed = alike.setdefault(json.dumps(settings, sort_keys=True), []), _seed_of(run)
        free = (g for g in groups if seed and not {None, seed} & set(map(_seed_of, g.runs)))
        if (group := next(free, None)) is None:
            groups.append(group := Group(settings))
        group.runs.append(run)
    return [group for groups in alike.values() for group in groups]


def varied(groups: Sequence[Group]) -> list[str]:
    keys = dict.fromkeys(key for group in groups for key in group.settings)
    return [key for key in keys if len({group.settings.get(key) for group in groups}) > 1]


def sweep_goals(runs: Sequence[Run]) -> dict[str, str]:
    """The "min" or "max" of the goal of each sweep that these runs are part of."""
    homes = dict.fromkeys(run.folder.resolve().parent for run in runs)
    goals = (_read(home / "sweep.json").get("goal") for home in homes)
    return {str(key): way for goal in goals if isinstance(goal, dict) for way, key in goal.items()}


def goal_of(runs: Sequence[Run], keys: Sequence[str], asked: bool) -> tuple[str, str] | None:
    """The key to rank by, and its way: the sweep's, else the first score, held-out if possible."""
    goals = sweep_goals(runs)
    ways = better_ways(runs, keys) | goals
    scores = [key for key in keys if key in ways]
    if not asked:
        scores.sort(key=lambda key: (key not in goals, "/main/" not in key))
    return (scores[0], ways[scores[0]]) if scores else None


def ranked(groups: Sequence[Group], key: str, way: str) -> list[Group]:
    """Best first. Unfinished ones follow, with those that passed most of a sweep's points first."""

    def place(group: Group) -> tuple[float, ...]:
        if not (finals := group.finals(key)):
            return (2,)
        cost = statistics.mean(finals) * (1 if way == "min" else -1)
        if group.unfinished:
            return 1, -min(len(_read(run.folder / "scores.json")) for run in group.runs), cost
        return 0, cost

    return sorted(groups, key=place)
