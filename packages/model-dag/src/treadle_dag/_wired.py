"""All of a DAG but its engine's base class."""

import itertools
import os
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

from treadle import ConfigError, TreadleError
from treadle_dag import _nests
from treadle_dag._text import dot, listing
from treadle_dag._wiring import Function, Node, Wiring

F = TypeVar("F", bound=Function)


class Wired:
    """Modules become attributes under their nodes' names, which is how either engine finds them."""

    _module_type: ClassVar[type]
    _wiring: Wiring

    def add(self, name: str, node: F) -> F:
        """Give a new node a name, and return the node. Call it before you connect the node.

        The name appears in parameter paths, and so in checkpoints and probes. A node without one is
        numbered in order of first mention, from `0`.

        Args:
            name: A Python identifier.
            node: A module, or a function of one argument.
        """
        if not (isinstance(name, str) and name.isidentifier()):
            raise ConfigError(f'a node\'s name must be an identifier, such as "stem", not {name!r}')
        self._check(node)
        if (index := self._wiring.find(node)) is not None:
            known = self._wiring.names([index])
            raise ConfigError(f"{known} is in the DAG already: add it before connecting it")
        if hasattr(self, name):
            raise ConfigError(f"the DAG already has something named {name!r}: choose another name")
        self._index(node, name)
        if not hasattr(self, name):
            setattr(self, name, node)
        return node

    def connect(self, *nodes: Function) -> Self:
        """Feed each node's result to the next node, and return the DAG.

        A node with several predecessors gets a list of their results, in the order connected.

        Args:
            *nodes: Two or more modules or functions.
        """
        if len(nodes) < 2:
            raise ConfigError("connect takes two or more nodes, as separate arguments")
        for node in nodes:
            self._check(node)
        for source, target in itertools.pairwise([self._index(node) for node in nodes]):
            self._wiring.connect(source, target)
        return self

    def set_input(self, nodes: Any) -> Self:
        """Choose the nodes that receive the DAG's input, and return the DAG.

        Args:
            nodes: A node, or lists, tuples and dicts of nodes, nested up to 100 deep. Call the DAG
                with an argument of the same structure.
        """
        self._wiring.set_inputs(self._indices(nodes))
        return self

    def set_output(self, nodes: Any) -> Self:
        """Choose the nodes whose results the DAG returns, and return the DAG.

        Args:
            nodes: A node, or nested lists, tuples and dicts of nodes. The result has the same
                structure. An output may also feed other nodes.
        """
        self._wiring.set_outputs(self._indices(nodes))
        return self

    def set_label(self, node: Function, label: str) -> Self:
        """Label a node in listings, drawings and errors, and return the DAG.

        Args:
            node: A node of this DAG.
            label: Any text. The names of the node's parameters do not change.
        """
        if (index := self._wiring.find(node)) is None:
            raise ConfigError(f"cannot label {label!r}, which is not in the DAG: connect it first")
        self._wiring.nodes[index].label = str(label)
        return self

    def save_dot(self, path: str | os.PathLike[str]) -> None:
        """Write the wiring as a Graphviz DOT file, even if the DAG cannot run yet.

        Args:
            path: The file to write.
        """
        Path(path).write_bytes(dot(self._wiring).encode())

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        """Run each node once, and return the outputs.

        Args:
            *inputs: The input, structured as in `set_input`. Several arguments count as one tuple.
            **named: Keyword arguments, which count as one dict.
        """
        if named:
            inputs = (*inputs, named)
        wiring = self._wiring
        steps = wiring.steps()
        values: list[Any] = [None] * len(steps)
        try:
            _nests.spread(wiring.inputs, inputs[0] if len(inputs) == 1 else inputs, values)
        except _nests.Mismatch as mismatch:
            raise TreadleError(
                f"the DAG's input{mismatch.path} must be {_nests.in_words(mismatch.nest)}, for "
                f"{wiring.names(_nests.leaves(mismatch.nest))}, "
                f"but it is {_nests.in_words(mismatch.value)}"
            ) from None
        for index, node, spent in steps:
            sources = node.sources
            if len(sources) > 1:
                given = [values[source] for source in sources]
            else:
                given = values[sources[0] if sources else index]
            # By name, so that probes, and tools which swap or replicate submodules, are obeyed.
            function = getattr(self, node.name) if node.is_module else node.function
            if node.method:
                function = getattr(getattr(self, node.name), node.method)
            try:
                values[index] = function(given)
            except Exception as error:
                _blame(error, node)
                raise
            for source in spent:
                values[source] = None
        return _nests.mapped(values.__getitem__, wiring.outputs)

    def __repr__(self) -> str:
        return listing(type(self).__name__, self._wiring)

    def _check(self, node: Any) -> None:
        if isinstance(node, type) and issubclass(node, self._module_type):
            raise ConfigError(
                f"a node must be an instance, not a class: write {node.__name__}(...)"
            )
        if not callable(node):
            raise ConfigError(f"a node must be a module or a function, not {_nests.in_words(node)}")
        if node is self:
            raise ConfigError("a DAG cannot be a node of itself")
        if callable(getattr(node, "parameters", None)) and not isinstance(node, self._module_type):
            raise ConfigError(
                f"this {type(node).__name__} is another engine's module, so its parameters would "
                "never train here: use that engine's DAG"
            )

    def _indices(self, nodes: Any) -> Any:
        if not (leaves := _nests.leaves(nodes)):
            raise ConfigError(f"a DAG needs at least one input and one output, not {nodes!r}")
        for node in leaves:
            self._check(node)
        return _nests.mapped(self._index, nodes)

    def _index(self, function: Function, name: str | None = None) -> int:
        if (index := self._wiring.find(function)) is not None:
            return index
        name = name or str(len(self._wiring.nodes))
        is_module = isinstance(function, self._module_type)
        owner = function if is_module else getattr(function, "__self__", None)
        node = Node(function, name, is_module)
        if isinstance(owner, self._module_type) and owner is not self:
            setattr(self, name, owner)  # a module's method brings the module's parameters along
            if not is_module and getattr(owner, node.kind, None) == function:
                node.method = node.kind
        return self._wiring.add(node)


def _blame(error: Exception, node: Node) -> None:
    """Name the node, and keep the error's type and traceback."""
    where = f"in the DAG's node ({node})"
    if len(error.args) == 1 and isinstance(error.args[0], str) and error.args[0] == str(error):
        error.args = (f"{where}: {error}",)
    if where not in str(error):
        error.add_note(where)
