"""The executor for Treadle's NumPy engine."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from treadle_loom._executor import Executor, Write
from treadle_loom._plan import Read
from treadle_loom._types import Array
from treadle_numpy import FunctionNode, Variable, functions

_NO, _YES = np.zeros((), np.float32), np.ones((), np.float32)


class NumpyExecutor(Executor):
    engine = "numpy"
    array_types = (Variable, np.ndarray, np.generic)
    array_name = "a treadle_numpy.Variable or a NumPy array"

    @cached_property
    def later_pools(self) -> dict[int, Array]:
        """For when the exchanges are applied again, in order, as at a scan's later steps."""
        return {}

    def dtype(self, name: str) -> Any:
        return np.dtype(name)

    def from_host(self, array: Array) -> Array:
        return array

    def take(self, array: Any, rows: Array) -> Variable:
        return functions.gather(array, rows)

    def exchange(self, writes: list[Write], values: list[Any], reads: list[Read]) -> Sequence[Any]:
        token = _NO if self.token is None else self.token
        self.token, *gathered = LoomExchange(self, writes, reads).apply((token, *values))
        for read, value in zip(reads, gathered, strict=True):
            if read.type not in self.tracked:
                value.requires_grad = False
        return gathered


class LoomExchange(FunctionNode):
    def __init__(self, run: NumpyExecutor, writes: list[Write], reads: list[Read]) -> None:
        self.writes, self.reads = writes, reads
        self.shapes, self.tracked, self.gradients = run.shapes, run.tracked, run.gradients
        self.pools, self.later_pools = run.pools, run.later_pools

    def forward(self, inputs: tuple[Array, ...]) -> Sequence[Array]:
        pools = vars(self).pop("pools", self.later_pools)  # the tape must not keep them alive
        for (t, rows), value, needed in zip(
            self.writes, inputs[1:], self.needs_grad[1:], strict=True
        ):
            if t not in pools:
                pools[t] = np.empty(self.shapes[t], value.dtype)
            pools[t][rows] = value
            if needed:
                self.tracked.add(t)
        return _NO, *[pools[read.type].take(read.rows, 0) for read in self.reads]

    def backward(
        self, inputs: tuple[Array, ...], grad_outputs: tuple[Array, ...]
    ) -> Sequence[Array | None]:
        pools = self.gradients
        if not grad_outputs[0]:
            pools.clear()
        for read, grad in zip(self.reads, grad_outputs[1:], strict=True):
            if read.type in self.tracked:
                if empty := read.type not in pools:
                    pools[read.type] = np.zeros(self.shapes[read.type], grad.dtype)
                _add_rows(pools[read.type], read, grad, empty)
        results = [pools[t][rows] if t in pools else None for t, rows in self.writes]
        if not self.needs_grad[0]:
            pools.clear()
        return _YES, *results


def _add_rows(pool: Array, read: Read, grad: Array, empty: bool) -> None:
    if np.may_share_memory(pool, grad):  # the op passed its gradient straight on
        grad = grad.copy()  # or NumPy might copy the whole pool
    if read.exclusive or (empty and read.distinct):
        if grad.ndim == 2 and grad.size and grad.strides[1] == grad.itemsize:
            row = np.dtype((np.void, pool[0].nbytes))  # a row as one item moves twice as fast
            pool, grad = pool.view(row)[:, 0], grad.view(row)[:, 0]
        pool[read.rows] = grad
    elif read.distinct:
        pool[read.rows] += grad
    else:  # np.add.at is several times faster on a flat array
        width = math.prod(pool.shape[1:])
        flat = read.rows[:, None] * width + np.arange(width)
        np.add.at(pool.reshape(-1), flat.reshape(-1), grad.reshape(-1))


EXECUTOR = NumpyExecutor
