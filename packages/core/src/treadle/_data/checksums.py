"""Checksums by which a batch is recognised."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from treadle import arrays
from treadle._engine import nests


def checksum(batch: Any) -> int:
    """Of the arrays, numbers and text in a batch, whatever its containers; 0 without any."""
    return _sum(leaf for _, leaf in nests.leaves(batch))


def matches(batch: Any, saved: int) -> bool:
    """Whether a saved checksum is this batch's. The first release did not look into objects."""
    return saved == checksum(batch) or saved == _sum(_outside_objects(batch))


def _sum(leaves: Iterator[Any]) -> int:
    total = 0
    for leaf in leaves:
        for value in leaf if nests.is_flat(leaf) else (leaf,):
            if isinstance(value, int | float | str | bytes):
                total = zlib.crc32(repr(value).encode(), total)
            elif (
                arrays.is_array(value) and not (host := arrays.to_bits(value).array).dtype.hasobject
            ):
                total = zlib.crc32(host.tobytes(), total)
    return total


def _outside_objects(batch: Any) -> Iterator[Any]:
    if isinstance(batch, Mapping | tuple | list):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _outside_objects(item)
    else:
        yield batch
