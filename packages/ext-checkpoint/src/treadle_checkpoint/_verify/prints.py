"""Fingerprints: small stand-ins for batches and states, by which two processes compare them."""

import enum
import math
import sys
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from fractions import Fraction
from pathlib import PurePath
from typing import Any, NamedTuple

from treadle import Trainer, arrays
from treadle_checkpoint import _tensors

_ATOMS = (type(None), int, float, complex, str, bytes, enum.Enum, Fraction, PurePath, range)
_MAX_DEPTH, _MAX_SHORT, _LARGE = 24, 16, 1 << 16
_TIMES = ("elapsed", "elapsed_before", "log", "ranks")  # the log is compared as a file


class Print(NamedTuple):
    checksum: int
    shown: str
    #: A number, or an array's norm: it tells rounding from a real difference.
    size: float | None = None


Prints = dict[str, Print]


def of_tree(tree: Any, path: str = "", quick: bool = False) -> Prints:
    """Each array and plain value by its path. With `quick`, a large array is only summed up."""
    leaves = _leaves(tree, path, _MAX_DEPTH)
    return {name: _of_array(x, quick) if arrays.is_array(x) else _of_atom(x) for name, x in leaves}


def of_state(trainer: Trainer, quick: bool = False) -> Prints:
    """Of this rank's state. All ranks call it."""
    state = {key: value for key, value in trainer.state_dict().items() if key not in _TIMES}
    # A generator is one thing, however many numbers it has.
    drawn = {f"random/{name}": of_tree(each) for name, each in _generators(state.pop("random"))}
    whole = {name: Print(_of_atom(each).checksum, "") for name, each in drawn.items()}
    return of_tree(state, quick=quick) | whole


def of_attributes(trainer: Trainer) -> Prints:
    """The plain attributes of the user's own classes, saved or not. They only hint at a cause."""
    updater, seen = trainer.updater, {id(trainer)}
    roots = {f"plugin {name}": plugin for name, plugin in trainer.plugins.items()}
    roots |= {"data": trainer.data, "updater": updater, **updater.modules()}
    seen.update(map(id, roots.values()))
    found: Prints = {}
    level = list(roots.items())
    for _ in range(4):
        holders, level = level, []
        for path, holder in holders:
            for name, value in list(getattr(holder, "__dict__", {}).items())[:200]:
                if isinstance(value, _ATOMS):
                    found |= {f"{path}.{name}": _of_atom(value)} if _is_users(holder) else {}
                elif id(value) not in seen and not (callable(value) and not _is_users(value)):
                    seen.add(id(value))
                    level.append((f"{path}.{name}", value))
    return found


def differing(one: Mapping[str, Print], other: Mapping[str, Print]) -> list[str]:
    """The paths at which they differ, in the order of the first."""
    a, b = ({path: each.checksum for path, each in side.items()} for side in (one, other))
    return [path for path in a | b if a.get(path) != b.get(path)]


def _generators(random: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, state in random.items():
        yield from state.items() if name == "builtin" else [(name, state)]


def _is_users(value: object) -> bool:
    module = type(value).__module__
    file = getattr(sys.modules.get(module), "__file__", None) or sys.base_prefix
    installed = "-packages" in file or module.partition(".")[0] in sys.stdlib_module_names
    return not (installed or module.startswith(("treadle", "__main__")))


def _leaves(tree: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    items: Any
    if isinstance(tree, _ATOMS) or arrays.is_array(tree):
        yield path, tree
        return
    if isinstance(tree, set | frozenset):
        tree = sorted(tree, key=repr)
    if isinstance(tree, Mapping):
        items = tree.items()
    elif isinstance(tree, list | tuple | deque):
        if len(tree) > _MAX_SHORT and all(isinstance(item, _ATOMS) for item in tree):
            yield path, list(tree)
            return
        items = zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True)
    else:  # a batch may be any object. Its arrays may be in slots, and its links may be circular.
        names = [*getattr(tree, "__dict__", ()), *getattr(type(tree), "__slots__", ())]
        items = [(name, getattr(tree, name, None)) for name in names if not callable(tree)]
        depth = min(depth, 5)
    for name, item in items if depth else ():
        yield from _leaves(item, f"{path}/{name}" if path else str(name), depth - 1)


def _of_atom(value: Any) -> Print:
    text = hex(value) if type(value) is int and value.bit_length() > 256 else repr(value)
    size = value if isinstance(value, float) else None
    return Print(zlib.crc32(text.encode(errors="backslashreplace")), text[:40], size)


def _of_array(value: Any, quick: bool) -> Print:
    try:
        if arrays.layout(value):  # each rank answers for its own part, and waits for no other
            parts = [_of_array(bits.array, quick) for _, bits in arrays.to_shards(value)]
            sizes = [part.size for part in parts if part.size is not None]
            return Print(_of_atom(parts).checksum, "", math.hypot(*sizes) if sizes else None)
        real = "float" in str(value.dtype)
        norm = float(arrays.to_host(arrays.reduce(value, "norm"))) if real else None
        if quick and real and math.prod(value.shape) > _LARGE:
            return _of_atom((norm, float(arrays.to_host(arrays.reduce(value, "sum")))))
        array, dtype, _ = arrays.to_bits(value)
    except (TypeError, ValueError, RuntimeError):  # such as a lazy parameter, which has no value
        return Print(0, "unreadable")
    if array.dtype.hasobject:
        return _of_atom(of_tree(array.tolist()))._replace(shown="")
    checksum = zlib.crc32(f"{dtype}{array.shape}".encode())
    for chunk in _tensors.chunks(array):
        checksum = zlib.crc32(chunk.data, checksum)
    return Print(checksum, "" if array.shape else str(arrays.to_host(value)), norm)
