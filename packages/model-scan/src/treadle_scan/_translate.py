"""From a record of the NumPy engine's operations to the intermediate form."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import _ops as ops
from ._ir import UFUNCS, Carry, DType, Loop, Node, Shape, Slot

Spec = tuple[Shape, DType]

_UFUNCS = {
    **{"Add": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide", "Pow": "power"},
    **{"Neg": "negative", "Abs": "absolute"},
    **{name.title(): name for name in ("maximum", "minimum", "exp", "log", "sqrt", "square")},
    **{name.title(): name for name in ("sin", "cos", "tanh")},
}
_WHOLE = {"Sigmoid": "sigmoid", "ReLU": "relu", "Softplus": "softplus"}
# The operations whose options are read here. Those of any other are no part of the structure.
WITH_OPTIONS = frozenset(
    {"Compare", "Transpose", "Concatenate", "Stack", "Split", "Gather", "Embed", "GetItem"}
    | {"Sum", "Mean", "Max", "Min", "Softmax", "LogSoftmax", "LeakyReLU", "LayerNormalization"}
)
_GELU_SCALE, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


# A traced operation: the engine's class (None for a user's), its options, operands and results,
# and whether it stops the gradient. Results are numbered in turn from 0; `~i` refers to slot i.
# A plain tuple, as one is made for each operation at every call.
Operation = tuple[
    str | None, tuple[tuple[str, Hashable], ...], tuple[int, ...], tuple[Spec, ...], bool
]


class Record(NamedTuple):
    """All that the code for a step depends on. The first slots are the carries' first values."""

    slots: tuple[tuple[str, Shape, DType, bool], ...]  # each one's leaf, and if it is constant
    operations: tuple[Operation, ...]
    nexts: tuple[int, ...]
    stacks: tuple[int, ...]
    reported: tuple[int, ...]  # stacked as well, with no gradient
    until: int | None


def translate(record: Record, same: Sequence[int], slot: int, operation: int) -> Loop:
    """`slot` and `operation` are the numbers that this record's begin at, among several."""
    loop, values = Loop(), dict[int, Node]()
    firsts = []
    for i, (op, shape, dtype, constant) in enumerate(record.slots):
        leaf = values[~i] = Node(op, (), shape, dtype, Slot(slot + i, same[slot + i], constant))
        if i < len(record.nexts):
            firsts.append(leaf)
            values[~i] = Node("state", (), shape, dtype, slot + i)
            loop.results.append(Node("final", (), shape, dtype, slot + i))
    for at, (name, options, operands, specs, stopped) in enumerate(record.operations, operation):
        args = [values[arg] for arg in operands]
        results = _known(name, dict(options), args, specs)
        if tuple((node.shape, node.dtype) for node in results) != specs:
            call = Node("call", args, (), ops.OBJECT, at)
            loop.extra.append(call)
            results = [ops.pick(call, i, *spec) for i, spec in enumerate(specs)]
        for node in results:
            values[len(values) - len(record.slots)] = ops.unary("stop", node) if stopped else node

    for i, (first, following) in enumerate(zip(firsts, record.nexts, strict=True)):
        loop.carries[slot + i] = Carry(first, values[following])
    loop.stacks = [values[y] for y in record.stacks]
    loop.stacks += [ops.unary("stop", values[y]) for y in record.reported]
    loop.until = None if record.until is None else values[record.until]
    used = set(loop.nodes())
    loop.extra += [node for node in values.values() if node not in used]
    return loop


def _known(name: str | None, options: Any, args: list[Node], results: Sequence[Spec]) -> list[Node]:
    """The nodes for an operation, or none if it has to be an opaque call."""
    if name == "Split":
        ends = np.cumsum([0, *options["sizes"]]).tolist()
        return [ops.part(args[0], options["axis"], *ends[i : i + 2]) for i in range(len(results))]
    if name is None or len(results) != 1:
        return []
    node = _arithmetic(name, options, args, results[0]) or _shaping(
        name, options, args, results[0][0]
    )
    node = node or (_of_floats(name, options, args[0], results[0][0]) if args[0].is_float else None)
    return [node] if node else []


def _arithmetic(name: str, options: Any, args: list[Node], result: Spec) -> Node | None:
    if (op := _UFUNCS.get(name) or options.get("ufunc")) in UFUNCS:
        return ops.ufunc(op, *args)
    match name, args:
        case "LayerNormalization", [x, gain, bias] if x.size and x.dtype.char in "fd":
            alike = {(each.shape, each.dtype) for each in (gain, bias)} == {(x.shape[-1:], x.dtype)}
            return ops.layer_norm(x, x.shape[-1], gain, bias, options["eps"]) if alike else None
        case "OneMinus", [x]:
            return ops.sub(ops.literal(1, result[1]), x)
        case "Cast", [x]:
            return ops.cast(x, result[1])
        case "Where", [condition, a, b]:
            return ops.where(condition, a, b)
        case "MatMul", [a, b]:
            b = b if len(b.shape) > 1 else ops.reshape(b, (*b.shape, 1))
            return ops.reshape(ops.matmul(ops.with_rank(a, 2), b), result[0])
        case "Affine", [x, weight, *bias]:
            y = ops.reshape(ops.matmul(ops.with_rank(x, 2), ops.swap(weight)), result[0])
            return ops.add(y, *bias) if bias else y
    return None


def _shaping(name: str, options: Any, args: list[Node], shape: Shape) -> Node | None:
    x, axis = args[0], options.get("axis")
    match name:
        case "Identity" | "Reshape":
            return ops.reshape(x, shape)
        case "StopGradient":
            return ops.unary("stop", x)
        case "Transpose":
            axes = options["axes"] or range(len(shape))[::-1]
            return ops.transpose(x, [int(each) % len(shape) for each in axes])
        case "BroadcastTo":
            return ops.broadcast(x, shape)
        case "Concatenate" if axis is not None:
            return ops.concat(args, int(axis))
        case "Stack":
            axis = int(axis) % len(shape)
            return ops.concat(
                [ops.reshape(a, (*shape[:axis], 1, *shape[axis + 1 :])) for a in args], axis
            )
        case "Gather" | "Embed" if axis == 0 and x.shape:
            return ops.take(x, args[1], name == "Gather")
        case "GetItem" if (
            len(args) == 1 and (ranges := ops.ranges(options["key"], x.shape)) is not None
        ):
            return ops.reshape(ops.index(x, ranges), shape)
    return None


def _of_floats(name: str, options: Any, x: Node, shape: Shape) -> Node | None:
    axis, rank = options.get("axis"), len(x.shape)
    if name in _WHOLE:
        return ops.unary(_WHOLE[name], x)
    match name:
        case "Sum" | "Mean" | "Max" | "Min" if rank and x.size:
            axes = range(rank) if axis is None else np.ravel(axis).tolist()
            y = ops.fold_axes("sum" if name == "Mean" else name.lower(), x, axes)
            return ops.reshape(ops.mul(y, y.size / x.size) if name == "Mean" else y, shape)
        case "Softmax" | "LogSoftmax" if rank and type(axis) is int:
            return ops.unary(
                "softmax" if name == "Softmax" else "log_softmax", x, axis % rank - rank
            )
        case "LeakyReLU":
            return ops.where(ops.ufunc("greater", x, 0), x, ops.mul(x, options["slope"]))
        case "SiLU":
            return ops.mul(x, ops.unary("sigmoid", x))
        case "GELU":
            inner = ops.mul(x, _GELU_SCALE, ops.add(ops.mul(x, x, _GELU_CUBIC), 1))
            return ops.mul(x, ops.unary("sigmoid", inner))
    return None
