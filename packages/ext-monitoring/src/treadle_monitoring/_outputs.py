"""Files of a model's outputs. Each is written a batch at a time."""

import csv
import io
import json
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from treadle import ConfigError, arrays

#: A batch's outputs by name. Each is an array or a list, with an item for each example.
Columns: TypeAlias = dict[str, Any]
_FORMULA = ("=", "+", "-", "@", "\t", "\r")
_RAGGED = "Write .jsonl, or pad every batch to one length."


def columns(outputs: Any, name: str = "output") -> Columns:
    """What `updater.predict` returned, on the host. A part of it is named "output/KEY"."""
    if arrays.is_array(outputs) and len(outputs.shape):
        host = arrays.to_host(outputs)
        if host.dtype.kind not in "biuf":
            return {name: _plain(host.tolist(), name)}
        return {name: host}
    if isinstance(outputs, list):
        return {name: _plain(outputs, name)}
    if not isinstance(outputs, Mapping | tuple):
        raise ConfigError(
            f"predict() must return a value for each example, and its {name} is {outputs!r:.60}. "
            "If that is the model's loss, define predict(batch) in a subclass of the updater."
        )
    keys = getattr(outputs, "_fields", range(len(outputs)))
    items = outputs.items() if isinstance(outputs, Mapping) else zip(keys, outputs, strict=True)
    parts = (columns(item, f"{name}/{key}") for key, item in items if item is not None)
    return {key: column for part in parts for key, column in part.items()}


def _plain(value: Any, name: str) -> Any:
    if arrays.is_array(value):
        value = arrays.to_host(value).tolist()
    if isinstance(value, list | tuple):
        return [_plain(item, name) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _plain(item, name) for key, item in value.items()}
    if not isinstance(value, str | int | float | None):
        raise ConfigError(
            f"{name} holds a {type(value).__name__}, which is neither a number nor text"
        )
    return value


def _rows(batches: Iterable[Columns]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        for row in zip(*batch.values(), strict=True):
            items = (x.tolist() if isinstance(x, np.ndarray | np.generic) else x for x in row)
            yield dict(zip(batch, items, strict=True))


def _write_jsonl(file: IO[bytes], batches: Iterable[Columns], _: Path) -> None:
    for row in _rows(batches):
        try:
            text = json.dumps(row, allow_nan=False)
        except ValueError:  # as in the log, NaN and the infinities are strings
            text = json.dumps(json.loads(json.dumps(row), parse_constant=str))
        file.write(f"{text}\n".encode())


def _write_csv(file: IO[bytes], batches: Iterable[Columns], _: Path) -> None:
    text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
    writer, header = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC), None
    try:
        for number, row in enumerate(_rows(batches), 1):
            cells = dict(cell for name, value in row.items() for cell in _cells(name, value))
            if header is None:
                writer.writerow(header := list(cells))
            if list(cells) != header:
                raise ConfigError(
                    f"example {number} has different columns ({len(cells)}) from the first "
                    f"({len(header)}), which a CSV file cannot hold. {_RAGGED}"
                )
            writer.writerow(cells.values())
    finally:
        text.detach()


def _cells(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _cells(f"{name}/{key}", item)
    else:  # a spreadsheet would run text that begins like a formula
        runs = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA)
        yield name, f"'{value}" if runs else value


def _write_npz(file: IO[bytes], batches: Iterable[Columns], folder: Path) -> None:
    """An array's header has its length and type, so the batches first wait on the disk."""
    with ExitStack() as stack:
        spools: dict[str, _Spool] = {}
        for batch in batches:
            for name, column in batch.items():
                if name not in spools:
                    spool = stack.enter_context(tempfile.TemporaryFile(dir=folder))
                    spools[name] = _Spool(name, spool)
                spools[name].add(column)
        with zipfile.ZipFile(file, "w") as archive:
            for name, each in spools.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    each.copy_to(member)


class _Spool:
    def __init__(self, name: str, file: IO[bytes]) -> None:
        self._name, self._file = name, file
        self._blocks = self._length = 0
        self._shape: tuple[int, ...] = ()
        self._dtype: Any = None

    def add(self, column: Any) -> None:
        try:
            block = np.asarray(column)
        except ValueError:
            block = np.empty(0, object)
        alike = not self._blocks or (block.dtype.kind == "U") == (self._dtype.kind == "U")
        if block.dtype.hasobject or not alike or (self._blocks and block.shape[1:] != self._shape):
            raise ConfigError(
                f"{self._name} differs in shape or type among the first "
                f"{self._length + len(column)} examples, so it is not one array. {_RAGGED}"
            )
        self._dtype = np.result_type(self._dtype, block.dtype) if self._blocks else block.dtype
        self._shape = block.shape[1:]
        self._blocks, self._length = self._blocks + 1, self._length + len(block)
        np.save(self._file, block, allow_pickle=False)

    def copy_to(self, member: IO[bytes]) -> None:
        header = np.lib.format.header_data_from_array_1_0(np.empty(0, self._dtype))
        np.lib.format.write_array_header_1_0(
            member, header | {"shape": (self._length, *self._shape)}
        )
        self._file.seek(0)
        for _ in range(self._blocks):
            member.write(np.lib.format.read_array(self._file).astype(self._dtype).tobytes())


#: By suffix. Each takes the file, the batches, and a folder for temporary files.
WRITERS: dict[str, Callable[[IO[bytes], Iterable[Columns], Path], None]] = {
    ".npz": _write_npz,
    ".csv": _write_csv,
    ".jsonl": _write_jsonl,
}
