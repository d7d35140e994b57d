"""What a sharded model's meshes say about the ranks: who reads the same data, who has a copy."""

import functools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from treadle import ConfigError, World
from treadle_torch import _internals
from treadle_torch._dtensors import is_sharded


def units(roots: Iterable[nn.Module]) -> list[Any]:
    """The modules that `fully_shard` was applied to."""
    modules = {id(module): module for root in roots for module in nn.Module.modules(root)}
    return [module for module in modules.values() if _internals.is_fsdp_unit(module)]


def any_sharded(roots: Sequence[nn.Module]) -> bool:
    parameters = (p for root in roots for p in nn.Module.parameters(root))
    return bool(units(roots)) or any(map(is_sharded, parameters))


def averaged_over(roots: Iterable[nn.Module]) -> dict[int, list[int]]:
    """For each of FSDP's parameters, by id, the ranks over which FSDP averages its gradient."""
    managed = (each for unit in units(roots) for each in _internals.fsdp_parameters(unit))
    return {id(each.sharded): each.ranks for each in managed}


def data_ranks(world: World, roots: Sequence[nn.Module]) -> list[int]:
    """Each rank's data rank. The ranks along a mesh axis that is not FSDP's share their batches."""
    for unit in units(roots):
        unit.reshard()
    averaged = averaged_over(roots)
    sharded: list[Any] = [p for root in roots for p in nn.Module.parameters(root) if is_sharded(p)]
    kinds = {(p.device_mesh, tuple(averaged.get(id(p), ()))) for p in sharded}
    together = {dist.get_rank()} if sharded else set()
    for mesh, apart in kinds:
        if mesh.get_coordinate() is None:
            together.add(-1)
            continue
        axes = (set(dist.get_process_group_ranks(group)) for group in mesh.get_all_groups())
        together.update(*(ranks for ranks in axes if not ranks <= set(apart)))
    found = world.gather((together, {apart for _, apart in kinds}))
    if any(-1 in ranks for ranks, _ in found):
        raise ConfigError(
            "a parameter is on a mesh that leaves out its own rank. Pipeline parallelism is not "
            "supported: every rank must hold a part, or a copy, of every parameter."
        )
    first = list(range(world.size))  # the lowest rank that reads the same batches
    for ranks, _ in found:
        merged = {first[rank] for rank in ranks}
        first = [min(merged) if each in merged else each for each in first]
    for apart in {apart for _, each in found for apart in each}:
        if len({first[rank] for rank in apart}) < len(apart):
            raise ConfigError(
                f"the ranks {list(apart)} share some parameters by fully_shard, which needs "
                "different batches, and others by tensor parallelism, which needs the same. Give "
                "each its own axis of the mesh. Expert parallelism is not supported."
            )
    numbers = {rank: number for number, rank in enumerate(sorted(set(first)))}
    return [numbers[rank] for rank in first]


def place(tensor: Any) -> tuple[int, ...]:
    """Which part of the tensor this rank has. Ranks with the same place have copies."""
    if not is_sharded(tensor):
        return ()
    axes = zip(tensor.device_mesh.get_coordinate(), tensor.placements, strict=True)
    return tuple(at for at, placement in axes if not placement.is_replicate())


def pieces(tensor: Any) -> int:
    """The number of parts that the tensor is cut into."""
    axes = (
        zip(tensor.device_mesh.shape, tensor.placements, strict=True) if is_sharded(tensor) else ()
    )
    return math.prod(size for size, placement in axes if not placement.is_replicate())


def copies(world: World, tensors: Mapping[str, Tensor]) -> list[tuple[Any, list[Tensor]]]:
    """The tensors of which other ranks have this rank's part too, by those ranks' process group."""
    places = world.gather([place(tensor) for tensor in tensors.values()])
    found: dict[Hashable, list[Tensor]] = {}
    for tensor, column in zip(tensors.values(), zip(*places, strict=True), strict=True):
        holders: dict[Hashable, list[int]] = {}
        for rank, at in enumerate(column):
            holders.setdefault(at, []).append(rank)
        if len(holders) < world.size:
            found.setdefault(tuple(map(tuple, holders.values())), []).append(tensor)
    return [(own_group(dist.group.WORLD, ranks), each) for ranks, each in found.items()]


@functools.cache
def own_group(default: Any, partition: tuple[tuple[int, ...], ...]) -> Any:
    """This rank's group, or None for all ranks. Making groups is a collective."""
    if len(partition) == 1:
        return None
    return dist.new_subgroups_by_enumeration(list(map(list, partition)))[0]  # type: ignore[no-untyped-call]
