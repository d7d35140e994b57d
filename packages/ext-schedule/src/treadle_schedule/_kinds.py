"""Which options each kind of schedule takes, and the values that make sense."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from treadle import ConfigError
from treadle_schedule._positions import parse

_NEEDED = object()
_DEFAULTS: dict[str, dict[str, Any]] = {
    "constant": {},
    "linear": {"end": 0.0, "over": None},
    "cosine": {"end": 0.0, "over": None},
    "polynomial": {"end": 0.0, "over": None, "power": _NEEDED},
    "exponential": {"end": None, "every": "1 epoch", "factor": _NEEDED},
    "inverse": {"end": None, "every": _NEEDED, "power": 1.0},
    "step": {"end": None, "every": _NEEDED, "factor": 0.1},
    "milestones": {"end": None, "milestones": _NEEDED, "factor": 0.1},
    "plateau": {"end": None, "min": None, "max": None, "factor": 0.1}
    | {"patience": 10, "threshold": 1e-4, "cooldown": 0},
}
_EXAMPLES = {
    "power": "2",
    "factor": "0.95",
    "every": '"10 epochs"',
    "milestones": '["30 epochs", "60 epochs"]',
}
_Rule = tuple[str, Callable[[Any], bool]]
_FINITE: _Rule = ("a finite number", lambda x: True)
_POSITIVE: _Rule = ("a number above 0", lambda x: x > 0)
_NUMBERS: dict[str, _Rule] = {
    "start": _FINITE,
    "end": _FINITE,
    "warmup_from": _FINITE,
    "factor": _POSITIVE,
    "power": _POSITIVE,
    "threshold": ("a fraction, at least 0 and less than 1", lambda x: 0 <= x < 1),
    "patience": ("a whole number of rows, 1 or more", lambda x: type(x) is int and x >= 1),
    "cooldown": ("a whole number of rows, 0 or more", lambda x: type(x) is int and x >= 0),
}


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def settled(kind: Any, written: Mapping[str, Any]) -> dict[str, Any]:
    """The options of this kind, checked and with their defaults. None stands for not given."""
    if callable(kind):
        name, own = "a callable", {}
    elif isinstance(kind, str) and kind in _DEFAULTS:
        name, own = f"the kind {kind!r}", {"start": None} | _DEFAULTS[kind]
    else:
        raise ConfigError.unknown("kind of schedule", kind, _DEFAULTS)
    options = own | {"warmup": None, "warmup_from": 0.0}
    given = {option: value for option, value in written.items() if value is not None}
    for option in given:
        if option not in options:
            raise ConfigError(f"{name} does not use {option}: it takes {', '.join(options)}")
    if "warmup_from" in given and "warmup" not in given:
        raise ConfigError('warmup_from needs a warm-up, such as warmup = "500 iterations"')
    if kind == "plateau" and ("min" in given) == ("max" in given):
        raise ConfigError('a plateau needs either min or max, such as min = "validation/main/loss"')
    options |= given
    for option, value in options.items():
        if value is _NEEDED:
            raise ConfigError(f"{name} needs {option}, such as {option} = {_EXAMPLES[option]}")
        if value is not None:
            options[option] = _checked(option, value)
    return options


def _checked(option: str, value: Any) -> Any:
    if option in _NUMBERS:
        words, holds = _NUMBERS[option]
        if not (is_number(value) and holds(value)):
            raise ConfigError(f"{option} must be {words}, not {value!r}")
        return value if option in ("patience", "cooldown") else float(value)
    if option == "milestones":
        if isinstance(value, str) or not value:
            raise ConfigError(
                f"milestones must be a list, such as {_EXAMPLES[option]}, not {value!r}"
            )
        return tuple(parse(option, point) for point in value)
    if option in ("min", "max"):
        if not isinstance(value, str):
            raise ConfigError(f'{option} must be a log key, such as "main/loss", not {value!r}')
        return value
    return parse(option, value)
