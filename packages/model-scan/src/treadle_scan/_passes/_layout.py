"""Give NumPy's calls in a step contiguous operands of one shape.

A call on such operands costs a third of one that broadcasts or strides, and a copy costs less than
the difference.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from .. import _ops as ops
from .._ir import UFUNCS, Loop, Node, Place, Shape, is_dense

LARGEST = 16_384  # past this many elements, a copy costs more than it saves
_LONGEST_SUM = 4096  # past this many terms, NumPy's pairwise sum is more accurate than a product


def shuffle(x: Node, rows: int, parts: Sequence[int], shape: Shape, packs: bool) -> Node:
    """Make each of these parts of `x`'s rows contiguous, or with `packs`, do the opposite."""
    width = math.prod(shape) // (rows * len(parts))
    form = rows, (*parts,), x.size // (rows * width), packs
    order = Node("order", (), (rows * len(parts),), np.dtype(np.intp), form)
    pieces = Node("reshape", (x,), (x.size // width, width), x.dtype)
    return Node("shuffle", (pieces, order), shape, x.dtype)


def concatenations(loop: Loop, writes: Callable[[Node], bool]) -> int:
    """Equal parts are computed in the rows of one buffer, and one call puts them side by side."""
    users, count = loop.users(), 0
    for node in loop.nodes():
        if node.op != "concat" or node.param != -1 or node.place is not Place.STEP:
            continue
        alike = {(x.shape, x.dtype) for x in node.args} == {(node.args[0].shape, node.dtype)}
        own = [x.place is Place.STEP and len(users[x]) == 1 and writes(x) for x in node.args]
        if alike and all(x.varies for x in node.args) and any(own) and 0 < node.size <= LARGEST:
            parts = [
                x if mine else ops.unary("copy", x) for x, mine in zip(node.args, own, strict=True)
            ]
            whole = Node("join", parts, (len(parts), parts[0].size), node.dtype)
            new = shuffle(whole, node.size // node.shape[-1], range(len(parts)), node.shape, True)
            node.op, node.args, node.param, count = new.op, new.args, None, count + 1
    return count


def sums(loop: Loop) -> int:
    """A matrix is summed along an axis by a product with ones, which is several times as fast."""
    count = 0
    for node in loop.nodes():
        if node.op != "sum" or node.place is not Place.STEP or node.dtype.char not in "fd":
            continue
        (x,), (axis, *others) = node.args, node.param
        if len(x.shape) == 2 and not others and x.size and x.shape[axis] <= _LONGEST_SUM:
            shape = (x.shape[1], 1) if axis == -1 else (1, x.shape[0])
            ones = Node("copy", (ops.literal(1, x.dtype),), shape, x.dtype)
            ones.place = Place.ONCE
            node.op, node.param, count = "matmul", None, count + 1
            node.args = (x, ones) if axis == -1 else (ones, x)
    return count


def operands(loop: Loop) -> int:
    """Copy each operand that an element-wise operation would broadcast, or read with gaps."""
    copies: dict[tuple[Node, Shape], Node] = {}

    def laid(x: Node, shape: Shape) -> Node:
        if not x.shape or not x.varies or (x.shape == shape and is_dense(x)):
            return x
        if (x, shape) not in copies:
            source = x.args[0] if x.op == "broadcast" else x
            copies[x, shape] = Node("copy", (source,), shape, x.dtype)
        return copies[x, shape]

    for node in loop.nodes():
        if node.op in UFUNCS and node.place is Place.STEP and 1 < node.size <= LARGEST:
            node.args = tuple(laid(x, node.shape) for x in node.args)
    return len(copies)
