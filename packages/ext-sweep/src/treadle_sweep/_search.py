"""Optuna's choice of the next trial."""

from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from treadle_sweep._plan import Plan, Range, Values

#: Trials drawn at random, before the sampler has anything to learn from.
RANDOM = 10
_GUIDED_TRIES, _TRIES = 10, 500


def _distribution(space: list[str] | Range) -> Any:
    if isinstance(space, list):
        return CategoricalDistribution(space)
    if space.whole:
        return IntDistribution(int(space.low), int(space.high), space.log, int(space.step or 1))
    return FloatDistribution(space.low, space.high, space.log, space.step)


class Search:
    def __init__(self, plan: Plan) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._vary = plan.vary
        self._space = {key: _distribution(each) for key, each in plan.vary.items()}
        self._study = optuna.create_study(direction="minimize")

    def _trial(self, values: Values, cost: float) -> optuna.trial.FrozenTrial:
        params = {
            key: text if isinstance(self._vary[key], list) else float(text)
            for key, text in values.items()
        }
        return optuna.trial.create_trial(params=params, distributions=self._space, value=cost)

    def holds(self, values: Values) -> bool:
        try:
            return values.keys() == self._vary.keys() and bool(self._trial(values, 0))
        except ValueError:
            return False

    def tell(self, values: Values, cost: float) -> None:
        self._study.add_trial(self._trial(values, cost))

    def ask(self, taken: Sequence[Values]) -> Values | None:
        """New values, if any can be found. They depend only on `taken` and on what was told."""
        samplers, seed = optuna.samplers, len(taken)
        self._study.sampler = samplers.TPESampler(seed=seed, n_startup_trials=1)
        for attempt in range(_TRIES):
            if attempt == (_GUIDED_TRIES if seed >= RANDOM else 0):
                self._study.sampler = samplers.RandomSampler(seed=seed)
            trial = self._study.ask(self._space)
            self._study.tell(trial, state=optuna.trial.TrialState.FAIL)  # which samplers ignore
            values = {key: self._written(key, value) for key, value in trial.params.items()}
            if values not in taken:
                return values
        return None

    def _written(self, key: str, value: Any) -> str:
        if isinstance(space := self._vary[key], list) or space.whole:
            return str(value)
        rounded = float(f"{value:.{12 if space.step else 6}g}")
        return str(rounded if space.low <= rounded <= space.high else value)
