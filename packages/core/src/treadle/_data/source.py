"""The training data as something whose passes are opened, and whose state is saved."""

import copy
import functools
import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from treadle._data import libraries
from treadle._data.trail import END, Trail, checksum
from treadle._engine.engines import engines
from treadle._position import Position
from treadle._state import kinds
from treadle._state.generators import Generators, sources
from treadle._state.memory import Memory
from treadle._state.search import Search
from treadle._state.values import copied, digest
from treadle._step.reports import context

_PROTOCOLS = (("state_dict", "load_state_dict"), ("get_state", "set_state"))


class Source:
    """Opens one pass at a time, and notes how things stood before it."""

    def __init__(self, data: Any, at: Position, memory: Memory) -> None:
        self.data, self.memory = data, memory
        self.plain = type(data) in (list, tuple, range, np.ndarray)  # reading it changes nothing
        self._protocol = next((p for p in _PROTOCOLS if all(hasattr(data, n) for n in p)), None)
        self.declares = self._protocol is not None
        self.trail = Trail(memory, at)
        self.iterator: Any = None  # the data's own, of the open pass
        self.start: dict[str, Any] | None = None  # how to open that pass again
        self.restored = False  # no pass has been opened since a state was loaded
        self.rewound: dict[str, Any] = {}  # the generators that the data's own state has set
        self.was_moved = False  # by loading a state, at any time
        self._loaded: Any = None
        self._measured = False

    @functools.cached_property
    def parts(self) -> list[Any]:
        """The data and the objects in it, innermost first."""
        return [] if self.plain else _objects(self.memory.data.search)

    @functools.cached_property
    def traits(self) -> dict[int, frozenset[str]]:
        """Those of each framework's loader among the parts, by id."""
        found = ((x, e._loader_traits(x)) for x in self.iterables for e in engines().values())
        return {id(part): frozenset(traits) for part, traits in found if traits is not None}

    @functools.cached_property
    def iterables(self) -> list[Any]:
        inner = [x for x in self.parts if x is not self.data and hasattr(type(x), "__iter__")]
        return [*inner, self.data]

    @functools.cached_property
    def told(self) -> list[Any]:
        """Innermost first, so that a wrapper that passes on another number has the last word."""
        return list(filter(_takes_epoch, self.parts))

    @functools.cached_property
    def may_replay(self) -> bool:
        """Whether the data has no state, or one that may prove to be incomplete."""
        streams = any(map(kinds.is_hugging_face_stream, self.parts))
        return not self.declares or streams or self._has("stateful")

    @functools.cached_property
    def estimates_length(self) -> bool:
        return self._has("estimated") or any(map(libraries.estimates_length, self.parts))

    def _has(self, trait: str) -> bool:
        return any(trait in traits for traits in self.traits.values())

    def is_(self, trait: str) -> bool:
        return trait in self.traits.get(id(self.data), ())

    def length(self) -> int | None:
        first, self._measured = not self._measured, True
        if first and not self.plain:
            with suppress(Exception):
                if length := len(self.data):
                    return length
            # Plugins want the length before any pass begins, and some data has none until then.
            (search := Search((), data=True)).add({"data": self.data})
            search.finish()
            with Generators().kept():
                for part in filter(_takes_epoch, _objects(search)):
                    if hasattr(part, "__len__"):
                        part.set_epoch(0)
        try:
            return len(self.data)
        except (TypeError, NotImplementedError):  # as a DataLoader over a stream raises
            return None

    def begin(self, number: int) -> None:
        """Note how things stand before pass `number`, and tell the data of it."""
        start: dict[str, Any] = {}
        if not self.plain:
            start["random"] = self.memory.random.get()
            self.memory.data.read(True)
            if self.may_replay or self.told:
                start["changed"] = copied(self.memory.data.take())
            if self.may_replay and self.declares and number:
                start["own"] = self.state()
        self.tell(number)
        self.start = start

    def tell(self, number: int) -> None:
        for part in self.told:
            part.set_epoch(number)
        for engine in engines().values():
            engine.begin_pass(self.data, number, context.world)

    def open(self, number: int) -> tuple[Any, Any]:
        """The first batch of pass `number`, or END, and an iterator of the others."""
        if self.start is None:
            self.begin(number)
        start: Any = self.start
        batches = self.iterate(number)
        try:
            batch = next(batches, END)
        except Exception:  # so that the next try opens the same pass
            self.memory.random.set(start.get("random", {}))
            if self.traits and "changed" in start:  # its samplers have run ahead
                self.rewind(start["changed"])
            self.start = None
            raise
        start["first"] = checksum(batch) if self.may_replay else 0
        return batch, batches if self.is_traced else self.iterator

    def rewind(self, changed: Mapping[str, Any]) -> None:
        """Go back to when the data had these changes. What cannot be saved stays as it is."""
        found = self.memory.data
        later = found.take().keys() - changed.keys()
        found.undo(lambda change: change.key in later)
        found.put(changed)

    def iterate(self, number: int, *, again: bool = False) -> Iterator[Any]:
        """The batches of a pass of which the data has been told."""
        batches = _Opening(self, retry=bool(number) and (self.declares or self.restored))
        if self.plain or not (self.may_replay or again):
            return batches
        self.trail.begin(batches, planned=self.is_("planned"))
        return self.trail

    def opened(self, iterator: Iterator[Any]) -> None:
        self.iterator, self.restored, self._loaded = iterator, False, None
        if not self.plain:
            self.trail.batches = iterator  # one call fewer for each read
            self.memory.data.loaded.clear()

    @property
    def is_traced(self) -> bool:
        return self.may_replay and not (self.plain or self._iterator_declares())

    def close(self) -> None:
        self.iterator = self.start = None
        if not self.plain:
            self.trail.forget()

    def end(self) -> None:
        """The pass that was closed has been read to its end."""
        if not self.plain:
            self.memory.data.end_pass()

    def _iterator_declares(self) -> bool:
        """As Grain's do."""
        return not self.declares and all(hasattr(self.iterator, name) for name in _PROTOCOLS[1])

    def state(self) -> Any:
        """The data's own, or its open iterator's, or None."""
        if self.restored:  # asking a loader that has not begun for its state can make it begin
            return self._loaded
        if self._protocol:
            return copy.deepcopy(self.memory.data.packed(getattr(self.data, self._protocol[0])()))
        return copy.deepcopy(self.iterator.get_state()) if self._iterator_declares() else None

    def load(self, state: Any) -> None:
        self._loaded, self.restored, self.rewound = state, True, {}
        if state is not None and self._protocol:
            before, self.was_moved = self.held(self.memory.random.get()), True
            getattr(self.data, self._protocol[1])(self.memory.data.unpacked(copy.deepcopy(state)))
            after = self.held(self.memory.random.get())
            self.rewound = {k: v for k, v in after.items() if digest(v) != digest(before.get(k))}

    def trail_state(self, taken: int) -> dict[str, Any]:
        if self.plain and self.start and 0 < taken <= len(self.data):
            intact = checksum(self.data[0]) == self.start.get("first")  # steps may change batches
            return {"last": [(taken - 1, checksum(self.data[taken - 1]))]} if intact else {}
        return self.trail.state_dict() if taken and self.is_traced else {}

    @staticmethod
    def held(states: Mapping[str, Any]) -> dict[str, Any]:
        """Of the generators' states, those that are not global."""
        shared = sources()
        return {name: state for name, state in states.items() if name not in shared}

    def __getstate__(self) -> dict[str, Any]:
        """A copy searches anew. Its feed opens the pass again, unless the data is its iterator."""
        own = {k: v for k, v in vars(self).items() if not hasattr(Source, k)}
        if self.iterator is self.data:
            return own
        (trail := copy.copy(self.trail)).forget()
        return own | {"iterator": None, "trail": trail}


class _Opening:
    """A pass that opens at its first read, so that a trail sees what opening it draws."""

    def __init__(self, source: Source, retry: bool) -> None:
        self._source, self._retry = source, retry
        self._iterator: Iterator[Any] | None = None

    def __iter__(self) -> "_Opening":
        return self

    def __next__(self) -> Any:
        if self._iterator is not None:
            return next(self._iterator)
        source = self._source
        random = source.memory.random.get() if self._retry and source.restored else {}
        batch = next(iterator := iter(source.data), END)
        if batch is END and self._retry:  # a loaded state had put it at the end of the last pass
            source.memory.random.set(random)
            batch = next(iterator := iter(source.data), END)
        if batch is END:
            raise StopIteration
        self._iterator = iterator
        source.opened(iterator)
        return batch


def _objects(search: Search) -> list[Any]:
    found: Iterable[Any] = (each.value for each in reversed(search.by_path.values()))
    return [x for x in found if type(x) not in (*kinds.CONTAINERS, kinds.Variable, np.ndarray)]


def _takes_epoch(part: Any) -> bool:
    """A proxy's `__getattr__` is not asked: what it stands for is a part too."""
    if isinstance(part, type) or inspect.getattr_static(part, "set_epoch", None) is None:
        return False
    try:
        inspect.signature(part.set_epoch).bind(0)
    except TypeError:  # it needs more than the number, so its owner calls it
        return False
    except ValueError:  # compiled code may have no signature
        pass
    return True
