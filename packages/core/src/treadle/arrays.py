"""Operations on any engine's arrays. Python's numbers and NumPy's arrays work too."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle._engine.engines import REDUCTIONS, engine_named, engine_of
from treadle._engine.graph import Graph
from treadle._errors import ConfigError

__all__ = [
    "Bits", "copy", "detach", "fields", "from_bits", "graph", "is_array", "length", "like",
    "reduce", "stack", "to_bits", "to_host",
]  # fmt: skip


def _engine(value: Any) -> Any:
    return engine_of(value.__class__)[1]


def is_array(value: Any) -> bool:
    """Whether `value` is an array or array scalar, NumPy's or an engine's."""
    return isinstance(value, np.ndarray | np.generic) or bool(engine_of(value.__class__)[0])


def detach(value: Any) -> Any:
    """`value` cut from its graph. It may share memory with `value`."""
    return _engine(value).detach(value)


def copy(value: Any) -> Any:
    """A detached copy on the same device, which later steps leave alone."""
    return engine_of(value.__class__)[1].copy(value)  # a monitor calls this at every step


def to_host(value: Any) -> NDArray[Any]:
    """`value` as a NumPy array, which may share its memory. bfloat16 becomes float32."""
    return _engine(value).to_host(value)  # type: ignore[no-any-return]


def like(value: Any, template: Any) -> Any:
    """`value`, a host array or one of the same engine, with `template`'s dtype and device."""
    return _engine(template).like(value, template)


def reduce(value: Any, how: str) -> Any:
    """One scalar for all of `value`, on its device, in at least single precision.

    `how` is "sum", "mean", "std" (of the population), "min", "max", "norm" (Euclidean), or one of
    the counts "zeros" and "nonfinite".
    """
    if how not in REDUCTIONS:
        raise ConfigError.unknown("reduction", how, REDUCTIONS)
    return _engine(value).reduce(value, how)


def stack(values: Sequence[Any]) -> Any:
    """Detached arrays of one engine and shape, joined on a new first axis, on their device."""
    return _engine(values[0]).stack(values)


def graph(values: Sequence[Any]) -> Graph:
    """The graph behind values that no trainer made. In a run, use `Updater.graph`."""
    return _engine(values[0]).graph(values)  # type: ignore[no-any-return]


class Bits(NamedTuple):
    """An array's exact content on the host.

    `dtype` is NumPy's name for it, or the engine's where NumPy has none ("bfloat16"); `array`
    then holds the same bits as unsigned integers. `engine` is "" for a NumPy array.
    """

    array: NDArray[Any]
    dtype: str
    engine: str


def to_bits(value: Any) -> Bits:
    """What it takes to store `value` exactly. On the CPU it shares `value`'s memory."""
    name, engine = engine_of(value.__class__)
    return Bits(*engine.to_bits(value), name)


def from_bits(bits: Bits) -> Any:
    """The array that `to_bits` was given, on the host. It may share `bits`' memory."""
    return engine_named(bits.engine).from_bits(bits.array, bits.dtype)


def fields(batch: Any) -> Iterator[tuple[str, Any]]:
    """Each array in a nest of tuples, lists and mappings, with its path: "0", "image", "1/mask"."""
    return _fields(batch, "")


def _fields(batch: Any, path: str) -> Iterator[tuple[str, Any]]:
    if is_array(batch):
        yield path or "0", batch
    elif isinstance(batch, Mapping | tuple | list):
        names = getattr(batch, "_fields", range(len(batch)))
        items = batch.items() if isinstance(batch, Mapping) else zip(names, batch, strict=True)
        for name, item in items:
            yield from _fields(item, f"{path}/{name}" if path else str(name))


def length(batch: Any) -> int:
    """The length of a batch's first array, or 1 without one."""
    if batch.__class__ in (tuple, list) and batch and (shape := getattr(batch[0], "shape", None)):
        return shape[0]  # type: ignore[no-any-return]
    if batch is None or batch.__class__ is int:
        return 1
    return next((len(array) for _, array in fields(batch) if array.shape), 1)
