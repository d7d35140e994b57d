"""Values that the ranks of a sharded model should agree on, or should not."""

import math
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle import ConfigError, TreadleWarning, World
from treadle_torch import _internals, _meshes, _modules
from treadle_torch._dtensors import is_sharded, local
from treadle_torch._search import checksum

_SAMPLE = 64  # numbers by which to recognise a shard


class SameRoute:
    """FSDP pairs the ranks' exchanges by their order alone, and checks at most their sizes.

    So if ranks use different layers of one size, it mixes up their weights or their gradients.
    """

    def __init__(self, world: World, units: Sequence[nn.Module]) -> None:
        self._world, self._units = world, units
        self._last: int | None = None  # a route that all ranks have taken
        self._pending: Callable[[], Any] | None = None

    @contextmanager
    def checked(self) -> Iterator[None]:
        """If the ranks' routes differ, one differs from the last. Only such a rank waits."""
        route: list[Any] = []
        with (
            _internals.after_gathering(self._units, route.append),
            _internals.before_reducing(self._units, lambda *sent: route.append(sent)),
        ):
            yield
        if not route:
            return
        if self._pending:
            self._pending()
        mine = zlib.crc32(repr(route).encode())
        self._pending = self._world._start_sum(np.array([mine], float))
        if mine != self._last and self._pending()[0] != mine * self._world.size:
            raise ConfigError(
                "the ranks used different parts of the model, so fully_shard has mixed up their "
                "weights or gradients. Run every layer on every rank, if necessary on an empty "
                "batch. Or leave the optional layers inside a larger sharded module, and call "
                "model.set_reduce_scatter_unused_params(True), if your PyTorch has it."
            )
        self._last = mine


def check_gradients(world: World, parameters: Mapping[str, Tensor]) -> None:
    grads = {name: p.grad for name, p in parameters.items() if p.grad is not None}
    if name := _unequal_copy(world, grads):
        raise ConfigError(
            f"the tensor-parallel ranks have copies of {name}, but get different gradients for "
            "it, so each has only a part of the true one. Put its module in the parallel plan, as "
            "SequenceParallel does for a norm."
        )


def check_buffers(world: World, roots: Mapping[str, nn.Module]) -> None:
    """The updater would overwrite each rank's slice with rank 0's."""
    if name := _unequal_copy(world, _buffers(roots, saved=True)):
        raise ConfigError(
            f"the tensor-parallel ranks have different values in the buffer {name}, and Treadle "
            "keeps only one copy of a buffer. If each rank has a slice of it, make it a DTensor. "
            "If it is random, give all ranks the same seed."
        )


def _unequal_copy(world: World, tensors: Mapping[str, Tensor]) -> str | None:
    """The first that differs, by more than rounding, between ranks that read the same batches."""
    flat = {name: local(x).flatten() for name, x in tensors.items() if x.layout == torch.strided}
    mine = {
        (name, world.data_rank, _meshes.place(tensors[name])): (
            float(each.sum() if each.dtype == torch.bool else each.abs().sum()),
            each[:_SAMPLE].tolist(),
        )
        for name, each in flat.items()
    }
    first: dict[Any, Any] = {}
    for key, (size, sample) in (item for each in world.gather(mine) for item in each.items()):
        other, theirs = first.setdefault(key, (size, sample))
        apart = sum(abs(a - b) for a, b in zip(sample, theirs, strict=False))
        if abs(size - other) > 1e-2 * size + 1e-6 or apart > 0.1 * sum(map(abs, sample)) + 1e-6:
            return key[0]
    return None


def warn_of_equal_shards(world: World, parameters: Mapping[str, Tensor]) -> None:
    """On CPUs, each rank fills its shard from its own generator, which one seed makes the same."""
    samples = {}
    for name, parameter in parameters.items():
        if _meshes.pieces(parameter) > 1:
            sample = local(parameter).flatten()[:_SAMPLE].tolist()
            if len(set(sample)) > math.sqrt(_SAMPLE):
                samples[name, hash(tuple(sample))] = _meshes.place(parameter)
    first: dict[Any, Any] = {}
    for key, place in (item for each in world.gather(samples) for item in each.items()):
        if first.setdefault(key, place) != place:
            _warn(
                world,
                f"different shards of {key[0]} hold the same random numbers, so its units start "
                "as copies of each other. Seed each shard's rank differently before you "
                "initialize a model that is already sharded.",
            )
            return


def warn_of_empty_buffers(world: World, roots: Mapping[str, nn.Module], loaded: bool) -> None:
    """`to_empty` leaves no mark, so this goes by what uninitialized memory looks like.

    Zeros count only if the weights were `loaded`, which suggests that nothing was initialized.
    """
    mine = {
        name: (checksum(each), _is_junk(each, loaded))
        for name, each in _buffers(roots, saved=False).items()
    }
    ranks = world.gather(mine)
    shares = world.gather_data(mine)  # tensor-parallel ranks may each have another slice
    for name in mine:
        junk = any(each[name][1] for each in ranks if name in each)
        if junk or len({each.get(name) for each in shares}) > 1:
            _warn(
                world,
                f"the buffer {name} looks uninitialized. to_empty() discards the values of "
                "buffers, and no checkpoint or weights file has a non-persistent one. If the "
                "model was built on the meta device, compute this buffer again after to_empty().",
            )
            return


def _is_junk(buffer: Tensor, or_zeros: bool) -> bool:
    if not buffer.is_floating_point() or buffer.layout != torch.strided or not buffer.numel():
        return False
    size = buffer.float().abs()
    subnormal = (size > 0) & (size < torch.finfo(torch.float32).tiny)  # as an address is
    return bool((subnormal | size.isnan()).any()) or (or_zeros and not size.any())


def _buffers(roots: Mapping[str, nn.Module], saved: bool) -> dict[str, Tensor]:
    """The plain buffers that a state_dict has, or those that it lacks."""
    persistent = set(_modules.saved_buffers(roots))
    return {
        f"{place.path}/{name}": buffer
        for place in _modules.walk(roots)
        for name, buffer in place.module.named_buffers(recurse=False)
        if ((place.module, name) in persistent) == saved
        and not (is_sharded(buffer) or buffer.is_meta)
    }


def _warn(world: World, message: str) -> None:
    if world.rank == 0:
        warnings.warn(message, TreadleWarning, stacklevel=3)
