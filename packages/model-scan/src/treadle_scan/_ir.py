"""The intermediate form of a loop. It knows shapes and dtypes, and no engine.

A node's shape is that of one step's value. Its axes count from the end, so that it can also be
computed for many steps at once, with time as a new first axis.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Shape: TypeAlias = tuple[int, ...]
DType: TypeAlias = np.dtype[Any]

UFUNCS = frozenset(
    {"add", "subtract", "multiply", "divide", "power", "maximum", "minimum", "negative", "absolute"}
    | {"exp", "expm1", "log", "log1p", "sqrt", "square", "sin", "cos", "tanh", "sign", "isnan"}
    | {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"}
    | {"bitwise_and", "bitwise_or"}
)
ELEMENTWISE = UFUNCS | {"where", "cast"}
VIEWS = frozenset({"reshape", "transpose", "broadcast", "index", "row", "stop", "bits"})
TOTALS = frozenset({"total", "total_product", "total_rows"})  # sums over all the steps
CALLS = frozenset({"call", "pull", "pick"})  # an opaque call, its gradient, and a result of either


class Place(IntEnum):
    """When a node is computed. The steps are run in blocks."""

    ONCE = 0  # before the first block
    BEFORE = 1  # for a block's steps together, before they run
    STEP = 2
    AFTER = 3  # for a block's steps together, after they have run
    END = 4  # after the last block


class Varies(IntEnum):
    """What a node's value changes with."""

    NEVER = 0
    WITH_SEQUENCES = 1
    WITH_STATE = 2
    AT_END = 3


_ORIGINS = {
    "input": (Varies.NEVER, Place.ONCE),
    **dict.fromkeys(("literal", "identity", "order"), (Varies.NEVER, Place.ONCE)),
    "sequence": (Varies.WITH_SEQUENCES, Place.BEFORE),
    "saved": (Varies.WITH_SEQUENCES, Place.BEFORE),
    "state": (Varies.WITH_STATE, Place.STEP),
    "call": (Varies.WITH_STATE, Place.STEP),
    "pull": (Varies.WITH_STATE, Place.STEP),
    **dict.fromkeys(("final", *TOTALS), (Varies.AT_END, Place.END)),
}


class Slot(NamedTuple):
    """Which of the loop's arrays a leaf reads. `same` is the first slot that holds that array."""

    at: int
    same: int
    constant: bool


class Node:
    """An operation and its operands. `param` is whatever else defines it, and can be hashed."""

    __slots__ = ("args", "dtype", "op", "param", "place", "shape", "varies")

    def __init__(
        self, op: str, args: Sequence[Node], shape: Shape, dtype: DType, param: Any = None
    ) -> None:
        self.op, self.args, self.shape, self.dtype, self.param = op, (*args,), shape, dtype, param
        self.varies: Varies
        self.place: Place
        if op in _ORIGINS:
            self.varies, self.place = _ORIGINS[op]
        else:
            self.varies = max([arg.varies for arg in args])
            self.place = Place.END if self.varies is Varies.AT_END else Place.STEP

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    def with_args(self, args: Sequence[Node]) -> Node:
        node = Node(self.op, args, self.shape, self.dtype, self.param)
        node.place = self.place
        return node


def is_dense(node: Node) -> bool:
    """Whether the node's elements lie in order with no gaps, if those of all but views do."""
    while node.op in VIEWS:
        if node.op == "index":
            whole = node.shape[1:] == node.args[0].shape[1:]
            if not whole or any(step != 1 for *_, step in node.param):
                return False
        elif node.op in ("transpose", "broadcast"):
            return False
        node = node.args[0]
    return True


Users: TypeAlias = dict[Node, list[Node | None]]


class Carry(NamedTuple):
    """A value fed back. The "state" and "final" leaves name it by its key in `Loop.carries`."""

    first: Node
    next: Node


@dataclass
class Loop:
    """`results` are computed once, `stacks` are given for each step, and `kept` values are held
    for the backward loop. `extra` nodes are computed though nothing reads them."""

    carries: dict[int, Carry] = field(default_factory=dict)
    results: list[Node] = field(default_factory=list)
    stacks: list[Node] = field(default_factory=list)
    kept: list[Node] = field(default_factory=list)
    extra: list[Node] = field(default_factory=list)
    until: Node | None = None
    backward: bool = False
    whole_history: bool = True
    in_place: bool = False
    on_numpy: bool = True
    may_overflow: bool = False  # and harmlessly, so with no warning

    def roots(self) -> list[Node]:
        # `extra` is first, as it lists the opaque calls in the order that they must run in.
        fed = [node for carry in self.carries.values() for node in carry]
        stop = [self.until] if self.until else []
        return [*self.extra, *fed, *stop, *self.stacks, *self.kept, *self.results]

    def nodes(self) -> list[Node]:
        return ordered(self.roots())

    def users(self) -> Users:
        """Each node's readers, once for each reading. None stands for the loop itself."""
        users: Users = defaultdict(list)
        for node in self.nodes():
            for arg in node.args:
                users[arg].append(node)
        for root in self.roots()[len(self.extra) :]:
            users[root].append(None)
        return users

    def rewrite(self, rule: Callable[[Node, Node], Node]) -> None:
        """Replace each node by `rule(old, new)`, where `new` is a copy with replaced operands."""
        done: dict[Node, Node] = {}
        for node in self.nodes():
            done[node] = rule(node, node.with_args([done[arg] for arg in node.args]))
        self.substitute(done.__getitem__)

    def substitute(self, new: Callable[[Node], Node]) -> None:
        self.carries = {k: Carry(new(c.first), new(c.next)) for k, c in self.carries.items()}
        self.results, self.stacks, self.kept, self.extra = (
            [new(node) for node in nodes]
            for nodes in (self.results, self.stacks, self.kept, self.extra)
        )
        self.until = self.until and new(self.until)


def ordered(roots: Iterable[Node], enter: Callable[[Node], bool] | None = None) -> list[Node]:
    """The roots and all behind them, operands first. `enter` says whose operands to visit."""
    found: list[Node] = []
    seen: set[Node] = set()
    path: list[Node] = []
    waiting = [iter(roots)]  # not recursion, as a step can be thousands of operations deep
    while waiting:
        for node in waiting[-1]:
            if node not in seen:
                seen.add(node)
                if node.args and (enter is None or enter(node)):
                    path.append(node)
                    waiting.append(iter(node.args))
                    break
                found.append(node)
        else:
            waiting.pop()
            if path:
                found.append(path.pop())
    return found
