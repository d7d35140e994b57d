"""How a stream is shared among ranks, and values on their way from one rank to the others."""

import zlib
from collections.abc import Mapping
from typing import Any

from treadle import SerialIterator, World, arrays


def is_interleaved(data: Any) -> bool:
    """Whether rank r of n has the examples r, r + n and so on, as under a DistributedSampler."""
    return isinstance(data, SerialIterator) or hasattr(getattr(data, "sampler", 0), "num_replicas")


def checksum(batch: Any, total: int = 0) -> int:
    """By which ranks can tell that they have the same batch."""
    if isinstance(batch, str | bytes | int | float):
        return zlib.crc32(repr(batch).encode(), total)
    if isinstance(batch, Mapping | list | tuple):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            total = checksum(item, total)
        return total
    for _, array in arrays.fields(batch):
        host = arrays.to_bits(array).array
        total = checksum(host.tolist() if host.dtype.hasobject else host.tobytes(), total)
    return total


def gather(world: World, value: Any) -> list[Any]:
    """The value of each rank that reads batches of its own, with its arrays on the host."""
    sent = arrays.map_fields(arrays.to_bits, value)
    return [
        arrays.map_fields(_array, each, lambda x: isinstance(x, arrays.Bits))
        for each in world.gather_data(sent)
    ]


def _array(bits: arrays.Bits) -> Any:
    return arrays.from_bits(bits._replace(array=bits.array.copy()))
