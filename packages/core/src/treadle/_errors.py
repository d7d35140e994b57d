"""Errors, warnings and notices that are meant for the user."""

import difflib
import logging
import warnings
from collections.abc import Iterable

logger = logging.getLogger("treadle")


class TreadleError(Exception):
    """Training cannot continue. The `treadle` command prints the message and exits with 1.

    Example:
        >>> try:
        ...     tiny_trainer().skip_update()
        ... except TreadleError as error:
        ...     print(error)
        skip_update() can only be called in before_update and transform_gradients
    """


class ConfigError(TreadleError, ValueError):
    """Something is set up wrongly. The `treadle` command prints the message and exits with 2.

    Example:
        >>> print(ConfigError.unknown("optimizer", "adma", ["adam", "sgd"]))
        unknown optimizer 'adma'. Did you mean 'adam'? Choose from: adam, sgd.
    """

    @classmethod
    def unknown(cls, kind: str, name: object, known: Iterable[str]) -> "ConfigError":
        """Make the error for an unknown name. It suggests the nearest name and lists the others.

        Args:
            kind: What the name stands for, such as "option".
            name: The name that was given.
            known: The valid names.
        """
        names = sorted(set(known))
        nearest = difflib.get_close_matches(str(name)[:200].lower(), names, n=1)
        guess = f" Did you mean {nearest[0]!r}?" if nearest else ""
        listed = ", ".join(names[:40]) + (f" and {len(names) - 40} more" if names[40:] else "")
        there = f"Choose from: {listed}." if names else "There are none."
        return cls(f"unknown {kind} {name!r}.{guess} {there}")


class TreadleWarning(UserWarning):
    """The run continues, but not quite as you asked: for example, a resume is not exact.

    Example:
        To turn these warnings into errors:

        >>> import warnings
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", TreadleWarning)
        ...     tiny_trainer().run()
    """


def warn(message: str) -> None:
    warnings.warn(message, TreadleWarning, stacklevel=2)


def printable(text: object) -> str:
    r"""Return text that is safe to print: on one line, with control characters escaped.

    Args:
        text: Any value. It is converted with `str`.

    Example:
        >>> print(printable("two" + chr(10) + "lines"))
        two\nlines
    """
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))
