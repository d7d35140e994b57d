"""The log on disk: `log.jsonl`, and `run.json`, which says whose it is."""

import bisect
import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from treadle import files
from treadle._errors import ConfigError, warn
from treadle._log import media

FORMAT = 1
LOG, RUN = "log.jsonl", "run.json"
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_dumps = json.JSONEncoder(allow_nan=False, default=str).encode


def _mapped(value: Any, leaf: Any) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(item, leaf) for key, item in value.items()}
    return [_mapped(item, leaf) for item in value] if isinstance(value, list) else leaf(value)


def _spelt(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def _unspelt(value: Any) -> Any:
    return _NOT_FINITE.get(value, value)


def encode(row: Mapping[str, Any]) -> bytes:
    try:
        return f"{_dumps(row)}\n".encode()
    except ValueError:
        return f"{_dumps(_mapped(row, _spelt))}\n".encode()


def _decode(line: bytes) -> dict[str, Any] | None:
    try:
        row = _mapped(json.loads(line), _unspelt)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) and isinstance(row.get("iteration"), int) else None


def read_log(path: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    """Read the rows of any run's log, each as a dict.

    NaN and infinities come back as floats. A last line that was cut short by a kill is skipped.

    Args:
        path: A run's folder, or a log file.

    Example:
        >>> _ = Path("log.jsonl").write_text('{"iteration": 1, "main/loss": 0.5}')
        >>> [row["main/loss"] for row in read_log("log.jsonl")]
        [0.5]
    """
    return rows_of(Path(path, LOG) if os.path.isdir(path) else Path(path), strict=True)


def rows_of(path: Path, strict: bool) -> Iterator[dict[str, Any]]:
    if not path.is_file():
        raise ConfigError(f"there is no log at {path}")
    with path.open("rb") as file:
        damaged = []
        for number, line in enumerate(file, 1):
            if (row := _decode(line)) is not None:
                yield row
            elif line.strip() and line.endswith(b"\n"):
                if strict:
                    raise ConfigError(f"{path}, line {number}: this is not a row of a log")
                damaged.append(number)
    if damaged:
        warn(f"{path} has damaged lines, from line {damaged[0]} on: skipped {len(damaged)}")


def count(path: Path) -> int:
    """The number of rows. One that looks as it was written is not parsed, which would be slow."""
    with path.open("rb") as file:
        return sum(
            (line.startswith(b'{"iteration": ') and line.endswith(b"}\n") and b"\0" not in line)
            or _decode(line) is not None
            for line in file
        )


def row_up_to(file: IO[bytes], iteration: int) -> dict[str, Any]:
    """The last row at or before `iteration`, or {}, found by bisection. `file` is left after it."""

    def next_iteration(offset: int) -> float:
        file.seek(max(offset - 1, 0))
        if offset:
            file.readline()
        rows = filter(None, map(_decode, file))
        return next((row["iteration"] for row in rows), math.inf)

    offsets = range(file.seek(0, os.SEEK_END))
    after = bisect.bisect_right(offsets, float(iteration), key=next_iteration)
    file.seek(max(after - 1, 0))
    return (_decode(file.readline()) or {}) if after else {}


def cut(path: Path, iteration: int, early: Mapping[str, Any]) -> int | None:
    """Drop what follows `iteration`, and return the iteration of the last row left.

    `early` is the start of the next row, whose attachments stay.
    """
    with path.open("a+b") as file:
        row, end = row_up_to(file, iteration), file.tell()
        for each in media.named_in(file, path).keys() - media.named_in([encode(early)], path):
            each.unlink(missing_ok=True)
        file.truncate(end)
        file.seek(max(end - 1, 0))
        if file.read(1) not in (b"", b"\n"):
            file.write(b"\n")
    return row.get("iteration")


def find(folder: Path, run: str) -> Path | None:
    """The log of that run in `folder`, also if it has been moved aside."""
    for path in [folder / RUN, *sorted(folder.glob("run.*.json"), reverse=True)]:
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            if json.loads(path.read_bytes())["run"] == run:
                return path.with_name(f"log{path.name.removeprefix('run')}l")
    return None


def settings_of(log: Path) -> dict[str, Any]:
    """Those that stand beside a log which `find` gave."""
    run = log.with_name(f"run{log.name.removeprefix('log').removesuffix('l')}")
    return dict(_mapped(json.loads(run.read_bytes()).get("settings", {}), _unspelt))


def replace(folder: Path, source: Path | None, iteration: int) -> None:
    """Move the folder's log aside, and put a copy of `source`, or nothing, in its place."""
    log, run = folder / LOG, folder / RUN

    def aside(path: Path, n: int) -> Path:
        if path in (log, run):
            return path.with_suffix(f".{n}{path.suffix}")
        return folder / f"{media.FOLDER}.{n}" / path.name

    with files.staged(log) as copy:
        if source is not None and source.exists():
            with source.open("rb") as rows:
                shutil.copyfileobj(rows, copy)
        if log.exists() and log.stat().st_size:
            files.move_aside([*_attachments(log), log, run], aside)
        for path, at in _attachments(source).items() if source else ():
            if at <= iteration and path.exists():
                with files.staged(folder / media.FOLDER / path.name) as file:
                    file.write(path.read_bytes())
        run.unlink(missing_ok=True)


def _attachments(log: Path) -> dict[Path, int]:
    with suppress(FileNotFoundError), log.open("rb") as lines:
        return media.named_in(lines, log)
    return {}


def describe(folder: Path, run: str, settings: Mapping[str, Any]) -> None:
    with files.staged(folder / RUN) as file:
        file.write(encode({"format": FORMAT, "run": run, "settings": settings}))
