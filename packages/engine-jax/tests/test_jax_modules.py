"""Equinox's and Flax NNX's modules have their paths, however they are called."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import treadle
from treadle_jax import StandardUpdater, trace

X = np.arange(1.0, 3.0, dtype="float32")[:, None]


def times(weight):
    layer = eqx.nn.Linear(1, 1, use_bias=False, key=jax.random.key(0))
    return eqx.tree_at(lambda each: each.weight, layer, jnp.full((1, 1), weight))


def watched(train, loss, params, wanted=lambda tag: tag.role == "output"):
    updater = StandardUpdater(loss, params, optax.sgd(0.0))
    with updater.watch(wanted) as found:
        train(updater, [X])
    return found


def scopes_of(graph, operation="dot_general"):
    return [node.scope for node in graph.nodes if node.name == operation]


def plainly(p, x):
    return jax.vmap(lambda x: p["b"](p["a"](x)))(x)


@jax.jit
def applied(layer, x):
    return jax.vmap(layer)(x)


WAYS = {
    "plainly": plainly,
    "in a jitted function": eqx.filter_jit(plainly),
    "by one jitted function for both": lambda p, x: applied(p["b"], applied(p["a"], x)),
    "wrapped": lambda p, x: eqx.filter_vmap(p["b"])(eqx.filter_jit(eqx.filter_vmap(p["a"]))(x)),
    "cast": lambda p, x: plainly(jax.tree.map(lambda w: w.astype("float16"), p), x),
}


@pytest.mark.parametrize("way", WAYS)
def test_two_layers_of_one_class_are_told_apart(train, way):
    params, called = {"a": times(3.0), "b": times(100.0)}, eqx.nn.Linear.__call__
    found = watched(train, lambda p, x, key: WAYS[way](p, x).sum(), params)
    assert [tag.path for tag, _ in found] == ["main/a", "main/b", "main"]
    assert_allclose([value for _, value in found[:2]], [3 * X, 300 * X])
    assert isinstance(found[0][0].module, eqx.nn.Linear)
    assert scopes_of(trace(WAYS[way], params, X)) == ["main/a", "main/b"]
    assert eqx.nn.Linear.__call__ is called


def test_each_call_shows_its_own_values_and_a_layer_needs_no_weights(train):
    model = eqx.nn.Sequential([times(2.0), eqx.nn.Lambda(jnp.negative), eqx.nn.Identity()])

    @eqx.filter_jit
    def loss(model, x, key):
        return jax.vmap(lambda x: model(model.layers[0](x)))(x).sum()

    found = watched(train, loss, model, lambda tag: tag.role in ("input", "output"))
    assert [(tag.path, tag.name, value[0, 0]) for tag, value in found] == [
        *[("main/layers/0", "x", 1), ("main/layers/0", "output", 2), ("main", "x", 2)],
        *[("main/layers/0", "x", 2), ("main/layers/0", "output", 4)],
        *[("main/layers/1", "x", 4), ("main/layers/1", "output", -4)],
        *[("main/layers/2", "x", -4), ("main/layers/2", "output", -4), ("main", "output", -4)],
    ]


def test_layers_outside_the_parameters_are_numbered_and_a_named_scope_keeps_its_values(train):
    first, second = times(2.0), times(5.0)

    def loss(p, x, key):
        x = jax.vmap(second)(jax.vmap(first)(x))
        with jax.named_scope("a"):
            x = -jax.vmap(p["a"])(x)
        return x.sum()

    found = watched(train, loss, {"a": times(3.0)})
    values = [(tag.path, value.min()) for tag, value in found]
    assert values == [("main/Linear", 2), ("main/Linear_1", 10), ("main/a", -60), ("main", -90)]


def test_a_checkpointed_layer_is_drawn_and_says_that_it_cannot_be_watched(train):
    def loss(p, x, key):
        return jax.vmap(lambda x: eqx.filter_checkpoint(p["b"])(p["a"](x)))(x).sum()

    params = {"a": times(3.0), "b": times(100.0)}
    assert scopes_of(trace(loss, params, X, None)) == ["main/a", "main/b"]
    with pytest.warns(treadle.TreadleWarning, match="the module main/b is inside a JAX") as caught:
        watched(train, loss, params, lambda tag: True)
    assert len(caught) == 1


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm, self.linear = nnx.BatchNorm(1, rngs=rngs), nnx.Linear(1, 1, rngs=rngs)
        self.drop = nnx.Dropout(0.5, deterministic=True)

    def __call__(self, x):
        return x + self.drop(self.linear(self.norm(x)))


class Net(nnx.Module):
    def __init__(self, rngs):
        self.blocks = nnx.List([Block(rngs), Block(rngs)])

    def __call__(self, x):
        return self.blocks[1](self.blocks[0](x))


@pytest.mark.parametrize("jit", [lambda function: function, nnx.jit], ids=["plain", "jit"])
def test_an_nnx_model_that_is_merged_in_the_loss_has_its_paths(train, jit):
    model = Net(nnx.Rngs(0))
    structure, params, rest = nnx.split(model, nnx.Param, ...)

    def loss(params, x, key):
        return jit(lambda model, x: model(x))(
            nnx.merge(structure, params, rest, copy=True), x
        ).sum()

    found = {tag.path: (tag.module, value) for tag, value in watched(train, loss, params)}
    parts = ("/norm", "/linear", "/drop", "")
    assert list(found) == [*(f"main/blocks/{i}{part}" for i in (0, 1) for part in parts), "main"]
    assert_allclose(found["main/blocks/0"][1], model.blocks[0](X), rtol=1e-5)
    assert found["main/blocks/1/drop"][0].rate == 0.5
    weights = watched(train, loss, params, lambda tag: tag.role == "weight")
    assert [type(tag.module) for tag, _ in weights] == [nnx.Linear] * 2
    graph = trace(loss, params, X, None)
    assert scopes_of(graph) == ["main/blocks/0/linear", "main/blocks/1/linear"]
    assert [graph.modules[path] for path in ("main", "main/blocks/1")] == ["Net", "Block"]
