"""Every use of what PyTorch and torchdata do not document, for want of a public way.

These may change in any release, hence the upper bound. Each has a test of its own.
"""

from collections.abc import Sized
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler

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
