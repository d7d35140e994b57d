"""Many small arrays held as one.

Passing an array in and out of a jitted call costs a few microseconds whatever its size. Biases,
counters and their moments are most of a model's arrays, and for them that is more than a copy.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from treadle_jax._engine import is_key

Leaves = list[jax.Array]
_SMALL = 16_384  # bytes


class Layout(NamedTuple):
    """Buffers are the `loose` leaves as they are, and then one flat array for each of `packs`."""

    shapes: tuple[tuple[int, ...], ...]
    loose: tuple[int, ...]
    packs: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, leaves: Leaves, apart: Sequence[int]) -> "Layout":
        """A leaf that the user has put on a device, or sharded, stays loose."""
        by_dtype: dict[Any, list[int]] = {}
        for i, leaf in enumerate(leaves):
            if not (is_key(leaf) or leaf.committed or leaf.nbytes > _SMALL or i in apart):
                by_dtype.setdefault(leaf.dtype, []).append(i)
        packs = tuple(tuple(places) for places in by_dtype.values() if len(places) > 1)
        loose = sorted(set(range(len(leaves))).difference(*packs))
        return cls(tuple(leaf.shape for leaf in leaves), tuple(loose), packs)

    def pack(self, leaves: Sequence[jax.Array]) -> Leaves:
        packed = [_joined([leaves[i] for i in places]) for places in self.packs]
        return [leaves[i] for i in self.loose] + packed

    def unpack(self, buffers: Leaves) -> Leaves:
        leaves = dict(zip(self.loose, buffers, strict=False))
        for places, flat in zip(self.packs, buffers[len(self.loose) :], strict=True):
            parts = _parted(flat, tuple(self.shapes[i] for i in places))
            leaves.update(zip(places, parts, strict=True))
        return [leaves[i] for i in range(len(leaves))]


@jax.jit
def _joined(leaves: Leaves) -> jax.Array:
    return jnp.concatenate([leaf.ravel() for leaf in leaves])


@functools.partial(jax.jit, static_argnums=1)
def _parted(flat: jax.Array, shapes: tuple[tuple[int, ...], ...]) -> Leaves:
    parts = jnp.split(flat, np.cumsum([math.prod(shape) for shape in shapes[:-1]]))
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
