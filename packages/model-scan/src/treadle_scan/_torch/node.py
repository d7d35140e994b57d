"""Traced loops as one operation in PyTorch's graph."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle import TreadleError

from .._program import Program
from .._runtime import Backward, Forward
from . import internals, libraries
from .calls import Call, Pointwise, own_graphs
from .recorder import Operation, Record
from .rules import POINTWISE
from .steps import Steps
from .translate import translate

_WAY_OUT = 'call it inside `with treadle_scan.without("tracing")`, which runs a plain loop'


class _Compiled:
    def __init__(
        self,
        records: tuple[Record, ...],
        same: tuple[int, ...],
        off: frozenset[str],
        library: libraries.Shared,
    ) -> None:
        self.library, self.calls = library, list[Operation]()
        loops, self.carried = [], list[bool]()
        for record in records:
            loops.append(translate(record, same, len(self.carried), self.calls))
            self.carried += [i < len(record.nexts) for i in range(len(record.slots))]
        self.program = Program(loops, len(self.carried), off, library)
        self.pointwise = {
            at: Pointwise(call, library)
            for at, call in enumerate(self.calls)
            if call.function in POINTWISE
        }
        self.slopes = cache(self.program.slopes)


_compiled = lru_cache(maxsize=512)(_Compiled)


class Loops:
    """Loops that run as one. The outputs are all their last carries, then all their stacks."""

    def __init__(self, loops: Sequence[Steps], off: frozenset[str]) -> None:
        self.length, self.truncate = loops[0].length, loops[0].scan.truncate_gradient
        self.inputs = [x for loop in loops for x in loop.inputs()]
        records = tuple([loop.record for loop in loops if loop.record])
        # A carry is apart from the same tensor closed over, as truncation cuts only its gradient.
        kinds = [
            "carry" if i < len(record.nexts) else kind
            for record in records
            for i, (_, kind, _) in enumerate(record.slots)
        ]
        firsts: dict[tuple[str, int], int] = {}
        sources = enumerate(zip(kinds, map(id, self.inputs), strict=True))
        same = tuple([firsts.setdefault(source, i) for i, source in sources])
        with np.errstate(all="ignore"):
            self.compiled = _compiled(records, same, off, libraries.library_for(loops[0].device))
        grad = torch.is_grad_enabled()
        self.wanted = frozenset([i for i, x in enumerate(self.inputs) if grad and x.requires_grad])

    def run(self) -> tuple[Tensor, ...]:
        inputs, self.inputs = self.inputs, []
        return _Scan.apply(self, *inputs)  # type: ignore[no-untyped-call, no-any-return]


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loops: Loops, *inputs: Tensor) -> tuple[Tensor, ...]:
        compiled, library = loops.compiled, loops.compiled.library
        sloped, slopes = compiled.slopes(loops.wanted)
        calls = {at: Call(compiled.calls[at], each, library) for at, each in slopes.items()}
        with np.errstate(all="ignore"), own_graphs() if calls else nullcontext():
            code = compiled.program.forward(loops.wanted).code
            run = Forward(code, [library.array(x) for x in inputs], compiled.pointwise | calls)
            results, stacks = run(loops.length, loops.truncate, [False] * len(code.stacks))
        outputs = [library.tensor(y) for y in (*results, *stacks)]
        if code.stops_early:  # these are views of larger arrays, and could not be changed in place
            outputs = [y.clone() for y in outputs]
        ctx.loops, ctx.history, ctx.steps = loops, run.history, run.length
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[y for y, on in zip(outputs, sloped, strict=True) if not on])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise TreadleError(
                "scan has no second derivative, so its gradient cannot be taken with "
                f"create_graph=True; {_WAY_OUT}"
            )
        if any(g is not None and internals.is_batched(g) for g in given):
            raise TreadleError(
                "scan cannot take a batch of gradients at once, as with is_grads_batched=True or "
                f"vectorize=True; {_WAY_OUT}"
            )
        loops, inputs = ctx.loops, ctx.saved_tensors
        compiled, library = loops.compiled, loops.compiled.library
        arrays = [x if x is None else library.array(x) for x in (*inputs, *given)]
        first = 0 if loops.truncate is None else max(0, ctx.steps - loops.truncate)
        exact = internals.autocasting() and torch.autocast(inputs[0].device.type, enabled=False)
        with np.errstate(all="ignore"), exact or nullcontext():
            back = compiled.program.backward(loops.wanted, tuple([g is not None for g in given]))
            fixed, sequences = Backward(back.code, arrays, compiled.pointwise)(
                ctx.history, range(first, ctx.steps), loops.length, [False] * len(back.sequences)
            )
        if not internals.keeps_graph():
            ctx.history = None
        grads: list[Tensor | None] = [None] * len(inputs)
        for at, array in zip([*back.fixed, *back.sequences], fixed + sequences, strict=True):
            g, earlier = library.tensor(array), grads[at]
            grads[at] = g if earlier is None else earlier + g
            if first and compiled.carried[at]:
                grads[at] = torch.zeros_like(g)
        return None, *grads
