"""All that scan uses of PyTorch beyond its documented API."""
# ruff: noqa: SLF001

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

_C: Any = torch._C
_function_modes: Any = torch.overrides._get_current_function_mode_stack
unobserved = _C._DisableTorchDispatch
autocasting = _C._is_any_autocast_enabled
share_memory = _C._is_alias_of
is_batched = _C._functorch.is_legacy_batchedtensor
keeps_graph = _C._autograd._get_current_graph_task_keep_graph
# It is off inside the forward method of an autograd.Function, which nothing else gives away.
forward_grad_enabled = _C._is_fwd_grad_enabled


def gradients(outputs: Any, inputs: Any, seeds: Any) -> Any:
    """`torch.autograd.grad` with `retain_graph` and `allow_unused`, in half the time."""
    engine: Any = torch.autograd.Variable._execution_engine
    return engine.run_backward(
        tuple(outputs), tuple(seeds), True, False, tuple(inputs), True, accumulate_grad=False
    )


class KernelMode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Sees each kernel that runs, whoever calls it."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or its first use imports the compiler, which takes seconds


def transformed() -> bool:
    """Whether some other tracer or transform needs to see every operation."""
    return bool(
        torch.compiler.is_compiling()
        or _C._is_tracing()
        or _C._are_functorch_transforms_active()
        or _C._len_torch_dispatch_stack()
        or any(type(mode) is not DeviceContext for mode in _function_modes())
        or torch.autograd.forward_ad._current_level >= 0
    )


def written(kernel: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that a kernel changes."""
    schema = kernel._schema
    if not schema.is_mutable and "_norm" not in schema.name:
        return []
    given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
    names = [each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    if given.get("training") or given.get("use_input_stats"):  # these are not declared
        names += ["running_mean", "running_var"]
    return [given.get(name) for name in names]


def _counts(tensors: list[Any]) -> list[tuple[int, bool]]:
    return [(sys.getrefcount(x), x._use_count() > 1) for x in tensors]


def _usual_counts() -> dict[bool, int]:
    """Some versions of PyTorch hold a reference themselves while a view or a graph has one."""
    with torch.inference_mode(False), unobserved():
        tensors = [torch.empty(1), torch.empty(1)]
        view = tensors[1][:]
        (alone, _), (shared, _) = _counts(tensors)
    del view
    return {False: alone, True: shared}


_USUAL = _usual_counts()


def held_elsewhere(tensors: list[torch.Tensor]) -> bool:
    """Whether any Python object but this list refers to one of them."""
    return any(count > _USUAL[shared] for count, shared in _counts(tensors))
