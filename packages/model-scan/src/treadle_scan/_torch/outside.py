"""Python state around a step. Generated code would not go on changing it, or branching on it."""

from __future__ import annotations

import argparse
import functools
import itertools
import operator
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
from torch import Tensor, nn

_DEPTH, _WIDTH, _MOST_OBJECTS, _LARGEST_ARRAY = 4, 64, 1000, 1024
_VALUES = {int, float, bool, str, bytes, type(None), CodeType}
_TENSORS = {Tensor, nn.Parameter}  # the recorder sees what happens to these
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"}
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "treadle"}
_clock = itertools.count()


def python_state(*functions: Any) -> tuple[tuple[object, ...], list[int]]:
    """The plain values and code that the functions can reach, and the ids of such tensors."""
    values: list[object] = []
    tensors, reached, seen = list[int](), list[tuple[Any, int]]([(functions, -1)]), set[int]()
    names = dict.fromkeys(["forward", "__call__"])  # those in the code so far, in order
    for parent, depth in itertools.islice(reached, _MOST_OBJECTS):
        module, is_class = isinstance(parent, nn.Module), isinstance(parent, type)
        if type(parent) is FunctionType:
            names.update(dict.fromkeys(_names(parent.__code__)))
        its_class: type = type(parent)
        for child in _of_class(parent, names) if is_class else _reader(its_class)(parent):
            if (kind := type(child)) in _VALUES:
                values.append(child)
            elif kind in _TENSORS:
                # Hooks such as pruning's give a module a new, equal weight at every call.
                tensors.append(0 if module else id(child))
            elif id(child) not in seen:
                # Submodules count as part of their parent, and methods as part of their class.
                level = depth + (not (is_class or (module and isinstance(child, nn.Module))))
                if level < _DEPTH:
                    seen.add(id(child))
                    reached.append((child, level))
    return tuple(values), tensors


def _is_library(module: object) -> bool:
    """Their objects may change as a probe watches, or from other threads, with no effect here."""
    root = str(module).partition(".")[0]
    return root in _LIBRARIES or root.startswith("treadle_")


@functools.lru_cache(maxsize=1024)
def _names(code: CodeType) -> tuple[str, ...]:
    """The globals and attributes that some code names, with those of the functions inside it."""
    inner = (name for x in code.co_consts if type(x) is CodeType for name in _names(x))
    return (*code.co_names, *inner)


def _of_function(function: FunctionType) -> Iterable[Any]:
    if _is_library(function.__module__):
        return [getattr(function, "__wrapped__", None)]
    found = [*map(function.__globals__.get, _names(function.__code__)), *vars(function).values()]
    found += [function.__code__, *(function.__defaults__ or ())]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that has no value yet
            found.append(cell.cell_contents)
    return found


def _of_class(kind: type, names: dict[str, None]) -> Iterable[Any]:
    """Its own data, and whatever it has or inherits under these names or those in such methods."""
    if _is_library(kind.__module__):
        return ()
    tables = [vars(base) for base in kind.__mro__ if not _is_library(base.__module__)]
    found = [x for x in tables[0].values() if not callable(x)]
    for name in (waiting := list(names)):
        for table in tables:
            if name in table:
                x = table[name]
                found.append(x := x.__func__ if type(x) in (staticmethod, classmethod) else x)
                if type(x) is FunctionType:
                    waiting += (new := [each for each in _names(x.__code__) if each not in names])
                    names.update(dict.fromkeys(new))
    return found


def _of_module(module: nn.Module) -> Iterable[Any]:
    own = vars(module)
    found = [x for name, x in own.items() if name not in _OF_EVERY_MODULE]
    for table in ("_modules", "_forward_hooks", "_forward_pre_hooks"):
        found += own.get(table, {}).values()
    return [*found, type(module)]


def _of_object(value: object) -> Iterable[Any]:
    slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
    return [*getattr(value, "__dict__", {}).values(), *slots, type(value)]


def _of_array(x: Any) -> Iterable[Any]:
    return [x.tobytes() if x.size <= _LARGEST_ARRAY else None]


def _unreadable(_: object) -> Iterable[Any]:
    """Its state cannot be compared, so it counts as changed."""
    return [next(_clock)]


_READERS: list[tuple[Any, Callable[[Any], Iterable[Any]]]] = [
    (FunctionType, _of_function),
    (MethodType, lambda x: (x.__self__, x.__func__)),
    ((BuiltinMethodType, MethodWrapperType), lambda x: (x.__self__,)),
    (functools.partial, lambda x: (x.func, *x.args, *x.keywords.values())),
    (nn.Module, _of_module),
    (dict, lambda x: (dict.__len__(x), *itertools.islice(dict.values(x), _WIDTH))),
    ((list, tuple, deque, set), lambda x: (len(x), *itertools.islice(x, _WIDTH))),
    (random.SystemRandom, _unreadable),
    (random.Random, lambda x: (hash(x.getstate()),)),
    ((np.random.Generator, np.random.RandomState), lambda x: (pickle.dumps(x),)),
    ((np.ndarray, np.generic), _of_array),
    (itertools.count, lambda x: (repr(x),)),
    ((SimpleNamespace, argparse.Namespace), _of_object),
]


@functools.lru_cache(maxsize=1024)
def _reader(kind: type) -> Callable[[Any], Iterable[Any]]:
    for kinds, reader in _READERS:
        if issubclass(kind, kinds):
            return reader
    if not _is_library(kind.__module__):
        return _of_object
    if issubclass(kind, Iterator) and kind.__module__ in ("builtins", "itertools"):
        counted = hasattr(kind, "__length_hint__")
        return (lambda x: (operator.length_hint(x),)) if counted else _unreadable
    return lambda x: ()
