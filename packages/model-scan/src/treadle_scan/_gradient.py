"""Reverse-mode differentiation of a loop, which gives another loop."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import reduce

import numpy as np

from . import _ops as ops
from ._ir import VIEWS, Carry, Loop, Node, Slot, Varies, ordered
from ._ops import add, div, mul, neg, sub, test, ufunc


def _gradient(op: str, param: object, args: Sequence[Node], y: Node, g: Node, i: int) -> Node:
    """The gradient of operand i, perhaps still broadcast. Each keeps `g` a factor on its own,
    so that the rest, which no later step affects, can be hoisted."""
    x, other = args[i], args[i - 1]
    match op:
        case "add" | "broadcast":
            return g
        case "subtract":
            return neg(g) if i else g
        case "negative":
            return neg(g)
        case "multiply":
            return mul(g, other)
        case "divide":
            return neg(mul(div(g, x), div(other, x))) if i else div(g, other)
        case "power" if i:
            return mul(g, mul(y, ufunc("log", add(other, test("equal", other, 0)))))
        case "power":
            return mul(g, mul(other, ufunc("power", x, sub(other, test("not_equal", other, 0)))))
        case "maximum" | "minimum":
            wins = test("greater" if op == "maximum" else "less", x, other)
            return mul(g, add(wins, mul(test("equal", x, other), 0.5)))
        case "absolute":
            return mul(g, ufunc("sign", x))
        case "exp":
            return mul(g, y)
        case "log":
            return div(g, x)
        case "sqrt":
            return div(g, add(y, y))
        case "square":
            return mul(g, add(x, x))
        case "sin":
            return mul(g, ufunc("cos", x))
        case "cos":
            return mul(g, neg(ufunc("sin", x)))
        case "tanh":
            return mul(g, sub(1, mul(y, y)))
        case "sigmoid":
            return mul(g, mul(y, sub(1, y)))
        case "relu" if param:  # an infinite gradient stops where the slope is 0
            return ops.where(ufunc("less_equal", y, 0), ops.literal(0, g.dtype), g)
        case "pointwise":
            return mul(g, ops.unary("slope", x, param))
        case "relu":
            return mul(g, test("greater", y, 0))
        case "center":
            return ops.unary("center", g)
        case "normalize":  # this covers the scale, whose own gradient is stopped
            return mul(sub(g, mul(y, ops.row_dots(g, y))), other)
        case "softplus":
            return mul(g, neg(ufunc("expm1", neg(y))))
        case "cast":
            return ops.cast(g, x.dtype)
        case "where":
            zero = ops.literal(0, g.dtype)
            return ops.where(args[0], *((g, zero) if i == 1 else (zero, g)))
        case "matmul":
            return ops.matmul(ops.swap(other), g) if i else ops.matmul(g, ops.swap(other))
        case "reshape":
            return ops.reshape(g, x.shape)
        case "take":
            return Node("scatter", (other, g), x.shape, g.dtype)
        case "index":
            return Node("pad", (g,), x.shape, g.dtype, param)
        case "sum":
            return ops.broadcast(g, x.shape)
    return _axis_gradient(op, param, args, y, g, i)


def _axis_gradient(op: str, axes: object, args: Sequence[Node], y: Node, g: Node, i: int) -> Node:
    x = args[i]
    match op, axes:
        case "transpose", tuple():
            return ops.transpose(g, np.argsort(axes).tolist())
        case "concat", int(axis):
            start = sum(arg.shape[axis] for arg in args[:i])
            return ops.part(g, axis, start, start + x.shape[axis])
        case "max" | "min", tuple(over):
            chosen = ops.cast(ufunc("bitwise_or", ufunc("equal", x, y), ufunc("isnan", x)), x.dtype)
            return mul(g, div(chosen, ops.fold_axes("sum", chosen, over)))
        case "softmax", int(axis):
            return mul(y, sub(g, ops.fold_axes("sum", mul(g, y), [axis])))
        case "log_softmax", int(axis):
            return sub(g, mul(ufunc("exp", y), ops.fold_axes("sum", g, [axis])))
    raise AssertionError(f"{op} has no gradient rule")


def _inputs_with_gradient(node: Node) -> range:
    if node.op == "stop" or not (node.is_float or node.op == "call"):
        return range(0)
    return range(node.op == "where", len(node.args))


def active_nodes(loop: Loop, wanted: Collection[int]) -> set[Node]:
    """The nodes that depend on a wanted slot in a way that has a slope."""
    nodes, active, carries = loop.nodes(), set[Node](), set[int]()
    while True:
        for node in nodes:
            if node.op in ("input", "sequence"):
                on = node.param.at in wanted
            elif node.op in ("state", "final"):
                on = node.param in carries
            else:
                on = any(node.args[i] in active for i in _inputs_with_gradient(node))
            if on:
                active.add(node)
        found = {k for k, carry in loop.carries.items() if active.intersection(carry)}
        if found == carries:
            return active
        carries = found


def _reached(loop: Loop, seeds: list[Node], carries: set[int], active: set[Node]) -> set[int]:
    """The carries that a gradient gets to from the seeds, or from those `carries`."""
    while True:
        roots = [*seeds, *(loop.carries[k].next for k in carries)]
        behind = ordered(roots, active.__contains__)
        found = carries | {n.param for n in behind if n.op == "state" and n in active}
        if found == carries:
            return carries
        carries = found


class _Sweep:
    """Gradients on their way back through the nodes."""

    def __init__(self, active: set[Node], value: Callable[[Node], Node]) -> None:
        self.active, self.value = active, value
        self.parts: dict[Node, list[Node]] = {}
        self.picked: dict[Node, dict[int, Node]] = {}

    def give(self, node: Node, g: Node) -> None:
        if node in self.active:
            self.parts.setdefault(node, []).append(ops.unbroadcast(g, node.shape))

    def collect(self, node: Node) -> Node | None:
        parts = self.parts.pop(node, None)
        return reduce(add, _joined(parts)) if parts else None

    def through(self, node: Node) -> None:
        if node in self.picked:
            grads = self.picked.pop(node)
            call = Node("pull", (self.value(node), *grads.values()), (), ops.OBJECT, tuple(grads))
            for i, arg in enumerate(node.args):
                self.give(arg, ops.pick(call, i, arg.shape, arg.dtype))
        elif not node.args or (g := self.collect(node)) is None:
            return
        elif node.op == "pick":
            earlier = self.picked.setdefault(node.args[0], {})
            earlier[node.param] = add(earlier[node.param], g) if node.param in earlier else g
        else:
            args, y = [self.value(arg) for arg in node.args], self.value(node)
            for i in _inputs_with_gradient(node):
                if node.args[i] in self.active:
                    self.give(node.args[i], _gradient(node.op, node.param, args, y, g, i))


def _joined(parts: list[Node]) -> list[Node]:
    """Padded pieces that tile an axis, as those of a split do, are one concatenation."""
    pads = sorted((part for part in parts if part.op == "pad"), key=lambda pad: pad.param)
    shape = parts[0].shape
    for axis in range(len(shape)) if len(pads) > 1 else ():
        start = 0
        for pad in pads:
            stop = pad.param[axis][1]
            expected = [(start, stop, 1) if i == axis else (0, n, 1) for i, n in enumerate(shape)]
            if list(pad.param) != expected:
                break
            start = stop
        else:
            if start == shape[axis]:
                whole = ops.concat([pad.args[0] for pad in pads], axis)
                return [whole, *(part for part in parts if part.op != "pad")]
    return parts


def differentiate(
    loop: Loop, wanted: Collection[int], given: Sequence[bool], slots: int, kept: list[Node]
) -> tuple[Loop, list[int], list[int]]:
    """The backward loop, and the slots whose gradients its results and its stacks are.

    `given` says which of the loop's results and stacks have a gradient; output i's is read from
    slot `slots + i`. What it needs of the forward steps is looked up in `kept`, or added there.
    """
    active = active_nodes(loop, wanted)
    nodes, values, stand_ins = loop.nodes(), dict[Node, Node](), dict[Node, Node]()
    for node in nodes:
        # A gate's `1 - z` is computed again, as the gate's own gradient needs it anyway.
        cheap = node.op in VIEWS or (node.op == "subtract" and node.args[0].op == "literal")
        if node.varies is Varies.NEVER or cheap or node.op == "sequence":
            values[node] = node.with_args([values[arg] for arg in node.args])
        else:
            values[node] = Node("saved", (), node.shape, node.dtype)
            stand_ins[values[node]] = node

    def incoming(op: str, i: int, like: Node) -> Node:
        return Node(op, (), like.shape, like.dtype, Slot(slots + i, slots + i, False))

    def sweep_through(*kinds: Varies) -> None:
        for node in reversed(nodes):
            if node.varies in kinds:
                sweep.through(node)

    def collected(op: str) -> dict[int, list[Node]]:
        found: dict[int, list[Node]] = {}
        for node in nodes:
            if node.op == op and (g := sweep.collect(node)):
                found.setdefault(node.param, []).append(g)
        return found

    sweep = _Sweep(active, values.__getitem__)
    for i, result in enumerate(loop.results):
        if given[i]:
            sweep.give(result, incoming("input", i, result))
    sweep_through(Varies.AT_END)
    last = collected("final")
    seeds = [(i, y) for i, y in enumerate(loop.stacks, len(loop.results)) if given[i]]
    reached = sorted(_reached(loop, [y for _, y in seeds], set(last), active))
    for k in reached:
        following = loop.carries[k].next
        sweep.give(following, Node("state", (), following.shape, following.dtype, k))
    for i, y in seeds:
        sweep.give(y, incoming("sequence", i, y))
    sweep_through(Varies.WITH_STATE, Varies.WITH_SEQUENCES)

    back, earlier = Loop(backward=True), collected("state")
    for k in reached:
        nothing = [ops.zeros(loop.carries[k].first)]
        back.carries[k] = Carry(*(reduce(add, each.get(k, nothing)) for each in (last, earlier)))
    # What no step changes gets its gradient summed over the steps, and passed on once.
    for k, node in enumerate(nodes, max(loop.carries, default=0) + 1):
        if node.varies is Varies.NEVER and (g := sweep.collect(node)):
            state = Node("state", (), node.shape, node.dtype, k)
            back.carries[k] = Carry(ops.zeros(node), add(state, g))
            sweep.give(node, Node("final", (), node.shape, node.dtype, k))
    for k in reached:
        first = loop.carries[k].first
        sweep.give(first, Node("final", (), first.shape, first.dtype, k))
    sweep_through(Varies.NEVER)

    fixed, sequences = list[int](), list[int]()
    for node in nodes:
        if node.op in ("input", "sequence") and (g := sweep.collect(node)):
            (fixed if node.op == "input" else sequences).append(node.param.at)
            (back.results if node.op == "input" else back.stacks).append(g)
    numbers = {node: i for i, node in enumerate(kept)}
    for node in back.nodes():
        if node.op == "saved":
            node.param = numbers.setdefault(stand_ins[node], len(numbers))
    kept[:] = numbers
    return back, fixed, sequences
