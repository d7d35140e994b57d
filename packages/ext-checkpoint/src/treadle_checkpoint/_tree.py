"""A state tree as JSON with references to tensors, and back. Nothing named in it is imported."""

import base64
import enum
import math
import struct
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from treadle import ConfigError, arrays
from treadle_checkpoint._tensors import describe_dtype, parse_dtype

MAX_DEPTH = 100
_EXACT = 2**53  # not every JSON reader keeps a larger integer
_SEQUENCES = {cls.__name__: cls for cls in (tuple, set, frozenset)}
_MAPPINGS = {cls.__name__: cls for cls in (dict, OrderedDict, Counter)}
_BYTES = {cls.__name__: cls for cls in (bytes, bytearray)}
_FACTORIES = {cls.__name__: cls for cls in (int, float, list, dict, set)}

Where = tuple[Any, ...]


def encode(tree: Any, store: Callable[[Where, Any], str]) -> Any:
    """JSON values that share nothing with `tree`. `store` names the tensor of each array."""
    return _Encoder(store).node(tree, ())


def decode(encoded: Any, fetch: Callable[[str], Any]) -> Any:
    """The tree that `encode` was given. `fetch` gives the array of a tensor's name."""
    return _Decoder(fetch).node(encoded)


def branch(encoded: Any, *keys: str) -> Any:
    """The encoded value under these keys of nested mappings, or None."""
    for key in keys:
        body = next(iter(encoded.values())) if isinstance(encoded, dict) else None
        encoded = body.get(key) if isinstance(body, dict) else None
    return encoded


def unsavable(where: Where, why: str) -> ConfigError:
    return ConfigError(
        f"cannot save {'/'.join(map(str, where))}: {why}. Checkpoints hold no pickle, so have "
        "state_dict return arrays, numbers, strings, and lists, tuples and dicts of those."
    )


# Classes, since closures that call each other would hold the arrays until the next collection.
@dataclass
class _Encoder:
    store: Callable[[Where, Any], str]

    def each(self, items: Iterable[Any], where: Where) -> list[Any]:
        return [self.node(item, (*where, index)) for index, item in enumerate(items)]

    def entries(self, mapping: dict[Any, Any], where: Where) -> Any:
        if all(type(key) is str for key in mapping):
            return {key: self.node(item, (*where, key)) for key, item in mapping.items()}
        return [
            [self.node(k, (*where, k)), self.node(item, (*where, k))] for k, item in mapping.items()
        ]

    def node(self, value: Any, where: Where) -> Any:
        cls = type(value)
        if cls is int:
            return value if -_EXACT <= value <= _EXACT else {"int": hex(value)}
        if cls is float:
            return value if math.isfinite(value) else {"float": struct.pack(">d", value).hex()}
        if value is None or cls is str or cls is bool:
            return value
        if len(where) > MAX_DEPTH:
            raise unsavable(where[:6], f"it holds itself, or is nested over {MAX_DEPTH} deep")
        name = cls.__name__
        if cls is list:
            return self.each(value, where)
        if _MAPPINGS.get(name) is cls:
            return {name: self.entries(value, where)}
        if _SEQUENCES.get(name) is cls:
            return {name: self.each(value, where)}
        if isinstance(value, np.ndarray | np.generic) and (
            value.dtype.hasobject or isinstance(value, np.ma.MaskedArray)
        ):
            raise unsavable(where, f"it is a {name} with Python objects or a mask in it")
        if isinstance(value, np.generic):
            array = np.asarray(value)
            return {"scalar": [describe_dtype(array.dtype), array.tobytes().hex()]}
        if arrays.is_array(value):
            return {"array": self.store(where, value)}
        if _BYTES.get(name) is cls:
            return {name: base64.b64encode(value).decode()}
        if isinstance(value, enum.Enum):
            return {"enum": [cls.__module__, cls.__qualname__, self.node(value.value, where)]}
        if isinstance(value, tuple):
            if not hasattr(value, "_fields"):  # such as torch.Size
                return {"tuple": self.each(value, where)}
            fields = self.entries(dict(zip(value._fields, value, strict=True)), where)
            return {"namedtuple": [cls.__module__, cls.__qualname__, fields]}
        if cls is defaultdict and value.default_factory in _FACTORIES.values():
            return {"defaultdict": [value.default_factory.__name__, self.entries(value, where)]}
        if cls is deque:
            return {"deque": [value.maxlen, self.each(value, where)]}
        if cls is complex:
            return {"complex": self.each((value.real, value.imag), where)}
        if cls is Fraction:
            return {"Fraction": self.each(value.as_integer_ratio(), where)}
        if cls is range:
            return {"range": self.each((value.start, value.stop, value.step), where)}
        if isinstance(value, Path):
            return {"Path": str(value)}
        raise unsavable(where, f"it is of the type {name}")


@dataclass
class _Decoder:
    fetch: Callable[[str], Any]

    def entries(self, body: Any) -> dict[Any, Any]:
        pairs = body.items() if isinstance(body, dict) else body
        return {self.node(key): self.node(item) for key, item in pairs}

    def node(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self.node, value))
        if not isinstance(value, dict):
            return value
        ((tag, body),) = value.items()
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](self.entries(body))
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](self.node(body))
        if tag in _BYTES:
            return _BYTES[tag](base64.b64decode(body))
        match tag:
            case "array":
                return self.fetch(body)
            case "scalar":
                return np.ndarray((), parse_dtype(body[0]), bytearray.fromhex(body[1]))[()]
            case "int":
                return int(body, 16)
            case "float":
                return struct.unpack(">d", bytes.fromhex(body))[0]
            case "enum":
                cls = next(_classes(enum.Enum, body[0], body[1]), None)
                return self.node(body[2]) if cls is None else cls(self.node(body[2]))
            case "namedtuple":
                return _named_tuple(body[0], body[1], self.entries(body[2]))
            case "defaultdict":
                return defaultdict(_FACTORIES[body[0]], self.entries(body[1]))
            case "deque":
                return deque(self.node(body[1]), body[0])
            case "complex":
                return complex(*self.node(body))
            case "Fraction":
                return Fraction(*self.node(body))
            case "range":
                return range(*self.node(body))
            case "Path":
                return Path(body)
        raise ValueError(f"unknown tag {tag!r}")


def _classes(base: type, module: str, name: str) -> Iterator[Any]:
    """The classes of that name which this process has defined already, the newest first."""
    cls: type
    for cls in reversed(type.__subclasses__(base)):
        if cls.__qualname__ == name and _home(cls.__module__) == _home(module):
            yield cls
        yield from _classes(cls, module, name)


def _home(module: str) -> str:
    """Treadle's own classes move between private modules, so they go by their package."""
    return module.partition("._")[0] if module.startswith("treadle") else module


def _named_tuple(module: str, name: str, fields: dict[str, Any]) -> Any:
    same = (c for c in _classes(tuple, module, name) if getattr(c, "_fields", 0) == tuple(fields))
    return tuple.__new__(next(same, None) or _stand_in(module, name, fields), fields.values())


def _stand_in(module: str, name: str, fields: Iterable[str]) -> Any:
    """For a named tuple whose class is gone."""
    bases = (namedtuple("Saved", fields, rename=True),)
    return type(name.rpartition(".")[2], bases, {"__module__": module, "__qualname__": name})
