"""A call's arguments in a form that can be hashed, in which 1 is not 1.0 or True."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

_PLAIN = {int, bool, str, type(None), type(...), torch.dtype, torch.device, torch.layout}
_PLAIN |= {torch.memory_format, torch.Size}


class Untraceable(Exception):
    """The step does something that generated code could not repeat."""


def freeze(values: Iterable[Any], tensors: list[Tensor]) -> tuple[Any, ...]:
    """Each tensor becomes None, and is added to `tensors`."""
    frozen: list[Any] = []
    for value in values:
        if (kind := type(value)) in _PLAIN:
            frozen.append((kind, value))
        elif kind is Tensor or isinstance(value, Tensor):
            tensors.append(value)
            frozen.append(None)
        elif kind is float:
            frozen.append((float, value.hex()))
        elif kind is slice:
            frozen.append((slice, freeze((value.start, value.stop, value.step), tensors)))
        elif isinstance(value, tuple | list):
            frozen.append((list if kind is list else tuple, freeze(value, tensors)))
        elif isinstance(value, np.generic):
            frozen += freeze([value.item()], tensors)
        else:
            raise Untraceable(f"the step gives PyTorch a {kind.__name__}")
    return tuple(frozen)


def thaw(frozen: Iterable[Any], operands: Iterator[Any]) -> list[Any]:
    """The values again, with the next of `operands` for each tensor."""
    values = []
    for each in frozen:
        kind, value = each or (None, next(operands))
        if kind in (tuple, list):
            value = kind(thaw(value, operands))
        elif kind is slice:
            value = slice(*thaw(value, operands))
        values.append(float.fromhex(value) if kind is float else value)
    return values
