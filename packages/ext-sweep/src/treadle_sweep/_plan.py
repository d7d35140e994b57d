"""A sweep's file, checked."""

import itertools
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from treadle import ConfigError, Duration
from treadle_sweep import _toml
from treadle_sweep._job import Job

#: A value for each varied key, written as TOML.
Values: TypeAlias = dict[str, str]
_KEYS = ("config", "out", "goal", "seeds", "jobs", "trials", "halving", "slurm", "vary")
_RANGE = ("low", "high", "log", "step")
_MAX_RUNS = 10_000


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool = False
    step: float | None = None

    @property
    def whole(self) -> bool:
        return all(type(each) is int for each in (self.low, self.high, self.step or 1))


@dataclass(frozen=True)
class Plan:
    path: Path
    config: Path
    settings: dict[str, Any]  # the config's
    out: Path
    way: str  # "min" or "max"
    goal: str
    seeds: list[int]
    jobs: int
    trials: int | None  # None for the whole grid
    halving: list[str]
    slurm: dict[str, Any] | None
    vary: dict[str, list[str] | Range]

    @property
    def home(self) -> Path:
        """Where the runs work, so that a varied path is relative to the file that names it."""
        return self.path.absolute().parent

    def grid(self) -> list[Values]:
        lists = [each for each in self.vary.values() if isinstance(each, list)]
        return [dict(zip(self.vary, each, strict=True)) for each in itertools.product(*lists)]

    def corners(self) -> list[Values]:
        """Two trials that differ in every key."""
        ends = {
            key: each if isinstance(each, list) else [str(each.low), str(each.high)]
            for key, each in self.vary.items()
        }
        return [{key: each[end] for key, each in ends.items()} for end in (0, -1)]

    def sets(self, values: Values, seed: int) -> list[str]:
        """What `--set` is given for one run."""
        key = "experiment.seed" if "seed" in _table(self.settings, "experiment") else "seed"
        return [f"{key}={value}" for key, value in (values | {key: str(seed)}).items()]

    def job(self, name: str, sets: list[str], **more: Any) -> Job:
        folder, config = self.out.resolve() / name, self.config.parent.resolve() / self.config.name
        return Job(str(folder), str(config), _toml.digest(self.settings), sets, **more)

    def mirrors(self) -> dict[str, str]:
        """The `url` of each mirror plugin, below which each run needs a place of its own."""
        plugins = _table(self.settings, "plugins")
        return {
            name: str(table["url"])
            for name in plugins
            if "url" in (table := _table(plugins, name)) and table.get("use", name) == "mirror"
        }


def load(path: Path, out: Path | None) -> Plan:
    table = _toml.read(path, may_extend=False)
    try:
        return _plan(path, table, out)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _plan(path: Path, table: dict[str, Any], out: Path | None) -> Plan:
    for key in table.keys() - set(_KEYS):
        raise ConfigError.unknown("key", key, _KEYS)
    for name in ("vary", "slurm"):
        _expect(isinstance(table.get(name, {}), dict), name, f"a table, [{name}]", table.get(name))
        for key in table.get(name, {}).keys() & set(_KEYS):
            raise ConfigError(f"{name}.{key}: {key} cannot be in [{name}]; move it to the top")
    goal = table.get("goal")
    way, key = next(iter(goal.items())) if isinstance(goal, dict) and len(goal) == 1 else ("", "")
    wanted = '{ max = "KEY" } or { min = "KEY" }, with a key of the log'
    _expect(way in ("min", "max") and isinstance(key, str), "goal", wanted, goal)
    vary = _vary(table.get("vary", {}))
    config = _path(path, "config", table.get("config"))
    settings = _toml.read(config, may_extend=True)
    own_seed = settings.get("seed", _table(settings, "experiment").get("seed", 0))
    seeds = table.get("seeds", [own_seed])
    fine = isinstance(seeds, list) and all(type(s) is int and 0 <= s < 2**32 for s in seeds)
    wanted = "a list of different whole numbers, such as [0, 1, 2]"
    _expect(fine and 0 < len(seeds) == len(set(seeds)), "seeds", wanted, seeds)
    for name in ("jobs", "trials"):
        count = table.get(name, 1)
        _expect(type(count) is int and count > 0, name, "a whole number, 1 or more", count)

    size = math.prod(len(each) if isinstance(each, list) else math.inf for each in vary.values())
    if (count := min(table.get("trials", math.inf), size)) == math.inf:
        raise ConfigError("trials is missing: a range needs it. Add a line such as trials = 40")
    if count * len(seeds) > _MAX_RUNS:
        raise ConfigError(f"a sweep has at most {_MAX_RUNS:,} runs: set trials, or lower it")
    return Plan(
        path=path,
        config=config,
        settings=settings,
        out=out or _path(path, "out", table.get("out", "sweep")),
        way=way,
        goal=key,
        seeds=seeds,
        jobs=table.get("jobs", 1),
        trials=int(count) if count < size else None,
        halving=_halving(table.get("halving", [])),
        slurm=_slurm(table["slurm"]) if "slurm" in table else None,
        vary=vary,
    )


def _expect(fine: object, key: str, wanted: str, value: Any) -> None:
    if not fine:
        if value is None:
            raise ConfigError(f"{key} is missing: give {wanted}")
        raise ConfigError(f"{key}: expected {wanted}, not {_toml.spelt(value)[:200]}")


def _table(table: dict[str, Any], key: str) -> dict[str, Any]:
    return found if isinstance(found := table.get(key), dict) else {}


def _path(file: Path, key: str, written: Any) -> Path:
    fine = isinstance(written, str) and written and not re.search("\0|://", written)
    _expect(fine, key, "a path in quotes", written)
    for name in re.findall(r"(?:\$\{|^\$|/\$)(\w+)", written):
        if not os.environ.get(name):
            raise ConfigError(f"{key}: the environment variable {name!r} is empty or not set")
    return file.parent / os.path.expanduser(os.path.expandvars(str(written)))


def _vary(table: dict[str, Any]) -> dict[str, list[str] | Range]:
    found: dict[str, list[str] | Range] = {}
    for key, value in _dotted(table):
        where, top = f"vary.{key}", key.partition(".")[0]
        if top == "seed" or key == "experiment.seed":
            raise ConfigError(f"{where}: write seeds = [0, 1, 2] at the top instead")
        if top not in ("budget", "experiment", "plugins"):
            raise ConfigError(
                f'{where}: name a whole key of the config, such as "experiment.lr", '
                '"plugins.schedule.warmup" or "budget"'
            )
        if any(f"{a}.".startswith(f"{b}.") for k in found for a, b in ((k, key), (key, k))):
            raise ConfigError(f"{where}: this key is varied twice")
        if isinstance(value, dict):
            found[key] = _range(where, value)
        else:
            wanted = "a list of different values, or a range such as { low = 0.1, high = 0.5 }"
            found[key] = texts = list(map(_toml.spelt, value)) if isinstance(value, list) else []
            _expect(0 < len(texts) == len(set(texts)), where, wanted, value)
    return found


def _dotted(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A dotted key without quotes is nested tables, and means the same."""
    for key, value in table.items():
        if isinstance(value, dict) and any(isinstance(v, dict | list) for v in value.values()):
            yield from _dotted(value, f"{prefix}{key}.")
        elif isinstance(value, dict) and value and not prefix and key in ("experiment", "plugins"):
            yield from _dotted(value, f"{key}.")
        else:
            yield prefix + key, value


def _range(where: str, table: dict[str, Any]) -> Range:
    for key in table.keys() - set(_RANGE):
        raise ConfigError(f"{where}: {ConfigError.unknown('key of a range', key, _RANGE)}")
    given: Any = {"log": False, "step": 1} | table
    low, high, log, step = map(given.get, _RANGE)
    for key, number in (("low", low), ("high", high), ("step", step)):
        fine = type(number) in (int, float) and abs(number) < 1e300
        _expect(fine, f"{where}.{key}", "a number", number)
    _expect(isinstance(log, bool), f"{where}.log", "true or false", log)
    _expect(low < high, where, "low to be less than high", table)
    _expect(not log or (low > 0 and "step" not in table), where, "low > 0, and no step", table)
    if "step" in table:
        steps = (high - low) / step if step > 0 else 0
        fine = 0.5 < steps < 1e15 and math.isclose(steps, round(steps))
        _expect(fine, where, "a step that leads from low to high", table)
    return Range(**table)


def _halving(written: Any) -> list[str]:
    wanted = 'an increasing list in one unit, such as ["2 epochs", "6 epochs"]'
    _expect(isinstance(written, list), "halving", wanted, written)
    try:
        points = [Duration.parse(each) for each in written]
    except ConfigError as error:
        raise ConfigError(f"halving: {error}") from None
    rising = all(a.unit == b.unit and a.amount < b.amount for a, b in itertools.pairwise(points))
    _expect(rising, "halving", wanted, written)
    return list(map(str, points))


def _slurm(table: dict[str, Any]) -> dict[str, Any]:
    options = {key.lstrip("-").replace("-", "_"): value for key, value in table.items()}
    for key, value in options.items():
        # Each becomes a line of a script.
        fine = re.fullmatch(r"\w+", key) and isinstance(value, str | int)
        wanted = 'an option of sbatch, such as time = "2:00:00"'
        _expect(fine and str(value).isprintable(), f"slurm.{key}", wanted, value)
        several = key.startswith(("nodes", "ntasks")) and str(value) != "1"
        if several or key in ("array", "chdir", "wrap"):
            raise ConfigError(f"slurm.{key}: each run is one task, which the sweep starts itself")
    return {key: value for key, value in options.items() if value is not False}
