"""A plain `optimizer.update(model)` in a hand-written loop, sent through the updater."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from ._optimizer import Optimizer


@contextmanager
def standing_in(
    optimizers: Mapping[str, Optimizer], update: Callable[[str, Any], object]
) -> Iterator[None]:
    """A block in which each optimizer's `update(parameters)` is `update(name, parameters)`."""
    for name, optimizer in optimizers.items():
        vars(optimizer)["update"] = partial(update, name)
    try:
        yield
    finally:
        for optimizer in optimizers.values():
            del vars(optimizer)["update"]
