"""A run's folder as the commands read it: its id, its config and its checkpoints."""

import bisect
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from treadle import ConfigError
from treadle_checkpoint import _changes, _folder, _snapshot

LOG, RUN = "log.jsonl", "run.json"
_ROW = re.compile(rb'\{"iteration": ([0-9]+),')


@dataclass(frozen=True)
class Run:
    folder: Path
    id: str
    settings: dict[str, Any]

    @classmethod
    def at(cls, folder: Path) -> "Run":
        try:
            about = json.loads((folder / RUN).read_bytes())
            return cls(folder, about["run"], dict(about["settings"]))
        except (FileNotFoundError, NotADirectoryError):
            raise ConfigError(f"there is no run in {folder}: it has no {RUN}") from None
        except OSError as error:
            raise ConfigError(f"cannot read {folder / RUN}: {error.strerror}") from None
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise ConfigError(f"{folder / RUN} is damaged ({error!r})") from None

    def checkpoints(self) -> list[_folder.Entry]:
        """The newest first. A damaged one is among them, as it cannot say whose it is."""
        folder = self.folder / _folder.NAME
        found = _folder.named_by(folder) if folder.is_dir() else []
        return [e for e in found if _folder.manifest_of(e.path).get("run", self.id) == self.id]


def config_changes(one: Mapping[str, Any], other: Mapping[str, Any]) -> Iterator[list[str]]:
    """Each key that differs, with its two values. The folder is no difference."""
    a, b = (dict(_changes.flat(_snapshot.as_json(each))) for each in (one, other))
    for key in a | b:
        values = [json.dumps(x[key], ensure_ascii=False) if key in x else "not set" for x in (a, b)]
        if values[0] != values[1] and key != "out":
            yield [key, *values]


def time_prefixes(*configs: Mapping[str, Any]) -> tuple[str, ...]:
    """The beginnings of the keys that `timing` writes, if it was given a prefix."""
    tables = (each for config in configs for each in config.get("plugins", {}).items())
    timers = (table for name, table in tables if table and table.get("use", name) == "timing")
    return tuple(f"{table['prefix'].rstrip('/')}/" for table in timers if table.get("prefix"))


def offset_after(log: IO[bytes], iteration: int) -> int:
    """Where the first row after `iteration` begins, found by bisection. `log` is left there."""

    def next_row(offset: int) -> tuple[float, int]:
        log.seek(max(offset - 1, 0))
        if offset:
            log.readline()
        rows = ((int(m[1]), log.tell() - len(line)) for line in log if (m := _ROW.match(line)))
        return next(rows, (math.inf, size))

    size = log.seek(0, os.SEEK_END)
    found = bisect.bisect_right(range(size), float(iteration), key=lambda at: next_row(at)[0])
    return log.seek(next_row(found)[1])


def rows_after(folder: Path, iteration: int) -> Iterator[dict[str, Any]]:
    """As they are written, with NaN as text. A line that is damaged or half written is skipped."""
    with (folder / LOG).open("rb") as log:
        offset_after(log, iteration)
        for line in filter(_ROW.match, log):
            with suppress(ValueError):
                yield json.loads(line)
