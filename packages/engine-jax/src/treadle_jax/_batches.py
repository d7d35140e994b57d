"""Batches as a jitted step can take them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NoReturn

import jax
import numpy as np

from treadle import ConfigError, arrays


def path_name(path: Any) -> str:
    return jax.tree_util.keystr(tuple(path), simple=True, separator="/")


def batch_of_arrays(batch: Any) -> Any:
    """`batch` with other libraries' arrays made NumPy's, and containers that JAX lacks boxed."""

    def convert(path: Any, leaf: Any) -> Any:
        if (ready := _ready(leaf)) is None:
            raise ConfigError(
                f"the batch's field {path_name(path) or '0'!r} is a {type(leaf).__name__} that "
                "doesn't hold numbers, but a jitted step takes only numbers: encode it or drop it"
            )
        return ready

    return jax.tree.map_with_path(convert, batch)


def unboxed(batch: Any) -> Any:
    """What `batch_of_arrays` was given, with the values that the boxes hold now."""

    def opened(node: Any) -> Any:
        if not isinstance(node, _Box):
            return node
        return arrays.map_fields(lambda place: node.values[int(place)], node.form.outline)

    return jax.tree.map(opened, batch, is_leaf=lambda node: isinstance(node, _Box))


def _ready(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array | int | float):
        return leaf
    if _is_array(leaf) or not (isinstance(leaf, Mapping) or next(arrays.fields(leaf), None)):
        array = np.asarray(leaf)
        return None if array.dtype.kind in "OSUMm" else array
    return _boxed(leaf)


def _is_array(value: Any) -> bool:
    return arrays.is_array(value) or hasattr(type(value), "__array__")


@dataclass(frozen=True)
class _Form:
    """All of a container but its numbers. Another form means another compiled step."""

    names: tuple[str, ...]
    key: tuple[Any, ...]
    outline: Any = field(compare=False)  # the container, with each value's place for the value


@jax.tree_util.register_pytree_with_keys_class
@dataclass
class _Box:
    """Stands for a container, since registering the user's class would change JAX for all."""

    form: _Form
    values: list[Any]

    def tree_flatten_with_keys(self) -> tuple[Any, _Form]:
        keys = map(jax.tree_util.DictKey, self.form.names)
        return list(zip(keys, self.values, strict=True)), self.form

    @classmethod
    def tree_unflatten(cls, form: _Form, values: Any) -> "_Box":
        return cls(form, list(values))


class _LeftOut:
    """In place of what differs from batch to batch and is no number, so that none is stale."""

    __slots__ = ()

    def _refuse(self, *args: Any) -> NoReturn:
        raise ConfigError(
            "the loss uses a field of the batch that doesn't hold numbers, but a jitted step "
            "takes only numbers: encode the field"
        )

    __iter__ = __len__ = __getitem__ = __call__ = __eq__ = _refuse


def _boxed(container: Any) -> _Box:
    values: list[Any] = []
    key: list[Any] = []

    def is_leaf(value: Any) -> bool:
        key.append(type(value))
        if isinstance(value, Mapping):
            key.append(tuple(value))
        holds = isinstance(value, Mapping) or next(arrays.fields(value), None)
        return _is_array(value) or not holds

    def place(value: Any) -> Any:
        if value is None or isinstance(value, str | bool | Enum):
            key.append(value)
            return value
        try:
            values.append(batch_of_arrays(value))
        except (ConfigError, ValueError):
            return _LeftOut()
        return np.array(len(values) - 1)

    outline = arrays.map_fields(place, container, is_leaf)
    places = [(name, int(index)) for name, index in arrays.fields(outline)]
    names = {index: name for name, index in places}
    labels = tuple(names.get(index, str(index)) for index in range(len(values)))
    return _Box(_Form(labels, (*key, *places), outline), values)
