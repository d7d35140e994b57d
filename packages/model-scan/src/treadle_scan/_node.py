"""Traced loops as one operation on the NumPy engine's tape."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from treadle_numpy import FunctionNode

from ._calls import Applied, Call
from ._kernels import Array
from ._program import Program
from ._runtime import Backward, Forward, in_step_order
from ._tracing import Traced
from ._translate import Record, translate


@lru_cache(maxsize=512)
def _program(
    records: tuple[Record, ...], same: tuple[int, ...], off: frozenset[str]
) -> tuple[Program, list[int]]:
    """The program for a structure, and the numbers of the operations that it calls."""
    loops, slot, operation = [], 0, 0
    for record in records:
        loops.append(translate(record, same, slot, operation))
        slot, operation = slot + len(record.slots), operation + len(record.operations)
    called = [node.param for loop in loops for node in loop.extra if node.op == "call"]
    return Program(loops, slot, off), called


class ScanNode(FunctionNode):
    """The outputs are the loops' last carries, their stacks, and what probes are watching."""

    label = "scan"
    fills_zeros = False

    def __init__(self, loops: Sequence[Traced], off: frozenset[str]) -> None:
        self._off, self._length = off, loops[0].length
        self._truncate = loops[0].scan.truncate_gradient
        self._records = tuple([loop.record for loop in loops])
        self._observed = [loop.observed for loop in loops]
        firsts: dict[Hashable, int] = {}
        sources = [source for loop in loops for source in loop.sources]
        self._same = tuple([firsts.setdefault(source, i) for i, source in enumerate(sources)])
        self._carried = [i < loop.carries for loop in loops for i in range(len(loop.inputs))]
        self._reverse = [loop.scan.reverse for loop in loops]
        self._flipped = [
            reverse and slot[0] == "sequence"
            for record, reverse in zip(self._records, self._reverse, strict=True)
            for slot in record.slots
        ]
        self._flipped_stacks = self._for_each([len(r.stacks + r.reported) for r in self._records])
        nodes = [node for loop in loops for node in loop.nodes]
        self.program, called = _program(self._records, self._same, off)
        self._called: dict[int, Any] = {at: nodes[at] for at in called}
        self._traced = True  # until the first forward: an enclosing scan applies copies again
        self.steps = 0

    def _for_each(self, counts: Sequence[int]) -> list[bool]:
        return [flip for flip, n in zip(self._reverse, counts, strict=True) for _ in range(n)]

    def forward(self, inputs: tuple[Array, ...]) -> Sequence[Array]:
        traced, self._traced = self._traced, False
        watching = any(self._observed)
        logs = {at: list[Applied]() for at in self._called if watching}
        calls = {
            at: Call(node, ys, traced, logs.get(at)) for at, (node, ys) in self._called.items()
        }
        wanted = frozenset([i for i, needed in enumerate(self.needs_grad) if needed])
        program, arrays = self.program, in_step_order(inputs, self._flipped)
        run = Forward(program.forward(wanted).code, arrays, calls)
        results, stacks = run(self._length, self._truncate, self._flipped_stacks)
        self.steps = run.length
        self.saved = (program, wanted, run.history) if wanted else None
        return [*results, *stacks, *(self._replay(arrays, logs) if watching else ())]

    def _replay(self, arrays: list[Array], logs: dict[int, list[Applied]]) -> list[Array]:
        """Run the loops again for the probes, with the opaque calls' results as they were.

        As outputs of the loop itself, watched values would change how sums are grouped, and so
        the last bits of the weights.
        """
        records = tuple(
            record._replace(stacks=observed, reported=(), until=None)
            for record, observed in zip(self._records, self._observed, strict=True)
        )
        code = _program(records, self._same, self._off)[0].forward(frozenset()).code
        calls = {at: partial(_logged, iter(log)) for at, log in logs.items()}
        flipped = self._for_each([len(observed) for observed in self._observed])
        with np.errstate(all="ignore"):
            return Forward(code, arrays, calls)(self.steps, None, flipped)[1]

    def backward(
        self, inputs: tuple[Array, ...], grad_outputs: tuple[Array | None, ...]
    ) -> list[Array | None]:
        program, wanted, history = self.saved
        given = grad_outputs[: program.outputs]
        compiled = program.backward(wanted, tuple([g is not None for g in given]))
        flipped = [*self._flipped, *[False] * sum(self._carried), *self._flipped_stacks]
        run = Backward(compiled.code, in_step_order([*inputs, *given], flipped), {})
        first = 0 if self._truncate is None else max(0, self.steps - self._truncate)
        fixed, sequences = run(
            history,
            range(first, self.steps),
            self._length,
            [flipped[i] for i in compiled.sequences],
        )
        grads: list[Array | None] = [None] * len(inputs)
        for at, g in zip([*compiled.fixed, *compiled.sequences], fixed + sequences, strict=True):
            earlier = grads[at]
            grads[at] = g if earlier is None else earlier + g
            if first and self._carried[at]:
                grads[at] = np.zeros_like(g)
        return grads


def _logged(log: Any, *inputs: Array) -> Any:
    return next(log)
