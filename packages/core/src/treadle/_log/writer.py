"""The open log file, which is put back if something replaces or deletes it during the run."""

import os
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path

from treadle import files
from treadle._errors import TreadleError, warn
from treadle._log import file as disk
from treadle.files._lock import NAME as LOCK


class Writer:
    def __init__(self, folder: Path, run: str) -> None:
        self._folder, self._run = folder.absolute(), run  # the run may change its directory
        self._path, self._held = self._folder / disk.LOG, ExitStack()
        self.settings = disk.settings_of(self._path)
        self._open()

    def _open(self) -> None:
        self._file = self._path.open("a+b", buffering=0)
        self._size = self._file.seek(0, os.SEEK_END)

    def append(self, line: bytes) -> None:
        try:
            while line:
                written = self._file.write(line)
                line, self._size = line[written:], self._size + written
        except OSError as error:
            raise TreadleError(f"cannot write {self._path}: {error.strerror}") from error

    def check(self) -> None:
        """Editors and sync tools rename a copy into place, and rows would go to the old file."""
        try:
            ours, there = os.fstat(self._file.fileno()), None
            with suppress(FileNotFoundError):
                there = self._path.stat()
            if there is None or not os.path.samestat(ours, there):
                self._put_back("deleted" if there is None else "replaced")
            elif ours.st_size != self._size:
                self._file.seek(max(ours.st_size - 1, 0))
                self._size = ours.st_size
                if self._file.read(1) not in (b"", b"\n"):
                    self.append(b"\n")
                warn(f"{self._path} was changed by another program, so it may lack rows")
            if not (self._folder / disk.RUN).exists():  # without it, a resume finds no log
                disk.describe(self._folder, self._run, self.settings)
        except OSError as error:
            raise TreadleError(f"cannot write {self._path}: {error.strerror}") from error

    def _put_back(self, how: str) -> None:
        folder, path, kept = self._folder, self._path, ""
        if (folder / disk.RUN).exists() and disk.find(folder, self._run) != path:
            raise TreadleError(f"another run has taken over {folder}, so this one cannot continue")
        if not (folder / LOCK).exists():  # the whole folder went, and the lock with it
            self._held.enter_context(files.locked(folder))
        with open(self._file.fileno(), "rb", closefd=False) as rows, files.staged(path) as copy:
            if path.exists():
                rows.seek(0)
                with path.open("rb") as other:
                    edited = any(line != rows.read(len(line)) for line in other)
                if edited:
                    aside = files.move_aside([path], lambda p, n: Path(f"{p}.set-aside-{n}"))
                    kept = f". The other file is now {aside[0].name}"
            rows.seek(0)
            shutil.copyfileobj(rows, copy)
        self._file.close()
        self._open()
        warn(f"{path} was {how} during the run, and has been restored{kept}")

    def close(self) -> None:
        with self._held:
            self._file.close()
