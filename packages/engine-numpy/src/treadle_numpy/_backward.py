"""The backward pass: a loop over the tape, latest operation first."""

from __future__ import annotations

from heapq import heappop, heappush
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from treadle import TreadleError

from ._context import ShapeError, inside

if TYPE_CHECKING:
    from ._tape import Array, Arrays, FunctionNode, Gradients

Key: TypeAlias = tuple[int, int]  # an output: its node's order, and its index


def _checked_gradients(node: FunctionNode, grads: Any) -> Gradients:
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


def run_backward(root: FunctionNode, index: int, seed: Array, retain: bool) -> None:
    # A gradient may be shared with other outputs, so it is added to in place only once it is owned.
    pending: dict[Key, Array] = {(root._order, index): seed}
    owned: set[Key] = set()
    waiting = {root._order: root}
    heap = [root._order]
    while heap:
        order = heappop(heap)
        node = waiting.pop(order)
        inputs, arrays, needs, fresh = node.inputs, node._arrays, node.needs_grad, node._fresh
        if not inputs:
            raise TreadleError(
                f"backward() reached {node.label}, whose graph an earlier backward() has freed; "
                "detach() a value that is carried over, or pass retain_graph=True the first time"
            )
        if node._specs is None:
            grad_outputs: Arrays = (pending.pop((order, 0)),)
        else:
            grad_outputs = _all_outputs(node, pending)
        grads: Gradients
        if node._scatter is not None:
            grads = (_scatter(node, arrays, grad_outputs[0], pending, owned),)
        else:
            grads = node.backward(arrays, grad_outputs)
            if not node._builtin:
                with inside(node._frame):
                    grads = _checked_gradients(node, grads)
        if not retain:
            node.inputs, node._arrays, node.saved = (), (), None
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
            order = creator._order
            key = (order, x._index)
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


def _all_outputs(node: FunctionNode, pending: dict[Key, Array]) -> Arrays:
    grads: list[Any] = []
    for index, spec in enumerate(node._specs or ()):
        grad = pending.pop((node._order, index), None)
        grads.append(np.zeros(*spec) if grad is None and node.fills_zeros else grad)
    return tuple(grads)


def _scatter(
    node: FunctionNode,
    arrays: Arrays,
    grad: Array,
    pending: dict[Key, Array],
    owned: set[Key],
) -> Array | None:
    """Add a part's gradient into the total so far, so a loop over `x[t]` stays linear in time."""
    x = node.inputs[0]
    total = x.grad
    if x.creator is not None:
        key = (x.creator._order, x._index)
        total = pending.get(key)
        if total is not None and (key not in owned or type(total) is not np.ndarray):
            total = pending[key] = np.array(total, order="C")
            owned.add(key)
    if total is None:
        return node.backward(arrays, (grad,))[0]
    node._scatter(total, arrays, grad)
    return None
