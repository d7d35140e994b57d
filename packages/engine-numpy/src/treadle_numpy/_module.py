"""Modules: trees of parameters with a `forward`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from reprlib import recursive_repr
from textwrap import indent
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from treadle import ConfigError, config, report, tag

from ._arrays import Array
from ._context import state, structure
from ._losses import accuracy, cross_entropy
from ._member import Member
from ._parameter import Buffer, Parameter, check_initializer, convert, fits, is_sized, known_shape
from ._tape import Operand, Variable, as_array
from .initializers import Initializer


def matches(path: str, globs: Sequence[str]) -> bool:
    """Whether a glob matches the path, or the path of a module that it lies in."""
    return any(fnmatchcase(path, g) or fnmatchcase(path, f"{g.rstrip('/')}/*") for g in globs)


def _members_of(name: str, value: Any, inside: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The modules and parameters in a value, through lists, tuples and dicts, with their paths."""
    if isinstance(value, Module | Parameter):
        yield name, value
    elif isinstance(value, list | tuple | dict) and id(value) not in inside:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, Module | Parameter | list | tuple | dict):
                yield from _members_of(f"{name}/{key}", item, (*inside, id(value)))


class Module(Member):
    """The base class for models and layers. Subclass it, write `forward`, and call the module.

    The parameters and modules in its attributes are its members, also inside lists, tuples and
    dicts. A subclass does not have to call `super().__init__()`.

    Args:
        weight_init: The weight initialiser for every layer inside that has none of its own.
        bias_init: The same for biases.

    Attributes:
        forward: The method that a call runs. A subclass defines it.
        weight_init: The argument of that name. You can also set it later.
        bias_init: The same for biases.

    Example:
        >>> class Residual(Module):
        ...     def __init__(self):
        ...         self.layer = Linear(3)
        ...
        ...     def forward(self, x):
        ...         return x + self.layer(x)
        >>> list(Residual().parameters())
        ['layer/weight', 'layer/bias']
    """

    weight_init: Initializer | None = None
    bias_init: Initializer | None = None
    _inherited: Mapping[str, Initializer] = {}
    _called = False

    def __init__(
        self, *, weight_init: Initializer | None = None, bias_init: Initializer | None = None
    ) -> None:
        if weight_init is not None:
            self.weight_init = weight_init
        if bias_init is not None:
            self.bias_init = bias_init

    def _missing_forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the module's result. Define it in a subclass, and call the module itself.

        Args:
            *args: Whatever the module is called with.
            **kwargs: Likewise.
        """
        raise ConfigError(f"{type(self).__name__} was called, but has no forward method")

    forward: Callable[..., Any] = _missing_forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._called:
            self._called = True
            self._hand_down()
        outer, model = state.frame, state.model
        state.frame = self, outer
        try:
            if model is None or id(self) in model.plain:
                return self.forward(*args, **kwargs)
            return model.call(self, args, kwargs)
        finally:
            state.frame = outer

    def __setattr__(self, name: str, value: Any) -> None:
        is_init = name in ("weight_init", "bias_init")
        if is_init and value is not None:
            check_initializer(value)
        before = self.__dict__.get(name)
        object.__setattr__(self, name, value)
        added = list(_members_of(name, value))
        if is_init or added or any(_members_of(name, before)):
            structure.changed()
        if is_init:
            self._hand_down()
        elif added:
            self._adopt_members(added)

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name)
        structure.changed()

    @recursive_repr()
    def __repr__(self) -> str:
        parts = [
            f"{name}={known_shape(member) if isinstance(member, Parameter) else member!r}"
            for name, member in self._members()
        ]
        nested = any(isinstance(member, Module) for _, member in self._members())
        inside = "\n" + indent(",\n".join(parts), "  ") + "\n" if nested else ", ".join(parts)
        return f"{type(self).__name__}({inside})"

    def _initializers(self) -> dict[str, Initializer]:
        own = {"weight": self.weight_init, "bias": self.bias_init}
        return {**self._inherited, **{role: init for role, init in own.items() if init is not None}}

    def _inherit_from(self, initializers: Mapping[str, Initializer]) -> None:
        object.__setattr__(self, "_inherited", initializers)

    def _hand_down(self) -> None:
        if self.weight_init is not None or self.bias_init is not None:
            self._walk_members()

    def _members(self) -> Iterator[tuple[str, Module | Parameter]]:
        for name, value in vars(self).items():
            yield from _members_of(name, value)

    def modules(self) -> dict[str, Module]:
        """Return every module inside this one by path, and this one under `""`."""
        return {path: m for path, m in self._walk_members().items() if isinstance(m, Module)}

    def _values(self) -> dict[str, Parameter]:
        return {path: p for path, p in self._walk_members().items() if isinstance(p, Parameter)}

    def parameters(self, *globs: str) -> dict[str, Parameter]:
        """Return the parameters by path, such as `"encoder/0/weight"`. A shared one is listed once.

        Args:
            *globs: Globs of the paths of parameters or of whole modules. By default, all
                parameters. A glob that matches nothing is an error.
        """
        every = {path: p for path, p in self._values().items() if not isinstance(p, Buffer)}
        for glob in globs:
            if not any(matches(path, [glob]) for path in every):
                raise ConfigError.unknown("parameter path", glob, every)
        return {path: p for path, p in every.items() if not globs or matches(path, globs)}

    def freeze(self, *globs: str) -> Self:
        """Stop parameters from training, and return the module.

        Args:
            *globs: Globs of the paths of parameters or of whole modules. By default, all
                parameters. A glob that matches nothing is an error.
        """
        for p in self.parameters(*globs).values():
            p.requires_grad, p.grad = False, None
        return self

    def unfreeze(self, *globs: str) -> Self:
        """Let parameters train again, and return the module.

        Args:
            *globs: Globs of the paths of parameters or of whole modules. By default, all
                parameters. A glob that matches nothing is an error.
        """
        for p in self.parameters(*globs).values():
            p.requires_grad = True
        return self

    def clear_gradients(self) -> None:
        """Set the `grad` of every parameter to None."""
        for p in self._values().values():
            p.grad = None

    def astype(self, dtype: npt.DTypeLike) -> Self:
        """Convert the float parameters and buffers in place, and return the module.

        Args:
            dtype: A float dtype. It also applies to parameters that are not allocated yet.
        """
        if np.dtype(dtype).kind != "f":
            raise ConfigError(f"parameters hold floats, so they cannot become {np.dtype(dtype)}")
        for p in self._values().values():
            convert(p, dtype)
        return self

    def state_dict(self) -> dict[str, Array]:
        """Return the arrays of the parameters and buffers by path. They are not copies.

        A parameter whose shape is not known yet is left out.
        """
        return {path: p.data for path, p in self._values().items() if is_sized(p)}

    def load_state_dict(
        self, values: Mapping[str, npt.ArrayLike], *, partial: bool = False
    ) -> None:
        """Copy values into the parameters and buffers. This also sets any sizes not yet known.

        Args:
            values: Arrays by path, as `state_dict` returns them.
            partial: Whether some may be missing.
        """
        load(self._values(), values, partial)


def load(members: Mapping[str, Parameter], values: Mapping[str, Any], partial: bool) -> None:
    """Assign all of the values, or none if any does not fit."""
    unknown = [path for path in values if path not in members]
    missing = [] if partial else [n for n, p in members.items() if is_sized(p) and n not in values]
    if unknown:
        raise ConfigError.unknown("parameter or buffer", unknown[0], members)
    if missing:
        raise ConfigError(f"the model has {', '.join(missing)}, for which no value was given")
    for path, value in values.items():
        if not fits(members[path], np.shape(value)):
            raise ConfigError(
                f"{path} has shape {known_shape(members[path])}, but the value given for it has "
                f"shape {np.shape(value)}"
            )
    for path, value in values.items():
        members[path].assign(value)


class Sequential(Module):
    """Apply modules and plain functions in order. Each module is named by its position.

    Args:
        *layers: Modules and functions, each of one argument.
        weight_init: The weight initialiser for every layer inside that has none of its own.
        bias_init: The same for biases.

    Attributes:
        layers: The list of layers. `model[i]` and `len(model)` also work.

    Example:
        >>> model = Sequential(Linear(8), functions.relu, Linear(2))
        >>> model(np.ones((4, 3), np.float32)).shape
        (4, 2)
    """

    def __init__(
        self,
        *layers: Callable[..., Any],
        weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
    ) -> None:
        for i, layer in enumerate(layers):
            if not callable(layer) or isinstance(layer, type):
                raise ConfigError(
                    f"Sequential takes modules and functions as separate arguments, but argument "
                    f"{i} is {layer!r}"
                )
        self.layers = list(layers)
        super().__init__(weight_init=weight_init, bias_init=bias_init)

    def _members(self) -> Iterator[tuple[str, Module | Parameter]]:
        return ((name.removeprefix("layers/"), member) for name, member in super()._members())

    def forward(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x

    def __getitem__(self, index: int) -> Any:
        return self.layers[index]

    def __len__(self) -> int:
        return len(self.layers)


class Classifier(Module):
    """Add a cross-entropy loss to a model that returns class scores.

    Calling it as `model(*inputs, labels)` returns the loss, and reports `accuracy`.

    Args:
        predictor: The model. It takes the inputs, and returns scores shaped (..., classes).
        class_weights: One weight for each class, as in `functions.cross_entropy`.
        ignore_label: A label whose examples do not count, such as padding.

    Attributes:
        predictor: The model. Call it to get scores without labels.

    Example:
        >>> model = Classifier(Linear(2))
        >>> round(model(np.zeros((1, 3)), np.array([1])).item(), 3)
        0.693
    """

    def __init__(
        self,
        predictor: Callable[..., Any],
        *,
        class_weights: npt.ArrayLike | None = None,
        ignore_label: int | None = None,
    ) -> None:
        self.predictor = predictor
        self._class_weights = None if class_weights is None else np.asarray(class_weights)
        self._ignore_label = ignore_label

    def forward(self, *batch: Operand, **fields: Any) -> Variable:
        if fields or len(batch) < 2:
            got = f"the named fields {', '.join(fields)}" if fields else f"{len(batch)} array"
            raise ConfigError(
                f"a Classifier takes inputs and then labels, but got {got}; "
                "give the data as a tuple, as in SerialIterator((x, y), batch_size=32)"
            )
        scores, labels, ignored = self.predictor(*batch[:-1]), batch[-1], self._ignore_label
        if not config.train:  # for an evaluation's metrics
            tag(scores, "output")
            tag(labels, "target")
        loss = cross_entropy(
            scores, labels, class_weights=self._class_weights, ignore_label=ignored
        )
        count = None if ignored is None else int(np.count_nonzero(as_array(labels) != ignored))
        if count != 0:
            report({"accuracy": accuracy(scores, labels, ignore_label=ignored)}, self, count)
        return loss
