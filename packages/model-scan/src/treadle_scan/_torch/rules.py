"""PyTorch's functions in the intermediate form.

A rule takes the result's shape and dtype, then the function's arguments, with nodes for tensors.
Arguments that it has no parameter for, or `Unknown`, leave the function as an opaque call.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch.nn import functional

from .. import _ops as ops
from .._ir import DType, Node, Shape

Rule = TypeVar("Rule", bound=Callable[..., Any])
RULES: dict[Any, Callable[..., Any]] = {}


class Unknown(Exception):
    """The rule does not cover these arguments."""


class Result(NamedTuple):
    shape: Shape
    dtype: DType


def functions(names: str) -> list[Any]:
    """The functions, methods and properties of these names."""
    found = [getattr(o, n, None) for n in names.split() for o in (torch, torch.Tensor, functional)]
    return [f if callable(f) else f.__get__ for f in found if f is not None and f not in _DTYPES]


_DTYPES = (torch.float, torch.double, torch.long, torch.int, torch.bool)


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(functions(names), function))
        return function

    return register


def _require(condition: object) -> None:
    if not condition:
        raise Unknown


def _as(x: Any, dtype: DType) -> Node:
    """PyTorch computes in the result's dtype, where NumPy would promote by other rules."""
    _require(isinstance(x, Node | int | float))
    return ops.cast(x, dtype) if isinstance(x, Node) else ops.literal(x, dtype)


def _float(y: Result, x: Any) -> Node:
    _require(y.dtype.kind == "f")
    return _as(x, y.dtype)


def _axis(x: Node, dim: Any) -> int:
    _require(type(dim) is int and x.shape and x.size)
    return int(dim) % len(x.shape)


def _require_fixed(*sizes: Any) -> None:
    """The result's shape stands for these arguments only if it is the same at every step."""
    for n in sizes:
        if isinstance(n, tuple | list):
            _require_fixed(*n)
        elif isinstance(n, Node):
            _require(n.is_float or n.size != 1 or not n.varies)


def _binary(op: str, swapped: bool, y: Result, a: Any, b: Any, *, alpha: Any = 1) -> Node:
    _require(y.dtype.kind == "f" or y.dtype.name == "int64")
    a, b = (_as(x, y.dtype) for x in ((b, a) if swapped else (a, b)))
    return ops.ufunc(op, a, b if alpha == 1 else ops.mul(b, _as(alpha, y.dtype)))


def _compare(op: str, y: Result, a: Node, b: Any) -> Node:
    exact = a.is_float or (type(b) is int and a.dtype.name == "int64")
    _require(a.dtype == b.dtype if isinstance(b, Node) else exact)
    return ops.ufunc(op, a, _as(b, a.dtype))


def _unary(op: str, y: Result, x: Node) -> Node:
    return ops.ufunc(op, _float(y, x))


for _op, _names, _reflected in (
    ("add", "add add_ __add__ __radd__ __iadd__", ""),
    ("subtract", "sub sub_ subtract __sub__ __isub__", "__rsub__"),
    ("multiply", "mul mul_ multiply __mul__ __rmul__ __imul__", ""),
    ("divide", "div div_ divide true_divide __truediv__ __itruediv__", "__rtruediv__"),
):
    rule(_names)(partial(_binary, _op, False))
    rule(_reflected)(partial(_binary, _op, True))
ARITHMETIC = frozenset(RULES)
for _op, _name in zip(
    ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal"),
    ("lt", "le", "gt", "ge", "eq", "ne"),
    strict=True,
):
    rule(f"{_name} __{_name}__")(partial(_compare, _op))
for _op in ("exp", "log", "sqrt", "square", "sin", "cos", "tanh"):
    rule(f"{_op} {_op}_")(partial(_unary, _op))
rule("neg negative __neg__")(partial(_unary, "negative"))
rule("abs absolute __abs__")(partial(_unary, "absolute"))


@rule("sigmoid sigmoid_")
def _sigmoid(y: Result, x: Node) -> Node:
    return ops.unary("sigmoid", _float(y, x))


@rule("pow __pow__")
def _power(y: Result, x: Node, exponent: Any) -> Node:
    _require(type(exponent) in (int, float) and exponent)
    x = _float(y, x)
    return ops.ufunc("square", x) if exponent == 2 else ops.ufunc("power", x, exponent)


rule("rsqrt")(lambda y, x: _power(y, x, -0.5))
rule("reciprocal")(lambda y, x: ops.div(1, _float(y, x)))
rule("silu")(lambda y, x, inplace=False: ops.mul(x, _sigmoid(y, x)))


# These choose with `where`, so that an infinite gradient stops where the slope is 0, as PyTorch's.
@rule("relu relu_")
def _relu(y: Result, x: Node, inplace: bool = False) -> Node:
    return ops.unary("relu", _float(y, x), "by choosing")


@rule("leaky_relu")
def _leaky(y: Result, x: Node, negative_slope: float = 0.01, inplace: bool = False) -> Node:
    return ops.where(ops.ufunc("greater", x, 0), x, ops.mul(x, negative_slope))


@rule("softplus")
def _softplus(y: Result, x: Node, beta: float = 1, threshold: float = 20) -> Node:
    _require(beta == 1 and threshold == 20)
    return ops.where(ops.ufunc("greater", x, 20), x, ops.unary("softplus", x))


@rule("clamp clip")
def _clamp(y: Result, x: Node, min: Any = None, max: Any = None) -> Node:
    x = _float(y, x)
    for op, limit in (("less", min), ("greater", max)):
        if limit is not None:
            _require(type(limit) in (int, float) and not math.isnan(limit))
            x = ops.where(ops.ufunc(op, x, limit), _as(limit, y.dtype), x)
    return x


def _extreme(op: str, y: Result, a: Node, b: Node) -> Node:
    """A tie gives each operand half of the gradient."""
    _require(isinstance(b, Node))  # to `max` and `min`, a number is a dimension
    a, b = _float(y, a), _float(y, b)
    tie = ops.add(ops.mul(a, 0.5), ops.mul(b, 0.5))
    return ops.where(ops.ufunc(op, a, b), a, ops.where(ops.ufunc(op, b, a), b, tie))


rule("maximum max")(partial(_extreme, "greater"))
rule("minimum min")(partial(_extreme, "less"))


@rule("__invert__ logical_not")
def _not(y: Result, x: Node) -> Node:
    _require(x.dtype.kind == "b")
    return ops.ufunc("equal", x, False)


@rule("addcmul")
def _add_product(y: Result, x: Node, a: Node, b: Node) -> Node:
    return ops.add(_float(y, x), ops.mul(_float(y, a), _float(y, b)))


@rule("glu")
def _glu(y: Result, x: Node, dim: int = -1) -> Node:
    value, gate = _split(y, x, y.shape[dim], dim)
    return ops.mul(value, _sigmoid(y, gate))


@rule("lerp")
def _lerp(y: Result, start: Node, end: Node, weight: Any) -> Node:
    weight = _float(y, weight)
    return ops.add(ops.mul(ops.sub(1, weight), start), ops.mul(weight, end))


def _where(y: Result, condition: Node, a: Any, b: Any) -> Node:
    return ops.where(condition, _as(a, y.dtype), _as(b, y.dtype))


RULES[torch.where] = _where
RULES[torch.Tensor.where] = lambda y, a, condition, b: _where(y, condition, a, b)
rule("masked_fill masked_fill_")(lambda y, x, mask, value: _where(y, mask, value, x))


@rule("float double long to type_as clone contiguous")
def _cast(y: Result, x: Node, *_: Any, **__: Any) -> Node:
    return ops.cast(x, y.dtype)


@rule("detach data")
def _detach(y: Result, x: Node) -> Node:
    return ops.unary("stop", x)


def _filled(value: int, y: Result, like: Node, *sizes: Any, dtype: Any = None) -> Node:
    _require_fixed(*sizes)
    return ops.broadcast(ops.literal(value, y.dtype), y.shape)


rule("zeros_like new_zeros")(partial(_filled, 0))
rule("ones_like new_ones")(partial(_filled, 1))


@rule("matmul mm bmm mv __matmul__")
def _matmul(y: Result, a: Node, b: Node) -> Node:
    _require(a.is_float and a.size and b.size)
    b = b if len(b.shape) > 1 else ops.reshape(b, (*b.shape, 1))
    return ops.reshape(ops.matmul(ops.with_rank(a, 2), b), y.shape)


@rule("linear")
def _linear(y: Result, x: Node, weight: Node, bias: Node | None = None) -> Node:
    _require(len(weight.shape) == 2)
    product = _matmul(Result((*x.shape[:-1], weight.shape[0]), y.dtype), x, ops.swap(weight))
    return ops.add(product, bias) if bias else product


rule("addmm")(lambda y, bias, a, b: ops.add(_matmul(y, a, b), bias))


@rule("einsum")
def _einsum(y: Result, equation: str, a: Node, b: Node) -> Node:
    """The usual case: a product of two, in which each index occurs in two or three places."""
    _require(type(equation) is str and isinstance(a, Node) and isinstance(b, Node))
    if not (match := re.fullmatch(r"(\w*),(\w*)->(\w*)", equation.replace(" ", ""))):
        raise Unknown
    left, right, out = match.groups()
    sizes = dict(zip(left + right, a.shape + b.shape, strict=True))
    _require(all(len(set(each)) == len(each) for each in (left, right)) and a.size and b.size)
    _require(set(left) ^ set(right) <= set(out) and tuple(map(sizes.get, left)) == a.shape)
    batch, inner = ([i for i in left if i in right and (i in out) == kept] for kept in (1, 0))
    rows, columns = [i for i in left if i not in right], [i for i in right if i not in left]

    def matrices(x: Node, indices: str, *groups: list[str]) -> Node:
        x = ops.transpose(_float(y, x), [indices.index(i) for group in groups for i in group])
        shape = tuple(math.prod(sizes[i] for i in group) for group in groups)
        return ops.reshape(x, shape if batch else shape[1:])

    product = ops.matmul(
        matrices(a, left, batch, rows, inner), matrices(b, right, batch, inner, columns)
    )
    order = batch + rows + columns
    product = ops.reshape(product, tuple(sizes[i] for i in order))
    return ops.transpose(product, [order.index(i) for i in out])


@rule("view view_as reshape reshape_as flatten unflatten squeeze unsqueeze")
def _reshape(y: Result, x: Node, *sizes: Any, **named: Any) -> Node:
    _require_fixed(*sizes, *named.values())
    return ops.reshape(x, y.shape)


@rule("expand expand_as broadcast_to")
def _expand(y: Result, x: Node, *sizes: Any, **named: Any) -> Node:
    _require_fixed(*sizes, *named.values())
    return ops.broadcast(x, y.shape)


@rule("transpose swapaxes")
def _transpose(y: Result, x: Node, dim0: int, dim1: int) -> Node:
    a, b = _axis(x, dim0), _axis(x, dim1)
    return ops.transpose(x, [{a: b, b: a}.get(i, i) for i in range(len(x.shape))])


rule("t T")(lambda y, x: ops.transpose(x, range(len(x.shape))[::-1]))
rule("mT")(lambda y, x: _transpose(y, x, -1, -2))


@rule("permute")
def _permute(y: Result, x: Node, *dims: Any) -> Node:
    axes = dims[0] if dims and isinstance(dims[0], tuple | list) else dims
    return ops.transpose(x, [_axis(x, axis) for axis in axes])


@rule("cat concat concatenate")
def _cat(y: Result, tensors: Sequence[Node], dim: int = 0) -> Node:
    _require(all(x.size for x in tensors))
    return ops.concat([ops.cast(x, y.dtype) for x in tensors], _axis(tensors[0], dim))


@rule("stack")
def _stack(y: Result, tensors: Sequence[Node], dim: int = 0) -> Node:
    _require(type(dim) is int)
    shape = tuple(1 if i == dim % len(y.shape) else n for i, n in enumerate(y.shape))
    return _cat(y, [ops.reshape(x, shape) for x in tensors], dim)


def _parts(x: Node, sizes: Sequence[int], dim: int) -> list[Node]:
    return [ops.part(x, _axis(x, dim), *ends) for ends in pairwise(accumulate(sizes, initial=0))]


@rule("chunk")
def _chunk(y: Result, x: Node, chunks: int, dim: int = 0) -> list[Node]:
    _require_fixed(chunks)
    return _split(y, x, y.shape[_axis(x, dim)], dim)


@rule("split")
def _split(y: Result, x: Node, sizes: Any, dim: int = 0) -> list[Node]:
    if type(sizes) is int:
        whole = x.shape[_axis(x, dim)]
        sizes = [min(sizes, whole - start) for start in range(0, whole, sizes)]
    _require(isinstance(sizes, tuple | list) and all(type(n) is int and n for n in sizes))
    return _parts(x, sizes, dim)


@rule("unbind")
def _unbind(y: Result, x: Node, dim: int = 0) -> list[Node]:
    return [ops.reshape(part, y.shape) for part in _split(y, x, 1, dim)]


@rule("__getitem__")
def _getitem(y: Result, x: Node, key: Any) -> Node:
    parts = key if isinstance(key, tuple) else (key,)
    cuts = [(p.start, p.stop, p.step) if isinstance(p, slice) else p for p in parts]
    _require(not any(isinstance(part, tuple) for part in parts))
    _require(not any(isinstance(n, Node) for cut in cuts if type(cut) is tuple for n in cut))
    if (ranges := ops.ranges(cuts, x.shape)) is None:
        raise Unknown
    return ops.reshape(ops.index(x, ranges), y.shape)


def _embedding(y: Result, ids: Node, table: Node, **options: Any) -> Node:
    _require(options.pop("padding_idx") is None and options.pop("norm_type"))
    _require(not any(options.values()))
    return ops.take(table, ids, False)


def _fold(op: str, y: Result, x: Node, dim: Any = None, keepdim: bool = False) -> Node:
    dims = [dim] if type(dim) is int else dim or range(len(x.shape))
    _require(x.dtype == y.dtype and x.is_float and not isinstance(dims, Node))
    folded = ops.fold_axes("sum" if op == "mean" else op, x, [_axis(x, each) for each in dims])
    return ops.reshape(ops.mul(folded, folded.size / x.size) if op == "mean" else folded, y.shape)


for _name in ("sum", "mean", "amax", "amin"):
    rule(_name)(partial(_fold, _name.removeprefix("a")))


def _softmax(
    op: str, y: Result, x: Node, dim: int, dtype: Any = None, _stacklevel: int = 0
) -> Node:
    return ops.unary(op, _float(y, x), _axis(x, dim) - len(x.shape))


for _name in ("softmax", "log_softmax"):
    rule(_name)(partial(_softmax, _name))


@rule("layer_norm")
def _layer_norm(
    y: Result, x: Node, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Node:
    _require(x.size and isinstance(shape, tuple | list))
    return ops.layer_norm(x, math.prod(shape), weight, bias, eps)


@rule("rms_norm")
def _rms_norm(y: Result, x: Node, shape: Any, weight: Any = None, eps: Any = None) -> Node:
    _require(x.size and isinstance(shape, tuple | list) and (not weight or weight.dtype == x.dtype))
    eps = float(np.finfo(x.dtype).eps) if eps is None else eps
    return ops.layer_norm(x, math.prod(shape), weight, None, eps, centre=False)


def _gates(y: Result, x: Node, h: Node, weights: Sequence[Any]) -> tuple[Node, Node]:
    w_x, w_h, b_x, b_h = weights
    return _linear(y, x, w_x, b_x), _linear(y, h, w_h, b_h)


@rule("gru_cell")
def _gru(y: Result, x: Node, h: Node, *weights: Any) -> Node:
    read, own = (_parts(each, [y.shape[1]] * 3, 1) for each in _gates(y, x, h, weights))
    r, z = (_sigmoid(y, ops.add(read[i], own[i])) for i in (0, 1))
    n = ops.ufunc("tanh", ops.add(read[2], ops.mul(r, own[2])))
    return ops.add(ops.mul(ops.sub(1, z), n), ops.mul(z, h))


@rule("lstm_cell")
def _lstm(y: Result, x: Node, state: Sequence[Node], *weights: Any) -> list[Node]:
    i, f, g, o = _parts(ops.add(*_gates(y, x, state[0], weights)), [y.shape[1]] * 4, 1)
    c = ops.add(ops.mul(_sigmoid(y, f), state[1]), ops.mul(_sigmoid(y, i), ops.ufunc("tanh", g)))
    return [ops.mul(_sigmoid(y, o), ops.ufunc("tanh", c)), c]


rule("rnn_tanh_cell")(lambda y, x, h, *w: ops.ufunc("tanh", ops.add(*_gates(y, x, h, w))))
rule("rnn_relu_cell")(lambda y, x, h, *w: _relu(y, ops.add(*_gates(y, x, h, w))))

# Smooth functions of each element. PyTorch computes them, and their slopes for many steps at once.
POINTWISE = frozenset(
    functions("gelu elu selu celu mish softsign tanhshrink erf erfc log1p expm1 atan sinh cosh")
    + functions("logsigmoid")
)
# The functions that need no watching: they never draw, select by a mask or change another tensor.
PURE = POINTWISE.union(RULES).difference(functions("__getitem__"))
RULES[functional.embedding] = _embedding
