"""Ways to spread a model over ranks that would train wrongly here, refused by name."""

import gc
import sys
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle import ConfigError, World, arrays
from treadle_torch import _internals, _search
from treadle_torch._dtensors import is_sharded

_INSTEAD = "Shard the model with torch.distributed.fsdp.fully_shard, or with tensor parallelism."
_PIPELINING = "torch.distributed.pipelining"
_UNSUPPORTED = {
    "FullyShardedDataParallel": "the older FullyShardedDataParallel class",
    "ZeroRedundancyOptimizer": "ZeroRedundancyOptimizer",
    "ShardedTensor": "ShardedTensor",
    "_ContextParallel": "context parallelism",
}


def check_classes(values: Iterable[object]) -> None:
    """It goes by names, since importing these classes would take seconds."""
    for cls in {base for kind in set(map(type, values)) for base in kind.__mro__}:
        if cls.__module__.startswith(_PIPELINING):
            raise _pipeline()
        if cls.__module__.startswith("torch.") and cls.__name__ in _UNSUPPORTED:
            raise ConfigError(f"{_UNSUPPORTED[cls.__name__]} is not supported. {_INSTEAD}")


def check_modules(roots: Mapping[str, nn.Module]) -> None:
    modules = [module for root in roots.values() for module in nn.Module.modules(root)]
    held = {id(p): p for each in modules for p in nn.Module.parameters(each, recurse=False)}
    styles = [owner for each in modules for owner in _internals.hook_owners(each)]
    check_classes([*modules, *held.values(), *styles])
    wrappers = (nn.DataParallel, nn.parallel.DistributedDataParallel)
    for wrapper in (each for each in modules if isinstance(each, wrappers)):
        if any(map(is_sharded, wrapper.parameters())) or _internals.hides_shards(wrapper):
            raise ConfigError(
                f"{type(wrapper).__name__} around a sharded model is not supported. Remove the "
                "wrapper: the updater averages the gradients of the model's copies itself."
            )
    if _PIPELINING in sys.modules:  # a stage holds its module, and leaves no mark on it
        stages = (each for each in gc.get_objects() if _is_stage(type(each)))
        if any(id(p) in held for stage in stages for p in stage.submod.parameters()):
            raise _pipeline()


class ContextParallelCheck:
    """Ranks that split a sequence need the same batch, or attention would mix their examples."""

    def __init__(self) -> None:
        self._first: tuple[int | None, ...] | None = None
        self._passed = False

    def before_step(self, batch: Any) -> None:
        if self._first is None:  # now, since the step may cut the batch up in place
            self._first = tuple(
                _search.checksum(x) if isinstance(x, Tensor) else zlib.crc32(x.tobytes())
                for x in (x for _, x in arrays.fields(batch))
                if isinstance(x, Tensor | np.ndarray)
            )

    def after_step(self, world: World) -> None:
        if self._passed or not _internals.context_parallel_was_used():
            return
        if world.sharded or len(set(world.gather(self._first))) == world.size:
            raise ConfigError(
                "context parallelism (context_parallel) is not supported on a sharded model, or "
                f"when every rank reads different batches. {_INSTEAD}"
            )
        self._passed = True


def check_materialized(parameters: Mapping[str, Tensor]) -> None:
    if empty := [name for name, parameter in parameters.items() if parameter.is_meta]:
        raise ConfigError(
            f"{empty[0]} is still on the meta device, so it has no values. After sharding, call "
            "model.to_empty(device=...), and initialize its parameters and buffers."
        )


def check_sharded(world: World, joined: World, half: torch.dtype | None) -> None:
    if half == torch.float16:
        raise ConfigError('precision="fp16" is not supported on a sharded model: use "bf16"')
    if joined.size > 1 and type(world) is not type(joined):
        raise ConfigError(
            "a sharded model's ranks train together through torch.distributed, but this trainer "
            f"has another world, a {type(world).__name__}: do not set trainer.world, and remove "
            "the mpi plugin"
        )


def check_one_model(world: World, parameters: Mapping[str, Tensor]) -> None:
    """Averaging the gradients of different models would mix them up."""
    mine = {name: (tuple(p.shape), is_sharded(p)) for name, p in parameters.items()}
    first = world.broadcast(mine)
    odd = next((name for name in first | mine if first.get(name) != mine.get(name)), None)
    for rank, name in enumerate(world.gather(odd)):
        if name is not None:
            raise ConfigError(
                f"ranks 0 and {rank} hold different models: they differ in {name}. Pipeline "
                f"parallelism is not supported, so build the same model on every rank. {_INSTEAD}"
            )


def _is_stage(cls: Any) -> bool:
    bases = type.mro(cls) if cls is not type else ()
    return any(base.__name__ == "_PipelineStageBase" for base in bases)


def _pipeline() -> ConfigError:
    return ConfigError(f"pipeline parallelism ({_PIPELINING}) is not supported. {_INSTEAD}")
