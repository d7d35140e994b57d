"""Keeping the copies of a model on several ranks equal."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from treadle import World

from ._arrays import Array
from ._model import Model
from ._parameter import Buffer, Parameter, is_sized, reseed, seed_of


def broadcast(model: Model, world: World) -> None:
    """Give every rank rank 0's values, and its seeds for those that are yet to be allocated."""
    values = model.current().values
    own = (
        {n: p.data if is_sized(p) else seed_of(p) for n, p in values.items()}
        if not world.rank
        else {}
    )
    for name, value in world.broadcast(own).items():
        if isinstance(value, int):
            reseed(values[name], value)
        elif world.rank:
            values[name].assign(value)


class Averager:
    """Averages one optimizer's gradients in a flat all-reduce, which carries rank 0's buffers too.

    A branch that only some ranks take leaves the others without that gradient, or even without
    the parameter. So the ranks keep an agreed layout, and a flag in the same array extends it.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._layout: dict[str, Parameter] = {}
        self._flat: Array | None = None

    def average(self, model: Model, parameters: Mapping[str, Parameter], weight: float) -> float:
        """Turn each rank's sums of weighted gradients into their mean over all ranks' `weight`.

        It returns that total weight.
        """
        mine = {name: p for name, p in parameters.items() if p.grad is not None}
        mine |= {
            name: p
            for name, p in model.values.items()
            if isinstance(p, Buffer) and is_sized(p) and p.dtype.kind == "f"
        }
        while self._flat is None or (total := self._exchange(self._flat, mine, weight)) is None:
            self._extend(model, mine)
        return total

    def _extend(self, model: Model, mine: Mapping[str, Parameter]) -> None:
        names = set(self._layout)
        for theirs in self._world.gather({n: (p.shape, p.dtype) for n, p in mine.items()}):
            names.update(theirs)
            for name, (shape, dtype) in theirs.items():
                model.values[name].allocate(shape, dtype)
        self._layout = {name: model.values[name] for name in sorted(names)}
        dtype = np.result_type(np.float32, *{p.dtype for p in self._layout.values()})
        self._flat = np.empty(sum(p.size + 1 for p in self._layout.values()) + 2, dtype)

    def _exchange(self, flat: Array, mine: Mapping[str, Parameter], weight: float) -> float | None:
        """The total weight, or None if the layout must grow first."""
        # Each parameter's values are followed by a count of the ranks that had any.
        start = 0
        for p in self._layout.values():
            end = start + p.size
            given = (None if self._world.rank else p.data) if isinstance(p, Buffer) else p.grad
            flat[start:end] = 0 if given is None else given.reshape(-1)
            flat[end], start = given is not None, end + 1
        flat[-2:] = weight, not mine.keys() <= self._layout.keys()
        flat = self._world.sum(flat)
        if flat[-1]:
            return None
        start, share = 0, 1 / (float(flat[-2]) or 1)
        for p in self._layout.values():
            end = start + p.size
            total = flat[start:end].reshape(p.shape)
            if isinstance(p, Buffer):
                p.data[...] = total
            elif flat[end]:
                p.grad = np.multiply(
                    total, share, np.empty_like(p.data) if p.grad is None else p.grad
                )
            start = end + 1
        return float(flat[-2])
