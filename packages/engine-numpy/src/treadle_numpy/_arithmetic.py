"""Broadcasting arithmetic and comparisons."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from ._context import ShapeError
from ._tape import (
    SEQUENCES,
    Array,
    Arrays,
    Gradients,
    Operand,
    Operation,
    Variable,
    as_variable,
    check_constants,
    constant,
)


def unbroadcast(grad: Array, shape: tuple[int, ...]) -> Array:
    """Sum a gradient over the axes along which an input of this shape was broadcast."""
    if grad.shape == shape:
        return grad
    extra = grad.ndim - len(shape)
    axes = (*range(extra), *(extra + i for i, size in enumerate(shape) if size == 1))
    return np.add.reduce(grad, axes).reshape(shape)  # type: ignore[no-any-return]


def alike(a: Operand, b: Operand) -> tuple[Variable, Variable]:
    """Both as variables of one dtype: a plain number or array takes a float variable's."""
    if not isinstance(a, Variable):
        if isinstance(b, Variable) or (np.ndim(b) and not np.ndim(a)):
            return alike(b, a)[::-1]
        a = constant(a)
    dtype = a.data.dtype
    if not isinstance(b, Variable):
        if b is None:  # which NumPy would turn into NaN
            raise ShapeError(f"cannot combine {dtype} {a.shape} with None")
        if isinstance(b, SEQUENCES):
            check_constants(b)
        if dtype.kind == "f":
            return a, constant(np.asarray(b, dtype))
        b = constant(np.float32(b) if type(b) is float else b)
    other = b.data.dtype
    if dtype == other or "f" not in (dtype.kind, other.kind):
        return a, b
    if dtype.kind != "f":
        return cast(a, other), b
    if other.kind != "f":
        return a, cast(b, dtype)
    raise ShapeError(
        f"cannot combine {dtype} {a.shape} with {other} {b.shape}; convert one with astype()"
    )


class Cast(Operation):
    def __init__(self, dtype: npt.DTypeLike) -> None:
        self.dtype = np.dtype(dtype)

    def forward(self, inputs: Arrays) -> Arrays:
        return (inputs[0].astype(self.dtype),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        return (grad_outputs[0].astype(inputs[0].dtype),)


class _Binary(Operation):
    """An element-wise function of two inputs; subclasses give each gradient before reduction."""

    _ufunc: Any

    def forward(self, inputs: Arrays) -> Arrays:
        return (self._ufunc(*inputs),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        (a, b), (g,), needs = inputs, grad_outputs, self.needs_grad
        return (
            unbroadcast(self._left(a, b, g), a.shape) if needs[0] else None,
            unbroadcast(self._right(a, b, g), b.shape) if needs[1] else None,
        )

    def _left(self, a: Array, b: Array, g: Array) -> Any:
        return g

    def _right(self, a: Array, b: Array, g: Array) -> Any:
        return self._left(b, a, g)


class Add(_Binary):
    _ufunc = np.add


class Sub(_Binary):
    _ufunc = np.subtract

    def _right(self, a: Array, b: Array, g: Array) -> Any:
        return -g


class Mul(_Binary):
    _ufunc = np.multiply
    _fresh = True

    def _left(self, a: Array, b: Array, g: Array) -> Any:
        return g * b


class Div(_Binary):
    _ufunc = np.divide

    def _left(self, a: Array, b: Array, g: Array) -> Any:
        return g / b

    def _right(self, a: Array, b: Array, g: Array) -> Any:
        return -(g / b) * (a / b)


class Pow(_Binary):
    _ufunc = np.power

    def _left(self, a: Array, b: Array, g: Array) -> Any:
        return g * b * a ** (b - (b != 0))  # x**0 has slope 0 even at x = 0

    def _right(self, a: Array, b: Array, g: Array) -> Any:
        return g * a**b * np.log(a + (a == 0))


class Maximum(_Binary):
    _ufunc = np.maximum

    def _left(self, a: Array, b: Array, g: Array) -> Any:
        return np.where(a == b, g / 2, g * (a > b))


class Minimum(_Binary):
    _ufunc = np.minimum

    def _left(self, a: Array, b: Array, g: Array) -> Any:
        return np.where(a == b, g / 2, g * (a < b))


class Compare(Operation):
    """A comparison or logical operation; `ufunc` is its name in NumPy."""

    differentiable = False

    def __init__(self, ufunc: str) -> None:
        self.ufunc = ufunc

    def forward(self, inputs: Arrays) -> Arrays:
        return (getattr(np, self.ufunc)(*inputs),)


class Unary(Operation):
    """An element-wise function of one input; subclasses give the value and the gradient."""

    _value: Any

    def forward(self, inputs: Arrays) -> Arrays:
        self.saved = y = self._value(inputs[0])
        return (y,)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        return (self._gradient(inputs[0], self.saved, grad_outputs[0]),)

    def _gradient(self, x: Array, y: Array, g: Array) -> Any:
        raise NotImplementedError


class Neg(Unary):
    _value = np.negative

    def _gradient(self, x: Array, y: Array, g: Array) -> Any:
        return -g


class Abs(Unary):
    _value = np.abs

    def _gradient(self, x: Array, y: Array, g: Array) -> Any:
        return g * np.sign(x)


class Exp(Unary):
    _value = np.exp

    def _gradient(self, x: Array, y: Array, g: Array) -> Any:
        return g * y


class Log(Unary):
    _value = np.log

    def _gradient(self, x: Array, y: Array, g: Array) -> Any:
        return g / x


class Sqrt(Unary):
    _value = np.sqrt

    def _gradient(self, x: Array, y: Array, g: Array) -> Any:
        return g / (y + y)


class Square(Unary):
    _value = np.square

    def _gradient(self, x: Array, y: Array, g: Array) -> Any:
        return g * (x + x)


class Sin(Unary):
    _value = np.sin

    def _gradient(self, x: Array, y: Array, g: Array) -> Any:
        return g * np.cos(x)


class Cos(Unary):
    _value = np.cos

    def _gradient(self, x: Array, y: Array, g: Array) -> Any:
        return -g * np.sin(x)


class Clip(Unary):
    def __init__(self, low: float | None, high: float | None) -> None:
        self.low, self.high = (None if bound is None else float(bound) for bound in (low, high))

    def _value(self, x: Array) -> Any:
        return np.clip(x, self.low, self.high)

    def _gradient(self, x: Array, y: Array, g: Array) -> Any:
        return g * (x == y)


class Where(Operation):
    def forward(self, inputs: Arrays) -> Arrays:
        return (np.where(*inputs),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        (condition, a, b), (g,), needs = inputs, grad_outputs, self.needs_grad
        zero = g.dtype.type(0)
        return (
            None,
            unbroadcast(np.where(condition, g, zero), a.shape) if needs[1] else None,
            unbroadcast(np.where(condition, zero, g), b.shape) if needs[2] else None,
        )


def compare(ufunc: str, a: Variable, b: Any) -> Variable:
    if b is None or isinstance(b, str):
        return NotImplemented  # type: ignore[no-any-return]
    return Compare(ufunc).apply((a, b) if isinstance(b, Variable) else alike(a, b))[0]


def divide(a: Operand, b: Operand) -> Variable:
    a, b = alike(a, b)
    if a.data.dtype.kind != "f":  # NumPy would give float64
        a, b = cast(a, np.float32), cast(b, np.float32)
    return Div().apply((a, b))[0]


def cast(x: Operand, dtype: npt.DTypeLike) -> Variable:
    x = as_variable(x)
    return x if x.dtype == dtype else Cast(dtype).apply((x,))[0]


def maximum(a: Operand, b: Operand) -> Variable:
    return Maximum().apply(alike(a, b))[0]


def minimum(a: Operand, b: Operand) -> Variable:
    return Minimum().apply(alike(a, b))[0]


def where(condition: Operand, a: Operand, b: Operand) -> Variable:
    if type(a) is float and type(b) is float:
        a = np.float32(a)
    return Where().apply((condition, *alike(a, b)))[0]


def clip(x: Operand, low: float | None = None, high: float | None = None) -> Variable:
    return Clip(low, high).apply((x,))[0]


def abs(x: Operand) -> Variable:
    return Abs().apply((x,))[0]


def exp(x: Operand) -> Variable:
    return Exp().apply((x,))[0]


def log(x: Operand) -> Variable:
    return Log().apply((x,))[0]


def sqrt(x: Operand) -> Variable:
    return Sqrt().apply((x,))[0]


def square(x: Operand) -> Variable:
    return Square().apply((x,))[0]


def sin(x: Operand) -> Variable:
    return Sin().apply((x,))[0]


def cos(x: Operand) -> Variable:
    return Cos().apply((x,))[0]
