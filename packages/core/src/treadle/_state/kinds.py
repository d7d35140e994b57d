"""What an object is to the search: a plain value, a holder of others, or a library's own."""

import dis
import enum
import functools
import io
import sys
from collections import deque
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import PurePath
from types import CellType, CodeType, FunctionType, GeneratorType, MemberDescriptorType, NoneType
from typing import Any, NamedTuple

import numpy as np

from treadle._engine.engines import engines

ATOMS = frozenset({NoneType, bool, int, float, complex, str, bytes, range, Fraction})
CONTAINERS = (list, tuple, dict, set, frozenset, deque)
#: What a function, a method or a partial leads to.
_INNER = ("__closure__", "__defaults__", "__kwdefaults__", "__self__", "__func__", "__wrapped__")
_OPEN = {"SimpleNamespace", "Namespace", "UserDict", "UserList"}  # of the standard library's


class Variable(NamedTuple):
    """A module's global."""

    namespace: dict[str, Any]
    name: str


class Declared(NamedTuple):
    """How an object gives and takes its own state."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


def is_atom(value: object) -> bool:
    return type(value) in ATOMS or issubclass(type(value), enum.Enum | np.generic | PurePath)


def is_handle(value: object) -> bool:
    """Whether it is an open file, a database or the like, which a new process opens again."""
    closes = hasattr(type(value), "close") and not isinstance(value, Iterator)
    return closes or isinstance(value, io.IOBase | np.memmap)


def is_named(value: object, package: str, name: str) -> bool:
    """Whether it is an instance of that class of a library, which need not be installed."""
    named = (cls for cls in type(value).__mro__ if cls.__name__ == name)
    return any(cls.__module__.partition(".")[0] == package for cls in named)


def is_hugging_face_stream(value: object) -> bool:
    return is_named(value, "datasets", "IterableDataset")


def starts_afresh(value: object) -> bool:
    """Whether its state is only a place in a pass, and loading it would move the next pass."""
    return is_hugging_face_stream(value) or is_named(value, "torchdata", "StatefulDataLoader")


def origin(value: Any) -> str:
    """Who wrote a class or function: "python", "framework" (or Treadle), "library" or "user"."""
    name = value.__module__
    return _origin(name if isinstance(name, str) else "", *engines())


@functools.cache
def _origin(module: str, *frameworks: str) -> str:
    top = module.partition(".")[0]
    packages = (type(engine).__module__.partition(".")[0] for engine in engines().values())
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    installed = "site-packages" in file or "dist-packages" in file
    if top in ("treadle", "numpy", *frameworks, *packages) and ".testing" not in module:
        return "framework"
    if top in sys.stdlib_module_names and top != "__main__" and not installed:
        return "python"
    return "library" if installed else "user"


def declared(value: object) -> Declared | None:
    """An object's `state_dict` or `get_state`, if its author wrote that, and not a framework."""
    for get, put in (("state_dict", "load_state_dict"), ("get_state", "set_state")):
        writer = next((cls for cls in type(value).__mro__ if get in vars(cls)), None)
        if writer and callable(getattr(type(value), put, None)):
            # A framework's own add-ons, such as torchmetrics, keep to its idea of a state.
            theirs = origin(writer) == "library" and writer.__module__.startswith((*engines(),))
            own = origin(writer) in ("user", "library") and not theirs
            return Declared(getattr(value, get), getattr(value, put)) if own else None
    return None


def entries(value: Any) -> dict[str, Any] | None:
    """An object's attributes, or None if they are its library's own business.

    A name that begins with "#" only leads on to other objects.
    """
    cls: type = type(value)
    if cls is Variable:
        return {"value": value.namespace[value.name]} if value.name in value.namespace else {}
    if cls is CellType:
        return {} if value == CellType() else {"value": value.cell_contents}
    if isinstance(value, type):
        own = vars(value).items()
        return {f"#{k}" if callable(v) else k: v for k, v in own if k[:2] != "__" or callable(v)}
    found = next((x for engine in engines().values() if (x := engine.attributes(value))), None)
    if found is None:
        if origin(cls) == "python" and cls.__name__ not in _OPEN:
            return _leads(value) or None
        if origin(cls) == "framework" and not hasattr(cls, "treadle_ignore"):
            return None
        found = dict(getattr(value, "__dict__", ()))
    slots, ignored = _layout(cls)
    found |= {name: getattr(value, name) for name in slots if hasattr(value, name)}
    for name in (*ignored, *_names(found.pop("treadle_ignore", ()))):
        found.pop(name, None)
    return found


def whole_dict(value: Any) -> dict[str, Any] | None:
    """A copy of an object's `__dict__`, if all its entries come from there."""
    cls: type = type(value)
    plain = origin(cls) != "python" and cls is not Variable and not isinstance(value, type)
    return (
        dict(vars(value)) if plain and hasattr(value, "__dict__") and not _layout(cls)[0] else None
    )


@functools.lru_cache(maxsize=4096)
def _layout(cls: type) -> tuple[list[str], list[str]]:
    """A class's slots, and the attributes that it or its bases leave out."""
    bases = [vars(base) for base in cls.__mro__ if origin(base) != "python"]
    slots = [k for base in bases for k, v in base.items() if type(v) is MemberDescriptorType]
    return slots, [name for base in bases for name in _names(base.get("treadle_ignore", ()))]


def _names(ignored: Any) -> Any:
    return [ignored] if isinstance(ignored, str) else ignored


def _leads(value: Any) -> dict[str, Any]:
    if type(value) is GeneratorType:
        variables = value.gi_frame.f_locals.items() if value.gi_frame else ()
        return {f"#{name}": each for name, each in variables}
    names = ("func", "args", "keywords") if type(value) is functools.partial else _INNER
    found = {f"#{name}": getattr(value, name, None) for name in names}
    if type(value) is FunctionType:
        cells = zip(value.__code__.co_freevars, found.pop("#__closure__") or (), strict=True)
        found |= {f"#{name}": cell for name, cell in cells} | (
            vars(value) if origin(value) == "user" else {}
        )
    return {name: each for name, each in found.items() if each is not None} | {"#": None}


@functools.lru_cache(maxsize=4096)
def globals_used(code: CodeType) -> tuple[str, ...]:
    names = [each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")]
    inner = (globals_used(each) for each in code.co_consts if isinstance(each, CodeType))
    return tuple(dict.fromkeys([*names, *(name for each in inner for name in each)]))
