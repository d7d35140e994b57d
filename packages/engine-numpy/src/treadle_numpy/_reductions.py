"""Operations that reduce over axes."""

from __future__ import annotations

from typing import Any

import numpy as np

from ._tape import Array, Arrays, Axes, Gradients, Operand, Operation, Variable


class _Reduction(Operation):
    _reduce: Any

    def __init__(self, axis: Axes = None, keepdims: bool = False) -> None:
        self.axis = tuple(axis) if isinstance(axis, list) else axis
        self.keepdims = keepdims

    def forward(self, inputs: Arrays) -> Arrays:
        self.saved = y = self._reduce(inputs[0], axis=self.axis, keepdims=self.keepdims)
        return (y,)

    def _expand(self, y: Array) -> Array:
        return y if self.keepdims or self.axis is None else np.expand_dims(y, self.axis)


class Sum(_Reduction):
    _reduce = np.add.reduce

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        return (np.broadcast_to(self._expand(grad_outputs[0]), inputs[0].shape),)


class Mean(_Reduction):
    @staticmethod
    def _reduce(x: Array, **options: Any) -> Any:
        return x.mean(dtype=None if x.dtype.kind == "f" else np.float32, **options)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        (x,), (g,) = inputs, grad_outputs
        share = g.dtype.type(g.size / (x.size or 1))
        return (np.broadcast_to(self._expand(g * share), x.shape),)


class _Extreme(_Reduction):
    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        (x,), (g,) = inputs, grad_outputs
        chosen = ((x == self._expand(self.saved)) | np.isnan(x)).astype(g.dtype)
        return (chosen * (self._expand(g) / chosen.sum(self.axis, keepdims=True)),)


class Max(_Extreme):
    _reduce = np.maximum.reduce


class Min(_Extreme):
    _reduce = np.minimum.reduce


class ArgMax(_Reduction):
    differentiable = False
    _reduce = staticmethod(np.argmax)


class LogSumExp(_Reduction):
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
