"""The model on which `check_plugin(..., engine="jax")` trains."""

import copy
import functools
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax

from treadle import config, tag
from treadle_jax._standard import StandardUpdater


def _loss(params: Any, batch: Any, key: jax.Array) -> jax.Array:
    x, y = batch
    if config.train:
        x = x * jax.random.bernoulli(key, 0.8, x.shape) / 0.8
    prediction: jax.Array = tag(x @ params["weight"] + params["bias"], "prediction")
    return jnp.mean((prediction - y) ** 2)


class _Twin(StandardUpdater):
    """Its copies share their programs. A check makes forty, too many to compile each."""

    @staticmethod
    def _main_loss(params: Mapping[str, Any], *rest: Any) -> Any:
        return _loss(params["main"], *rest)

    def share(self, first: Self) -> Self:
        self._programs = first._programs
        return self


@functools.cache
def _first() -> _Twin:
    params = {"weight": jnp.array([0.5, -0.5, 0.25]), "bias": jnp.zeros(1)}
    return _Twin(_loss, params, optax.inject_hyperparams(optax.sgd)(0.05, 0.5), key=0)


def tiny_updater() -> StandardUpdater:
    return copy.deepcopy(_first()).share(_first())
