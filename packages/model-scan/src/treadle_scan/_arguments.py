"""The arguments of a scan, and the checks on them and on what a step returns, for any engine."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from treadle import ConfigError

from ._trees import leaves


class Arguments(NamedTuple):
    step: Callable[[Any, Any], tuple[Any, Any]]
    carry: Any
    xs: Any
    length: int | None
    reverse: bool
    until: Callable[[Any], Any] | None
    truncate_gradient: int | None


class Scan:
    """One loop for `scan_all` or `explain_all`.

    Args:
        step: As in `scan`.
        carry: As in `scan`.
        xs: As in `scan`.
        length: As in `scan`.
        reverse: As in `scan`.
        until: As in `scan`.
        truncate_gradient: As in `scan`.

    Example:
        >>> doubling = Scan(lambda n, _: (2 * n, n), 1, None, length=4)
        >>> scan_all(doubling)[0][1].data.tolist()
        [1, 2, 4, 8]
    """

    __slots__ = ("_arguments",)

    def __init__(
        self,
        step: Callable[[Any, Any], tuple[Any, Any]],
        carry: Any,
        xs: Any,
        *,
        length: int | None = None,
        reverse: bool = False,
        until: Callable[[Any], Any] | None = None,
        truncate_gradient: int | None = None,
    ) -> None:
        for name, value in (("length", length), ("truncate_gradient", truncate_gradient)):
            if value is not None and (
                isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 0
            ):
                raise ConfigError(f"scan: {name} is a number of steps, 0 or more, not {value!r}")
        for name, function in (("step", step), ("until", until or step)):
            if not callable(function):
                raise ConfigError(f"scan: {name} must be a function, not {function!r}")
        self._arguments = Arguments(
            step, carry, xs, length, bool(reverse), until, truncate_gradient
        )


def arguments_of(scan: Scan) -> Arguments:
    return scan._arguments  # noqa: SLF001


def length_of(xs: Mapping[str, Any], length: int | None, error: type[Exception]) -> int:
    lengths = {} if length is None else {"length": int(length)}
    for path, x in xs.items():
        if not x.ndim:
            raise error(
                f"scan: {path} is a single number, but needs time as its first axis. Lists count "
                "as nesting, so make a list of steps into an array"
            )
        lengths[path] = len(x)
    if not lengths:
        raise ConfigError("scan: with no xs, give the number of steps as length=")
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{path} has {n}" for path, n in lengths.items())
        raise error(
            f"scan: the sequences must have one length along their first axis, but {listed}; "
            "cut them, or pad them and pass a mask"
        )
    return next(iter(lengths.values()))


def next_carry(returned: Any, paths: Collection[str]) -> dict[str, Any]:
    """The leaves of the carry in what a step returned, which was given leaves at `paths`."""
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise ConfigError(
            f"scan: the step must return (carry, y), but returned {described(returned)}; "
            "if there is no y, return (carry, None)"
        )
    carry = leaves(returned[0], "carry")
    if carry.keys() != set(paths):
        raise ConfigError(
            f"scan: the step was given {', '.join(paths) or 'no carry'}, but returned "
            f"{', '.join(carry) or 'no carry'}; the carry must keep its structure"
        )
    return carry


def changed_carry(path: str, first: Any, new: Any) -> str:
    return (
        f"scan: {path} starts as {first.dtype} {tuple(first.shape)}, but the step returned "
        f"{new.dtype} {tuple(new.shape)}; a carry must keep its shape and dtype. Start with "
        "the shape and dtype that the step returns (write a float as 0.0, not 0)"
    )


def bad_until(stop: Any) -> ConfigError:
    return ConfigError(
        f"scan: until must return one boolean computed from the carry, such as "
        f"`carry.max() > 1`, but returned {described(stop)}"
    )


def described(value: Any) -> str:
    if hasattr(value, "shape") and not isinstance(value, np.generic):
        return f"one array, {value.dtype} {tuple(value.shape)}"
    return (
        f"{len(value)} values" if isinstance(value, tuple | list) else f"a {type(value).__name__}"
    )
