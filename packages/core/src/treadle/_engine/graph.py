"""A computation as plain data, the same for every engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple


class Node(NamedTuple):
    """An operation, or a value that enters or leaves one.

    An operation's `inputs` are values, and a computed value's one input is its operation: each
    is an index into `Graph.nodes`. Parameters and inputs have none. A parameter's `name` is its
    key in `Updater.parameters()`. `scope` is the path of the module that made the node, such as
    "main/predictor/l1", or "" outside any.
    """

    kind: Literal["operation", "value", "parameter", "input"]
    name: str = ""
    inputs: tuple[int, ...] = ()
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    scope: str = ""


@dataclass(frozen=True)
class Graph:
    """`nodes` come after their inputs, in an order that is the same each time.

    `roots` indexes the values that were asked for. `modules` gives a scope's class name, and
    `notes` tell the reader what the graph leaves out, such as the inside of a compiled region.
    """

    nodes: Sequence[Node]
    roots: tuple[int, ...]
    modules: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
