"""The log as a sender reads it. See docs/formats.md."""

import functools
import json
import math
import re
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from treadle_tracking._job import Job

_POSITION = ("iteration", "epoch", "elapsed")
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_BATCH, _MAX_ELEMENTS = 1 << 16, 32  # bytes of the log; of a list that is sent as curves
_MEDIA = re.compile(r"media/[\w%-][\w%.-]*")
# What measures the machine comes out differently each time.
_TIME = re.compile(r"(^|[/_ -])(time|elapsed|seconds?|throughput|memory)($|[/_ -])", re.I)


class Mark(NamedTuple):
    """How far a tracked run has come."""

    iteration: int = -1
    #: A checksum of all rows up to there, if known.
    rows: int | None = None
    #: One of the config and the log's id at that time. It is None once the run has ended properly.
    config: int | None = None


@dataclass
class Row:
    iteration: int
    epoch: int
    elapsed: float
    checksum: int = 0  # of the log up to here
    numbers: dict[str, float] = field(default_factory=dict)
    histograms: dict[str, dict[str, Any]] = field(default_factory=dict)
    files: dict[str, Path] = field(default_factory=dict)


class Tail:
    """Reads a growing log from its start, a batch at a time."""

    def __init__(self, job: Job) -> None:
        self._folder, self._wants = job.folder, functools.cache(job.wants)
        self._repeats = functools.cache(lambda key: key != "epoch" and not _TIME.search(key))
        self._offset = self._checksum = 0

    def read(self) -> list[Row]:
        """[] if there is nothing new."""
        rows: list[Row] = []
        with (self._folder / "log.jsonl").open("rb") as file:
            start = file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n") or (rows and self._offset - start > _BATCH):
                    break
                self._offset += len(line)
                try:
                    values = json.loads(line)
                    rows.append(self._sorted(values, Row(*(values[key] for key in _POSITION))))
                except (ValueError, KeyError, TypeError):  # damaged, of which the core warns
                    continue
        return rows

    def _sorted(self, values: Mapping[str, Any], row: Row) -> Row:
        lasting = {key: value for key, value in values.items() if self._repeats(key)}
        if len(lasting) > 1:
            text = json.dumps(lasting, sort_keys=True)
            self._checksum = zlib.crc32(text.encode(), self._checksum)
        row.checksum = self._checksum
        for key, value in values.items():
            if key in _POSITION or not self._wants(key):
                continue
            if isinstance(value, dict) and _MEDIA.fullmatch(str(value.get("media"))):
                row.files[key] = self._folder / value["media"]
            elif isinstance(value, dict) and _is_histogram(value):
                row.histograms[key] = value
            else:
                row.numbers.update(_numbers(key, value))
        return row


def _is_histogram(value: Mapping[str, Any]) -> bool:
    counts, ends = value.get("histogram"), value.get("range")
    if not (isinstance(counts, list) and isinstance(ends, list) and counts and len(ends) == 2):
        return False
    return all(isinstance(each, int | float) for each in [*counts, *ends])


def _numbers(key: str, value: Any, nested: bool = False) -> Iterator[tuple[str, float]]:
    if isinstance(value, int | float):
        yield key, float(str(value)) if type(value) is int else float(value)  # 10**400 is inf
    elif isinstance(value, str) and value in _NOT_FINITE:
        yield key, _NOT_FINITE[value]
    elif isinstance(value, list | dict) and len(value) <= _MAX_ELEMENTS and not nested:
        for place, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _numbers(f"{key}/{place}", item, nested=True)


def fitted(name: str, changed: str, longest: int) -> str:
    """`name`, if it suits a tracker as it is. Else `changed`, made unique by a checksum."""
    if changed == name and len(name.encode()) <= longest:
        return name
    start = changed.encode()[: longest - 9].decode(errors="ignore")
    return f"{start}_{zlib.crc32(name.encode(errors='backslashreplace')):08x}"
