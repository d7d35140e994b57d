"""Finding a loss whose graph holds weights that an optimizer has since changed in place."""

from __future__ import annotations

from collections.abc import Mapping

from treadle import ConfigError

from ._graph import operations_behind
from ._parameter import Parameter
from ._shaping import Concatenate, Stack
from ._tape import Add, FunctionNode, Sub, Variable

# Their gradients do not depend on their inputs' values.
_BLIND = (Add, Sub, Concatenate, Stack)


def check_fresh(
    name: str, loss: Variable, trained: Mapping[str, Parameter], changed: dict[int, tuple[int, str]]
) -> None:
    """`changed` maps the id of a parameter's array to its update's place on the tape, and path."""
    own = set(map(id, trained.values()))
    leading: set[FunctionNode] = set()  # to a parameter that is trained
    for operation in operations_behind([loss]):
        wanted = [
            x.requires_grad and (id(x) in own or x.creator in leading) for x in operation.inputs
        ]
        if not any(wanted):
            continue
        leading.add(operation)
        entry = operation.__entry__
        for place, array in enumerate(() if isinstance(operation, _BLIND) else entry.arrays):
            order, path = changed.get(id(array)) or changed.get(id(array.base), (0, ""))
            if entry.order > order and sum(wanted) > wanted[place]:
                raise ConfigError(
                    f"the loss for {name!r} was computed with {path}, which another step has "
                    "changed since, so its gradient would be wrong. Compute the loss after that "
                    f"step, or step {name!r} first."
                )
