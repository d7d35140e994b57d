"""Python state around a step. Generated code would not go on changing it, or branching on it."""

import functools
import random
from contextlib import suppress
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_DEPTH, _WIDTH = 3, 64


def python_state(step: Any) -> object:
    """Equal around a step that counts nothing, and draws from neither Python nor NumPy."""
    numbers: list[Any] = []
    level = [step]
    for _ in range(_DEPTH):
        level = [child for each in level for child in _children(each)]
        numbers += [each for each in level if type(each) in (int, float, bool)]
    drawn: Any = np.random.get_state(legacy=False)["state"]
    return repr(numbers), random.getstate(), [np.asarray(x).tobytes() for x in drawn.values()]


def _children(value: Any) -> list[Any]:
    if isinstance(value, functools.partial):
        return [*_children(value.func), *value.args, *value.keywords.values()]
    if isinstance(value, list | dict):
        return list(islice(value.values() if isinstance(value, dict) else value, _WIDTH))
    if isinstance(value, MethodType):
        return [value.__self__, *_children(value.__func__)]
    if not isinstance(value, FunctionType):
        plain = not isinstance(value, type | ModuleType)
        return list(getattr(value, "__dict__", {}).values()) if plain else []
    found = list(map(value.__globals__.get, value.__code__.co_names))
    for cell in value.__closure__ or ():
        with suppress(ValueError):  # a variable that has no value yet
            found.append(cell.cell_contents)
    return found
