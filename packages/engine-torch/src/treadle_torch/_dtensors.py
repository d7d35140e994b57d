"""Tensors that several ranks hold together. Importing DTensor is slow, so only using one does."""

import copy
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from treadle import ConfigError
from treadle_torch import _internals
from treadle_torch._blocks import Block, Box, blocks

Read = Callable[[Box, Box], Tensor]  # the part of a tensor at an offset, of a shape


def is_sharded(value: object) -> bool:
    return value.__class__ is not Tensor and hasattr(value.__class__, "full_tensor")


def local(value: Any) -> Tensor:
    """This rank's part, which shares the tensor's memory."""
    if not is_sharded(value):
        return value.detach() if value.requires_grad else value  # type: ignore[no-any-return]
    return _internals.awaited(_internals.local_tensor(value)).detach()  # type: ignore[no-any-return]


def whole(value: Any) -> Any:
    """A sharded tensor gathered, with its graph. All ranks of its mesh must ask."""
    return value.full_tensor() if is_sharded(value) else value


def settled(value: Any) -> Any:
    """The tensor with its pending sums made, so that each rank's part is a part of its value."""
    if not any(each.is_partial() for each in value.placements):
        return value
    copied = _replicated()
    return value.redistribute(
        placements=[copied if p.is_partial() else p for p in value.placements]
    )


def parts(value: Any) -> list[tuple[Box, Tensor]]:
    """The blocks that this rank holds, each after its offset. They share the tensor's memory."""
    part = local(value := settled(value))
    size, own = _blocks(value.shape, value.device_mesh, value.placements)
    if size != part.shape:
        raise ConfigError(
            f"a DTensor of shape {tuple(value.shape)} with the placements {value.placements} "
            f"should have a local shape of {size} on rank {dist.get_rank()}, but has "
            f"{tuple(part.shape)}. Split it as distribute_tensor does."
        )
    return [(block.offset, part[block.place] if own[1:] else part) for block in own]


def _blocks(shape: Sequence[int], mesh: Any, placements: Sequence[Any]) -> tuple[Box, list[Block]]:
    return blocks(tuple(shape), tuple(placements), mesh.shape, tuple(mesh.get_coordinate()))


def layout(value: Any) -> dict[str, Any]:
    axes, placements = _described(value.device_mesh, value.placements)
    return {"mesh": list(map(list, axes)), "placements": list(placements)}


@functools.lru_cache(maxsize=64)  # a save asks several times for each tensor
def _described(mesh: Any, placements: Sequence[Any]) -> tuple[list[tuple[str, int]], list[str]]:
    axes = zip(mesh.mesh_dim_names or [""] * mesh.ndim, mesh.shape, strict=True)
    return list(axes), list(map(str, placements))


def reduced(value: Any, how: str, reduce: Callable[[Tensor, str], Tensor]) -> Tensor:
    """A reduction of the whole, from `reduce` of each part. A part may be empty."""
    value = settled(value)
    part, mesh = local(value), value.device_mesh

    def across(mine: Tensor) -> Tensor:
        for axis, placement in enumerate(value.placements):
            if not placement.is_replicate():
                mine = mine.to(mesh.device_type).reshape(-1)
                found = [torch.empty_like(mine) for _ in range(mesh.size(axis))]
                dist.all_gather(found, mine, mesh.get_group(axis))
                mine = torch.cat(found)
        return mine

    if how in ("min", "max"):
        ends = across(reduce(part if part.numel() else part.new_zeros(1), how))
        return reduce(ends[across(torch.tensor(part.numel())) > 0], how)
    if how not in ("mean", "std"):
        return reduce(across(reduce(part, how)), "norm" if how == "norm" else "sum")
    part = part.to(reduce(part.new_zeros(1), "mean").dtype)
    mean: Tensor = across(part.sum()).sum() / value.numel()
    if how == "mean":
        return mean
    return reduce(across(reduce(part - mean, "norm")), "norm") / math.sqrt(value.numel())


def assembled(
    read: Read, shape: Sequence[int], template: Any, wanted: Mapping[str, Any] | None = None
) -> Tensor:
    """A tensor on the template's mesh, of which this rank reads only its own part.

    It is laid out as the template, or as `wanted`. If that was on another mesh, it is replicated.
    """
    from torch.distributed.tensor import Shard

    mesh, placements = template.device_mesh, template.placements
    if wanted is not None:
        same = wanted["mesh"] == layout(template)["mesh"]
        known = {str(p): p for p in (*map(Shard, range(len(shape))), *placements) if same}
        names = wanted["placements"] if same else [""] * mesh.ndim
        placements = [known.get(name, _replicated()) for name in names]
    placements = [_replicated() if each.is_partial() else each for each in placements]
    size, own = _blocks(shape, mesh, placements)
    part = first = read(own[0].offset, own[0].shape)
    if own[1:]:
        part = first.new_empty(size)
        for block in own:
            part[block.place] = first if block is own[0] else read(block.offset, block.shape)
    if (tuple(shape), tuple(placements)) == (template.shape, template.placements):
        return from_local(part, template)
    return _joined(part, shape, mesh, placements)


def from_local(part: Tensor, template: Any) -> Tensor:
    """The tensor that is laid out as `template`, and of which this is this rank's part."""
    if not is_sharded(template):
        return part
    own = _internals.local_tensor(template)
    if _form(part) == _form(own) and not part.requires_grad:
        return _internals.with_local_tensor(template, part)
    return _joined(part, template.shape, template.device_mesh, template.placements)


def _form(part: Tensor) -> tuple[Any, ...]:
    return part.shape, part.stride(), part.dtype, part.device


def laid_like(value: Any, template: Any) -> Any:
    """`value` sharded as `template` is, or whole if that is. Only a change of layout gathers it."""
    if not is_sharded(template):
        return _internals.awaited(whole(value))
    if is_sharded(value) and value.device_mesh == template.device_mesh:
        if value.shape != template.shape or value.placements == template.placements:
            return value
        return value.redistribute(placements=template.placements)
    full = _internals.awaited(whole(value))

    def read(start: Box, shape: Box) -> Tensor:
        part: Tensor = full[tuple(slice(a, a + n) for a, n in zip(start, shape, strict=True))]
        return part.clone(memory_format=torch.contiguous_format)

    return assembled(read, full.shape, template, None if full.shape == template.shape else _NOWHERE)


_NOWHERE = {"mesh": None}


def _replicated() -> Any:
    from torch.distributed.tensor import Replicate

    return Replicate()


def _joined(part: Tensor, shape: Sequence[int], mesh: Any, placements: Sequence[Any]) -> Tensor:
    from torch.distributed.tensor import DTensor

    stride = torch.empty(shape, device="meta").stride()
    made: Tensor = DTensor.from_local(
        part, mesh, placements, shape=torch.Size(shape), stride=stride
    )
    return made


def unowned(tensor: Tensor) -> Tensor:
    """Mark a tensor that was just read, so that whoever loads it need not make a copy."""
    vars(tensor)["treadle_unowned"] = True
    return tensor


def owned(tensor: Tensor) -> Tensor:
    """The tensor to keep and write to: itself if nobody has it yet, else a copy."""
    if vars(tensor).pop("treadle_unowned", False):
        return tensor
    return tensor.detach().clone() if is_sharded(tensor) else copy.deepcopy(tensor)
