"""What a user declares: the types of values, and the ops between them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NewType, TypeAlias

import numpy as np
from numpy.typing import NDArray

from treadle import ConfigError, TreadleError

Array: TypeAlias = NDArray[Any]

# Opaque to users. `_record.py` says what it is made of.
Handle = NewType("Handle", object)
"""An opaque reference to a value that a `Weaver` has recorded. Pass it to the weaver's methods."""


class LoomError(TreadleError, ValueError):
    """Raised when a call, a schedule or an op's result does not match the loom's declarations.

    Example:
        >>> number = TypeShape("float64", ())
        >>> loom = Loom({"add": LoomOp(lambda a, b: a + b, [number, number], [number])})
        >>> weaver = loom.weaver()
        >>> try:
        ...     weaver.add(weaver.constant(1.0))
        ... except LoomError as error:
        ...     print(error)
        op 'add' takes 2 arguments (float64 (), float64 ()), but got 1
    """


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    return str(ConfigError.unknown(kind, name, known))


def by_name(what: str, given: Any, error: type[TreadleError] = LoomError) -> Mapping[str, Any]:
    """An argument that is a dict, or None for an empty one."""
    if given is not None and not isinstance(given, Mapping):
        raise error(f"{what} must be a dict by name, not a {type(given).__name__}")
    return given or {}


def is_whole(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def dtype_name(dtype: Any) -> str:
    """One spelling for NumPy's dtypes, PyTorch's, and their names."""
    if isinstance(dtype, str) or type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
        if dtype == "bfloat16":  # which NumPy lacks
            return "bfloat16"
    try:
        known = None if dtype is None else np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        known = None
    if known is None or known.kind not in "biufc":
        raise ConfigError(f'a dtype must be numeric, such as "float32" or "int64", not {dtype!r}')
    return str(known.name)


@dataclass(frozen=True, order=True, init=False)
class TypeShape:
    """The type of one value in a loom. It is immutable, and its arguments are its attributes.

    Args:
        dtype: A NumPy or PyTorch dtype, or its name.
        shape: The shape, without the batch axis.
        tag: An optional name. Types with different tags cannot be used in place of each other.

    Example:
        >>> print(TypeShape(np.float32, (128,), "state"))
        float32 (128,) tagged 'state'
    """

    dtype: str
    shape: tuple[int, ...]
    tag: str

    def __init__(self, dtype: Any, shape: Sequence[int], tag: str = "") -> None:
        if not isinstance(shape, tuple | list) or not all(is_whole(n) and n >= 0 for n in shape):
            raise ConfigError(
                f"a shape must be a tuple of sizes without the batch axis, such as (128,), "
                f"not {shape!r}"
            )
        if not isinstance(tag, str):
            raise ConfigError(f"a tag must be a string, not {tag!r}")
        vars(self).update(dtype=dtype_name(dtype), shape=tuple(map(int, shape)), tag=tag)

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}" + (f" tagged {self.tag!r}" if self.tag else "")


@dataclass(frozen=True)
class LoomOp:
    """An operation that a loom can batch. It is immutable, and its arguments are its attributes.

    Args:
        function: A function or module. It gets one batched array for each input, and returns a
            batched array, or a tuple with one for each output. Each row of a result must depend
            only on the same row of the arguments.
        inputs: The type of one row of each argument.
        outputs: The type of one row of each result.

    Example:
        >>> state = TypeShape("float32", (128,))
        >>> add = LoomOp(lambda left, right: left + right, [state, state], [state])
    """

    function: Callable[..., Any]
    inputs: Sequence[TypeShape]
    outputs: Sequence[TypeShape]

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise ConfigError(
                f"a LoomOp's first argument must be a function, not {self.function!r}"
            )
        for name in ("inputs", "outputs"):
            types = getattr(self, name)
            listed = isinstance(types, list | tuple) and len(types) > 0
            if not listed or not all(isinstance(each, TypeShape) for each in types):
                raise ConfigError(
                    f"a LoomOp's {name} must be a list of one or more TypeShapes, not {types!r}"
                )
            vars(self)[name] = tuple(types)
