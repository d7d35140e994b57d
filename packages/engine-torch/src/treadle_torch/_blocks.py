"""Which elements of a sharded tensor a rank holds.

It is one block, unless the placement interleaves the ranks, as for a fused projection.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

Box = tuple[int, ...]


class Block(NamedTuple):
    offset: Box  # in the whole tensor
    shape: Box
    place: tuple[slice, ...]  # in the rank's local tensor


@functools.lru_cache(maxsize=4096)
def blocks(
    shape: Box, placements: tuple[Any, ...], sizes: Box, coordinate: Box
) -> tuple[Box, list[Block]]:
    """The shape of the local tensor at that place in a mesh of those `sizes`, and its blocks."""
    runs = [[range(length)] for length in shape]
    for placement, size, at in zip(placements, sizes, coordinate, strict=True):
        if not (placement.is_replicate() or placement.is_partial()):
            held, groups = runs[placement.dim], getattr(placement, "split_factor", 1)
            every = range(sum(map(len, held)))
            wanted = [_chunk(_chunk(every, groups, group), size, at) for group in range(groups)]
            runs[placement.dim] = _joined(x for part in wanted for x in _taken(held, part))
    axes = [list(zip(each, _places(each), strict=True)) for each in runs]
    found = [
        Block(
            tuple(run.start for run, _ in cell),
            tuple(len(run) for run, _ in cell),
            tuple(place for _, place in cell),
        )
        for cell in itertools.product(*axes)
    ]
    return tuple(sum(map(len, each)) for each in runs), found


def _chunk(whole: range, count: int, number: int) -> range:
    """As `torch.chunk` cuts it, with empty chunks at the end."""
    size = -(-len(whole) // count)
    return whole[size * number : size * (number + 1)]


def _places(runs: list[range]) -> list[slice]:
    ends = itertools.accumulate(map(len, runs), initial=0)
    return list(itertools.starmap(slice, itertools.pairwise(ends)))


def _taken(runs: list[range], part: range) -> Iterator[range]:
    """That part of the runs, laid end to end."""
    for run, place in zip(runs, _places(runs), strict=True):
        yield run[max(part.start - place.start, 0) : max(part.stop - place.start, 0)]


def _joined(runs: Iterator[range]) -> list[range]:
    found: list[range] = []
    for run in filter(None, runs):
        start = found.pop().start if found and found[-1].stop == run.start else run.start
        found.append(range(start, run.stop))
    return found or [range(0)]
