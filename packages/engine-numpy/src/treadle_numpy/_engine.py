"""What the core needs to know of variables. It looks after NumPy's random state by itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle import Engine, Graph

from ._graph import graph_of
from ._module import Module
from ._optimizer import Optimizer
from ._parameter import Buffer, Parameter, is_sized
from ._tape import Variable

_BOOKS = ("_called", "_inherited", "_open")  # of a module, which a new process makes again


class NumpyEngine(Engine):
    array_types = (Variable,)

    def detach(self, value: Any) -> Any:
        if isinstance(value, Parameter):
            return value.data.copy()  # the update changes it in place before any report is read
        return value.data if isinstance(value, Variable) else value

    def attributes(self, value: Any) -> dict[str, Any] | None:
        if isinstance(value, Optimizer):
            own = {k: v for k, v in vars(value).items() if k[0] != "_"}
            rules = {"#rules": vars(value).get("_rules")}
            return own | rules | {"#state": (value.state_dict, value.load_state_dict)}
        if isinstance(value, Module):
            own = {k: v for k, v in vars(value).items() if k not in _BOOKS}
            return own | {"#": None}
        return None

    def checksum(self, value: Any) -> int | None:
        return (
            0
            if isinstance(value, Parameter) and not is_sized(value)
            else super().checksum(value.data)
        )

    def assign(self, array: Any, value: Any) -> None:
        if isinstance(array, Parameter):
            array.assign(value)
        else:
            array.data[...] = value

    def placement(self, value: Any) -> Any:
        kind = (
            Buffer
            if isinstance(value, Buffer)
            else Parameter
            if isinstance(value, Parameter)
            else Variable
        )
        return [kind.__name__, value.requires_grad and value.creator is None]

    def placed(self, value: Any, placement: Any) -> Any:
        made = {cls.__name__: cls for cls in (Variable, Parameter, Buffer)}[placement[0]](value)
        made.requires_grad = placement[1]
        return made

    def graph(self, values: Sequence[Any]) -> Graph:
        return graph_of(values)
