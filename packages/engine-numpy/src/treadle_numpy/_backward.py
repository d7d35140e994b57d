"""The backward pass: a loop over the tape, latest operation first."""

from __future__ import annotations

from collections.abc import Sequence
from heapq import heappop, heappush
from typing import Any, ClassVar, Protocol, TypeAlias

import numpy as np

from treadle import TreadleError

from ._arrays import Array, Arrays, Gradients
from ._context import Frame, ShapeError, inside

Key: TypeAlias = tuple[int, int]  # an output: its node's order, and its index


class Entry:
    """What the tape records of one application of an operation, kept as the node's `__entry__`.

    Users subclass nodes and name their attributes freely, so the tape keeps its own apart.
    """

    __slots__ = ("arrays", "builtin", "frame", "fresh", "order", "scatters", "specs")

    order: int  # below zero, and lower for a later operation
    frame: Frame | None
    arrays: Arrays  # the inputs as they were, even if one is given another array afterwards
    specs: list[tuple[tuple[int, ...], np.dtype[Any]]] | None  # if not just one output
    builtin: bool  # its gradients need no checking
    fresh: bool  # each gradient is a new array that nothing else refers to
    scatters: bool  # the node's `scatter` adds the first input's gradient into an array


class Node(Protocol):
    """What the backward pass needs of a `FunctionNode`."""

    __entry__: Entry
    inputs: tuple[Any, ...]
    needs_grad: Sequence[bool]
    saved: Any
    fills_zeros: ClassVar[bool]

    @property
    def label(self) -> str: ...

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients: ...


def _checked_gradients(node: Node, grads: Any) -> Gradients:
    if not isinstance(grads, tuple | list) or len(grads) != len(node.inputs):
        got = len(grads) if isinstance(grads, tuple | list) else f"a bare {type(grads).__name__}"
        raise ShapeError(
            f"{node.label}.backward must return a tuple with a gradient or None for each of its "
            f"{len(node.inputs)} inputs, but returned {got}"
        )
    checked: list[Array | None] = []
    for i, (x, g) in enumerate(zip(node.inputs, grads, strict=True)):
        g = np.asarray(g, x.dtype) if g is not None and node.needs_grad[i] else None
        if g is not None and g.shape != x.shape:
            raise ShapeError(
                f"{node.label}.backward returned shape {g.shape} for input {i}, "
                f"which has shape {x.shape}"
            )
        checked.append(g)
    return checked


def run_backward(root: Node, index: int, seed: Array, retain: bool) -> None:
    # A gradient may be shared with other outputs, so it is added to in place only once it is owned.
    order = root.__entry__.order
    pending: dict[Key, Array] = {(order, index): seed}
    owned: set[Key] = set()
    waiting = {order: root}
    heap = [order]
    while heap:
        order = heappop(heap)
        node = waiting.pop(order)
        entry, inputs, needs = node.__entry__, node.inputs, node.needs_grad
        if not inputs:
            raise TreadleError(
                f"backward() reached {node.label}, whose graph an earlier backward() has freed; "
                "detach() a value that is carried over, or pass retain_graph=True the first time"
            )
        arrays, fresh = entry.arrays, entry.fresh
        if entry.specs is None:
            grad_outputs: Arrays = (pending.pop((order, 0)),)
        else:
            grad_outputs = _all_outputs(node, pending)
        grads: Gradients
        if entry.scatters:
            grads = (_scatter(node, arrays, grad_outputs[0], pending, owned),)
        else:
            grads = node.backward(arrays, grad_outputs)
            if not entry.builtin:
                with inside(entry.frame):
                    grads = _checked_gradients(node, grads)
        if not retain:
            node.inputs, entry.arrays, node.saved = (), (), None
        for i, g in enumerate(grads):
            if g is None or not needs[i]:
                continue
            x = inputs[i]
            creator = x.creator
            if creator is None:
                if x.grad is None:
                    x.grad = g if fresh and type(g) is np.ndarray else np.array(g)
                else:
                    x.grad += g
                continue
            order = creator.__entry__.order
            key = (order, x.__output__)
            if key not in pending:
                pending[key] = g
                if fresh:
                    owned.add(key)
                if order not in waiting:
                    waiting[order] = creator
                    heappush(heap, order)
            elif key in owned:
                pending[key] += g
            else:
                pending[key] = pending[key] + g
                owned.add(key)


def _all_outputs(node: Node, pending: dict[Key, Array]) -> Arrays:
    grads: list[Any] = []
    for index, spec in enumerate(node.__entry__.specs or ()):
        grad = pending.pop((node.__entry__.order, index), None)
        grads.append(np.zeros(*spec) if grad is None and node.fills_zeros else grad)
    return tuple(grads)


def _scatter(
    node: Any,
    arrays: Arrays,
    grad: Array,
    pending: dict[Key, Array],
    owned: set[Key],
) -> Array | None:
    """Add a part's gradient into the total so far, so a loop over `x[t]` stays linear in time."""
    x = node.inputs[0]
    total = x.grad
    if x.creator is not None:
        key = (x.creator.__entry__.order, x.__output__)
        total = pending.get(key)
        if total is not None and (key not in owned or type(total) is not np.ndarray):
            total = pending[key] = np.array(total, order="C")
            owned.add(key)
    if total is None:
        first: Array | None = node.backward(arrays, (grad,))[0]
        return first
    node.scatter(total, arrays, grad)
    return None
