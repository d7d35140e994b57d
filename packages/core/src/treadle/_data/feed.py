"""The position in the training data, and how to get back to it."""

import copy
import weakref
import zlib
from collections.abc import Iterator, Mapping
from types import GeneratorType
from typing import Any

from treadle import arrays
from treadle._engine.engines import engines
from treadle._errors import ConfigError, logger, warn
from treadle._position import Position
from treadle._state.memory import Memory
from treadle._state.values import copied
from treadle._step.reports import context, switched

_END = object()
_INEXACT = (
    "the resume is not exact: the data does not give the batches it gave before. It has "
    "changed, or has state that Treadle cannot see: give it state_dict and load_state_dict."
)
_resting: weakref.WeakKeyDictionary["Feed", Iterator[Any]] = weakref.WeakKeyDictionary()


class Feed:
    """Cuts passes over the data into steps and epochs."""

    def __init__(self, data: Any, epoch_length: int | None, at: Position, memory: Memory) -> None:
        if not (hasattr(data, "__iter__") or hasattr(data, "__getitem__")):
            raise ConfigError(f"data must be iterable, and a {type(data).__name__} is not")
        if epoch_length is not None and (type(epoch_length) is not int or epoch_length < 1):
            raise ConfigError(f"epoch_length is a number of batches, not {epoch_length!r}")
        self.data, self._epoch_length, self._at = data, epoch_length, at
        self._memory, self._random = memory, memory.random
        self._seekable = hasattr(data, "state_dict") and hasattr(data, "load_state_dict")
        at.length = epoch_length
        self.begun = False  # whether before_epoch has been called for this epoch
        self.passes = 0  # passes finished
        self.taken = 0  # batches read from the open pass
        self.pending: list[Any] = []  # read, and not yet trained on
        self._iterator: Iterator[Any] | None = None
        self._start: dict[str, Any] | None = None  # how to replay the open pass
        self._ahead: dict[str, Any] | None = None  # how things were before reading ahead
        self._saved: dict[str, Any] | None = None  # a loaded state, not yet acted on
        self._read_rest: bool | None = None  # unless None, this step ends its epoch early
        self._ran_out = self.failed = False  # after a failed read, the open pass may give no more

    def measure(self, *, may_be_empty: bool = False) -> None:
        if self._epoch_length is None:
            try:
                self._at.length = len(self.data)
            except (TypeError, NotImplementedError):  # as a DataLoader over a stream raises
                self._at.length = None
        if self._at.length == 0:
            self._at.length = None
            if not may_be_empty:
                raise self._empty()

    def take(self, count: int) -> list[Any]:
        """The next step's batches. They stay pending until `advance`."""
        if self._saved is not None:
            self._reopen(self._saved)
        pending, at = self.pending, self._at
        if at.length is None:
            self._ahead = None
        elif count > 1:
            count = min(count, at.length - at.index)
        while len(pending) < count and not self._ran_out:
            self._read()
        at.coming = len(pending)
        return pending

    def advance(self) -> None:
        at = self._at
        at.index += at.coming
        at.stride, at.coming, self.pending = at.coming, 0, []
        at.unsettled = at.length is None
        if at.index == at.length or self._read_rest is not None:
            self._end_epoch()

    def skip_rest(self, read: bool) -> None:
        self._read_rest = read

    def settle(self) -> None:
        """After a step that ended an epoch or, in data without a length, may have."""
        self._at.unsettled = False
        read_rest, self._read_rest = self._read_rest, None
        if self._epoch_length is not None:
            return
        iterator = self._iterator
        if read_rest is not None:
            for _ in iterator if read_rest and iterator is not None else ():
                pass
            # Data that keeps its own place would go on after a resume, so it must do so now too.
            begins_anew = self._at.length and not self._seekable and iterator is not self.data
            if iterator is not None and (read_rest or begins_anew):
                self._close()
                self._memory.data.end_pass()
            return
        if self._at.length is not None:
            # Running the iterator out lets it clean up, just as a `for` loop would.
            self._close()
            if iterator is not None and next(iterator, _END) is not _END:
                raise ConfigError(
                    f"the data has more batches than its length, {self._at.length}: mend its "
                    "__len__, or give the Trainer an epoch_length"
                )
            self._memory.data.end_pass()
            return
        if iterator is not None:
            self._ahead = {"random": self._random.get(), "data": self._data_state()}
            self._read()
        if self._ran_out:
            self._end_epoch()

    def end_with_the_others(self) -> None:
        """Other ranks have seen the end of the pass, which a failed read may have hidden here."""
        if self._at.index:
            self._close()
            self._memory.data.end_pass()
            self._end_epoch()

    def _read(self) -> None:
        """Add a batch to the pending ones, or close the pass."""
        batch = self._open() if self._iterator is None else next(self._iterator, _END)
        if batch is not _END:
            self.taken += 1
            self.pending.append(batch)
            return
        at = self._at
        # Between epochs, this is a whole pass that a failure kept from being closed.
        if self._epoch_length is None and at.length is not None and (at.index or self.pending):
            raise ConfigError(
                f"the data ended after {self.taken} batches, but its length is {at.length}"
            )
        self._close()
        self._memory.data.end_pass()
        self._ran_out = at.length is None

    def _open(self) -> Any:
        """Begin a pass, and return its first batch."""
        random, found = self._random.get(), self._memory.data
        found.read(True)
        changed = {} if self._seekable else copied(found.take())
        try:
            iterator = self._iterate()
            batch = next(iterator, _END)
            if batch is _END and self._seekable and self.passes:  # sought to the end of the last
                batch = next(iterator := self._iterate(), _END)
        except Exception:
            self._random.set(random)  # so that a resume opens the same pass
            raise
        if batch is _END:
            raise self._empty()
        self._iterator = iterator
        self._start = (
            None
            if self._seekable
            else {"random": random, "first": checksum(batch), "changed": changed}
        )
        return batch

    def _iterate(self) -> Iterator[Any]:
        for engine in engines().values():
            engine.begin_pass(self.data, self.passes, context.world)
        return iter(self.data)  # type: ignore[no-any-return]

    def _close(self) -> None:
        self._iterator = self._start = self._ahead = None
        _resting.pop(self, None)
        self.passes, self.taken = self.passes + 1, 0

    def _end_epoch(self) -> None:
        self._at.epoch, self._at.index = self._at.epoch + 1, 0
        self.begun = self._ran_out = False

    def _empty(self) -> ConfigError:
        if self.passes:
            return ConfigError(
                "the data is spent: it gave nothing on being iterated again, as a generator does. "
                "Pass a list, or an object whose __iter__ starts afresh."
            )
        dropped = getattr(self.data, "drop_last", False)
        fix = "; with drop_last, there must be a whole batch of examples" if dropped else ""
        return ConfigError(f"the data is empty: it has no batches{fix}")

    def _data_state(self) -> Any:
        # Asking a loader that has not begun for its state can make it begin.
        begun = self._seekable and (self.passes or self.taken)
        return copy.deepcopy(self.data.state_dict()) if begun else None

    def state_dict(self) -> dict[str, Any]:
        state = self._state()
        count, replays = len(state["pending"]), state["start"] is not None
        if replays and count <= state["taken"] and not _is_plain(state["pending"]):
            return state | {"pending": [], "again": count}  # no checkpoint could hold them
        return state

    def _state(self) -> dict[str, Any]:
        if self._saved is not None:
            return self._saved | {"begun": self.begun}
        at = self._at
        state: dict[str, Any] = {"epoch": at.epoch, "index": at.index, "stride": at.stride}
        state |= {"begun": self.begun, "passes": self.passes, "taken": self.taken}
        state |= {"length": at.length, "start": self._start, "ahead": None, "pending": []}
        if self._ahead is None:
            # Batches are pending here only after a step or a read was cut short.
            return state | {"data": self._data_state(), "pending": list(self.pending)}
        following = checksum(self.pending[0]) if self.pending else None
        state["ahead"] = {"random": self._ahead["random"], "next": following}
        return state | {"data": self._ahead["data"], "taken": self.taken - len(self.pending)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.measure()
        saved, at = dict(state), self._at
        if saved["data"] is not None and self._seekable:
            self.data.load_state_dict(saved["data"])
        same = (saved["length"], saved["start"] is None) == (at.length, self._seekable)
        if (saved["index"] or saved["taken"]) and not same:
            warn(
                f"the data has changed ({saved['length']} batches an epoch then, {self._at.length} "
                "now), so the resume is not exact: this epoch begins again"
            )
            if self._seekable:
                iter(self.data)  # uses up the position that was just loaded
            saved |= {"index": 0, "taken": 0, "stride": 0, "ahead": None, "pending": []}
            saved.pop("again", None)
        at.epoch, at.index, at.stride = saved["epoch"], saved["index"], saved["stride"]
        self.begun, self.passes, self.taken = saved["begun"], saved["passes"], saved["taken"]
        self._saved, self.pending, self._ran_out = saved, [], False
        self._iterator = self._start = self._ahead = None

    def rest(self) -> None:
        """A run has ended, perhaps with a pass open.

        The garbage collector would take a loader's queues apart before its iterator, which would
        then wait seconds for each worker. Held from outside, the iterator goes in good order.
        """
        _resting.pop(self, None)
        if self._iterator is not None and not isinstance(self._iterator, GeneratorType):
            _resting[self] = self._iterator

    def suspend(self) -> None:
        """Drop the open pass, whose workers may be dead. The next step opens it again."""
        if self._iterator is not None and self._iterator is not self.data:
            self.load_state_dict(self._state())

    def _reopen(self, saved: Mapping[str, Any]) -> None:
        """Act on a loaded state. It waits for the first step, which a finished job never takes."""
        with self._random.kept():
            for engine in engines().values():
                engine.resuming(self.data)
        if self.taken:
            found = self._memory.data
            found.read(True)
            now = {} if self._seekable else copied(found.take())
            with self._random.kept(), switched(context, report=None):
                self._iterator = self._iterate() if self._seekable else self._replay(saved)
                if ahead := saved["ahead"]:
                    self._random.set(ahead["random"])
                    if ahead["next"] is None:  # that read failed, so it is a new one
                        found.put(now)
                        now = {}
                    self._read()
                    if ahead["next"] not in (None, *map(checksum, self.pending)):
                        warn(_INEXACT)
                found.put(now)
        self.pending += saved["pending"]
        self._saved = None

    def _replay(self, saved: Mapping[str, Any]) -> Iterator[Any]:
        if context.world.rank == 0:
            logger.warning(
                "replaying %d batches to find the position in the data, which has no state_dict "
                "and load_state_dict to seek with",
                self.taken,
            )
        self._start = saved["start"]
        self._random.set(saved["start"]["random"])
        found, start = self._memory.data, saved["start"].get("changed")
        if start is not None:
            found.rewind(start)
        iterator = self._iterate()
        for number in range(self.taken):
            if (batch := next(iterator, _END)) is _END:
                raise ConfigError(
                    f"the data ended after {number} batches, and the run had reached {self.taken}"
                )
            if number == 0 and checksum(batch) != saved["start"]["first"]:
                warn(_INEXACT)
            if number >= self.taken - saved.get("again", 0):
                self.pending.append(batch)
        if self.pending:
            logger.warning(
                "a batch that was waiting at the stop could not be saved, and has been read again: "
                "that is exact unless the data draws from this process's global generators"
            )
        return iterator

    def unpickled(self) -> None:
        if self._saved is not None:
            self.load_state_dict(self._state())

    def __getstate__(self) -> dict[str, Any]:
        if self._iterator is self.data:  # it is pickled at its position, and has no way back
            return vars(self)
        return vars(self) | {"_iterator": None, "_saved": self._state(), "pending": []}


def _is_plain(batch: Any) -> bool:
    if type(batch) is dict or type(batch) is list or isinstance(batch, tuple):
        return all(map(_is_plain, batch.values() if type(batch) is dict else batch))
    return arrays.is_array(batch) or isinstance(batch, int | float | str | bytes | None)


def checksum(batch: Any, total: int = 0) -> int:
    """Of the arrays, numbers and text in a nest of tuples, lists and mappings; 0 without any."""
    if isinstance(batch, int | float | str | bytes):
        return zlib.crc32(repr(batch).encode(), total)
    if arrays.is_array(batch):
        host = arrays.to_bits(batch).array
        return total if host.dtype.hasobject else zlib.crc32(host.tobytes(), total)
    if isinstance(batch, Mapping | tuple | list):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            total = checksum(item, total)
    return total
