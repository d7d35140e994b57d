"""Have several operations write into the rows of one buffer, so that one call serves them all.

On small arrays a NumPy call costs more than its arithmetic. A "join" is such a buffer, and costs
nothing: each of its operands is computed in its row, and has no other reader.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import reduce

from .. import _ops as ops
from .._ir import UFUNCS, Carry, Loop, Node, Place, Users
from . import _layout

_SMALL = 1024  # past this many elements, the calls saved are worth less than the copies added


def gates(loop: Loop) -> int:
    """Products that go through the same element-wise operations, as gates do, go together."""
    nodes, users = loop.nodes(), loop.users()
    if sum(node.op == "call" for node in nodes) > 1:
        return 0  # their order might change
    depths: dict[Node, int] = {}
    groups: dict[Hashable, list[list[Node]]] = {}
    for node in nodes:
        if node.place is Place.STEP:
            depths[node] = 1 + max((depths.get(arg, 0) for arg in node.args), default=0)
            small = node.op == "matmul" and node.varies and node.size <= _SMALL
            if small and len(chain := _chain(node, users)) > 2:
                # Products of one depth cannot depend on each other.
                key = depths[node], node.shape, node.dtype, _form(chain[1]), _form(chain[2])
                groups.setdefault(key, []).append(chain)
    joined = [chains for chains in groups.values() if len(chains) > 1]
    ends: dict[Node, tuple[Node, int]] = {}
    for chains in joined:
        last = [chain[0] for chain in chains]
        _go_together(chains, Node("join", last, (len(last), *last[0].shape), last[0].dtype), ends)
    _read_rows(loop, ends)
    return sum(map(len, joined))


def cuts(loop: Loop) -> int:
    """Gates that are columns of one array are made contiguous by one copy, and go together too."""
    users, ends = loop.users(), dict[Node, tuple[Node, int]]()
    for node in loop.nodes():
        found = [user for user in dict.fromkeys(users[node]) if user and _is_gate(user)]
        if node.place is not Place.STEP or len(found) < 2 or len({x.shape for x in found}) > 1:
            continue
        groups: dict[Hashable, list[list[Node]]] = {}
        for gate in found:
            chain = _chain(gate, users)
            groups.setdefault((*map(_form, chain[1:3]),), []).append(chain)
        *rows, width = shape = found[0].shape
        parts = [chain[0].param[-1][0] // width for chains in groups.values() for chain in chains]
        whole = _layout.shuffle(node, math.prod(rows), parts, (len(parts), *shape), False)
        start = 0
        for chains in groups.values():
            if len(chains) > 1:
                _go_together(chains, ops.part(whole, 0, start, start + len(chains)), ends)
            else:
                ends[chains[0][0]] = whole, start
            start += len(chains)
    _read_rows(loop, ends)
    return len(ends)


def _is_gate(node: Node) -> bool:
    """Whether a step cuts it from an array's columns, as one of several of equal width."""
    if node.op != "index" or node.place is not Place.STEP or not 0 < node.size <= _layout.LARGEST:
        return False
    (start, _, step), width, whole = node.param[-1], node.shape[-1], node.args[0].shape
    aligned = step == 1 and start % width == whole[-1] % width == 0
    rows = all(cut == (0, n, 1) for cut, n in zip(node.param[:-1], whole, strict=False))
    return bool(aligned and rows and node.varies and node.size > width)


def _go_together(chains: list[list[Node]], whole: Node, ends: dict[Node, tuple[Node, int]]) -> None:
    """`whole` holds the chains' first values. `ends` learns where to find those that follow."""
    last = [chain[0] for chain in chains]
    for twins in list(zip(*chains, strict=False))[1:]:
        if len(set(map(_form, twins))) > 1:
            break
        columns = zip(*(node.args for node in twins), strict=True)
        whole = ops.ufunc(twins[0].op, *(_joined(column, whole) for column in columns))
        last = list(twins)
    ends.update((node, (whole, i)) for i, node in enumerate(last))


def _chain(node: Node, users: Users) -> list[Node]:
    """The node, and the element-wise operations that take it in turn with only hoisted values."""
    chain = [node]
    while len(users[node]) == 1 and (user := users[node][0]) and user.op in UFUNCS:
        fits = all(
            arg.place < Place.STEP
            and arg.dtype == node.dtype
            and (arg.op == "literal" or (arg.shape == node.shape and node.size <= _SMALL))
            for arg in user.args
            if arg is not node
        )
        if not fits or user.place is not Place.STEP or user.dtype != node.dtype:
            break
        chain.append(node := user)
    return chain


def _form(node: Node) -> Hashable:
    return node.op, *(repr(arg.param) if arg.op == "literal" else arg.place for arg in node.args)


def _joined(operands: Sequence[Node], whole: Node) -> Node:
    first = operands[0]
    if first.place is Place.STEP or first.op == "literal":
        return whole if first.place is Place.STEP else first
    rows = [Node("reshape", (x,), (1, *x.shape), x.dtype) for x in operands]
    joined = ops.concat(rows, 0)
    for node in (*rows, joined):
        node.place = first.place
    return joined


def _read_rows(loop: Loop, ends: dict[Node, tuple[Node, int]]) -> None:
    rows: dict[tuple[Node, Place], Node] = {}

    def row(node: Node, place: Place) -> Node:
        if node in ends and (node, place) not in rows:
            whole, i = ends[node]
            rows[node, place] = Node("row", (whole,), node.shape, node.dtype, i)
            rows[node, place].place = place
        return rows.get((node, place), node)

    for node in loop.nodes():
        node.args = tuple(row(arg, min(node.place, Place.AFTER)) for arg in node.args)
    loop.carries = {k: Carry(c.first, row(c.next, Place.STEP)) for k, c in loop.carries.items()}
    loop.stacks = [row(node, Place.AFTER) for node in loop.stacks]
    loop.kept = [row(node, Place.AFTER) for node in loop.kept]


def sums(loop: Loop, writes: Callable[[Node], bool]) -> int:
    """Three or more parts of a gradient are added up by one product with a row of ones."""
    users, done, count = loop.users(), set[Node](), 0
    for node in reversed(loop.nodes()):
        if node in done or node.op != "add" or node.place is not Place.STEP:
            continue
        if node.size < 2 or node.dtype.char not in "fd":
            continue
        parts, others, todo = list[Node](), list[Node](), list(node.args)
        while todo:
            term = todo.pop()
            alike = (term.shape, term.dtype, term.place) == (node.shape, node.dtype, node.place)
            # What never varies may yet be moved out of the steps, whichever passes ran.
            own = alike and term.varies and len(users[term]) == 1 and writes(term)
            if own and term.op == "add":
                done.add(term)
                todo += term.args
            else:
                (parts if own else others).append(term)
        if len(parts) > 2:
            one = ops.literal(1, node.dtype)
            ones = Node("copy", (one,), (len(parts),), node.dtype)
            ones.place = Place.ONCE
            whole = Node("join", parts, (len(parts), node.size), node.dtype)
            total = reduce(ops.add, others, Node("add_up", (ones, whole), node.shape, node.dtype))
            node.op, node.args, count = total.op, total.args, count + 1
    return count
