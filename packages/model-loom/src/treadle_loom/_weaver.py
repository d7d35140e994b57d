"""The weaver, which records calls and checks each as it is made."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from treadle_loom._record import Record
from treadle_loom._schedule import Schedule, schedule_of
from treadle_loom._types import Handle, LoomError, TypeShape, is_whole, unknown

if TYPE_CHECKING:
    from treadle_loom._loom import Loom


class _UnknownName(LoomError, AttributeError):
    """Also an AttributeError, for the sake of `hasattr`."""


class Weaver:
    """Records a graph of calls, and computes nothing. Get one from `Loom.weaver`.

    Each op is a method, which takes handles and returns a handle, or a tuple of them if the op
    has several outputs. Each named tensor is an attribute that holds its handle.
    """

    def __init__(self, loom: Loom) -> None:
        self._loom = loom
        self._record = record = Record(signature := loom._signature)  # noqa: SLF001
        self._ops = {name: record.caller(kind) for name, kind in signature.numbers["op"].items()}
        # `constant` too, to save a call for every leaf.
        vars(self).update(self._ops, constant=record.constant)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        numbers = self._record.signature.numbers
        if name not in numbers["tensor"]:
            kind = "op or tensor" if numbers["tensor"] else "op"
            raise _UnknownName(unknown(kind, name, [*numbers["op"], *numbers["tensor"]]))
        handle = vars(self)[name] = self._record.source(numbers["tensor"][name])
        return handle

    def __reduce__(self) -> Any:
        raise LoomError("a weaver cannot be pickled or copied; pass weaver.schedule(outputs) on")

    def op(self, name: str, *arguments: Handle) -> Any:
        """Call an op by its name: `weaver.op("cell", a, b)` is `weaver.cell(a, b)`."""
        if name not in self._ops:
            raise LoomError(unknown("op", name, self._ops))
        return self._ops[name](*arguments)

    def constant(self, value: Any, tag: str = "") -> Handle:
        """A value that takes no gradient. Its dtype, shape and tag must be those of a type."""
        return self._record.constant(value, tag)

    def batch_input(self, name: str, row: int) -> Handle:
        """One row of the array that `run` will be given under this name. It is differentiable."""
        record = self._record
        kinds = record.signature.numbers["batch input"]
        if name not in kinds:
            raise LoomError(unknown("batch input", name, kinds))
        if not ((type(row) is int or is_whole(row)) and 0 <= row < 2**62):
            raise LoomError(f"a row of {name!r} is a whole number, 0 or more, not {row!r}")
        record.rows.append(row)
        return record.source(kinds[name])

    def depth(self, handle: Handle) -> int:
        """0 for a value from outside, and otherwise 1 more than its call's deepest argument."""
        self._record.type_of(handle, "the argument")
        return handle[2] // self._record.level  # type: ignore[index, no-any-return]

    def type_of(self, handle: Handle) -> TypeShape:
        return self._record.signature.types[self._record.type_of(handle, "the argument")]

    def schedule(self, outputs: Iterable[Handle], *more: Iterable[Handle]) -> Schedule:
        """What has been recorded, with one or more lists of outputs. The weaver can go on."""
        return schedule_of(self._record.nodes((outputs, *more)))

    def run(
        self,
        outputs: Iterable[Handle],
        *more: Iterable[Handle],
        batch_inputs: Mapping[str, Any] | None = None,
    ) -> Any:
        """The outputs' values, stacked in order; for several lists, a tuple of such arrays."""
        return self._loom.run(self.schedule(outputs, *more), batch_inputs=batch_inputs)
