"""One loss, one pytree, one optimizer."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax

from treadle import ConfigError, intercept, using_config
from treadle_jax._batches import batch_of_arrays
from treadle_jax._trace import Loss
from treadle_jax._updater import JaxUpdater


class StandardUpdater(JaxUpdater):
    """Lowers `loss(params, batch, key)` with an optax optimizer, and reports it as "main/loss".

    With `state`, it is `loss(params, state, batch, key) -> (loss, state)`. `key` defaults to the
    run's seed. `accumulate` batches make one update, each counting by its examples or by
    `weight(batch)`. `clip_norm` limits the gradients' joint norm. `split` makes the gradient and
    the update two programs, as a plugin with a gradient hook does. `predict(params, batch)`, or
    with state `predict(params, state, batch)`, gives the model's outputs. `batch_sharding`
    says how a batch is spread over the devices of a mesh.
    """

    treadle_ignore = ("_predict", "_predicting")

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
        predict: Callable[..., Any] | None = None,
        batch_sharding: jax.sharding.NamedSharding | None = None,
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
            batch_sharding=batch_sharding,
        )
        self._loss, self._predict = loss, predict

    @property
    def params(self) -> Any:
        """A copy of the pytree as trained so far, which later steps leave alone."""
        return super().params["main"]

    def update(self, batch: Any) -> None:
        self.step("main", self._main_loss, batch)

    def evaluate(self, batch: Any) -> None:
        self.measure("main", self._main_loss, batch)

    def predict(self, batch: Any) -> Any:
        """What the option `predict` gives or, without it, what the loss tags as "output"."""
        tagged: dict[str, Any] = {}
        with (
            self.isolated(),
            using_config("train", False),
            intercept(report=lambda *_: None, tag=lambda x, name: tagged.update({name: x})),
        ):
            if self._predict is not None:
                given = self._params["main"].buffers, self._state.buffers
                if self._mesh is None:
                    return self._predicting(given, batch_of_arrays(batch))
                joined = self._mesh.join(batch_of_arrays(batch), True, None, False)
                return self._mesh.own_rows(self._predicting(given, joined.arrays), joined)
            try:
                self.evaluate(batch)
            except Exception as error:
                error.add_note("For a batch without labels, give StandardUpdater predict=.")
                raise
        if "output" not in tagged:
            raise ConfigError(
                "the loss function does not show the model's outputs: give StandardUpdater "
                "predict=, a function of the parameters and a batch"
            )
        return tagged["output"]

    @functools.cached_property
    def _predicting(self) -> Callable[..., Any]:
        def outputs(given: Any, batch: Any) -> Any:
            trees = zip((self._params["main"], self._state), given, strict=True)
            whole = [tree.whole(tree.layout.unpack(buffers)) for tree, buffers in trees]
            assert self._predict is not None
            return self._predict(*whole[: 1 + self._stateful], batch)

        return jax.jit(outputs)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        vars(self).pop("_predicting", None)  # arrays that do not train are compiled in

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in super().__getstate__().items() if k != "_predicting"}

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
    except ValueError:  # it has no signature, as with `eqx.filter_jit`
        return
    except TypeError:
        hint = (
            " For model state, pass state= too." if len(signature.parameters) > len(names) else ""
        )
        raise ConfigError(
            f"the loss function is called as {expected}, but it takes "
            f"({', '.join(signature.parameters)}).{hint}"
        ) from None
