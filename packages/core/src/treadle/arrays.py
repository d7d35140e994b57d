"""Operations on any engine's arrays. Python's numbers and NumPy's arrays work too.

A sharded array stands for its whole value. `reduce`, `to_host` and `to_bits` then need the other
ranks' parts, so all ranks must call them.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from treadle._engine import counts, nests
from treadle._engine.engines import REDUCTIONS, engine_named, engine_of
from treadle._engine.graph import Graph
from treadle._engine.nests import is_array
from treadle._errors import ConfigError

__all__ = [
    "Bits", "copy", "detach", "fields", "from_bits", "from_shards", "graph", "is_array", "layout",
    "length", "like", "map_fields", "reduce", "stack", "to_bits", "to_host", "to_shards",
]  # fmt: skip


def _engine(value: Any) -> Any:
    return engine_of(value.__class__)[1]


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


def layout(value: Any) -> dict[str, Any] | None:
    """How a sharded array is spread, as its "mesh" and "placements" in JSON; else None."""
    return _engine(value).layout(value)  # type: ignore[no-any-return]


def to_shards(value: Any) -> list[tuple[tuple[int, ...], Bits]]:
    """The parts of an array that this rank has, each after its offset. Nothing is gathered."""
    parts = [(offset, to_bits(part)) for offset, part in _engine(value).to_shards(value)]
    # The bits may have an axis of their own, as a JAX key's do.
    return [(offset + (0,) * (bits.array.ndim - len(offset)), bits) for offset, bits in parts]


def from_shards(
    read: Callable[[tuple[int, ...], tuple[int, ...]], Bits],
    shape: Sequence[int],
    engine: str,
    template: Any = None,
    layout: dict[str, Any] | None = None,
) -> Any:
    """An array of which each rank reads only the parts that it is to hold.

    Args:
        read: Gives the part at an offset, of a shape, in memory that nothing else uses.
        shape: The whole array's.
        engine: As in `Bits`.
        template: A sharded array to lay it out like. Without one, it is read whole.
        layout: Another layout on the template's mesh. One from another mesh means replicated.

    Example:
        >>> from_shards(lambda offset, shape: to_bits(np.ones(shape)), (2,), "")
        array([1., 1.])
    """
    return engine_named(engine).from_shards(
        lambda offset, size: read(offset, size)[:2], tuple(shape), template, layout
    )


def fields(batch: Any) -> Iterator[tuple[str, Any]]:
    """Each array in a batch, with its path: "0", "image", "1/mask".

    It looks into tuples, lists, mappings and the attributes of objects, such as dataclasses.
    """
    return ((path or "0", leaf) for path, leaf in nests.leaves(batch) if is_array(leaf))


def map_fields(
    function: Callable[[Any], Any], batch: Any, whole: Callable[[Any], bool] = lambda value: False
) -> Any:
    """The batch with `function(array)` in place of each array, in containers of the same types.

    The batch itself is not changed. A container in which nothing changes is not copied.

    Args:
        function: Gives an array's replacement.
        batch: An array, or anything that `fields` looks into.
        whole: Picks other values for `function`. They are not looked into.

    Example:
        >>> from types import SimpleNamespace
        >>> import numpy as np
        >>> map_fields(lambda x: x * 2, SimpleNamespace(x=np.arange(3), name="a"))
        namespace(x=array([0, 2, 4]), name='a')
    """
    return nests.Mapper(function, whole)(batch)


def length(batch: Any) -> int:
    """The number of examples in a batch, or 1 if nothing in it tells.

    It is the batch's own `num_graphs` or `batch_size`, or else the length that its fields share.
    If they share none, it is the length of the first array.
    """
    kind = batch.__class__
    if kind is tuple or kind is list or kind is dict:  # the usual batch is arrays of one length
        try:
            size = None
            for item in batch.values() if kind is dict else batch:
                if size is None:
                    size = item.shape[0]
                elif (shape := getattr(item, "shape", None)) and shape[0] == size:
                    continue
                elif not _agrees(item, size):
                    break
            else:
                return 1 if size is None else size
        except (AttributeError, LookupError, TypeError, RuntimeError):
            pass
    elif kind is int or batch is None:
        return 1
    elif is_array(batch) and batch.ndim and not getattr(batch, "is_nested", False):
        return batch.shape[0]  # type: ignore[no-any-return]
    return counts.count(batch).number


def _agrees(item: Any, size: int) -> bool:
    """Whether a field that is no array, such as a list of names, leaves `size` as it is."""
    return item.__class__ is str or item is None or (nests.is_flat(item) and len(item) == size)
