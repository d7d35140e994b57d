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
    """Record a graph of calls to a loom's ops. Nothing is computed until `run`.

    Each op is a method that takes handles. It returns a handle, or a tuple of handles if the op has
    several outputs. Each named tensor is an attribute that holds its handle.

    Args:
        loom: The loom. `loom.weaver()` is the same as `Weaver(loom)`.

    Example:
        >>> number = TypeShape("float64", ())
        >>> loom = Loom({"add": LoomOp(lambda a, b: a + b, [number, number], [number])})
        >>> weaver = loom.weaver()
        >>> one = weaver.constant(1.0)
        >>> three = weaver.add(weaver.add(one, one), one)
        >>> weaver.depth(three), weaver.run([three]).item()
        (2, 3.0)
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
        raise LoomError("a weaver cannot be pickled or copied; use weaver.schedule(outputs)")

    def op(self, name: str, *arguments: Handle) -> Any:
        """Call an op by its name: `weaver.op("cell", a, b)` is `weaver.cell(a, b)`.

        Args:
            name: The op's name.
            *arguments: One handle for each of its inputs.
        """
        if name not in self._ops:
            raise LoomError(unknown("op", name, self._ops))
        return self._ops[name](*arguments)

    def constant(self, value: Any, tag: str = "") -> Handle:
        """Return a handle for a copy of a value. The value takes no gradient.

        Args:
            value: An array or a number that does not require a gradient. Its dtype and shape must
                match one of the loom's types exactly. A Python `float` is float64.
            tag: That type's tag.
        """
        return self._record.constant(value, tag)

    def batch_input(self, name: str, row: int) -> Handle:
        """Return a handle for one row of an array that you pass to `run`. It is differentiable.

        Args:
            name: The name of one of the loom's `batch_inputs`.
            row: The row's number.
        """
        record = self._record
        kinds = record.signature.numbers["batch input"]
        if name not in kinds:
            raise LoomError(unknown("batch input", name, kinds))
        if not ((type(row) is int or is_whole(row)) and 0 <= row < 2**62):
            raise LoomError(f"a row of {name!r} must be a whole number, 0 or more, not {row!r}")
        record.rows.append(row)
        return record.source(kinds[name])

    def depth(self, handle: Handle) -> int:
        """Return a value's depth: 1 more than that of its call's deepest argument.

        Constants, named tensors and batch inputs have depth 0.

        Args:
            handle: A handle from this weaver.
        """
        self._record.type_of(handle, "the argument")
        return handle[2] // self._record.level  # type: ignore[index, no-any-return]

    def type_of(self, handle: Handle) -> TypeShape:
        """Return a value's `TypeShape`.

        Args:
            handle: A handle from this weaver.
        """
        return self._record.signature.types[self._record.type_of(handle, "the argument")]

    def schedule(self, outputs: Iterable[Handle], *more: Iterable[Handle]) -> Schedule:
        """Return the graph so far as a `Schedule`. You can continue to use the weaver.

        Args:
            outputs: The handles whose values you want, all of one type.
            *more: More such lists, for example of other types.
        """
        return schedule_of(self._record.nodes((outputs, *more)))

    def run(
        self,
        outputs: Iterable[Handle],
        *more: Iterable[Handle],
        batch_inputs: Mapping[str, Any] | None = None,
    ) -> Any:
        """Compute the values of some handles.

        Args:
            outputs: The handles whose values you want, all of one type.
            *more: More such lists, for example of other types.
            batch_inputs: The array for each batch input that the loom declares, by name.

        Returns:
            The outputs' values, stacked in order. With several lists of outputs, a tuple with one
            array for each list.
        """
        return self._loom.run(self.schedule(outputs, *more), batch_inputs=batch_inputs)
