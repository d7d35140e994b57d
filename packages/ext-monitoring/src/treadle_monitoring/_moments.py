"""Statistics of arrays, taken on their device and pooled over calls, batches and ranks."""

import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from treadle import Trainer, World, arrays

STATISTICS = ("mean", "std", "min", "max", "norm", "zeros", "nonfinite")
#: One array's "size", and its reductions by name.
Moments: TypeAlias = dict[str, float]


def numbers(values: Sequence[Any]) -> list[float]:
    """Scalars as floats. They are all computed before the first is waited for."""
    return [float(arrays.to_host(value)) for value in values]


def is_real(array: Any) -> bool:
    """Whether it holds real numbers, unlike an array of words, of objects or of random keys."""
    if hasattr(array, "dtype"):
        return _is_real(array.dtype)
    return isinstance(array, int | float) or arrays.is_array(array)


@functools.cache
def _is_real(dtype: Any) -> bool:
    return any(word in str(dtype) for word in ("float", "int", "bool"))


def measure(value: Any, wanted: Collection[str]) -> Moments:
    size = math.prod(getattr(value, "shape", ()))
    if not size:
        return {"size": 0}
    names = [*wanted, *(["mean"] if "std" in wanted and "mean" not in wanted else [])]
    found = numbers([arrays.reduce(value, name) for name in names])
    return dict(zip(names, found, strict=True), size=size)


def pool(parts: Iterable[Moments], wanted: Collection[str]) -> dict[str, float]:
    """The statistics of all the parts' elements together. "zeros" is a share, "nonfinite" not."""
    parts = [part for part in parts if part["size"]]
    if not parts:
        return {}
    column = {name: np.array([part[name] for part in parts]) for name in parts[0]}
    share = column["size"] / column["size"].sum()

    def std() -> Any:
        between = (column["mean"] - share @ column["mean"]) ** 2
        return np.sqrt(share @ (column["std"] ** 2 + between))

    ways: dict[str, Any] = {
        "mean": lambda: share @ column["mean"],
        "std": std,
        "min": lambda: column["min"].min(),
        "max": lambda: column["max"].max(),
        "norm": lambda: math.hypot(*column["norm"]),
        "zeros": lambda: column["zeros"].sum() / column["size"].sum(),
        "nonfinite": lambda: int(column["nonfinite"].sum()),
    }
    with np.errstate(all="ignore"):
        return {name: ways[name]() for name in wanted}


def gather_lists(world: World, mine: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
    """Every rank's lists, joined by name.

    Ranks that read the same batches have either one value, which counts once, or slices of it.
    """
    merged: dict[str, list[Any]] = {}
    seen = set()
    for share, lists in world.gather((world.data_rank, mine)):
        for name, items in lists.items():
            if (key := (share, name, repr(items))) not in seen:
                seen.add(key)
                merged.setdefault(name, []).extend(items)
    return merged


def real_batches(trainer: Trainer, batch: Any) -> list[Any]:
    """A step's batches, without the filler that a rank may get at an epoch's end."""
    return [part for part, examples in trainer.updater.micro_batches(batch) if examples]
