"""Sharded arrays in a rank's own state. The ranks hold them together, so none is ever sent."""

from collections import deque
from collections.abc import Mapping
from typing import Any

from treadle import arrays
from treadle._state import kinds, values


def any_in(tree: Any) -> bool:
    return without(tree) is not tree


def without(tree: Any, path: tuple[Any, ...] = ()) -> Any:
    """The tree with each sharded array replaced by its path. It is the same tree if it has none."""
    if type(tree) in kinds.ATOMS:
        return tree
    if not isinstance(tree, dict | list | tuple | deque):
        return values.tagged("sharded", list(path)) if arrays.layout(tree) else tree
    old = list(tree.items() if isinstance(tree, dict) else enumerate(tree))
    new = {k: x if type(x) in kinds.ATOMS else without(x, (*path, k)) for k, x in old}
    if all(new[key] is item for key, item in old):
        return tree
    return values.filled(tree, new if isinstance(tree, dict) else new.values())


def restored(tree: Any, first: Mapping[str, Any]) -> Any:
    """The tree with its sharded arrays, which the first rank's state has under the same paths."""
    tag, path = values.untagged(tree)
    if tag == "sharded":
        found: Any = first
        for key in path:
            found = found[key]
        return found
    if isinstance(tree, kinds.CONTAINERS):
        return values.mapped(tree, lambda item: restored(item, first))
    return tree
