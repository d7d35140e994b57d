"""The one rule: whatever plain value a run has changed is saved, and put back on a resume."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from treadle import arrays
from treadle._engine.world import World
from treadle._errors import logger, warn
from treadle._state import caches, kinds, shards, values
from treadle._state.changes import Change, Changes
from treadle._state.generators import Generators, described, source_of
from treadle._state.notices import Notices
from treadle._state.search import Search

ROOM = 256 << 20  # bytes of the model that an isolated block keeps a copy of
_AS_FIRST = values.tagged("first", None)
_LEFT = "it was not put back, so if training reads it, observing changes the run"
_FIX = (
    "Give the object that holds it state_dict and load_state_dict methods. If it needs no saving, "
    "list it in that object's treadle_ignore."
)


class Roots(NamedTuple):
    """Where the search begins."""

    updater: Any
    data: Any
    eval_data: Mapping[str, Any]
    plugins: Mapping[str, Any]
    skip: tuple[object, ...]

    def model(self) -> dict[str, Any]:
        return {**self.updater.state_roots(), "updater": self.updater}

    def covered(self) -> dict[int, object]:
        """What the updater's, the data's and the plugins' own states hold, by id."""
        held = (self.updater, self.data, *self.plugins.values(), *self.updater.state_holds())
        return {id(each): each for each in held}


class Memory:
    def __init__(self, roots: Callable[[], Roots]) -> None:
        self._roots = roots
        self.random = Generators(self._held, self._old_roots)
        self._sides: dict[str, Changes] = {}
        self._forced: dict[str, list[str]] = {}  # what had changed when it was pickled
        self._pending: dict[str, dict[str, Any]] = {}  # loaded, for objects that are not there yet
        self._early: dict[str, Any] = {}  # what `before_training` set, and nothing has since
        self._standing: dict[str, Any] | None = None  # the state, while a resume begins
        self._said: set[str] = set()
        self._notices = Notices("run", _FIX)
        self.kept = 0  # it rises when the open isolated blocks are to leave the model as it is
        self._large: set[str] = set()  # arrays past the room that an isolated block has changed

    @property
    def sides(self) -> dict[str, Changes]:
        """The search is made once, before the first step, so every process finds the same."""
        if not self._sides:
            roots = self._roots()
            covered, examples = roots.covered(), set[int]()
            starts = {"data": {"data": roots.data}, "updater": roots.model()}
            for name, start in (starts | {"eval_data": {"eval_data": roots.eval_data}}).items():
                search = Search(roots.skip, data=name != "updater")
                search.add(start)
                search.finish()
                side = self._sides[name] = Changes(search)
                side.covered, side.cover = covered, self._covered
                side.forced = self._forced.get(name, ())
                side.note_arrays(examples)  # those are the data's, whoever else has them
                examples |= search.by_id.keys() if name == "data" else set()
            for found in self._sides["eval_data"].search.watched:
                found.state = None  # each evaluation reads it from its beginning
        return self._sides

    @property
    def data(self) -> Changes:
        return self.sides["data"]

    def state_dict(self) -> dict[str, Any]:
        if self._standing is not None:
            return self._standing
        taken = {
            name: self._pending.get(name, {}) | side.take() for name, side in self.sides.items()
        }
        lost = {key: why for side in self.sides.values() for key, why in side.lost.items()}
        self._notices.lost(lost, resuming=False)
        model = taken["updater"]
        early = [
            key
            for key, old in self._early.items()
            if key in model and old == values.digest(model[key])
        ]
        state = {name: changes for name, changes in taken.items() if changes}
        drawn = {path: described(each)[2] for path, each in self._of_plugins().items()}
        extras = {"lost": lost, "early": early, "plugins": drawn, "built": self._built(model)}
        extras["cached"] = {key: dict(some) for key, some in self.data.cached.items() if some}
        return state | {name: value for name, value in extras.items() if value}

    def state_among(self, world: World) -> dict[str, Any]:
        """`state_dict`, with every sharded array of which any rank's part has changed."""
        state = self.state_dict()
        if world.size == 1:
            return state
        changed = state.get("updater", {})
        ranks = world.gather([key for key, tree in changed.items() if shards.any_in(tree)])
        if missing := {key for keys in ranks for key in keys} - changed.keys():
            side = self.sides["updater"]
            side.forced = {*side.forced, *missing}
            return self.state_dict()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, side in self.sides.items():
            self._pending[name] = side.rewind(state.get(name, {}))
        self._early = {key: values.digest(state["updater"][key]) for key in state.get("early", ())}
        self._set_plugins(state)
        self.data.cached = dict(state.get("cached", {}))
        self._notices.rebuilt(self._built(state.get("updater", {})), state.get("built", {}))
        self._notices.lost(state.get("lost", {}), resuming=True)

    @contextmanager
    def beginning(self, resumed: bool) -> Iterator[None]:
        """A block for `before_training`, which is part of how a run is built, and runs again.

        What it did the first time, it may do anew. Whatever else it changes is put back.
        """
        model = self.sides["updater"]
        saved = self._standing = self.state_dict() if resumed else None
        before = _atoms(model)
        if resumed and self._early:
            model.undo(lambda change: change.key in self._early)
        try:
            yield
        finally:
            self._standing = None
        for side in self.sides.values():
            side.adopt()
        now = _atoms(model)
        if saved is None:
            self._early |= dict(now.items() - before.items())
            return
        redone = {key: now[key] for key in self._early if key in now}
        self._early |= redone
        self._set_plugins(saved)
        left: dict[str, Any] = {}
        self._pending = {}
        for name, side in self.sides.items():
            left |= side.put({k: v for k, v in saved.get(name, {}).items() if k not in redone})
        self._notices.lacking(left)

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """A block after which the model and the data are as they were."""
        roots, sides, kept = self._roots(), [], self.kept
        for start, data in ((roots.model(), False), ({"data": roots.data}, True)):
            search = Search(roots.skip, data=data, modules=True)
            search.add(start)
            sides.append(side := Changes(search, 0 if data else ROOM, self._large))
            side.reading = True
            side.note_arrays()
        reading, iterators = self.data.reading, sides[0].iterators()
        places = {path: caches.place_of(each) for path, each in iterators.items()}
        self.data.read(True)
        found = (each for side in sides for each in side.search.generators.values())
        held = self._held() | {str(id(each)): each for each in found}
        try:
            with Generators(held.copy).kept():
                yield
        finally:
            sides = sides if self.kept == kept else [side for side in sides if side.search.data]
            for change in (each for side in sides for each in side.undo(self._is_to_be_put_back)):
                if change.found.kind == "array" and change.found.copy is None:
                    self._large.add(change.found.path)
                    warn(
                        f"observing has changed the run: an evaluation changed {change.found.path}"
                        ", which was too large to copy. From now on it is put back."
                    )
            self.data.read(reading)
            for path, each in iterators.items():
                if caches.place_of(each) != places[path] and path not in self._said:
                    self._said.add(path)
                    logger.warning("an evaluation moved the iterator %s: %s", path, _LEFT)

    def _is_to_be_put_back(self, change: Change) -> bool:
        back = change.is_model
        if change.key not in self._said:
            self._said.add(change.key)
            if not back:
                logger.warning("an evaluation changed %s: %s", change.key, _LEFT)
            elif "put back" not in self._said:
                self._said.add("put back")
                logger.info("what an evaluation changes, such as %s, is put back", change.key)
        return back

    def _built(self, changed: Mapping[str, Any]) -> dict[str, int]:
        """The checksums of the model's arrays that no state holds, as a resume builds them anew."""
        side = self.sides["updater"]
        whole = (each for each in side.search.watched if not arrays.layout(each.value))
        found = {each.path: each.checksum for each in whole if each.checksum}
        return {k: v for k, v in found.items() if k not in changed and f"{k}[:]" not in changed}

    def _of_plugins(self) -> dict[str, Any]:
        """Their generators. They declare the rest of their state."""
        roots = self._roots()
        search = Search(roots.skip, beside=[side.search for side in self.sides.values()])
        search.add(roots.plugins, watch=False)
        search.finish(most=16)  # at every save, and past that it is a window of values
        return search.generators

    def _set_plugins(self, state: Mapping[str, Any]) -> None:
        for path, generator in self._of_plugins().items() if "plugins" in state else ():
            if state["plugins"].get(path) is not None and (source := source_of(generator)):
                source.set_random_state(state["plugins"][path], generator)

    def _covered(self) -> dict[int, object]:
        return self._roots().covered()

    def _held(self) -> dict[str, Any]:
        return {
            path: g for side in self.sides.values() for path, g in side.search.generators.items()
        }

    def _old_roots(self) -> dict[str, Any]:
        roots = self._roots()
        return {"data": roots.data, "eval_data": roots.eval_data, "updater": roots.updater}

    def __getstate__(self) -> dict[str, Any]:
        """What was found goes by ids, so a copy searches anew, and is told what has changed."""
        forced = {name: list(side.take()) for name, side in self._sides.items()}
        return vars(self) | {"_sides": {}, "_forced": self._forced | forced}


def _atoms(side: Changes) -> dict[str, Any]:
    taken = side.take(arrays_too=False).items()
    return {key: values.digest(value) for key, value in taken if kinds.is_atom(value)}


def shared(state: dict[str, Any], world: World, side: str = "updater") -> dict[str, Any]:
    """A rank's state, less the changes to the model that rank 0 has too, such as a teacher's."""
    if world.size == 1:
        return state
    mine = {key: values.digest(tree) for key, tree in state.get(side, {}).items()}
    first = world.broadcast(mine)
    same = [key for key in mine if first.get(key) == mine[key]] if world.rank else []
    same = [key for key in same if not shards.any_in(state[side][key])]  # each saves a part
    return state | {side: state[side] | dict.fromkeys(same, _AS_FIRST)} if same else state


def unshared(
    state: Mapping[str, Any], first: Mapping[str, Any], side: str = "updater"
) -> Mapping[str, Any]:
    own = state.get(side, {}).items()
    same = {key: first[side][key] for key, tree in own if values.untagged(tree)[0] == "first"}
    return {**state, side: {**state[side], **same}} if same else state
