"""Functions that reduce over axes."""

from __future__ import annotations

from typing import Any

import numpy as np

from ._arrays import Array, Arrays, Axes, Gradients
from ._tape import ArgMax, Max, Mean, Min, Operand, Reduction, Sum, Variable


class LogSumExp(Reduction):
    @staticmethod
    def _reduce(x: Array, axis: Axes, keepdims: bool) -> Any:
        top = finite_max(x, axis)
        with np.errstate(divide="ignore"):
            y = top + np.log(np.exp(x - top).sum(axis, keepdims=True))
        return y if keepdims else y.squeeze(axis)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        y = np.maximum(self._expand(self.saved), np.finfo(inputs[0].dtype).min)
        return (self._expand(grad_outputs[0]) * np.exp(inputs[0] - y),)


def finite_max(x: Array, axis: Axes) -> Array:
    """The maximum, kept finite so that subtracting it from all -inf gives no NaN."""
    return np.maximum.reduce(x, axis, keepdims=True, initial=np.finfo(x.dtype).min)


def sum(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Variable:
    return Sum(axis, keepdims).apply((x,))[0]


def mean(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Variable:
    return Mean(axis, keepdims).apply((x,))[0]


def max(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Variable:
    """The largest value. Ties share the gradient equally."""
    return Max(axis, keepdims).apply((x,))[0]


def min(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Variable:
    """The smallest value. Ties share the gradient equally."""
    return Min(axis, keepdims).apply((x,))[0]


def argmax(x: Operand, axis: int | None = None, *, keepdims: bool = False) -> Variable:
    return ArgMax(axis, keepdims).apply((x,))[0]


def logsumexp(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Variable:
    return LogSumExp(axis, keepdims).apply((x,))[0]
