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
    """Trains one pytree with one optax optimizer, in a jitted step.

    The updater trains a copy of the pytree. Read the result from `params`.

    Args:
        loss: A function `loss(params, batch, key)` that returns the batch's mean loss, which is
            reported as `main/loss`. With `state`, it is `loss(params, state, batch, key)`, and
            returns `(loss, new_state)`.
        params: The pytree to train.
        optimizer: An optax optimizer, such as `optax.adam(1e-3)`.
        state: A pytree that the loss function changes, such as batch-norm statistics. Evaluation
            and skipped updates leave it unchanged.
        key: A random key or a seed, from which each batch's key is made. By default, the run's
            seed.
        accumulate: The number of batches in one step. They are weighted by their examples, so
            the result equals that of one larger batch.
        weight: A function of a batch that says how much its loss counts, such as its number of
            tokens. It runs outside the jit. By default, the number of examples. A batch of weight
            0 is left out.
        clip_norm: The largest allowed norm of all gradients together. Clipping comes after the
            gradient hooks. `None` and `inf` mean no limit.
        split: Whether to compile the gradient and the update as two programs. A gradient hook,
            `accumulate` or several ranks cause that anyway.
        predict: A function `predict(params, batch)`, or `predict(params, state, batch)`, that
            returns the model's outputs for `treadle predict`.
        batch_sharding: A `NamedSharding` that spreads each batch over the devices of a mesh.

    Example:
        >>> import optax
        >>> def loss(params, batch, key):
        ...     return ((params["mean"] - batch) ** 2).mean()
        >>> updater = StandardUpdater(loss, {"mean": 0.0}, optax.sgd(0.5))
        >>> treadle.Trainer(updater, [np.array([2.0, 4.0])], "1 epoch").run()
        >>> float(updater.params["mean"])
        3.0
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
        """A copy of the pytree as trained so far. Later steps do not change it."""
        return super().params["main"]

    def update(self, batch: Any) -> None:
        self.step("main", self._main_loss, batch)

    def evaluate(self, batch: Any) -> None:
        self.measure("main", self._main_loss, batch)

    def predict(self, batch: Any) -> Any:
        """Return the model's outputs.

        They come from the `predict` option. Without it, they are the value that the loss function
        tags as "output".

        Args:
            batch: One batch.
        """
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
                "cannot find the model's outputs: give StandardUpdater predict=, a function of "
                "the parameters and a batch"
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
            f"StandardUpdater's first argument must be a function {expected}, not a "
            f"{type(loss).__name__}. The parameters and the optimizer come after it."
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
