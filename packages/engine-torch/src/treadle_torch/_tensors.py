"""Tensors, and batches of them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

import treadle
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
    alike = (value.shape, value.layout) == (parameter.shape, parameter.layout)
    if alike and not parameter.is_contiguous():
        return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
    return value.to(parameter.device)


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
    """The nest with its tensors on `device`, and NumPy's numeric arrays as tensors."""
    kind = batch.__class__
    if kind is tuple or kind is list:
        return kind([to_device(item, device) for item in batch])
    if isinstance(batch, Tensor):
        return _moved(batch, device)
    if isinstance(batch, np.ndarray):
        if batch.dtype.kind not in "biufc":
            return batch
        return _moved(torch.from_numpy(batch) if batch.flags.carray else as_tensor(batch), device)
    if isinstance(batch, Mapping):
        return {key: to_device(item, device) for key, item in batch.items()}
    if isinstance(batch, tuple) and not isinstance(batch, PackedSequence):
        return getattr(kind, "_make", tuple)(to_device(item, device) for item in batch)
    return batch.to(device) if hasattr(batch, "to") else batch
