"""Operations that work on the arrays of every engine, and on NumPy arrays and Python numbers.

A sharded array stands for its whole value. `reduce`, `to_host` and `to_bits` need the other
ranks' parts of it, so all ranks must call them.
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
    """Return an array without its autodiff graph. The result may share memory with the original.

    Args:
        value: An array.

    Example:
        >>> detach(np.ones(2))
        array([1., 1.])
    """
    return _engine(value).detach(value)


def copy(value: Any) -> Any:
    """Return a detached copy on the same device. Later steps do not change it.

    Args:
        value: An array.

    Example:
        >>> weights = np.zeros(2)
        >>> before = copy(weights)
        >>> weights += 1
        >>> before
        array([0., 0.])
    """
    return engine_of(value.__class__)[1].copy(value)  # a monitor calls this at every step


def to_host(value: Any) -> NDArray[Any]:
    """Return an array as a NumPy array, which may share its memory. bfloat16 becomes float32.

    Args:
        value: An array.

    Example:
        >>> to_host(0.5)
        array(0.5)
    """
    return _engine(value).to_host(value)  # type: ignore[no-any-return]


def like(value: Any, template: Any) -> Any:
    """Convert an array to the engine, dtype and device of another.

    Args:
        value: A NumPy array, or an array of the same engine as `template`.
        template: The array to match.

    Example:
        >>> like(np.arange(2), np.zeros(1, np.float32))
        array([0., 1.], dtype=float32)
    """
    return _engine(template).like(value, template)


def reduce(value: Any, how: str) -> Any:
    """Reduce an array to one scalar, on its device and in at least single precision.

    Args:
        value: An array.
        how: "sum", "mean", "std" (of the population), "min", "max" or "norm" (Euclidean).
            "zeros" and "nonfinite" count such elements.

    Example:
        >>> float(reduce(np.array([3.0, 4.0]), "norm"))
        5.0
    """
    if how not in REDUCTIONS:
        raise ConfigError.unknown("reduction", how, REDUCTIONS)
    return _engine(value).reduce(value, how)


def stack(values: Sequence[Any]) -> Any:
    """Join arrays along a new first axis. The result is detached, and on their device.

    Args:
        values: Arrays of the same engine and shape.

    Example:
        >>> stack([np.zeros(3), np.ones(3)]).shape
        (2, 3)
    """
    return _engine(values[0]).stack(values)


def graph(values: Sequence[Any]) -> Graph:
    """Return the `Graph` that computed some values. During a run, use `Updater.graph` instead.

    Args:
        values: Arrays that carry an autodiff graph.

    Example:
        >>> from treadle_numpy import Variable
        >>> x = Variable(np.ones(2), requires_grad=True)
        >>> [node.kind for node in graph([x.sum()]).nodes]
        ['input', 'operation', 'value']
    """
    return _engine(values[0]).graph(values)  # type: ignore[no-any-return]


class Bits(NamedTuple):
    """The exact content of an array, in host memory.

    Args:
        array: The content. If NumPy lacks the dtype, it holds the same bits as unsigned integers.
        dtype: NumPy's name for the dtype, or else the engine's, such as "bfloat16".
        engine: The engine's name, or "" for a NumPy array.

    Example:
        >>> from_bits(Bits(np.arange(2.0), "float64", ""))
        array([0., 1.])
    """

    array: NDArray[Any]
    dtype: str
    engine: str


def to_bits(value: Any) -> Bits:
    """Return an array's exact content, for storing it. On the CPU, the memory is shared.

    Args:
        value: An array.

    Example:
        >>> to_bits(np.ones(2))
        Bits(array=array([1., 1.]), dtype='float64', engine='')
    """
    name, engine = engine_of(value.__class__)
    return Bits(*engine.to_bits(value), name)


def from_bits(bits: Bits) -> Any:
    """Rebuild an array from its `Bits`, in host memory, which the two may share.

    Args:
        bits: What `to_bits` returned.

    Example:
        >>> from_bits(to_bits(np.ones(2)))
        array([1., 1.])
    """
    return engine_named(bits.engine).from_bits(bits.array, bits.dtype)


def layout(value: Any) -> dict[str, Any] | None:
    """Return a sharded array's "mesh" and "placements" as JSON values, or None for other arrays.

    Args:
        value: An array.

    Example:
        >>> layout(np.ones(2)) is None
        True
    """
    return _engine(value).layout(value)  # type: ignore[no-any-return]


def to_shards(value: Any) -> list[tuple[tuple[int, ...], Bits]]:
    """Return this rank's parts of an array, as `(offset, bits)` pairs, without any communication.

    Args:
        value: An array. One that is not sharded has a single part.

    Example:
        >>> [(offset, bits.array) for offset, bits in to_shards(np.ones(2))]
        [((0,), array([1., 1.]))]
    """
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
    """Build a sharded array, with each rank reading only the parts that it will hold.

    Args:
        read: Takes an offset and a shape, and returns that part in memory of its own.
        shape: The shape of the whole array.
        engine: As in `Bits`.
        template: A sharded array with the layout to use. Without one, the array is read whole.
        layout: Another layout on the template's mesh. One from another mesh means replicated.

    Example:
        >>> from_shards(lambda offset, shape: to_bits(np.ones(shape)), (2,), "")
        array([1., 1.])
    """
    return engine_named(engine).from_shards(
        lambda offset, size: read(offset, size)[:2], tuple(shape), template, layout
    )


def fields(batch: Any) -> Iterator[tuple[str, Any]]:
    """Iterate over the arrays in a batch, each with its path, such as "0", "image" or "1/mask".

    Args:
        batch: An array, or any nesting of tuples, lists, mappings and objects such as dataclasses.

    Example:
        >>> [path for path, array in fields((np.ones(2), {"mask": np.ones(2), "name": "a"}))]
        ['0', '1/mask']
    """
    return ((path or "0", leaf) for path, leaf in nests.leaves(batch) if is_array(leaf))


def map_fields(
    function: Callable[[Any], Any], batch: Any, whole: Callable[[Any], bool] = lambda value: False
) -> Any:
    """Apply a function to every array in a batch, and keep the types of its containers.

    The original batch is not changed. A container in which nothing changes is not copied.

    Args:
        function: Takes an array, and returns its replacement.
        batch: As for `fields`.
        whole: Returns True for other values that `function` should get as they are.

    Example:
        >>> map_fields(lambda x: x * 2, {"x": np.arange(3), "name": "a"})
        {'x': array([0, 2, 4]), 'name': 'a'}
    """
    return nests.Mapper(function, whole)(batch)


def length(batch: Any) -> int:
    """Return the number of examples in a batch, or 1 if nothing in the batch shows it.

    The number is the batch's own `num_graphs` or `batch_size` if it has one. Otherwise it is the
    length that its fields share or, if they share none, the length of the first array.

    Args:
        batch: As for `fields`.

    Example:
        >>> length({"image": np.zeros((32, 8, 8)), "label": np.zeros(32)})
        32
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
