"""Values that a run has made, as trees that a checkpoint can hold, and back."""

import copy
import inspect
import math
import zlib
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from treadle import arrays
from treadle._engine.engines import engine_of, engines
from treadle._state import generators, kinds
from treadle._state.kinds import CONTAINERS
from treadle._state.search import MAX_ITEMS, Found, Search

MAX_ARRAYS, MAX_DEPTH, MAX_DATA_BYTES = 50_000, 40, 64 << 20
_STORABLE = (*CONTAINERS, OrderedDict, Counter)
_TAG = "treadle."  # begins the one key of a dict that stands for something else
MISSING: Any = type("Missing", (), {})()


class Unstorable(Exception):
    """Its message says what the value is."""


def tagged(tag: str, body: Any) -> dict[str, Any]:
    return {_TAG + tag: body}


def untagged(tree: Any) -> tuple[str, Any]:
    if type(tree) is dict and len(tree) == 1:
        ((key, body),) = tree.items()
        if type(key) is str and key.startswith(_TAG):
            return key.removeprefix(_TAG), body
    return "", None


def mapped(tree: Any, leaf: Callable[[Any], Any]) -> Any:
    """A container with `leaf` applied to its keys and items. It is the same one if none changes."""
    old = [*tree.keys(), *tree.values()] if isinstance(tree, dict) else list(tree)
    new = [item if type(item) in kinds.ATOMS else leaf(item) for item in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return tree
    return filled(tree, _pairs(new) if isinstance(tree, dict) else new)


def _pairs(flat: list[Any]) -> dict[Any, Any]:
    return dict(zip(flat[: len(flat) // 2], flat[len(flat) // 2 :], strict=True))


def filled(like: Any, content: Any) -> Any:
    """A container of the same kind as `like`, with that content."""
    if isinstance(like, tuple | frozenset):
        return getattr(type(like), "_make", type(like))(content)
    return refill(copy.copy(like), content)


def refill(container: Any, content: Any) -> Any:
    container.clear()
    if isinstance(container, dict):
        for key, item in content.items():  # a Counter's `update` would add
            container[key] = item
    else:
        (container.update if isinstance(container, set) else container.extend)(content)
    return container


def copied(tree: Any) -> Any:
    if arrays.is_array(tree):
        return arrays.copy(tree)
    return copy.copy(mapped(tree, copied)) if isinstance(tree, CONTAINERS) else tree


def size_of(array: Any) -> int:
    with suppress(Exception):  # a parameter that has no shape yet
        return math.prod(array.shape) * int(array.dtype.itemsize)
    return 0


def checksum(array: Any) -> int | None:
    return engine_of(array.__class__)[1].checksum(array)


def digest(tree: Any) -> Any:
    """Equal for equal trees."""
    if arrays.is_array(tree):
        if arrays.layout(tree):  # of this rank's parts, since the others may not be asking
            parts = arrays.to_shards(tree)
            return [(at, zlib.crc32(bits.array.tobytes())) for at, bits in parts], tuple(tree.shape)
        return checksum(tree) or zlib.crc32(arrays.to_bits(tree).array.tobytes()), tuple(tree.shape)
    if isinstance(tree, CONTAINERS):
        return [digest(item) for item in (tree.items() if isinstance(tree, dict) else tree)]
    return repr(tree)


class Encoder:
    """Encodes one value. What the search knows already is referred to by its path."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self._items = self._arrays = self._bytes = self._depth = 0

    def __call__(self, value: Any, old: Any = None) -> Any:
        if kinds.is_atom(value):
            return value
        if (known := self._search.by_id.get(id(value))) and type(value) is not tuple:
            return tagged("same", known.path)
        return self.content(value, old)

    def content(self, value: Any, old: Any = None) -> Any:
        self._depth += 1
        try:
            if self._depth > MAX_DEPTH:
                raise Unstorable(f"nested over {MAX_DEPTH} deep")
            if arrays.is_array(value):
                return self._array(value)
            if type(value) in generators.generator_types():
                return tagged("generator", generators.described(value))
            if isinstance(value, CONTAINERS):
                return self._container(value, old)
            return self._object(value, self._search.by_id.get(id(old)))
        finally:
            self._depth -= 1

    def _array(self, value: Any) -> Any:
        (name, engine), self._arrays = engine_of(value.__class__), self._arrays + 1
        self._bytes += size_of(value) if self._search.data else 0
        if self._arrays > MAX_ARRAYS or self._bytes > MAX_DATA_BYTES:
            raise Unstorable(f"over {MAX_ARRAYS} arrays or, in data, {MAX_DATA_BYTES >> 20} MiB")
        if isinstance(value, np.ndarray) and (
            type(value) is not np.ndarray or value.dtype.hasobject
        ):
            raise Unstorable(f"of the type {type(value).__name__}[{value.dtype}]")
        where, value = engine.placement(value), engine.detach(value)
        return value if where is None else tagged("placed", [value, name, where])

    def _container(self, value: Any, old: Any) -> Any:
        self._items += len(value)
        if self._items > MAX_ITEMS:
            raise Unstorable(f"over {MAX_ITEMS} items")
        was = (known := self._search.by_id.get(id(old))) and known.before
        plain = type(value) in _STORABLE or isinstance(value, tuple)
        if type(value) is defaultdict and value.default_factory in (int, float, list, dict, set):
            plain = True
        if not plain:
            raise Unstorable(f"a new {type(value).__name__}")
        if isinstance(value, dict):
            was = was if isinstance(was, dict) else {}
            items = {}
            for key, item in value.items():
                try:
                    items[key] = self(item, was.get(key))
                except Unstorable as why:
                    raise Unstorable(f"{why} under {key!r:.40}") from None
            if not all(
                map(kinds.is_atom, items)
            ):  # such as parameters, which cannot be keys in a file
                return tagged("pairs", [[self(key), item] for key, item in items.items()])
            return filled(value, items)
        olds = was if isinstance(was, list) and len(was) == len(value) else [None] * len(value)
        new = [
            x if type(x) in kinds.ATOMS else self(x, y) for x, y in zip(value, olds, strict=True)
        ]
        if isinstance(value, set | frozenset) and any(type(each) is dict for each in new):
            raise Unstorable("a set of objects")
        return filled(value, new)

    def _object(self, value: Any, old: Found | None) -> Any:
        """A new object of the class of the one that it replaces is that, with other attributes."""
        alike = old is not None and old.cls is type(value) and not old.state
        code = not hasattr(value, "__dict__") and kinds.origin(type(value)) == "python"
        framework = any(each.attributes(value) for each in engines().values())
        if not (old and alike) or code or framework or inspect.isroutine(value):
            raise Unstorable(f"a new {type(value).__name__}")
        now = (kinds.entries(value) or {}).items()
        return tagged("like", [old.path, {k: self(v, old.before.get(k)) for k, v in now}])


def decoded(tree: Any, search: Search) -> Any:
    """The value that was encoded, which shares nothing with `tree`. A LookupError if it is gone."""

    def inner(item: Any) -> Any:
        return decoded(item, search)

    match untagged(tree):
        case "same", path:
            return search.by_path[path].value
        case "placed", (array, name, where):
            return engines()[name].placed(arrays.copy(array), where)
        case "generator", body:
            return generators.made(*body)
        case "pairs", pairs:
            return {inner(key): inner(item) for key, item in pairs}
        case "like", (path, attributes):
            new = copy.copy(search.by_path[path].value)
            for name in attributes.keys() & (kinds.entries(new) or {}).keys():
                object.__setattr__(new, name, inner(attributes[name]))
            return new
    return copy.copy(mapped(tree, inner)) if isinstance(tree, CONTAINERS) else copied(tree)
