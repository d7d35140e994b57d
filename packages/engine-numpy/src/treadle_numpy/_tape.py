"""The tape: variables, the operations that link them, and those that a variable applies itself.

A variable's operators and methods make operations, and operations make variables, so these share a
module. Every other operation is in a module that imports this one.
"""

from __future__ import annotations

import copy
import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, TypeAlias
from weakref import WeakSet

import numpy as np
import numpy.typing as npt

from treadle import TreadleError, TreadleWarning, config

from ._arrays import Array, Arrays, Axes, Gradients, as_rows, unbroadcast
from ._backward import Entry, run_backward
from ._context import ShapeError, state
from ._memory import scalar, warm_allocator

Operand: TypeAlias = "Variable | npt.ArrayLike"
"""The type of an operation's input: a `Variable`, or anything that NumPy can make an array of."""

SEQUENCES = (list, tuple)

# Counts down, so that a min-heap yields the latest node first: a valid backward order.
next_order = itertools.count(-1, -1).__next__


class Variable:
    """An array that records how it was computed, so that gradients can be taken.

    It supports NumPy's arithmetic, `@`, comparisons and indexing. It cannot be changed in place.

    Args:
        data: The values. A NumPy array is not copied.
        name: A name to show in graphs.
        requires_grad: Whether `backward` computes a gradient for it. Only floats can have one.

    Attributes:
        data: The NumPy array.
        grad: For a leaf, the gradient that `backward` has accumulated, or None.
        creator: The `FunctionNode` that computed it, or None for a leaf.
        name: Its name in graphs, or None.
        requires_grad: Whether it takes a gradient.

    Example:
        >>> x = Variable([1.0, 2.0])
        >>> (x * x).sum().backward()
        >>> x.grad
        array([2., 4.])
    """

    __slots__ = ("__output__", "__weakref__", "creator", "data", "grad", "name", "requires_grad")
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
        self.__output__ = 0  # which of its creator's outputs this is
        self.name = name
        self.requires_grad = requires_grad and self.data.dtype.kind == "f"

    @property
    def shape(self) -> tuple[int, ...]:
        """The array's shape."""
        return self.data.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The array's dtype."""
        return self.data.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self.data.ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        return self.data.size

    @property
    def T(self) -> Variable:
        """The variable with its axes reversed."""
        return Transpose(None).apply((self,))[0]

    def backward(self, grad: npt.ArrayLike | None = None, *, retain_graph: bool = False) -> None:
        """Compute this value's gradient, and add it to the `grad` of every leaf that requires one.

        Args:
            grad: The gradient with respect to this value. It is required unless this is a scalar.
            retain_graph: Keep the graph for another call. Otherwise it is freed, unless
                `treadle.config.keep_graph_on_report` is true.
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
                self.creator, self.__output__, seed, retain_graph or config.keep_graph_on_report
            )

    def detach(self) -> Variable:
        """Return a variable that shares this array, but has no graph and takes no gradient."""
        if state.trace is None:
            return constant(self.data)
        return StopGradient().apply((self,))[0]

    def item(self) -> Any:
        """Return the only element as a Python number."""
        return self._concrete().item()

    def reshape(self, *shape: Any) -> Variable:
        """Give the values another shape.

        Args:
            *shape: The new sizes, separately or as one tuple. One may be -1.
        """
        return Reshape(_one_sequence(shape)).apply((self,))[0]

    def transpose(self, *axes: Any) -> Variable:
        """Reorder the axes.

        Args:
            *axes: The new order, separately or as one tuple. By default, the reverse.
        """
        return Transpose(_one_sequence(axes) or None).apply((self,))[0]

    def astype(self, dtype: npt.DTypeLike) -> Variable:
        """Convert to another dtype.

        Args:
            dtype: The new dtype.
        """
        return cast(self, dtype)

    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> Variable:
        """Compute the sum.

        Args:
            axis: The axis or axes to reduce. By default, all.
            keepdims: Whether to keep the reduced axes, with size 1.
        """
        return Sum(axis, keepdims).apply((self,))[0]

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> Variable:
        """Compute the mean.

        Args:
            axis: The axis or axes to reduce. By default, all.
            keepdims: Whether to keep the reduced axes, with size 1.
        """
        return Mean(axis, keepdims).apply((self,))[0]

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Variable:
        """Take the largest value. Ties share the gradient equally.

        Args:
            axis: The axis or axes to reduce. By default, all.
            keepdims: Whether to keep the reduced axes, with size 1.
        """
        return Max(axis, keepdims).apply((self,))[0]

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Variable:
        """Take the smallest value. Ties share the gradient equally.

        Args:
            axis: The axis or axes to reduce. By default, all.
            keepdims: Whether to keep the reduced axes, with size 1.
        """
        return Min(axis, keepdims).apply((self,))[0]

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Variable:
        """Find the index of the largest value. It has no gradient.

        Args:
            axis: The axis to search. By default, the flattened array.
            keepdims: Whether to keep the reduced axes, with size 1.
        """
        return ArgMax(axis, keepdims).apply((self,))[0]

    def _concrete(self) -> Array:
        if state.trace is not None and state.trace.holds(self):
            raise TreadleError(
                "a value that is being traced cannot be used in Python control flow or as a "
                "number, because its first result would be reused at every step; choose between "
                "values with functions.where"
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
        return get_item(self, key)

    def __setitem__(self, key: Any, value: Operand) -> None:
        raise TypeError(
            "a variable cannot be changed in place, because gradients need its old value: write "
            "x = functions.set_at(x, np.s_[...], value), or add_at in place of +="
        )

    def __neg__(self) -> Variable:
        return Neg().apply((self,))[0]

    def __abs__(self) -> Variable:
        return Abs().apply((self,))[0]

    def __add__(self, other: Operand) -> Variable:
        return Add().apply(alike(self, other))[0]

    def __radd__(self, other: Operand) -> Variable:
        return Add().apply(alike(other, self))[0]

    def __sub__(self, other: Operand) -> Variable:
        return Sub().apply(alike(self, other))[0]

    def __rsub__(self, other: Operand) -> Variable:
        return Sub().apply(alike(other, self))[0]

    def __mul__(self, other: Operand) -> Variable:
        return Mul().apply(alike(self, other))[0]

    def __rmul__(self, other: Operand) -> Variable:
        return Mul().apply(alike(other, self))[0]

    def __truediv__(self, other: Operand) -> Variable:
        return divide(self, other)

    def __rtruediv__(self, other: Operand) -> Variable:
        return divide(other, self)

    def __pow__(self, other: Operand) -> Variable:
        return Pow().apply(alike(self, other))[0]

    def __rpow__(self, other: Operand) -> Variable:
        return Pow().apply(alike(other, self))[0]

    def __matmul__(self, other: Operand) -> Variable:
        return matmul(self, other)

    def __rmatmul__(self, other: Operand) -> Variable:
        return matmul(other, self)

    def __lt__(self, other: Operand) -> Variable:
        return compare("less", self, other)

    def __le__(self, other: Operand) -> Variable:
        return compare("less_equal", self, other)

    def __gt__(self, other: Operand) -> Variable:
        return compare("greater", self, other)

    def __ge__(self, other: Operand) -> Variable:
        return compare("greater_equal", self, other)

    def __eq__(self, other: Operand) -> Variable:  # type: ignore[override]
        return compare("equal", self, other)

    def __ne__(self, other: Operand) -> Variable:  # type: ignore[override]
        return compare("not_equal", self, other)

    def __and__(self, other: Operand) -> Variable:
        return compare("bitwise_and", self, other)

    def __or__(self, other: Operand) -> Variable:
        return compare("bitwise_or", self, other)

    def __invert__(self) -> Variable:
        return compare("equal", self, False)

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
    """Return a `Variable` unchanged, and wrap anything else in one that takes no gradient.

    Args:
        value: A variable, an array or a number.

    Example:
        >>> as_variable([1.0, 2.0]).requires_grad
        False
    """
    return value if isinstance(value, Variable) else Variable(value, requires_grad=False)


def as_array(value: Operand) -> Array:
    """Return a variable's NumPy array, or convert anything else to one.

    Args:
        value: A variable, an array or a number.

    Example:
        >>> as_array(as_variable([1.0, 2.0]))
        array([1., 2.])
    """
    return value.data if isinstance(value, Variable) else np.asarray(value)


_warned: WeakSet[type] = WeakSet()  # the classes found to have no `backward`
_UNAPPLIED = Entry()
_UNAPPLIED.order, _UNAPPLIED.frame, _UNAPPLIED.arrays = 0, None, ()


class FunctionNode:
    """The base class for a differentiable operation of your own.

    Write `forward` and `backward`, then call `apply`. Both methods take and return tuples of
    arrays, and must not write into their arguments. Keep the operation's settings in plain
    attributes.

    Attributes:
        saved: Anything that `forward` leaves for `backward`. It is freed with the graph.
        needs_grad: For each input, whether its gradient is needed. If not, `backward` may return
            None for it.
        inputs: The input variables, until the graph is freed.
        differentiable: Set it to False in the class if the outputs take no gradient. A missing
            `backward` then gives no warning.
        fills_zeros: Set it to False in the class to get None, instead of zeros, as the gradient of
            an unused output.

    Example:
        >>> class Double(FunctionNode):
        ...     def forward(self, inputs):
        ...         return (2 * inputs[0],)
        ...
        ...     def backward(self, inputs, grad_outputs):
        ...         return (2 * grad_outputs[0],)
        >>> [y] = Double().apply((Variable(3.0),))
        >>> y.item()
        6.0
    """

    inputs: tuple[Variable, ...] = ()
    needs_grad: Sequence[bool] = ()
    saved: Any = None
    differentiable: ClassVar[bool] = True  # False: the outputs take no gradient, with no warning
    fills_zeros: ClassVar[bool] = True  # False: an unused output's gradient is None, not zeros
    __entry__: Entry = _UNAPPLIED
    _builtin: ClassVar[bool] = False  # its results need no checking
    _fresh: ClassVar[bool] = False  # each gradient is a new array that nothing else refers to
    _scatters: ClassVar[bool] = False  # it has `scatter`, as `_Selection` describes

    @property
    def label(self) -> str:
        """The operation's name in graphs and errors. By default, the name of its class."""
        return type(self).__name__

    def forward(self, inputs: Arrays) -> Sequence[Array]:
        """Compute the outputs, and return them as a tuple of arrays.

        Args:
            inputs: The input arrays.
        """
        raise NotImplementedError(f"{self.label} needs a forward(inputs) method")

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        """Return a tuple with a gradient, or None, for each input.

        If you do not override it, the gradient stops here, with one warning.

        Args:
            inputs: The input arrays.
            grad_outputs: The gradient of each output. That of an unused output is zeros.
        """
        if type(self) not in _warned:
            _warned.add(type(self))
            warnings.warn(
                f"{self.label} has no backward(inputs, grad_outputs), so the gradient stops there "
                "and what comes before it does not train",
                TreadleWarning,
                stacklevel=2,
            )
        return (None,) * len(inputs)

    def apply(self, inputs: Sequence[Operand]) -> tuple[Variable, ...]:
        """Run `forward`, record the operation, and return a tuple of variables.

        Args:
            inputs: A tuple of variables or arrays.
        """
        if self.__entry__.order:  # a node stands for one application
            self = copy.copy(self)
        if type(inputs) is not tuple and not isinstance(inputs, list | tuple):
            raise TreadleError(f"{self.label}.apply takes a tuple of inputs: write apply((x,))")
        recording, builtin = state.recording, self._builtin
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
            if builtin:
                raise ShapeError(f"{self.label} cannot take {shapes}: {error}") from None
            error.add_note(str(ShapeError(f"{self.label} was given {shapes}")))
            raise
        if not builtin:
            results = _checked_outputs(self, results)
        wanted = True in needs and self.differentiable
        trace = state.trace
        if len(results) == 1:
            specs = None
            outputs: tuple[Variable, ...] = (Variable(results[0], requires_grad=wanted),)
        else:
            outputs = tuple([Variable(y, requires_grad=wanted) for y in results])
            specs = [(y.shape, y.dtype) for y in outputs]
            for index, y in enumerate(outputs):
                y.__output__ = index
        if wanted or trace is not None or (recording and config.keep_graph_on_report):
            self.inputs = tuple(variables)
            entry = self.__entry__ = Entry()  # filled in here, as calling an `__init__` is slower
            entry.order = next_order()
            entry.frame = state.frame
            entry.arrays = given
            entry.specs = specs
            entry.builtin = builtin
            entry.fresh = self._fresh
            entry.scatters = self._scatters
            for y in outputs:
                y.creator = self
            if trace is not None:
                trace.add(self, outputs)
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


# Arithmetic and comparisons.


def alike(a: Operand, b: Operand) -> tuple[Variable, Variable]:
    """Both as variables of one dtype: a plain number or array takes a float variable's."""
    if not isinstance(a, Variable):
        if isinstance(b, Variable) or (np.ndim(b) and not np.ndim(a)):
            return alike(b, a)[::-1]
        a = constant(a)
    dtype = a.data.dtype
    if not isinstance(b, Variable):
        if b is None:  # which NumPy would turn into NaN
            raise ShapeError(f"cannot combine {dtype} {a.shape} with None")
        if isinstance(b, SEQUENCES):
            check_constants(b)
        if dtype.kind == "f":
            return a, constant(np.asarray(b, dtype))
        b = constant(np.float32(b) if type(b) is float else b)
    other = b.data.dtype
    if dtype == other or "f" not in (dtype.kind, other.kind):
        return a, b
    if dtype.kind != "f":
        return cast(a, other), b
    if other.kind != "f":
        return a, cast(b, dtype)
    raise ShapeError(
        f"cannot combine {dtype} {a.shape} with {other} {b.shape}; convert one with astype()"
    )


class Cast(Operation):
    def __init__(self, dtype: npt.DTypeLike) -> None:
        self.dtype = np.dtype(dtype)

    def forward(self, inputs: Arrays) -> Arrays:
        return (inputs[0].astype(self.dtype),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        return (grad_outputs[0].astype(inputs[0].dtype),)


def cast(x: Operand, dtype: npt.DTypeLike) -> Variable:
    """Convert to another dtype. Gradients flow between float dtypes.

    Args:
        x: The input.
        dtype: The new dtype.

    Example:
        >>> cast([1, 2], np.float32).data
        array([1., 2.], dtype=float32)
    """
    x = as_variable(x)
    return x if x.dtype == dtype else Cast(dtype).apply((x,))[0]


class Binary(Operation):
    """An element-wise function of two inputs; subclasses give each gradient before reduction."""

    _ufunc: Any

    def forward(self, inputs: Arrays) -> Arrays:
        return (self._ufunc(*inputs),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        (a, b), (g,), needs = inputs, grad_outputs, self.needs_grad
        return (
            unbroadcast(self._left(a, b, g), a.shape) if needs[0] else None,
            unbroadcast(self._right(a, b, g), b.shape) if needs[1] else None,
        )

    def _left(self, a: Array, b: Array, g: Array) -> Any:
        return g

    def _right(self, a: Array, b: Array, g: Array) -> Any:
        return self._left(b, a, g)


class Add(Binary):
    _ufunc = np.add


class Sub(Binary):
    _ufunc = np.subtract

    def _right(self, a: Array, b: Array, g: Array) -> Any:
        return -g


class Mul(Binary):
    _ufunc = np.multiply
    _fresh = True

    def _left(self, a: Array, b: Array, g: Array) -> Any:
        return g * b


class Div(Binary):
    _ufunc = np.divide

    def _left(self, a: Array, b: Array, g: Array) -> Any:
        return g / b

    def _right(self, a: Array, b: Array, g: Array) -> Any:
        return -(g / b) * (a / b)


def divide(a: Operand, b: Operand) -> Variable:
    a, b = alike(a, b)
    if a.data.dtype.kind != "f":  # NumPy would give float64
        a, b = cast(a, np.float32), cast(b, np.float32)
    return Div().apply((a, b))[0]


class Pow(Binary):
    _ufunc = np.power

    def _left(self, a: Array, b: Array, g: Array) -> Any:
        return g * b * a ** (b - (b != 0))  # x**0 has slope 0 even at x = 0

    def _right(self, a: Array, b: Array, g: Array) -> Any:
        return g * a**b * np.log(a + (a == 0))


class Compare(Operation):
    """A comparison or logical operation; `ufunc` is its name in NumPy."""

    differentiable = False

    def __init__(self, ufunc: str) -> None:
        self.ufunc = ufunc

    def forward(self, inputs: Arrays) -> Arrays:
        return (getattr(np, self.ufunc)(*inputs),)


def compare(ufunc: str, a: Variable, b: Any) -> Variable:
    if b is None or isinstance(b, str):
        return NotImplemented  # type: ignore[no-any-return]
    return Compare(ufunc).apply((a, b) if isinstance(b, Variable) else alike(a, b))[0]


class Unary(Operation):
    """An element-wise function of one input; subclasses give the value and the gradient."""

    _value: Any

    def forward(self, inputs: Arrays) -> Arrays:
        self.saved = y = self._value(inputs[0])
        return (y,)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        return (self._gradient(inputs[0], self.saved, grad_outputs[0]),)

    def _gradient(self, x: Array, y: Array, g: Array) -> Any:
        raise NotImplementedError


class Neg(Unary):
    _value = np.negative

    def _gradient(self, x: Array, y: Array, g: Array) -> Any:
        return -g


class Abs(Unary):
    _value = np.abs

    def _gradient(self, x: Array, y: Array, g: Array) -> Any:
        return g * np.sign(x)


class MatMul(Operation):
    _fresh = True

    def forward(self, inputs: Arrays) -> Arrays:
        a, b = inputs
        if a.ndim > 2 and b.ndim == 2:  # one large product is much faster than a stack of them
            return ((as_rows(a) @ b).reshape(*a.shape[:-1], b.shape[1]),)
        return (a @ b,)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        (a, b), (g,), needs = inputs, grad_outputs, self.needs_grad
        if 0 in g.strides:  # broadcast from a sum, which older NumPy would multiply without BLAS
            g = g.copy()
        if b.ndim == 1:
            b, g = b[:, None], g[..., None]
        if a.ndim == 1:
            a, g = a[None], g[..., None, :]
        if b.ndim == 2:
            a, g = as_rows(a), as_rows(g)
        ga = unbroadcast(g @ b.swapaxes(-1, -2), a.shape) if needs[0] else None
        gb = unbroadcast(a.swapaxes(-1, -2) @ g, b.shape) if needs[1] else None
        return (
            None if ga is None else ga.reshape(inputs[0].shape),
            None if gb is None else gb.reshape(inputs[1].shape),
        )


def matmul(a: Operand, b: Operand) -> Variable:
    """Compute the matrix product `a @ b`, broadcast over leading axes as in NumPy.

    Args:
        a: The left factor.
        b: The right factor.

    Example:
        >>> matmul(np.ones((5, 2, 3)), np.ones((3, 4))).shape
        (5, 2, 4)
    """
    return MatMul().apply(alike(a, b))[0]


# Reductions.


class Reduction(Operation):
    _reduce: Any

    def __init__(self, axis: Axes = None, keepdims: bool = False) -> None:
        self.axis = tuple(axis) if isinstance(axis, list) else axis
        self.keepdims = keepdims

    def forward(self, inputs: Arrays) -> Arrays:
        self.saved = y = self._reduce(inputs[0], axis=self.axis, keepdims=self.keepdims)
        return (y,)

    def _expand(self, y: Array) -> Array:
        return y if self.keepdims or self.axis is None else np.expand_dims(y, self.axis)


class Sum(Reduction):
    _reduce = np.add.reduce

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        return (np.broadcast_to(self._expand(grad_outputs[0]), inputs[0].shape),)


class Mean(Reduction):
    @staticmethod
    def _reduce(x: Array, **options: Any) -> Any:
        return x.mean(dtype=None if x.dtype.kind == "f" else np.float32, **options)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        (x,), (g,) = inputs, grad_outputs
        share = g.dtype.type(g.size / (x.size or 1))
        return (np.broadcast_to(self._expand(g * share), x.shape),)


class _Extreme(Reduction):
    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        (x,), (g,) = inputs, grad_outputs
        chosen = ((x == self._expand(self.saved)) | np.isnan(x)).astype(g.dtype)
        return (chosen * (self._expand(g) / chosen.sum(self.axis, keepdims=True)),)


class Max(_Extreme):
    _reduce = np.maximum.reduce


class Min(_Extreme):
    _reduce = np.minimum.reduce


class ArgMax(Reduction):
    differentiable = False
    _reduce = staticmethod(np.argmax)


# Shapes and indexing.


class Identity(Operation):
    def forward(self, inputs: Arrays) -> Arrays:
        return inputs

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        return grad_outputs


class StopGradient(Identity):
    differentiable = False


class Reshape(Operation):
    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape

    def forward(self, inputs: Arrays) -> Arrays:
        return (inputs[0].reshape(self.shape),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        return (grad_outputs[0].reshape(inputs[0].shape),)


class Transpose(Operation):
    def __init__(self, axes: tuple[int, ...] | None) -> None:
        self.axes = axes

    def forward(self, inputs: Arrays) -> Arrays:
        return (inputs[0].transpose(self.axes),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        (g,), axes = grad_outputs, self.axes
        return (g.T if axes is None else g.transpose(np.argsort([a % g.ndim for a in axes])),)


class _Selection(Operation):
    """Reads part of its first input; any other inputs are indices."""

    _fresh = _scatters = True

    def scatter(self, total: Array, inputs: Arrays, g: Array) -> None:
        """Add the first input's gradient into `total`, in place."""
        raise NotImplementedError

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Gradients:
        total = np.zeros(inputs[0].shape, inputs[0].dtype)
        self.scatter(total, inputs, grad_outputs[0])
        return (total, *[None] * (len(inputs) - 1))


class GetItem(_Selection):
    """`x[key]`. Index arrays are inputs: `slots` says where each belongs in `key`."""

    def __init__(self, key: tuple[Any, ...], slots: tuple[int, ...] = ()) -> None:
        self.key = key
        self.slots = slots

    def forward(self, inputs: Arrays) -> Arrays:
        return (inputs[0][join_key(self.key, self.slots, inputs[1:]) if self.slots else self.key],)

    def scatter(self, total: Array, inputs: Arrays, g: Array) -> None:
        if self.slots:
            np.add.at(total, join_key(self.key, self.slots, inputs[1:]), g)
        else:
            total[self.key] += g


class Gather(_Selection):
    """`np.take(x, indices, axis)`."""

    def __init__(self, axis: int = 0) -> None:
        self.axis = axis

    def forward(self, inputs: Arrays) -> Arrays:
        x, indices = inputs
        if indices.dtype.kind not in "iu":
            raise ShapeError(f"indices must be integers, but are {indices.dtype} {indices.shape}")
        return (x.take(indices, self.axis),)

    def scatter(self, total: Array, inputs: Arrays, g: Array) -> None:
        axis = self.axis % total.ndim
        if axis or not total.flags.c_contiguous:
            key: Any = (*[slice(None)] * axis, inputs[1])
            np.add.at(total, key, g)
            return
        # np.add.at is several times faster on a flat array.
        width = math.prod(total.shape[1:])
        flat = inputs[1].reshape(-1, 1).astype(np.intp) * width + np.arange(width)
        np.add.at(total.reshape(-1), flat.reshape(-1), g.reshape(-1))


def split_key(key: Any) -> tuple[tuple[Any, ...], tuple[int, ...], Sequence[Any]]:
    """A key without its index arrays, their places in it, and the arrays."""
    parts = key if type(key) is tuple else (key,)
    slots = tuple(
        [
            i
            for i, part in enumerate(parts)
            if isinstance(part, Variable | np.ndarray | list | tuple)
        ]
    )
    if not slots:
        return parts, (), ()
    indices = [
        np.empty(0, int) if type(parts[i]) is list and not parts[i] else parts[i] for i in slots
    ]
    return tuple(None if i in slots else part for i, part in enumerate(parts)), slots, indices


def join_key(template: tuple[Any, ...], slots: tuple[int, ...], indices: Arrays) -> tuple[Any, ...]:
    key = list(template)
    for slot, index in zip(slots, indices, strict=True):
        key[slot] = index
    return tuple(key)


def get_item(x: Variable, key: Any) -> Variable:
    template, slots, indices = split_key(key)
    if slots and len(template) == 1 and as_array(indices[0]).dtype.kind in "iu":
        return Gather().apply((x, indices[0]))[0]
    return GetItem(template, slots).apply((x, *indices))[0]
