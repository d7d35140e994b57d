"""Which changes are no part of a run's state: files opened on first use, and cached examples."""

import operator
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import PurePath
from types import GeneratorType
from typing import Any

import numpy as np

from treadle import arrays
from treadle._state import kinds
from treadle._state.generators import generator_types
from treadle._state.kinds import CONTAINERS
from treadle._state.values import MAX_DATA_BYTES, MISSING, digest, size_of


def opens(old: Any, new: Any) -> bool:
    """Whether a file or the like has been put where there was nothing."""
    items = new.values() if isinstance(new, dict) else new if type(new) is list else [new]
    return _is_unset(old) and any(map(kinds.is_handle, items))


def is_flag(old: Any, new: Any, of_cache: bool) -> bool:
    """Whether a change may only say that something else has been opened or cached."""
    if "bool" in str(getattr(new, "dtype", type(new).__name__)):
        return True
    return _is_unset(old) and (of_cache or isinstance(new, int | str | PurePath))


def fills(old: Any, new: Any, in_place: bool) -> bool:
    """Whether examples have been put where there were none. Numbers and indices are no examples."""
    if _is_numbers(new) or isinstance(new, generator_types()):
        return False
    if not in_place:
        indices = arrays.is_array(new) and len(new.shape) < 2 and "int" in str(new.dtype)
        return _is_unset(old) and not (indices and size_of(new) <= MAX_DATA_BYTES)
    if isinstance(new, dict) and isinstance(old, dict):
        return all(new.get(key, item) is item for key, item in old.items())
    same = type(old) is list and len(old) == len(new)
    return same and all(a is None or a is b for a, b in zip(old, new, strict=True))


def only_counts(old: Any, new: Any) -> bool:
    """Whether numbers have been replaced by as many others."""
    sizes = {len(each) if isinstance(each, CONTAINERS) else None for each in (old, new)}
    return len(sizes) == 1 and not _is_unset(old) and _is_numbers(old) and _is_numbers(new)


def extent(new: Any) -> object:
    """What differs once a cache has been filled further."""
    items = new.values() if isinstance(new, dict) else new if isinstance(new, CONTAINERS) else [new]
    return hash(tuple(map(id, items)))


def samples(cache: Any, keys: Iterable[Any] | None = None) -> dict[Any, Any]:
    """Digests of a few of a cache's examples, by which to tell that it is filled the same again."""
    if not isinstance(cache, dict | list):
        return {}
    if keys is None:
        every = cache.items() if isinstance(cache, dict) else enumerate(cache)
        keys = islice((key for key, item in every if item is not None and kinds.is_atom(key)), 16)
    there = (
        key for key in keys if key in (cache if isinstance(cache, dict) else range(len(cache)))
    )
    return {key: repr(_content(cache[key])) for key in there if cache[key] is not None}


def _content(example: Any) -> Any:
    if isinstance(example, dict | list | tuple):
        items = example.values() if isinstance(example, dict) else example
        return [_content(item) for item in islice(items, 16)]
    return digest(example) if arrays.is_array(example) or type(example) in (int, float) else None


def place_of(iterator: Any) -> object:
    """What differs once an iterator has moved, as far as that shows."""
    if type(iterator) is GeneratorType and (frame := iterator.gi_frame):
        return frame.f_lasti, [_content(each) for each in frame.f_locals.values()]
    return repr(iterator), operator.length_hint(iterator, 0)


def is_live(value: Any) -> bool:
    """Whether it is an unfinished iterator whose place cannot be read."""
    if not isinstance(value, Iterator) or kinds.is_handle(value) or kinds.declared(value):
        return False
    if type(value) is GeneratorType:
        return value.gi_frame is not None
    return kinds.origin(type(value)) != "user" and operator.length_hint(value, 1) > 0


def _is_unset(old: Any) -> bool:
    empty = isinstance(old, CONTAINERS) and not old
    return old is None or old is MISSING or empty or (type(old) is int and old == -1)


def _is_numbers(value: Any) -> bool:
    if not isinstance(value, CONTAINERS):
        return kinds.is_atom(value) or value is MISSING
    items = value.values() if isinstance(value, dict) else value
    return all(isinstance(item, int | float | np.number) for item in items)
