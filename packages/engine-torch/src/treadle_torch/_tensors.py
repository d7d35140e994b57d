"""Tensors, and batches of them."""

import copy
from collections import UserDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

import treadle
from treadle_torch._dtensors import is_sharded, laid_like
from treadle_torch._internals import sparse_parts


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dense(value: Tensor) -> Tensor:
    return value.detach() if value.layout == torch.strided else value.detach().to_dense()


def as_tensor(value: Any) -> Tensor:
    """Any engine's array as a tensor, which shares its memory where PyTorch can."""
    if isinstance(value, Tensor):
        return value.detach()
    array = treadle.arrays.to_host(value)
    shareable = array.flags.writeable and min(array.strides, default=0) >= 0
    return torch.from_numpy(array if shareable else array.copy())


def beside(value: Tensor, parameter: Tensor) -> Tensor:
    """`value` on the parameter's device, and laid out as it is: a fused step assumes that."""
    if is_sharded(value) or (is_sharded(parameter) and value.dim()):
        return laid_like(value, parameter).to(parameter.device)  # type: ignore[no-any-return]
    alike = (value.shape, value.layout) == (parameter.shape, parameter.layout)
    if alike and not parameter.is_contiguous():
        return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
    return value.to(parameter.device)


def clip_norm(parameters: list[Tensor], limit: float) -> None:
    """`clip_grad_norm_`, which cannot measure a sparse gradient, but can scale its values."""
    holders = list(parameters)
    for place, parameter in enumerate(parameters):
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
            holders[place] = torch.empty_like(values := parameter.grad.values())
            holders[place].grad = values
    torch.nn.utils.clip_grad_norm_(holders, limit)


def packed(value: Any) -> Any:
    """A sparse tensor as its parts, since the order of its entries decides how sums round."""
    if not (isinstance(value, Tensor) and value.is_sparse):
        return value
    return {"sparse_coo": (*sparse_parts(value), value.shape, value.is_coalesced())}


def unpacked(value: Any) -> Any:
    if not (isinstance(value, dict) and value.keys() == {"sparse_coo"}):
        return value
    *parts, coalesced = value["sparse_coo"]
    return torch.sparse_coo_tensor(*parts, is_coalesced=coalesced, check_invariants=True)


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.device == device:
        return tensor
    return tensor.to(device, non_blocking=device.type == "cuda")  # or it waits for the last step


def to_device(batch: Any, device: torch.device) -> Any:
    """The batch, of the same type, with its tensors on `device`.

    NumPy's numeric arrays become tensors, except in an object, whose own code may expect them.
    """
    kind = batch.__class__
    if kind is tuple or kind is list:
        return kind([to_device(item, device) for item in batch])
    if kind is dict:
        return {key: to_device(item, device) for key, item in batch.items()}
    if isinstance(batch := _from_numpy(batch), Tensor):
        return _moved(batch, device)
    if kind in (str, int, float):
        return batch

    def move(value: Any) -> Any:
        if isinstance(value, Tensor):
            return _moved(value, device)
        if not _moves_itself(value):
            return value
        # Hugging Face's containers move in place, and the data may hold on to this one.
        value = copy.copy(value) if isinstance(value, UserDict) else value
        moved = value.to(device)
        return value if moved is None else moved

    batch = treadle.arrays.map_fields(_from_numpy, batch, _is_object)
    # On the CPU an object has nothing to move, and may be a whole tree to search.
    closed = _is_object if device.type == "cpu" else lambda value: False
    return treadle.arrays.map_fields(move, batch, lambda x: _moves_itself(x) or closed(x))


def _from_numpy(value: Any) -> Any:
    if not (isinstance(value, np.ndarray) and value.dtype.kind in "biufc"):
        return value
    return torch.from_numpy(value) if value.flags.carray else as_tensor(value)


def _is_object(value: Any) -> bool:
    return not isinstance(value, Mapping | tuple | list)


def _moves_itself(value: Any) -> bool:
    # A dict whose keys are attributes too may raise anything for one that it lacks.
    return callable(getattr(type(value) if isinstance(value, Mapping) else value, "to", None))
