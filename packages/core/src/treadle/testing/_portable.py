"""The tiny run on arrays that can do only what NumPy's, PyTorch's and JAX's all can."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import treadle
from treadle._engine.engines import Engine, engines
from treadle.testing._tiny import TinyUpdater

_ARITHMETIC = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and",
    "or",
    "xor",
)
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_METHODS = (
    *(
        "sum",
        "mean",
        "std",
        "var",
        "prod",
        "min",
        "max",
        "argmin",
        "argmax",
        "argsort",
        "any",
        "all",
    ),
    *("cumsum", "cumprod", "clip", "round", "conj", "dot", "take", "trace", "diagonal", "nonzero"),
    *("reshape", "flatten", "ravel", "squeeze", "swapaxes", "transpose", "item", "tolist"),
    *("__neg__", "__pos__", "__abs__", "__invert__", "__getitem__", "__len__", "__format__"),
    *("__bool__", "__float__", "__int__", "__index__"),
)
_ATTRIBUTES = ("shape", "ndim", "T", "real", "imag", "itemsize", "nbytes", "device")


@dataclass(frozen=True)
class PortableType:
    """PyTorch's dtypes are not NumPy's."""

    _name: str
    itemsize: int

    def __str__(self) -> str:
        return self._name


class PortableArray:
    """Like a tensor, it has no `copy` or `astype`. Like JAX's arrays, it has no item assignment."""

    __array_priority__ = 1000  # so that `ndarray * self` comes here, as it does to a tensor
    __hash__ = object.__hash__

    def __init__(self, value: Any) -> None:
        self._value: NDArray[Any] = np.asarray(value)

    @property
    def dtype(self) -> PortableType:
        return PortableType(self._value.dtype.name, self._value.itemsize)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return (np.array if copy else np.asarray)(self._value, dtype)  # NumPy 1 has no copy=None

    def __iter__(self) -> Iterator[Any]:
        return map(PortableArray, self._value)

    def __repr__(self) -> str:
        return f"PortableArray({self._value})"


def _bare(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_bare, value))
    return np.asarray(value) if isinstance(value, PortableArray) else value


def _wrapped(value: Any) -> Any:
    return PortableArray(value) if isinstance(value, np.ndarray | np.generic) else value


def _method(name: str) -> Callable[..., Any]:
    def method(self: PortableArray, *args: Any, **options: Any) -> Any:
        if "out" in options:  # which is how np.mean(x) and the like call it
            raise TypeError(f"np.{name} cannot take a PyTorch tensor: use treadle.arrays.reduce")
        if name.startswith("__r") and isinstance(args[0], np.ndarray) and args[0].ndim:
            raise TypeError("a NumPy array cannot go before a tensor: use treadle.arrays.like")
        return _wrapped(getattr(np.asarray(self), name)(*_bare(args), **options))

    return method


def _attribute(name: str) -> property:
    return property(lambda self: _wrapped(getattr(np.asarray(self), name)))


for _name in (
    *_METHODS,
    *(f"__{name}__" for name in _COMPARISONS),
    *(f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r", "i")),
):
    setattr(PortableArray, _name, _method(_name))
for _name in _ATTRIBUTES:
    setattr(PortableArray, _name, _attribute(_name))


class _PortableEngine(Engine):
    array_types = (PortableArray,)

    def copy(self, value: Any) -> Any:
        return PortableArray(np.array(value))

    def like(self, value: Any, template: Any) -> Any:
        return PortableArray(super().like(value, template))

    def reduce(self, value: Any, how: str) -> Any:
        return PortableArray(super().reduce(value, how))

    def stack(self, values: Sequence[Any]) -> Any:
        return PortableArray([np.asarray(value) for value in values])

    def from_bits(self, array: NDArray[Any], dtype: str) -> Any:
        return PortableArray(array)


@contextmanager
def portable_engine() -> Iterator[None]:
    engines()["portable"] = _PortableEngine()
    try:
        yield
    finally:
        engines().pop("portable", None)


class PortableUpdater(TinyUpdater):
    def _forward(self, batch: Any) -> tuple[Any, Any, float]:
        def report(values: Mapping[str, Any], *rest: Any) -> None:
            if outer.report:
                outer.report({key: PortableArray(x) for key, x in values.items()}, *rest)

        def tag(value: Any, name: str) -> None:
            if outer.tag:
                outer.tag(PortableArray(value), name)

        with treadle.intercept(report=report, tag=tag) as outer:
            return super()._forward(_bare(tuple(batch)))

    def parameters(self) -> dict[str, Any]:
        return {name: PortableArray(value) for name, value in super().parameters().items()}

    def gradients(self) -> dict[str, Any]:
        return {name: PortableArray(value) for name, value in super().gradients().items()}

    def set_gradients(self, values: Mapping[str, Any]) -> None:
        super().set_gradients({name: _bare(value) for name, value in values.items()})
