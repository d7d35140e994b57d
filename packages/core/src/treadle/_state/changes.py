"""What has changed in the objects that a search found, and how to make it so again."""

import functools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from treadle import arrays
from treadle._engine.engines import engine_of
from treadle._state import caches, kinds, values
from treadle._state.kinds import CONTAINERS, Variable
from treadle._state.search import MAX_ITEMS, Found, Search, shallow
from treadle._state.values import MISSING, Encoder, Unstorable, size_of, tagged, untagged

_CONTENT, _STATE = "[:]", "()"  # end the key of what changed in place, and of a declared state
_SMALL, _SAMPLED = 64 << 10, 1 << 20  # bytes: copied at the start; in data, checked by samples


class Change(NamedTuple):
    found: Found
    name: str | None  # of the attribute, or None for a change in place
    old: Any
    new: Any

    @property
    def key(self) -> str:
        return self.found.path + (_CONTENT if self.name is None else f"/{self.name}")

    @property
    def owner(self) -> Found | None:
        return self.found.owner if self.name is None else self.found

    @property
    def is_model(self) -> bool:
        """False for what a hook or a closure has collected, which is there to be read later."""
        found, _, old, new = self
        return not found.aside or found.kind == "array" or caches.only_counts(old, new)


class Changes:
    """Compares objects with how they were when they were found."""

    def __init__(
        self, search: Search, room: int | None = None, always: Collection[str] = ()
    ) -> None:
        """Arrays are copied, so that they can be put back, while there is `room`, in bytes."""
        self.search, self._room, self._always, self._noted = search, room, always, 0
        #: What someone else saves, by id: as it was at the start, and as it is now.
        self.covered: Mapping[int, object] = {}
        self.cover: Callable[[], Mapping[int, object]] = dict
        #: What has changed and cannot be stored, with the reason.
        self.lost: dict[str, str] = {}
        self.forced: Collection[str] = ()  # what had changed before the search was made
        self.reading = False  # what fills up while the data is read is a cache
        self._filled: dict[str, object] = {}  # each cache, as reading the data left it
        self.cached: dict[str, dict[Any, Any]] = {}  # samples of each cache, as first filled
        self._not_caches: set[str] = set()
        #: Data may act on a loaded state only at its next pass, and give its old one until then.
        #: So this has, by key, the digest of what it gives and the state that stands for.
        self.loaded: dict[str, tuple[Any, Any]] = {}
        for found in search.watched if search.data else ():
            if found.state and kinds.starts_afresh(found.value):  # a replay finds its place
                found.state = None

    def note_arrays(self, others: Collection[int] = ()) -> None:
        """Note how the arrays are that the search has found since the last call, but for those."""
        for found in self.search.watched[self._noted :]:
            if (
                found.kind != "array"
                or id(found.value) in self.covered
                or id(found.value) in others
            ):
                continue
            size = size_of(found.value)
            if size or self._room is None:  # in an evaluation, to get its shape is no change
                found.checksum = self._checksum(found.value)
            fits = size <= max(self._room or 0, _SMALL) or found.path in self._always
            if fits and size and found.checksum is not None:
                found.copy = arrays.copy(found.value)
                self._room = self._room and max(self._room - size, 0)
        self._noted = len(self.search.watched)
        if not self.search.data and self._room is None:
            self._note_iterators()

    def adopt(self) -> None:
        """Take the objects that have been added so far as if they had always been there."""
        for change in list(self._changes(arrays_too=False)):
            with suppress(Unstorable):
                self._encoded(change)
                continue
            if change.name is None:
                change.found.before = shallow(change.new)
            elif change.new is not MISSING:
                change.found.before[change.name], change.found.raw = change.new, None
            self.search.adopt(change.found)
        self.note_arrays()

    def read(self, reading: bool) -> None:
        """Say that the data is about to be read, or no longer is."""
        self._sorted(list(self._changes(arrays_too=False)))
        self.reading = reading

    def end_pass(self) -> None:
        self.read(False)
        self._note_iterators()

    def take(self, arrays_too: bool = True) -> dict[str, Any]:
        """Each change as a plain tree. Its arrays are not copies."""
        changes, spoilt = self._sorted(list(self._changes(arrays_too)))
        taken, owners = {}, {}
        for change in changes:
            try:
                taken[change.key], owners[change.key] = self._encoded(change), change
            except Unstorable as why:
                spoilt.setdefault(change.owner, False)
                if not (self.search.data and isinstance(change.new, Iterator)):
                    self.lost[change.key] = f"it is {why}"
        for key in set(self.forced) - taken.keys():
            with suppress(LookupError, Unstorable):
                taken[key] = self._encoded(self._as_it_is(key))
        flags = [key for key, change in owners.items() if _stands_for(change, spoilt)]
        for key in flags:
            del taken[key]
            if (
                not self.search.data
                and sum(owners[x].owner is owners[key].owner for x in flags) > 1
            ):
                self.lost[key] = "it may be a flag for another attribute that is not saved"
        for found in self.search.watched:
            if found.state and id(found.value) not in self.covered:
                try:
                    taken[found.path + _STATE] = self._declared(found)
                except Exception as error:  # the run did without this state before it was found
                    self.lost[found.path] = f"its own state method fails: {error}"
        return taken

    def _declared(self, found: Any) -> Any:
        tree = self.packed(found.state.get(), strict=True)
        gives, loaded = self.loaded.get(found.path, (None, None))
        return loaded if gives is not None and gives == values.digest(tree) else tree

    def rewind(self, taken: Mapping[str, Any]) -> dict[str, Any]:
        """`put`, with every other change undone."""
        self.undo(lambda change: change.key not in taken)
        return self.put(taken)

    def put(self, taken: Mapping[str, Any]) -> dict[str, Any]:
        """Make the changes that `take` gave, and return those whose objects are not there."""
        # An open pass may hold the very objects, and loading a position can move an iterable.
        now, left = self.take() if self.search.data and taken else {}, {}
        for key, tree in taken.items():
            if key in now and values.digest(now[key]) == values.digest(tree):
                continue
            try:
                self._put(key, tree)
            except LookupError:
                left[key] = tree
        return left

    def undo(self, which: Callable[[Change], object] = lambda change: True) -> list[Change]:
        """Put back what has changed, except for caches, and return that."""
        changes, spoilt = self._sorted(list(self._changes()))
        changes = [each for each in changes if not _stands_for(each, spoilt) and which(each)]
        for found, name, old, _ in changes:
            if name is not None:
                _set(found.value, name, old)
            elif found.kind == "container" and type(old) is not int:
                values.refill(found.value, old)
            elif found.copy is not None:
                _assign(found.value, found.copy)
        return changes

    def packed(self, state: Any, strict: bool = False) -> Any:
        """A declared state, with each object in it that declares its own replaced by that."""
        if isinstance(state, CONTAINERS):
            return values.mapped(state, lambda item: self.packed(item, strict))
        if kinds.is_atom(state) or (arrays.is_array(state) and not strict):
            return state
        found = self.search.by_id.get(id(state))
        if found and found.state:
            own = None if id(state) in self.covered else self.packed(found.state.get(), strict)
            return tagged("declared", [found.path, own])
        if arrays.is_array(state):
            return arrays.detach(state)
        return Encoder(self.search)(state) if strict else state

    def unpacked(self, tree: Any) -> Any:
        tag, body = untagged(tree)
        if tag == "declared":
            found: Any = self.search.by_path[body[0]]
            if body[1] is not None:
                found.state.set(self.unpacked(body[1]))
            return found.value
        if tag:
            return values.decoded(tree, self.search)
        return values.mapped(tree, self.unpacked) if isinstance(tree, CONTAINERS) else tree

    def _changes(self, arrays_too: bool = True) -> Iterator[Change]:
        known, covered = self.search.by_id, functools.cache(self.cover)  # slow, and seldom needed

        def is_saved(new: Any) -> bool:
            """Whether it is a new array that the updater's state holds, as a replaced buffer."""
            return id(new) not in known and arrays.is_array(new) and id(new) in covered()

        for found in self.search.watched:
            value, before = found.value, found.before
            if found.kind == "array":
                followed = arrays_too and found.checksum is not None
                if followed and self._checksum(value) != found.checksum:
                    yield Change(found, None, None, value)
            elif found.kind == "container":
                if _unchanged(before, now := shallow(value)):
                    continue
                if isinstance(now, dict) and isinstance(before, dict):
                    new = [k for k, v in now.items() if is_saved(v)]
                    now = now | {key: before[key] for key in new if key in before}
                if not _unchanged(before, now):
                    yield Change(
                        found, None, before, value if isinstance(value, set) else shallow(value)
                    )
            elif found.kind == "object" and type(value) is found.cls:
                if found.raw is not None and _unchanged(found.raw, vars(value)):
                    continue
                now = kinds.entries(value) or {}
                for name in () if _unchanged(before, now) else before | now:
                    old, new = before.get(name, MISSING), now.get(name, MISSING)
                    # The feed saves the place in the data itself.
                    place = name[0] == "_" and found.path == "data" and hasattr(value, "state_dict")
                    if name[0] != "#" and not (_same(old, new) or place or is_saved(new)):
                        yield Change(found, name, old, new)

    def _as_it_is(self, key: str) -> Change:
        path, _, name = key.rpartition("/")
        if key.endswith(_CONTENT):
            found = self.search.by_path[key.removesuffix(_CONTENT)]
            return Change(found, None, None, found.value)
        found = self.search.by_path[path]
        return Change(found, name, None, (found.before or {})[name])

    def _sorted(self, changes: list[Change]) -> tuple[list[Change], dict[Found | None, bool]]:
        """The changes without opened files and caches, and the objects that have those."""
        kept, spoilt = [], dict[Found | None, bool]()
        for change in changes:
            _, name, old, new = change
            may_be = self.search.data and change.key not in self._not_caches
            if cache := may_be and caches.fills(old, new, name is None):
                mark = caches.extent(new)
                if self.reading or isinstance(change.new, Iterator):
                    self._filled[change.key] = mark
                    self._check_cache(change.key, new)
                elif self._filled.get(change.key) != mark:
                    cache = False
                    self._not_caches.add(change.key)
            if cache or caches.opens(old, new):
                spoilt[change.owner] = cache or spoilt.get(change.owner, False)
            else:
                kept.append(change)
        return kept, spoilt

    def _check_cache(self, key: str, cache: Any) -> None:
        first = self.cached[key] = self.cached.get(key) or caches.samples(cache)
        if self._room is None and caches.samples(cache, first).items() - first.items():
            self.cached[key] = caches.samples(cache)
            self.lost[key] = "it is a cache, and has been filled with other examples than before"

    def iterators(self) -> dict[str, Any]:
        """The live iterators that objects hold. In data, not those of an object that is one."""
        return {
            f"{found.path}/{name}": each
            for found in self.search.watched
            if found.kind == "object" and not (self.search.data and hasattr(found.cls, "__next__"))
            for name, each in (
                (self.search.data and kinds.entries(found.value)) or found.before
            ).items()
            if hasattr(type(each), "__next__") and name[0] != "#" and caches.is_live(each)
        }

    def _encoded(self, change: Change) -> Any:
        found, name, old, new = change
        if name is not None:
            return tagged("deleted", None) if new is MISSING else Encoder(self.search)(new, old)
        if type(new) is int:
            raise Unstorable(f"over {MAX_ITEMS} items")
        if type(old) is list and len(old) == len(new) and type(new) is list:
            places = {id(item): place for place, item in enumerate(old)}
            if self.search.data and all(id(item) in places for item in new):  # a shuffle
                return tagged("order", np.array([places[id(item)] for item in new]))
        return Encoder(self.search).content(new, found.value)

    def _put(self, key: str, tree: Any) -> None:
        tag, body = untagged(tree)
        if key.endswith(_STATE):
            own: Any = self.search.by_path[key.removesuffix(_STATE)].state
            if own is None:
                raise LookupError(key)
            own.set(self.unpacked(values.copied(tree)))
            if self.search.data:
                gives = values.digest(self.packed(own.get(), strict=True))
                self.loaded[key.removesuffix(_STATE)] = (gives, values.copied(tree))
        elif key.endswith(_CONTENT):
            found = self.search.by_path[key.removesuffix(_CONTENT)]
            if found.kind == "array":
                _assign(found.value, body[0] if tag == "placed" else tree)
            elif found.kind != "container":
                raise LookupError(key)
            elif tag == "order":
                values.refill(found.value, [found.before[place] for place in body])
            else:
                values.refill(found.value, values.decoded(tree, self.search))
        else:
            path, _, name = key.rpartition("/")
            found = self.search.by_path[path]
            method = name not in (found.before or ()) and callable(getattr(found.cls, name, None))
            if found.kind != "object" or name.startswith("__") or method:
                raise LookupError(key)
            _set(
                found.value,
                name,
                MISSING if tag == "deleted" else values.decoded(tree, self.search),
            )
        self._not_caches.add(key)

    def _note_iterators(self) -> None:
        """An iterator's place cannot be read. In data, only one that outlives a pass matters."""
        self.lost |= dict.fromkeys(self.iterators(), "it is an iterator")

    def _checksum(self, array: Any) -> int | None:
        if self.search.data and size_of(array) > _SAMPLED and len(array.shape) > 1:
            array = array[:: max(len(array) // 64, 1)]
        return values.checksum(array)


def _stands_for(change: Change, spoilt: Mapping[Found | None, bool]) -> bool:
    """Whether it may be the flag of something unsaved, which `spoilt` says is a cache or not."""
    return change.owner in spoilt and caches.is_flag(change.old, change.new, spoilt[change.owner])


def _unchanged(before: Any, now: Any) -> bool:
    if type(before) is int or type(now) is int:  # too long to have been copied
        return bool(before == now)
    if len(before) != len(now) or not before:
        return len(before) == len(now)
    if type(before) is dict:
        before, now = [*before, *before.values()], [*now, *now.values()]
    return all(map(operator.is_, before, now)) or all(map(_same, before, now))


def _same(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if type(old) is FunctionType:
        return old.__code__ is new.__code__ and not old.__closure__
    return (type(old) is MethodType or kinds.is_atom(old)) and bool(old == new)


def _set(holder: Any, name: str, value: Any) -> None:
    """Set or delete an attribute, running none of the holder's code."""
    if type(holder) is Variable:
        holder.namespace.pop(holder.name, None)
        holder.namespace.update({} if value is MISSING else {holder.name: value})
        return
    base: Any = type if isinstance(holder, type) else object
    name = "cell_contents" if type(holder) is CellType else name
    if value is not MISSING:
        base.__setattr__(holder, name, value)
    else:
        with suppress(AttributeError):
            base.__delattr__(holder, name)


def _assign(array: Any, value: Any) -> None:
    engine_of(array.__class__)[1].assign(array, value)
