"""Running generated code: the blocks of steps, the outputs, and the history between the loops."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from . import _kernels
from ._buffers import Lease
from ._emit import emit
from ._expressions import expression
from ._ir import UFUNCS, DType, Loop
from ._kernels import Array

_NUMPY = [*UFUNCS, "array", "zeros", "where", "matmul", "concatenate", "broadcast_to", "s_"]
_NUMPY += ["ascontiguousarray", "identity", "vecdot", "inf", "nan"]
_NAMES = {**vars(_kernels), **{name: getattr(np, name) for name in _NUMPY}}


class Library:
    """The arrays and functions that generated code works with: here, NumPy's."""

    names: Mapping[str, Any] = _NAMES
    expression = staticmethod(expression)
    on_numpy = True

    def dtype(self, dtype: DType) -> Any:
        return dtype

    def lease(self, pooled: bool) -> Lease:
        return Lease(pooled)

    def new(self, shape: tuple[int, ...], dtype: DType, zeroed: bool = False) -> Any:
        return (np.zeros if zeroed else np.empty)(shape, dtype)


NUMPY = Library()


class Code:
    """A loop, ready to run."""

    def __init__(self, loop: Loop, library: Library) -> None:
        self.library = library
        self.source, self.block_size = emit(loop, library.expression)
        dtypes = {node.dtype for node in loop.nodes()}
        names = {**library.names, **{f"{each.name}_": library.dtype(each) for each in dtypes}}
        exec(compile(self.source, "<scan>", "exec"), names)
        self._function: Callable[[Run], list[Array]]
        self._function = names["backward" if loop.backward else "forward"]
        if loop.may_overflow:
            self._function = np.errstate(over="ignore")(self._function)
        self.stacks = [(node.shape, node.dtype) for node in loop.stacks]
        self.in_place, self.whole_history = loop.in_place, loop.whole_history
        self.keeps, self.stops_early = bool(loop.kept), loop.until is not None

    def __call__(self, run: Run) -> list[Array]:
        return self._function(run)


@dataclass
class Block:
    """Some consecutive steps. `values` has each kept value as an array, and as its rows."""

    start: int
    size: int
    lease: Lease
    values: list[tuple[Array, Any]] = field(default_factory=list)


class Run:
    """One call of generated code. Arrays are in the order of the steps, even with `reverse`."""

    def __init__(
        self, code: Code, arrays: Sequence[Array | None], calls: Mapping[int, Any]
    ) -> None:
        self.code, self.arrays, self.calls = code, arrays, calls
        self.lease = code.library.lease(code.in_place)
        self.outputs: list[Array] = []

    def blocks(self) -> Iterator[tuple[Block, int, int]]:
        raise NotImplementedError

    def give(self, start: int, n: int, values: Sequence[Array]) -> None:
        for output, value in zip(self.outputs, values, strict=True):
            output[start : start + n] = value


class Forward(Run):
    """Afterwards `length` is the number of steps run, and `history` holds the last `truncate`."""

    def __call__(
        self, length: int, truncate: int | None, flipped: Sequence[bool]
    ) -> tuple[list[Array], list[Array]]:
        code = self.code
        self.length, self.truncate = length, truncate
        self.history: deque[Block] = deque()
        # With `until`, the length is only a limit, so the outputs grow as the steps need.
        room = min(length, code.block_size) if code.stops_early else length
        whole = [code.library.new((room, *shape), dtype) for shape, dtype in code.stacks]
        self.outputs = in_step_order(whole, flipped)
        results = code(self)
        if code.stops_early:
            whole = in_step_order([output[: self.length] for output in self.outputs], flipped)
        return results, whole

    def blocks(self) -> Iterator[tuple[Block, int, int]]:
        code, history, start = self.code, self.history, 0
        while start < self.length:
            size = min(code.block_size, self.length - start)
            if self.outputs and len(self.outputs[0]) < start + size:
                self.outputs = [code.library.names["concatenate"]((y, y), 0) for y in self.outputs]
            history.append(Block(start, size, code.library.lease(code.in_place)))
            yield history[-1], start, size
            start += history[-1].size
            # The newest block always stays: the carries may be in its buffers.
            needed = 0 if not code.keeps else start if self.truncate is None else self.truncate
            while (
                not code.whole_history and len(history) > 1 and history[1].start <= start - needed
            ):
                history.popleft()

    def stop(self, steps: int) -> int:
        block = self.history[-1]
        block.size, self.length = steps, block.start + steps
        return steps


class Backward(Run):
    def __call__(
        self, history: Sequence[Block], steps: range, length: int, flipped: Sequence[bool]
    ) -> tuple[list[Array], list[Array]]:
        """Go back over `steps`. The others of a sequence's `length` get a gradient of zero."""
        self.history, self.steps = history, steps
        new, zeroed = self.code.library.new, len(steps) != length
        whole = [new((length, *shape), dtype, zeroed) for shape, dtype in self.code.stacks]
        self.outputs = in_step_order(whole, flipped)
        return self.code(self), whole

    def blocks(self) -> Iterator[tuple[Block, int, int]]:
        code, held = self.code, list[Block]()
        spans = [(b.start, b.start + b.size, b.values) for b in self.history if b.values]
        for start, stop, values in reversed(spans or [(0, self.steps.stop, [])]):
            first = max(start, self.steps.start)
            for end in range(stop, first, -code.block_size):
                begin = max(first, end - code.block_size)
                cut = slice(begin - start, end - start)
                part = values
                if (begin, end) != (start, stop):
                    part = [(array[cut], rows[cut]) for array, rows in values]
                block = Block(begin, end - begin, code.library.lease(code.in_place), part)
                if code.whole_history:
                    held.append(block)
                yield block, begin, end - begin


def in_step_order(arrays: Sequence[Any], flipped: Sequence[bool]) -> list[Any]:
    return [
        x[::-1] if flip and x is not None else x for x, flip in zip(arrays, flipped, strict=True)
    ]
