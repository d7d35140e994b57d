"""Step rules: each turns a step, which starts as the gradient, into another."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np

from treadle import ConfigError

from ._memory import scalar
from ._parameter import Parameter
from ._tape import Array


class Step:
    """The step that is about to be subtracted from some parameters, as one flat array.

    Small parameters share a `Step`, since NumPy's cost on them is per call and not per element.
    """

    count: int  # updates of these parameters, this one included
    _names: tuple[str, ...]
    _parameters: Sequence[Parameter]
    _out: Array  # free for a rule's result; may be `read()` itself
    _array: Array
    _scale = 1.0  # a pending factor, so that scaling costs no pass over the array

    @classmethod
    def _of(cls, parameters: Mapping[str, Parameter], count: int) -> Step:
        step = cls()
        step.count, step._names, step._parameters = count, tuple(parameters), [*parameters.values()]
        size = sum(p.data.size for p in step._parameters)
        step._out = step._array = np.empty(size, step._parameters[0].data.dtype)
        return step

    def read(self) -> Array:
        """The step so far. It may be the gradient or a rule's state, so don't write into it."""
        if self._scale != 1:
            self.write(np.multiply(self._array, self._scale, self._out))
        return self._array

    def write(self, array: Array) -> None:
        """Make this array the step. It is not copied."""
        self._array, self._scale = array, 1.0

    def values(self) -> Array:
        """The parameters' own values, laid out like the step. Don't write into them."""
        if len(self._parameters) == 1:
            return self._parameters[0].data.reshape(-1)
        return np.concatenate([p.data for p in self._parameters], None)


class StepRule:
    """One link in an optimizer's chain. Subclass it as a dataclass, and write `transform`.

    Its float fields are its hyperparameters, which cannot be negative. For each name in
    `state_names`, `transform` gets a flat array that starts as zeros, is its own to change, and is
    saved with the optimizer.
    """

    state_names: ClassVar[tuple[str, ...]] = ()
    _below_one: ClassVar[tuple[str, ...]] = ()

    def transform(self, step: Step, *state: Array) -> None:
        raise NotImplementedError(f"{type(self).__name__} needs a transform(step, *state) method")

    def _prepare(self, steps: Sequence[Step]) -> None:
        """See all of an update's steps together, before `transform` gets each."""

    def _check(self, name: str, value: float) -> None:
        """Refuse a value that the hyperparameter cannot take."""
        limit = 1 if name in self._below_one else math.inf
        if not isinstance(value, int | float | np.number) or not 0 <= value < limit:
            rule = "from 0 to below 1" if limit == 1 else "that is finite and not negative"
            raise ConfigError(f"{name} must be a number {rule}, but is {value!r}")


def joint_norm(arrays: Iterable[Array]) -> float:
    total = 0.0
    for array in arrays:
        square = float(np.vdot(array, array))
        if square == math.inf:  # exploding float32 gradients are just what clipping is for
            square = float(np.square(array, dtype=np.float64).sum())
        total += square
    return math.sqrt(total)


def _drop_tiny(step: Step, *averages: Array) -> None:
    # An average of zero gradients decays into the denormal range and sticks there, where many
    # processors compute tens of times slower.
    if step.count % 128 == 0 and step._out.itemsize > 2:
        for average in averages:
            average *= np.abs(average) > np.finfo(average.dtype).tiny * 1e6


@dataclass
class Scale(StepRule):
    """Multiply by the learning rate."""

    lr: float

    def transform(self, step: Step, *state: Array) -> None:
        step._scale *= self.lr


@dataclass
class ClipNorm(StepRule):
    """Scale all steps together so that their joint norm is at most `max_norm`."""

    max_norm: float

    def _prepare(self, steps: Sequence[Step]) -> None:
        norm = joint_norm(step.read() for step in steps)
        self._factor = self.max_norm / norm if norm > self.max_norm else 1.0

    def transform(self, step: Step, *state: Array) -> None:
        step._scale *= self._factor


@dataclass
class WeightDecay(StepRule):
    """Add `weight_decay` times the parameter: L2 before an adaptive rule, decoupled after one."""

    weight_decay: float

    def transform(self, step: Step, *state: Array) -> None:
        if self.weight_decay:
            step.write(np.add(step.read(), step.values() * self.weight_decay, step._out))


@dataclass
class Momentum(StepRule):
    """`velocity = momentum * velocity + step`, and the step is the velocity."""

    momentum: float = 0.9
    state_names = ("velocity",)
    _below_one = ("momentum",)

    def transform(self, step: Step, *state: Array) -> None:
        (velocity,) = state
        velocity *= self.momentum
        velocity += step.read()
        _drop_tiny(step, velocity)
        step.write(velocity)


@dataclass
class Nesterov(Momentum):
    """As `Momentum`, but the step is `step + momentum * velocity`."""

    def transform(self, step: Step, *state: Array) -> None:
        given = step.read()
        super().transform(step, *state)
        step.write(np.add(given, state[0] * self.momentum, step._out))


def _divide_by_root(step: Step, squares: Array, eps: float) -> None:
    root = np.sqrt(squares)
    root += eps
    step.write(np.divide(step.read(), root, step._out))


@dataclass(kw_only=True)
class AdaGrad(StepRule):
    """Divide by the root of the sum of squared steps."""

    eps: float = 1e-10
    state_names = ("sum_of_squares",)

    def transform(self, step: Step, *state: Array) -> None:
        (squares,) = state
        squares += np.square(step.read())
        _divide_by_root(step, squares, self.eps)


@dataclass
class RMSProp(StepRule):
    """Divide by the root of a running mean of squared steps."""

    decay: float = 0.99
    _: KW_ONLY
    eps: float = 1e-8
    state_names = ("mean_square",)
    _below_one = ("decay",)

    def transform(self, step: Step, *state: Array) -> None:
        (squares,) = state
        squares *= self.decay
        squares += np.square(step.read()) * (1 - self.decay)
        _drop_tiny(step, squares)
        _divide_by_root(step, squares, self.eps)


@dataclass(kw_only=True)
class AdaptiveMoments(StepRule):
    """Adam's direction: a running mean over the root of a running mean square, both unbiased."""

    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    # The two means are kept 10 and 1000 times too large. With the usual betas each new term then
    # goes in as it is, which saves two passes, and a change of beta still needs no rescaling.
    state_names = ("mean_x10", "mean_square_x1000")
    _below_one = ("beta1", "beta2")

    def transform(self, step: Step, *state: Array) -> None:
        (mean, squares), g, out, beta1, beta2 = (
            state,
            step.read(),
            step._out,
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
        step._scale = correction / (10 * (1 - beta1**step.count))


class Restrict:
    """Apply rules only to the parameters whose paths match `to`, and pass the others through.

    `to` and `exclude` are globs, or lists of them, as in `Module.parameters`.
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
        self._to = (to,) if isinstance(to, str) else tuple(to)
        self._exclude = (exclude,) if isinstance(exclude, str) else tuple(exclude)
