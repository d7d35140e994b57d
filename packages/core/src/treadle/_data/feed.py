"""The position in the training data: its passes, cut into steps and epochs."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from types import GeneratorType
from typing import Any

from treadle import arrays
from treadle._data.reopening import Reopening, loads_at_once
from treadle._data.source import Source
from treadle._data.trail import END, checksum
from treadle._errors import ConfigError, logger, warn
from treadle._position import Position
from treadle._state.memory import Memory
from treadle._step.reports import context, switched

_FIX = "fix its __len__, or give the Trainer an epoch_length"
_resting: weakref.WeakKeyDictionary["Feed", Iterator[Any]] = weakref.WeakKeyDictionary()


class Feed:
    """Cuts passes over the data into steps and epochs."""

    def __init__(self, data: Any, epoch_length: int | None, at: Position, memory: Memory) -> None:
        if not (hasattr(data, "__iter__") or hasattr(data, "__getitem__")):
            raise ConfigError(f"data must be iterable, and a {type(data).__name__} is not")
        if epoch_length is not None and (type(epoch_length) is not int or epoch_length < 1):
            raise ConfigError(f"epoch_length is a number of batches, not {epoch_length!r}")
        self.data, self._epoch_length, self._at = data, epoch_length, at
        self._source, self._random = Source(data, at, memory), memory.random
        at.length = epoch_length
        self.begun = False  # whether before_epoch has been called for this epoch
        self.passes = 0  # passes finished
        self.taken = 0  # batches read from the open pass
        self.pending: list[Any] = []  # read, and not yet trained on
        self.reads_ahead = False  # since only a read shows where an epoch ends
        self._claimed = epoch_length  # the length that the data gives itself
        self._counted: tuple[int, int] | None = None  # a claim that proved wrong, and the count
        self._iterator: Iterator[Any] | None = None
        self._ahead: dict[str, Any] | None = None  # how things were before reading ahead
        self._saved: dict[str, Any] | None = None  # a loaded state, not yet acted on
        self._replay = True  # whether that may take a replay
        self._ran_out = self.failed = False  # after a failed read, the open pass may give no more
        self._read_rest: bool | None = None  # unless None, this step ends its epoch early
        self._said_length = False

    def measure(self, *, may_be_empty: bool = False) -> None:
        at = self._at
        if self._epoch_length is None and not (at.index and (self._saved or self._counted)):
            at.length = self._claimed = self._source.length()
            if self._counted and self._counted[0] == self._claimed:
                at.length = self._counted[1]
        if at.length == 0:
            at.length = None
            if not may_be_empty:
                raise self._empty()

    def begin_epoch(self) -> None:
        """The length may depend on the epoch, so the data is told of that first."""
        self.begun = True
        if self._epoch_length is None and self._iterator is None and not self.taken:
            if self._saved is not None:
                self._reopen(self._saved)
            self._source.begin(self.passes)
        self.measure()
        self._decide_on_reading_ahead()

    def _decide_on_reading_ahead(self) -> None:
        unsure = self._at.length is None or self._counted or self._source.estimates_length
        self.reads_ahead = self._epoch_length is None and bool(unsure)

    def take(self, count: int) -> list[Any]:
        """The next step's batches. They stay pending until `advance`."""
        if self._saved is not None:
            self._reopen(self._saved)
        pending, at = self.pending, self._at
        if self.reads_ahead:
            self._ahead = None
        elif count > 1 and at.length:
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
        if (at.length and at.index >= at.length) or self._read_rest is not None:
            self._end_epoch()

    def skip_rest(self, read: bool) -> None:
        self._read_rest = read

    def settle(self) -> None:
        """After a step that ended an epoch or, in data that is read ahead, may have."""
        at = self._at
        at.unsettled = False
        read_rest, self._read_rest = self._read_rest, None
        if self._epoch_length is not None:
            return
        if read_rest is not None:
            self._leave_pass(read_rest)
            return
        if at.length is not None and not at.index:
            self._run_out(at.length)
            return
        if self._iterator is not None:
            self._note_ahead()
            self._read()
        if self._ran_out:
            self._end_epoch()

    def end_with_the_others(self) -> None:
        """Other ranks have seen the end of the pass, which a failed read may have hidden here."""
        if self._at.index:
            self._close()
            self._source.end()
            self._end_epoch()

    def _leave_pass(self, read_rest: bool) -> None:
        source, iterator = self._source, self._iterator
        for _ in iterator if read_rest and iterator is not None else ():
            pass
        # Data that keeps its own place would go on after a resume, so it must do so now too.
        begins_anew = self._at.length and not source.declares and source.iterator is not self.data
        if iterator is not None and (read_rest or begins_anew):
            self._close()
            source.end()

    def _note_ahead(self) -> None:
        source = self._source
        state = source.state()
        # A replay has what it needs in the trail.
        self._ahead = {"data": state, "random": None if state is None else self._random.get()}

    def _run_out(self, length: int) -> None:
        """Run the iterator out, which lets it clean up just as a `for` loop would."""
        at, batch = self._at, END
        if self._iterator is None:
            return
        if self.taken < length:  # a quick resume began this pass in the middle of the epoch
            self._close()
            return
        try:
            if self.reads_ahead:
                self._note_ahead()
            batch = next(self._iterator, END)
        finally:
            taken = self.taken
            if batch is END:
                self._close()
        if batch is END:
            self._source.end()
            self._count(taken)
            return
        # The epoch had been taken for ended, and goes on.
        at.epoch, at.index, at.length, self.begun = at.epoch - 1, taken, taken + 1, True
        self.taken += 1
        self.pending.append(batch)
        self._count(taken + 1, more=True)

    def _count(self, count: int, *, more: bool = False) -> None:
        """A pass has given `count` batches, and perhaps has `more`."""
        claimed: Any = self._claimed
        if count == claimed and not self._counted:
            return
        found = f"the data ended after {count} batches, but its length is {claimed}"
        if more:
            found = f"the data has more batches than its length, {claimed}"
        # Ranks that have not been reading ahead cannot agree on where the epoch ends.
        exact = isinstance(self.data, Sequence) or context.world.size > 1
        if (exact and not self.reads_ahead) or count > 10 * claimed + 100:
            raise ConfigError(f"{found}: {_FIX}")
        if not (more or self.reads_ahead or self.pending):
            warn(
                f"{found}, so end-of-epoch work, such as evaluation, was skipped this once. Later "
                f"epochs end properly. To avoid this, {_FIX}."
            )
        elif abs(count - claimed) > max(claimed // 10, 2) and not self._said_length:
            self._said_length = True
            if context.world.rank == 0:
                why = "Schedules in epochs use that length until a whole pass has been counted"
                logger.warning("%s. %s. To avoid this, %s.", found, why, _FIX)
        self._counted, self.reads_ahead = (claimed, count), True

    def _read(self) -> None:
        """Add a batch to the pending ones, or close the pass."""
        batch = self._open() if self._iterator is None else next(self._iterator, END)
        if batch is not END:
            self.taken += 1
            self.pending.append(batch)
        else:
            self._end_pass()

    def _end_pass(self) -> None:
        at, count = self._at, self._at.index + len(self.pending)
        # Between epochs, this is a whole pass that a failure kept from being closed.
        sized = self._epoch_length is None and at.length is not None and count > 0
        if sized and count == self.taken:
            self._count(count)
        self._close()
        self._source.end()
        self._ran_out = sized or at.length is None

    def _open(self) -> Any:
        """Begin a pass, and return its first batch."""
        batch, iterator = self._source.open(self.passes)
        if batch is END:
            self._source.close()
            raise self._empty()
        self._iterator = iterator
        return batch

    def _close(self) -> None:
        self._iterator = self._ahead = None
        self._source.close()
        _resting.pop(self, None)
        self.passes, self.taken = self.passes + 1, 0

    def _end_epoch(self) -> None:
        self._at.epoch, self._at.index = self._at.epoch + 1, 0
        self.begun = self._ran_out = False

    def _empty(self) -> ConfigError:
        if self.passes:
            return ConfigError(
                "the data is exhausted: a second pass over it gave no batches, as happens with a "
                "generator. Pass a list, or an object whose __iter__ starts from the beginning."
            )
        dropped = getattr(self.data, "drop_last", False)
        fix = "; with drop_last, there must be a whole batch of examples" if dropped else ""
        return ConfigError(f"the data is empty: it has no batches{fix}")

    def state_dict(self) -> dict[str, Any]:
        state = self._state()
        count, replays = len(state["pending"]), state["data"] is None
        if replays and count <= state["taken"] and not _is_plain(state["pending"]):
            return state | {"pending": [], "again": count}  # no checkpoint could hold them
        return state

    def _state(self) -> dict[str, Any]:
        if self._saved is not None:
            return self._saved | {"begun": self.begun}
        at, source = self._at, self._source
        state: dict[str, Any] = {"epoch": at.epoch, "index": at.index, "stride": at.stride}
        state |= {"begun": self.begun, "passes": self.passes, "taken": self.taken}
        state |= {"length": at.length, "claimed": self._claimed, "counted": self._counted}
        state |= {"start": source.start if self.taken else None, "declared": source.declares}
        state |= {"trail": source.trail_state(self.taken), "ahead": None, "pending": []}
        if self._ahead is None:
            own = source.state() if self.passes or self.taken else None
            # Batches are pending here only after a step or a read was cut short.
            return state | {"data": own, "pending": list(self.pending)}
        following = checksum(self.pending[0]) if self.pending else None
        state["ahead"] = {"random": self._ahead["random"], "next": following}
        return state | {"data": self._ahead["data"], "taken": self.taken - len(self.pending)}

    def load_state_dict(self, state: Mapping[str, Any], *, replay: bool = True) -> None:
        saved, at, source = dict(state), self._at, self._source
        source.close()
        source.load(saved["data"] if loads_at_once(source, saved) else None)
        at.epoch, at.index, at.stride = saved["epoch"], saved["index"], saved["stride"]
        self.begun, self.passes, self.taken = saved["begun"], saved["passes"], saved["taken"]
        self._saved, self.pending, self._ran_out, self._replay = saved, [], False, replay
        self._iterator = self._ahead = None
        self._counted = saved.get("counted")
        if self._epoch_length is None and at.index:
            at.length = saved["length"]  # until the data is back in that epoch, and can be asked
        self.measure()

    def rest(self) -> None:
        """A run has ended, perhaps with a pass open.

        The garbage collector would take a loader's queues apart before its iterator, which would
        then wait seconds for each worker. Held from outside, the iterator goes in good order.
        """
        _resting.pop(self, None)
        iterator = self._source.iterator
        if iterator is not None and not isinstance(iterator, GeneratorType):
            _resting[self] = iterator

    def suspend(self) -> None:
        """Drop the open pass, whose workers may be dead. The next step opens it again."""
        if self._iterator is not None and self._source.iterator is not self.data:
            self.load_state_dict(self._state())

    def _reopen(self, saved: Mapping[str, Any]) -> None:
        """Act on a loaded state. It waits for the first step, which a finished job never takes."""
        source, at = self._source, self._at
        back, pending = Reopening(source, saved, self._replay), saved["pending"]
        with switched(context, report=None):
            if not self.taken:
                back.between_passes()
                if at.index:
                    self._has_changed(saved)
            elif not back.begin():
                self._claimed = saved.get("claimed", saved["length"])
                self.passes, self.taken = self.passes + (self._epoch_length is not None), 0
            elif self._has_changed(saved):
                back.abandon()
                pending = []
            else:
                self._iterator = back.finish()
        self._saved = None
        self._decide_on_reading_ahead()
        self.pending += [*back.batches, *pending]
        if self._iterator is not None and saved["ahead"]:
            self.taken += len(back.batches)
            if not back.batches and saved["ahead"]["next"] is None:
                self._end_pass()

    def _has_changed(self, saved: Mapping[str, Any]) -> bool:
        """Whether the saved place means nothing in this data. If so, the epoch begins again."""
        at, source = self._at, self._source
        then = saved.get("claimed", saved["length"])
        self._claimed = now = self._epoch_length or source.length()
        lost = saved["data"] is not None and saved.get("declared", True) and not source.declares
        if then == now and not lost:
            return False
        warn(
            f"the data has changed ({then} batches an epoch then, {now} now), so the resume is "
            "not exact: this epoch begins again"
        )
        at.index = at.stride = self.taken = 0
        self.measure()
        return True

    def unpickled(self) -> None:
        if self._saved is not None:
            self.load_state_dict(self._state(), replay=self._replay)

    def __getstate__(self) -> dict[str, Any]:
        if self._source.iterator is self.data:  # it is pickled at its position, with no way back
            return vars(self)
        return vars(self) | {"_iterator": None, "_saved": self._state(), "pending": []}


def _is_plain(batch: Any) -> bool:
    if type(batch) is dict or type(batch) is list or isinstance(batch, tuple):
        return all(map(_is_plain, batch.values() if type(batch) is dict else batch))
    return arrays.is_array(batch) or isinstance(batch, int | float | str | bytes | None)
