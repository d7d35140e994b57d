"""Matrix products."""

from __future__ import annotations

import math

import numpy as np

from ._arithmetic import alike, unbroadcast
from ._context import ShapeError
from ._memory import ones
from ._tape import Array, Arrays, Gradients, Operand, Operation, Variable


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
            raise ShapeError(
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
        raise ShapeError(
            f"the input is {x.dtype} {x.shape}, but the weight is {weight.dtype} {weight.shape}; "
            f"convert the input with astype(np.{weight.dtype})"
        )


def linear(x: Operand, weight: Operand, bias: Operand | None = None) -> Variable:
    """`x @ weight.T + bias` over the last axis of `x`, with `weight` shaped (out, in)."""
    return Affine().apply((x, weight) if bias is None else (x, weight, bias))[0]


def matmul(a: Operand, b: Operand) -> Variable:
    """A matrix product, broadcast over leading axes as in NumPy."""
    return MatMul().apply(alike(a, b))[0]
