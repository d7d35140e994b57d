"""What a batch holds, whatever its containers, and copies of those with other contents."""

import functools
import os
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from types import MappingProxyType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from treadle._engine.engines import engine_of

ATOMS = frozenset({int, float, bool, complex, str, bytes, type(None)})
SEQUENCES = (tuple, list, deque)
#: Objects inside objects. Further in, it is a tree or a graph of the user's, and not a container.
MAX_DEPTH = 4
_BASES = (OrderedDict, defaultdict, dict, list, deque, SimpleNamespace, object)
_CLOSED: Any = (*ATOMS, Enum, ModuleType, Iterator, os.PathLike, set, frozenset)


def is_array(value: Any) -> bool:
    """Return whether a value is an array or an array scalar, of NumPy or of an engine.

    Args:
        value: Any value.

    Example:
        >>> is_array(np.ones(2)), is_array([1, 1])
        (True, False)
    """
    return isinstance(value, np.ndarray | np.generic) or bool(engine_of(value.__class__)[0])


def is_flat(value: Any) -> bool:
    """Whether it is a plain list of numbers or text, which may be too long to visit one by one."""
    return value.__class__ in SEQUENCES and ATOMS.issuperset(map(type, value))


def is_object(value: Any) -> bool:
    return not isinstance(value, (Mapping, *SEQUENCES))


@functools.cache
def _slots(cls: type) -> dict[str, Any]:
    return {
        name: member
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base) or base is defaultdict
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    }


def _namespace(value: Any) -> dict[str, Any]:
    try:  # not `vars`, since a dict's `__getattr__` may raise KeyError
        return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def attributes(value: Any) -> dict[str, Any]:
    """What an instance stores. None of its code is run."""
    found = {}
    for name, member in _slots(value.__class__).items():
        try:
            found[name] = member.__get__(value)
        except AttributeError:  # a slot that was never set
            continue
    return found if (own := _namespace(value)) is value else found | dict(own)


@functools.cache
def _opens(cls: type, nested: bool) -> bool:
    if issubclass(cls, _CLOSED):
        return False
    if hasattr(cls, "__dataclass_fields__") or hasattr(cls, "__attrs_attrs__"):
        return True
    # A batch may point to a model, a tokenizer or its dataset, which are no part of it.
    dataset = nested and hasattr(cls, "__getitem__") and not hasattr(cls, "to")
    return not (dataset or any("__call__" in vars(base) for base in cls.__mro__))


def contents(value: Any, depth: int = 0) -> Mapping[Any, Any] | None:
    """A container's items by name, or None for anything else. It is inside `depth` objects."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, SEQUENCES):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if is_array(value) or depth >= MAX_DEPTH or not _opens(value.__class__, depth > 0):
        return None
    ignored = getattr(type(value), "treadle_ignore", ())
    return {name: item for name, item in attributes(value).items() if name not in ignored} or None


def leaves(
    value: Any, path: str = "", depth: int = 0, above: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """Each array, flat list and other value that is no container, with its path."""
    if is_array(value) or is_flat(value) or (items := contents(value, depth)) is None:
        yield path, value
    elif id(value) not in above:
        depth, above = depth + is_object(value), (*above, id(value))
        for name, item in items.items():
            yield from leaves(item, f"{path}/{name}" if path else str(name), depth, above)


class Mapper:
    """Applies a function to a nest's leaves, and copies the containers in which one changes."""

    def __init__(self, function: Callable[[Any], Any], whole: Callable[[Any], bool]) -> None:
        self._function, self._whole = function, whole
        # By id, as a container may hold one value both as an item and as an attribute.
        self._done: dict[int, tuple[Any, Any]] = {}

    def __call__(self, value: Any, depth: int = 0) -> Any:
        if id(value) not in self._done:
            self._done[id(value)] = value, value  # what a cycle finds
            self._done[id(value)] = value, self._mapped(value, depth)
        return self._done[id(value)][1]

    def _mapped(self, value: Any, depth: int) -> Any:
        if is_array(value) or self._whole(value):
            return self._function(value)
        if is_flat(value) or (old := contents(value, depth)) is None:
            return value
        held = attributes(value)
        old, open_ = ({}, old) if is_object(value) else (dict(old.items()), held)
        items = {name: self(item, depth) for name, item in old.items()}
        own = held | {name: self(item, depth + 1) for name, item in open_.items()}
        changed = [name for name in old if items[name] is not old[name]]
        if not changed and all(own[name] is held[name] for name in held):
            return value
        if isinstance(value, MappingProxyType):
            return MappingProxyType(items)
        try:
            copy = _rebuilt(value, items, own)
        except TypeError:  # a compiled class, of which only its own code can make an instance
            return items if isinstance(value, Mapping) else value
        # A mapping that makes its values on demand has nowhere to put others.
        lazy = isinstance(value, Mapping) and any(copy[k] is not items[k] for k in changed)
        return items if lazy else copy


def _rebuilt(value: Any, items: dict[Any, Any], own: dict[str, Any]) -> Any:
    """An instance of the same class. Its `__init__` is not run: it may take anything, or check."""
    cls: Any = type(value)
    copy: Any
    if isinstance(value, tuple):
        compiled = hasattr(cls, "n_sequence_fields")  # such as what `torch.max` returns
        copy = cls(items.values()) if compiled else tuple.__new__(cls, items.values())
    else:
        base: Any = next(base for base in _BASES if isinstance(value, base))
        copy = base.__new__(cls)
        if isinstance(value, dict):
            for name, item in items.items():
                base.__setitem__(copy, name, item)
        elif isinstance(value, SEQUENCES):
            base.extend(copy, items.values())
    if _namespace(value) is value:
        object.__setattr__(copy, "__dict__", copy)
    for name, given in own.items():
        item = copy if given is value else given
        if name in _slots(cls):
            _slots(cls)[name].__set__(copy, item)
        else:
            _namespace(copy)[name] = item
    return copy
