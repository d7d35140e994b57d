"""Functions that the intermediate form does not know, called as they are at each step."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from treadle import ConfigError

from . import internals
from .libraries import Shared
from .recorder import Operation, results_of


class Applied:
    """One step's call: its results, and the way back through PyTorch's graph of it."""

    def __init__(self, library: Shared, inputs: list[Tensor], outputs: Sequence[Any]) -> None:
        self._library, self._inputs, self._outputs = library, inputs, outputs
        self.results = [y if y is None else library.array(y) for y in outputs]

    def pull(self, given: dict[int, Any]) -> Applied:
        live = [i for i in given if self._outputs[i].requires_grad]
        wanted = [x for x in self._inputs if x.requires_grad]
        outputs = [self._outputs[i] for i in live]
        seeds = [self._library.tensor(given[i]) for i in live]
        found = iter(internals.gradients(outputs, wanted, seeds) if live and wanted else ())
        grads = [_dense(next(found, None), x) if x.requires_grad else None for x in self._inputs]
        return Applied(self._library, [], grads)


def _dense(g: Tensor | None, like: Tensor) -> Tensor:
    return torch.zeros_like(like) if g is None else g.to_dense()


class Pointwise:
    """A function of each element. It may be given one step's values, or many steps'."""

    def __init__(self, operation: Operation, library: Shared) -> None:
        self._operation, self._library = operation, library

    def _apply(self, x: Tensor) -> Tensor:
        args, kwargs = self._operation.given([x])
        return self._operation.function(*args, **kwargs)  # type: ignore[no-any-return]

    def pointwise(self, array: Any) -> Any:
        return self._library.array(self._apply(self._library.tensor(array)))

    def slope(self, array: Any) -> Any:
        with torch.inference_mode(False), torch.enable_grad(), own_graphs():
            x = self._library.tensor(array).clone().requires_grad_()
            y = self._apply(x.clone())  # which it may change in place
        return self._library.array(internals.gradients([y], [x], [torch.ones_like(y)])[0])


def own_graphs() -> AbstractContextManager[None]:
    """Under activation checkpointing, scan's own graphs must not ask for a recomputation."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)


def saving_is_hooked() -> bool:
    """Whether hooks see the tensors that autograd saves, as under activation checkpointing."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("in use"):
            return False
    except RuntimeError:
        return True


class Call:
    """`slopes` says which operands need a gradient."""

    def __init__(self, operation: Operation, slopes: Sequence[bool], library: Shared) -> None:
        self._operation, self._slopes, self._library = operation, slopes, library
        self._specs = [(tuple(shape), dtype) for _, (shape, dtype) in operation.results]
        self._strides = operation.strides or (None,) * len(slopes)

    def __call__(self, *arrays: Any) -> Applied:
        operation, inputs = self._operation, []
        for array, strides, slope in zip(arrays, self._strides, self._slopes, strict=True):
            x = self._library.tensor(array)
            x = x.new_empty_strided(x.shape, strides).copy_(x) if strides else x.contiguous()
            inputs.append(x.detach().requires_grad_() if slope else x)
        with torch.set_grad_enabled(any(self._slopes) and not operation.stopped):
            given = [inputs[0].clone(), *inputs[1:]] if operation.in_place else inputs
            args, kwargs = operation.given(given)
            result = operation.function(*args, **kwargs)
        outputs = given[:1] if operation.in_place else results_of(result)
        if (specs := [(tuple(y.shape), y.dtype) for y in outputs]) != self._specs:
            first, now = (" and ".join(f"{d} {s}" for s, d in x) for x in (self._specs, specs))
            raise ConfigError(
                f"scan: {operation.function.__name__} gave {first} at the first step, and {now} at "
                "a later one; shapes must be the same at every step. Use a mask instead"
            )
        return Applied(self._library, inputs, outputs)
