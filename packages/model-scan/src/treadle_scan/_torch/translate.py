"""From a record of PyTorch's functions to the intermediate form."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from torch.nn import functional

from .. import _ops as ops
from .._ir import Carry, Loop, Node, Slot
from .libraries import DTYPES
from .recorder import Operation, Record
from .rules import POINTWISE, RULES, Result, Unknown


def translate(record: Record, same: Sequence[int], slot: int, calls: list[Operation]) -> Loop:
    """The record's slots begin at `slot`. Its opaque operations are added to `calls`."""
    loop, values, firsts = Loop(), dict[int, Node](), list[Node]()
    for at, (number, kind, (size, dtype)) in enumerate(record.slots, slot):
        shape = tuple(size)
        leaf = values[number] = Node(kind, (), shape, DTYPES[dtype], Slot(at, same[at], False))
        if at - slot < len(record.nexts):
            firsts.append(leaf)
            values[number] = Node("state", (), shape, leaf.dtype, at)
            loop.results.append(Node("final", (), shape, leaf.dtype, at))

    for operation in record.operations:
        args = [values[number] for number in operation.operands]
        specs = [Result(tuple(shape), DTYPES[dtype]) for _, (shape, dtype) in operation.results]
        results, name = _known(operation, args, specs[0]), operation.function.__name__
        # Functions such as `randn_like` read only a shape, so they pass no gradient back.
        stopped = operation.stopped or name.endswith("_like") or name.startswith("new_")
        if operation.function in POINTWISE and [(x.shape, x.dtype) for x in args] == specs:
            results = [ops.unary("pointwise", args[0], len(calls))]
            calls.append(operation)
        elif [(node.shape, node.dtype) for node in results] != specs:
            # Dropout of ones is its mask: so only the draw is opaque, and not the gradient.
            mask = operation.function is functional.dropout and len(args) == 1
            given = [ops.broadcast(ops.literal(1, args[0].dtype), args[0].shape)] if mask else args
            loop.extra.append(call := Node("call", given, (), ops.OBJECT, len(calls)))
            calls.append(operation)
            results = [ops.pick(call, i, *spec) for i, spec in enumerate(specs)]
            results = [ops.mul(args[0], results[0])] if mask else results
        for (number, _), node in zip(operation.results, results, strict=True):
            values[number] = ops.unary("stop", node) if stopped else node

    for at, (first, following) in enumerate(zip(firsts, record.nexts, strict=True), slot):
        loop.carries[at] = Carry(first, values[following])
    loop.stacks = [values[y] for y in record.stacks]
    loop.until = None if record.until is None else values[record.until]
    return loop


def _known(operation: Operation, operands: list[Node], result: Result) -> list[Node]:
    """The nodes for an operation, or none if it has to be an opaque call."""
    if rule := RULES.get(operation.function):
        args, kwargs = operation.given(operands)
        with suppress(Unknown, TypeError, OverflowError):
            found = rule(result, *args, **kwargs)
            return found if isinstance(found, list) else [found]
    return []
