"""Operations that move values without changing them: reshaping, indexing, joining, splitting."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ._arrays import Array, Arrays, Axes, Gradients, unbroadcast
from ._context import ShapeError
from ._tape import (
    Gather,
    Identity,
    Operand,
    Operation,
    Reshape,
    Transpose,
    Variable,
    alike,
    as_array,
    join_key,
    split_key,
)


class BroadcastTo(Operation):
    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape

    def forward(self, inputs: Arrays) -> Arrays:
        return (np.broadcast_to(inputs[0], self.shape),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        return (unbroadcast(grad_outputs[0], inputs[0].shape),)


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


class _Assignment(Operation):
    """A copy of its first input, in part changed by its second; any other inputs are indices."""

    def __init__(self, key: tuple[Any, ...], slots: tuple[int, ...]) -> None:
        self.key = key
        self.slots = slots


class AddAt(_Assignment):
    def forward(self, inputs: Arrays) -> Arrays:
        y, key = inputs[0].copy(), join_key(self.key, self.slots, inputs[2:])
        values = np.broadcast_to(inputs[1], y[key].shape)
        if self.slots:
            np.add.at(y, key, values)
        else:
            y[key] += values
        return (y,)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        (g,), key = grad_outputs, join_key(self.key, self.slots, inputs[2:])
        return (g, unbroadcast(g[key], inputs[1].shape), *[None] * len(self.slots))


class SetAt(_Assignment):
    def forward(self, inputs: Arrays) -> Arrays:
        y, key = inputs[0].copy(), join_key(self.key, self.slots, inputs[2:])
        values = np.broadcast_to(inputs[1], y[key].shape)
        if not self.slots:
            y[key] = values
            return (y,)
        # Where an index repeats, the value and the gradient must agree on which write counts.
        places = np.arange(y.size).reshape(y.shape)[key].ravel()
        last = len(places) - 1 - np.unique(places[::-1], return_index=True)[1]
        y.put(places[last], values.ravel()[last])
        self.saved = np.zeros(values.shape, bool)
        self.saved.put(last, True)
        return (y,)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        (g,), key = grad_outputs, join_key(self.key, self.slots, inputs[2:])
        rest, written = np.array(g), np.where(self.saved, g[key], 0) if self.slots else g[key]
        rest[key] = 0
        return (rest, unbroadcast(written, inputs[1].shape), *[None] * len(self.slots))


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
    return xs if first is None else [alike(first, x)[1] for x in xs]


def identity(x: Operand) -> Variable:
    """Return the same values, as a new node in the graph.

    Args:
        x: The input.

    Example:
        >>> identity([1.0, 2.0]).data
        array([1., 2.])
    """
    return Identity().apply((x,))[0]


def reshape(x: Operand, shape: int | Sequence[int]) -> Variable:
    """Give the values another shape.

    Args:
        x: The input.
        shape: The new shape. One size may be -1.

    Example:
        >>> reshape(np.ones(6), (2, -1)).shape
        (2, 3)
    """
    return Reshape(tuple(shape) if isinstance(shape, Sequence) else (shape,)).apply((x,))[0]


def flatten(x: Operand) -> Variable:
    """Keep the first axis, and join all the others into one.

    Args:
        x: The input.

    Example:
        >>> flatten(np.ones((2, 3, 4))).shape
        (2, 12)
    """
    shape = as_array(x).shape
    return reshape(x, (*shape[:1], math.prod(shape[1:])))


def _shape_after(function: Callable[..., Array], x: Operand, *axes: Any) -> tuple[int, ...]:
    array = as_array(x)
    try:
        return function(array, *axes).shape
    except ValueError as error:
        raise ShapeError(f"{function.__name__} cannot take shape {array.shape}: {error}") from None


def expand_dims(x: Operand, axis: int | tuple[int, ...]) -> Variable:
    """Insert axes of size 1.

    Args:
        x: The input.
        axis: The position of the new axis, or several.

    Example:
        >>> expand_dims(np.ones(3), 0).shape
        (1, 3)
    """
    return reshape(x, _shape_after(np.expand_dims, x, axis))


def squeeze(x: Operand, axis: Axes = None) -> Variable:
    """Remove axes of size 1.

    Args:
        x: The input.
        axis: The axis or axes to remove. By default, all of size 1.

    Example:
        >>> squeeze(np.ones((1, 3, 1))).shape
        (3,)
    """
    return reshape(x, _shape_after(np.squeeze, x, axis))


def transpose(x: Operand, axes: Sequence[int] | None = None) -> Variable:
    """Reorder the axes.

    Args:
        x: The input.
        axes: The new order. By default, the reverse.

    Example:
        >>> transpose(np.ones((2, 3, 4)), (1, 0, 2)).shape
        (3, 2, 4)
    """
    return Transpose(None if axes is None else tuple(axes)).apply((x,))[0]


def swapaxes(x: Operand, first: int, second: int) -> Variable:
    """Exchange two axes.

    Args:
        x: The input.
        first: One axis.
        second: The other axis.

    Example:
        >>> swapaxes(np.ones((2, 3, 4)), 0, -1).shape
        (4, 3, 2)
    """
    axes = list(range(len(_shape_after(np.swapaxes, x, first, second))))
    axes[first], axes[second] = axes[second], axes[first]
    return transpose(x, axes)


def broadcast_to(x: Operand, shape: Sequence[int]) -> Variable:
    """Repeat the values to fill a shape, by NumPy's broadcasting rules.

    Args:
        x: The input.
        shape: The result's shape.

    Example:
        >>> broadcast_to(np.ones(3), (2, 3)).shape
        (2, 3)
    """
    return BroadcastTo(tuple(shape)).apply((x,))[0]


def gather(x: Operand, indices: Operand, axis: int = 0) -> Variable:
    """Take slices along an axis, like `np.take`.

    Args:
        x: The input.
        indices: Integer positions. They may repeat.
        axis: The axis to index.

    Example:
        >>> gather([1.0, 2.0, 3.0], [2, 0, 2]).data
        array([3., 1., 3.])
    """
    return Gather(axis).apply((x, indices))[0]


def embedding(ids: Operand, weight: Operand) -> Variable:
    """Look up rows of a table.

    Args:
        ids: Row numbers, in any shape. A negative one is an error.
        weight: The table, shaped (symbols, size).

    Example:
        >>> embedding([[0, 9]], np.ones((10, 4))).shape
        (1, 2, 4)
    """
    return Embed().apply((weight, ids))[0]


def set_at(x: Operand, key: Any, value: Operand) -> Variable:
    """Return a copy of `x` with `x[key] = value`. If an index repeats, the last value is kept.

    Args:
        x: The input, which is not changed.
        key: Any NumPy index. Write slices with `np.s_`.
        value: The new values, broadcast to the shape of `x[key]`.

    Example:
        >>> set_at(np.zeros(4), np.s_[1:3], 5.0).data
        array([0., 5., 5., 0.])
    """
    template, slots, indices = split_key(key)
    return SetAt(template, slots).apply((*alike(x, value), *indices))[0]


def add_at(x: Operand, key: Any, value: Operand) -> Variable:
    """Return a copy of `x` with `x[key] += value`. If an index repeats, every value is added.

    Args:
        x: The input, which is not changed.
        key: Any NumPy index. Write slices with `np.s_`.
        value: The values to add, broadcast to the shape of `x[key]`.

    Example:
        >>> add_at(np.zeros(3), [0, 2, 2], 1.0).data
        array([1., 0., 2.])
    """
    template, slots, indices = split_key(key)
    return AddAt(template, slots).apply((*alike(x, value), *indices))[0]


def concatenate(xs: Sequence[Operand], axis: int = 0) -> Variable:
    """Join inputs along an existing axis.

    Args:
        xs: The inputs.
        axis: The axis to join along.

    Example:
        >>> concatenate([[1.0], [2.0, 3.0]]).data
        array([1., 2., 3.])
    """
    return Concatenate(axis).apply(_same_dtype(xs))[0]


def stack(xs: Sequence[Operand], axis: int = 0) -> Variable:
    """Join inputs of one shape along a new axis.

    Args:
        xs: The inputs.
        axis: The position of the new axis.

    Example:
        >>> stack([np.ones(3), np.zeros(3)]).shape
        (2, 3)
    """
    return Stack(axis).apply(_same_dtype(xs))[0]


def split(x: Operand, sections: int | Sequence[int], axis: int = 0) -> tuple[Variable, ...]:
    """Cut an input into parts, like `np.split`.

    Args:
        x: The input.
        sections: The number of equal parts, or a list of the positions to cut at.
        axis: The axis to cut.

    Example:
        >>> [part.shape for part in split(np.ones(5), [2])]
        [(2,), (3,)]
    """
    shape = as_array(x).shape
    if not -len(shape) <= axis < len(shape):
        raise ShapeError(f"cannot split axis {axis} of shape {shape}")
    size = shape[axis]
    if not isinstance(sections, int | np.integer):
        ends = [0, *(slice(at).indices(size)[1] for at in sections), size]
        sizes = tuple(np.diff(ends).tolist())
        if min(sizes) < 0:
            raise ShapeError(
                f"the positions to split at must not decrease, but are {list(sections)}"
            )
    elif sections < 1 or size % sections:
        raise ShapeError(f"cannot split axis {axis} of shape {shape} into {sections} equal parts")
    else:
        sizes = (size // sections,) * sections
    return Split(sizes, axis).apply((x,))
