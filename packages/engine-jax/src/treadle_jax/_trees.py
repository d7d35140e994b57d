"""Pytrees as flat lists of named arrays, which is how an updater holds them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treadle import ConfigError, arrays
from treadle_jax._batches import path_name
from treadle_jax._engine import is_key
from treadle_jax._global import gathered, is_global
from treadle_jax._mesh import Mesh
from treadle_jax._packing import Layout, Leaves


def _leaf_names(paths: Sequence[Any]) -> list[str]:
    """A box around one array, as Flax's `Param` is, adds nothing to the array's name."""
    children, box = Counter(path[:-1] for path in paths), (jax.tree_util.GetAttrKey("value"),)
    return [path_name(p[:-1] if p[-1:] == box and children[p[:-1]] == 1 else p) for p in paths]


def is_injected(path: Sequence[Any]) -> bool:
    """Whether it is the path of a value that `optax.inject_hyperparams` keeps."""
    return tuple(path[-2:-1]) == (jax.tree_util.GetAttrKey("hyperparams"),)


def field_names(batch: Any) -> list[str]:
    return [path_name(path) or "0" for path, _ in jax.tree.leaves_with_path(batch)]


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def is_float(leaf: Any) -> bool:
    return _is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _own(leaf: Any) -> jax.Array:
    """A copy that may be donated. It is not weakly typed, or the second step would compile too."""
    array = jnp.array(leaf)
    return array.astype(array.dtype) if getattr(array, "weak_type", False) else array


def _local(leaf: Any) -> Any:
    """An array that is compiled in must be whole in every process."""
    if is_global(leaf) and is_key(leaf):
        data = jnp.asarray(gathered(jax.random.key_data(leaf)))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
    return gathered(leaf) if is_global(leaf) else leaf


class Tree:
    """A pytree whose changing `leaves` are held apart from its structure and its `fixed` arrays.

    `bare` names a tree that is a single array. In a tree of `parameters`, only floats change.
    """

    def __init__(
        self, tree: Any, bare: str, *, parameters: bool = False, mesh: Mesh | None = None
    ) -> None:
        pairs, structure = jax.tree.flatten_with_path(tree)
        self.structure: Any = structure
        self._all = [leaf for _, leaf in pairs]
        names = [name or bare for name in _leaf_names([path for path, _ in pairs])]
        for name, count in Counter(names).items():
            if count > 1:
                raise ConfigError(f"{count} leaves of one pytree are named {name!r}: rename one")
        if not parameters:
            changes = [_is_array(leaf) or isinstance(leaf, int | float) for leaf in self._all]
        else:
            # Python's floats train in a tree that jax.grad would take. Beside flags and
            # functions, as in Equinox's modules, they are settings such as a dropout rate.
            changes = [is_float(leaf) or isinstance(leaf, float) for leaf in self._all]
            changes = changes if all(changes) else [is_float(leaf) for leaf in self._all]
        self._places = [i for i, changing in enumerate(changes) if changing]
        self._fixed_places = [i for i, x in enumerate(self._all) if _is_array(x) and not changes[i]]
        self.paths = [pairs[i][0] for i in self._places]
        self.names = [names[i] for i in self._places]
        leaves = [_own(self._all[i]) for i in self._places]
        #: On a mesh, where each buffer stays. A program's results would otherwise go where the
        #: compiler likes, and a resumed run would compile another program.
        self.shardings = None
        if mesh is not None:
            leaves = list(map(mesh.placed, leaves))
            self.shardings = [leaf.sharding for leaf in leaves]
        self.mesh = mesh
        self.dtypes = [leaf.dtype for leaf in leaves]
        # A schedule sets a hyperparameter at every step, which is quick only if it stands alone.
        self.layout = Layout.of(leaves, [i for i, p in enumerate(self.paths) if is_injected(p)])
        #: The leaves as programs take and give them.
        self.buffers = self.layout.pack(leaves)
        self.fixed = {names[i]: _own(_local(self._all[i])) for i in self._fixed_places}
        for i in (*self._places, *self._fixed_places):
            self._all[i] = None

    @property
    def leaves(self) -> Leaves:
        return self.layout.unpack(self.buffers)

    def whole(self, leaves: Sequence[Any]) -> Any:
        """The pytree, with these for its changing leaves."""
        every = list(self._all)
        for i, leaf in zip(self._fixed_places, self.fixed.values(), strict=True):
            every[i] = leaf
        return self._filled(every, leaves)

    def changing(self, leaves: Sequence[Any]) -> Any:
        """The pytree with None for all that doesn't change, as an optimizer takes it."""
        return self._filled([None] * len(self._all), leaves)

    def _filled(self, every: list[Any], leaves: Sequence[Any]) -> Any:
        for i, leaf in zip(self._places, leaves, strict=True):
            every[i] = leaf
        return jax.tree.unflatten(self.structure, every)

    def leaves_of(self, tree: Any) -> Leaves:
        """The changing leaves of a pytree that has this one's structure."""
        every = self.structure.flatten_up_to(tree)
        return [every[i] for i in self._places]

    def take(self, prefix: str, values: Mapping[str, Any]) -> None:
        """Copy those of `values` that are this tree's, letting go of each old array in turn."""
        leaves, self.buffers = self.leaves, list(self.buffers)
        slots = {place: slot for slot, place in enumerate(self.layout.loose)}
        for i, key in enumerate(self.keys(prefix)):
            if key in values:
                leaves[i] = fitted(values[key], leaves[i])
                if i in slots:
                    self.buffers[slots[i]] = leaves[i]
        self.buffers = self.layout.pack(leaves)
        for name in self.fixed:
            if prefix + name in values:
                self.fixed[name] = fitted(values[prefix + name], self.fixed[name])

    def keys(self, prefix: str) -> list[str]:
        return [prefix + name for name in self.names]

    def named(self, prefix: str) -> dict[str, jax.Array]:
        return dict(zip(self.keys(prefix), self.leaves, strict=True))


def subtrees(tree: Any, path: str) -> Iterator[tuple[str, Any]]:
    """`tree` and every container in it by path, parents first."""
    children, _ = jax.tree.flatten_with_path(tree, is_leaf=lambda node: node is not tree)
    if children and children[0][0]:
        yield path, tree
        for key, child in children:
            yield from subtrees(child, f"{path}/{path_name(key)}")


def fitted(value: Any, template: jax.Array) -> Any:
    """A copy of `value` with the template's dtype and device."""
    if isinstance(value, jax.Array):
        return arrays.like(value, template).copy()
    return arrays.like(arrays.to_host(value), template)


def check_fit(kind: str, values: Mapping[str, Any], templates: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if name not in templates:
            raise ConfigError.unknown(kind, name, templates)
        given, expected = tuple(np.shape(value)), templates[name].shape
        if given != expected:
            raise ConfigError(f"the {kind} {name!r} has shape {expected}, and cannot take {given}")
        _check_usable(f"the {kind} {name!r}", value)


def _check_usable(what: str, value: Any) -> None:
    if isinstance(value, jax.Array):
        if value.is_deleted():
            raise ConfigError(
                f"{what} was given an array that a step has deleted: copy the array with "
                "treadle.arrays.copy if you keep it past a step"
            )
    elif arrays.to_host(value).dtype.kind in "OSUMm":
        raise ConfigError(f"{what} takes numbers, not {value!r:.60}")


def check_saved(
    part: str, values: Mapping[str, Any], templates: Mapping[str, Any], *, cast: bool
) -> None:
    """Every name must be there, with its shape. With `cast`, any dtype will do."""
    templates = dict(templates)
    for name, value in values.items():
        _check_usable(f"the {part}'s {name!r}", value)
        if cast and is_key(templates.get(name)) and not is_key(value):  # as plain weights hold it
            templates[name] = jax.random.key_data(templates[name])
    for name in {**templates, **values}:
        then, now = (
            (str(getattr(each[name], "dtype", "")), np.shape(each[name])) if name in each else None
            for each in (values, templates)
        )
        if then != now and not (cast and then and now and then[1] == now[1]):
            said = ["absent" if each is None else "{} {}".format(*each) for each in (then, now)]
            raise ConfigError(f"the {part} has changed: {name!r} was {said[0]}, and is {said[1]}")
