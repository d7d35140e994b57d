"""What the core needs to know of variables. It looks after NumPy's random state by itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle import Engine, Graph

from ._graph import graph_of
from ._parameter import Parameter
from ._tape import Variable


class NumpyEngine(Engine):
    array_types = (Variable,)

    def detach(self, value: Any) -> Any:
        if isinstance(value, Parameter):
            return value.data.copy()  # the update changes it in place before any report is read
        return value.data if isinstance(value, Variable) else value

    def graph(self, values: Sequence[Any]) -> Graph:
        return graph_of(values)
