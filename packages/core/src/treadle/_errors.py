"""Errors, warnings and notices that are meant for the user."""

import difflib
import logging
import warnings
from collections.abc import Iterable

logger = logging.getLogger("treadle")


class TreadleError(Exception):
    """Training cannot go on. The command line shows the message alone and exits with 1."""


class ConfigError(TreadleError, ValueError):
    """Something was set up wrongly. The command line shows the message alone and exits with 2."""

    @classmethod
    def unknown(cls, kind: str, name: object, known: Iterable[str]) -> "ConfigError":
        """The error for a name that isn't among `known`, with the nearest one and the rest."""
        names = sorted(set(known))
        nearest = difflib.get_close_matches(str(name)[:200].lower(), names, n=1)
        guess = f" Did you mean {nearest[0]!r}?" if nearest else ""
        listed = ", ".join(names[:40]) + (f" and {len(names) - 40} more" if names[40:] else "")
        there = f"Choose from: {listed}." if names else "There are none."
        return cls(f"unknown {kind} {name!r}.{guess} {there}")


class TreadleWarning(UserWarning):
    """The run goes on, but not quite as was asked."""


def warn(message: str) -> None:
    warnings.warn(message, TreadleWarning, stacklevel=2)


def printable(text: object) -> str:
    """`text` on one line, with everything that a terminal would obey written as an escape."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))
