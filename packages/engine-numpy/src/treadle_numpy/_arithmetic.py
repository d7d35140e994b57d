"""Element-wise functions, beyond the operators in `_tape`."""

from __future__ import annotations

from typing import Any

import numpy as np

from ._arrays import Array, Arrays, Gradients, unbroadcast
from ._tape import (
    Abs,
    Binary,
    Operand,
    Operation,
    Unary,
    Variable,
    alike,
)


class Maximum(Binary):
    _ufunc = np.maximum

    def _left(self, a: Array, b: Array, g: Array) -> Any:
        return np.where(a == b, g / 2, g * (a > b))


class Minimum(Binary):
    _ufunc = np.minimum

    def _left(self, a: Array, b: Array, g: Array) -> Any:
        return np.where(a == b, g / 2, g * (a < b))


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


def maximum(a: Operand, b: Operand) -> Variable:
    """Take the larger of two inputs, element by element. Ties share the gradient equally.

    Args:
        a: The first input.
        b: The second input.

    Example:
        >>> maximum([1.0, 5.0], 3.0).data
        array([3., 5.])
    """
    return Maximum().apply(alike(a, b))[0]


def minimum(a: Operand, b: Operand) -> Variable:
    """Take the smaller of two inputs, element by element. Ties share the gradient equally.

    Args:
        a: The first input.
        b: The second input.

    Example:
        >>> minimum([1.0, 5.0], 3.0).data
        array([1., 3.])
    """
    return Minimum().apply(alike(a, b))[0]


def where(condition: Operand, a: Operand, b: Operand) -> Variable:
    """Choose between two inputs, element by element.

    Args:
        condition: Booleans.
        a: The values where `condition` is true.
        b: The values where it is false.

    Example:
        >>> where([True, False], [1.0, 2.0], 0.0).data
        array([1., 0.])
    """
    if type(a) is float and type(b) is float:
        a = np.float32(a)
    return Where().apply((condition, *alike(a, b)))[0]


def clip(x: Operand, low: float | None = None, high: float | None = None) -> Variable:
    """Limit values to a range. A clipped value gets no gradient.

    Args:
        x: The input.
        low: The lower limit, or None.
        high: The upper limit, or None.

    Example:
        >>> clip([-2.0, 0.5, 2.0], 0, 1).data
        array([0. , 0.5, 1. ])
    """
    return Clip(low, high).apply((x,))[0]


def abs(x: Operand) -> Variable:
    """Compute the absolute value.

    Args:
        x: The input.

    Example:
        >>> abs([-1.0, 2.0]).data
        array([1., 2.])
    """
    return Abs().apply((x,))[0]


def exp(x: Operand) -> Variable:
    """Compute the exponential.

    Args:
        x: The input.

    Example:
        >>> exp(0.0).item()
        1.0
    """
    return Exp().apply((x,))[0]


def log(x: Operand) -> Variable:
    """Compute the natural logarithm.

    Args:
        x: The input.

    Example:
        >>> log(1.0).item()
        0.0
    """
    return Log().apply((x,))[0]


def sqrt(x: Operand) -> Variable:
    """Compute the square root.

    Args:
        x: The input.

    Example:
        >>> sqrt([4.0, 9.0]).data
        array([2., 3.])
    """
    return Sqrt().apply((x,))[0]


def square(x: Operand) -> Variable:
    """Compute `x * x`.

    Args:
        x: The input.

    Example:
        >>> square([2.0, 3.0]).data
        array([4., 9.])
    """
    return Square().apply((x,))[0]


def sin(x: Operand) -> Variable:
    """Compute the sine, of radians.

    Args:
        x: The input.

    Example:
        >>> sin(0.0).item()
        0.0
    """
    return Sin().apply((x,))[0]


def cos(x: Operand) -> Variable:
    """Compute the cosine, of radians.

    Args:
        x: The input.

    Example:
        >>> cos(0.0).item()
        1.0
    """
    return Cos().apply((x,))[0]
