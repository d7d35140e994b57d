"""Schedules: finished graphs that can be stored, merged and drawn."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence, Sized
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from treadle_loom._drawing import to_dot
from treadle_loom._nodes import Nodes, edges, fault
from treadle_loom._signature import parse
from treadle_loom._types import Array, LoomError, by_name, is_whole, unknown

_TABLES = ("kinds", "depths", "arguments", "rows")


class Schedule:
    """A recorded graph and its outputs, as plain arrays that can be stored and merged.

    Get one from `Weaver.schedule`. It holds no functions and no engine's arrays, so any `Loom` with
    the same names and types can run it.

    Args:
        arrays: What `to_arrays` returned. The arrays are checked.

    Example:
        >>> number = TypeShape("float64", ())
        >>> loom = Loom({"add": LoomOp(lambda a, b: a + b, [number, number], [number])})
        >>> weaver = loom.weaver()
        >>> schedule = weaver.schedule([weaver.add(weaver.constant(1.0), weaver.constant(2.0))])
        >>> restored = Schedule(schedule.to_arrays())
        >>> loom.run(Schedule.merge([schedule, restored])).data
        array([3., 3.])
    """

    __slots__ = ("_nodes",)
    treadle_ignore = ("_nodes",)  # in a batch, these are not fields

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        arrays = by_name("a schedule's arrays, as from np.load(path),", arrays)

        def integers(name: str) -> Array:
            array = np.asarray(arrays[name])
            if array.ndim != 1 or array.dtype.kind not in "iu":
                raise ValueError(f"{name!r} is {array.dtype} {array.shape}, not a row of integers")
            return array.astype(np.int64)

        try:
            signature = parse(np.asarray(arrays["signature"]).tobytes().decode())
            kinds, depths, arguments, rows = map(integers, _TABLES)
            keys = {t: f"constants.{t}" for t in range(len(signature.types))}
            constants = {t: np.array(arrays[key]) for t, key in keys.items() if key in arrays}
            lists = takewhile(lambda key: key in arrays, (f"outputs.{i}" for i in count()))
            outputs = tuple(map(integers, lists))
            nodes = Nodes(signature, kinds, depths, arguments, rows, constants, outputs)
            problem = fault(nodes)
        except KeyError as error:
            problem = f"{error} is missing"
        except (ValueError, TypeError, IndexError, RecursionError) as error:
            problem = str(error)
        if problem is not None:
            raise LoomError(
                f"these arrays are not a schedule: {problem}. Pass all that to_arrays() gave, "
                "unchanged, or make the schedule again"
            )
        self._nodes = nodes

    def __repr__(self) -> str:
        nodes = self._nodes
        return (
            f"<Schedule: {np.count_nonzero(nodes.depths)} calls, "
            f"{nodes.depths.max(initial=0)} deep, {sum(map(len, nodes.outputs))} outputs>"
        )

    @staticmethod
    def merge(
        schedules: Iterable[Schedule], *, offsets: Mapping[str, Sequence[int]] | None = None
    ) -> Schedule:
        """Join schedules into one, and keep their outputs in order.

        Args:
            schedules: The schedules, such as one for each example of a batch.
            offsets: For each named batch input, one number per schedule to add to its row numbers.
                Without it, row numbers do not change.
        """
        parts = _alike(schedules)
        signature = parts[0].signature
        kinds = np.concatenate([part.kinds for part in parts])
        first_nodes = edges(np.array([len(part.kinds) for part in parts]))[:-1]
        first_values = edges(signature.output_counts[kinds])[first_nodes]

        def renumbered(values: list[Array]) -> Array:
            joined = np.concatenate(values)
            joined += first_values.repeat([len(each) for each in values])
            return joined

        rows = np.concatenate([part.rows for part in parts])
        for name, shifts in by_name("offsets", offsets).items():
            if name not in (names := signature.numbers["batch input"]):
                raise LoomError(unknown("batch input", name, names))
            fits = isinstance(shifts, Sized) and len(shifts) == len(parts)
            if not fits or not all(is_whole(n) and n >= 0 for n in shifts):
                raise LoomError(
                    f"the offsets of {name!r} must be {len(parts)} whole numbers, 0 or more: one "
                    "for each schedule"
                )
            of_input = kinds[signature.is_batch_input[kinds]] == names[name]
            rows += of_input * np.array(shifts, np.int64).repeat([len(p.rows) for p in parts])
        constants = {
            t: np.concatenate([part.constants[t] for part in parts if t in part.constants])
            for t in sorted({t for part in parts for t in part.constants})
        }
        depths = np.concatenate([part.depths for part in parts])
        arguments = renumbered([part.arguments for part in parts])
        lists = zip(*[part.outputs for part in parts], strict=True)
        outputs = tuple(renumbered(list(each)) for each in lists)
        return schedule_of(Nodes(signature, kinds, depths, arguments, rows, constants, outputs))

    def to_arrays(self) -> dict[str, Array]:
        """Return copies of the schedule's arrays, for `np.savez` or safetensors.

        Their names and contents are private, and a later version may refuse them.
        """
        nodes = self._nodes
        arrays = {
            "signature": np.frombuffer(nodes.signature.text.encode(), np.uint8),
            **{name: getattr(nodes, name) for name in _TABLES},
            **{f"constants.{t}": values for t, values in nodes.constants.items()},
            **{f"outputs.{i}": values for i, values in enumerate(nodes.outputs)},
        }
        return {name: array.copy() for name, array in arrays.items()}

    def save_dot(self, path: str | os.PathLike[str], *, max_nodes: int = 200) -> None:
        """Draw the schedule as a Graphviz DOT file, with a frame around each batched call.

        Args:
            path: The file to write.
            max_nodes: Above this many nodes, each batched call is drawn as one box. Above this many
                boxes, the deepest are left out, and the drawing says so.
        """
        if not is_whole(max_nodes) or max_nodes < 1:
            raise LoomError(f"max_nodes must be a whole number, 1 or more, not {max_nodes!r}")
        Path(path).write_bytes(to_dot(self._nodes, max_nodes).encode())


def schedule_of(nodes: Nodes) -> Schedule:
    """For nodes that need no checking."""
    schedule = object.__new__(Schedule)
    schedule._nodes = nodes
    return schedule


def nodes_of(schedule: Schedule) -> Nodes:
    return schedule._nodes  # noqa: SLF001


def _alike(schedules: Iterable[Schedule]) -> list[Nodes]:
    if isinstance(schedules, Schedule):
        raise LoomError("merge takes the schedules in one list: write Schedule.merge([a, b])")
    parts: list[Nodes] = []
    for i, schedule in enumerate(schedules):
        if not isinstance(schedule, Schedule):
            raise LoomError(
                f"merge takes schedules, but item {i} is a {type(schedule).__name__}; "
                "make one with weaver.schedule(outputs)"
            )
        parts.append(nodes_of(schedule))
        first, part = parts[0], parts[i]
        if part.signature.text != first.signature.text:
            raise LoomError(
                f"schedules 0 and {i} were made for different looms: "
                + first.signature.difference(part.signature)
            )
        if len(part.outputs) != len(first.outputs):
            raise LoomError(
                f"schedules 0 and {i} have {len(first.outputs)} and {len(part.outputs)} lists of "
                "outputs; give each the same lists, empty if need be"
            )
    if not parts:
        raise LoomError("there are no schedules to merge")
    return parts
