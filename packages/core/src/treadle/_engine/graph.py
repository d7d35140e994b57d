"""A computation as plain data, the same for every engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple


class Node(NamedTuple):
    """One node of a `Graph`: an operation, or a value that enters or leaves one.

    Args:
        kind: "operation", "value", "parameter" or "input".
        name: The node's label. A parameter's is its key in `Updater.parameters()`.
        inputs: Indices into `Graph.nodes`. An operation's inputs are values, and a computed
            value's one input is its operation. Parameters and inputs have none.
        shape: A value's shape.
        dtype: The name of a value's dtype.
        scope: The path of the module that made the node, such as "main/predictor/l1", or "".

    Example:
        >>> Node("input", "x", shape=(32, 64)).inputs
        ()
    """

    kind: Literal["operation", "value", "parameter", "input"]
    name: str = ""
    inputs: tuple[int, ...] = ()
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    scope: str = ""


@dataclass(frozen=True)
class Graph:
    """A computation graph as plain data, in the same form for every engine.

    Args:
        nodes: The nodes, each after its inputs. The order is the same every time.
        roots: The indices of the values that were asked for.
        modules: The class name of each scope's module.
        notes: What the graph leaves out, such as the inside of a compiled region.

    Example:
        >>> nodes = [Node("input", "x"), Node("operation", "tanh", (0,)), Node("value", "y", (1,))]
        >>> graph = Graph(nodes, roots=(2,))
        >>> [graph.nodes[index].name for index in graph.roots]
        ['y']
    """

    nodes: Sequence[Node]
    roots: tuple[int, ...]
    modules: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
