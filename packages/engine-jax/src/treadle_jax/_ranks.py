"""Keeping the ranks of a data-parallel run alike."""

import numpy as np

from treadle import World, arrays
from treadle_jax._global import is_global
from treadle_jax._packing import Leaves
from treadle_jax._trees import is_float


def broadcast(world: World, leaves: Leaves) -> Leaves:
    """Rank 0's leaves, on every rank. One that is cut into parts has no copies to differ."""
    copied = [leaf for leaf in leaves if not is_global(leaf) or leaf.is_fully_replicated]
    sent = world.broadcast(None if world.rank else [arrays.to_host(leaf) for leaf in copied])
    new = {id(leaf): arrays.like(x, leaf) for x, leaf in zip(sent or [], copied, strict=True)}
    return [new.get(id(leaf), leaf) for leaf in leaves]


def average(
    world: World, gradients: Leaves, state: Leaves, weight: float
) -> tuple[Leaves, Leaves, bool]:
    """The weighted means over ranks, and whether any rank had a weight.

    What cannot be averaged in the state, such as a counter, is rank 0's.
    """
    floats = [*gradients, *filter(is_float, state)]
    *means, anything = world.mean([*map(arrays.to_host, floats), np.ones(1, "float32")], weight)
    averaged = map(arrays.like, means, floats)
    gradients = [next(averaged) for _ in gradients]
    others = [leaf for leaf in state if not is_float(leaf)]
    agreed = iter(broadcast(world, others) if others else [])
    return gradients, [next(averaged if is_float(x) else agreed) for x in state], bool(anything[0])
