"""Compute what depends on no step once, and lay it out as the steps will want it."""

from __future__ import annotations

from collections import Counter

from .. import _ops as ops
from .._ir import ELEMENTWISE, VIEWS, Loop, Node, Place, Varies
from ._regroup import regroup

_SPREAD = 16_384  # up to this many elements, a full operand is quicker than a broadcast one
_SMALL = 4096  # up to this many, one product and a copy are quicker than four products


def cut_weights(loop: Loop) -> list[str]:
    """Cut the weights, not their product: NumPy is slow on gates that are columns of one matrix.

    This comes before differentiation, so that the backward loop has no gates to put together.
    """
    users = loop.users()
    cuttable: set[Node] = set()
    for node in reversed(loop.nodes()):
        readers = users[node]
        if (
            node.varies
            and 0 < len(readers) <= 8
            and not (loop.on_numpy and len(readers) > 3 and node.size <= _SMALL)
            and all(r and ((r in cuttable and r.op != "matmul") or _is_cut(r)) for r in readers)
            and len({r.param for r in readers if r}) == len(readers)
            and (node.op == "add" or (node.op == "matmul" and not node.args[1].varies))
        ):
            cuttable.add(node)
    whole: dict[Node, int] = {}
    count = 0

    def columns(node: Node, start: int, stop: int) -> Node:
        nonlocal count
        if not node.shape or node.shape[-1] == 1:
            return node
        if node not in whole:
            return ops.part(node, -1, start, stop)
        if node.op == "add":
            return ops.add(*(columns(arg, start, stop) for arg in node.args))
        count += 1
        return ops.matmul(node.args[0], ops.part(node.args[1], -1, start, stop))

    def rule(old: Node, node: Node) -> Node:
        depth = max((whole.get(arg, 0) for arg in node.args), default=0)
        if old in cuttable and (node.op == "matmul" or 0 < depth < 16):
            whole[node] = depth + 1
        elif _is_cut(node) and depth:
            return columns(node.args[0], *node.param[-1][:2])
        return node

    loop.rewrite(rule)
    return [f"weights cut in place of their product: {count}"] if count else []


def _is_cut(node: Node) -> bool:
    return (
        node.op == "index"
        and node.param[-1][2] == 1
        and all(r == (0, n, 1) for r, n in zip(node.param[:-1], node.args[0].shape, strict=False))
    )


def run(loop: Loop) -> list[str]:
    regroup(loop, Varies.NEVER)
    moved: Counter[str] = Counter()
    for node in loop.nodes():
        if not node.varies and node.place is not Place.ONCE:
            node.place = Place.ONCE
            moved[node.op] += node.op not in VIEWS
    return [f"{op}: {count}" for op, count in moved.items() if count]


def lay_out(loop: Loop) -> list[str]:
    """Give the operations that stay in the loop contiguous operands of their own shape."""
    copies: dict[tuple[Node, tuple[int, ...]], Node] = {}

    def laid(arg: Node, shape: tuple[int, ...]) -> Node:
        if arg.place is not Place.ONCE or (arg.shape == shape and arg.op not in VIEWS):
            return arg
        if (arg, shape) not in copies:
            copies[arg, shape] = copy = Node("copy", (arg,), shape, arg.dtype)
            copy.place = Place.ONCE
        return copies[arg, shape]

    for node in loop.nodes():
        if not Place.ONCE < node.place < Place.END:
            continue
        if node.op == "matmul":
            node.args = tuple(laid(arg, arg.shape) for arg in node.args)
        elif node.op in ELEMENTWISE and node.size <= _SPREAD:
            node.args = tuple(laid(arg, node.shape) if arg.shape else arg for arg in node.args)
    return [f"operands laid out for the steps: {len(copies)}"] if copies else []
