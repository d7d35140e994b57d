"""The record in the store: what the mirror holds, and which process may change it.

Each version is a new object, `mirror/NUMBER.json`, and the highest counts. Only one process can
create a number, so a writer finds out when another has taken over, on every kind of store.
"""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from obstore.exceptions import AlreadyExistsError

from treadle import ConfigError, TreadleError
from treadle_mirror import _out
from treadle_mirror._out import Saved
from treadle_mirror._store import Store

_FORMAT = 1


class Lost(TreadleError):
    """This process may no longer write to the mirror."""


@dataclass
class Record:
    writer: str = ""
    run: str | None = None
    #: Checksums of the parts of the config that tell one run from another.
    config: dict[str, int] = field(default_factory=dict)
    #: `_out.starts` of the folder that last uploaded a checkpoint, with the uploader last.
    starts: list[str] = field(default_factory=list)
    rewinds: dict[str, int] = field(default_factory=dict)
    #: Whether the run has a checkpoint, here or not: then it must never start afresh.
    begun: bool = False
    checkpoints: dict[str, Saved] = field(default_factory=dict)
    #: The other files' CRC-32s, or None for one that is being replaced.
    files: dict[str, int | None] = field(default_factory=dict)
    #: Objects that count for nothing: each is to be moved to the name given, or else deleted.
    loose: dict[str, str | None] = field(default_factory=dict)
    set_aside: int = 0

    def newest_first(self) -> list[Saved]:
        return sorted(self.checkpoints.values(), key=lambda each: -each.iteration)


class Ledger:
    """`record` is changed in memory, and then committed before the store is made to match it."""

    def __init__(self, store: Store) -> None:
        self.store, self.id, self.closed = store, _out.new_id(), False
        self._committed = b""
        self._number, self.record = self._newest()
        self._aside = self.record.set_aside + 1
        if not self._number and (_out.LOG in store.names() or store.names(_out.CHECKPOINTS)):
            raise ConfigError(
                f"{store.url} holds a run, but no record of it under mirror/. To resume that "
                "run, copy it into out. Either way, give the mirror an empty url."
            )

    def check(self) -> list[int]:
        """Raise unless this process may write. Returns the numbers of the records."""
        numbers = self._numbers()
        newest = max(numbers, default=0)
        if newest < self._number:
            raise OSError("the records under mirror/ are gone")
        if self.closed or (newest > self._number and self._read(newest).writer != self.id):
            raise Lost(f"another process is using the mirror at {self.store.url}")
        self._number = newest  # a write of ours can succeed without our hearing of it
        return numbers

    def commit(self) -> None:
        self.record.writer = self.id
        content = json.dumps({"format": _FORMAT, **asdict(self.record)}).encode()
        if content == self._committed:
            return
        self._committed, older = b"", self.check()
        try:
            self.store.create(_name(self._number + 1), content)
        except AlreadyExistsError:
            older = self.check()
            self.store.create(_name(self._number + 1), content)
        self._number, self._committed = self._number + 1, content
        for number in older:
            self.store.delete(_name(number))

    def tidy(self) -> None:
        """Commit, and then move or delete the loose objects."""
        self.commit()
        for name, to in list(self.record.loose.items()):
            self.check()
            if to:
                self.store.move(name, to)
            else:
                self.store.delete(name)
            del self.record.loose[name]

    def drop(self, checkpoints: Iterable[Saved], files: Iterable[str] = (), *, keep: bool) -> None:
        """Take them off the record, to be set aside if `keep`, and else deleted."""
        record, names = self.record, list(files)
        for name in names:
            del record.files[name]
        for saved in list(checkpoints):
            names += reversed(record.checkpoints.pop(saved.name).files)
        for name in names:
            record.loose[name] = f"set-aside-{self._aside}/{name}" if keep else None
        if names and keep:
            record.set_aside = self._aside

    def clear(self) -> None:
        """Set the whole run aside."""
        old = self.record
        self.drop(old.checkpoints.values(), old.files, keep=True)
        self.record = Record(loose=old.loose, set_aside=old.set_aside)

    def _newest(self) -> tuple[int, Record]:
        for _ in range(10):
            number = max(self._numbers(), default=0)
            with suppress(FileNotFoundError):  # a live writer has replaced it since
                return number, self._read(number) if number else Record()
        raise Lost(f"another process is using the mirror at {self.store.url}")

    def _numbers(self) -> list[int]:
        found = (re.fullmatch(r"mirror/(\d+)\.json", name) for name in self.store.names("mirror"))
        return [int(match[1]) for match in found if match]

    def _read(self, number: int) -> Record:
        content = self.store.read(_name(number))
        try:
            fields = json.loads(content)
            if fields.pop("format") != _FORMAT:
                raise ValueError("a newer Treadle wrote it")
            record = Record(**fields)
            record.checkpoints = {k: Saved(**v) for k, v in fields["checkpoints"].items()}
            names = [name for saved in record.checkpoints.values() for name in saved.files]
            if not all(map(_out.ALLOWED.fullmatch, [*names, *record.files, *record.loose])):
                raise ValueError("it names a file that is no part of a run")
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ConfigError(
                f"cannot read {self.store.url}/{_name(number)} ({error}). To resume that run, "
                "copy it into out, and give the mirror an empty url."
            ) from None
        return record


def _name(number: int) -> str:
    return f"mirror/{number:08d}.json"
