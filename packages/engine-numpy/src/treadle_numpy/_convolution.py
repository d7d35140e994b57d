"""Two-dimensional convolution and pooling.

Images are shaped (batch, channels, height, width), but results lie in memory as (height, channels,
width, batch), and element-wise operations keep that order. Every copy then moves long runs, and the
rows under a kernel are one contiguous matrix, so patches are unrolled across the width only.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided

from treadle import ConfigError

from ._arrays import Array, Arrays, Gradients
from ._context import ShapeError
from ._memory import ones
from ._products import check_dtype
from ._tape import Operand, Operation, Variable

Size: TypeAlias = int | tuple[int, int]
Pair: TypeAlias = tuple[int, int]

_INWARD, _OUTWARD = (2, 1, 3, 0), (3, 1, 0, 2)


def pair(name: str, value: Any, least: int) -> Pair:
    both = tuple(value) if isinstance(value, tuple | list) else (value, value)
    if len(both) != 2 or not all(isinstance(n, int | np.integer) and n >= least for n in both):
        raise ConfigError(f"{name} must be one or two integers from {least} up, but is {value!r}")
    return int(both[0]), int(both[1])


def check_images(x: Array) -> None:
    if x.ndim != 4:
        raise ShapeError(
            f"the input has shape {x.shape}, but needs (batch, channels, height, width)"
        )


def _output_size(x: Array, kernel: tuple[int, ...], stride: Pair, padding: Pair) -> Pair:
    height, width = (
        (x.shape[2 + i] + 2 * padding[i] - kernel[i]) // stride[i] + 1 for i in range(2)
    )
    if height < 1 or width < 1:
        raise ShapeError(
            f"the input has shape {x.shape}, which with padding {padding} is smaller than the "
            f"window {kernel}"
        )
    return height, width


def _inward(x: Array) -> Array:
    return np.ascontiguousarray(x.transpose(_INWARD))


def _taps(size: int, count: int, kernel: int, stride: int, padding: int) -> list[tuple[slice, ...]]:
    """For each place in a window: the outputs that read a real input there, and those inputs."""
    taps: list[tuple[slice, ...]] = []
    for offset in range(-padding, kernel - padding):
        first = min(max(0, -(offset // stride)), count)
        end = max(first, min(count, (size - 1 - offset) // stride + 1))
        start = max(first * stride + offset, 0)
        taps.append((slice(first, end), slice(start, start + (end - first) * stride, stride)))
    return taps


def _windows(rows: Array, count: int, height: int, stride: int) -> Array:
    """A view of `count` matrices, each made of `height` consecutive matrices of `rows`."""
    _, inner, columns = rows.shape
    steps = (stride * inner * columns * rows.itemsize, columns * rows.itemsize, rows.itemsize)
    return as_strided(rows, (count, height * inner, columns), steps)


class Convolution2d(Operation):
    """The inputs are images, a weight shaped (out, in, height, width), and perhaps a bias."""

    _fresh = True

    def __init__(self, stride: Pair, padding: Pair) -> None:
        self.stride, self.padding = stride, padding

    def forward(self, inputs: Arrays) -> Arrays:
        x, weight = inputs[:2]
        check_images(x)
        check_dtype(x, weight)
        if weight.ndim != 4 or x.shape[1] != weight.shape[1]:
            raise ShapeError(
                f"the input has shape {x.shape}, but the weight has shape {weight.shape}; "
                "their second axes, the channels, must be equal"
            )
        (n, c, h, w), (out, _, kh, kw), top = x.shape, weight.shape, self.padding[0]
        height, width = _output_size(x, (kh, kw), self.stride, self.padding)
        taps = _taps(w, width, kw, self.stride[1], self.padding[1])
        source = _inward(x)
        unrolled = np.empty((h + 2 * top, kw, c, width, n), x.dtype)
        unrolled[:top] = unrolled[top + h :] = 0
        for j, (there, here) in enumerate(taps):
            target = unrolled[top : top + h, j]
            target[:, :, : there.start] = target[:, :, there.stop :] = 0
            target[:, :, there] = source[:, :, here]
        patches = _windows(unrolled.reshape(len(unrolled), kw * c, -1), height, kh, self.stride[0])
        y = weight.transpose(0, 2, 3, 1).reshape(out, -1) @ patches
        if len(inputs) == 3:
            y += inputs[2].reshape(out, 1)
        self.saved = patches, taps
        return (y.reshape(height, out, width, n).transpose(_OUTWARD),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        (x, weight), (patches, taps), needs = inputs[:2], self.saved, self.needs_grad
        out, c, kh, kw = weight.shape
        g = _inward(grad_outputs[0]).reshape(len(patches), out, patches.shape[2])
        gx = self._input_gradient(x, weight, g, taps) if needs[0] else None
        gw = None
        if needs[1]:
            total = patches[0] @ g[0].T
            for row in range(1, len(g)):
                total += patches[row] @ g[row].T
            gw = np.ascontiguousarray(total.reshape(kh, kw, c, out).transpose(3, 2, 0, 1))
        if len(inputs) == 2:
            return gx, gw
        return gx, gw, (g @ ones(g.shape[2], g.dtype)).sum(0).reshape(inputs[2].shape)

    def _input_gradient(self, x: Array, weight: Array, g: Array, taps: list[Any]) -> Array:
        (n, c, h, w), (kh, kw) = x.shape, weight.shape[2:]
        stride, top = self.stride[0], self.padding[0]
        # Down the rows this is the forward product again, with the kernel upside down. Input rows
        # that are `stride` apart meet the same rows of the kernel, so each such set is one product.
        margin = (kh - 1) // stride
        padded = np.empty((margin + max(len(g), (h + top) // stride + 1), *g.shape[1:]), g.dtype)
        padded[:margin] = padded[margin + len(g) :] = 0
        padded[margin : margin + len(g)] = g
        unrolled = np.empty((h, kw * c, g.shape[2]), g.dtype)
        for row in range(min(stride, h)):
            last, phase = divmod(row + top, stride)
            kernel, target = weight[:, :, phase::stride][:, :, ::-1], unrolled[row::stride]
            depth = kernel.shape[2]
            windows = _windows(padded[margin + last + 1 - depth :], len(target), depth, 1)
            np.matmul(kernel.transpose(3, 1, 2, 0).reshape(kw * c, -1), windows, out=target)
        parts = unrolled.reshape(h, kw, c, g.shape[2] // max(n, 1), n)
        gx = np.zeros((h, c, w, n), g.dtype)
        for j, (there, here) in enumerate(taps if n else ()):
            gx[:, :, here] += parts[:, j, :, there]
        return gx.transpose(_OUTWARD)


class _Pool2d(Operation):
    """Pools across the width and then down the height; subclasses pool along one axis."""

    _fresh = True
    _filler: float

    def __init__(self, size: Pair, stride: Pair, padding: Pair) -> None:
        if 2 * padding[0] > size[0] or 2 * padding[1] > size[1]:
            raise ConfigError(f"padding {padding} must be at most half of the window {size}")
        self.size, self.stride, self.padding = size, stride, padding

    def _places(self, x: Array, side: int) -> list[Array]:
        """One view of `x` for each place in the window, along the height (0) or the width (1)."""
        size, stride, before = self.size[side], self.stride[side], (slice(None),) * (2 * side)
        span = x.shape[2 * side] - size + 1
        return [x[(*before, slice(k, k + span, stride))] for k in range(size)]

    def forward(self, inputs: Arrays) -> Arrays:
        (x,), (top, left) = inputs, self.padding
        check_images(x)
        if x.dtype.kind != "f":
            raise ShapeError(
                f"the input is {x.dtype} {x.shape}; convert it with astype(np.float32)"
            )
        _output_size(x, self.size, self.stride, self.padding)
        y = _inward(x)
        if top or left:
            y = np.pad(y, ((top, top), (0, 0), (left, left), (0, 0)), constant_values=self._filler)
        self.saved = []
        for side in (1, 0):
            shape = y.shape
            y, kept = self._pool(self._places(y, side))
            self.saved.append((side, shape, kept))
        return (y.transpose(_OUTWARD),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        g, (top, left), (_, _, h, w) = _inward(grad_outputs[0]), self.padding, inputs[0].shape
        for side, shape, kept in reversed(self.saved):
            size, stride = self.size[side], self.stride[side]
            tiled = size == stride and shape[2 * side] % size == 0
            total = np.empty(shape, g.dtype) if tiled else np.zeros(shape, g.dtype)
            for k, place in enumerate(self._places(total, side)):
                if size <= stride:
                    np.multiply(g, kept[k], out=place)
                else:
                    place += g * kept[k]
            g = total
        return (g[top : top + h, :, left : left + w].transpose(_OUTWARD),)

    def _pool(self, places: list[Array]) -> tuple[Array, list[Any]]:
        """The result, and the factor by which each place takes its gradient."""
        raise NotImplementedError


class MaxPool2d(_Pool2d):
    _filler = -np.inf

    def _pool(self, places: list[Array]) -> tuple[Array, list[Any]]:
        y = np.maximum(places[0], places[-1])
        for place in places[1:-1]:
            np.maximum(y, place, out=y)
        if not self.needs_grad[0]:
            return y, []
        masks, free = [], None  # of equal values, the first takes the gradient
        for place in places[:-1]:
            mask = place == y
            if free is not None:
                mask &= free
            free = ~mask if free is None else free ^ mask
            masks.append(mask)
        return y, [*masks, True if free is None else free]


class AveragePool2d(_Pool2d):
    _filler = 0.0

    def _pool(self, places: list[Array]) -> tuple[Array, list[Any]]:
        share = places[0].dtype.type(1 / len(places))
        return sum(places[1:], places[0]) * share, [share] * len(places)


def conv2d(
    x: Operand, weight: Operand, bias: Operand | None = None, *, stride: Size = 1, padding: Size = 0
) -> Variable:
    """Apply a 2-D convolution (a cross-correlation, as in PyTorch).

    Args:
        x: Images, shaped (batch, channels, height, width).
        weight: The kernels, shaped (out_channels, in_channels, height, width).
        bias: One value for each output channel, or None.
        stride: The step between windows: one number, or (height, width).
        padding: How many zeros to add on each side: one number, or (height, width).

    Example:
        >>> conv2d(np.ones((1, 3, 8, 8)), np.ones((4, 3, 3, 3)), padding=1).shape
        (1, 4, 8, 8)
    """
    node = Convolution2d(pair("stride", stride, 1), pair("padding", padding, 0))
    return node.apply((x, weight) if bias is None else (x, weight, bias))[0]


def window(size: Size, stride: Size | None, padding: Size) -> tuple[Pair, Pair, Pair]:
    stride = size if stride is None else stride
    return pair("kernel_size", size, 1), pair("stride", stride, 1), pair("padding", padding, 0)


def max_pool2d(
    x: Operand, kernel_size: Size, *, stride: Size | None = None, padding: Size = 0
) -> Variable:
    """Take the largest value in each window.

    Args:
        x: Images, shaped (batch, channels, height, width).
        kernel_size: The window's size: one number, or (height, width).
        stride: The step between windows. By default, `kernel_size`.
        padding: How much to pad each side, at most half of `kernel_size`.

    Example:
        >>> max_pool2d([[[[1.0, 2.0], [3.0, 4.0]]]], 2).item()
        4.0
    """
    return MaxPool2d(*window(kernel_size, stride, padding)).apply((x,))[0]


def avg_pool2d(
    x: Operand, kernel_size: Size, *, stride: Size | None = None, padding: Size = 0
) -> Variable:
    """Take the mean of each window. Padding counts as zeros.

    Args:
        x: Images, shaped (batch, channels, height, width).
        kernel_size: The window's size: one number, or (height, width).
        stride: The step between windows. By default, `kernel_size`.
        padding: How much to pad each side, at most half of `kernel_size`.

    Example:
        >>> avg_pool2d([[[[1.0, 2.0], [3.0, 4.0]]]], 2).item()
        2.5
    """
    return AveragePool2d(*window(kernel_size, stride, padding)).apply((x,))[0]
