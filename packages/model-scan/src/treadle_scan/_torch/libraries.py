"""What generated code runs on: NumPy in the tensors' memory on the CPU, and PyTorch elsewhere."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._buffers import Buffer, Lease
from .._expressions import expression
from .._ir import UFUNCS, DType, Node, Shape
from .._kernels import log_softmax, softmax
from .._runtime import Library

_NAMES = ("float32", "float64", "int64", "int32", "int16", "int8", "uint8", "bool")
DTYPES: dict[torch.dtype, DType] = {getattr(torch, name): np.dtype(name) for name in _NAMES}
_RENAMED = {"power": "pow", "equal": "eq"}


class Shared(Library):
    """NumPy's calls cost a fraction of PyTorch's, and need no copy of a tensor on the CPU."""

    # As in PyTorch, and unlike in the NumPy engine, a row of nothing but -inf gives NaN.
    names: Mapping[str, Any] = {
        **Library.names,
        **{f.__name__: partial(f, empty_rows=False) for f in (softmax, log_softmax)},
    }

    def array(self, x: Tensor) -> Any:
        return x.numpy(force=True)

    def tensor(self, x: Any) -> Tensor:
        return torch.from_numpy(np.asarray(x))


class OnDevice(Shared):
    """PyTorch's operations. They write into buffers, and only `until` waits for the device."""

    on_numpy = False

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.names = {
            **{op: _ufunc(op) for op in UFUNCS},
            **{name: getattr(torch, name) for name in ("where", "broadcast_to", "matmul", "mv")},
            **{"sum": torch.sum, "max": torch.amax, "min": torch.amin},
            **{f.__name__[1:]: f for f in _KERNELS},
            **{"array": self._array, "zeros": self._zeros, "concatenate": _concatenate},
            "identity": lambda n, dtype: torch.eye(n, dtype=dtype, device=device),
            **{"ascontiguousarray": Tensor.contiguous, "rows_of": Tensor.unbind},
            **{"s_": np.s_, "inf": np.inf, "nan": np.nan},
        }

    @staticmethod
    def expression(node: Node, names: Sequence[str], out: str | None) -> str:
        match node.op:
            case "cast":
                return f"{names[0]}.to({node.dtype.name}_)"
            case "transpose":
                return expression(node, names, out).replace(".transpose(", ".permute(")
            case "sum" | "max" | "min":
                return f"{node.op}({names[0]}, {node.param}, True, out={out})"
            case "row_dots":
                return f"sum(multiply({', '.join(names)}), -1, True, out={out})"
            case "add_up":
                return f"mv({names[1]}.T, {names[0]}, out={out})"
            case "matmul":
                return f"matmul({', '.join(names)}, out={out})"
        return expression(node, names, out)

    def array(self, x: Tensor) -> Any:
        return x.detach()

    def tensor(self, x: Any) -> Tensor:
        return x  # type: ignore[no-any-return]

    def dtype(self, dtype: DType) -> Any:
        return dtype if dtype.hasobject else getattr(torch, dtype.name)

    def lease(self, pooled: bool) -> Lease:
        return _DeviceLease(self._device)

    def new(self, shape: Shape, dtype: DType, zeroed: bool = False) -> Any:
        make = torch.zeros if zeroed else torch.empty
        return make(shape, dtype=self.dtype(dtype), device=self._device)

    def _array(self, x: Any, dtype: torch.dtype | None = None) -> Tensor:
        if isinstance(x, Tensor):
            return x.clone(memory_format=torch.contiguous_format)
        return torch.full((), x, dtype=dtype, device=self._device)

    def _zeros(self, shape: Shape, dtype: Any) -> Tensor:
        dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        return torch.zeros(shape, dtype=dtype, device=self._device)


class _DeviceLease(Lease):
    """PyTorch keeps a device's idle memory itself."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(False)
        self._device = device

    def take(self, shape: Shape, dtype: Any) -> Buffer:
        if not isinstance(dtype, torch.dtype):  # for the results of opaque calls
            return super().take(shape, dtype)
        array: Any = torch.empty(shape, dtype=dtype, device=self._device)
        return Buffer(array)


@cache
def library_for(device: torch.device) -> Shared:
    return Shared() if device.type == "cpu" else OnDevice(device)


def _ufunc(op: str) -> Callable[..., Any]:
    """As NumPy's function does, it takes the output as a last argument."""
    function = getattr(torch, _RENAMED.get(op, op))
    if op == "isnan":
        return lambda a, out=None: torch.ne(a, a, out=out)
    if getattr(np, op).nin == 1:
        return lambda a, out=None: function(a, out=out)
    return lambda a, b, out=None: function(a, b, out=out)


def _concatenate(parts: tuple[Tensor, ...], axis: int, out: Tensor | None = None) -> Tensor:
    return torch.cat(parts, axis, out=out)


def _spread(x: Tensor, shape: Shape) -> Tensor:
    return x.new_empty(shape).copy_(x)


def _pad(x: Tensor, shape: Shape, key: Any) -> Tensor:
    out = x.new_zeros(shape)
    out[key] = x
    return out


def _softmax(x: Tensor, axis: int, out: Tensor | None = None) -> Tensor:
    return x.softmax(axis) if out is None else out.copy_(x.softmax(axis))


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    return x.log_softmax(axis)


def _take(table: Tensor, ids: Tensor, negative: bool) -> Tensor:
    return table.index_select(0, ids.reshape(-1)).reshape((*ids.shape, *table.shape[1:]))


def _add_rows(total: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    return total.index_add_(0, ids.reshape(-1), rows.reshape(ids.numel(), *total.shape[1:]))


def _add_steps(total: Tensor, x: Tensor) -> None:
    total += x.sum_to_size((1, *total.shape))[0]


def _add_products(total: Tensor, a: Tensor, b: Tensor) -> None:
    total += torch.einsum("t...ij,t...jk->...ik", a, b)


_KERNELS: list[Callable[..., Any]] = [_spread, _pad, _softmax, _log_softmax, _take]
_KERNELS += [_add_rows, _add_steps, _add_products]
