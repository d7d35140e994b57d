"""Nodes, edges and their order, with no knowledge of any engine."""

import graphlib
import heapq
import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from treadle import ConfigError, printable
from treadle_dag import _nests

Function = Callable[[Any], Any]


@dataclass
class Node:
    function: Function
    name: str
    is_module: bool
    #: For a method of the module that the DAG holds under `name`: the method's name.
    method: str = ""
    label: str = ""
    #: Indices of the predecessors, in the order connected.
    sources: list[int] = field(default_factory=list)

    @property
    def kind(self) -> str:
        function = getattr(self.function, "func", self.function)  # a partial goes by what it calls
        named = not self.is_module and getattr(function, "__name__", None)
        return str(named or type(function).__name__)

    def __str__(self) -> str:
        return printable(f"{self.name}: {self.kind}" + f" [{self.label}]" * bool(self.label))


class Step(NamedTuple):
    place: int
    node: Node
    #: The results that nothing needs after this step.
    spent: list[int]


def _identity(function: Function) -> Hashable:
    """`thing.method` is a new object each time it is written, and still one node."""
    if inspect.ismethod(function):
        return id(function.__self__), id(function.__func__)
    return id(function)


class Wiring:
    """A node's index is the order of its first mention. `inputs` and `outputs` nest indices."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.inputs: Any = ()
        self.outputs: Any = ()
        self._indices: dict[Hashable, int] = {}
        self._steps: list[Step] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_indices": {}, "_steps": None}  # ids mean nothing in a copy

    def find(self, function: Function) -> int | None:
        if self.nodes and not self._indices:
            self._indices = {_identity(node.function): i for i, node in enumerate(self.nodes)}
        return self._indices.get(_identity(function))

    def add(self, node: Node) -> int:
        self._indices[_identity(node.function)] = len(self.nodes)
        self.nodes.append(node)
        self._steps = None
        return len(self.nodes) - 1

    def connect(self, source: int, target: int) -> None:
        self.nodes[target].sources.append(source)
        self._steps = None

    def set_inputs(self, inputs: Any) -> None:
        self._check_inputs(_nests.leaves(inputs))
        self.inputs, self._steps = inputs, None

    def set_outputs(self, outputs: Any) -> None:
        self.outputs, self._steps = outputs, None

    @property
    def is_ordered(self) -> bool:
        return self._steps is not None

    def steps(self) -> list[Step]:
        """The nodes in running order. Of those that are ready, the first mentioned runs first."""
        if self._steps is None:
            order = self._order()
            last_use = {source: i for i in order for source in self.nodes[i].sources}
            for output in _nests.leaves(self.outputs):
                last_use.pop(output, None)
            steps = {i: Step(i, self.nodes[i], []) for i in order}
            for source, user in last_use.items():
                steps[user].spent.append(source)
            self._steps = list(steps.values())
        return self._steps

    def names(self, indices: Iterable[int]) -> str:
        names = [f"({self.nodes[i]})" for i in indices]
        return ", ".join(names[:10]) + (f" and {len(names) - 10:,} more" if names[10:] else "")

    def _order(self) -> list[int]:
        sorter = graphlib.TopologicalSorter({i: n.sources for i, n in enumerate(self.nodes)})
        try:
            sorter.prepare()
        except graphlib.CycleError as error:
            raise self._cycle(error.args[1]) from None
        order: list[int] = []
        ready: list[int] = []
        while sorter.is_active():
            for index in sorter.get_ready():
                heapq.heappush(ready, index)
            order.append(heapq.heappop(ready))
            sorter.done(order[-1])

        inputs, outputs = _nests.leaves(self.inputs), _nests.leaves(self.outputs)
        for end, indices in (("input", inputs), ("output", outputs)):
            if not indices:
                raise ConfigError(f"the DAG has no {end}: call set_{end}(node)")
        self._check_inputs(inputs)
        reached, needed = set(inputs), set(outputs)
        for index in order:
            if not reached.isdisjoint(self.nodes[index].sources):
                reached.add(index)
        if lost := [index for index in order if index not in reached]:
            raise ConfigError(
                f"unreachable from the DAG's inputs: {self.names(lost)}. Connect something to "
                "the first of them, or name it in set_input."
            )
        for index in reversed(order):
            if index in needed:
                needed.update(self.nodes[index].sources)
        if idle := [index for index in reversed(order) if index not in needed]:
            raise ConfigError(
                f"a dead end in the DAG, leading to no output: {self.names(idle)}. Connect the "
                "first of them onwards, or name it in set_output."
            )
        return order

    def _check_inputs(self, inputs: Sequence[int]) -> None:
        seen = set()
        for index in inputs:
            if sources := self.nodes[index].sources:
                raise ConfigError(
                    f"the DAG's input {self.names([index])} has an incoming edge from "
                    f"{self.names(sources)}. An input gets the call's argument and nothing else: "
                    "put a node of its own in front, such as `lambda x: x`."
                )
            if index in seen:
                raise ConfigError(
                    f"{self.names([index])} is listed twice as the DAG's input. A node runs once: "
                    "use two nodes."
                )
            seen.add(index)

    def _cycle(self, cycle: Sequence[int]) -> ConfigError:
        shown = [f"({self.nodes[index]})" for index in cycle]
        if len(shown) > 20:
            shown[10:-5] = [f"{len(shown) - 15:,} more"]
        return ConfigError(
            f"the DAG has a cycle: {' -> '.join(shown)}. A module or function is one node however "
            "often it is mentioned; to apply f a second time, wrap it: `lambda x: f(x)`."
        )
