"""Lengths of training, as people write them."""

import re
from fractions import Fraction
from numbers import Real
from typing import Any, NamedTuple

from treadle._errors import ConfigError

_SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400}
_UNITS = {"iteration": ("iteration", 1), "step": ("iteration", 1), "epoch": ("epoch", 1)}
_UNITS |= {name: ("second", scale) for name, scale in _SECONDS.items()}
_WRITTEN = re.compile(r"\s*([-+]?[\d_.,/]{1,30}(?:e[-+]?\d{1,2})?)\s*([a-z]+)\s*")


class Duration(NamedTuple):
    """A length of training, such as 3 epochs or 30 minutes.

    Args:
        amount: An exact number above zero.
        unit: "iteration", "epoch" or "second".

    Example:
        >>> Duration.parse("2 minutes")
        Duration(amount=Fraction(120, 1), unit='second')
    """

    amount: Fraction
    unit: str

    @classmethod
    def parse(cls, written: Any) -> "Duration":
        """Read a duration as people write it.

        Args:
            written: Text such as "500 iterations", "0.25 epochs" or "2 hours", or a pair such
                as `(3, "epoch")`.
        """
        if isinstance(written, str) and (match := _WRITTEN.fullmatch(written.lower())):
            number, name = match.groups()
        elif is_pair(written):
            number, name = str(written[0]), written[1].strip().lower()
        else:
            raise ConfigError(
                'expected a number and a unit, such as "500 iterations", "3 epochs" or '
                f'"30 minutes", not {written!r}'
            )
        if name.removesuffix("s") not in _UNITS:
            raise ConfigError.unknown("unit", name, (f"{unit}s" for unit in _UNITS))
        unit, scale = _UNITS[name.removesuffix("s")]
        try:
            amount = Fraction(number) * scale
        except (ValueError, ZeroDivisionError):
            fix = ": a comma is ambiguous, so write 1_000 or 0.5" if "," in number else ""
            raise ConfigError(f"{number!r} in {written!r} is not a number{fix}") from None
        if amount <= 0:
            raise ConfigError(f"an interval must be more than zero, not {written!r}")
        if unit == "iteration" and amount.denominator != 1:
            raise ConfigError(f"iterations are whole numbers, not {written!r}")
        return cls(amount, unit)

    def __str__(self) -> str:
        amount, unit = self
        for name in ("hour", "minute"):
            if unit == "second" and amount % _SECONDS[name] == 0:
                amount, unit = amount / _SECONDS[name], name
        return f"{float(amount):.12g} {unit}{'' if amount == 1 else 's'}"


def is_pair(value: Any) -> bool:
    two = isinstance(value, tuple | list) and len(value) == 2
    return two and isinstance(value[0], Real) and isinstance(value[1], str)
