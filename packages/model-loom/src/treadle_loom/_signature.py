"""A loom's declarations without its functions: all that is needed to make or read a schedule."""

import functools
import json
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from treadle_loom._types import LoomOp, TypeShape

_FORMAT = 1


class Kind(NamedTuple):
    """What a node can be: a call of one op, or one source of values at depth 0.

    `inputs` and `outputs` index `Signature.types`.
    """

    role: Literal["op", "constant", "tensor", "batch input"]
    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class Signature:
    """The types and the kinds of node, numbered. Kind `t` is a constant of type `t`."""

    def __init__(self, text: str) -> None:
        stored = json.loads(text)
        if stored["format"] != _FORMAT:
            raise ValueError(f"its format is {stored['format']!r}, and only {_FORMAT} is known")
        self.text = text
        self.types = tuple(TypeShape(*each) for each in stored["types"])
        self.kinds = (
            *(Kind("constant", "constant", (), (t,)) for t in range(len(self.types))),
            *(Kind(role, name, tuple(i), tuple(o)) for role, name, i, o in stored["kinds"]),
        )
        self.input_counts = np.array([len(kind.inputs) for kind in self.kinds])
        self.output_counts = np.array([len(kind.outputs) for kind in self.kinds])
        self.is_batch_input = np.array([kind.role == "batch input" for kind in self.kinds])
        self.type_numbers = {(t.dtype, t.shape, t.tag): n for n, t in enumerate(self.types)}
        self.numbers: dict[str, dict[str, int]] = {"op": {}, "tensor": {}, "batch input": {}}
        for number, kind in enumerate(self.kinds[len(self.types) :], len(self.types)):
            self.numbers[kind.role][kind.name] = number

    def __reduce__(self) -> tuple[Any, ...]:
        return parse, (self.text,)

    def difference(self, other: "Signature") -> str:
        """The declarations that only one of the two has, in words."""
        mine, theirs = self.declarations(), other.declarations()
        sides = [
            "; ".join(sorted(only)[:3]) or "nothing" for only in (mine - theirs, theirs - mine)
        ]
        return f"only the first has {sides[0]}, and only the second has {sides[1]}"

    def declarations(self) -> set[str]:
        def listed(numbers: tuple[int, ...]) -> str:
            return f"[{', '.join(str(self.types[t]) for t in numbers)}]"

        return {
            f"{kind.role} {kind.name!r} {listed(kind.inputs)} -> {listed(kind.outputs)}"
            for kind in self.kinds[len(self.types) :]
        }


@functools.lru_cache(maxsize=64)  # so that a data set of stored schedules shares one
def parse(text: str) -> Signature:
    return Signature(text)


def declare(
    ops: Mapping[str, LoomOp],
    tensors: Mapping[str, TypeShape],
    batch_inputs: Mapping[str, TypeShape],
) -> Signature:
    """Everything is sorted, so that the order of declaration doesn't matter to a schedule."""
    kinds: list[tuple[str, str, Any, Any]] = [
        *(("tensor", name, (), [tensors[name]]) for name in sorted(tensors)),
        *(("batch input", name, (), [batch_inputs[name]]) for name in sorted(batch_inputs)),
        *(("op", name, ops[name].inputs, ops[name].outputs) for name in sorted(ops)),
    ]
    types = sorted({t for _, _, inputs, outputs in kinds for t in (*inputs, *outputs)})
    stored = {
        "format": _FORMAT,
        "types": [(t.dtype, t.shape, t.tag) for t in types],
        "kinds": [
            (role, name, [*map(types.index, inputs)], [*map(types.index, outputs)])
            for role, name, inputs, outputs in kinds
        ],
    }
    return parse(json.dumps(stored, separators=(",", ":")))
