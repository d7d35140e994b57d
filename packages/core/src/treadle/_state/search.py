"""Everything that can be reached from some objects, with how it was when it was found."""

import sys
import weakref
from collections import ChainMap, OrderedDict, deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from types import CellType, FunctionType, ModuleType
from typing import Any

from treadle import arrays
from treadle._engine.engines import engines
from treadle._errors import warn
from treadle._state import kinds
from treadle._state.generators import generator_types
from treadle._state.kinds import ATOMS, CONTAINERS, Declared, Variable, origin

MAX_OBJECTS, MAX_DEPTH, MAX_ITEMS = 500_000, 200, 4_000_000
#: In data, a longer container holds examples; past the second length, not even parts of the data.
COLUMNS, PARTS = 8, 256
_AVOIDED: Any = (ModuleType, *weakref.ProxyTypes)


@dataclass(slots=True, eq=False)
class Found:
    path: str
    value: Any
    owner: "Found | None"  # the nearest object that holds it, through any containers
    depth: int
    #: An object's attributes, or a shallow copy of a container.
    before: Any = None
    cls: type | None = None  # a lazy module changes its own
    raw: dict[str, Any] | None = None  # its `__dict__`, if that is all that it has
    kind: str = "other"  # or "object", "container", "array" or "generator"
    state: Declared | None = None
    checksum: int | None = None  # of an array; None for one that is not followed
    copy: Any = None
    aside: bool = False  # reached through a closure, a global or a hook, and no module since


class Search:
    """Objects under `watched` are compared. The others were searched for generators alone."""

    def __init__(
        self,
        skip: Collection[object],
        *,
        data: bool = False,
        modules: bool = False,
        beside: Collection["Search"] = (),
    ) -> None:
        """With `modules`, a framework's module is looked into even if it declares its state."""
        self.data, self._modules = data, modules
        skipped: dict[Any, Any] = {id(each): each for each in skip}
        self._skip = ChainMap(skipped, *(each.by_id for each in beside)) if beside else skipped
        self.by_id: dict[Any, Found] = {}
        self.by_path: dict[str, Found] = {}
        self.watched: list[Found] = []
        self.generators: dict[str, Any] = {}
        self._queue: deque[Found] = deque()
        self._later: list[tuple[str, Any, Found | None]] = []
        self._generator_types = generator_types()
        self._scanned: set[object] = set()

    def add(self, roots: Mapping[str, Any], *, watch: bool = True) -> None:
        """Breadth first, so that an object has its shortest path, in every process."""
        self._later += [] if watch else [(path, root, None) for path, root in roots.items()]
        for path, root in roots.items() if watch else ():
            self._meet(path, root, None)
        while self._queue:
            self._look_into(self._queue.popleft())

    def adopt(self, found: Found) -> None:
        """Search what has been put into an object since it was found."""
        self.follow(found, found.before if found.kind == "object" else dict(items_of(found.before)))
        self.add({})

    def finish(self, most: int = PARTS) -> None:
        """Look for generators in what is saved some other way, or not at all.

        A container of over `most` items is not looked into.
        """
        queue, self._later, left = deque(self._later), [], MAX_OBJECTS // 10
        while queue and (left := left - 1):
            self._meet(*queue.popleft(), watch=False)
            while self._queue:
                found = self._queue.popleft()
                queue += [
                    (*child, found) for child in _inside(found, most) if not kinds.is_atom(child[1])
                ]

    def _meet(self, path: str, value: Any, parent: Found | None, watch: bool = True) -> None:
        key = (id(value[0]), value[1]) if type(value) is Variable else id(value)
        if key in self.by_id or key in self._skip or issubclass(type(value), _AVOIDED):
            return
        depth = parent.depth + 1 if parent else 0
        if depth > MAX_DEPTH or len(self.by_id) > MAX_OBJECTS:
            if watch and self._scanned.isdisjoint({"limit"}):
                self._scanned.add("limit")
                warn(
                    f"the search for changed values stops at {path[:200]}, past {MAX_DEPTH} levels "
                    f"or {MAX_OBJECTS} objects, so a resume may not be exact. To skip an attribute "
                    "that needs no saving, list it in its object's treadle_ignore."
                )
            return
        while path in self.by_path:
            path += "'"
        owner = parent and (parent.owner if parent.kind == "container" else parent)
        found = self.by_id[key] = self.by_path[path] = Found(path, value, owner, depth)
        if self._modules and parent:
            hook = parent.aside or type(value) in (Variable, CellType) or "/hook" in path[-8:]
            found.aside = hook and not self._is_module(value)
        if type(value) in (dict, list, tuple, set):
            self._queue.append(found)
        elif issubclass(type(value), self._generator_types):
            found.kind, self.generators[path] = "generator", value
        elif arrays.is_array(value):
            found.kind = "array"
            self.watched += [found] * watch
        else:
            found.state = kinds.declared(value)
            self._queue.append(found)

    def _look_into(self, found: Found) -> None:
        value, cls = found.value, type(found.value)
        if issubclass(cls, CONTAINERS) and cls is not Variable and not found.state:
            self._look_into_container(found)
            return
        self._look_at_code(found)
        now = kinds.entries(value)
        if now is not None and "#state" in now:
            found.state = found.state or Declared(*now["#state"])
        trusted = found.state and "#state" not in (now or ()) and not self._is_module(value)
        if now is None or trusted:
            self._later += [(*child, found) for child in _inside(found)]
        else:
            found.kind, found.before, found.cls = "object", now, cls
            found.raw = kinds.whole_dict(value)
            self.follow(found, now)
        self.watched.append(found)

    def follow(self, found: Found, entries: Mapping[str, Any]) -> None:
        for name, child in entries.items():
            if type(child) not in ATOMS and name != "#state" and not kinds.is_atom(child):
                self._meet(f"{found.path}/{name.removeprefix('#')}", child, found)

    def _look_into_container(self, found: Found) -> None:
        found.kind, found.before = "container", shallow(found.value)
        cls = type(found.value)
        if cls not in CONTAINERS and origin(cls) != "python":  # a subclass may have more to it
            self._look_at_code(found)
            self.follow(found, {"__dict__": getattr(found.value, "__dict__", None)})
        value = found.before
        if type(value) is int:
            self.watched.append(found)
            return
        if not isinstance(found.value, tuple):
            self.watched.append(found)
        if not value or isinstance(found.value, set | frozenset):
            return
        if self.data and len(value) > COLUMNS:
            items = items_of(value) if len(value) <= PARTS else ()
            parts = {
                k: v for k, v in items if not (isinstance(v, CONTAINERS) or arrays.is_array(v))
            }
            self.follow(found, parts)
        elif not ATOMS.issuperset(map(type, value.values() if isinstance(value, dict) else value)):
            self.follow(found, dict(items_of(value)))

    def _look_at_code(self, found: Found) -> None:
        """The user's own code may keep state in its classes and globals; anyone's, generators."""
        value = found.value
        function = type(value) is FunctionType
        code: Any
        for code in [value] if function else () if isinstance(value, type) else type(value).__mro__:
            if code in self._scanned:
                break
            self._scanned.add(code)
            if (who := origin(code)) not in ("user", "library"):
                continue
            module = code.__module__
            if not function:
                path = f"classes/{module}.{code.__qualname__}"
                self._meet(path, code, found) if who == "user" else self._scan(path, vars(code))
            elif who == "user":
                for name in kinds.globals_used(code.__code__):
                    if name not in sys.modules["builtins"].__dict__ or name in code.__globals__:
                        self._meet(
                            f"globals/{module}/{name}", Variable(code.__globals__, name), found
                        )
            self._scan(f"globals/{module}", getattr(sys.modules.get(module), "__dict__", {}))

    def _scan(self, path: str, namespace: Mapping[str, Any]) -> None:
        if path not in self._scanned:
            self._scanned.add(path)
            types = self._generator_types
            found = [(k, v) for k, v in list(namespace.items()) if issubclass(type(v), types)]
            self._later += [(f"{path}/{name}", each, None) for name, each in found]

    def _is_module(self, value: object) -> bool:
        return self._modules and any(each.attributes(value) for each in engines().values())


def shallow(container: Any) -> Any:
    """A copy by which to tell a change. Of a huge one, just its length."""
    if type(container) in (dict, list) and len(container) <= MAX_ITEMS:
        return container.copy()
    base: Any = next(
        cls for cls in CONTAINERS if isinstance(container, cls)
    )  # not a subclass's code
    if base.__len__(container) > MAX_ITEMS:
        return base.__len__(container)
    if isinstance(container, dict):  # an OrderedDict keeps its order apart
        return dict((OrderedDict if isinstance(container, OrderedDict) else dict).items(container))
    return list(base.__iter__(container))


def items_of(container: Any) -> Iterator[tuple[str, Any]]:
    """A key that is an object has another text in each process, so it goes by its place."""
    if not isinstance(container, dict):
        return zip(map(str, range(len(container))), container, strict=True)
    pairs = enumerate(dict.items(container))
    return ((str(k) if type(k) in (str, int) else f"<{i}>", v) for i, (k, v) in pairs)


def _inside(found: Found, most: int = PARTS) -> list[tuple[str, Any]]:
    """All that an object holds, whoever wrote it, but no examples."""
    value = found.value
    if issubclass(type(value), CONTAINERS) and type(value) is not Variable:
        small = len(value) <= most and not isinstance(value, set | frozenset)
        held = dict(items_of(shallow(value))) if small else {}
    elif (held := kinds.entries(value)) is None:  # type: ignore[assignment]
        held = getattr(value, "__dict__", {}) if origin(type(value)) == "framework" else {}
    return [(f"{found.path}/{name.removeprefix('#')}", each) for name, each in held.items()]
