"""Where a model runs."""

import itertools
import os
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from treadle import ConfigError

_SEVERAL = ("cuda", "xpu")  # kinds of which one device is the current one


def choose(device: str | torch.device | None, modules: Iterable[nn.Module]) -> torch.device:
    """The device asked for, with its index. None is where the modules are."""
    if device is None:
        tensors = (t for m in modules for t in itertools.chain(m.parameters(), m.buffers()))
        return next((tensor.device for tensor in tensors), torch.device("cpu"))
    if device == "auto":
        present = (kind for kind in ("cuda", "mps") if torch.get_device_module(kind).is_available())
        device = next(present, "cpu")
    try:
        chosen = torch.device(device)
        backend = torch.get_device_module(chosen)
    except (RuntimeError, TypeError):
        raise ConfigError(
            'device must be a name such as "cpu", "cuda", "cuda:1", "mps" or "auto", not '
            f"{device!r}"
        ) from None
    if chosen.type == "cpu":
        return torch.device("cpu")
    count = backend.device_count() if backend.is_available() else 0
    index = chosen.index
    if index is None:
        current = backend.current_device() if count and chosen.type in _SEVERAL else 0
        index = int(os.environ.get("LOCAL_RANK", current))
    if index >= count:
        raise ConfigError(
            f"the device {chosen.type}:{index} is not available: PyTorch {torch.__version__} sees "
            f'{count} of that kind. Use device="cpu", or "auto" for the best available device.'
        )
    return torch.device(chosen.type, index)


def make_current(device: torch.device) -> None:
    """NCCL, and the random state that is saved, go by the current device."""
    if device.type in _SEVERAL:
        torch.get_device_module(device).set_device(device)


def in_use() -> dict[str, Any]:
    """The modules of the accelerators that may have drawn random numbers, by kind."""
    found = {kind: torch.get_device_module(kind) for kind in _SEVERAL}
    found = {kind: backend for kind, backend in found.items() if backend.is_initialized()}
    return found | ({"mps": torch.mps} if torch.mps.is_available() else {})
