"""What the core needs of a framework: its arrays and its random state."""

import functools
import sys
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle import _discovery
from treadle._engine.graph import Graph
from treadle._engine.world import World
from treadle._errors import ConfigError

REDUCTIONS: dict[str, Callable[[NDArray[Any]], Any]] = {
    "sum": lambda x: x.sum(dtype=np.float64),
    "mean": lambda x: x.mean(dtype=np.float64),
    "std": lambda x: x.std(dtype=np.float64),
    "min": np.min,
    "max": np.max,
    "norm": lambda x: np.sqrt(np.square(x, dtype=np.float64).sum()),
    "zeros": lambda x: x.size - np.count_nonzero(x),
    "nonfinite": lambda x: x.size - np.count_nonzero(np.isfinite(x)),
}


class Engine:
    """For engine authors: tells Treadle how to handle a framework's arrays and random state.

    Register a subclass in the entry point group `treadle.engines`, under the framework's import
    name. The default methods handle NumPy arrays. The array methods implement the functions of
    the same names in `treadle.arrays`.

    Attributes:
        array_types: The framework's array classes.
        generator_types: Its random generator classes. Treadle finds and saves their instances.

    Example:
        >>> class Box:
        ...     data = np.arange(3)
        >>> class BoxEngine(Engine):
        ...     array_types = (Box,)
        ...
        ...     def to_host(self, value):
        ...         return value.data
        >>> float(BoxEngine().reduce(Box(), "sum"))
        3.0
    """

    array_types: tuple[type, ...] = ()
    generator_types: tuple[type, ...] = ()

    def seed(self, seed: int) -> None:
        """Seed the framework's global generators.

        Args:
            seed: The seed.
        """

    def get_random_state(self, generator: Any = None) -> Any:
        """Return a copy of a generator's state, or None if there is no such state.

        Args:
            generator: One of `generator_types`, or None for the framework's global state.
        """

    def set_random_state(self, state: Any, generator: Any = None) -> None:
        """Restore a generator's state.

        Args:
            state: What `get_random_state` returned.
            generator: One of `generator_types`, or None for the framework's global state.
        """

    # A framework's data loaders may feed any updater, so they are its engine's business.

    def begin_pass(self, data: Iterable[Any], number: int, world: World) -> None:
        """Prepare the training data for a new pass. It is called for any framework's data.

        Args:
            data: The training data.
            number: The number of the pass, from 0.
            world: The processes that train together.
        """

    def resuming(self, data: Iterable[Any]) -> None:
        """Warn if data cannot be resumed exactly. Any random draws made here are undone.

        Args:
            data: The training data that is about to be resumed, or an iterable inside it.
        """

    def _restart_workers(self, data: Iterable[Any]) -> None:
        """A resume is past the first pass: start the workers that would be left from it."""

    def _why_replay(self, data: Iterable[Any], inner: bool) -> str | None:
        """Why loading this loader's state in mid-pass would not be exact, or None.

        Unless it is `inner`, it will be iterated under the random state in which its pass began.
        """
        return None

    def _loader_traits(self, data: Iterable[Any]) -> set[str] | None:
        """The traits of one of the framework's loaders, or None for other data.

        "planned": a pass's order is fixed when it opens. "estimated": the length may be wrong.
        "stateful": it has a state of its own, about which `_why_replay` is asked.
        """
        return None

    def sample_of(self, data: Iterable[Any]) -> Any:
        """Return a few examples from one of the framework's loaders, or None for other data.

        Ranks compare them to detect a shuffling loader that gives every rank the same dataset.
        Any random draws made here are undone.

        Args:
            data: The training data.
        """

    def drop_workers(self, data: Iterable[Any]) -> None:
        """Make a loader start new workers in its next pass, as a signal may have killed them.

        Args:
            data: Evaluation data.
        """

    # The search for what a run changes.

    def attributes(self, value: Any) -> dict[str, Any] | None:
        """Return the attributes to search for changed values, or None for another library's object.

        A name that begins with "#" is followed, but not compared. Under "#state", you can give a
        pair of functions that get and set the rest of the object's state.

        Args:
            value: Any object that the search has reached.
        """

    def checksum(self, value: Any) -> int | None:
        """Return a number that changes with an array's content, or None if it is immutable.

        Args:
            value: An array.
        """
        array = self.to_host(value)
        fixed = array.dtype.hasobject or isinstance(value, np.memmap) or not array.flags.writeable
        return (
            None if fixed else zlib.crc32(np.ascontiguousarray(array).reshape(-1).view("u1").data)
        )

    def assign(self, array: Any, value: Any) -> None:
        """Overwrite an array's content in place.

        Args:
            array: The array to change.
            value: The new content, which may have come from a file.
        """
        self.to_host(array)[...] = value

    def placement(self, value: Any) -> Any:
        """Return what a file would lose of an array, such as its device, as plain values or None.

        Args:
            value: An array.
        """

    def placed(self, value: Any, placement: Any) -> Any:
        """Return an array from a file as it was before saving, such as on its device.

        Args:
            value: The array from the file.
            placement: What `placement` returned for it.
        """
        return value

    # Arrays.

    def detach(self, value: Any) -> Any:
        """Implement `arrays.detach`.

        Args:
            value: An array.
        """
        return value

    def copy(self, value: Any) -> Any:
        """Implement `arrays.copy`.

        Args:
            value: An array.
        """
        value = self.detach(value)
        return value.copy() if isinstance(value, np.ndarray) else value

    def to_host(self, value: Any) -> NDArray[Any]:
        """Implement `arrays.to_host`.

        Args:
            value: An array.
        """
        return np.asarray(self.detach(value))

    def like(self, value: Any, template: Any) -> Any:
        """Implement `arrays.like`.

        Args:
            value: A NumPy array, or one of this engine's.
            template: The array whose dtype and device the result has.
        """
        return np.asarray(value, self.to_host(template).dtype)

    def reduce(self, value: Any, how: str) -> Any:
        """Implement `arrays.reduce`.

        Args:
            value: An array.
            how: The name of the reduction.
        """
        with np.errstate(all="ignore"):  # a NaN is a result here, not a mishap
            return REDUCTIONS[how](self.to_host(value))

    def stack(self, values: Sequence[Any]) -> Any:
        """Implement `arrays.stack`.

        Args:
            values: Arrays of the same shape.
        """
        return np.array([self.detach(value) for value in values])

    def to_bits(self, value: Any) -> tuple[NDArray[Any], str]:
        """Implement `arrays.to_bits`: return the `array` and `dtype` of the `Bits`.

        Args:
            value: An array.
        """
        array = self.to_host(value)
        return array, array.dtype.name

    def from_bits(self, array: NDArray[Any], dtype: str) -> Any:
        """Implement `arrays.from_bits`.

        Args:
            array: As in `Bits`.
            dtype: As in `Bits`.
        """
        return array

    def layout(self, value: Any) -> dict[str, Any] | None:
        """Implement `arrays.layout`.

        Args:
            value: An array.
        """
        return None

    def to_shards(self, value: Any) -> list[tuple[tuple[int, ...], Any]]:
        """Implement `arrays.to_shards`, with the engine's arrays in place of `Bits`.

        Args:
            value: An array.
        """
        return [((0,) * len(value.shape), value)]

    def from_shards(
        self, read: Callable[..., Any], shape: tuple[int, ...], template: Any, layout: Any
    ) -> Any:
        """Implement `arrays.from_shards`.

        Args:
            read: Takes an offset and a shape, and returns that part as `from_bits`' arguments.
            shape: The shape of the whole array.
            template: A sharded array with the layout to use, or None.
            layout: Another layout on the template's mesh, or None.
        """
        return self.from_bits(*read((0,) * len(shape), shape))

    def graph(self, values: Sequence[Any]) -> Graph:
        """Implement `arrays.graph`.

        Args:
            values: Arrays that carry an autodiff graph.
        """
        raise ConfigError(f"a {type(values[0]).__name__} carries no graph")


_HOST = Engine()
_loaded: dict[str, Engine] = {}


@functools.lru_cache(maxsize=1)
def _names(path: tuple[str, ...]) -> list[str]:
    return [point.name for point in _discovery.installed(_discovery.ENGINES)]


def engines() -> dict[str, Engine]:
    """The engines of the frameworks that have been imported so far."""
    for name in _names(tuple(sys.path)):
        if name not in _loaded and name in sys.modules:
            _loaded[name] = _discovery.load(_discovery.ENGINES, name)()
    return _loaded


@functools.cache
def engine_of(cls: type) -> tuple[str, Engine]:
    """The engine of an array type and its name, which is "" for NumPy's own and for no array."""
    if not issubclass(cls, np.ndarray | np.generic | int | float | str | tuple | list | dict):
        for name, engine in engines().items():
            if issubclass(cls, engine.array_types):
                return name, engine
    return "", _HOST


def engine_named(name: str) -> Engine:
    if name and name not in engines():
        raise ConfigError(f"{name} arrays need that framework imported and its engine installed")
    return _loaded[name] if name else _HOST
