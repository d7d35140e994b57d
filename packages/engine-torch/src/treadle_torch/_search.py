"""PyTorch's objects as the core's search for changed values should see them."""

import functools
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from treadle_torch import _internals
from treadle_torch._dtensors import is_sharded, laid_like, local
from treadle_torch._modules import wrapped
from treadle_torch._tensors import as_tensor, dense

_KNOWN = (nn.Module, Optimizer, LRScheduler, torch.amp.GradScaler, DataLoader, Dataset, Sampler)
_WIDTH = 1024


def attributes(value: Any) -> dict[str, Any] | None:
    if not issubclass(type(value), _KNOWN):
        return None
    if issubclass(type(value), nn.Module):
        if inner := wrapped(value):  # a wrapper's own books belong to its process
            return {f"#{inner}": getattr(value, inner)}
        if isinstance(value, torch.jit.ScriptModule):
            return {f"#{name}": x for name, x in value.state_dict(keep_vars=True).items()} or None
        return _internals.module_attributes(value)
    found = _internals.other_attributes(value)
    if isinstance(value, Optimizer):
        found["#state"] = (value.state_dict, functools.partial(load_in_place, value))
    elif not isinstance(value, Dataset | Sampler) and hasattr(value, "load_state_dict"):
        found["#state"] = (value.state_dict, value.load_state_dict)
    return found | {"#": None}


def load_in_place(optimizer: Optimizer, state: Mapping[str, Any]) -> None:
    """Load, keeping the groups and the state as objects: an optimizer that wraps it shares them."""
    groups, held = optimizer.param_groups, optimizer.state
    optimizer.load_state_dict(state)  # type: ignore[arg-type]
    if optimizer.param_groups is not groups and "param_groups" in vars(optimizer):
        for group, loaded in zip(groups, optimizer.param_groups, strict=True):
            group.update(loaded)
        optimizer.param_groups = groups
    if optimizer.state is not held and "state" in vars(optimizer):
        held.clear()
        held.update(optimizer.state)
        optimizer.state = held


def checksum(value: Tensor) -> int | None:
    """Of sums along rows and columns of its bits, so that only those leave the device."""
    value = local(value) if is_sharded(value) else value
    if is_lazy(value) or value.is_meta or type(value) not in (Tensor, nn.Parameter):
        return 0 if is_lazy(value) else None
    if value.is_quantized or value.is_nested:
        return None
    flat = dense(value).resolve_conj().reshape(-1).contiguous().view(torch.uint8)
    whole = len(flat) // (4 * _WIDTH) * (4 * _WIDTH) if flat.storage_offset() % 4 == 0 else 0
    total = zlib.crc32(flat[whole:].clone().numpy(force=True).data)
    if whole:
        table = flat[:whole].view(torch.int32).view(-1, _WIDTH)
        for axis in (0, 1):
            total = zlib.crc32(table.sum(axis, dtype=torch.int32).numpy(force=True).data, total)
    return total


def assign(array: Tensor, value: Any) -> None:
    value = laid_like(as_tensor(value), array)
    if is_sharded(array):
        local(array).copy_(local(value))
        return
    if is_lazy(array):
        array.materialize(value.shape)
    if (array.shape, array.dtype) != (value.shape, value.dtype):  # as an observer resizes itself
        array.data = value.to(array.device, copy=True)
    else:
        array.data.copy_(value)


def placement(value: Tensor) -> dict[str, Any] | None:
    """How a tensor differs from what a file gives back."""
    found = {
        "device": value.device.type != "cpu" and value.device.type,
        "trains": value.is_leaf and value.requires_grad,
        "parameter": isinstance(value, nn.Parameter),
        "sparse": value.is_sparse,
    }
    return found if any(found.values()) else None


def placed(value: Tensor, placement: Mapping[str, Any]) -> Tensor:
    if placement["device"] and torch.get_device_module(placement["device"]).is_available():
        value = value.to(placement["device"])
    value = value.to_sparse() if placement["sparse"] else value
    if placement["parameter"]:
        return nn.Parameter(value, placement["trains"])
    return value.requires_grad_(placement["trains"])
