"""Several processes, on torch.distributed."""

import atexit
import functools
import gc
import itertools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn

import treadle
from treadle import arrays
from treadle_torch import _meshes
from treadle_torch._dtensors import from_local, local
from treadle_torch._tensors import as_tensor

T = TypeVar("T")
_BUCKET = 64 << 20  # bytes
_DIRECT = 128 << 10  # bytes that gloo sends to all in one round sooner than round its ring


def join(*models: nn.Module) -> treadle.World:
    """Connect to the other processes that torchrun started.

    An updater does this by itself. Call it earlier if you make a device mesh, or if a sampler
    needs `data_rank` and `data_size`.

    Args:
        *models: Sharded models, whose meshes determine which ranks read the same batches. If you
            pass any, every rank must make this call.

    Returns:
        The `treadle.World` of all the processes. Without torchrun, its size is 1.

    Example:
        >>> world = join()
        >>> world.data_rank, world.data_size
        (0, 1)
    """
    if not dist.is_available():
        return treadle.World()
    if not dist.is_initialized():
        if os.environ.get("WORLD_SIZE", "1") in ("", "1") or "MASTER_ADDR" not in os.environ:
            return treadle.World()
        gpus = torch.cuda.is_available() and dist.is_nccl_available()
        store, rank, size = next(dist.rendezvous("env://"))  # type: ignore[attr-defined]
        store = _unused_part(store, rank, size)
        backend = "cpu:gloo,cuda:nccl" if gpus else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
        atexit.register(_leave)
    return TorchWorld(models) if dist.get_world_size() > 1 else treadle.World()


def _unused_part(store: Any, rank: int, size: int) -> Any:
    """A part of the store that no earlier attempt has written to.

    torchrun's store outlives a restart, with the addresses of the dead in it, and its count of
    restarts can differ between nodes. So each process draws a ticket, and rank 0 answers every
    ticket with its own until all the living have read it.
    """
    store = dist.PrefixStore("treadle", store)  # type: ignore[attr-defined]
    ticket = store.add("tickets", 1)
    if rank:
        ticket = int(store.get(f"answer/{ticket}"))
        store.add(f"read/{ticket}", 1)
    answered, deadline = 0, time.monotonic() + store.timeout.total_seconds()
    while rank == 0 and (missing := size - 1 - store.add(f"read/{ticket}", 0)):
        if time.monotonic() > deadline:
            raise treadle.TreadleError(f"{missing} of {size} ranks did not join in {store.timeout}")
        drawn = store.add("tickets", 0)
        for number in range(answered + 1, drawn + 1):
            store.set(f"answer/{number}", str(ticket))
        answered = drawn
        time.sleep(0.01)
    return dist.PrefixStore(str(ticket), store)  # type: ignore[attr-defined]


def _leave() -> None:
    _host_group.cache_clear()
    _meshes.own_group.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()
    gc.collect()  # a finished trainer's cycles hold the group, and so its threads


@functools.lru_cache(maxsize=1)
def _host_group(default: Any) -> Any:
    """Plain values travel by gloo even beside NCCL, so that they never wait for a GPU."""
    # A gloo thread needs the GIL to let go of the last exchange's tensors, and one that asks for it
    # while Python shuts down aborts the process. Nothing waits for that, so give it time.
    atexit.register(time.sleep, 0.2)
    return default if dist.get_backend() == "gloo" else dist.new_group(backend="gloo")


@contextmanager
def exchanging() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise treadle.TreadleError(
            f"rank {dist.get_rank()} lost touch with another rank. Look for the cause in that "
            f"rank's error. ({error})"
        ) from error


class TorchWorld(treadle.World):
    data_rank: int = 0
    data_size: int = 1

    def __init__(self, models: Sequence[nn.Module] = ()) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        _ = self._group  # making it is a collective
        shares = _meshes.data_ranks(self, models) if models else range(self.size)
        self.sharded = bool(models) and _meshes.any_sharded(models)
        self.data_rank, self.data_size = shares[self.rank], max(shares) + 1

    @property
    def _group(self) -> Any:
        return _host_group(dist.group.WORLD)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        with exchanging():
            dist.all_gather_object(values, value, self._group)
        return values

    def sum(self, array: NDArray[Any]) -> NDArray[Any]:
        tensor = as_tensor(array).contiguous()
        with exchanging():
            dist.all_reduce(tensor, group=self._group)
        return tensor.numpy()

    def _start_sum(self, array: NDArray[Any]) -> Callable[[], NDArray[Any]]:
        # This runs every step, on a few numbers. Sent to all, they take one round and not a ring's.
        mine = np.array([array] * self.size)
        every = np.empty_like(mine)
        received, sent = torch.from_numpy(every), torch.from_numpy(mine)
        with exchanging():
            work = dist.all_to_all_single(received, sent, group=self._group, async_op=True)

        def result() -> NDArray[Any]:
            with exchanging():
                work.wait()
            return np.asarray(every.sum(0, every.dtype))

        return result

    def group_for(self, tensor: Tensor) -> Any:
        """The user's own default group may be NCCL's, which takes no tensor on the CPU."""
        return self._group if tensor.is_cpu else None


def _by_kind(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    kinds: dict[Any, list[Tensor]] = {}
    for tensor in tensors:
        kinds.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    return list(kinds.values())


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Tensors of one kind, so few at a time that a copy of them is no burden."""
    for kind in _by_kind(tensors):
        ends = itertools.accumulate(tensor.nbytes for tensor in kind)
        for _, pairs in itertools.groupby(zip(ends, kind, strict=True), lambda x: x[0] // _BUCKET):
            yield [tensor for _, tensor in pairs]


@torch.no_grad()
def broadcast(world: treadle.World, tensors: Sequence[Tensor], ranks: Any = None) -> None:
    """Overwrite `tensors` with rank 0's, or with the first rank's in the group `ranks`."""
    first = 0 if ranks is None else dist.get_global_rank(ranks, 0)
    for group in _buckets(tensors):
        flat = torch.cat([tensor.reshape(-1) for tensor in group])
        if isinstance(world, TorchWorld):
            with exchanging():
                dist.broadcast(flat.view(torch.uint8), first, ranks or world.group_for(flat))
        else:
            flat = world.broadcast(flat.cpu())
        if world.rank != first:
            for tensor, part in zip(
                group, torch.split(flat, [t.numel() for t in group]), strict=True
            ):
                tensor.copy_(part.view(tensor.shape))


@torch.no_grad()
def average_gradients(
    world: treadle.World, parameters: Sequence[Tensor], weight: float, ranks: Any = None
) -> bool:
    """Make each gradient the weighted mean over ranks, and return whether any has a weight.

    A gradient that no rank has stays None, and one that is sparse wherever it is stays sparse.
    A rank that has every gradient in full reads nothing from its device.
    """
    counts = bool(weight)
    for group in _by_kind([p for p in parameters if p.requires_grad]):
        grads = [local(p.grad) if weight and p.grad is not None else None for p in group]
        used = [grad is not None for grad in grads]
        full = [grad is not None and not grad.is_sparse for grad in grads]
        pairs = zip(group, grads, strict=True)
        held = [torch.zeros_like(local(p)) if x is None else x.to_dense() for p, x in pairs]
        dtype = torch.promote_types(group[0].dtype, torch.float32)
        tail = held[0].new_ones(2 * len(group) + 1, dtype=dtype)
        if not (complete := all(x is not None and x.layout == torch.strided for x in grads)):
            tail.copy_(torch.tensor([*used, *full, True]))
        flat = torch.cat([*(each.reshape(-1) for each in held), tail])
        if weight != 1:
            flat.mul_(weight)
        if isinstance(world, TorchWorld):
            _add_up(flat, ranks or world.group_for(flat))
        else:
            flat.copy_(as_tensor(world.sum(arrays.to_host(flat))))
        *parts, tail = torch.split(flat, [*(each.numel() for each in held), tail.numel()])
        flat[: -tail.numel()].div_(tail[-1].real)
        if complete:
            for grad, part in zip(held, parts, strict=True):
                grad.copy_(part.view_as(grad))
            continue
        *flags, counts = map(bool, tail.real.tolist())
        for place, (parameter, part) in enumerate(zip(group, parts, strict=True)):
            mean = torch.empty_like(local(parameter)).copy_(part.view(held[place].shape))
            if flags[len(group) + place]:
                parameter.grad = from_local(mean, parameter)
            else:
                parameter.grad = _sparse(world, mean, grads[place]) if flags[place] else None
    return counts


def _add_up(flat: Tensor, group: Any) -> None:
    size = dist.get_world_size(group)
    with exchanging():
        if not flat.is_cpu or flat.nbytes * size > _DIRECT:
            dist.all_reduce(flat, group=group)
            return
        every = flat.new_empty(size, flat.numel())
        dist.all_to_all_single(every, torch.stack([flat] * size), group=group)
    torch.sum(every, 0, out=flat)


def _sparse(world: treadle.World, mean: Tensor, own: Tensor | None) -> Tensor:
    """`mean` at the places that any rank's gradient lists, which are those that a step moves."""
    listed = world.gather(None if own is None else arrays.to_host(own.coalesce().indices()))
    places = torch.cat([as_tensor(each) for each in listed if each is not None], 1)
    places = torch.unique(places, dim=1).to(mean.device)
    return torch.sparse_coo_tensor(
        places, mean[tuple(places)], mean.shape, is_coalesced=True, check_invariants=False
    )
