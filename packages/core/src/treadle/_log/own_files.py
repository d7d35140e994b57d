"""Plugins' own files, which are appended to and cut back as the log is."""

import glob
import os
import shutil
import zlib
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any, TextIO

from treadle import files
from treadle._errors import ConfigError, TreadleError, warn
from treadle._log.file import LOG, RUN

_TAIL = 4096  # the bytes before a saved length by which a file is recognised


class OwnFiles:
    def __init__(self) -> None:
        #: Each file's length and checksum, as of the last save or the end of the last run.
        self.marks: dict[str, list[int]] = {}
        self._out: Path | None = None  # while a run has the folder
        self._writes = False
        self._open: dict[str, TextIO] = {}

    def begin(self, out: Path, source: Path | None, writes: bool) -> None:
        """Cut each file back to its mark. `source` is the folder that the run was in before."""
        self._out, self._writes = out, writes
        for name, mark in self.marks.items() if writes else ():
            path, old = _inside(out, name), _inside(source or out, name)
            moved = old.parent.glob(f"{glob.escape(old.stem)}.*{glob.escape(old.suffix)}")
            found = next(
                (each for each in (path, old, *moved) if _mark(each, mark[0]) == mark), None
            )
            if found != path:
                _make_way(path)
            if found is None:
                warn(f"{path} starts empty: what the saved run wrote to it is missing or edited")
            else:
                os.truncate(path if found == path else shutil.copyfile(found, path), mark[0])

    def get(self, name: str) -> TextIO:
        if self._out is None:
            raise TreadleError(f"log.file({name!r}) is for a run's hooks, from before_training on")
        if name not in self._open or self._open[name].closed:
            path = _inside(self._out, name)
            if self._writes and (key := PurePath(name).as_posix()) not in self.marks:
                _make_way(path)
                self.marks[key] = [0, 0]
            path = path if self._writes else Path(os.devnull)
            self._open[name] = path.open("a", buffering=1, encoding="utf-8", newline="")
        return self._open[name]

    def state_dict(self) -> dict[str, list[int]]:
        if self._out is not None and self._writes:
            for file in self._open.values():
                if not file.closed:
                    file.flush()
                    os.fsync(file.fileno())  # a checkpoint must never outlast what it follows
            self.marks = {name: _mark(self._out / name) for name in self.marks}
        return dict(self.marks)

    def close(self) -> None:
        with suppress(OSError):  # a full disk has failed a write already
            self.state_dict()
        while self._open:
            with suppress(OSError):
                self._open.popitem()[1].close()
        self._out = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"marks": self.state_dict(), "_out": None, "_open": {}}


def _inside(out: Path, name: str) -> Path:
    path = PurePath(name)
    if path.anchor or ".." in path.parts or str(path) in (".", LOG, RUN):
        raise ConfigError(
            f'a plugin\'s file has a name of its own inside out, such as "notes.txt", not {name!r}'
        )
    return out / path


def _make_way(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    files.move_aside([path], lambda path, n: path.with_name(f"{path.stem}.{n}{path.suffix}"))


def _mark(path: Path, length: int | None = None) -> list[int]:
    """The length and checksum of a file, or of its first `length` bytes."""
    if not path.is_file():
        return [0, 0] if length is None else []
    with path.open("rb") as file:
        end = file.seek(0, os.SEEK_END)
        end = end if length is None else min(end, length)
        return [end, zlib.crc32(file.read(end - file.seek(max(end - _TAIL, 0))))]
