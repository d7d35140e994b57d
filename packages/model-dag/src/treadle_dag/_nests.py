"""Nestings of lists, tuples and dicts, as a DAG's inputs and outputs are given."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from treadle import ConfigError

MAX_DEPTH = 100


def is_nest(value: Any) -> bool:
    return isinstance(value, list | tuple | dict)


def entries(nest: Any) -> Iterator[tuple[Any, Any]]:
    return iter(nest.items()) if isinstance(nest, dict) else enumerate(nest)


def mapped(function: Callable[[Any], Any], nest: Any, depth: int = 0) -> Any:
    """The same nesting, of `function` of each leaf."""
    if not is_nest(nest):
        return function(nest)
    if depth == MAX_DEPTH:
        raise ConfigError(f"inputs and outputs can be nested {MAX_DEPTH} deep at most")
    if isinstance(nest, dict):
        return {key: mapped(function, item, depth + 1) for key, item in nest.items()}
    items = [mapped(function, item, depth + 1) for item in nest]
    if isinstance(nest, list):
        return items
    return type(nest)(*items) if hasattr(nest, "_fields") else tuple(items)


def leaves(nest: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, nest)
    return found


class Mismatch(Exception):
    """Where a value departs from a nesting, that part of the nesting, and the value there."""

    def __init__(self, nest: Any, value: Any) -> None:
        super().__init__(nest, value)
        self.path, self.nest, self.value = "", nest, value


def spread(nest: Any, value: Any, values: list[Any]) -> None:
    """Put each part of `value` at the index that `nest` has there. A leaf takes any value whole."""
    if not is_nest(nest):
        values[nest] = value
        return
    if isinstance(nest, dict):
        fits = isinstance(value, Mapping) and value.keys() == nest.keys()
    else:
        fits = isinstance(value, list | tuple) and len(value) == len(nest)
    if not fits:
        raise Mismatch(nest, value)
    for key, part in entries(nest):
        try:
            spread(part, value[key], values)
        except Mismatch as mismatch:
            mismatch.path = f"[{key!r}]{mismatch.path}"
            raise


def in_words(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)[:20]}"
    if isinstance(value, list | tuple):
        return f"a {'list' if isinstance(value, list) else 'tuple'} of {len(value)}"
    return f"one {type(value).__name__}"
