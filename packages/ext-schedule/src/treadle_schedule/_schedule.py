"""The `schedule` plugin."""

import dataclasses
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any, Literal, Self, TypeAlias

from treadle import (
    ConfigError,
    Duration,
    Trainer,
    TreadleError,
    TreadleWarning,
    arrays,
    hookimpl,
    printable,
)
from treadle_schedule import _kinds, _positions
from treadle_schedule._curves import SMOOTH, SPANNING, Curve
from treadle_schedule._plateau import Plateau, Tally
from treadle_schedule._positions import Written

_logger = logging.getLogger("treadle")

Kind: TypeAlias = Literal[
    "constant",
    "linear",
    "cosine",
    "polynomial",
    "exponential",
    "inverse",
    "step",
    "milestones",
    "plateau",
]


class Schedule:
    """Set the learning rate, or another hyperparameter, before each step.

    Points and periods are written like budgets: `"500 iterations"`, `"2.5 epochs"`, `"2 hours"`. An
    option that the chosen kind does not use is an error.

    Args:
        kind: The shape of the curve, or a function that takes the trainer and returns the value.
        hyperparameter: What to set. With several optimizers, write `"NAME/lr"`.
        start: The value after any warm-up. By default, the optimizer's own value.
        end: The final value of `linear`, `cosine` and `polynomial`, by default 0. For the other
            kinds that change the value, an optional limit.
        over: When `linear`, `cosine` and `polynomial` reach `end`. By default, the run's budget.
        every: The period of `exponential` (by default `"1 epoch"`), `inverse` and `step`.
        factor: What the value is multiplied by. `exponential` requires it. For `step`, `milestones`
            and `plateau`, it is 0.1 by default.
        milestones: The points at which the kind `milestones` multiplies by `factor`.
        power: The exponent. `polynomial` requires it. For `inverse`, it is 1 by default.
        warmup: How long the value first rises in a straight line. It works with every kind.
        warmup_from: The value at which the warm-up begins, by default 0.
        min: For `plateau`: a log key that should fall, such as `"validation/main/loss"`.
        max: For `plateau`: a log key that should rise. Give either `min` or `max`.
        patience: For `plateau`: multiply by `factor` once this many rows with the key have brought
            no new best. By default, 10.
        threshold: For `plateau`: a new best must beat the old one by this fraction of its size. By
            default, 1e-4.
        cooldown: For `plateau`: how many rows after a drop are not counted. By default, 0.

    Example:
        >>> schedule = Schedule("step", start=0.04, every="1 epoch", factor=0.5)
        >>> trainer = tiny_trainer("3 epochs", plugins=[schedule])
        >>> trainer.run()
        >>> trainer.updater.hyperparameters()["lr"]
        0.01
    """

    observer = False
    replicated = True

    def __init__(
        self,
        kind: Kind | Callable[[Trainer], float],
        hyperparameter: str = "lr",
        *,
        start: float | None = None,
        end: float | None = None,
        over: Written | None = None,
        every: Written | None = None,
        factor: float | None = None,
        milestones: Sequence[Written] | None = None,
        power: float | None = None,
        warmup: Written | None = None,
        warmup_from: float | None = None,
        min: str | None = None,
        max: str | None = None,
        patience: int | None = None,
        threshold: float | None = None,
        cooldown: int | None = None,
    ) -> None:
        options = _kinds.settled(
            kind,
            {"start": start, "end": end, "over": over, "every": every, "factor": factor}
            | {"milestones": milestones, "power": power}
            | {"warmup": warmup, "warmup_from": warmup_from, "min": min, "max": max}
            | {"patience": patience, "threshold": threshold, "cooldown": cooldown},
        )
        self._hyperparameter = hyperparameter
        self._function = kind if callable(kind) else None
        self._given_start: float | None = options.pop("start", None)
        self._warmup: Duration | None = options.pop("warmup")
        self._warmup_from: float = options.pop("warmup_from")
        self._plateau = None
        if kind == "plateau":
            low, high = options.pop("min"), options.pop("max")
            rules = [options.pop(name) for name in ("patience", "threshold", "cooldown")]
            self._plateau = Plateau("max" if low is None else "min", low or high, *rules)
        self._written = self._curve = Curve("constant" if callable(kind) else kind, **options)
        self._origin = Fraction()
        self._start = self._given_start
        self._built: float | None = None  # the optimizer's value before any resume
        self._tally = Tally()

    @hookimpl
    def setup(self, trainer: Trainer) -> None:
        trainer.require("hyperparameters", "set_hyperparameter")
        name = self._hyperparameter
        for other_name, other in trainer.plugins.items():
            if isinstance(other, Schedule) and other is not self and self._competes_with(other):
                raise ConfigError(
                    f"the plugins {trainer.name_of(self)!r} and {other_name!r} both drive "
                    f"{name!r}: remove one. To combine curves, use warmup, or a function as kind."
                )
        # This changes nothing, but an engine refuses it now if a scheduler of its own is there.
        trainer.updater.set_hyperparameter(name, self._current(trainer))
        self._curve = self._written
        if self._curve.kind in SPANNING and self._curve.over is None:
            if trainer.budget is None:
                raise ConfigError(
                    f"a {self._curve.kind} schedule must know where it ends: give the run a "
                    'budget, or the schedule over = "20 epochs"'
                )
            self._curve = dataclasses.replace(self._curve, over=trainer.budget)
        span, warmup = self._span(), self._warmup
        if span and warmup and (span.unit == "second") != (warmup.unit == "second"):
            raise ConfigError(
                f"the curve is measured by {span} and begins after a warm-up of {warmup}, but "
                "time cannot be turned into steps: write both as times, or neither"
            )
        # For `treadle check`, as far as it goes: a rank doesn't know the epoch's length yet.
        if span and warmup and (span.unit == warmup.unit or trainer.epoch_length):
            self._begin_after(trainer, warmup, span)
        self._built = self._current(trainer) if self._start is None else None
        self._check_end(self._current(trainer) if self._start is None else self._start)

    @hookimpl
    def before_training(self, trainer: Trainer) -> None:
        curve, span, warmup = self._curve, self._span(), self._warmup
        for point in (curve.over, curve.every, *curve.milestones):
            if point:
                _positions.check_countable(trainer, point)
        if warmup and warmup.unit == "epoch":
            _positions.epoch_length(trainer, f"a warm-up of {warmup}")
        if warmup and span:
            self._begin_after(trainer, warmup, span)
        if self._start is None:
            self._start = self._built = self._current(trainer)
        self._check_end(self._start)
        if self._built not in (None, self._start) and trainer.world.rank == 0:
            warnings.warn(
                f"the optimizer's {self._hyperparameter!r} is built as {self._built:g}, but the "
                f"schedule continues from its saved start, {self._start:g}: to change that, set "
                f"start = {self._built:g}",
                TreadleWarning,
                stacklevel=2,
            )

    @hookimpl
    def before_step(self, trainer: Trainer) -> None:
        value = self._value(trainer)
        if self._warmup and (done := trainer.progress(self._warmup.unit)) < self._warmup.amount:
            value = self._warmup_from + (value - self._warmup_from) * (done / self._warmup.amount)
        trainer.updater.set_hyperparameter(self._hyperparameter, value)

    @hookimpl
    def on_log(self, trainer: Trainer, row: Mapping[str, Any]) -> None:
        if (plateau := self._plateau) is None:
            return
        plateau.check_key(trainer)
        if plateau.key in row and (not self._warmup or _positions.reached(trainer, self._warmup)):
            before = self._value(trainer)
            changed = plateau.count(self._tally, row) and self._value(trainer) != before
            if changed and trainer.world.rank == 0:
                _logger.info(
                    "%s has stopped improving: %s goes from %.3g to %.3g after iteration %d",
                    *map(printable, (plateau.key, self._hyperparameter)),
                    *(before, self._value(trainer), trainer.iteration),
                )

    def _competes_with(self, other: Self) -> bool:
        return self._hyperparameter == other._hyperparameter

    def state_dict(self) -> dict[str, Any]:
        """Return the starting value and the plateau's counts, for a checkpoint."""
        return {
            "hyperparameter": self._hyperparameter,
            "start": self._start,
            "watched": self._watched(),
            "plateau": dataclasses.asdict(self._tally),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the plugin on a resume. Options that you have edited since take priority.

        Args:
            state: What `state_dict` returned.
        """
        # The options may have been edited since, and then the config wins.
        if state["hyperparameter"] != self._hyperparameter:
            return
        if self._given_start is None:
            self._start = state["start"]
        self._tally = Tally(**state["plateau"])
        if state["watched"] != self._watched():
            self._tally = Tally(drops=self._tally.drops)

    def _watched(self) -> str | None:
        return f"{self._plateau.direction} {self._plateau.key}" if self._plateau else None

    def _span(self) -> Duration | None:
        """What measures a curve that begins where the warm-up ends."""
        return (self._curve.over or self._curve.every) if self._curve.kind in SMOOTH else None

    def _begin_after(self, trainer: Trainer, warmup: Duration, span: Duration) -> None:
        self._origin = _positions.convert(trainer, warmup, span.unit)
        if self._curve.over and self._origin >= span.amount:
            raise ConfigError(
                f"the warm-up of {warmup} leaves nothing of the {span} that the schedule spans: "
                "shorten warmup, or make over longer"
            )

    def _check_end(self, start: float) -> None:
        curve = self._curve
        if curve.end is not None and curve.kind not in SPANNING:
            shrinks = curve.kind == "inverse" or curve.factor < 1
            if abs(curve.end) > abs(start) if shrinks else abs(curve.end) < abs(start):
                raise ConfigError(
                    f"{self._hyperparameter!r} {'shrinks' if shrinks else 'grows'} from "
                    f"{start}, so it never reaches end = {curve.end}: change start or end"
                )

    def _current(self, trainer: Trainer) -> float:
        name, known = self._hyperparameter, trainer.updater.hyperparameters()
        if name not in known:
            raise ConfigError.unknown("hyperparameter", name, known)
        if not _kinds.is_number(value := _plain(known[name])):
            raise ConfigError(f"only a finite number can be scheduled, and {name!r} is {value!r}")
        return float(value)

    def _value(self, trainer: Trainer) -> float:
        assert self._start is not None
        if self._function:
            value = _plain(self._function(trainer))
        elif self._plateau:
            value = self._curve.scaled(self._start, self._tally.drops)
        else:
            value = self._curve.value(trainer, self._start, self._origin)
        if not _kinds.is_number(value):
            raise TreadleError(
                f"the schedule gives {value!r} for {self._hyperparameter!r} in iteration "
                f"{trainer.iteration + 1}, and must give a finite number"
            )
        return float(value)


def _plain(value: Any) -> Any:
    return arrays.to_host(value).tolist() if arrays.is_array(value) else value
