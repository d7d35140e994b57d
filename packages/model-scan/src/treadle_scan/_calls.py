"""Operations that the intermediate form does not know, called as they are at each step."""

from __future__ import annotations

from copy import copy
from typing import Any

import numpy as np

from treadle_numpy import FunctionNode, ShapeError, Variable

from ._kernels import Array


class Applied:
    """One step's application of a node: its results, and the way back through it."""

    def __init__(self, node: FunctionNode, inputs: tuple[Array, ...], results: Any) -> None:
        self.node, self.inputs, self.results = node, inputs, results

    def pull(self, given: dict[int, Array]) -> Applied:
        node, inputs = self.node, self.inputs
        missing: Any = np.zeros_like if node.fills_zeros else lambda y: None
        grad_outputs = [given[i] if i in given else missing(y) for i, y in enumerate(self.results)]
        grads = node.backward(inputs, tuple(grad_outputs))
        if not isinstance(grads, tuple | list) or len(grads) != len(inputs):
            raise ShapeError(
                f"{node.label}.backward must return a tuple with a gradient or None for each of "
                f"its {len(inputs)} inputs"
            )
        checked: list[Array | None] = []
        for i, (x, g, needed) in enumerate(zip(inputs, grads, node.needs_grad, strict=True)):
            g = None if not needed else np.zeros_like(x) if g is None else np.asarray(g, x.dtype)
            if g is not None and g.shape != x.shape:
                raise ShapeError(
                    f"{node.label}.backward returned shape {g.shape} for input {i}, "
                    f"which has shape {x.shape}"
                )
            checked.append(g)
        return Applied(node, (), checked)


class Call:
    """Applies a fresh copy of a traced node at each step.

    With `traced`, the trace's own application serves as the first step, so that a draw or any other
    effect happens once a step, as in a plain loop. With a `log`, every application is added to it.
    """

    def __init__(
        self,
        node: FunctionNode,
        outputs: tuple[Variable, ...],
        traced: bool,
        log: list[Applied] | None,
    ) -> None:
        self._node, self._log = node, log
        self._specs = [(y.shape, y.dtype) for y in outputs]
        self._first = [y.data for y in outputs] if traced else None

    def __call__(self, *inputs: Array) -> Applied:
        node, results, self._first = self._node, self._first, None
        if results is None:
            node = copy(node)
            results = [np.asarray(y) for y in node.forward(inputs)]
            if (specs := [(y.shape, y.dtype) for y in results]) != self._specs:
                first, now = (" and ".join(f"{d} {s}" for s, d in x) for x in (self._specs, specs))
                raise ShapeError(
                    f"scan: {node.label} gave {first} at the first step, and {now} at a later one; "
                    "shapes and dtypes must be the same at every step. Use a mask instead"
                )
        else:
            inputs = tuple([x.data for x in node.inputs])
        applied = Applied(node, inputs, results)
        if self._log is not None:
            self._log.append(applied)
        return applied
