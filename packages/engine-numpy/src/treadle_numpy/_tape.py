"""The tape: variables, the operations that link them, and the backward pass."""

from __future__ import annotations

import copy
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np
import numpy.typing as npt

from treadle import TreadleError, TreadleWarning, config

from ._backward import run_backward
from ._context import Frame, ShapeError, state
from ._memory import scalar, warm_allocator

Array: TypeAlias = npt.NDArray[Any]
Arrays: TypeAlias = tuple[Array, ...]
Gradients: TypeAlias = Sequence[Array | None]
Operand: TypeAlias = "Variable | npt.ArrayLike"
Axes: TypeAlias = int | tuple[int, ...] | None

SEQUENCES = (list, tuple)

# Counts down, so that a min-heap yields the latest node first: a valid backward order.
next_order = itertools.count(-1, -1).__next__


class Variable:
    """An array that remembers the operation that made it.

    `creator` is that `FunctionNode` (None for a leaf). `backward` adds to the `grad` of every leaf
    that `requires_grad`, as floats do by default.
    """

    __slots__ = ("__weakref__", "_index", "creator", "data", "grad", "name", "requires_grad")
    __array_ufunc__ = None  # so that `array * variable` comes here instead of leaving the tape

    def __init__(
        self, data: npt.ArrayLike, name: str | None = None, *, requires_grad: bool = True
    ) -> None:
        if type(data) is not np.ndarray:
            if isinstance(data, SEQUENCES):
                check_constants(data)
            data = np.asarray(data)
        self.data: Array = data
        self.grad: Array | None = None
        self.creator: FunctionNode | None = None
        self._index = 0  # which of its creator's outputs this is
        self.name = name
        self.requires_grad = requires_grad and self.data.dtype.kind == "f"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.data.dtype

    @property
    def ndim(self) -> int:
        return self.data.ndim

    @property
    def size(self) -> int:
        return self.data.size

    @property
    def T(self) -> Variable:
        return _shaping.transpose(self)

    def backward(self, grad: npt.ArrayLike | None = None, *, retain_graph: bool = False) -> None:
        """Add this value's gradient to every leaf's `grad`, freeing the graph on the way.

        The graph is kept with `retain_graph`, or while `config.keep_graph_on_report` is on.
        """
        data = self.data
        warm_allocator()
        if grad is None and data.size != 1:
            raise ShapeError(
                f"backward() needs a scalar or a gradient, but the value has shape {data.shape}; "
                "reduce it with sum() or mean()"
            )
        if grad is None:
            seed = np.ones_like(data) if data.ndim else scalar(1, data.dtype)
        elif (seed := np.asarray(grad, data.dtype)).shape != data.shape:
            raise ShapeError(f"the gradient has shape {seed.shape}, but the value {data.shape}")
        if not self.requires_grad:
            return
        if self.creator is None:
            self.grad = np.array(seed if self.grad is None else self.grad + seed)
        else:
            run_backward(
                self.creator, self._index, seed, retain_graph or config.keep_graph_on_report
            )

    def detach(self) -> Variable:
        """The same array, with no history and no gradient."""
        if state.trace is None:
            return constant(self.data)
        return _shaping.StopGradient().apply((self,))[0]

    def item(self) -> Any:
        return self._concrete().item()

    def reshape(self, *shape: Any) -> Variable:
        return _shaping.reshape(self, _one_sequence(shape))

    def transpose(self, *axes: Any) -> Variable:
        return _shaping.transpose(self, _one_sequence(axes) or None)

    def astype(self, dtype: npt.DTypeLike) -> Variable:
        return _arithmetic.cast(self, dtype)

    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> Variable:
        return _reductions.sum(self, axis, keepdims=keepdims)

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> Variable:
        return _reductions.mean(self, axis, keepdims=keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Variable:
        return _reductions.max(self, axis, keepdims=keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Variable:
        return _reductions.min(self, axis, keepdims=keepdims)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Variable:
        return _reductions.argmax(self, axis, keepdims=keepdims)

    def _concrete(self) -> Array:
        if state.trace is not None and state.trace._holds(self):
            raise TreadleError(
                "Python control flow or a number was asked of a value that is being traced, and "
                "would be fixed at its first result; choose between values with functions.where"
            )
        return self.data

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Array:
        data = self._concrete()
        return np.array(data, dtype) if copy else np.asarray(data, dtype)

    def __bool__(self) -> bool:
        return bool(self._concrete())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __len__(self) -> int:
        return len(self.data)

    def __iter__(self) -> Iterator[Variable]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        name = "" if self.name is None else f", name={self.name!r}"
        return f"{type(self).__name__}({self.data!r}{name})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __getitem__(self, key: Any) -> Variable:
        return _shaping.get_item(self, key)

    def __neg__(self) -> Variable:
        return _arithmetic.Neg().apply((self,))[0]

    def __abs__(self) -> Variable:
        return _arithmetic.Abs().apply((self,))[0]

    def __add__(self, other: Operand) -> Variable:
        return _arithmetic.Add().apply(_arithmetic.alike(self, other))[0]

    def __radd__(self, other: Operand) -> Variable:
        return _arithmetic.Add().apply(_arithmetic.alike(other, self))[0]

    def __sub__(self, other: Operand) -> Variable:
        return _arithmetic.Sub().apply(_arithmetic.alike(self, other))[0]

    def __rsub__(self, other: Operand) -> Variable:
        return _arithmetic.Sub().apply(_arithmetic.alike(other, self))[0]

    def __mul__(self, other: Operand) -> Variable:
        return _arithmetic.Mul().apply(_arithmetic.alike(self, other))[0]

    def __rmul__(self, other: Operand) -> Variable:
        return _arithmetic.Mul().apply(_arithmetic.alike(other, self))[0]

    def __truediv__(self, other: Operand) -> Variable:
        return _arithmetic.divide(self, other)

    def __rtruediv__(self, other: Operand) -> Variable:
        return _arithmetic.divide(other, self)

    def __pow__(self, other: Operand) -> Variable:
        return _arithmetic.Pow().apply(_arithmetic.alike(self, other))[0]

    def __rpow__(self, other: Operand) -> Variable:
        return _arithmetic.Pow().apply(_arithmetic.alike(other, self))[0]

    def __matmul__(self, other: Operand) -> Variable:
        return _products.matmul(self, other)

    def __rmatmul__(self, other: Operand) -> Variable:
        return _products.matmul(other, self)

    def __lt__(self, other: Operand) -> Variable:
        return _arithmetic.compare("less", self, other)

    def __le__(self, other: Operand) -> Variable:
        return _arithmetic.compare("less_equal", self, other)

    def __gt__(self, other: Operand) -> Variable:
        return _arithmetic.compare("greater", self, other)

    def __ge__(self, other: Operand) -> Variable:
        return _arithmetic.compare("greater_equal", self, other)

    def __eq__(self, other: Operand) -> Variable:  # type: ignore[override]
        return _arithmetic.compare("equal", self, other)

    def __ne__(self, other: Operand) -> Variable:  # type: ignore[override]
        return _arithmetic.compare("not_equal", self, other)

    def __and__(self, other: Operand) -> Variable:
        return _arithmetic.compare("bitwise_and", self, other)

    def __or__(self, other: Operand) -> Variable:
        return _arithmetic.compare("bitwise_or", self, other)

    def __invert__(self) -> Variable:
        return _arithmetic.compare("equal", self, False)

    __hash__ = object.__hash__


def check_constants(items: Sequence[Any]) -> None:
    """NumPy would join a list of variables into one array, and so drop their gradients."""
    for item in items:
        if isinstance(item, SEQUENCES):
            check_constants(item)
        elif isinstance(item, Variable) and item.requires_grad:
            raise ShapeError(
                f"one value is needed, but this is a {type(items).__name__} of {len(items)} with "
                "variables in it; join them with functions.stack or concatenate, or pick one"
            )


def _one_sequence(arguments: tuple[Any, ...]) -> tuple[int, ...]:
    spread = len(arguments) != 1 or not isinstance(arguments[0], tuple | list)
    return arguments if spread else tuple(arguments[0])


def constant(value: npt.ArrayLike) -> Variable:
    return Variable(value, requires_grad=False)


def as_variable(value: Operand) -> Variable:
    """The value itself if it is a `Variable`, and otherwise one that takes no gradient."""
    return value if isinstance(value, Variable) else Variable(value, requires_grad=False)


def as_array(value: Operand) -> Array:
    return value.data if isinstance(value, Variable) else np.asarray(value)


class FunctionNode:
    """One application of an operation. Subclass it, and call `apply((x, ...))`.

    `forward` and `backward` work on tuples of arrays, and must not write into their arguments.
    Keep options in plain attributes, and whatever `forward` leaves for `backward` in `saved`,
    which is dropped after use. `needs_grad[i]` says whether input i's gradient is wanted.
    """

    inputs: tuple[Variable, ...] = ()
    needs_grad: Sequence[bool] = ()
    saved: Any = None
    differentiable: ClassVar[bool] = True  # False: the outputs take no gradient, with no warning
    fills_zeros: ClassVar[bool] = True  # False: an unused output's gradient is None, not zeros
    _arrays: Arrays = ()  # as they were, even if an input is given another array afterwards
    _order = 0
    _frame: Frame | None = None
    _specs: list[tuple[tuple[int, ...], np.dtype[Any]]] | None = None  # if not just one output
    _builtin: ClassVar[bool] = False  # its results need no checking
    _fresh: ClassVar[bool] = False  # each gradient is a new array that nothing else refers to
    _scatter: ClassVar[Any] = None  # adds the first input's gradient into an array, in place

    @property
    def label(self) -> str:
        """The operation's name in graphs and errors."""
        return type(self).__name__

    def forward(self, inputs: Arrays) -> Sequence[Array]:
        raise NotImplementedError(f"{self.label} needs a forward(inputs) method")

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        """One gradient, or None, for each input. An unused output's gradient is zeros."""
        kind = type(self)
        if "_warned" not in vars(kind):
            kind._warned = True  # type: ignore[attr-defined]
            warnings.warn(
                f"{self.label} has no backward(inputs, grad_outputs), so the gradient stops there "
                "and what comes before it does not train",
                TreadleWarning,
                stacklevel=2,
            )
        return (None,) * len(inputs)

    def apply(self, inputs: Sequence[Operand]) -> tuple[Variable, ...]:
        """Run `forward` and put the operation on the tape."""
        if self._order:  # a node stands for one application
            self = copy.copy(self)
        if type(inputs) is not tuple and not isinstance(inputs, list | tuple):
            raise TreadleError(f"{self.label}.apply takes a tuple of inputs: write apply((x,))")
        recording = state.recording
        variables, arrays, needs = [], [], []
        for x in inputs:
            if not isinstance(x, Variable):
                x = Variable(x, requires_grad=False)
            variables.append(x)
            arrays.append(x.data)
            needs.append(recording and x.requires_grad)
        self.needs_grad, given = needs, tuple(arrays)
        try:
            results = self.forward(given)
        except (ValueError, IndexError, TypeError) as error:
            if isinstance(error, ShapeError):
                raise
            shapes = " and ".join(f"{x.dtype} {x.shape}" for x in arrays)
            if self._builtin:
                raise ShapeError(f"{self.label} cannot take {shapes}: {error}") from None
            error.add_note(str(ShapeError(f"{self.label} was given {shapes}")))
            raise
        if not self._builtin:
            results = _checked_outputs(self, results)
        wanted = True in needs and self.differentiable
        trace = state.trace
        if len(results) == 1:
            outputs: tuple[Variable, ...] = (Variable(results[0], requires_grad=wanted),)
        else:
            outputs = tuple([Variable(y, requires_grad=wanted) for y in results])
            self._specs = [(y.shape, y.dtype) for y in outputs]
            for index, y in enumerate(outputs):
                y._index = index
        if wanted or trace is not None or (recording and config.keep_graph_on_report):
            self.inputs, self._arrays = tuple(variables), given
            self._order = next_order()
            self._frame = state.frame
            for y in outputs:
                y.creator = self
            if trace is not None:
                trace._add(self, outputs)
        return outputs


class Operation(FunctionNode):
    """One of the engine's own operations."""

    _builtin = True


def _checked_outputs(node: FunctionNode, results: Any) -> Sequence[Array]:
    if not isinstance(results, tuple | list):
        raise ShapeError(
            f"{node.label}.forward must return a tuple of arrays, not {type(results).__name__}: "
            "write `return (y,)`"
        )
    return results


# Last, because these modules subclass FunctionNode.
from . import _arithmetic, _products, _reductions, _shaping  # noqa: E402
