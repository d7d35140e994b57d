"""Parameters and buffers: the variables that a module keeps."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, cast

import numpy as np
import numpy.typing as npt

from treadle import ConfigError

from ._context import ShapeError, structure
from ._tape import Array, Variable
from .initializers import Constant, Initializer

ZEROS, ONES = Constant(0.0), Constant(1.0)


def check_initializer(init: Any) -> None:
    if isinstance(init, type) or not callable(init):
        raise ConfigError(
            f"an initialiser is an object such as Gaussian(0.1) or Constant(0), but got {init!r}"
        )


class Parameter(Variable):
    """A variable that trains. Give it `data`, or a `shape` and an initialiser.

    With a `shape` it is filled on first use. A size of None is left open until `allocate` or a
    checkpoint settles it, and so then is the dtype, which is otherwise float32.
    With `inherit="weight"` or `"bias"`, an enclosing module's `weight_init` or `bias_init`
    replaces `init`.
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
        self.grad, self.creator, self._index, self.name = None, None, 0, name
        self.requires_grad = not isinstance(self, Buffer)
        self._init, self._inherit, self._dtype, self._seed = init, inherit, dtype, 0
        if shape is None:
            given = isinstance(data, np.ndarray | np.generic | Variable)
            array = np.array(data, np.float32 if dtype is None and not given else dtype, order="C")
            self._shape: tuple[int | None, ...] = array.shape
            self._take(array)
            return
        self._shape = tuple(shape)
        if dtype is None and None not in self._shape:
            self._dtype = np.float32
        # Drawn now and used later, so that the values don't depend on when or in what order
        # parameters are first used, and filling one leaves the global generator alone.
        self._seed = int(np.random.randint(2**63, dtype=np.int64))

    @property
    def _allocated(self) -> bool:
        return "data" in vars(self)

    @property
    def _sized(self) -> bool:
        """Whether the whole shape is known, so that `data` can be read."""
        return self._allocated or None not in self._shape

    def allocate(self, shape: Sequence[int], dtype: npt.DTypeLike | None = None) -> None:
        """Settle the open sizes, and the dtype if that is open, and fill in the first values."""
        if self._allocated:
            return
        shape = tuple(shape)
        if not self._fits(shape):
            raise ShapeError(f"the input needs shape {shape}, but the parameter has {self._shape}")
        if self._dtype is not None:
            dtype = self._dtype
        elif dtype is None or np.dtype(dtype).kind != "f":
            dtype = np.float32
        self._take(self._first_values(shape, dtype))

    def _first_values(self, shape: tuple[int, ...], dtype: npt.DTypeLike) -> Array:
        array = np.array(self._init(shape, np.random.default_rng(self._seed)), dtype, order="C")
        if array.shape != shape:
            raise ShapeError(f"{self._init!r} was asked for shape {shape}, but gave {array.shape}")
        return array

    def _reseed(self, seed: int) -> None:
        """Become what a parameter with this seed is, or will be, on first use."""
        self._seed = seed
        if self._allocated:
            self.data[...] = self._first_values(self.shape, self.dtype)

    @property
    def _known_shape(self) -> tuple[int | None, ...]:
        """The shape, with None for each open size."""
        return self.data.shape if self._allocated else self._shape

    def _fits(self, shape: tuple[int, ...]) -> bool:
        own = self._known_shape
        return len(own) == len(shape) and all(
            size in (None, other) for size, other in zip(own, shape, strict=True)
        )

    def assign(self, value: npt.ArrayLike) -> None:
        """Copy a value in, allocating if need be."""
        array = np.asarray(value)
        if not self._fits(array.shape):
            raise ShapeError(
                f"cannot assign shape {array.shape} to a parameter of {self._known_shape}"
            )
        if self._allocated:
            self.data[...] = array
        else:
            dtype = np.float32 if self._dtype is None and array.dtype.kind != "f" else self._dtype
            self._take(np.array(array, dtype, order="C"))

    def _inherit_from(self, initializers: Mapping[str, Initializer]) -> None:
        if self._inherit and self._inherit in initializers:
            self._init = initializers[self._inherit]

    def _convert(self, dtype: npt.DTypeLike) -> None:
        if self._allocated:
            if self.data.dtype.kind == "f":
                self.data, self.grad = self.data.astype(dtype), None
        elif self._dtype is None or np.dtype(self._dtype).kind == "f":
            self._dtype = dtype

    def _take(self, array: Array) -> None:
        if array.dtype.kind != "f" and not isinstance(self, Buffer):
            raise ShapeError(f"a parameter holds floats, but got {array.dtype} {array.shape}")
        self.data = array

    @functools.cached_property
    def data(self) -> Array:  # type: ignore[override]
        # Reached only until there is an array, which then shadows this.
        if not self._sized:
            raise ShapeError(
                f"a parameter of shape {self._shape} has no values yet; call its module on a "
                "batch first, or give the module its input's size"
            )
        self.allocate(cast(tuple[int, ...], self._shape))
        return self.data

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        slots = "grad", "creator", "_index", "name", "requires_grad"
        return vars(self), {slot: getattr(self, slot) for slot in slots}

    def __repr__(self) -> str:
        return super().__repr__() if self._allocated else f"{type(self).__name__}({self._shape})"


class Buffer(Parameter):
    """State that is saved with its module but takes no gradient, such as a running mean."""
