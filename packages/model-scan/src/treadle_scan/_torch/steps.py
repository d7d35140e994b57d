"""A scan as a plain loop, whose first steps are recorded.

If two steps do the same, generated code can take over from the start. If not, or if a step does
what such code could not repeat, nothing is lost: the plain loop continues. A later call skips the
second step if its first step, and the Python state around it, are the same again.
"""

from __future__ import annotations

import random
import sys
from contextlib import nullcontext
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle import ConfigError, intercept

from .._arguments import Arguments, bad_until, changed_carry, length_of, next_carry
from .._draws import random_position
from .._trees import leaves, refill
from . import internals
from .calls import own_graphs, saving_is_hooked
from .outside import python_state
from .recorder import Record, Recorder, unsupported

# First steps, each with the Python state around it, that a second step was seen to repeat.
_repeating: set[object] = set()
_MOST_REPEATING = 256


def _python_draws() -> object:
    return random.getstate(), random_position()


class Steps:
    """After `trace`, either `record` is what every step does, or `obstacle` says why not."""

    def __init__(self, scan: Arguments) -> None:
        self.scan = scan
        carry, xs = leaves(scan.carry, "carry"), leaves(scan.xs, "xs")
        tensors = [x for x in (*carry.values(), *xs.values()) if isinstance(x, Tensor)]
        self.device = tensors[0].device
        floats = (x.dtype for x in tensors if x.is_floating_point())
        self._float = next(floats, torch.get_default_dtype())
        self._firsts = {path: self._tensor(path, x) for path, x in carry.items()}
        xs = {path: self._tensor(path, x) for path, x in xs.items()}
        self.length = length_of(xs, scan.length, ConfigError)
        self._xs = [x.flip(0) if scan.reverse else x for x in xs.values()]
        self.record: Record | None = None
        self.obstacle: str | None = None
        self.draws = False
        self.y: Any = None  # the nesting of an output
        self._captured: list[Tensor] = []
        self._carry = list(self._firsts.values())
        self._entering: list[list[Tensor]] = []  # each step's carry, if gradients are truncated
        self._ys: list[dict[str, Tensor]] = []
        self._stopped = False

    def _tensor(self, path: str, leaf: Any, dtype: torch.dtype | None = None) -> Tensor:
        """A Python number has no dtype of its own, so it takes that of the tensors around it."""
        if isinstance(leaf, Tensor):
            return leaf
        if type(leaf) is float:
            dtype = dtype if dtype and dtype.is_floating_point else self._float
        elif type(leaf) is not int or dtype == torch.bool:
            dtype = None
        if not isinstance(leaf, int | float | np.ndarray | np.number | np.bool_):
            raise ConfigError(
                f"scan: {path} must be a tensor, or tuples, lists and dicts of tensors, "
                f"but is a {type(leaf).__name__}"
            )
        return torch.tensor(leaf, dtype=dtype, device=self.device)

    def inputs(self) -> list[Tensor]:
        """The tensors in the record's slots."""
        return [*self._firsts.values(), *self._xs, *self._captured]

    @property
    def _done(self) -> bool:
        return self._stopped or len(self._ys) == self.length

    def trace(self, off: frozenset[str]) -> None:
        self.obstacle = self._obstacle_outside(off) or self._obstacle_inside()
        if self.obstacle:
            self.record = None
        else:
            self._ys, self._entering, self._carry = [], [], []

    def _obstacle_outside(self, off: frozenset[str]) -> str | None:
        if "tracing" in off:
            return "tracing is off"
        if internals.transformed():
            return "another scan, a compiler or a transform is tracing the call"
        if internals.autocasting():
            return "autocast is on"
        return "it has fewer than two steps" if self.length < 2 else unsupported(self.inputs())

    def _obstacle_inside(self) -> str | None:
        def report(*arguments: Any) -> None:
            if sinks.report is not None:
                recorders[-1].refuse("the step calls treadle.report")
                sinks.report(*arguments)

        recorders: list[Recorder] = []
        # A checkpoint's recomputation must save the same tensors, however many steps it traces.
        graphs = own_graphs() if saving_is_hooked() else nullcontext()
        with graphs, intercept(report=report) as sinks:
            return self._compare_steps(recorders, probed=sinks.tag is not None)

    def _compare_steps(self, recorders: list[Recorder], probed: bool) -> str | None:
        """`recorders` keep their tensors alive, so that no id is used twice."""
        start = state = self.random_state()
        drawn, outside = _python_draws(), python_state(self.scan.step, self.scan.until)
        first, watched = None, False
        while True:
            recorder = Recorder(recorders[-1] if recorders else None, self.random_state)
            recorders[1:] = [*recorders[1:][-1:], recorder]
            self.record = self._recorded(recorder)
            if recorder.obstacle:
                return recorder.obstacle
            before, state = state, self.random_state()
            moved = not all(map(torch.equal, before, state))
            if moved != recorder.draws and (moved or first):
                return "the step sets the random state"
            # If a step leaves Python's state as it found it, so will all that follow.
            earlier, outside = outside, python_state(self.scan.step, self.scan.until)
            steady = outside == earlier and _python_draws() == drawn
            stored = internals.held_elsewhere(recorder.varying)
            # A probe gets every step from the plain loop, but must not change the result.
            watched |= recorder.watched or (stored and probed)
            if first is None:
                if self._done:
                    return "it has fewer than two steps"
                first = self.record, recorder.fixed, recorder.met
                given = *self.inputs(), *recorder.captured.values()
                slopes = [torch.is_grad_enabled(), *[x.requires_grad for x in given]]
                key = self.record, *recorder.fixed, hash(outside[0]), *slopes
                # The order of a draw follows the carry's strides, which only a second step shows.
                if not steady or stored or moved or recorder.draws or key not in _repeating:
                    continue
            elif (self.record, recorder.fixed, recorder.met) != first:
                return "the steps differ, as with a Python counter or random number"
            elif stored and not watched:
                return "the step stores a tensor outside itself"
            elif not steady:
                return (
                    "the step changes a Python value, draws a random number outside PyTorch, "
                    "or can reach an iterator"
                )
            else:
                if len(_repeating) >= _MOST_REPEATING:
                    _repeating.clear()
                _repeating.add(key)
            if self._done or not watched:
                return self._accept(recorder, start)

    def _accept(self, recorder: Recorder, start: list[Tensor]) -> str | None:
        self._captured, self.draws = list(recorder.captured.values()), recorder.draws
        if {x.device for x in (*self.inputs(), *recorder.varying)} != {self.device}:
            return "the step uses several devices"
        if obstacle := unsupported(self._captured):
            return obstacle
        self.set_random_state(start)
        return None

    def random_state(self) -> list[Tensor]:
        states = [torch.get_rng_state()]
        if self.device.type not in ("cpu", "meta"):
            states.append(torch.get_device_module(self.device).get_rng_state(self.device))
        return states

    def set_random_state(self, states: list[Tensor]) -> None:
        torch.set_rng_state(states[0])
        for state in states[1:]:
            torch.get_device_module(self.device).set_rng_state(state, self.device)

    def _recorded(self, recorder: Recorder) -> Record | None:
        # Views, so that the carry is not mistaken for a tensor that the step also closes over.
        carry, xs = [x[...] for x in self._carry], [x[len(self._ys)] for x in self._xs]
        recorder.given("input", carry)
        recorder.given("sequence", xs)
        recorder.caller = sys._getframe()  # noqa: SLF001
        try:
            with recorder.kernels, recorder:
                nexts, ys, stop = self._step(carry, xs)
        finally:
            recorder.caller = None
        record = recorder.finish(nexts, list(ys.values()), stop)
        if record:  # views again, so that only the user's code can still hold the step's tensors
            nexts, ys = [x[...] for x in nexts], {path: y[...] for path, y in ys.items()}
        self._advance(nexts, ys, stop)
        return record

    def _step(
        self, carry: list[Tensor], xs: list[Tensor]
    ) -> tuple[list[Tensor], dict[str, Tensor], Tensor | None]:
        scan, stop = self.scan, None
        returned = scan.step(refill(scan.carry, iter(carry)), refill(scan.xs, iter(xs)))
        found, nexts = next_carry(returned, self._firsts), []
        for (path, first), old in zip(self._firsts.items(), carry, strict=True):
            nexts.append(new := self._tensor(path, found[path], old.dtype))
            if new.shape != old.shape or (new.dtype != old.dtype and not internals.autocasting()):
                raise ConfigError(changed_carry(path, first, new))
        ys = {path: self._tensor(path, y) for path, y in leaves(returned[1], "y").items()}
        if not self._ys:
            self.y = refill(returned[1], repeat(0))
        elif ys.keys() != self._ys[0].keys():
            raise ConfigError(
                f"scan: the step returned {', '.join(self._ys[0]) or 'no y'} at first, and "
                f"{', '.join(ys) or 'no y'} later; y must keep its structure"
            )
        if scan.until:
            stop = scan.until(refill(scan.carry, iter(nexts)))
            if not isinstance(stop, Tensor) or stop.dtype != torch.bool or stop.numel() != 1:
                raise bad_until(stop)
        return nexts, ys, stop

    def _advance(self, nexts: list[Tensor], ys: dict[str, Tensor], stop: Tensor | None) -> None:
        if self.scan.truncate_gradient is not None:
            nexts = [x[...] for x in nexts]  # so that a hook on one cuts no other path
            self._entering.append(nexts)
        self._carry, self._stopped = nexts, stop is not None and bool(stop)
        self._ys.append(ys)

    def finish(self) -> tuple[Any, Any]:
        """Run the remaining steps as a plain loop."""
        if not self.length:
            return self._without_steps()
        rows = [x.unbind() for x in self._xs]
        while not self._done:
            self._advance(*self._step(self._carry, [x[len(self._ys)] for x in rows]))
        truncate = self.scan.truncate_gradient
        first = 0 if truncate is None else max(0, len(self._ys) - truncate)
        for x in self._entering[first - 1] if first else ():
            if x.requires_grad:
                x.register_hook(lambda g: g if g is None else torch.zeros_like(g))  # type: ignore[no-untyped-call]
        stacks = [
            torch.stack(
                [y[path].detach() if t < first else y[path] for t, y in enumerate(self._ys)]
            )
            for path in self._ys[0]
        ]
        return self.result(self._carry, stacks)

    def _without_steps(self) -> tuple[Any, Any]:
        state = self.random_state()
        with torch.no_grad():
            xs = [x.new_zeros(x.shape[1:]) for x in self._xs]
            ys = self._step([x.clone() for x in self._carry], xs)[1]
        self.set_random_state(state)
        return self.result(self._carry, [y.new_empty((0, *y.shape)) for y in ys.values()])

    def result(self, carry: list[Tensor], stacks: list[Tensor]) -> tuple[Any, Any]:
        ys = (y.flip(0) if self.scan.reverse else y for y in stacks)
        return refill(self.scan.carry, iter(carry)), refill(self.y, ys)
