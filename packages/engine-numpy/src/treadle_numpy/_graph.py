"""The tape as the core's plain `Graph`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

from treadle import ConfigError, Graph, Node, arrays

from ._context import callers
from ._model import Model
from ._parameter import Buffer, Parameter, is_sized
from ._tape import FunctionNode, Variable


def graph_of(values: Sequence[Any], model: Model | None = None, batch: Any = None) -> Graph:
    """Inputs that are fields of `batch` are named after them.

    Without a `model`, the outermost modules that were called stand in for one. Their unused
    parameters are then nodes too, since the caller has no updater to ask for them.
    """
    for value in values:
        if not isinstance(value, Variable) or not (value.creator or isinstance(value, Parameter)):
            raise ConfigError(
                f"this {type(value).__name__} has no graph. It must be a Variable computed "
                "outside no_grad(), from a parameter or while keep_graph_on_report was on."
            )
    operations = operations_behind(values)
    if any(operation.needs_grad and not operation.inputs for operation in operations):
        raise ConfigError(
            "backward() has freed this value's graph: ask for the graph first, or pass "
            "retain_graph=True"
        )
    alone, fields = model is None, {id(array): name for name, array in arrays.fields(batch)}
    model = (model or _outermost(operations)).current()
    nodes: list[Node] = []
    places: dict[object, int] = {}
    dtype_name = cache(lambda dtype: dtype.name)  # NumPy works it out anew each time, slowly

    def place(x: Variable, scope: str) -> int:
        """The index of a value's node, which is added when it is first needed."""
        # An array is wrapped anew for each operation that takes it, but is one input.
        key = (
            (x.creator, x.__output__)
            if x.creator
            else id(x if isinstance(x, Parameter) else x.data)
        )
        if key not in places:
            places[key] = len(nodes)
            name, kept = x.name or "", (x.data.shape, dtype_name(x.data.dtype))
            if x.creator:
                maker = places[x.creator]
                nodes.append(Node("value", name, (maker,), *kept, nodes[maker].scope))
            elif isinstance(x, Parameter):
                path = model.path_of(x)
                owner = _owner(path, model) if path else scope
                if isinstance(x, Buffer):
                    nodes.append(Node("input", "", (), *kept, owner))
                else:
                    nodes.append(Node("parameter", path or name, (), *kept, owner))
            else:
                field = fields.get(id(x.data)) or fields.get(id(x.data.base), "")
                name = name or field or ("input" if alone and x.ndim else "")
                # What has no name is a constant of the module that uses it.
                nodes.append(Node("input", name, (), *kept, "" if name else scope))
        return places[key]

    for operation in operations:
        scope = model.scope(operation.__entry__.frame)
        inputs = tuple([place(x, scope) for x in operation.inputs])
        places[operation] = len(nodes)
        nodes.append(Node("operation", operation.label, inputs, None, None, scope))
    roots = tuple(place(value, "") for value in values)
    for path, p in model.parameters.items():
        if p.requires_grad and not is_sized(p):  # never called, so not among the updater's either
            nodes.append(Node("parameter", path, (), None, None, _owner(path, model)))
        elif p.requires_grad and alone:
            place(p, "")
    return Graph(nodes, roots, {path: type(m).__name__ for path, m in model.modules.items()})


def operations_behind(values: Sequence[Variable]) -> list[FunctionNode]:
    """Every operation behind the values, in the order they ran."""
    todo = [x.creator for x in values if x.creator]
    found = set(todo)
    while todo:
        for x in todo.pop().inputs:
            if x.creator and x.creator not in found:
                found.add(x.creator)
                todo.append(x.creator)
    return sorted(found, key=lambda operation: -operation.__entry__.order)


def _outermost(operations: Sequence[FunctionNode]) -> Model:
    tops = {id(top): top for op in operations for top in callers(op.__entry__.frame)[:1]}
    if len(tops) == 1:
        return Model({"main": tops.popitem()[1]})
    return Model({f"{type(m).__name__.lower()}_{i}": m for i, m in enumerate(tops.values())})


def _owner(path: str, model: Model) -> str:
    while path and path not in model.modules:
        path = path.rpartition("/")[0]
    return path
