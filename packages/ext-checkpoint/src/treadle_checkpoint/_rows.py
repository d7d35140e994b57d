"""Comparing the rows of two logs."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from heapq import merge
from itertools import groupby
from typing import Any, NamedTuple

Row = Mapping[str, Any]
POSITION = ("iteration", "epoch", "elapsed")
_TIME = re.compile(
    r"(^|/)time/|(^|[/_ -])(elapsed|time|seconds?|secs?|ms|throughput|memory_[mg]i?b)$", re.I
)
_SCORE = re.compile("loss|error|accuracy", re.I)


class Parting(NamedTuple):
    """Where two logs differ."""

    iteration: int
    key: str
    values: tuple[str, str]


def is_time(key: str) -> bool:
    """Whether the key's name says that it measures the machine, and not the model."""
    return bool(_TIME.search(key)) and not _SCORE.search(key)


def paired(one: Iterable[Row], other: Iterable[Row]) -> Iterator[tuple[int, Row, Row]]:
    """Each iteration's two rows, with {} for a missing one. Neither log is held in memory."""
    sides = [((row["iteration"], 0, row) for row in one), ((r["iteration"], 1, r) for r in other)]
    for iteration, group in groupby(merge(*sides, key=lambda x: x[0]), key=lambda x: x[0]):
        rows = {side: row for _, side, row in group}
        yield iteration, rows.get(0, {}), rows.get(1, {})


def partings(iteration: int, one: Row, other: Row, keys: Iterable[str]) -> Iterator[Parting]:
    """Those of `keys` that differ between two rows. NaN equals NaN."""
    for key in keys:
        a, b = (json.dumps(r[key], sort_keys=True) if key in r else "absent" for r in (one, other))
        if a != b:
            yield Parting(iteration, key, (a[:80], b[:80]))
