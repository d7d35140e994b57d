"""Optimizers: chains of step rules, with their state kept by parameter name."""

from __future__ import annotations

import dataclasses
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress, pairwise
from typing import Any

import numpy as np

from treadle import ConfigError, TreadleWarning

from ._arrays import Array
from ._module import Module, matches
from ._parameter import Parameter
from ._rules import (
    AdaptiveMoments,
    Chain,
    ClipNorm,
    Group,
    MaxNorm,
    Momentum,
    Nesterov,
    Restrict,
    Restriction,
    Scale,
    StepRule,
    WeightDecay,
    check_hyperparameter,
    measure,
    split_flat,
)

_SMALL = 16384  # elements; below this, copying gradients together costs less than more calls


@dataclass
class _Link:
    rule: StepRule
    restrictions: tuple[Restriction, ...]
    keys: tuple[str, ...]  # the names under which its state is saved

    def covers(self, name: str) -> bool:
        return all(_takes(name, r.to) and not _takes(name, r.exclude) for r in self.restrictions)

    def check(self, names: Collection[str]) -> None:
        if not any(map(self.covers, names)):
            wanted = ", ".join(glob for r in self.restrictions for glob in r.to)
            raise ConfigError(
                f"{self.rule!r} is restricted to {wanted}, which leaves no parameter; "
                f"there are {', '.join(names)}"
            )
        for glob in (glob for r in self.restrictions for glob in (*r.to, *r.exclude)):
            if not any(_takes(name, [glob]) for name in names):
                error = ConfigError.unknown("parameter path", glob, names)
                warnings.warn(f"Restrict: {error}", TreadleWarning, stacklevel=2)


def _takes(name: str, globs: Sequence[str]) -> bool:
    """A glob may have the model's own name in front, or not."""
    return matches(name, globs) or matches(name.partition("/")[2], globs)


def _numbered(name: str, seen: Counter[str]) -> str:
    seen[name] += 1
    return name if seen[name] == 1 else f"{name}_{seen[name]}"


def _check_order(rules: Sequence[StepRule]) -> None:
    for rule, following in pairwise(rules):
        if isinstance(rule, MaxNorm) and not isinstance(following, MaxNorm):
            raise ConfigError(
                f"{rule!r} must come last, because {following!r} would change the step again"
            )


class Optimizer(Chain):
    """An optimizer made of step rules, from `treadle_numpy.rules`.

    The gradients pass through the rules in order, and the result is subtracted from the parameters.
    The rules' float arguments are the hyperparameters. A name that repeats is numbered: `lr`,
    `lr_2`.

    Args:
        *rules: The step rules. Another optimizer stands for its rules, as in
            `Optimizer(ClipNorm(1.0), Adam())`.

    Example:
        >>> p = Parameter([1.0])
        >>> (2 * p).backward()
        >>> Optimizer(rules.ClipNorm(1.0), rules.Scale(0.1)).update({"p": p})
        >>> round(p.item(), 3)
        0.9
    """

    def __init__(self, *rules: StepRule | Restrict | Optimizer) -> None:
        if not rules:
            raise ConfigError("an optimizer needs a step rule, as in Optimizer(Scale(0.1))")
        self._rules = rules
        self._links: list[_Link] = []
        self._knobs: dict[str, tuple[StepRule, str]] = {}
        keys: Counter[str] = Counter()
        knobs: Counter[str] = Counter()
        for rule, around in self._unnested():
            saved_as = tuple(_numbered(name, keys) for name in rule.state_names)
            self._links.append(_Link(rule, around, saved_as))
            fields: Any = dataclasses.fields(rule) if dataclasses.is_dataclass(rule) else ()
            for field in fields:
                if field.type in (float, "float"):
                    self._knobs[_numbered(field.name, knobs)] = rule, field.name
        for name, (rule, attribute) in self._knobs.items():
            self.set_hyperparameter(name, getattr(rule, attribute))
        self._given = self.hyperparameters()
        self._active: list[tuple[str, int]] | None = None
        self._counts: dict[str, int] = {}
        self._state: dict[str, dict[str, Array]] = {}
        self._forget_plan()

    @property
    def lr(self) -> float:
        """The first learning rate in the chain. You can assign to it."""
        return self.hyperparameters()["lr"]

    @lr.setter
    def lr(self, value: float) -> None:
        self.set_hyperparameter("lr", value)

    def hyperparameters(self) -> dict[str, float]:
        """Return the current value of each hyperparameter, by name."""
        return {name: getattr(rule, field) for name, (rule, field) in self._knobs.items()}

    def set_hyperparameter(self, name: str, value: float) -> None:
        """Change one hyperparameter.

        Args:
            name: A key of `hyperparameters()`.
            value: The new value.
        """
        if name not in self._knobs:
            raise ConfigError.unknown("hyperparameter", name, self._knobs)
        rule, field = self._knobs[name]
        check_hyperparameter(rule, field, value)
        setattr(rule, field, float(value))  # a NumPy float64 would widen float32 arithmetic

    def update(self, parameters: Module | Mapping[str, Parameter]) -> None:
        """Take one step, using the gradients that `backward` computed. They are not cleared.

        A parameter that is frozen or has no gradient does not change, and neither does its state.

        Args:
            parameters: A module, or parameters by name.
        """
        if isinstance(parameters, Module):
            parameters = {f"main/{path}": p for path, p in parameters.parameters().items()}
        # Ids, because `==` on variables is element-wise. The plan keeps the parameters alive.
        active = [
            (n, id(p)) for n, p in parameters.items() if p.grad is not None and p.requires_grad
        ]
        if active != self._active:
            self._plan(parameters, [name for name, _ in active])
            self._active = active
        for step, members in self._groups:
            step.count += 1
            grads: list[Any] = [p.grad for p, _ in members]
            step.write(
                np.concatenate(grads, None, step.out) if len(grads) > 1 else grads[0].ravel()
            )
        for function, arguments in self._calls:
            function(*arguments)
        for step, members in self._groups:
            result = step.read()
            if result is not step.out:
                step.out[...] = result
            for p, part in members:
                data = p.data
                data -= part

    def _forget_plan(self) -> None:
        self._active = None
        # Each step with its parameters, and the part of its `out` that belongs to each.
        self._groups: list[tuple[Group, list[tuple[Parameter, Array]]]] = []
        self._calls: list[tuple[Callable[..., None], tuple[Any, ...]]] = []

    def _all_counts(self) -> dict[str, int]:
        return self._counts | {name: s.count for s, _ in self._groups for name in s.names}

    def _plan(self, parameters: Mapping[str, Parameter], names: list[str]) -> None:
        """Group the parameters that every rule treats alike, and lay their state end to end."""
        for link in self._links if self._active is None and parameters else ():
            if link.restrictions:
                link.check(parameters)
        self._counts = self._all_counts()
        self._forget_plan()
        groups: dict[tuple[Any, ...], list[str]] = {}
        for name in names:
            data = parameters[name].data
            covered = tuple(not link.restrictions or link.covers(name) for link in self._links)
            key = (self._counts.get(name, 0), covered, data.dtype, data.size >= _SMALL and name)
            groups.setdefault(key, []).append(name)
        for (count, covered, *_), members in groups.items():
            _check_order([link.rule for link in compress(self._links, covered)])
            step = Group({name: parameters[name] for name in members}, count)
            group = step.parameters
            self._groups.append((step, list(zip(group, split_flat(step.out, group), strict=True))))
        for link in self._links:
            steps = [step for step, _ in self._groups if link.covers(step.names[0])]
            if isinstance(link.rule, ClipNorm):
                self._calls.append((measure, (steps,)))
            for step in steps:
                state = [self._joined(key, step.names, parameters) for key in link.keys]
                self._calls.append((link.rule.transform, (step, *state)))

    def _joined(self, key: str, names: Sequence[str], parameters: Mapping[str, Parameter]) -> Array:
        group = [parameters[name] for name in names]
        flat = np.zeros(sum(p.data.size for p in group), group[0].data.dtype)
        for name, part in zip(names, split_flat(flat, group), strict=True):
            state = self._state.setdefault(name, {})
            if key in state:
                if state[key].shape != part.shape:
                    raise ConfigError(
                        f"the optimizer's {key} for {name} has shape {state[key].shape}, but the "
                        f"parameter has {part.shape}; give each model an optimizer of its own"
                    )
                part[...] = state[key]
            state[key] = part
        return flat

    def state_dict(self) -> dict[str, Any]:
        """Return the optimizer's state. The arrays in it are valid until the next update."""
        counts, now = self._all_counts(), self.hyperparameters()
        return {
            "keeps": self._keeps(),
            # Only what changed while training, so that an edit to the code or config still applies.
            "changed": {name: value for name, value in now.items() if value != self._given[name]},
            "parameters": {
                n: {"count": counts[n], **self._state.get(n, {})} for n in sorted(counts)
            },
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the state of an optimizer that had the same step rules.

        Args:
            state: What `state_dict` returned.
        """
        if list(state["keeps"]) != self._keeps():
            raise ConfigError(
                f"the saved optimizer keeps {list(state['keeps'])} for each parameter, but this "
                f"one keeps {self._keeps()}; use the same step rules, or load only the weights"
            )
        for name, value in {**self._given, **state["changed"]}.items():
            self.set_hyperparameter(name, value)
        self._forget_plan()
        self._counts = {name: int(own["count"]) for name, own in state["parameters"].items()}
        self._state = {
            name: {key: np.array(value) for key, value in own.items() if key != "count"}
            for name, own in state["parameters"].items()
        }

    def _keeps(self) -> list[str]:
        return [key for link in self._links for key in link.keys]

    def __getstate__(self) -> dict[str, Any]:
        # The plan is made of views, which a copy would cut loose.
        plan: dict[str, Any] = {
            "_active": None,
            "_groups": [],
            "_calls": [],
            "_counts": self._all_counts(),
        }
        return vars(self) | plan

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self._rules))})"


class SGD(Optimizer):
    """Stochastic gradient descent, with PyTorch's formulas.

    Its rules are `WeightDecay`, then `Momentum` or `Nesterov` if `momentum` is not 0, then `Scale`.

    Args:
        lr: The learning rate.
        momentum: The decay of the velocity, from 0 to below 1.
        nesterov: Whether to use Nesterov momentum.
        weight_decay: The L2 penalty. This multiple of each parameter is added to its gradient.

    Example:
        >>> p = Parameter([1.0])
        >>> (2 * p).backward()
        >>> SGD(lr=0.1).update({"p": p})
        >>> round(p.item(), 3)
        0.8
    """

    def __init__(
        self,
        lr: float = 0.01,
        momentum: float = 0.0,
        *,
        nesterov: bool = False,
        weight_decay: float = 0.0,
    ) -> None:
        if nesterov and not momentum:
            raise ConfigError("nesterov=True needs a momentum, such as momentum=0.9")
        smoothing = [(Nesterov if nesterov else Momentum)(momentum)] if momentum else []
        super().__init__(WeightDecay(weight_decay), *smoothing, Scale(lr))


class Adam(Optimizer):
    """Adam, with PyTorch's formulas. Its rules are `WeightDecay`, `AdaptiveMoments` and `Scale`.

    Args:
        lr: The learning rate.
        beta1: The decay of the running mean of the gradients.
        beta2: The decay of the running mean of their squares.
        eps: Added to the denominator, to avoid dividing by zero.
        weight_decay: The L2 penalty. This multiple of each parameter is added to its gradient.

    Example:
        >>> p = Parameter([1.0])
        >>> (2 * p).backward()
        >>> Adam(lr=0.1).update({"p": p})
        >>> round(p.item(), 3)
        0.9
    """

    def __init__(
        self,
        lr: float = 1e-3,
        *,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(
            WeightDecay(weight_decay), AdaptiveMoments(beta1=beta1, beta2=beta2, eps=eps), Scale(lr)
        )


class AdamW(Optimizer):
    """Adam with decoupled weight decay, with PyTorch's formulas.

    Its rules are `AdaptiveMoments`, `WeightDecay` and `Scale`.

    Args:
        lr: The learning rate.
        beta1: The decay of the running mean of the gradients.
        beta2: The decay of the running mean of their squares.
        eps: Added to the denominator, to avoid dividing by zero.
        weight_decay: Each step also subtracts `lr * weight_decay` times the parameter.

    Example:
        >>> p = Parameter([1.0])
        >>> (2 * p).backward()
        >>> AdamW(lr=0.1, weight_decay=0.5).update({"p": p})
        >>> round(p.item(), 3)
        0.85
    """

    def __init__(
        self,
        lr: float = 1e-3,
        *,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(
            AdaptiveMoments(beta1=beta1, beta2=beta2, eps=eps), WeightDecay(weight_decay), Scale(lr)
        )
