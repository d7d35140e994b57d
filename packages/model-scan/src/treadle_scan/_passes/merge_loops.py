"""Run independent loops of equal length as one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .. import _ops as ops
from .._ir import ELEMENTWISE, Carry, Loop, Node, Varies, ordered

_SMALL = 512  # past this many elements, the calls saved are worth less than the copies added
_BROADCASTING = ELEMENTWISE | {"broadcast"}
_AS_THEY_ARE = {"sigmoid", "relu", "softplus", "stop", "reshape", "concat", "matmul"}
_AS_THEY_ARE |= {"sum", "max", "min", "softmax", "log_softmax", "state"}


class Facts(NamedTuple):
    """What decides whether a loop can join others. `effects` are draws and unknown calls."""

    length: int
    truncate: int | None
    stops_early: bool
    effects: bool


def groups(loops: Sequence[Facts]) -> list[list[int]]:
    """Each loop joins the first group that it fits. Effects keep the order that they had."""
    found: list[list[int]] = []
    for i, loop in enumerate(loops):
        for at, group in enumerate(found):
            first, passed = loops[group[0]], [j for later in found[at:] for j in later]
            if (
                (first.length, first.truncate) == (loop.length, loop.truncate)
                and not (first.stops_early or loop.stops_early)
                and not (loop.effects and any(loops[j].effects for j in passed))
            ):
                group.append(i)
                break
        else:
            found.append([i])
    return found


def run(loops: Sequence[Loop]) -> tuple[Loop, list[str]]:
    """The results are all the loops' in turn, and so are the stacks."""
    if len(loops) == 1:
        return loops[0], []
    if (stacked := _stacked(loops)) is not None:
        return stacked, [f"loops of one form, with their operands stacked: {len(loops)}"]
    merged = Loop()
    for loop in loops:
        merged.carries.update(loop.carries)
        merged.results += loop.results
        merged.stacks += loop.stacks
        merged.extra += loop.extra
    return merged, [f"loops run side by side: {len(loops)}"]


def _stacked(loops: Sequence[Loop]) -> Loop | None:
    """If the loops do the same to different arrays, do it once, with a new first axis."""
    orders = [ordered(loop.roots(), _in_loop) for loop in loops]
    forms = {_form(loop, order) for loop, order in zip(loops, orders, strict=True)}
    inner = [node for node in orders[0] if _in_loop(node)]
    known = _BROADCASTING | _AS_THEY_ARE | {"transpose", "index"}
    if len(forms) > 1 or not inner or any(n.op not in known or n.size > _SMALL for n in inner):
        return None

    count, lifted = len(loops), dict[Node, Node]()
    for twins in zip(*orders, strict=True):
        node = twins[0]
        if _in_loop(node):
            lifted[node] = _lift(node, [lifted[arg] for arg in node.args], count)
        elif node.op == "final":
            lifted[node] = _lift(node, [], count)
        else:
            lifted[node] = ops.concat([ops.reshape(t, (1, *t.shape)) for t in twins], 0)

    def apart(field: str) -> list[Node]:
        return [
            ops.reshape(ops.part(lifted[first], 0, i, i + 1), own.shape)
            if first.varies >= Varies.WITH_STATE
            else own
            for i, loop in enumerate(loops)
            for first, own in zip(getattr(loops[0], field), getattr(loop, field), strict=True)
        ]

    carries = {k: Carry(lifted[c.first], lifted[c.next]) for k, c in loops[0].carries.items()}
    return Loop(carries, apart("results"), apart("stacks"), extra=apart("extra"))


def _in_loop(node: Node) -> bool:
    return node.varies is Varies.WITH_STATE


def _form(loop: Loop, order: list[Node]) -> tuple[object, ...]:
    at, keys = {node: i for i, node in enumerate(order)}, list(loop.carries)

    def form(node: Node) -> object:
        if node.op in ("state", "final"):
            return node.op, keys.index(node.param)
        return (node.op, node.param, *map(at.get, node.args)) if _in_loop(node) else None

    nodes = ((node.shape, node.dtype, form(node)) for node in order)
    return len(loop.extra), len(keys), len(loop.stacks), *map(at.get, loop.roots()), *nodes


def _lift(node: Node, args: list[Node], count: int) -> Node:
    param, rank = node.param, len(node.shape)
    if node.op in _BROADCASTING:
        args = [
            ops.reshape(arg, (count, *[1] * (rank - len(old.shape)), *old.shape))
            for arg, old in zip(args, node.args, strict=True)
        ]
    elif node.op == "transpose":
        param = (0, *(axis + 1 for axis in param))
    elif node.op == "index":
        param = ((0, count, 1), *param)
    return Node(node.op, args, (count, *node.shape), node.dtype, param)
