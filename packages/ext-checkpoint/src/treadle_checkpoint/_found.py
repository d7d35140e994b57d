"""What the run had changed in its model and data, in words, from a checkpoint's tree."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from treadle_checkpoint import _tree

_SIDES = ("updater", "data", "eval_data")
_MAX_SHOWN = 60


class _Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


def changed(tree: Any, manifest: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each path with its value, or with the reason why that is not stored. It is rank 0's."""

    def fetch(name: str) -> _Array:
        return _Array(manifest["tensors"][name]["dtype"], tuple(manifest["tensors"][name]["shape"]))

    found = _tree.decode(_tree.branch(tree, "changed"), fetch) or {}
    for side in _SIDES:
        yield from ((path, _in_words(value)) for path, value in found.get(side, {}).items())
    yield from ((path, f"NOT SAVED: {why}") for path, why in found.get("lost", {}).items())


def _in_words(value: Any) -> str:
    if isinstance(value, _Array):
        return f"{value.dtype} {value.shape}"
    match value:
        case {"treadle.placed": [array, *_]}:
            return _in_words(array)
        case {"treadle.same": path}:
            return f"the object at {path}"
        case {"treadle.order": _}:
            return "a new order"
        case {"treadle.generator": [_, name, _]}:
            return f"a new {name}"
        case {"treadle.like": _}:
            return "a new object of its class"
        case {"treadle.deleted": _}:
            return "deleted"
        case {"treadle.pairs": pairs}:
            return f"dict of {len(pairs)}"
    if hasattr(value, "__len__") and not isinstance(value, str):
        return f"{type(value).__name__} of {len(value)}"
    text = repr(value)
    return text if len(text) <= _MAX_SHOWN else f"{text[:_MAX_SHOWN]}..."
