"""Run a step once on the NumPy engine, check what it returns, and record what it did."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from treadle import ConfigError, intercept, using_config
from treadle_numpy import ShapeError, Variable
from treadle_numpy.extend import Trace, as_variable, in_this_module

from ._arguments import Arguments, bad_until, changed_carry, length_of, next_carry
from ._draws import random_position as _random_position
from ._recorder import Recorder
from ._trees import leaves, refill


class Traced:
    """A step that has run once, on the first of its inputs.

    `inputs` are the variables in the record's slots, and `sources` tell which of them are equal.
    """

    def __init__(self, scan: Arguments) -> None:
        self.scan = scan
        carry, xs = leaves(scan.carry, "carry"), leaves(scan.xs, "xs")
        given = {**carry, **xs}
        arrays = (getattr(leaf, "dtype", None) for leaf in given.values())
        self._float = next((d for d in arrays if getattr(d, "kind", "") == "f"), np.float32)
        variables = {path: self._variable(path, leaf) for path, leaf in given.items()}
        self.inputs = list(variables.values())
        self.carries = len(carry)
        self.length = length_of({path: variables[path] for path in xs}, scan.length, ShapeError)
        self.sources: list[Hashable] = [("first", id(leaf)) for leaf in carry.values()]
        self.sources += [(scan.reverse, id(leaf)) for leaf in xs.values()]
        self.reports: list[tuple[Mapping[str, Any], Any, Any]] = []
        self.watched: list[tuple[Any, Callable[[Any], None]]] = []
        self._run(list(carry))

    def _variable(self, path: str, leaf: Any, dtype: Any = None) -> Variable:
        """A Python number has no dtype of its own, so it takes that of the arrays around it."""
        if type(leaf) is float:
            leaf = np.asarray(leaf, dtype if dtype and dtype.kind == "f" else self._float)
        elif type(leaf) is int and dtype and dtype.kind != "b":
            leaf = np.asarray(leaf, dtype)
        variable = as_variable(leaf)
        if variable.dtype.kind not in "biuf":
            raise ConfigError(
                f"scan: {path} must be an array of numbers, or tuples, lists and dicts of them, "
                f"but is a {type(leaf).__name__} ({variable.dtype})"
            )
        return variable

    def _run(self, paths: list[str]) -> None:
        scan, firsts = self.scan, self.inputs[: self.carries]
        # Views, so that `.data` of the carry is not mistaken for the array that it started from.
        states = [Variable(first.data.view()) for first in firsts]
        steps = [
            Variable(
                x.data[-scan.reverse, ...] if self.length else np.zeros(x.shape[1:], x.dtype),
                requires_grad=x.requires_grad,
            )
            for x in self.inputs[self.carries :]
        ]
        drawn = _random_position()
        with (
            nullcontext() if self.length else _for_shapes_only(),
            intercept(report=self._report, tag=self._tag) as self.sinks,
            Trace(*states, *steps) as self.trace,
        ):
            returned = scan.step(refill(scan.carry, iter(states)), refill(scan.xs, iter(steps)))
            nexts = self._nexts(dict(zip(paths, firsts, strict=True)), returned)
            self.y = returned[1]
            self.ys = [self._variable(path, y) for path, y in leaves(self.y, "y").items()]
            stop = self._stop(nexts) if scan.until else None
        self.watched += self.trace.watched
        self._record(Recorder(states, steps, self.trace), nexts, stop)
        if not self.effects and _random_position() != drawn:
            raise ConfigError(
                "scan: the step drew from np.random, but it runs only once, so every step would "
                "get the same numbers; draw them for all the steps and pass them in xs"
            )

    def _report(self, values: Mapping[str, Any], observer: Any, weight: Any) -> None:
        if self.sinks.report is not None:
            if not isinstance(values, Mapping):
                raise ConfigError(f"report takes a dict, not a {type(values).__name__}")
            self.reports.append((dict(values), observer, weight))

    def _tag(self, value: Any, name: str) -> None:
        if (sink := self.sinks.tag) is not None:
            self.watched.append((value, in_this_module(lambda stacked: sink(stacked, name))))

    def _nexts(self, firsts: dict[str, Variable], result: Any) -> list[Variable]:
        returned = next_carry(result, firsts)
        nexts = []
        for path, first in firsts.items():
            new = self._variable(path, returned[path], first.dtype)
            if (new.shape, new.dtype) != (first.shape, first.dtype):
                raise ShapeError(changed_carry(path, first, new))
            nexts.append(new)
        return nexts

    def _stop(self, nexts: list[Variable]) -> Variable:
        assert self.scan.until is not None
        stop = self.scan.until(refill(self.scan.carry, iter(nexts)))
        if not isinstance(stop, Variable) or stop.dtype != bool or stop.size != 1:
            raise bad_until(stop)
        return stop

    def _record(self, recorder: Recorder, nexts: list[Variable], stop: Variable | None) -> None:
        reported = [
            value
            for values, _, weight in self.reports
            for value in (*values.values(), weight)
            if value in recorder
        ]
        seen = {id(value): value for value, _ in self.watched if value in recorder}
        self.reported, self.seen = list(map(id, reported)), list(seen)
        self.observed = recorder.numbers(seen.values())
        self.record = recorder.record(nexts, self.ys, reported, stop)
        self.nodes, self.effects = recorder.nodes, recorder.effects
        self.inputs += recorder.captured
        self.sources += map(_source, recorder.captured)


@contextmanager
def _for_shapes_only() -> Iterator[None]:
    """A step of a loop that has none may neither draw nor learn."""
    with using_config("train", False), np.errstate(all="ignore"):
        yield


def _source(x: Variable) -> Hashable:
    """A key that captured values share if they are sure to be equal."""
    if type(x) is not Variable or x.requires_grad or x.creator:
        return "input", id(x)
    return "constant", id(x.data) if x.data.ndim else (x.data.dtype, x.data.tobytes())
