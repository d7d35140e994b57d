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
    """Compute the sum.

    Args:
        x: The input.
        axis: The axis or axes to reduce. By default, all.
        keepdims: Whether to keep the reduced axes, with size 1.

    Example:
        >>> sum([[1.0, 2.0], [3.0, 4.0]], axis=1).data
        array([3., 7.])
    """
    return Sum(axis, keepdims).apply((x,))[0]


def mean(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Variable:
    """Compute the mean.

    Args:
        x: The input.
        axis: The axis or axes to reduce. By default, all.
        keepdims: Whether to keep the reduced axes, with size 1.

    Example:
        >>> mean([[1.0, 2.0], [3.0, 4.0]], axis=1).data
        array([1.5, 3.5])
    """
    return Mean(axis, keepdims).apply((x,))[0]


def max(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Variable:
    """Take the largest value. Ties share the gradient equally.

    Args:
        x: The input.
        axis: The axis or axes to reduce. By default, all.
        keepdims: Whether to keep the reduced axes, with size 1.

    Example:
        >>> max([[1.0, 2.0], [3.0, 4.0]], axis=1).data
        array([2., 4.])
    """
    return Max(axis, keepdims).apply((x,))[0]


def min(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Variable:
    """Take the smallest value. Ties share the gradient equally.

    Args:
        x: The input.
        axis: The axis or axes to reduce. By default, all.
        keepdims: Whether to keep the reduced axes, with size 1.

    Example:
        >>> min([[1.0, 2.0], [3.0, 4.0]], axis=1).data
        array([1., 3.])
    """
    return Min(axis, keepdims).apply((x,))[0]


def argmax(x: Operand, axis: int | None = None, *, keepdims: bool = False) -> Variable:
    """Find the index of the largest value. It has no gradient.

    Args:
        x: The input.
        axis: The axis to search. By default, the flattened array.
        keepdims: Whether to keep the reduced axes, with size 1.

    Example:
        >>> argmax([1.0, 5.0, 2.0]).item()
        1
    """
    return ArgMax(axis, keepdims).apply((x,))[0]


def logsumexp(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Variable:
    """Compute `log(sum(exp(x)))`, without overflow.

    Args:
        x: The input.
        axis: The axis or axes to reduce. By default, all.
        keepdims: Whether to keep the reduced axes, with size 1.

    Example:
        >>> round(logsumexp([1000.0, 1000.0]).item(), 2)
        1000.69
    """
    return LogSumExp(axis, keepdims).apply((x,))[0]
