"""One loss, one pytree, one optimizer."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax

from treadle import ConfigError
from treadle_jax._trace import Loss
from treadle_jax._updater import JaxUpdater


class StandardUpdater(JaxUpdater):
    """Lowers `loss(params, batch, key)` with an optax optimizer, and reports it as "main/loss".

    With `state`, it is `loss(params, state, batch, key) -> (loss, state)`. `key` defaults to the
    run's seed. `accumulate` batches make one update, each counting by its examples or by
    `weight(batch)`. `clip_norm` limits the gradients' joint norm. `split` makes the gradient and
    the update two programs, as a plugin with a gradient hook does.
    """

    def __init__(
        self,
        loss: Loss,
        params: Any,
        optimizer: Any,
        *,
        state: Any = None,
        key: jax.Array | int | None = None,
        accumulate: int = 1,
        weight: Callable[[Any], Any] | None = None,
        clip_norm: float | None = None,
        split: bool = False,
    ) -> None:
        _check_signature(loss, ["params", *(["state"] * (state is not None)), "batch", "key"])
        super().__init__(
            {"main": params},
            {"main": optimizer},
            state=state,
            key=key,
            accumulate=accumulate,
            weight=weight,
            clip_norm=clip_norm,
            split=split,
        )
        self._loss = loss

    @property
    def params(self) -> Any:
        """A copy of the pytree as trained so far, which later steps leave alone."""
        return super().params["main"]

    def update(self, batch: Any) -> None:
        self.step("main", self._main_loss, batch)

    def evaluate(self, batch: Any) -> None:
        self.measure("main", self._main_loss, batch)

    def _main_loss(self, params: Mapping[str, Any], *rest: Any) -> Any:
        return self._loss(params["main"], *rest)


def _check_signature(loss: Any, names: list[str]) -> None:
    expected = f"loss({', '.join(names)})"
    if not callable(loss):
        raise ConfigError(
            f"StandardUpdater's first argument is a function {expected}, not a "
            f"{type(loss).__name__}; the parameters and the optimizer follow it"
        )
    try:
        (signature := inspect.signature(loss, follow_wrapped=False)).bind(*names)
    except TypeError:
        hint = (
            " For model state, pass state= too." if len(signature.parameters) > len(names) else ""
        )
        raise ConfigError(
            f"the loss function is called as {expected}, but it takes "
            f"({', '.join(signature.parameters)}).{hint}"
        ) from None
