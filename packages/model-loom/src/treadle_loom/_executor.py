"""Running a plan: gather, apply, store. An engine adds only its arrays and its autodiff.

The pools are hidden from autodiff, which would otherwise make a gradient as large as a pool for
each gather. Between two ops stands one *exchange*, which stores the results of the first and
gathers the arguments of the second. Each takes a token from the one before, so the backward
pass visits them in reverse order, and they can share one gradient pool for each type. An
exchange whose token brings no gradient is the first of its pass, and starts new pools.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from treadle_loom._nodes import Nodes
from treadle_loom._plan import Batch, Read, plan
from treadle_loom._types import Array, LoomError, TypeShape


class Write(NamedTuple):
    type: int
    rows: slice


class Executor:
    """One run of one schedule."""

    engine: ClassVar[str]
    array_types: ClassVar[tuple[type, ...]]
    array_name: ClassVar[str]

    def __init__(
        self,
        nodes: Nodes,
        functions: Mapping[str, Callable[..., Any]],
        tensors: Mapping[str, Any],
        batch_inputs: Mapping[str, Any],
        device: Any,
    ) -> None:
        self.nodes, self.functions, self.device = nodes, functions, device
        self.tensors, self.batch_inputs = tensors, batch_inputs
        self.plan = plan(nodes)
        self.types = nodes.signature.types
        self.dtypes = [self.dtype(each.dtype) for each in self.types]
        self.shapes = [
            (n, *each.shape) for n, each in zip(self.plan.sizes, self.types, strict=True)
        ]
        self.pools: dict[int, Any] = {}
        self.gradients: dict[int, Any] = {}
        self.tracked: set[int] = set()  # the types whose pools hold a value that wants a gradient
        self.token: Any = None

    def dtype(self, name: str) -> Any:
        raise NotImplementedError

    def from_host(self, array: Array) -> Any:
        raise NotImplementedError

    def take(self, array: Any, rows: Array) -> Any:
        """Rows of an outside array, differentiably."""
        raise NotImplementedError

    def exchange(self, writes: list[Write], values: list[Any], reads: list[Read]) -> Sequence[Any]:
        """Store the values, and then gather the reads, differentiably."""
        raise NotImplementedError

    def run(self) -> Sequence[Any]:
        plan, kinds = self.plan, self.nodes.signature.kinds
        reads = {kind: self._on_device(each) for kind, each in plan.reads.items()}
        writes: list[Write] = []
        values: list[Any] = []
        for batch in plan.batches:
            depth, kind, start, stop = batch
            if depth == 0:
                values.append(self._source(kind))
            else:
                own = [Read(t, rows[start:stop], d, e) for t, rows, d, e in reads[kind]]
                values = self._apply(batch, self.exchange(writes, values, own))
                writes = []
            for t, first in zip(kinds[kind].outputs, plan.writes[kind], strict=True):
                writes.append(Write(t, slice(first + start, first + stop)))
        return self.exchange(writes, values, self._on_device(plan.outputs))

    def _on_device(self, reads: list[Read]) -> list[Read]:
        return [Read(t, self.from_host(rows), d, e) for t, rows, d, e in reads]

    def _source(self, kind: int) -> Any:
        nodes, members = self.nodes, self.plan.members[kind]
        role, name, _, (t,) = nodes.signature.kinds[kind]
        if role == "constant":
            return self.from_host(nodes.constants_of(kind, members))
        if role == "tensor":
            tensor = self.tensors[name]
            self._check(f"tensor {name!r}", tensor, t, ())
            return self.take(tensor[None], np.zeros(len(members), np.int64))
        if name not in self.batch_inputs:
            raise LoomError(
                f"the schedule reads batch input {name!r}: pass batch_inputs={{{name!r}: array}}"
            )
        array = self.batch_inputs[name]
        self._check(
            f"batch input {name!r}", array, t, tuple(getattr(array, "shape", ())[:1]) or (1,)
        )
        rows = nodes.rows_of(members)
        if rows.max() >= len(array):
            raise LoomError(
                f"the schedule reads row {rows.max()} of batch input {name!r}, which has "
                f"{len(array)} rows"
            )
        return self.take(array, rows)

    def _apply(self, batch: Batch, arguments: Sequence[Any]) -> list[Any]:
        _, name, _, outputs = self.nodes.signature.kinds[batch.kind]
        rows = batch.stop - batch.start
        try:
            result = self.functions[name](*arguments)
        except Exception as error:
            error.add_note(
                f"in the loom's op {name!r}, given {rows} rows at depth {batch.depth}, with "
                f'engine="{self.engine}"'
            )
            raise
        results = list(result) if isinstance(result, tuple | list) else [result]
        if len(results) != len(outputs):
            which = "missing" if len(results) < len(outputs) else "not declared"
            raise LoomError(
                f"op {name!r} declares {len(outputs)} output{'s' * (len(outputs) > 1)}, but "
                f"returned {len(results)}: output {min(len(results), len(outputs))} is {which}"
            )
        for i, t in enumerate(outputs):
            self._check(f"output {i} of op {name!r}", results[i], t, (rows,))
        return results

    def _check(self, what: str, value: Any, t: int, rows: tuple[int, ...]) -> None:
        each: TypeShape = self.types[t]
        if not isinstance(value, self.array_types):
            given = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
            raise LoomError(
                f"{what} must be {self.array_name} on this loom's engine, but is of type {given}"
            )
        array: Any = value
        if array.shape != rows + each.shape:
            shape = tuple(array.shape)
            if rows and shape and shape[1:] == each.shape:
                raise LoomError(
                    f"{what} has {shape[0]} rows, but must have {rows[0]}: one for each row given"
                )
            batched = ", after the batch axis" if rows else ""
            raise LoomError(
                f"{what} has shape {shape}, but must have {rows + each.shape}: it is declared "
                f"as {each}{batched}"
            )
        if array.dtype != self.dtypes[t]:
            raise LoomError(
                f"{what} has dtype {str(array.dtype).removeprefix('torch.')}, but is declared as "
                f"{each}; convert it, or change the declaration"
            )
