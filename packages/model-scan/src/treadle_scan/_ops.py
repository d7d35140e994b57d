"""Constructors of nodes, which work out shapes and dtypes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from ._ir import DType, Node, Shape

# For each axis, the (start, stop, step) of the range that it is cut to.
Ranges: TypeAlias = tuple[tuple[int, int, int], ...]
OBJECT = np.dtype(object)
_WIDE, _LARGE = 128, 4096  # from this width and size, a dot product of each row beats two passes
_ONE_CALL = 16_384  # a matrix product of this many multiplications costs no more than two calls


def literal(value: Any, dtype: DType) -> Node:
    return Node("literal", (), (), dtype, dtype.type(value).item())


def zeros(like: Node) -> Node:
    return broadcast(literal(0, like.dtype), like.shape)


def _common_shape(nodes: Sequence[Node]) -> Shape:
    shapes = {node.shape for node in nodes}
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)


def ufunc(op: str, *operands: Node | float) -> Node:
    """A number takes the dtype of the first node."""
    dtype = next(x.dtype for x in operands if isinstance(x, Node))
    args = [x if isinstance(x, Node) else literal(x, dtype) for x in operands]
    dtype = getattr(np, op).resolve_dtypes((*[arg.dtype for arg in args], None))[-1]
    return Node(op, args, _common_shape(args), dtype)


def add(a: Node | float, b: Node | float) -> Node:
    return ufunc("add", a, b)


def sub(a: Node | float, b: Node | float) -> Node:
    return ufunc("subtract", a, b)


def mul(*factors: Node | float) -> Node:
    return reduce(lambda a, b: ufunc("multiply", a, b), factors)  # type: ignore[return-value]


def div(a: Node | float, b: Node | float) -> Node:
    return ufunc("divide", a, b)


def neg(a: Node) -> Node:
    return ufunc("negative", a)


def where(condition: Node, a: Node, b: Node) -> Node:
    args = condition, a, b
    return Node("where", args, _common_shape(args), np.result_type(a.dtype, b.dtype))


def cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else Node("cast", (x,), x.shape, dtype)


def test(op: str, a: Node, b: Node | float) -> Node:
    """A comparison as ones and zeros of `a`'s dtype."""
    return cast(ufunc(op, a, b), a.dtype)


def unary(op: str, x: Node, param: Any = None) -> Node:
    return Node(op, (x,), x.shape, x.dtype, param)


def reshape(x: Node, shape: Shape) -> Node:
    if x.op == "reshape":
        x = x.args[0]
    return x if x.shape == shape else Node("reshape", (x,), shape, x.dtype)


def with_rank(x: Node, rank: int) -> Node:
    return reshape(x, (1,) * (rank - len(x.shape)) + x.shape)


def broadcast(x: Node, shape: Shape) -> Node:
    return x if x.shape == shape else Node("broadcast", (x,), shape, x.dtype)


def transpose(x: Node, axes: Sequence[int]) -> Node:
    if x.op == "transpose":
        x, axes = x.args[0], [x.param[axis] for axis in axes]
    if list(axes) == sorted(axes):
        return x
    return Node("transpose", (x,), tuple(x.shape[axis] for axis in axes), x.dtype, tuple(axes))


def swap(x: Node) -> Node:
    """Transpose each matrix of a stack."""
    rank = len(x.shape)
    return transpose(x, (*range(rank - 2), rank - 1, rank - 2))


def index(x: Node, ranges: Ranges) -> Node:
    if all(cut == (0, size, 1) for cut, size in zip(ranges, x.shape, strict=True)):
        return x
    return Node("index", (x,), tuple(len(range(*cut)) for cut in ranges), x.dtype, ranges)


def ranges(key: Sequence[Any], shape: Shape) -> Ranges | None:
    """What an index of integers, slices (as tuples), None and `...` cuts; None for any other."""
    parts = [part for part in key if part is not None]
    if not all(part is ... or type(part) in (int, tuple) for part in parts):
        return None
    at = parts.index(...) if ... in parts else len(parts)
    before, after = parts[:at], parts[at + 1 :]
    parts = [*before, *[(None,)] * (len(shape) - len(before) - len(after)), *after]
    cuts = [
        range(size)[slice(*part)] if type(part) is tuple else range(part % size, part % size + 1)
        for part, size in zip(parts, shape, strict=True)
    ]
    return tuple((r.start, r.stop, r.step) if r else (0, 0, 1) for r in cuts)


def part(x: Node, axis: int, start: int, stop: int) -> Node:
    ranges = [(0, size, 1) for size in x.shape]
    ranges[axis] = (start, stop, 1)
    return index(x, tuple(ranges))


def concat(parts: Sequence[Node], axis: int) -> Node:
    shape = list(parts[0].shape)
    shape[axis] = sum(node.shape[axis] for node in parts)
    dtype = np.result_type(*[node.dtype for node in parts])
    return Node("concat", parts, tuple(shape), dtype, axis % len(shape) - len(shape))


def fold_axes(op: str, x: Node, axes: Sequence[int]) -> Node:
    """The "sum", "max" or "min" over some axes, which stay, with size 1."""
    rank = len(x.shape)
    axes = sorted({axis % rank - rank for axis in axes if x.shape[axis] != 1})
    shape = tuple(1 if i - rank in axes else size for i, size in enumerate(x.shape))
    return Node(op, (x,), shape, x.dtype, tuple(axes)) if axes else x


def unbroadcast(x: Node, shape: Shape) -> Node:
    """Sum over the axes along which a value of this shape was broadcast to `x`'s."""
    full = (1,) * (len(x.shape) - len(shape)) + shape
    return reshape(fold_axes("sum", x, [i for i, size in enumerate(full) if size == 1]), shape)


def matmul(a: Node, b: Node) -> Node:
    """Both have two axes or more."""
    if len(a.shape) > 2 and len(b.shape) == 2:
        rows = reshape(a, (int(np.prod(a.shape[:-1])), a.shape[-1]))
        return reshape(matmul(rows, b), (*a.shape[:-1], b.shape[1]))
    rank = max(len(a.shape), len(b.shape))
    a, b = with_rank(a, rank), with_rank(b, rank)
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    return Node("matmul", (a, b), shape, np.result_type(a.dtype, b.dtype))


def take(table: Node, ids: Node, negative: bool) -> Node:
    """Rows of a table. `negative` says whether an index may count from the end."""
    return Node("take", (table, ids), ids.shape + table.shape[1:], table.dtype, negative)


def pick(call: Node, i: int, shape: Shape, dtype: DType) -> Node:
    return Node("pick", (call,), shape, dtype, i)


def sigmoid_divisor(x: Node) -> Node:
    """`1 / sigmoid(x)`. It may overflow, which does no harm to a quotient."""
    return add(ufunc("exp", mul(x, -1)), 1)


def _row_products(x: Node, factor: float) -> Node:
    """Each row's sum times a number. A product is several times as fast as a reduction."""
    return matmul(x, broadcast(literal(factor, x.dtype), (x.shape[1], 1)))


def row_dots(a: Node, b: Node) -> Node:
    """The dot product of each row of one matrix with that row of another, as a column."""
    rows, width = a.shape
    for x, gain in (a.args, a.args[::-1]) if a.op == "multiply" else ():
        if gain.shape == (width,) and not gain.varies:  # whose own gradient needs `x * b` too
            return matmul(mul(x, b), reshape(gain, (width, 1)))
    if width >= _WIDE and a.size >= _LARGE:
        return Node("row_dots", (a, b), (rows, 1), a.dtype)
    return _row_products(ufunc("square", a) if a is b else mul(a, b), 1)


def _centred(x: Node) -> Node:
    """Rows less their means. The rows of a product are centred if those of its weights are."""
    width = x.shape[-1]
    if not x.varies:
        return reshape(unary("center", reshape(x, (x.size // width, width))), x.shape)
    if not _of_weights(x):
        return unary("center", x)
    if x.op == "add":
        return add(*map(_centred, x.args))
    return matmul(x.args[0], _centred(x.args[1]))


def _of_weights(x: Node, depth: int = 0) -> bool:
    if x.op == "add" and depth < 8:
        wide = all(arg.shape[-1:] == x.shape[-1:] for arg in x.args)
        return wide and all(not arg.varies or _of_weights(arg, depth + 1) for arg in x.args)
    return x.op == "matmul" and len(x.shape) == 2 and not x.args[1].varies


def layer_norm(
    x: Node, width: int, gain: Node | None, bias: Node | None, eps: float, centre: bool = True
) -> Node:
    """Normalise each run of `width` elements. Rows get length 1, and the gain makes up for it."""
    rows = reshape(x, (x.size // width, width))
    rows = _centred(rows) if centre else rows
    scale = ufunc("power", add(row_dots(rows, rows), eps * width), -0.5)
    y = Node("normalize", (rows, unary("stop", scale)), rows.shape, x.dtype)
    y = mul(y, mul(reshape(gain, (width,)), width**0.5) if gain else width**0.5)
    return reshape(add(y, reshape(bias, (width,))) if bias else y, x.shape)


def expand(node: Node) -> Node:
    """Spell out an operation that was kept whole only for the sake of its gradient."""
    match node.op, node.args:
        case "sigmoid", (x,):
            return div(1, sigmoid_divisor(x))
        case "relu", (x,):
            return ufunc("maximum", x, 0)
        case "softplus", (x,):
            tail = ufunc("log1p", ufunc("exp", neg(ufunc("absolute", x))))
            return add(ufunc("maximum", x, 0), tail)
        case "center", (x,):
            width = x.shape[1]
            if x.varies and x.size * width <= _ONE_CALL:
                return matmul(x, sub(Node("identity", (), (width, width), x.dtype), 1 / width))
            return sub(x, _row_products(x, 1 / width))
        case "normalize", (x, scale):
            return mul(x, scale)
        case "stop", (x,):
            return x
    return node
