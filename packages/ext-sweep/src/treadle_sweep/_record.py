"""`sweep.json`: which values each trial's number stands for. See docs/formats.md."""

import json
from typing import Any

from treadle import ConfigError
from treadle_sweep import _job, _toml
from treadle_sweep._plan import Plan, Values

_FORMAT = 1


class Record:
    def __init__(self, plan: Plan, allow_changes: bool) -> None:
        self._path = plan.out / "sweep.json"
        old = _job.load(self._path)
        config = {key: text for key, text in _toml.flat(plan.settings) if key != "out"}
        self._now: dict[str, Any] = {"format": _FORMAT, "goal": {plan.way: plan.goal}}
        self._now |= {"halving": plan.halving, "config": config, "vary": repr(plan.vary)}
        begun = any(plan.out.glob("trial-*/log.jsonl"))
        if (begun or old) and (old.get("format") != _FORMAT or self._now.keys() - old.keys()):
            raise ConfigError(
                f"{self._path} is missing, damaged or from a newer Treadle, so the runs beside it "
                "are unknown: choose another out"
            )
        if begun:
            _refuse_changes(plan, old, config, allow_changes)
        #: Whether an earlier start has seen the goal logged, with just these settings.
        self.checked = bool(old.get("checked")) and self._now.items() <= old.items()
        self.trials: list[Values] = old.get("trials", [])
        self._numbers = {_identity(values): n for n, values in enumerate(self.trials)}

    def number(self, values: Values) -> int:
        number = self._numbers.setdefault(_identity(values), len(self.trials))
        if number == len(self.trials):
            self.trials.append(values)
        return number

    def save(self) -> None:
        _job.store(self._path, self._now | {"checked": self.checked, "trials": self.trials})


def _identity(values: Values) -> str:
    return json.dumps(values, sort_keys=True)


def _refuse_changes(plan: Plan, old: dict[str, Any], now: dict[str, str], allowed: bool) -> None:
    if plan.halving != old["halving"][: len(plan.halving)]:
        raise ConfigError(
            f"{plan.path}: halving was {_toml.spelt(old['halving'])}, and runs in {plan.out} may "
            "be past a new point. Change it back, drop points from its end, or choose another out."
        )
    then = old["config"]
    changes = [
        f"{key} was {then.get(key, 'not set')} and is now {now.get(key, 'not set')}"
        for key in then | now
        if then.get(key) != now.get(key)
    ]
    if changes and not allowed:
        raise ConfigError(
            f"{plan.config} has changed since the runs in {plan.out} began: {'; '.join(changes)}. "
            "Change it back, or choose another out. If the change cannot affect a score, use "
            "--allow-changes, which keeps the finished runs as they are."
        )
