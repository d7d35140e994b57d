"""The product of a dense layer."""

from __future__ import annotations

import numpy as np

from ._arrays import Array, Arrays, Gradients, as_rows, unbroadcast
from ._context import ShapeError
from ._memory import ones
from ._tape import Operand, Operation, Variable


class Affine(Operation):
    """`x @ weight.T + bias` over the last axis; the inputs are x, weight and perhaps bias."""

    _fresh = True

    def forward(self, inputs: Arrays) -> Arrays:
        x, weight = inputs[0], inputs[1]
        if x.dtype != weight.dtype or x.shape[-1:] != weight.shape[1:]:
            check_dtype(x, weight)
            raise ShapeError(
                f"the input has shape {x.shape}, but the weight has shape {weight.shape} and "
                f"needs a last axis of {weight.shape[-1]}"
            )
        flat = x.ndim == 2
        y = (x if flat else as_rows(x)).dot(weight.T)
        if len(inputs) == 3:
            y += inputs[2]
        return (y if flat else y.reshape(*x.shape[:-1], len(weight)),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        x, weight, g, needs = inputs[0], inputs[1], grad_outputs[0], self.needs_grad
        if x.ndim == 2:
            gx = g.dot(weight) if needs[0] else None
        else:
            g, x = as_rows(g), as_rows(x)
            gx = g.dot(weight).reshape(inputs[0].shape) if needs[0] else None
        gw = g.T.dot(x) if needs[1] else None
        if len(inputs) == 2 or not needs[2]:
            return (gx, gw, None)[: len(inputs)]
        bias = inputs[2]
        if bias.shape == g.shape[1:]:
            return gx, gw, ones(len(g), g.dtype).dot(g)
        return gx, gw, np.array(unbroadcast(g, bias.shape))


def check_dtype(x: Array, weight: Array) -> None:
    if x.dtype != weight.dtype:
        raise ShapeError(
            f"the input is {x.dtype} {x.shape}, but the weight is {weight.dtype} {weight.shape}; "
            f"convert the input with astype(np.{weight.dtype})"
        )


def linear(x: Operand, weight: Operand, bias: Operand | None = None) -> Variable:
    """Compute `x @ weight.T + bias` over the last axis of `x`.

    Args:
        x: The input, shaped (..., in_size).
        weight: The weight, shaped (out_size, in_size).
        bias: One value for each output, or None.

    Example:
        >>> linear([1.0, 2.0], [[3.0, 4.0]], [1.0]).data
        array([12.])
    """
    return Affine().apply((x, weight) if bias is None else (x, weight, bias))[0]
