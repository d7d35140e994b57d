"""Points of a run, written in one unit and needed in another."""

import math
from fractions import Fraction
from typing import TypeAlias

from treadle import ConfigError, Duration, Trainer

Written: TypeAlias = str | tuple[float, str] | Duration


def parse(option: str, written: Written) -> Duration:
    try:
        return Duration.parse(written)
    except ConfigError as error:
        raise ConfigError(f"{option}: {error}") from None


def reached(trainer: Trainer, point: Duration) -> bool:
    return trainer.progress(point.unit) >= point.amount


def epoch_length(trainer: Trainer, what: str) -> int:
    if trainer.epoch_length is None:
        raise ConfigError(
            f"{what} cannot be counted, as the data has no length: write it in iterations, or "
            "give the Trainer an epoch_length"
        )
    return trainer.epoch_length


def check_countable(trainer: Trainer, point: Duration) -> None:
    if point.unit == "epoch" and point.amount.denominator != 1:
        epoch_length(trainer, str(point))


def convert(trainer: Trainer, point: Duration, unit: str) -> Fraction:
    """An epoch's position in iterations or the reverse: where the run is once it has reached it."""
    if point.unit == unit:
        return point.amount
    length = epoch_length(trainer, f"a curve in {unit}s after a warm-up of {point}")
    stride = trainer.updater.batches_per_step
    steps = math.ceil(Fraction(length, stride))  # an epoch's last step may be short
    if unit == "epoch":
        epochs, rest = divmod(point.amount, steps)
        return epochs + rest * stride / length
    epochs, rest = divmod(point.amount, 1)
    return Fraction(epochs * steps + math.ceil(rest * length / stride))
