"""Broadcasting arithmetic, comparisons and matrix products."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import numpy.typing as npt

from ._context import mistake
from ._memory import ones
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
            raise mistake(f"cannot combine {dtype} {a.shape} with None")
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
    raise mistake(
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


class MatMul(Operation):
    _fresh = True

    def forward(self, inputs: Arrays) -> Arrays:
        a, b = inputs
        if a.ndim > 2 and b.ndim == 2:  # one large product is much faster than a stack of them
            return ((_rows(a) @ b).reshape(*a.shape[:-1], b.shape[1]),)
        return (a @ b,)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        (a, b), (g,), needs = inputs, grad_outputs, self.needs_grad
        if 0 in g.strides:  # broadcast from a sum, which older NumPy would multiply without BLAS
            g = g.copy()
        if b.ndim == 1:
            b, g = b[:, None], g[..., None]
        if a.ndim == 1:
            a, g = a[None], g[..., None, :]
        if b.ndim == 2:
            a, g = _rows(a), _rows(g)
        ga = unbroadcast(g @ b.swapaxes(-1, -2), a.shape) if needs[0] else None
        gb = unbroadcast(a.swapaxes(-1, -2) @ g, b.shape) if needs[1] else None
        return (
            None if ga is None else ga.reshape(inputs[0].shape),
            None if gb is None else gb.reshape(inputs[1].shape),
        )


class Affine(Operation):
    """`x @ weight.T + bias` over the last axis; the inputs are x, weight and perhaps bias."""

    _fresh = True

    def forward(self, inputs: Arrays) -> Arrays:
        x, weight = inputs[0], inputs[1]
        if x.dtype != weight.dtype or x.shape[-1:] != weight.shape[1:]:
            check_dtype(x, weight)
            raise mistake(
                f"the input has shape {x.shape}, but the weight has shape {weight.shape} and "
                f"needs a last axis of {weight.shape[-1]}"
            )
        flat = x.ndim == 2
        y = (x if flat else _rows(x)).dot(weight.T)
        if len(inputs) == 3:
            y += inputs[2]
        return (y if flat else y.reshape(*x.shape[:-1], len(weight)),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        x, weight, g, needs = inputs[0], inputs[1], grad_outputs[0], self.needs_grad
        if x.ndim == 2:
            gx = g.dot(weight) if needs[0] else None
        else:
            g, x = _rows(g), _rows(x)
            gx = g.dot(weight).reshape(inputs[0].shape) if needs[0] else None
        gw = g.T.dot(x) if needs[1] else None
        if len(inputs) == 2 or not needs[2]:
            return (gx, gw, None)[: len(inputs)]
        bias = inputs[2]
        if bias.shape == g.shape[1:]:
            return gx, gw, ones(len(g), g.dtype).dot(g)
        return gx, gw, np.array(unbroadcast(g, bias.shape))


def _rows(x: Array) -> Array:
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def check_dtype(x: Array, weight: Array) -> None:
    if x.dtype != weight.dtype:
        raise mistake(
            f"the input is {x.dtype} {x.shape}, but the weight is {weight.dtype} {weight.shape}; "
            f"convert the input with astype(np.{weight.dtype})"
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


def linear(x: Operand, weight: Operand, bias: Operand | None = None) -> Variable:
    """`x @ weight.T + bias` over the last axis of `x`, with `weight` shaped (out, in)."""
    return Affine().apply((x, weight) if bias is None else (x, weight, bias))[0]


def matmul(a: Operand, b: Operand) -> Variable:
    """A matrix product, broadcast over leading axes as in NumPy."""
    return MatMul().apply(alike(a, b))[0]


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
