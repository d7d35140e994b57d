"""Activations, softmax and dropout."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from treadle import ConfigError, config

from ._arrays import Array, Arrays, Gradients
from ._memory import scalar
from ._reductions import finite_max
from ._tape import Operand, Operation, Unary, Variable, as_variable


@np.errstate(over="ignore", under="ignore")  # an infinite exponential gives the right answer, 0
def logistic(x: Array) -> Any:
    y = np.asarray(np.negative(x, dtype=None if x.dtype.kind == "f" else np.float32))
    one = scalar(1, y.dtype)
    np.exp(y, y)
    y += one
    return np.divide(one, y, y)


def log1p_exp(x: Array) -> Any:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


class ReLU(Operation):
    _fresh = True

    def forward(self, inputs: Arrays) -> Arrays:
        (x,) = inputs
        if x.size < 8192:
            return (np.maximum(x, scalar(0, x.dtype)),)
        y = np.zeros_like(x)  # NumPy vectorises `maximum` of two arrays, but not with a number
        return (np.maximum(x, y, out=y),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        (x,) = inputs
        return (grad_outputs[0] * (x > scalar(0, x.dtype)),)


class LeakyReLU(Unary):
    def __init__(self, slope: float) -> None:
        self.slope = float(slope)

    def _value(self, x: Array) -> Any:
        return np.where(x > 0, x, x * self.slope)

    def _gradient(self, x: Array, y: Array, g: Array) -> Any:
        return np.where(x > 0, g, g * self.slope)


class ELU(Unary):
    def __init__(self, alpha: float) -> None:
        self.alpha = float(alpha)

    def _value(self, x: Array) -> Any:
        return np.maximum(x, 0) + self.alpha * np.expm1(np.minimum(x, 0))

    def _gradient(self, x: Array, y: Array, g: Array) -> Any:
        return np.where(x > 0, g, g * (y + self.alpha))


class Tanh(Unary):
    _value = np.tanh

    def _gradient(self, x: Array, y: Array, g: Array) -> Any:
        gx = 1 - y * y
        gx *= g
        return gx


class Sigmoid(Unary):
    _value = staticmethod(logistic)

    def _gradient(self, x: Array, y: Array, g: Array) -> Any:
        gx = 1 - y
        gx *= y
        gx *= g
        return gx


class Softplus(Unary):
    _value = staticmethod(log1p_exp)

    def _gradient(self, x: Array, y: Array, g: Array) -> Any:
        return g * -np.expm1(-y)


class SiLU(Unary):
    def _value(self, x: Array) -> Any:
        return x * logistic(x)

    def _gradient(self, x: Array, y: Array, g: Array) -> Any:
        return g * (y + logistic(x) * (1 - y))


class GELU(Operation):
    _SCALE, _CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715

    def forward(self, inputs: Arrays) -> Arrays:
        (x,) = inputs
        self.saved = logistic(self._SCALE * x * (1 + self._CUBIC * x * x))
        return (x * self.saved,)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        (x,), gate = inputs, self.saved
        inner = self._SCALE * (1 + 3 * self._CUBIC * x * x)
        return (grad_outputs[0] * gate * (1 + x * (1 - gate) * inner),)


class Softmax(Unary):
    def __init__(self, axis: int) -> None:
        self.axis = axis

    def _value(self, x: Array) -> Any:
        y = np.exp(x - finite_max(x, self.axis))
        # The sum is at least 1 unless every entry was -inf.
        y /= np.maximum(np.add.reduce(y, self.axis, keepdims=True), 1)
        return y

    def _gradient(self, x: Array, y: Array, g: Array) -> Any:
        gx = g * y
        gx -= y * np.add.reduce(gx, self.axis, keepdims=True)
        return gx


class LogSoftmax(Unary):
    def __init__(self, axis: int) -> None:
        self.axis = axis

    def _value(self, x: Array) -> Any:
        y = x - finite_max(x, self.axis)
        y -= np.log(np.maximum(np.add.reduce(np.exp(y), self.axis, keepdims=True), 1))
        return y

    def _gradient(self, x: Array, y: Array, g: Array) -> Any:
        return g - np.exp(y) * np.add.reduce(g, self.axis, keepdims=True)


class Dropout(Operation):
    """Draws its mask in `forward`, from NumPy's global generator."""

    def __init__(self, ratio: float) -> None:
        self.ratio = ratio

    def forward(self, inputs: Arrays) -> Arrays:
        (x,) = inputs
        bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
        draws = np.random.Generator(bits).random(x.shape, np.float32)
        self.saved = np.multiply(draws >= self.ratio, 1 / (1 - self.ratio), dtype=x.dtype)
        return (x * self.saved,)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        return (grad_outputs[0] * self.saved,)


def check_ratio(ratio: float) -> float:
    if not 0 <= ratio < 1:
        raise ConfigError(f"a dropout ratio must be at least 0 and below 1, but is {ratio!r}")
    return float(ratio)


def dropout(x: Operand, ratio: float = 0.5) -> Variable:
    """Zero values at random and scale up the rest, while `treadle.config.train` is true.

    Args:
        x: The input.
        ratio: The probability that a value is zeroed, from 0 to below 1.

    Example:
        >>> np.unique(dropout(np.ones(100), 0.5).data)
        array([0., 2.])
    """
    ratio = check_ratio(ratio)
    return Dropout(ratio).apply((x,))[0] if ratio and config.train else as_variable(x)


def relu(x: Operand) -> Variable:
    """Compute `max(x, 0)`.

    Args:
        x: The input.

    Example:
        >>> relu([-1.0, 2.0]).data
        array([0., 2.])
    """
    return ReLU().apply((x,))[0]


def leaky_relu(x: Operand, slope: float = 0.01) -> Variable:
    """Compute `x` where it is positive, and `slope * x` elsewhere.

    Args:
        x: The input.
        slope: The slope for negative inputs.

    Example:
        >>> leaky_relu([-1.0, 2.0], 0.1).data
        array([-0.1, 2. ])
    """
    return LeakyReLU(slope).apply((x,))[0]


def elu(x: Operand, alpha: float = 1.0) -> Variable:
    """Compute `x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere.

    Args:
        x: The input.
        alpha: The scale for negative inputs.

    Example:
        >>> elu([-1.0, 2.0]).data.round(2)
        array([-0.63, 2. ])
    """
    return ELU(alpha).apply((x,))[0]


def tanh(x: Operand) -> Variable:
    """Compute the hyperbolic tangent.

    Args:
        x: The input.

    Example:
        >>> tanh([0.0, 1.0]).data.round(2)
        array([0. , 0.76])
    """
    return Tanh().apply((x,))[0]


def sigmoid(x: Operand) -> Variable:
    """Compute `1 / (1 + exp(-x))`.

    It rounds to 0 for very negative `x`, so write its logarithm as `-softplus(-x)`.

    Args:
        x: The input.

    Example:
        >>> sigmoid(0.0).item()
        0.5
    """
    return Sigmoid().apply((x,))[0]


def softplus(x: Operand) -> Variable:
    """Compute `log(1 + exp(x))`, without overflow.

    Args:
        x: The input.

    Example:
        >>> softplus([0.0, 10.0]).data.round(2)
        array([ 0.69, 10. ])
    """
    return Softplus().apply((x,))[0]


def silu(x: Operand) -> Variable:
    """Compute `x * sigmoid(x)`.

    Args:
        x: The input.

    Example:
        >>> silu([0.0, 1.0]).data.round(2)
        array([0. , 0.73])
    """
    return SiLU().apply((x,))[0]


def gelu(x: Operand) -> Variable:
    """Compute GELU, with the tanh approximation.

    Args:
        x: The input.

    Example:
        >>> gelu([0.0, 1.0]).data.round(2)
        array([0. , 0.84])
    """
    return GELU().apply((x,))[0]


def softmax(x: Operand, axis: int = -1) -> Variable:
    """Turn scores into probabilities along an axis.

    Args:
        x: The scores. Mask an entry with `-inf`. A row that is all `-inf` gives zeros.
        axis: The axis that sums to 1.

    Example:
        >>> softmax([1.0, 1.0, -np.inf]).data
        array([0.5, 0.5, 0. ])
    """
    return Softmax(axis).apply((x,))[0]


def log_softmax(x: Operand, axis: int = -1) -> Variable:
    """Compute `log(softmax(x))` in a numerically stable way.

    Args:
        x: The scores.
        axis: The axis to normalise over.

    Example:
        >>> log_softmax([1.0, 1.0]).data.round(2)
        array([-0.69, -0.69])
    """
    return LogSoftmax(axis).apply((x,))[0]
