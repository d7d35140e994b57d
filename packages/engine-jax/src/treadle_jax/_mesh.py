"""The mesh that a model is on, and how batches get there. JAX does the rest."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from treadle import ConfigError, World, arrays
from treadle_jax import _global
from treadle_jax._engine import replicated
from treadle_jax._world import JaxWorld


class Joined(NamedTuple):
    """One batch of all the processes' examples."""

    arrays: Any
    weight: float | None
    watching: bool = True  # inner values can be had, which takes every process
    #: Whether this process reports the results, which are the same in all.
    speaks: bool = True
    #: This process's examples among `size`, or None if it has all.
    rows: Any = None
    size: int = 0


class _Share(NamedTuple):
    counts: bool
    examples: int
    weight: float | None
    shapes: list[tuple[int, ...]]
    watching: bool


def mesh_of(leaves: Iterable[Any], batch_sharding: Any) -> "Mesh | None":
    if batch_sharding is not None and not isinstance(batch_sharding, NamedSharding):
        raise ConfigError(
            "batch_sharding must be a jax.sharding.NamedSharding, such as NamedSharding(mesh, "
            f'PartitionSpec("data")), not a {type(batch_sharding).__name__}'
        )
    found = (getattr(leaf, "sharding", None) for leaf in leaves)
    several = [each for each in found if isinstance(each, NamedSharding) and each.num_devices > 1]
    if not (shardings := [*filter(None, [batch_sharding]), *several]):
        return None
    if any(each.device_set != shardings[0].device_set for each in shardings):
        raise ConfigError(
            "the parameters, the state and batch_sharding must be on the same devices: make one "
            "mesh, and use it for all. Pipelines across meshes are not supported."
        )
    return Mesh(shardings[0].mesh, batch_sharding)


class Mesh:
    def __init__(self, mesh: Any, batch_sharding: NamedSharding | None) -> None:
        self._mesh, self._spec = mesh, tuple(batch_sharding.spec) if batch_sharding else None
        self.replicated = self._sharding(())
        #: Whether it has other processes' devices.
        self.spans = not self.replicated.is_fully_addressable
        # Which of the batch's slices each process's devices take.
        slices: Any = self._sharding((self._spec or ())[:1]).devices_indices_map((mesh.size,))
        starts = sorted({index[0].start or 0 for index in slices.values()})
        held: dict[int, set[int]] = {}
        for device, index in slices.items():
            held.setdefault(device.process_index, set()).add(starts.index(index[0].start or 0))
        # A World numbers the shares in the order of its ranks, whatever the order of the devices.
        shares = list(dict.fromkeys(tuple(sorted(held[process])) for process in sorted(held)))
        self._slices, self._own = len(starts), sorted(held.get(jax.process_index(), ()))
        even = sum(map(len, shares)) == len(starts) and len(set(map(len, shares))) == 1
        if self.spans and not (even and len(held) == jax.process_count()):
            raise ConfigError(
                "the mesh must have devices of every process, and batch_sharding must give any "
                "two processes either the same rows of a batch, or equally many different ones"
            )
        self.data_rank, self.data_size = shares.index(tuple(self._own)), len(shares)
        self.world = JaxWorld((self.data_rank, self.data_size)) if self.spans else World()

    def _sharding(self, axes: Iterable[Any]) -> NamedSharding:
        return NamedSharding(self._mesh, PartitionSpec(*axes))  # type: ignore[no-untyped-call]

    def placed(self, leaf: jax.Array) -> Any:
        """A leaf that is not on the mesh yet is replicated."""
        if leaf.sharding.device_set == self.replicated.device_set and leaf.committed:
            return leaf
        return replicated(leaf, self.replicated)

    def local(self, value: Any) -> Any:
        """A program's result, whole, as an array of this process's alone."""
        if not _global.is_global(value):
            return value
        whole = value if value.is_fully_replicated else jax.device_put(value, self.replicated)
        return whole.addressable_data(0)

    def own_rows(self, tree: Any, joined: Joined) -> Any:
        """Results with a row for each example, cut down to this process's examples."""

        def cut(value: Any) -> Any:
            value = self.local(value)
            fits = joined.rows is not None and value.shape[:1] == (joined.size,)
            return jnp.asarray(np.asarray(value)[joined.rows]) if fits else value

        return jax.tree.map(cut, tree)

    def join(self, batch: Any, counts: bool, weight: float | None, watching: bool) -> Joined:
        """A filler is a batch that does not count. With several processes, it is a collective."""
        if not self.spans:
            return Joined(jax.tree.map(self._put, batch), weight if counts else 0)
        leaves, structure = jax.tree.flatten(batch)
        shapes = [np.shape(leaf) for leaf in leaves]
        mine = _Share(counts, arrays.length(batch), weight, shapes, watching)
        shares = self.world.gather_data(mine)
        # Nothing counts when a plugin evaluates only in order to watch.
        real = {r: x for r, x in enumerate(shares) if x.counts} or dict(enumerate(shares))
        watching = all(x.watching for x in shares)
        first = min(real)
        if self.data_size == 1 or any(map(_global.is_global, leaves)):  # it is whole already
            whole = jax.tree.map(self._put, batch)
            return Joined(whole, real[first].weight, watching, self.data_rank == first)
        lengths = [x.examples for x in real.values()]
        step, rest = divmod(mine.examples, len(self._own))
        alike = len(real) == len(shares) and all(x.shapes == shapes for x in shares)
        if alike and not rest and all(shape[:1] == (mine.examples,) for shape in shapes):
            leaves = [self._from_local(leaf, sum(lengths)) for leaf in leaves]
            rows = np.concatenate([np.arange(at * step, (at + 1) * step) for at in self._own])
        else:  # such as an epoch's last batch
            sent = self.world.gather_data(list(map(np.asarray, leaves)))
            columns = zip(*(sent[rank] for rank in real), strict=True)
            leaves = [self._put(_concatenated(parts, lengths)) for parts in columns]
            rows = np.flatnonzero(np.repeat(list(real), lengths) == self.data_rank)
        total = sum(x.examples if x.weight is None else x.weight for x in real.values())
        whole = jax.tree.unflatten(structure, leaves)
        return Joined(whole, total, watching, self.data_rank == first, rows, sum(lengths))

    def constrained(self, batch: Any) -> Any:
        """Inside a program, where rows that do not divide can be shared out too."""
        if self._spec is None or set(self._mesh.axis_types) != {jax.sharding.AxisType.Auto}:
            return batch

        def shared_out(leaf: Any) -> Any:
            sharding = self._sharding((self._spec or ())[: leaf.ndim])
            return jax.lax.with_sharding_constraint(leaf, sharding)  # type: ignore[no-untyped-call]

        return jax.tree.map(shared_out, batch)

    def _fitting(self, shape: tuple[int, ...]) -> NamedSharding:
        """`batch_sharding`, without the axes that do not divide this shape."""

        def divides(size: int, axes: Any) -> bool:
            names = axes if isinstance(axes, tuple) else [axes] * (axes is not None)
            return size % np.prod([self._mesh.shape[name] for name in names], dtype=int) == 0  # type: ignore[no-any-return]

        pairs = zip(shape, self._spec or (), strict=False)
        return self._sharding(axes if divides(size, axes) else None for size, axes in pairs)

    def _put(self, leaf: Any) -> Any:
        if self._spec is None or not np.ndim(leaf) or _global.is_global(leaf):
            return leaf
        sharding = self._fitting(leaf.shape)
        return (
            _global.spread(np.asarray(leaf), sharding)
            if self.spans
            else jax.device_put(leaf, sharding)
        )

    def _from_local(self, leaf: Any, size: int) -> jax.Array:
        leaf, step = np.asarray(leaf), size // self._slices

        def read(offset: _global.Box, shape: _global.Box) -> Any:
            starts = (self._own.index(offset[0] // step) * step, *offset[1:])
            return leaf[tuple(slice(at, at + n) for at, n in zip(starts, shape, strict=True))]

        shape = (size, *leaf.shape[1:])
        return _global.assembled(read, shape, self._fitting(shape))


def _concatenated(parts: tuple[Any, ...], counts: list[int]) -> Any:
    """One field of each process's batch. One that has no row for each example must be the same."""
    if all(part.shape[:1] == (count,) for part, count in zip(parts, counts, strict=True)):
        if len({part.shape[1:] for part in parts}) == 1:
            return np.concatenate(parts)
    elif all(np.array_equal(part, parts[0]) for part in parts):
        return parts[0]
    raise ConfigError(
        f"the processes' batches cannot be joined into one: a field has the shapes "
        f"{[part.shape for part in parts]}. Give it a row for each example, padded to one length "
        "in every process, or the same value in all."
    )
