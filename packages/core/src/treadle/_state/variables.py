"""What a hand-written loop changes in its own variables, and in what they lead to."""

import inspect
import math
from collections.abc import Collection, Mapping
from typing import Any

from treadle import arrays
from treadle._state import kinds, values
from treadle._state.changes import Changes
from treadle._state.frames import Scope
from treadle._state.generators import described, source_of
from treadle._state.notices import Notices
from treadle._state.search import Found, Search

_FIX = "Give it state_dict and load_state_dict, or leave it out with steps(ignore=[NAME])."


class Variables:
    """The search follows a copy of each variable, which is brought up to date before a save.

    One that is first assigned inside the loop is a temporary, and is kept only if it is a number.
    """

    def __init__(self) -> None:
        self._changes: Changes | None = None
        self._copies: dict[str, Any] = {}
        self._lasting: set[str] = set()  # those that had a value when a loop began
        self._scopes: dict[str, tuple[Scope, list[str]]] = {}
        self._assigned: list[tuple[str, Scope, list[str]]] = []
        self._marked: list[dict[str, Any]] = []
        self._notices = Notices("loop", _FIX)
        #: A state that has been loaded, and waits for the loop to begin.
        self.pending: dict[str, Any] | None = None

    def open(
        self,
        scopes: Mapping[str, Scope],
        ignore: Collection[str],
        others: Collection[Found],
        skip: Collection[object],
    ) -> None:
        """A loop begins. `others` and `skip` are what is saved in some other way."""
        if self._changes is None:
            # Code is searched again, so that a new value may refer to it.
            held = [each.value for each in others if not inspect.isroutine(each.value)]
            self._changes = Changes(Search([*held, *skip]))
        self._scopes, self._assigned, ours = {}, [], set(map(id, skip))
        for prefix, scope in scopes.items():
            bound = scope.read(scope.names)
            unsaved = {n for n, x in bound.items() if kinds.is_handle(x) or inspect.ismodule(x)}
            unsaved |= {n for n, x in bound.items() if id(x) in ours}
            names = [name for name in scope.names if name not in unsaved and name not in ignore]
            self._scopes[prefix] = scope, names
            self._lasting |= {prefix + name for name in names if name in bound}
            self._assigned.append((prefix, scope, [n for n in names if n in scope.assigned]))
        self._copy()
        search = self._changes.search
        keys = (prefix + name for prefix, (_, names) in self._scopes.items() for name in names)
        search.add({f"loop/{key}": kinds.Variable(self._copies, key) for key in keys})
        search.finish()
        self._changes.note_arrays()
        if self.pending is not None:
            self._restore(self._changes, self.pending)
            self.pending = None

    def mark(self) -> None:
        """A pass through the loop's body begins."""
        self._marked = [scope.read(names) for _, scope, names in self._assigned]

    def close(self, at_mark: bool = False) -> None:
        """The loop has ended. With `at_mark`, the last pass through its body is not to count."""
        self._copy()
        for (prefix, _, names), marked in zip(self._assigned, self._marked * at_mark, strict=False):
            self._take(prefix, names, marked)
        self._scopes, self._assigned, self._marked = {}, [], []

    def state_dict(self) -> dict[str, Any]:
        if self.pending is not None or (changes := self._changes) is None:
            return self.pending or {}
        self._copy()
        taken = changes.take()
        self._notices.lost(changes.lost, resuming=False)
        random = {path: described(each)[2] for path, each in changes.search.generators.items()}
        state = {"changed": taken, "random": random, "lost": dict(changes.lost)}
        return state | {"built": self._built(changes, taken)}

    def _copy(self) -> None:
        for prefix, (scope, names) in self._scopes.items():
            self._take(prefix, names, scope.read(names))

    def _take(self, prefix: str, names: list[str], now: Mapping[str, Any]) -> None:
        for name in names:
            if name in now and (prefix + name in self._lasting or _is_number(now[name])):
                self._copies[prefix + name] = now[name]
            else:
                self._copies.pop(prefix + name, None)

    def _restore(self, changes: Changes, state: Mapping[str, Any]) -> None:
        taken, before = state.get("changed", {}), dict(self._copies)
        built, was = self._built(changes, taken), state.get("built", {})
        left = changes.rewind(taken)
        for path, generator in changes.search.generators.items():
            saved = state.get("random", {}).get(path)
            if saved is not None and (source := source_of(generator)):
                source.set_random_state(saved, generator)
        new = {k: x for k, x in self._copies.items() if x is not before.get(k, values.MISSING)}
        for prefix, (scope, names) in self._scopes.items():
            scope.write({name: new[prefix + name] for name in names if prefix + name in new})
        self._notices.lacking(left)
        self._notices.rebuilt(built, was)
        self._notices.lost(state.get("lost", {}), resuming=True)

    @staticmethod
    def _built(changes: Changes, taken: Collection[str]) -> dict[str, int]:
        """The checksums of the arrays that nothing saves, as a resume builds them anew."""
        saved = tuple(key.removesuffix("[:]").removesuffix("()") for key in taken)
        found = ((each.path, each.checksum) for each in changes.search.watched)
        return {path: x for path, x in found if x is not None and not path.startswith(saved)}

    def __getstate__(self) -> dict[str, Any]:
        return vars(Variables()) | {"pending": self.state_dict() or None}


def _is_number(value: Any) -> bool:
    if arrays.is_array(value):
        return math.prod(value.shape) == 1
    return isinstance(value, int | float)
