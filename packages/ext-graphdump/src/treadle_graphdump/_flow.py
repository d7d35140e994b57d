"""The part of a graph that its roots depend on, indexed for drawing."""

import math
from collections.abc import Sequence

from treadle import ConfigError, Graph, Node, TreadleError

LEAF = -1


class Flow:
    """Nodes go by their index in the graph; operations also by their position in running order."""

    def __init__(self, graph: Graph, names: Sequence[str] = ()) -> None:
        self.graph = graph
        self.nodes = nodes = graph.nodes
        self.roots: dict[int, str] = {}
        for number, root in enumerate(graph.roots):
            name = names[number] if len(names) == len(graph.roots) else nodes[root].name
            self.roots[root] = f"{self.roots[root]}, {name}" if self.roots.get(root) else name
            if nodes[root].kind == "input":
                raise no_graph(name, "no recorded operation made it")

        needed = _needed(graph)
        self.operations: list[Node] = []
        #: The position of the operation that made each value, or LEAF.
        self.maker = [LEAF] * len(nodes)
        #: Which of its maker's outputs each value is.
        self.slot = [0] * len(nodes)
        #: The position of each value's last user; past the end for a root.
        self.last_use = [LEAF] * len(nodes)
        self.outputs: list[tuple[int, ...]] = []
        self.parameters: list[Node] = []
        self.unused: list[str] = []
        self._sizes: dict[int, int] = {}
        for index, node in enumerate(nodes):
            if not needed[index]:
                if node.kind == "parameter":
                    self.unused.append(node.name)
            elif node.kind == "operation":
                self.maker[index] = position = len(self.operations)
                self.operations.append(node)
                self.outputs.append(())
                for source in node.inputs:
                    self.last_use[source] = position
            elif node.inputs:
                self.maker[index] = self.maker[node.inputs[0]]
            elif node.kind == "parameter":
                self.parameters.append(node)
                self._sizes[index] = math.prod(node.shape or ())
        self.size = sum(self._sizes.values())
        made: dict[int, list[int]] = {}
        for index, position in enumerate(self.maker):
            if position != LEAF and nodes[index].kind != "operation":
                siblings = made.setdefault(position, [])
                self.slot[index] = len(siblings)
                siblings.append(index)
        for position, siblings in made.items():
            self.outputs[position] = tuple(siblings)
        for root in self.roots:
            self.last_use[root] = len(self.operations)

    def results(self, start: int, stop: int) -> list[Node]:
        """The values that a span of operations hands on."""
        made = (value for values in self.outputs[start:stop] for value in values)
        return [self.nodes[value] for value in made if self.last_use[value] >= stop]

    def weights(self, start: int, stop: int) -> int:
        """How many numbers are in the parameters that a span of operations reads."""
        sizes = self._sizes
        read = {i for node in self.operations[start:stop] for i in node.inputs if i in sizes}
        return sum(map(sizes.__getitem__, read))


def _needed(graph: Graph) -> list[bool]:
    needed = [False] * len(graph.nodes)
    for root in graph.roots:
        needed[root] = True
    for index in reversed(range(len(needed))):
        if needed[index]:
            for source in graph.nodes[index].inputs:
                if not 0 <= source < index:
                    raise TreadleError(
                        f"a Graph's nodes must come after their inputs, but node {index} "
                        f"({graph.nodes[index].name!r}) reads node {source}"
                    )
                needed[source] = True
    return needed


def role_of(leaf: Node) -> str:
    """Data is an "input". What a module holds or makes, and a bare number, is a "constant"."""
    if leaf.kind == "parameter":
        return "parameter"
    return "input" if not leaf.scope and (leaf.name or leaf.shape) else "constant"


def no_graph(name: str, why: object) -> ConfigError:
    return ConfigError(f"cannot draw {repr(name) if name else 'this value'}: {why}")
