"""A trace of the NumPy engine as a `Record`: its structure, with none of its values.

This runs at every call of `scan`, to find the code in the cache, so it is kept lean.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from treadle_numpy import FunctionNode, Variable
from treadle_numpy.extend import Trace, is_recording, options

from ._translate import WITH_OPTIONS, Operation, Record


class Recorder:
    """`captured` are the variables that the step closed over, and `nodes` match the operations."""

    def __init__(self, states: list[Variable], steps: list[Variable], trace: Trace) -> None:
        self.captured: list[Variable] = []
        self.nodes: list[tuple[FunctionNode, tuple[Variable, ...]] | None] = []
        self.effects = False
        self._slots = [("input", x.shape, x.dtype, False) for x in states]
        self._slots += [("sequence", x.shape, x.dtype, False) for x in steps]
        self._operations: list[Operation] = []
        self._numbers = numbers = {id(x): ~i for i, x in enumerate(states + steps)}
        self._arrays = arrays = {id(x.data): ~i for i, x in enumerate(states + steps)}
        self._count = 0
        recording, known = is_recording(), numbers.get
        for traced in trace.operations:
            node, outputs = traced
            name, has_options, effects = _about(type(node))  # type: ignore[arg-type]
            self.effects |= effects
            inputs, args, specs = node.inputs, [], []
            if name == "Sub" and _is_one(inputs[0]) and inputs[0] not in self:
                name, inputs = "OneMinus", inputs[1:]  # the one value that is part of a structure
            for x in inputs:
                number = known(id(x))
                args.append(self._add(x) if number is None else number)
            for y in outputs:
                data = y.data
                numbers[id(y)] = self._count
                if not (inputs and data is inputs[0].data):
                    arrays[id(data)] = self._count
                specs.append((data.shape, data.dtype))
                self._count += 1
            settings = _frozen(list(options(node).items())) if has_options else ()
            stopped = False
            if recording and not (node.differentiable and True in node.needs_grad):
                stopped = True in [x.requires_grad for x in inputs]
            self._operations.append((name, settings, tuple(args), tuple(specs), stopped))
            self.nodes.append(traced)

    def __contains__(self, value: object) -> bool:
        return id(value) in self._numbers

    def numbers(self, values: Iterable[Variable]) -> tuple[int, ...]:
        known = self._numbers
        return tuple([known[id(x)] if id(x) in known else self._add(x) for x in values])

    def _add(self, x: Variable) -> int:
        data = x.data
        if id(data) in self._arrays:  # taken out of a traced value as `.data`
            args, specs = (self._arrays[id(data)],), ((data.shape, data.dtype),)
            self._operations.append(("StopGradient", (), args, specs, False))
            self.nodes.append(None)
            number = self._count
            self._count += 1
        else:
            number = ~len(self._slots)
            self._slots.append(("input", data.shape, data.dtype, not x.requires_grad))
            self.captured.append(x)
        self._numbers[id(x)] = number
        return number

    def record(
        self, nexts: list[Variable], ys: list[Variable], reported: list[Any], stop: Variable | None
    ) -> Record:
        outputs = self.numbers(nexts), self.numbers(ys), self.numbers(reported)
        until = None if stop is None else self.numbers([stop])[0]
        return Record(tuple(self._slots), tuple(self._operations), *outputs, until)


def _is_one(x: Variable) -> bool:
    plain = type(x) is Variable and not x.requires_grad and not x.creator
    return plain and x.data.shape == () and x.data.item() == 1


@lru_cache(maxsize=1024)
def _about(kind: type) -> tuple[str | None, bool, bool]:
    """An operation's name if it is the engine's, if its options matter, and if it has effects."""
    if not kind.__module__.startswith("treadle_numpy."):
        return None, False, True
    name = kind.__name__
    return name, name in WITH_OPTIONS, name in ("Dropout", "BatchNormalization")


def _frozen(value: Any) -> Any:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, tuple | list):
        return tuple([_frozen(item) for item in value])
    if isinstance(value, bool | np.bool_):
        return str(value)  # as an index, True must not be taken for 1
    return value.item() if isinstance(value, np.generic | np.ndarray) else value
