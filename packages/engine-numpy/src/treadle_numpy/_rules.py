"""Step rules: each turns a step, which starts as the gradient, into another."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, TypeAlias

import numpy as np

from treadle import ConfigError

from ._arrays import Array, Axes
from ._memory import scalar
from ._parameter import Parameter


class Step:
    """The amount about to be subtracted from some parameters, as one flat array.

    A `StepRule` receives one in `transform`. Small parameters share a step, which is faster.

    Attributes:
        count: How many times these parameters have been updated, including this time.

    Example:
        >>> class Sign(StepRule):
        ...     def transform(self, step):
        ...         step.write(np.sign(step.read()))
    """

    count: int  # updates of these parameters, this one included
    _array: Array

    def read(self) -> Array:
        """Return the step so far. Do not write into it: it may be a gradient or a rule's state."""
        return self._array

    def write(self, array: Array) -> None:
        """Replace the step.

        Args:
            array: The new step. It is not copied.
        """
        self._array = array

    def values(self) -> Array:
        """Return the parameters' values, laid out like the step. Do not write into them."""
        raise NotImplementedError


class Group(Step):
    """The `Step` that an optimizer makes, with the buffers that the built-in rules share."""

    def __init__(self, parameters: Mapping[str, Parameter], count: int) -> None:
        self.count, self.names, self.parameters = count, tuple(parameters), [*parameters.values()]
        size = sum(p.data.size for p in self.parameters)
        self.out = np.empty(size, self.parameters[0].data.dtype)  # free for a rule's result
        self.scale = 1.0  # a pending factor, so that scaling costs no pass over the array
        self.joint_norm = 0.0  # of all the steps that the next `ClipNorm` covers
        self._array = self.out

    def read(self) -> Array:
        if self.scale != 1:
            self.write(np.multiply(self._array, self.scale, self.out))
        return self._array

    def write(self, array: Array) -> None:
        self._array, self.scale = array, 1.0

    def values(self) -> Array:
        if len(self.parameters) == 1:
            return self.parameters[0].data.reshape(-1)
        return np.concatenate([p.data for p in self.parameters], None)


def split_flat(flat: Array, parameters: Sequence[Parameter]) -> list[Array]:
    parts, start = [], 0
    for p in parameters:
        parts.append(flat[start : start + p.data.size].reshape(p.data.shape))
        start += p.data.size
    return parts


class StepRule:
    """The base class for one stage of an `Optimizer`.

    Subclass it as a dataclass, and write `transform`. Its float fields are its hyperparameters, and
    cannot be negative.

    Attributes:
        state_names: The names of the arrays that the rule keeps. Each starts as zeros, and is saved
            with the optimizer.

    Example:
        >>> from treadle_numpy import Optimizer, Parameter
        >>> class Sign(StepRule):
        ...     def transform(self, step):
        ...         step.write(np.sign(step.read()))
        >>> p = Parameter([1.0])
        >>> (100 * p).backward()
        >>> Optimizer(Sign(), Scale(0.25)).update({"p": p})
        >>> p.item()
        0.75
    """

    state_names: ClassVar[tuple[str, ...]] = ()

    def transform(self, step: Step, *state: Array) -> None:
        """Change a step, with `step.read()` and `step.write(array)`.

        Args:
            step: The step so far. For the first rule, it is the gradient.
            *state: One flat array for each of `state_names`. Update them in place.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a transform(step, *state) method")


def joint_norm(arrays: Iterable[Array]) -> float:
    total = 0.0
    for array in arrays:
        square = float(np.vdot(array, array))
        if square == math.inf:  # exploding float32 gradients are just what clipping is for
            square = float(np.square(array, dtype=np.float64).sum())
        total += square
    return math.sqrt(total)


def measure(steps: Sequence[Group]) -> None:
    """Tell each step the norm of them all, before a `ClipNorm` gets them one by one."""
    norm = joint_norm(step.read() for step in steps)
    for step in steps:
        step.joint_norm = norm


def _drop_tiny(step: Group, *averages: Array) -> None:
    # An average of zero gradients decays into the denormal range and sticks there, where many
    # processors compute tens of times slower.
    if step.count % 128 == 0 and step.out.itemsize > 2:
        for average in averages:
            average *= np.abs(average) > np.finfo(average.dtype).tiny * 1e6


@dataclass
class Scale(StepRule):
    """Multiply the step by the learning rate.

    Args:
        lr: The learning rate.

    Example:
        >>> from treadle_numpy import Optimizer
        >>> optimizer = Optimizer(Scale(0.1))
    """

    lr: float

    def transform(self, step: Step, *state: Array) -> None:
        assert isinstance(step, Group)
        step.scale *= self.lr


@dataclass
class ClipNorm(StepRule):
    """Scale the steps of all parameters together, so that their joint norm is within a limit.

    Args:
        max_norm: The limit.

    Example:
        >>> from treadle_numpy import Optimizer
        >>> optimizer = Optimizer(ClipNorm(1.0), Scale(0.1))
    """

    max_norm: float

    def transform(self, step: Step, *state: Array) -> None:
        assert isinstance(step, Group)
        if step.joint_norm > self.max_norm:
            step.scale *= self.max_norm / step.joint_norm


@dataclass
class WeightDecay(StepRule):
    """Add a multiple of the parameter to the step.

    Before an adaptive rule, this is an L2 penalty. After one, it is decoupled weight decay.

    Args:
        weight_decay: The multiple.

    Example:
        >>> from treadle_numpy import Optimizer
        >>> optimizer = Optimizer(AdaptiveMoments(), WeightDecay(0.01), Scale(1e-3))
    """

    weight_decay: float

    def transform(self, step: Step, *state: Array) -> None:
        assert isinstance(step, Group)
        if self.weight_decay:
            step.write(np.add(step.read(), step.values() * self.weight_decay, step.out))


@dataclass
class Momentum(StepRule):
    """Replace the step by a velocity: `velocity = momentum * velocity + step`.

    Args:
        momentum: The decay of the velocity, from 0 to below 1.

    Example:
        >>> from treadle_numpy import Optimizer
        >>> optimizer = Optimizer(Momentum(0.9), Scale(0.1))
    """

    momentum: float = 0.9
    state_names = ("velocity",)

    def transform(self, step: Step, *state: Array) -> None:
        assert isinstance(step, Group)
        (velocity,) = state
        velocity *= self.momentum
        velocity += step.read()
        _drop_tiny(step, velocity)
        step.write(velocity)


@dataclass
class Nesterov(Momentum):
    """Keep a velocity as `Momentum` does, and make the step `step + momentum * velocity`.

    Args:
        momentum: The decay of the velocity, from 0 to below 1.

    Example:
        >>> from treadle_numpy import Optimizer
        >>> optimizer = Optimizer(Nesterov(0.9), Scale(0.1))
    """

    def transform(self, step: Step, *state: Array) -> None:
        assert isinstance(step, Group)
        given = step.read()
        super().transform(step, *state)
        step.write(np.add(given, state[0] * self.momentum, step.out))


def _divide_by_root(step: Group, squares: Array, eps: float) -> None:
    root = np.sqrt(squares)
    root += eps
    step.write(np.divide(step.read(), root, step.out))


@dataclass(kw_only=True)
class AdaGrad(StepRule):
    """Divide the step by the square root of the sum of all squared steps so far.

    Args:
        eps: Added to the denominator, to avoid dividing by zero.

    Example:
        >>> from treadle_numpy import Optimizer
        >>> optimizer = Optimizer(AdaGrad(), Scale(0.01))
    """

    eps: float = 1e-10
    state_names = ("sum_of_squares",)

    def transform(self, step: Step, *state: Array) -> None:
        assert isinstance(step, Group)
        (squares,) = state
        squares += np.square(step.read())
        _divide_by_root(step, squares, self.eps)


@dataclass
class RMSProp(StepRule):
    """Divide the step by the square root of a running mean of the squared steps.

    Args:
        decay: The decay of the running mean, from 0 to below 1.
        eps: Added to the denominator, to avoid dividing by zero.

    Example:
        >>> from treadle_numpy import Optimizer
        >>> optimizer = Optimizer(RMSProp(0.99), Scale(0.01))
    """

    decay: float = 0.99
    _: KW_ONLY
    eps: float = 1e-8
    state_names = ("mean_square",)

    def transform(self, step: Step, *state: Array) -> None:
        assert isinstance(step, Group)
        (squares,) = state
        squares *= self.decay
        squares += np.square(step.read()) * (1 - self.decay)
        _drop_tiny(step, squares)
        _divide_by_root(step, squares, self.eps)


@dataclass
class AdaDelta(StepRule):
    """Multiply the step by the root mean square of past results, over that of past steps.

    It needs no `Scale`.

    Args:
        decay: The decay of both running means, from 0 to below 1.
        eps: Added to both means, inside the square root.

    Example:
        >>> from treadle_numpy import Optimizer
        >>> optimizer = Optimizer(AdaDelta(0.9))
    """

    decay: float = 0.9
    _: KW_ONLY
    eps: float = 1e-6
    state_names = ("mean_square", "mean_square_result")

    def transform(self, step: Step, *state: Array) -> None:
        assert isinstance(step, Group)
        (squares, results), g = state, step.read()
        squares *= self.decay
        squares += np.square(g) * (1 - self.decay)
        step.write(np.multiply(g, np.sqrt((results + self.eps) / (squares + self.eps)), step.out))
        results *= self.decay
        results += np.square(step.out) * (1 - self.decay)
        _drop_tiny(step, squares, results)


@dataclass
class MaxNorm(StepRule):
    """Change the step so that each parameter's norm is within a limit after the update.

    It must come last in the chain, after `Scale`. Blocks calls this `VariableClipping`.

    Args:
        max_norm: The limit.
        axis: The axes to take the norm over. By default, all. With 1, the limit applies to each row
            of a `Linear` layer's weight, which is one unit's incoming weights.

    Example:
        >>> from treadle_numpy import Optimizer
        >>> optimizer = Optimizer(Scale(0.1), Restrict(MaxNorm(3.0, axis=1), to="*weight"))
    """

    max_norm: float
    axis: Axes = None

    def transform(self, step: Step, *state: Array) -> None:
        assert isinstance(step, Group)
        step.out[...] = step.read()
        step.write(step.out)
        parts = split_flat(step.out, step.parameters)
        for name, p, part in zip(step.names, step.parameters, parts, strict=True):
            after = p.data - part
            try:
                norm = np.sqrt(np.square(after, dtype=np.float64).sum(self.axis, keepdims=True))
            except (ValueError, TypeError) as error:
                raise ConfigError(
                    f"{self!r} does not fit {name}, of shape {p.shape} ({error}). To limit only "
                    'some parameters, write Restrict(MaxNorm(...), to="*weight")'
                ) from None
            if (over := norm > self.max_norm).any():
                share = self.max_norm / np.where(over, norm, 1)
                np.copyto(part, p.data - after * share, where=over)


@dataclass(kw_only=True)
class AdaptiveMoments(StepRule):
    """Compute Adam's direction: the steps' running mean, over their running root mean square.

    Both averages are corrected for their bias.

    Args:
        beta1: The decay of the running mean of the gradients.
        beta2: The decay of the running mean of their squares.
        eps: Added to the denominator, to avoid dividing by zero.

    Example:
        >>> from treadle_numpy import Optimizer
        >>> optimizer = Optimizer(AdaptiveMoments(beta2=0.95), Scale(1e-3))
    """

    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    # The two means are kept 10 and 1000 times too large. With the usual betas each new term then
    # goes in as it is, which saves two passes, and a change of beta still needs no rescaling.
    state_names = ("mean_x10", "mean_square_x1000")

    def transform(self, step: Step, *state: Array) -> None:
        assert isinstance(step, Group)
        (mean, squares), g, out, beta1, beta2 = (
            state,
            step.read(),
            step.out,
            self.beta1,
            self.beta2,
        )
        mean *= scalar(beta1, out.dtype)
        mean += g if beta1 == 0.9 else g * (10 * (1 - beta1))
        np.square(g, out)
        if beta2 != 0.999:
            out *= 1000 * (1 - beta2)
        squares *= scalar(beta2, out.dtype)
        squares += out
        _drop_tiny(step, mean, squares)
        correction = math.sqrt(1000 * (1 - beta2**step.count))
        np.sqrt(squares, out)
        out += self.eps * correction
        step.write(np.divide(mean, out, out))
        step.scale = correction / (10 * (1 - beta1**step.count))


_BELOW_ONE = {
    Momentum: ("momentum",),
    RMSProp: ("decay",),
    AdaDelta: ("decay",),
    AdaptiveMoments: ("beta1", "beta2"),
}


def check_hyperparameter(rule: StepRule, name: str, value: float) -> None:
    below_one = any(name in names and isinstance(rule, kind) for kind, names in _BELOW_ONE.items())
    limit = 1 if below_one else math.inf
    if not isinstance(value, int | float | np.number) or not 0 <= value < limit:
        allowed = "from 0 to below 1" if below_one else "that is finite and not negative"
        raise ConfigError(f"{name} must be a number {allowed}, but is {value!r}")


@dataclass(frozen=True)
class Restriction:
    to: tuple[str, ...]
    exclude: tuple[str, ...]


Unnested: TypeAlias = Iterator[tuple[StepRule, tuple[Restriction, ...]]]


class Chain:
    """Step rules in order, among which other chains may stand."""

    _rules: Sequence[StepRule | Chain]

    def _unnested(self, around: tuple[Restriction, ...] = ()) -> Unnested:
        """Each rule, with the restrictions around it."""
        for rule in self._rules:
            if isinstance(rule, Chain):
                chain: Chain = rule
                yield from chain._unnested(around)
            elif isinstance(rule, StepRule):
                yield rule, around
            else:
                raise ConfigError(
                    f"an optimizer is made of step rules such as Scale(0.1), not {rule!r}"
                )


class Restrict(Chain):
    """Apply rules to only some parameters.

    The steps of the other parameters pass through unchanged. To stop those from training, freeze
    them.

    Args:
        *rules: The step rules to apply.
        to: Globs of the paths to apply them to, as in `Module.parameters`.
        exclude: Globs of the paths to leave out.

    Example:
        >>> from treadle_numpy import Optimizer
        >>> optimizer = Optimizer(Restrict(WeightDecay(0.01), exclude="*bias"), Scale(0.1))
    """

    def __init__(
        self,
        *rules: StepRule | Restrict,
        to: str | Sequence[str] = "*",
        exclude: str | Sequence[str] = (),
    ) -> None:
        if not rules:
            raise ConfigError(
                'Restrict needs a rule, as in Restrict(WeightDecay(0.1), to="*weight")'
            )
        self._rules = rules
        self._restriction = Restriction(
            (to,) if isinstance(to, str) else tuple(to),
            (exclude,) if isinstance(exclude, str) else tuple(exclude),
        )

    def _unnested(self, around: tuple[Restriction, ...] = ()) -> Unnested:
        return super()._unnested((*around, self._restriction))
