"""Arrays whose devices belong to several processes, so that none of them has all the parts."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec
from numpy.typing import NDArray

Box = tuple[int, ...]


def is_global(value: Any) -> bool:
    array = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return array and not value.sharding.is_fully_addressable


def gathered(value: jax.Array) -> NDArray[Any]:
    """The whole array on the host. Unless it is replicated, all processes must ask."""
    if not is_global(value) or value.is_fully_replicated:
        return np.asarray(value)
    return np.asarray(multihost_utils.process_allgather(value, tiled=True))


def layout(value: Any) -> dict[str, Any]:
    sharding = value.sharding
    if not isinstance(sharding, NamedSharding):
        return {"mesh": [], "placements": []}
    axes = [list(each) if isinstance(each, tuple) else each for each in sharding.spec]
    return {"mesh": list(map(list, sharding.mesh.shape.items())), "placements": axes}


def parts(value: Any) -> list[tuple[Box, Any]]:
    shards = value.addressable_shards
    return list({tuple(at.start or 0 for at in each.index): each.data for each in shards}.items())


def sharding_for(template: Any, wanted: Mapping[str, Any] | None) -> Any:
    """The template's or, on its mesh, the one that `layout` described; replicated if it cannot."""
    if wanted is None:
        return template.sharding
    axes = wanted["placements"] if wanted["mesh"] == layout(template)["mesh"] else ()
    spec = PartitionSpec(*(tuple(each) if isinstance(each, list) else each for each in axes))  # type: ignore[no-untyped-call]
    return NamedSharding(template.sharding.mesh, spec)


def assembled(read: Callable[[Box, Box], NDArray[Any]], shape: Box, sharding: Any) -> jax.Array:
    """`read` gives the part at an offset, of a shape. Devices with the same part share a read."""
    found: dict[tuple[Box, Box], NDArray[Any]] = {}

    def part(index: Any) -> NDArray[Any]:
        ranges = [range(size)[at] for size, at in zip(shape, index, strict=True)]
        box = tuple(each.start for each in ranges), tuple(map(len, ranges))
        if box in found:  # on the CPU a device adopts the memory, and a step overwrites it
            return found[box].copy()
        return found.setdefault(box, read(*box))

    return jax.make_array_from_callback(shape, sharding, part)


def spread(array: NDArray[Any], sharding: Any) -> jax.Array:
    """A host array on these devices. Unlike `device_put`, it asks the other processes nothing."""

    def read(offset: Box, shape: Box) -> NDArray[Any]:
        box = (slice(at, at + size) for at, size in zip(offset, shape, strict=True))
        return np.array(array[tuple(box)])

    return assembled(read, array.shape, sharding)
