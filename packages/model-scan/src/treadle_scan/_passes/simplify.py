"""Fold constants, drop what is unused, and merge equal inputs, expressions and outputs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable
from copy import copy
from itertools import product

import numpy as np

from .. import _ops as ops
from .._ir import UFUNCS, Loop, Node, Place, Varies, ordered


def run(loop: Loop) -> list[str]:
    done: Counter[str] = Counter()
    _drop_unused(loop, done)
    _merge_carries(loop, done)
    _merge_and_fold(loop, {}, done)
    done["merged equal outputs"] = len(loop.stacks) - len(set(loop.stacks))
    return [f"{what}: {count}" for what, count in done.items() if count]


def shorten_gates(loop: Loop) -> list[str]:
    """`x * sigmoid(a)` is one division, and `(1 - z) * x + z * y` is `x + z * (y - x)`.

    This comes after differentiation, as the gradient of a quotient by infinity would be NaN.
    """
    users, count = loop.users(), 0

    def gated(gate: Node, x: Node) -> Node:
        nonlocal count
        count += 1
        return ops.div(x, ops.sigmoid_divisor(gate.args[0]))

    done: dict[Node, Node] = {}

    def rule(old: Node, node: Node) -> Node:
        if node.varies is Varies.WITH_STATE and all(a.dtype == node.dtype for a in node.args):
            for gate, x in _both_ways(node, "multiply"):
                if gate.op == "sigmoid" and gate.varies is Varies.WITH_STATE:
                    node = gated(gate, x)
                    break
            if (blend := _blend(old)) and all(len(users[arg]) == 1 for arg in old.args):
                gate, x, y = (done[each] for each in blend)
                node = ops.add(x, gated(gate, ops.sub(y, x)))
        done[old] = node
        return node

    loop.rewrite(rule)
    return [f"gates shortened: {count}"] if count else []


def mask_bits(loop: Loop) -> list[str]:
    """A gradient's `where(c, g, 0)` is an `and` of its bits, which is several times as fast."""
    count = 0

    def rule(old: Node, node: Node) -> Node:
        nonlocal count
        if node.op != "where" or node.dtype.char not in "fd" or node.args[0].dtype != bool:
            return node
        integer = np.dtype(f"i{node.dtype.itemsize}")
        ones = ops.cast(node.args[0], integer)
        for g, zero, mask in (*node.args[1:], ops.neg(ones)), (*node.args[:0:-1], ops.sub(ones, 1)):
            if zero.op == "literal" and zero.param == 0 and g.dtype == node.dtype:
                count += 1
                kept = ops.ufunc("bitwise_and", Node("bits", (g,), g.shape, integer), mask)
                return Node("bits", (kept,), node.shape, node.dtype)
        return node

    if loop.backward and loop.on_numpy:
        loop.rewrite(rule)
    return [f"choices made by a mask of bits: {count}"] if count else []


def move_scales(loop: Loop) -> list[str]:
    """If a gradient's rows are scaled and then only multiplied by matrices, scale the narrow side.

    A layer norm that follows a linear layer has such a gradient.
    """
    users, moved = loop.users(), dict[Node, tuple[Node, ...]]()
    for node in loop.nodes() if loop.backward else ():
        for x, scale in _both_ways(node, "multiply") if len(node.shape) == 2 else ():
            fits = (x.shape, scale.shape, x.dtype) == (node.shape, (node.shape[0], 1), scale.dtype)
            if fits and sum(_narrow_side(node, user) for user in users[node]) < x.shape[1]:
                moved[node] = x, scale
    done: dict[Node, Node] = {}

    def rule(old: Node, node: Node) -> Node:
        for at, arg in enumerate(old.args):
            if arg in moved:
                x, scale = (done[each] for each in moved[arg])
                if node.op == "sum":
                    node = ops.matmul(ops.swap(scale), x)
                elif at:
                    node = ops.matmul(ops.swap(ops.mul(ops.swap(node.args[0]), scale)), x)
                else:
                    node = ops.mul(ops.matmul(x, node.args[1]), scale)
                break
        done[old] = node
        return node

    if moved:
        loop.rewrite(rule)
    return [f"scales moved across products: {len(moved)}"] if moved else []


def _narrow_side(scaled: Node, user: Node | None) -> float:
    """How many columns `user` would scale in place of those of `scaled`."""
    if user and user.op == "sum" and user.param == (-2,):
        return 0
    if user and user.op == "matmul" and user.args[0] is not user.args[1]:
        return user.shape[user.args[0] is scaled]
    return math.inf


def _both_ways(node: Node, op: str) -> list[tuple[Node, ...]]:
    return [node.args, node.args[::-1]] if node.op == op else []


def _blend(node: Node) -> tuple[Node, Node, Node] | None:
    for left, right in _both_ways(node, "add"):
        for (rest, x), (gate, y) in product(*(_both_ways(n, "multiply") for n in (left, right))):
            if gate.op == "sigmoid" and rest.op == "subtract" and rest.args[1] is gate:
                one = rest.args[0]
                if one.op == "literal" and one.param == 1 and gate.varies is Varies.WITH_STATE:
                    return gate, x, y
    return None


def _drop_unused(loop: Loop, done: Counter[str]) -> None:
    before, carries = loop.nodes(), loop.carries
    loop.extra = [node for node in loop.extra if node.op == "call"]  # these may have effects
    loop.carries = {}
    while (needed := {n.param for n in loop.nodes() if n.op in ("state", "final")}) != set(
        loop.carries
    ):
        loop.carries = {k: carry for k, carry in carries.items() if k in needed}
    unused = set(before).difference(loop.nodes())
    done["dropped unused inputs"] = sum(node.op in ("input", "sequence") for node in unused)
    done["dropped unused operations"] = sum(bool(node.args) for node in unused)
    done["dropped unused carries"] = len(carries) - len(loop.carries)


def _merge_carries(loop: Loop, done: Counter[str]) -> None:
    """Suppose that carries which start equal stay equal, and part them until that holds."""
    leaders = dict.fromkeys(loop.carries, -1)
    signs = {k: _start(first) or k for k, (first, _) in loop.carries.items()}
    while True:
        firsts: dict[Hashable, int] = {}
        parted = {k: firsts.setdefault((leaders[k], signs[k]), k) for k in leaders}
        if len(firsts) == len(leaders):
            return
        if parted == leaders:
            break
        leaders, trial = parted, copy(loop)
        _merge_and_fold(trial, leaders, Counter())
        signs = {k: carry.next for k, carry in trial.carries.items()}
    done["merged equal carries"] = len(leaders) - len(firsts)
    _merge_and_fold(loop, leaders, done)
    loop.carries = {k: carry for k, carry in loop.carries.items() if leaders[k] == k}


def _start(first: Node) -> Hashable:
    """What carries share if they are sure to start equal."""
    if first.op == "broadcast" and first.args[0].op == "literal":
        return repr(first.args[0].param), first.shape, first.dtype
    return ("input", first.param.same) if first.op == "input" else None


def _merge_and_fold(loop: Loop, leaders: dict[int, int], done: Counter[str]) -> None:
    seen: dict[Hashable, Node] = {}
    constants: set[Node] = set()

    def rule(old: Node, node: Node) -> Node:
        if node.op in ("state", "final"):
            node.param = leaders.get(node.param, node.param)
        if (folded := _folded(node)) is not node:
            done["folded constants"] += 1
            node = folded
        leaf = node.op in ("input", "sequence")
        args = frozenset(node.args) if node.op in ("add", "multiply") else node.args
        # repr tells -0.0 from 0.0, and finds NaN equal to itself.
        key = node.op, args, node.shape, node.dtype, node.param.same if leaf else repr(node.param)
        if (first := seen.setdefault(key, node)) is not node:
            if node.args or (leaf and node.shape and first.param != node.param):
                done["merged equal inputs" if leaf else "merged equal expressions"] += 1
            return first
        if node.op == "literal" or (node.op == "input" and node.param.constant):
            constants.add(node)
        elif node.args and not node.varies and constants.issuperset(node.args):
            constants.add(node)
            if node.place is not Place.ONCE:
                done["folded constants"] += node.op in UFUNCS or node.op == "matmul"
                for each in ordered([node]):
                    each.place = Place.ONCE
        return node

    loop.rewrite(rule)


def _folded(node: Node) -> Node:
    args = node.args
    if node.op in UFUNCS and all(arg.op == "literal" for arg in args):
        values = [arg.dtype.type(arg.param) for arg in args]
        return ops.literal(getattr(np, node.op)(*values), node.dtype)
    if node.op == "negative" and args[0].op == "negative":
        return args[0].args[0]
    if node.op in ("add", "multiply"):
        for number, other in (args, args[::-1]):
            neutral = number.op == "literal" and number.param == (node.op == "multiply")
            if neutral and (other.shape, other.dtype) == (node.shape, node.dtype):
                return other
    return node
