"""Parameters and buffers: the variables that a module keeps."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, cast

import numpy as np
import numpy.typing as npt

from treadle import ConfigError

from ._arrays import Array
from ._context import ShapeError, structure
from ._member import Member
from ._tape import Variable
from .initializers import Constant, Initializer

ZEROS, ONES = Constant(0.0), Constant(1.0)


def check_initializer(init: Any) -> None:
    if isinstance(init, type) or not callable(init):
        raise ConfigError(
            f"an initialiser must be an object such as Gaussian(0.1) or Constant(0), not {init!r}"
        )


@dataclass(slots=True)
class Recipe:
    """How a parameter gets its first values, kept as its `__recipe__`."""

    shape: tuple[int | None, ...]  # with None for each open size
    dtype: npt.DTypeLike | None  # None while it is open
    init: Initializer
    seed: int = 0

    def make(self, shape: tuple[int, ...], dtype: npt.DTypeLike) -> Array:
        array = np.array(self.init(shape, np.random.default_rng(self.seed)), dtype, order="C")
        if array.shape != shape:
            raise ShapeError(f"{self.init!r} was asked for shape {shape}, but gave {array.shape}")
        return array


class Parameter(Variable, Member):
    """A variable that an optimizer trains. Keep it in an attribute of a `Module`.

    Args:
        data: The initial values, which are copied. Give either this or `shape`.
        name: A name to show in graphs.
        shape: The shape, to be filled by `init` on first use. A size of None is set later, by
            `allocate` or by a checkpoint.
        init: The initialiser to use with `shape`. By default, zeros.
        inherit: With `"weight"` or `"bias"`, an enclosing module's `weight_init` or `bias_init`
            replaces `init`.
        dtype: By default, that of an array given as `data`. With a size of None, it is set together
            with that size. Otherwise it is float32.

    Example:
        >>> weight = Parameter(shape=(4, None), init=initializers.He())
        >>> weight.allocate((4, 3))
        >>> weight.shape
        (4, 3)
    """

    def __init__(
        self,
        data: npt.ArrayLike | None = None,
        name: str | None = None,
        *,
        shape: Sequence[int | None] | None = None,
        init: Initializer = ZEROS,
        inherit: Literal["weight", "bias"] | None = None,
        dtype: npt.DTypeLike | None = None,
    ) -> None:
        if (data is None) == (shape is None):
            raise ConfigError(f"a {type(self).__name__} takes either data or a shape")
        check_initializer(init)
        structure.changed()  # it may be bound for a list, which nothing else would notice
        self.grad, self.creator, self.__output__, self.name = None, None, 0, name
        self.requires_grad = not isinstance(self, Buffer)
        # Checkpoints name a generator in an initialiser by its path through `_init`.
        self._init, self._inherit = init, inherit
        if shape is None:
            given = isinstance(data, np.ndarray | np.generic | Variable)
            array = np.array(data, np.float32 if dtype is None and not given else dtype, order="C")
            self.__recipe__ = Recipe(array.shape, dtype, init)
            self._take(array)
            return
        shape = tuple(shape)
        if dtype is None and None not in shape:
            dtype = np.float32
        # Drawn now and used later, so that the values don't depend on when or in what order
        # parameters are first used, and filling one leaves the global generator alone.
        self.__recipe__ = Recipe(shape, dtype, init, int(np.random.randint(2**63, dtype=np.int64)))

    def allocate(self, shape: Sequence[int], dtype: npt.DTypeLike | None = None) -> None:
        """Set the unknown sizes and fill in the initial values. Later calls do nothing.

        Args:
            shape: The full shape.
            dtype: The float dtype to use, if the parameter has none yet. By default, float32.
        """
        if _allocated(self):
            return
        shape, recipe = tuple(shape), self.__recipe__
        if not fits(self, shape):
            raise ShapeError(f"the input needs shape {shape}, but the parameter has {recipe.shape}")
        if recipe.dtype is not None:
            dtype = recipe.dtype
        elif dtype is None or np.dtype(dtype).kind != "f":
            dtype = np.float32
        self._take(recipe.make(shape, dtype))

    def assign(self, value: npt.ArrayLike) -> None:
        """Copy values into the parameter, and allocate it if necessary.

        Args:
            value: An array of the parameter's shape.
        """
        array = np.asarray(value)
        if not fits(self, array.shape):
            raise ShapeError(
                f"cannot assign shape {array.shape} to a parameter of {known_shape(self)}"
            )
        if _allocated(self):
            self.data[...] = array
        else:
            own = self.__recipe__.dtype
            dtype = np.float32 if own is None and array.dtype.kind != "f" else own
            self._take(np.array(array, dtype, order="C"))

    def _inherit_from(self, initializers: Mapping[str, Initializer]) -> None:
        if self._inherit and self._inherit in initializers:
            self._init = self.__recipe__.init = initializers[self._inherit]

    def _take(self, array: Array) -> None:
        if array.dtype.kind != "f" and not isinstance(self, Buffer):
            raise ShapeError(f"a parameter holds floats, but got {array.dtype} {array.shape}")
        self.data = array

    @functools.cached_property
    def data(self) -> Array:  # type: ignore[override]
        # Reached only until there is an array, which then shadows this.
        if not is_sized(self):
            raise ShapeError(
                f"a parameter of shape {known_shape(self)} has no values yet; call its module on a "
                "batch first, or give the module its input's size"
            )
        self.allocate(cast(tuple[int, ...], known_shape(self)))
        return self.data

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        slots = "grad", "creator", "__output__", "name", "requires_grad"
        own = {"__recipe__": replace(self.__recipe__)}  # a shallow copy must not share it
        return vars(self) | own, {slot: getattr(self, slot) for slot in slots}

    def __repr__(self) -> str:
        return (
            super().__repr__()
            if _allocated(self)
            else f"{type(self).__name__}({known_shape(self)})"
        )


class Buffer(Parameter):
    """An array that is saved with its module but is not trained, such as a running mean.

    Args:
        data: As for `Parameter`.
        name: As for `Parameter`.
        shape: As for `Parameter`.
        init: As for `Parameter`.
        inherit: As for `Parameter`.
        dtype: As for `Parameter`.

    Example:
        >>> Buffer(np.zeros(3)).requires_grad
        False
    """


def _allocated(p: Parameter) -> bool:
    return "data" in vars(p)


def known_shape(p: Parameter) -> tuple[int | None, ...]:
    """The shape, with None for each open size."""
    return p.data.shape if _allocated(p) else p.__recipe__.shape


def is_sized(p: Parameter) -> bool:
    """Whether the whole shape is known, so that `data` can be read."""
    return _allocated(p) or None not in p.__recipe__.shape


def fits(p: Parameter, shape: tuple[int, ...]) -> bool:
    own = known_shape(p)
    return len(own) == len(shape) and all(
        size in (None, other) for size, other in zip(own, shape, strict=True)
    )


def seed_of(p: Parameter) -> int:
    return p.__recipe__.seed


def reseed(p: Parameter, seed: int) -> None:
    """Make it what a parameter with this seed is, or will be, on first use."""
    p.__recipe__.seed = seed
    if _allocated(p):
        p.data[...] = p.__recipe__.make(p.shape, p.dtype)


def convert(p: Parameter, dtype: npt.DTypeLike) -> None:
    """Change the dtype of a parameter that holds floats, or will."""
    recipe = p.__recipe__
    if _allocated(p):
        if p.data.dtype.kind == "f":
            p.data, p.grad = p.data.astype(dtype), None
    elif recipe.dtype is None or np.dtype(recipe.dtype).kind == "f":
        recipe.dtype = dtype
