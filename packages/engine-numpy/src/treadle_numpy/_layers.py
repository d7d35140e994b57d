"""Layers. Each takes the size of its output, and finds that of its input at first use."""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle import ConfigError

from ._activations import check_ratio, dropout
from ._arrays import Array
from ._context import ShapeError
from ._convolution import Convolution2d, Size, avg_pool2d, check_images, max_pool2d, pair, window
from ._module import Module
from ._normalization import batch_norm, layer_norm
from ._parameter import ONES, Buffer, Parameter
from ._products import Affine
from ._shaping import embedding
from ._tape import Operand, Variable, as_array
from .initializers import Gaussian, Glorot, Initializer


def check_sizes(layer: Module, **sizes: Any) -> None:
    for name, size in sizes.items():
        if size is None and name.startswith("in_"):
            continue
        if not isinstance(size, int | np.integer) or isinstance(size, bool) or size < 1:
            raise ConfigError(
                f"{type(layer).__name__}: {name} must be a positive integer, but is {size!r}"
            )


def _size_along(x: Array, axis: int) -> int:
    if x.ndim <= max(axis, 0):
        raise ShapeError(
            f"the input has shape {x.shape}, which has no axis {axis} for its features"
        )
    return int(x.shape[axis])


class _Weighted(Module):
    """A weight shaped (out, in, ...), and perhaps a bias."""

    def _declare(self, out: int, size: int | None, kernel: tuple[int, ...], bias: bool) -> None:
        self.weight = Parameter(shape=(out, size, *kernel), init=Glorot(), inherit="weight")
        # Open whenever the weight is, so that the two take their dtype from the same input.
        self.bias = Parameter(shape=(size and out,), inherit="bias") if bias else None
        self._out, self._kernel, self._open = out, kernel, size is None

    def _inputs(self, x: Operand, axis: int) -> tuple[Operand, ...]:
        if self._open:
            array = as_array(x)
            self.weight.allocate((self._out, _size_along(array, axis), *self._kernel), array.dtype)
            if self.bias is not None:
                self.bias.allocate((self._out,), self.weight.dtype)
            self._open = False
        return (x, self.weight) if self.bias is None else (x, self.weight, self.bias)


class Linear(_Weighted):
    """A dense layer: `x @ weight.T + bias`, over the last axis.

    Args:
        out_size: The number of output features.
        in_size: The number of input features. By default, taken from the first input.
        bias: Whether to add a bias.
        weight_init: The initialiser of the weight. By default, an enclosing module's, or else
            `Glorot()`.
        bias_init: The initialiser of the bias. By default, an enclosing module's, or else zeros.

    Attributes:
        weight: The parameter, shaped (out_size, in_size).
        bias: The parameter, shaped (out_size,), or None.

    Example:
        >>> Linear(4)(np.ones((2, 3), np.float32)).shape
        (2, 4)
    """

    def __init__(
        self,
        out_size: int,
        *,
        in_size: int | None = None,
        bias: bool = True,
        weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
    ) -> None:
        check_sizes(self, out_size=out_size, in_size=in_size)
        self._declare(out_size, in_size, (), bias)
        super().__init__(weight_init=weight_init, bias_init=bias_init)

    def forward(self, x: Operand) -> Variable:
        return Affine().apply(self._inputs(x, -1))[0]


class Conv2d(_Weighted):
    """A 2-D convolution over images shaped (batch, channels, height, width).

    Args:
        out_channels: The number of output channels.
        kernel_size: The window's size: one number, or (height, width).
        stride: The step between windows: one number, or (height, width).
        padding: How many zeros to add on each side: one number, or (height, width).
        in_channels: The number of input channels. By default, taken from the first input.
        bias: Whether to add a bias.
        weight_init: The initialiser of the weight. By default, an enclosing module's, or else
            `Glorot()`.
        bias_init: The initialiser of the bias. By default, an enclosing module's, or else zeros.

    Attributes:
        weight: The parameter, shaped (out_channels, in_channels, height, width).
        bias: The parameter, shaped (out_channels,), or None.

    Example:
        >>> Conv2d(4, 3, padding=1)(np.ones((2, 1, 8, 8), np.float32)).shape
        (2, 4, 8, 8)
    """

    def __init__(
        self,
        out_channels: int,
        kernel_size: Size,
        *,
        stride: Size = 1,
        padding: Size = 0,
        in_channels: int | None = None,
        bias: bool = True,
        weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
    ) -> None:
        check_sizes(self, out_channels=out_channels, in_channels=in_channels)
        self._stride, self._padding = pair("stride", stride, 1), pair("padding", padding, 0)
        self._declare(out_channels, in_channels, pair("kernel_size", kernel_size, 1), bias)
        super().__init__(weight_init=weight_init, bias_init=bias_init)

    def forward(self, x: Operand) -> Variable:
        check_images(as_array(x))
        return Convolution2d(self._stride, self._padding).apply(self._inputs(x, 1))[0]


class Embedding(Module):
    """A table that maps integer ids to vectors.

    Args:
        symbols: The number of ids. They run from 0 to `symbols - 1`.
        out_size: The length of each vector.
        weight_init: The initialiser of the weight. By default, an enclosing module's, or else
            `Gaussian()`.

    Attributes:
        weight: The table, shaped (symbols, out_size).

    Example:
        >>> Embedding(10, 4)([[1, 2, 9]]).shape
        (1, 3, 4)
    """

    def __init__(
        self, symbols: int, out_size: int, *, weight_init: Initializer | None = None
    ) -> None:
        check_sizes(self, symbols=symbols, out_size=out_size)
        self.weight = Parameter(shape=(symbols, out_size), init=Gaussian(), inherit="weight")
        super().__init__(weight_init=weight_init)

    def forward(self, ids: Operand) -> Variable:
        return embedding(ids, self.weight)


class _Pool2d(Module):
    def __init__(self, kernel_size: Size, *, stride: Size | None = None, padding: Size = 0) -> None:
        self._kernel_size, self._stride, self._padding = window(kernel_size, stride, padding)


class MaxPool2d(_Pool2d):
    """Take the largest value in each window of images shaped (batch, channels, height, width).

    Args:
        kernel_size: The window's size: one number, or (height, width).
        stride: The step between windows. By default, `kernel_size`.
        padding: How much to pad each side, at most half of `kernel_size`.

    Example:
        >>> MaxPool2d(2)(np.ones((1, 3, 8, 8))).shape
        (1, 3, 4, 4)
    """

    def forward(self, x: Operand) -> Variable:
        return max_pool2d(x, self._kernel_size, stride=self._stride, padding=self._padding)


class AvgPool2d(_Pool2d):
    """Take the mean of each window of images shaped (batch, channels, height, width).

    Padding counts as zeros.

    Args:
        kernel_size: The window's size: one number, or (height, width).
        stride: The step between windows. By default, `kernel_size`.
        padding: How much to pad each side, at most half of `kernel_size`.

    Example:
        >>> AvgPool2d(2)(np.ones((1, 3, 8, 8))).shape
        (1, 3, 4, 4)
    """

    def forward(self, x: Operand) -> Variable:
        return avg_pool2d(x, self._kernel_size, stride=self._stride, padding=self._padding)


class Dropout(Module):
    """Zero values at random and scale up the rest, while `treadle.config.train` is true.

    Args:
        ratio: The probability that a value is zeroed, from 0 to below 1.

    Attributes:
        ratio: That probability. You may change it during training.

    Example:
        >>> np.unique(Dropout(0.5)(np.ones(100)).data)
        array([0., 2.])
    """

    def __init__(self, ratio: float = 0.5) -> None:
        self.ratio = check_ratio(ratio)

    def forward(self, x: Operand) -> Variable:
        return dropout(x, self.ratio)


class _Norm(Module):
    """Starts as the identity, whatever initialisers its parents have."""

    def __init__(self, in_size: int | None = None, *, eps: float = 1e-5) -> None:
        check_sizes(self, in_size=in_size)
        self.weight = Parameter(shape=(in_size,), init=ONES)
        self.bias = Parameter(shape=(in_size,))
        self._eps, self._open = eps, in_size is None

    def _settle(self, x: Operand, axis: int, *others: Parameter) -> None:
        array = as_array(x)
        self.weight.allocate((_size_along(array, axis),), array.dtype)
        for parameter in (self.bias, *others):
            parameter.allocate(self.weight.shape, self.weight.dtype)
        self._open = False


class LayerNorm(_Norm):
    """Normalise over the last axis, then scale and shift.

    Args:
        in_size: The number of input features. By default, taken from the first input.
        eps: Added to the variance, to avoid dividing by zero.

    Attributes:
        weight: The scale, which starts as ones.
        bias: The shift, which starts as zeros.

    Example:
        >>> LayerNorm()(np.array([1.0, 3.0])).data.round(2)
        array([-1., 1.])
    """

    def forward(self, x: Operand) -> Variable:
        if self._open:
            self._settle(x, -1)
        return layer_norm(x, self.weight, self.bias, eps=self._eps)


class BatchNorm(_Norm):
    """Normalise each channel of an input shaped (batch, channels, ...), then scale and shift.

    In training it uses the batch's statistics. In evaluation, or when its weight is frozen, it uses
    the running statistics.

    Args:
        in_size: The number of channels. By default, taken from the first input.
        momentum: How far the running statistics move towards each batch's, from 0 to 1.
        eps: Added to the variance, to avoid dividing by zero.

    Attributes:
        weight: The scale, which starts as ones.
        bias: The shift, which starts as zeros.
        running_mean: The running mean, a buffer.
        running_var: The running variance, a buffer.

    Example:
        >>> BatchNorm()(np.array([[1.0], [3.0]])).data.round(2).tolist()
        [[-1.0], [1.0]]
    """

    def __init__(
        self, in_size: int | None = None, *, momentum: float = 0.1, eps: float = 1e-5
    ) -> None:
        super().__init__(in_size, eps=eps)
        if not 0 <= momentum <= 1:
            raise ConfigError(f"BatchNorm: momentum must be from 0 to 1, but is {momentum!r}")
        self.running_mean = Buffer(shape=(in_size,))
        self.running_var = Buffer(shape=(in_size,), init=ONES)
        self._momentum = momentum

    def forward(self, x: Operand) -> Variable:
        running = self.running_mean, self.running_var
        if self._open:
            self._settle(x, 1, *running)
        train = None if self.weight.requires_grad else False
        return batch_norm(
            x, self.weight, self.bias, *running, momentum=self._momentum, eps=self._eps, train=train
        )
