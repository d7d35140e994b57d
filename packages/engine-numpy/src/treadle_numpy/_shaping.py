"""Operations that move values without changing them: reshaping, indexing, joining, splitting."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import _arithmetic
from ._context import ShapeError
from ._tape import Array, Arrays, Axes, Gradients, Operand, Operation, Variable, as_array


class Identity(Operation):
    def forward(self, inputs: Arrays) -> Arrays:
        return inputs

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        return grad_outputs


class StopGradient(Identity):
    differentiable = False


class Reshape(Operation):
    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape

    def forward(self, inputs: Arrays) -> Arrays:
        return (inputs[0].reshape(self.shape),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        return (grad_outputs[0].reshape(inputs[0].shape),)


class Transpose(Operation):
    def __init__(self, axes: tuple[int, ...] | None) -> None:
        self.axes = axes

    def forward(self, inputs: Arrays) -> Arrays:
        return (inputs[0].transpose(self.axes),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        (g,), axes = grad_outputs, self.axes
        return (g.T if axes is None else g.transpose(np.argsort([a % g.ndim for a in axes])),)


class BroadcastTo(Operation):
    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape

    def forward(self, inputs: Arrays) -> Arrays:
        return (np.broadcast_to(inputs[0], self.shape),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        return (_arithmetic.unbroadcast(grad_outputs[0], inputs[0].shape),)


class _Selection(Operation):
    """Reads part of its first input; any other inputs are indices."""

    _fresh = True

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        total = np.zeros(inputs[0].shape, inputs[0].dtype)
        self._scatter(total, inputs, grad_outputs[0])
        return (total, *[None] * (len(inputs) - 1))


class GetItem(_Selection):
    """`x[key]`. Index arrays are inputs: `slots` says where each belongs in `key`."""

    def __init__(self, key: tuple[Any, ...], slots: tuple[int, ...] = ()) -> None:
        self.key = key
        self.slots = slots

    def _filled(self, inputs: Arrays) -> tuple[Any, ...]:
        key = list(self.key)
        for slot, index in zip(self.slots, inputs[1:], strict=True):
            key[slot] = index
        return tuple(key)

    def forward(self, inputs: Arrays) -> Arrays:
        return (inputs[0][self._filled(inputs) if self.slots else self.key],)

    def _scatter(self, total: Array, inputs: Arrays, g: Array) -> None:
        if self.slots:
            np.add.at(total, self._filled(inputs), g)
        else:
            total[self.key] += g


class Gather(_Selection):
    """`np.take(x, indices, axis)`."""

    def __init__(self, axis: int = 0) -> None:
        self.axis = axis

    def forward(self, inputs: Arrays) -> Arrays:
        x, indices = inputs
        if indices.dtype.kind not in "iu":
            raise ShapeError(f"indices must be integers, but are {indices.dtype} {indices.shape}")
        return (x.take(indices, self.axis),)

    def _scatter(self, total: Array, inputs: Arrays, g: Array) -> None:
        axis = self.axis % total.ndim
        if axis or not total.flags.c_contiguous:
            key: Any = (*[slice(None)] * axis, inputs[1])
            np.add.at(total, key, g)
            return
        # np.add.at is several times faster on a flat array.
        width = math.prod(total.shape[1:])
        flat = inputs[1].reshape(-1, 1).astype(np.intp) * width + np.arange(width)
        np.add.at(total.reshape(-1), flat.reshape(-1), g.reshape(-1))


class Embed(Gather):
    """A `Gather` of rows in which a negative index is a mistake."""

    def forward(self, inputs: Arrays) -> Arrays:
        table, ids = inputs
        check_range("id", ids, len(table), f"the table has shape {table.shape}")
        return (table.take(ids, 0),)


class Concatenate(Operation):
    def __init__(self, axis: int) -> None:
        self.axis = axis

    def forward(self, inputs: Arrays) -> Arrays:
        return (np.concatenate(inputs, self.axis),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        return _cut(grad_outputs[0], self.axis, [x.shape[self.axis] for x in inputs])


class Stack(Operation):
    def __init__(self, axis: int) -> None:
        self.axis = axis

    def forward(self, inputs: Arrays) -> Arrays:
        return (np.stack(inputs, self.axis),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        return tuple(np.moveaxis(grad_outputs[0], self.axis, 0))


class Split(Operation):
    """Cuts an axis into consecutive parts of the given `sizes`."""

    def __init__(self, sizes: tuple[int, ...], axis: int) -> None:
        self.sizes = sizes
        self.axis = axis

    def forward(self, inputs: Arrays) -> Arrays:
        return _cut(inputs[0], self.axis, self.sizes)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        return (np.concatenate(grad_outputs, self.axis),)


def _cut(x: Array, axis: int, sizes: Sequence[int]) -> Arrays:
    before, start, parts = (slice(None),) * (axis % x.ndim), 0, []
    for size in sizes:
        parts.append(x[(*before, slice(start, start + size))])
        start += size
    return tuple(parts)


def check_range(what: str, values: Array, size: int, because: str) -> None:
    """Refuse anything but integers from 0 to `size - 1`."""
    if values.dtype.kind not in "iu":
        raise ShapeError(
            f"{what}s must be integers, but are {values.dtype} {values.shape}; "
            "convert them with astype(int)"
        )
    # Seen as unsigned, a negative number is huge, so one reduction tests both ends.
    unsigned = values.astype(np.uint64)
    if values.size and np.maximum.reduce(unsigned, None) >= size:
        bad = values.flat[unsigned.argmax()]
        raise ShapeError(f"{what} {bad} is out of range: {because}, so it must be 0 to {size - 1}")


def _same_dtype(xs: Sequence[Operand]) -> list[Operand]:
    """Give every part the dtype of the first float variable, by the rules of arithmetic."""
    xs = list(xs)
    first = next((x for x in xs if isinstance(x, Variable) and x.data.dtype.kind == "f"), None)
    return xs if first is None else [_arithmetic.alike(first, x)[1] for x in xs]


def get_item(x: Variable, key: Any) -> Variable:
    parts = key if type(key) is tuple else (key,)
    slots = tuple(
        [
            i
            for i, part in enumerate(parts)
            if isinstance(part, Variable | np.ndarray | list | tuple)
        ]
    )
    if not slots:
        return GetItem(parts).apply((x,))[0]
    indices = [
        np.empty(0, int) if type(parts[i]) is list and not parts[i] else parts[i] for i in slots
    ]
    if len(parts) == 1 and as_array(indices[0]).dtype.kind in "iu":
        return gather(x, indices[0])
    template = tuple(None if i in slots else part for i, part in enumerate(parts))
    return GetItem(template, slots).apply((x, *indices))[0]


def identity(x: Operand) -> Variable:
    return Identity().apply((x,))[0]


def reshape(x: Operand, shape: int | Sequence[int]) -> Variable:
    return Reshape(tuple(shape) if isinstance(shape, Sequence) else (shape,)).apply((x,))[0]


def flatten(x: Operand) -> Variable:
    """Keep the first axis, and join all the others into one."""
    shape = as_array(x).shape
    return reshape(x, (*shape[:1], math.prod(shape[1:])))


def _shape_after(function: Callable[..., Array], x: Operand, *axes: Any) -> tuple[int, ...]:
    array = as_array(x)
    try:
        return function(array, *axes).shape
    except ValueError as error:
        raise ShapeError(f"{function.__name__} cannot take shape {array.shape}: {error}") from None


def expand_dims(x: Operand, axis: int | tuple[int, ...]) -> Variable:
    return reshape(x, _shape_after(np.expand_dims, x, axis))


def squeeze(x: Operand, axis: Axes = None) -> Variable:
    return reshape(x, _shape_after(np.squeeze, x, axis))


def transpose(x: Operand, axes: Sequence[int] | None = None) -> Variable:
    return Transpose(None if axes is None else tuple(axes)).apply((x,))[0]


def swapaxes(x: Operand, first: int, second: int) -> Variable:
    axes = list(range(len(_shape_after(np.swapaxes, x, first, second))))
    axes[first], axes[second] = axes[second], axes[first]
    return transpose(x, axes)


def broadcast_to(x: Operand, shape: Sequence[int]) -> Variable:
    return BroadcastTo(tuple(shape)).apply((x,))[0]


def gather(x: Operand, indices: Operand, axis: int = 0) -> Variable:
    """The slices of `x` at `indices` along an axis, like `np.take`. Indices may repeat."""
    return Gather(axis).apply((x, indices))[0]


def embedding(ids: Operand, weight: Operand) -> Variable:
    """The rows of `weight` at `ids`."""
    return Embed().apply((weight, ids))[0]


def concatenate(xs: Sequence[Operand], axis: int = 0) -> Variable:
    return Concatenate(axis).apply(_same_dtype(xs))[0]


def stack(xs: Sequence[Operand], axis: int = 0) -> Variable:
    return Stack(axis).apply(_same_dtype(xs))[0]


def split(x: Operand, sections: int | Sequence[int], axis: int = 0) -> tuple[Variable, ...]:
    """Like `np.split`: into that many equal parts, or before each of a list of positions."""
    shape = as_array(x).shape
    if not -len(shape) <= axis < len(shape):
        raise ShapeError(f"cannot split axis {axis} of shape {shape}")
    size = shape[axis]
    if not isinstance(sections, int | np.integer):
        ends = [0, *(slice(at).indices(size)[1] for at in sections), size]
        sizes = tuple(np.diff(ends).tolist())
        if min(sizes) < 0:
            raise ShapeError(f"the positions to split at must not fall, but are {list(sections)}")
    elif sections < 1 or size % sections:
        raise ShapeError(f"cannot split axis {axis} of shape {shape} into {sections} equal parts")
    else:
        sizes = (size // sections,) * sections
    return Split(sizes, axis).apply((x,))
