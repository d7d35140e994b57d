"""Arrays nested in tuples, lists and dicts."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from treadle import ConfigError

_DEEPEST = 64
_NESTS = (tuple, list, dict)


def leaves(tree: Any, path: str, depth: int = 0) -> dict[str, Any]:
    """Each leaf by its path, such as "carry[0]['h']". None holds no leaf."""
    if not isinstance(tree, _NESTS):
        return {} if tree is None else {path: tree}
    if depth == _DEEPEST:
        raise ConfigError(f"{path.partition('[')[0]} is nested more than {_DEEPEST} deep")
    found = {}
    for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
        found.update(leaves(item, f"{path}[{key!r}]", depth + 1))
    return found


def refill(tree: Any, values: Iterator[Any]) -> Any:
    """The same nesting, with the next of `values` in place of each leaf."""
    if not isinstance(tree, _NESTS):
        return None if tree is None else next(values)
    if isinstance(tree, dict):
        return {key: refill(item, values) for key, item in tree.items()}
    items = [refill(item, values) for item in tree]
    return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
