"""Batch and layer normalisation."""

from __future__ import annotations

import numpy as np

from treadle import config

from ._arrays import Array, Arrays, Gradients
from ._context import ShapeError
from ._products import check_dtype
from ._tape import Operand, Operation, Variable


def _check_features(x: Array, weight: Array, axis: int) -> None:
    check_dtype(x, weight)
    if x.ndim < (2 if axis == 1 else 1) or (x.shape[axis],) != weight.shape:
        raise ShapeError(
            f"the input has shape {x.shape}, but the weight has shape {weight.shape} and must "
            f"match its axis {axis}"
        )


class LayerNormalization(Operation):
    """The inputs are x, weight and bias."""

    _fresh = True

    def __init__(self, eps: float) -> None:
        self.eps = eps

    def forward(self, inputs: Arrays) -> Arrays:
        x, weight, bias = inputs
        _check_features(x, weight, -1)
        normal = x - x.mean(-1, keepdims=True)
        scale = 1 / np.sqrt(np.square(normal).mean(-1, keepdims=True) + self.eps)
        normal *= scale
        self.saved = normal, scale
        y = normal * weight
        y += bias
        return (y,)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        (normal, scale), (g,), weight = self.saved, grad_outputs, inputs[1]
        product, share, leading = g * normal, weight / len(weight), tuple(range(g.ndim - 1))
        gx = g * weight
        gx -= (g @ share)[..., None]
        gx -= normal * (product @ share)[..., None]
        gx *= scale
        return gx, product.sum(leading), g.sum(leading)


class BatchNormalization(Operation):
    """The inputs are x, weight, bias, and the running mean and variance, which `train` updates."""

    _fresh = True

    def __init__(self, train: bool, momentum: float, eps: float) -> None:
        self.train, self.momentum, self.eps = train, momentum, eps

    def forward(self, inputs: Arrays) -> Arrays:
        x, weight, bias, running_mean, running_var = inputs
        _check_features(x, weight, 1)
        axes, shape = (0, *range(2, x.ndim)), (-1, *[1] * (x.ndim - 2))
        count = x.size // len(weight)
        if self.train and count < 2:
            raise ShapeError(
                f"batch statistics need two values or more per channel, but the input has shape "
                f"{x.shape}; if this is an epoch's short last batch, pass drop_last=True"
            )
        mean = x.mean(axes) if self.train else running_mean
        centred = x - mean.reshape(shape)
        variance = np.square(centred).mean(axes) if self.train else running_var
        if self.train:
            running_mean += self.momentum * (mean - running_mean)
            running_var += self.momentum * (variance * (count / (count - 1)) - running_var)
        scale = 1 / np.sqrt(variance + self.eps)
        y = centred * (scale * weight).reshape(shape)
        y += bias.reshape(shape)
        self.saved = centred, scale, axes, shape, count
        return (y,)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        (centred, scale, axes, shape, count), (g,) = self.saved, grad_outputs
        gw, gb, factor = (g * centred).sum(axes) * scale, g.sum(axes), scale * inputs[1]
        if not self.train:
            return g * factor.reshape(shape), gw, gb, None, None
        gx = centred * (gw * scale / -count).reshape(shape)
        gx += g
        gx -= (gb / count).reshape(shape)
        gx *= factor.reshape(shape)
        return gx, gw, gb, None, None


def layer_norm(x: Operand, weight: Operand, bias: Operand, *, eps: float = 1e-5) -> Variable:
    """Normalise over the last axis, then scale and shift.

    Args:
        x: The input.
        weight: The scale of each feature.
        bias: The shift of each feature.
        eps: Added to the variance, to avoid dividing by zero.

    Example:
        >>> layer_norm([1.0, 3.0], np.ones(2), np.zeros(2)).data.round(2)
        array([-1., 1.])
    """
    return LayerNormalization(float(eps)).apply((x, weight, bias))[0]


def batch_norm(
    x: Operand,
    weight: Operand,
    bias: Operand,
    running_mean: Operand,
    running_var: Operand,
    *,
    momentum: float = 0.1,
    eps: float = 1e-5,
    train: bool | None = None,
) -> Variable:
    """Normalise each channel, then scale and shift.

    Args:
        x: The input, shaped (batch, channels, ...).
        weight: The scale of each channel.
        bias: The shift of each channel.
        running_mean: The running mean of each channel.
        running_var: The running variance of each channel.
        momentum: How far the running statistics move towards each batch's, from 0 to 1.
        eps: Added to the variance, to avoid dividing by zero.
        train: If true, use the batch's statistics, and update the running ones in place. If false,
            use the running ones. By default, `treadle.config.train`.

    Example:
        >>> average, variance = np.zeros(1), np.ones(1)
        >>> batch_norm([[1.0], [3.0]], [1.0], [0.0], average, variance).data.round(2).tolist()
        [[-1.0], [1.0]]
        >>> average
        array([0.2])
    """
    node = BatchNormalization(config.train if train is None else train, float(momentum), float(eps))
    return node.apply((x, weight, bias, running_mean, running_var))[0]
