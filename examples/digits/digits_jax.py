"""A small network on the digits, with the JAX engine."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from data import load

from treadle import SerialIterator, Trainer, report
from treadle_jax import StandardUpdater

Params = dict[str, dict[str, jax.Array]]


def linear(key: jax.Array, inputs: int, outputs: int) -> dict[str, jax.Array]:
    weight = jax.nn.initializers.lecun_normal()(key, (inputs, outputs))
    return {"weight": weight, "bias": jnp.zeros(outputs)}


def apply(params: Params, name: str, x: jax.Array) -> jax.Array:
    with jax.named_scope(name):  # a box in the graph, and a path for probes
        return x @ params[name]["weight"] + params[name]["bias"]


def loss(params: Params, batch: Any, key: jax.Array) -> jax.Array:
    x, y = batch
    logits = apply(params, "l2", jax.nn.relu(apply(params, "l1", x)))
    report({"accuracy": jnp.mean(logits.argmax(-1) == y)})
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def build(hidden: int = 64, batch_size: int = 32, lr: float = 3e-3, seed: int = 0) -> Trainer:
    train, validation = load()
    first, second, steps = jax.random.split(jax.random.key(seed), 3)
    params = {"l1": linear(first, 64, hidden), "l2": linear(second, hidden, 10)}
    return Trainer(
        StandardUpdater(loss, params, optax.inject_hyperparams(optax.adam)(lr), key=steps),
        SerialIterator(train, batch_size, shuffle=True),
        eval_data={"validation": SerialIterator(validation, 256)},
    )
