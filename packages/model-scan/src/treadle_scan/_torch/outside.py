"""Python state around a step. Generated code would not go on changing it, or branching on it."""

from __future__ import annotations

import functools
import itertools
import operator
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, GeneratorType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

_DEPTH, _WIDTH, _MOST_OBJECTS = 4, 64, 1000
_VALUES = {int, float, bool, str, bytes, type(None), CodeType}
_TENSORS = {Tensor, nn.Parameter}  # the recorder sees what happens to these
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"}


def python_state(*functions: Any) -> list[object]:
    """The plain values and the code that the functions can reach, nearest first."""
    found: list[object] = []
    reached, seen = [(functions, -1)], set[int]()
    for value, depth in itertools.islice(reached, _MOST_OBJECTS):
        for child in _reader(type(value))(value):  # type: ignore[arg-type]
            if (kind := type(child)) in _VALUES:
                found.append(child)
            elif kind not in _TENSORS and id(child) not in seen:
                # Submodules count as part of their parent, however deep they are.
                level = depth + (not (isinstance(child, nn.Module) and isinstance(value, nn.Module)))
                if level < _DEPTH:
                    seen.add(id(child))
                    reached.append((child, level))
    return found


def _is_library(module: object) -> bool:
    """Their objects may change as a probe watches, or from other threads, with no effect here."""
    root = str(module).partition(".")[0]
    return root in sys.stdlib_module_names or root.partition("_")[0] in ("torch", "treadle", "numpy")


def _of_function(function: FunctionType) -> Iterable[Any]:
    if _is_library(function.__module__):
        return [getattr(function, "__wrapped__", None)]
    found = [*map(function.__globals__.get, function.__code__.co_names), *vars(function).values()]
    found += [function.__code__, *(function.__defaults__ or ())]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that has no value yet
            found.append(cell.cell_contents)
    return found


def _of_class(kind: type) -> Iterable[Any]:
    items = () if _is_library(kind.__module__) else vars(kind).items()
    return [x for name, x in items if not callable(x) or name in ("forward", "__call__")]


def _of_module(module: nn.Module) -> Iterable[Any]:
    own = vars(module)
    found = [x for name, x in own.items() if name not in _OF_EVERY_MODULE]
    for table in ("_modules", "_forward_hooks", "_forward_pre_hooks"):
        found += own[table].values()
    return [*found, type(module)]


def _of_object(value: object) -> Iterable[Any]:
    slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
    return [*getattr(value, "__dict__", {}).values(), *slots, type(value)]


_READERS: list[tuple[Any, Callable[[Any], Iterable[Any]]]] = [
    (FunctionType, _of_function),
    (MethodType, lambda x: (x.__self__, x.__func__)),
    (functools.partial, lambda x: (x.func, *x.args, *x.keywords.values())),
    (nn.Module, _of_module),
    (type, _of_class),
    (dict, lambda x: (len(x), *itertools.islice(x.values(), _WIDTH))),
    ((list, tuple, deque, set), lambda x: (len(x), *itertools.islice(x, _WIDTH))),
    (random.SystemRandom, lambda x: (x.random(),)),  # it has no state to compare
    (random.Random, lambda x: (hash(x.getstate()),)),
    ((np.random.Generator, np.random.RandomState), lambda x: (pickle.dumps(x),)),
    ((np.ndarray, np.generic), lambda x: (x.tobytes() if x.size <= _WIDTH else None,)),
    (itertools.count, lambda x: (repr(x),)),
    (GeneratorType, lambda x: [*x.gi_frame.f_locals.values()] if x.gi_frame else ()),
    (SimpleNamespace, _of_object),
]


@functools.lru_cache(maxsize=1024)
def _reader(kind: type) -> Callable[[Any], Iterable[Any]]:
    for kinds, reader in _READERS:
        if issubclass(kind, kinds):
            return reader
    if not _is_library(kind.__module__):
        return _of_object
    counted = issubclass(kind, Iterator) and hasattr(kind, "__length_hint__")
    return (lambda x: (operator.length_hint(x),)) if counted else lambda x: ()
