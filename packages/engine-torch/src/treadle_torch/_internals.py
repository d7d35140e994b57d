"""Every use of what PyTorch and torchdata do not document, for want of a public way.

These may change in any release, hence the upper bound. Each has a test of its own.
"""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, cast

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Sampler

#: The child in which the result of `torch.compile(module)` holds the module.
COMPILED_CHILD = "_orig_mod"


def wraps_compiled(module: nn.Module) -> bool:
    return COMPILED_CHILD in module._modules


def compiled_in_place(module: nn.Module) -> bool:
    """Whether `module.compile()` was called."""
    return module._compiled_call_impl is not None


def is_compiled(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


def next_node_number() -> int:
    """Each thread numbers its autograd nodes in the order in which it makes them."""
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    return node._sequence_nr()  # type: ignore[no-any-return]


def leaf_of(node: Any) -> Tensor | None:
    """The tensor whose gradient this autograd node accumulates, if it is such a node."""
    return getattr(node, "variable", None)


def result_of(node: Any, output: int) -> tuple[tuple[int, ...] | None, torch.dtype]:
    """The shape and dtype of one result of a node's operation. A nested tensor has no shape."""
    made = node._input_metadata[output]
    return None if made.is_nested_tensor else tuple(made.shape), made.dtype


def differentiating() -> Any:
    """The outermost custom function's node whose backward pass this thread is in, or None."""
    found, frame = None, inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_qualname.startswith("BackwardCFunction.apply"):
            found = frame.f_locals["self"]
    return found


@contextmanager
def without_checkpoints() -> Iterator[None]:
    """A block in which a reentrant `checkpoint` just calls its function."""
    function: Any = torch.utils.checkpoint.CheckpointFunction
    function.apply = staticmethod(lambda run, keep_random_state, *args: run(*args))
    try:
        yield
    finally:
        del function.apply


def sparse_parts(value: Tensor) -> tuple[Tensor, Tensor]:
    """Indices and values as they lie. The public methods need them sorted and summed first."""
    return value._indices(), value._values()


def drop_workers(loader: DataLoader[Any]) -> None:
    """Have a loader with persistent workers start new ones for its next pass."""
    loader._iterator = None


def sought_state(loader: DataLoader[Any]) -> dict[str, Any] | None:
    """What a StatefulDataLoader has loaded, and will go on from."""
    return getattr(loader, "next_iter_state", None)


def close_spent_pass(loader: DataLoader[Any]) -> bool:
    """If a StatefulDataLoader was sought to the end of a pass, finish that pass."""
    if spent := bool((sought_state(loader) or {}).get("_iterator_finished")):
        next(loader._get_iterator(), None)
    return spent


def pads(sampler: DistributedSampler[Any]) -> bool:
    return sampler.total_size > len(cast(Sized, sampler.dataset))


def stop_padding(sampler: DistributedSampler[Any]) -> None:
    size = sampler.total_size = len(cast(Sized, sampler.dataset))
    sampler.num_samples = len(range(sampler.rank, size, sampler.num_replicas))


# What a module keeps for itself, or holds a second time, as `nn.LSTM` does its parameters.
_USER_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_MODULES_OWN = {name for name in vars(nn.Module()) if "hook" in name} | {
    *("_flat_weights", "_flat_weight_refs", "_compiled_call_impl", "_is_fsdp_managed_module")
}
_OTHERS_OWN = {
    *("state", "param_groups", "_opt_called", "step", "_zero_grad_profile_name"),  # an optimizer's
    *("_iterator", "_IterableDataset_len_called", "next_iter_state"),  # a loader's
    *("_initial_iter_for_state_dict", "_per_optimizer_states"),
}


def module_attributes(module: nn.Module) -> dict[str, Any]:
    own = vars(module)
    found = {name: value for name, value in own.items() if name not in _MODULES_OWN}
    if "_is_fsdp_managed_module" in own or is_fsdp_unit(module):
        found = {k: v for k, v in found.items() if not k.startswith(("__composable", "_fsdp_"))}
        found["#_parameters"] = _resting_parameters(module, found.pop("_parameters"))
    hooks = [hook for table in _USER_HOOKS for hook in own.get(table, {}).values()]
    for parameter in filter(lambda each: each is not None, own.get("_parameters", {}).values()):
        tables = (parameter._backward_hooks, parameter._post_accumulate_grad_hooks)
        hooks += [hook for table in tables if table for hook in table.values()]
    for place, hook in enumerate(hooks):
        found[f"#hook{place}"] = hook
        if type(hook).__module__.startswith("torch.nn.utils"):  # it derives a weight at each call
            found.pop(getattr(hook, "name", None) or getattr(hook, "_tensor_name", ""), None)
    return found


def other_attributes(value: object) -> dict[str, Any]:
    """Of an optimizer, a scheduler, a scaler, a loader, a dataset or a sampler."""
    own = getattr(value, "__dict__", {})
    if isinstance(value, Dataset | Sampler):
        return dict(own)
    if isinstance(value, LRScheduler | torch.amp.GradScaler):  # their states are their attributes
        return {f"#{name}": each for name, each in own.items() if name not in _OTHERS_OWN}
    return {k: v for k, v in own.items() if k not in _OTHERS_OWN and not k.endswith("_hooks")}


# Sharding.


class Managed(NamedTuple):
    """A parameter under `fully_shard`."""

    sharded: Tensor
    gathered: Tensor | None  # what the forward pass computes with, once there has been one
    ranks: list[int]  # those over which its gradient is averaged


_CONTEXT_PARALLEL = (  # its module, before and after it was moved
    "torch.distributed.tensor.experimental._attention",
    "torch.distributed.tensor.experimental._context_parallel._attention",
)
_records: weakref.WeakKeyDictionary[nn.Module, dict[str, Any]] = weakref.WeakKeyDictionary()


def is_fsdp_unit(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def _fsdp_groups(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    several = getattr(state, "_fsdp_param_groups", None)
    return list(filter(None, [state._fsdp_param_group] if several is None else several))


def fsdp_parameters(unit: nn.Module) -> list[Managed]:
    """Those of this unit, without the units inside it."""
    found = []
    for group in _fsdp_groups(unit):
        ranks = group.mesh_info.mesh.mesh.flatten().tolist()
        for each in group.fsdp_params:
            found.append(Managed(each.sharded_param, vars(each).get("_unsharded_param"), ranks))
    return found


def holds_gradients(unit: nn.Module) -> bool:
    """Whether `set_requires_gradient_sync(False)` has left gradients that are in no shard yet."""
    return any(_has_gradient(each) for group in _fsdp_groups(unit) for each in group.fsdp_params)


def _has_gradient(parameter: Any) -> bool:
    gathered = vars(parameter).get("_unsharded_param")
    return gathered is not None and (
        gathered.grad is not None or parameter.unsharded_accumulated_grad is not None
    )


def after_gathering(
    units: Sequence[nn.Module], listener: Callable[[int], None]
) -> AbstractContextManager[None]:
    """A block in which `listener` gets the index of each unit that is about to run.

    A forward hook would miss a method given to `register_fsdp_forward_method`.
    """

    def pre_forward(number: int, _: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        listener(number)
        return result

    return _wrapping(units, "pre_forward", pre_forward)


def before_reducing(
    units: Sequence[nn.Module], listener: Callable[[int, list[bool]], None]
) -> AbstractContextManager[None]:
    """A block in which `listener` gets a unit's index, and which gradients it is about to send."""

    def post_backward(number: int, group: Any, original: Any, *args: Any) -> Any:
        every = getattr(group, "reduce_scatter_unused_params", False)
        sent = [every or _has_gradient(each) for each in group.fsdp_params]
        if group.reduce_grads and any(sent):
            listener(number, sent)
        return original(*args)

    return _wrapping(units, "post_backward", post_backward)


@contextmanager
def _wrapping(units: Sequence[nn.Module], method: str, wrapper: Any) -> Iterator[None]:
    # Modules that were given to `fully_shard` as one list share their groups.
    groups = {group: number for number, unit in enumerate(units) for group in _fsdp_groups(unit)}
    earlier = {group: vars(group).get(method) for group in groups}
    for group, number in groups.items():
        setattr(group, method, functools.partial(wrapper, number, group, getattr(group, method)))
    try:
        yield
    finally:
        for group, own in earlier.items():
            delattr(group, method)
            if own is not None:
                setattr(group, method, own)


def _resting_parameters(module: nn.Module, now: dict[str, Any]) -> dict[str, Any]:
    """A module's parameters, whichever FSDP has swapped in. Its unit must have been seen first."""
    for group in _fsdp_groups(module) if is_fsdp_unit(module) else ():
        for each in group.fsdp_params:
            at = each._module_info
            holders = zip(at.shared_modules, at.shared_param_names, strict=True)
            for holder, name in ((at.module, at.param_name), *holders):
                _records.setdefault(holder, {})[name] = weakref.ref(each)
    return now | {name: each().sharded_param for name, each in _records.get(module, {}).items()}


def local_tensor(value: Any) -> Tensor:
    """A DTensor's part on this rank. `to_local` is many times slower, as it serves autograd."""
    return value._local_tensor  # type: ignore[no-any-return]


def with_local_tensor(template: Any, part: Tensor) -> Tensor:
    """A DTensor like `template`, whose local tensor has the same shape, strides and dtype."""
    return type(template)(part, template._spec, requires_grad=False)  # type: ignore[no-any-return]


def awaited(value: Any) -> Any:
    """The plain tensor, if this is the result of a collective that may still be under way."""
    return value.wait() if type(value).__name__ == "AsyncCollectiveTensor" else value


def context_parallel_was_used() -> bool:
    """It leaves no mark on the model, but its module keeps a record for good."""
    for name in _CONTEXT_PARALLEL:
        if (module := sys.modules.get(name)) and getattr(module, "_replaced_functions", None):
            return True
    return False


def hook_owners(module: nn.Module) -> list[object]:
    """The objects whose methods run before the module's forward, such as a parallel style."""
    hooks = (getattr(hook, "func", hook) for hook in module._forward_pre_hooks.values())
    return [getattr(hook, "__self__", None) for hook in hooks]


def hides_shards(wrapper: nn.Module) -> bool:
    """Whether DistributedDataParallel has put local tensors in the place of DTensors."""
    return any(hasattr(parameter, "_st_info") for parameter in wrapper.parameters())


def persistent_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own buffers that it saves, and those that it would if they were not None."""
    every, skipped = module._buffers, module._non_persistent_buffers_set
    return {name: buffer for name, buffer in every.items() if name not in skipped}


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass, have this called when it ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
