"""Batches from arrays or from a dataset, in an order that can be resumed."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle import arrays
from treadle._errors import ConfigError
from treadle._step.reports import context


def stack_examples(examples: list[Any]) -> Any:
    """Examples as one batch: tuples and dicts field by field, numbers and arrays stacked."""
    first = examples[0]
    if isinstance(first, Mapping):
        return {key: stack_examples([example[key] for example in examples]) for key in first}
    if isinstance(first, tuple):
        columns = (stack_examples(list(column)) for column in zip(*examples, strict=True))
        return getattr(type(first), "_make", tuple)(columns)
    if not (arrays.is_array(first) or isinstance(first, int | float | list)):
        return examples
    try:
        return arrays.stack(examples)
    except (ValueError, RuntimeError) as error:
        raise ConfigError(
            f"examples of different shapes cannot be stacked ({error}): "
            "give SerialIterator a `collate` function that pads them"
        ) from None


class SerialIterator:
    """Cuts a dataset into batches, in an order that can be resumed without reading it again.

    With several processes, each takes its own `batch_size` examples in every step.

    Args:
        dataset: An array, a tuple or dict of equally long arrays, or any object with `__len__`
            and `__getitem__`.
        batch_size: The number of examples in a batch. The last batch may have fewer.
        shuffle: Use a new random order in each epoch.
        drop_last: Leave out the last batch if it is short.
        collate: A function that makes a batch from a list of examples. The default stacks
            numbers and arrays, field by field.

    Attributes:
        dataset: As given.
        batch_size: As given.
        shuffle: As given.
        drop_last: As given.
        collate: As given.
        treadle_ignore: The names of a subclass's attributes that should not be saved.

    Example:
        >>> list(SerialIterator(np.arange(5), batch_size=2))
        [array([0, 1]), array([2, 3]), array([4])]
    """

    treadle_ignore: Any = ()

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        shuffle: bool = False,
        drop_last: bool = False,
        collate: Callable[[list[Any]], Any] = stack_examples,
    ) -> None:
        whole = isinstance(batch_size, int | np.integer) and not isinstance(batch_size, bool)
        if not whole or batch_size < 1:
            raise ConfigError(f"batch_size is a whole number, 1 or more, not {batch_size!r}")
        self.dataset, self.batch_size, self.collate = dataset, int(batch_size), collate
        self.shuffle, self.drop_last = shuffle, drop_last
        self._count()
        self._seed: int | None = None
        self._passes = self._position = 0  # passes begun, and examples taken from the newest
        self._resuming = False

    def _count(self) -> int:
        columns: list[Any] = []
        self._each(columns.append)
        for column in columns:
            if not (hasattr(column, "__len__") and hasattr(column, "__getitem__")):
                raise ConfigError(
                    "SerialIterator takes a tuple or dict of arrays, or an object with __len__ "
                    f"and __getitem__; a {type(column).__name__} is neither"
                )
        lengths = [len(column) for column in columns]
        if len(set(lengths)) > 1:
            raise ConfigError(f"the dataset's arrays must be equally long, not {lengths}")
        return lengths[0] if lengths else 0

    def __len__(self) -> int:
        whole, rest = divmod(self._count(), self.batch_size * context.world.data_size)
        return whole + bool(rest and not self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        if context.isolation:  # an observer's pass must not move the training position
            return self._batches(self._order([0]), 0, training=False)
        if self.shuffle and self._seed is None:
            self._seed = context.world.broadcast(int(np.random.randint(2**31)))
        if not self._resuming:
            self._passes, self._position = self._passes + 1, 0
        self._resuming = False
        order = self._order([self._seed or 0, self._passes])
        return self._batches(order, self._position, training=True)

    def _order(self, seed: list[int]) -> NDArray[Any]:
        count = self._count()
        return np.random.default_rng(seed).permutation(count) if self.shuffle else np.arange(count)

    def _batches(self, order: NDArray[Any], start: int, training: bool) -> Iterator[Any]:
        world, number = context.world, self._passes
        stride = self.batch_size * world.data_size
        for first in range(start, len(self) * stride, stride):
            indices = order[first + world.data_rank : first + stride : world.data_size]
            if len(indices):
                batch = self._batch(indices)
            elif training:  # every rank must take the step
                batch = context.filler = self._batch(order[: self.batch_size])
            else:
                continue
            if training:  # only now, as the read may fail; and another pass may have been opened
                self._passes, self._position = number, first + stride
            yield batch
        if training:
            self._position = 0

    def _batch(self, indices: NDArray[Any]) -> Any:
        dataset = self.dataset
        if self.collate is not stack_examples:
            return self.collate([self._each(lambda c, i=i: c[i]) for i in indices.tolist()])
        if type(dataset) is tuple:
            return tuple([_take(column, indices) for column in dataset])
        return self._each(lambda column: _take(column, indices))

    def _each(self, pick: Callable[..., Any]) -> Any:
        dataset = self.dataset
        if isinstance(dataset, Mapping):
            return {key: pick(column) for key, column in dataset.items()}
        if isinstance(dataset, tuple):
            return getattr(type(dataset), "_make", tuple)(map(pick, dataset))
        return pick(dataset)

    def state_dict(self) -> dict[str, Any]:
        """Return the seed and the position in the data."""
        return {"seed": self._seed, "passes": self._passes, "position": self._position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass start at a saved position.

        Args:
            state: What `state_dict` returned.
        """
        self._seed, self._passes, self._position = state["seed"], state["passes"], state["position"]
        self._resuming = self._position > 0


def _take(column: Any, indices: NDArray[Any]) -> Any:
    if type(column) is np.ndarray and column.flags.c_contiguous:
        return column.take(indices, 0)  # quicker than indexing
    if arrays.is_array(column):
        return column[indices]
    return stack_examples([column[index] for index in indices.tolist()])
