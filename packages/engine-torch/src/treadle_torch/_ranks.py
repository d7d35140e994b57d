"""Several processes, on torch.distributed."""

import atexit
import functools
import gc
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

import treadle
from treadle import arrays
from treadle_torch._tensors import as_tensor, dense

T = TypeVar("T")


def join() -> treadle.World:
    """Join the other processes that torchrun started. Without any, it is a world of one.

    An updater does so itself. Call it for the `rank` and `size` that a sampler needs.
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
    return TorchWorld() if dist.get_world_size() > 1 else treadle.World()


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
    # A gloo thread needs the GIL to let go of the last exchange's tensors, and one that asks for it
    # while Python shuts down aborts the process. Nothing waits for that, so give it time.
    time.sleep(0.2)
    _host_group.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()
    gc.collect()  # a finished trainer's cycles hold the group, and so its threads


@functools.lru_cache(maxsize=1)
def _host_group(default: Any) -> Any:
    """Plain values travel by gloo even beside NCCL, so that they never wait for a GPU."""
    return default if dist.get_backend() == "gloo" else dist.new_group(backend="gloo")


@contextmanager
def exchanging() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise treadle.TreadleError(
            f"rank {dist.get_rank()} lost touch with another, whose own error says why: {error}"
        ) from error


class TorchWorld(treadle.World):
    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        _ = self._group  # making it is a collective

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

    def start_sum(self, number: float) -> Callable[[], float]:
        """Begin a sum over ranks. The function returned waits for it."""
        tensor = torch.tensor(number, dtype=torch.float64, device="cpu")
        work = dist.all_reduce(tensor, group=self._group, async_op=True)

        def result() -> float:
            with exchanging():
                work.wait()
            return tensor.item()

        return result

    def group_for(self, tensor: Tensor) -> Any:
        """The user's own default group may be NCCL's, which takes no tensor on the CPU."""
        return self._group if tensor.is_cpu else None


def _by_kind(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    kinds: dict[Any, list[Tensor]] = {}
    for tensor in tensors:
        kinds.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    return list(kinds.values())


@torch.no_grad()
def broadcast(world: treadle.World, tensors: Sequence[Tensor]) -> None:
    """Overwrite `tensors` with rank 0's."""
    for group in _by_kind(tensors):
        flat = torch.cat([tensor.reshape(-1) for tensor in group])
        if isinstance(world, TorchWorld):
            with exchanging():
                dist.broadcast(flat.view(torch.uint8), 0, world.group_for(flat))
        else:
            flat = world.broadcast(flat.cpu())
        if world.rank:
            for tensor, part in zip(
                group, torch.split(flat, [t.numel() for t in group]), strict=True
            ):
                tensor.copy_(part.view(tensor.shape))


@torch.no_grad()
def average_gradients(world: treadle.World, parameters: Sequence[Tensor], weight: float) -> float:
    """Make each gradient the weighted mean over ranks, and return the sum of their weights.

    A gradient that no rank has stays None, and one that is sparse wherever it is stays sparse.
    """
    total = weight
    for group in _by_kind([p for p in parameters if p.requires_grad]):
        grads = [p.grad if weight else None for p in group]
        sizes = [p.numel() for p in group]
        dtype = torch.promote_types(group[0].dtype, torch.float32)
        flat = group[0].new_zeros(sum(sizes) + 2 * len(group) + 1, dtype=dtype)
        *parts, tail = torch.split(flat, [*sizes, 2 * len(group) + 1])
        for part, grad in zip(parts, grads, strict=True):
            if grad is not None:
                part.copy_(dense(grad).reshape(-1)).mul_(weight)
        full = [grad is not None and not grad.is_sparse for grad in grads]
        tail.copy_(torch.tensor([*(grad is not None for grad in grads), *full, weight]))
        if isinstance(world, TorchWorld):
            with exchanging():
                dist.all_reduce(flat, group=world.group_for(flat))
        else:
            flat.copy_(as_tensor(world.sum(arrays.to_host(flat))))
        *counts, total = tail.real.tolist()
        for place, (parameter, part) in enumerate(zip(group, parts, strict=True)):
            if not counts[place]:
                parameter.grad = None
                continue
            mean = torch.empty_like(parameter).copy_(part.div_(total).view(parameter.shape))
            any_full = counts[len(group) + place]
            parameter.grad = mean if any_full else _sparse(world, mean, grads[place])
    return total


def _sparse(world: treadle.World, mean: Tensor, own: Tensor | None) -> Tensor:
    """`mean` at the places that any rank's gradient lists, which are those that a step moves."""
    listed = world.gather(None if own is None else arrays.to_host(own.coalesce().indices()))
    places = torch.cat([as_tensor(each) for each in listed if each is not None], 1)
    places = torch.unique(places, dim=1).to(mean.device)
    return torch.sparse_coo_tensor(
        places, mean[tuple(places)], mean.shape, is_coalesced=True, check_invariants=False
    )
