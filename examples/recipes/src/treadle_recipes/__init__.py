"""Mixup, gradual unfreezing and sharpness-aware minimisation, for every engine."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from treadle import ConfigError, Trainer, Trigger, TriggerSpec, arrays, hookimpl

__all__ = ["GradualUnfreezing", "Mixup", "SharpnessAware"]


class Mixup:
    """Train on blends of each example of an `(x, y)` batch with another.

    Floating-point targets are blended too. An integer label is kept, and its example gets a share
    from Beta(alpha + 1, alpha). For cross-entropy, that has the same expected gradient.

    Args:
        alpha: The shares come from Beta(alpha, alpha). The larger it is, the more they mix.

    Example:
        >>> plugin = Mixup(alpha=0.4)
    """

    observer = False

    def __init__(self, alpha: float = 0.2) -> None:
        if not alpha > 0:
            raise ConfigError(f"alpha is a number above 0, not {alpha}")
        self._alpha = alpha

    @hookimpl
    def transform_batch(self, batch: Any) -> tuple[Any, Any]:
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise ConfigError("mixup needs batches of the form (x, y)")
        x, y = batch
        labels = "float" not in str(y.dtype)
        share = float(np.random.beta(self._alpha + labels, self._alpha))
        others = np.random.permutation(len(x))

        def blend(array: Any) -> Any:
            return share * array + (1 - share) * array[others]

        return blend(x), y if labels else blend(y)


class GradualUnfreezing:
    """Start with some groups of parameters frozen, and unfreeze them one at a time.

    Args:
        groups: Modules' paths or globs, in the order of unfreezing: usually the last layer first.
        trigger: When to unfreeze the next.

    Example:
        >>> plugin = GradualUnfreezing(["main/block2", "main/block1"], "2 epochs")
    """

    observer = False

    def __init__(self, groups: Sequence[str], trigger: TriggerSpec = "1 epoch") -> None:
        self._groups, self._done = [groups] if isinstance(groups, str) else list(groups), 0
        self.trigger = Trigger(trigger, reads_row=False)

    @hookimpl
    def setup(self, trainer: Trainer) -> None:
        trainer.require("freeze", "unfreeze")

    @hookimpl
    def before_training(self, trainer: Trainer) -> None:
        if trainer.iteration == 0:  # a checkpoint holds what is frozen
            trainer.updater.freeze(self._groups)

    @hookimpl
    def on_report(self, trainer: Trainer) -> None:
        if self._done < len(self._groups) and self.trigger(trainer):
            trainer.updater.unfreeze(self._groups[self._done])
            self._done += 1

    def state_dict(self) -> dict[str, int]:
        return {"done": self._done}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._done = state["done"]


class SharpnessAware:
    """Step along the gradient at a point uphill. Each step takes two passes.

    Args:
        rho: How far uphill that point is, as a norm over all parameters.

    Example:
        >>> plugin = SharpnessAware(rho=0.05)
    """

    observer = False

    def __init__(self, rho: float = 0.05) -> None:
        if not rho > 0:
            raise ConfigError(f"rho is a number above 0, not {rho}")
        self._rho = rho

    @hookimpl
    def setup(self, trainer: Trainer) -> None:
        trainer.require("gradients", "set_parameters", "recompute_gradients")

    @hookimpl
    def transform_gradients(self, trainer: Trainer) -> None:
        updater = trainer.updater
        gradients, parameters = updater.gradients(), updater.parameters()
        norm = sum(arrays.reduce(g, "norm") ** 2 for g in gradients.values()) ** 0.5
        scale = self._rho / (norm + 1e-12)
        here = {name: arrays.copy(parameters[name]) for name in gradients}
        updater.set_parameters({name: here[name] + g * scale for name, g in gradients.items()})
        try:
            updater.recompute_gradients()
        finally:
            updater.set_parameters(here)
