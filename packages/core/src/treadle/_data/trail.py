"""What a replay needs of a pass besides its start: its random draws, and its last batches."""

import functools
import random
import zlib
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from treadle import arrays
from treadle._engine import nests
from treadle._engine.engines import Engine, engines
from treadle._position import Position
from treadle._state.generators import source_of
from treadle._state.memory import Memory

END = object()
MAX_DRAWS = 1024  # generator states that are kept of one pass; PyTorch's takes 5 kB
_LOOK = 64  # reads between two looks at the generators that nobody has used so far
_SAMPLED = 4096  # elements of each array by which the last batches are told from others


class Trail:
    """Reads a pass, and notes how to read the same one again.

    A replay runs no model. So where the data draws from a generator that something else has drawn
    from since, the generator's state before that read is kept.
    """

    def __init__(self, memory: Memory, at: Position) -> None:
        self._memory, self._at = memory, at
        self._reads = 0  # in all passes
        self._sample: tuple[Any, int, int] | None = None  # a batch, its checksum and its iteration
        self._altered = False  # whether batches are changed in place after they are read
        self.forget()

    def forget(self) -> None:
        self.begin(iter(()), planned=False)

    def begin(self, batches: Iterator[Any], *, planned: bool) -> None:
        """In a `planned` pass no draw decides a later batch, so only the last draws are kept."""
        self.batches, self._planned, self._number = batches, planned, 0
        self._draws: deque[tuple[int, str, Any]] = deque()
        self._dropped = False
        self._drawn: dict[str, int] = {}  # the last read that drew from each generator
        self._busy: set[str] = set()  # the generators that are looked at around every read
        self._left: dict[str, Any] = {}  # each one as a replay would have it by now
        self._last: deque[tuple[int, Any, int | None]] = deque(maxlen=2)

    def __iter__(self) -> "Trail":
        return self

    def __next__(self) -> Any:
        number = self._number
        if number < 3 or not (self._planned or number % _LOOK):
            batch = self._watched(self._generators)
        else:
            batch = self._watched(self._busy) if self._busy else next(self.batches)
        self._number, self._reads = number + 1, (reads := self._reads) + 1
        # A checksum at every step costs too much. It waits for a save, unless samples show that
        # the batch would be another by then.
        total = None
        if self._sample or self._altered or reads < 8 or not reads % 128:
            total = self._summed(batch, reads < 8 or not reads % 128)
        self._last.append((number, batch, total))
        return batch

    def _watched(self, names: Collection[str]) -> Any:
        number, planned, busy = self._number, self._planned, self._busy
        if planned and not number:
            return next(self.batches)
        before = [(name, *self._generators[name]) for name in names]
        states = [source.get_random_state(generator) for _, source, generator in before]
        batch = next(self.batches)
        for (name, source, generator), state in zip(before, states, strict=True):
            old, new = _mark(state), _mark(source.get_random_state(generator))
            moved = old != self._left.setdefault(name, old)
            if old != new or (moved and not planned):
                busy.add(name)
            if old != new:
                self._drawn[name], self._left[name] = number, new
                if moved or planned:
                    self._keep(number, name, state)
        return batch

    def _keep(self, number: int, name: str, state: Any) -> None:
        if type(state) is tuple:  # Python's, whose 625 numbers a checkpoint would write as text
            state = (state[0], np.array(state[1], np.uint32), state[2])
        draws = self._draws
        draws.append((number, name, state))
        while len(draws) > MAX_DRAWS or (self._planned and draws[0][0] < number - 1):
            draws.popleft()
            self._dropped = not self._planned

    def _summed(self, batch: Any, sample: bool) -> int | None:
        if self._sample and self._sample[2] < self._at.iteration:
            self._check_sample()
        total = checksum(batch, most=_SAMPLED) if sample or self._altered else None
        if total is not None and not (self._sample or self._altered):
            self._sample = (batch, total, self._at.iteration)
        return total

    def _check_sample(self) -> None:
        if self._sample:
            self._altered |= checksum(self._sample[0], most=_SAMPLED) != self._sample[1]
            self._sample = None if self._sample[2] < self._at.iteration else self._sample

    def state_dict(self) -> dict[str, Any]:
        self._check_sample()
        last = [
            (number, checksum(batch, most=_SAMPLED) if total is None else total)
            for number, batch, total in self._last
            if total is not None or not self._altered
        ]
        state = {"draws": list(self._draws), "dropped": self._dropped, "drawn": dict(self._drawn)}
        return state | {"busy": sorted(self._busy), "altered": self._altered, "last": last}

    def replay(self, saved: Mapping[str, Any], count: int) -> Iterator[tuple[Any, bool]]:
        """Up to `count` batches, each with False if it is known to be another than it was."""
        draws, last = deque(saved.get("draws", ())), dict(saved.get("last", ()))
        self._take_up(saved)
        for number in range(count):
            known = set()
            while draws and draws[0][0] == number:
                _, name, state = draws.popleft()
                if name in self._generators:
                    self._put(name, state)
                    known.add(name)
            # A planned pass's rare draws go unnoticed, and then its batch cannot be had again.
            unsure = self._planned and number in last
            busy, self._busy = self._busy, set(self._generators) if unsure else self._busy
            if (batch := next(self, END)) is END:
                return
            self._busy = busy
            drew = {name for name, read in self._drawn.items() if read == number}
            checked = number in last and not (unsure and drew - known)
            yield batch, not checked or checksum(batch, most=_SAMPLED) == last[number]
        self._reads, self._sample = 0, None  # no step has seen these

    def go_on(self, saved: Mapping[str, Any], count: int) -> None:
        """The data's own state has put it after `count` batches."""
        self._take_up(saved)
        self._number = count
        self._draws.extend(draw for draw in saved.get("draws", ()) if draw[0] < count)
        self._drawn |= saved.get("drawn", {})
        self._left = dict.fromkeys(self._busy)  # how a replay would have them is not known

    def _take_up(self, saved: Mapping[str, Any]) -> None:
        self._dropped = saved.get("dropped", False)
        self._altered |= saved.get("altered", False)
        self._busy = self._generators.keys() & saved.get("busy", ())

    def _put(self, name: str, state: Any) -> None:
        if type(state) is tuple:
            state = (state[0], tuple(state[1].tolist()), state[2])
        source, generator = self._generators[name]
        source.set_random_state(state, generator)

    @functools.cached_property
    def _generators(self) -> dict[str, tuple[Engine, Any]]:
        """One by one, as each that is looked at costs microseconds."""
        shared: Any = {"python": random.getstate, "numpy": np.random.get_state}
        held = {name: get.__self__ for name, get in shared.items()}
        found: dict[str, Any] = {name: (engine, None) for name, engine in engines().items()}
        found |= {
            k: (source_of(g), g) for k, g in (held | self._memory.data.search.generators).items()
        }
        return {k: (s, g) for k, (s, g) in found.items() if s.get_random_state(g) is not None}

    def __getstate__(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name != "_generators"}
        return own | {"_sample": None}


def _mark(state: Any) -> Any:
    """A generator's state as something that `==` can compare."""
    if type(state) is dict:
        return [_mark(each) for each in state.values()]
    return np.asarray(state).tobytes() if hasattr(state, "shape") else state


def checksum(batch: Any, total: int = 0, most: int | None = None) -> int:
    """Of the arrays, numbers and text in a batch; 0 without any. `most` thins out large arrays."""
    if isinstance(batch, int | float | str | bytes):
        return zlib.crc32(repr(batch).encode(), total)
    if arrays.is_array(batch):
        host = arrays.to_bits(batch).array
        if most and host.size > most:
            host = host.reshape(-1)[:: host.size // most | 1]
        return total if host.dtype.hasobject else zlib.crc32(host.tobytes(), total)
    if most and not isinstance(batch, Mapping | tuple | list):  # the first release's sums skip it
        batch = [leaf for _, leaf in nests.leaves(batch) if leaf is not batch]
    if isinstance(batch, Mapping | tuple | list):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            total = checksum(item, total, most)
    return total
