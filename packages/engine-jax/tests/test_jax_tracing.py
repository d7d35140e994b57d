"""Reports, inner values and graphs, from inside JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import treadle
from treadle import ConfigError
from treadle_jax import StandardUpdater, trace

X = np.arange(12, dtype="float32").reshape(4, 3)
W = jnp.ones(3)


def updater_of(function):
    return StandardUpdater(lambda w, x, key: function(w, x).sum(), W, optax.sgd(0.0))


def operations(graph):
    return [(node.name, node.scope) for node in graph.nodes if node.kind == "operation"]


def reporting(w, x):
    treadle.report({"y": (x @ w).mean()})
    return (x @ w).sum()


@pytest.mark.parametrize(
    "wrapped",
    [
        jax.jit(jax.jit(reporting)),
        jax.vmap(reporting, (None, 0)),
        jax.jit(jax.vmap(jax.jit(reporting), (None, 0))),
        lambda w, x: jax.grad(reporting, 1)(w, x),
        lambda w, x: jax.vmap(jax.grad(reporting, 1), (None, 0))(w, x),
    ],
    ids=["jit", "vmap", "both", "grad", "vmap of grad"],
)
def test_a_report_finds_its_way_out_of(train, wrapped):
    wrapped(W, X)  # a trace made outside a trainer must not be reused
    [step] = train(updater_of(wrapped), [X])
    assert step["main/y"] == (16.5, 4)


def test_weights_reported_under_vmap_give_a_weighted_mean(train):
    def example(w, x):
        treadle.report({"first": x[0]}, "part", weight=x[1])
        return x @ w

    [step] = train(updater_of(jax.vmap(example, (None, 0))), [X])
    assert_allclose(step["part/first"], (np.average(X[:, 0], weights=X[:, 1]), X[:, 1].sum()))


def test_a_function_jitted_by_the_user_sees_evaluation_mode(train):
    @jax.jit
    def model(w, x):
        return w * treadle.config.train

    def evaluate(trainer):
        with trainer.isolated():
            losses.append(trainer.observe(X, "v")["v/main/loss"].value)

    losses = []
    [step] = train(updater_of(model), [X], after_step=evaluate)
    assert (step["main/loss"].value, losses) == (3, [0])


def test_a_custom_gradient_is_kept(train):
    @jax.custom_vjp
    def reversed_gradient(w):
        return w

    reversed_gradient.defvjp(lambda w: (w, None), lambda _, g: (-g,))
    updater = StandardUpdater(lambda w, x, key: reversed_gradient(w).sum(), W, optax.sgd(1.0))
    train(updater, [X])
    assert_array_equal(updater.params, 2)


def test_what_cannot_be_reported_says_why(train):
    with pytest.raises(ConfigError, match="'y' is reported inside a JAX scan"):
        train(updater_of(lambda w, x: jax.lax.map(lambda row: reporting(w, row), x)), [X])
    with pytest.raises(ConfigError, match="'name' is a str"):
        train(updater_of(lambda w, x: treadle.report({"name": "w"}) or w), [X])


def test_a_tag_in_a_loop_is_harmless_until_it_is_watched(train):
    updater = updater_of(lambda w, x: jax.lax.map(lambda row: treadle.tag(row @ w, "step"), x))
    assert train(updater, [X])[0]["main/loss"].value == X.sum()
    with pytest.warns(treadle.TreadleWarning, match="'step' is inside a JAX scan") as caught:  # noqa: SIM117
        with updater.watch(lambda tag: tag.name == "step") as found:
            train(updater, [X, X])
    assert (len(caught), found) == (1, [])


def nested(w, x):
    with jax.named_scope("block"):
        with jax.named_scope("scale"):
            y = treadle.tag(x * w * 2, "scaled")
        return jax.nn.relu(y - 5)


def test_scopes_give_inputs_and_outputs_with_the_batch_axis_first(train):
    updater = updater_of(jax.vmap(jax.jit(nested), (None, 0)))
    with updater.watch(lambda tag: tag.path.startswith("main/block")) as found:
        train(updater, [X])
    expected = {("main/block/scale", "tagged"): 2 * X, ("main/block/scale", "output"): 2 * X}
    expected |= {("main/block/scale", "input"): X, ("main/block", "input"): X}
    expected |= {("main/block", "output"): np.maximum(2 * X - 5, 0)}
    assert len(found) == len(expected)
    np.testing.assert_equal({(t.path, t.role): np.asarray(v) for t, v in found}, expected)


def test_the_loss_runs_once_for_a_shape_whoever_looks(train):
    calls = []
    updater = updater_of(lambda w, x: calls.append(x.shape) or nested(w, x))
    train(updater, [X])
    with updater.watch(bool), treadle.using_config("keep_graph_on_report", True):
        [step] = train(updater, [X], before_update=lambda: None)
    assert ("relu", "main/block") in operations(updater.graph(step["main/loss"].value))
    assert calls == [(4, 3)]


def test_trace_names_parameters_inputs_and_scopes_and_keeps_unused_parameters():
    graph = trace(
        lambda p, x: jax.jit(nested)(p["w"], x["image"]), {"w": W, "idle": W}, {"image": X}
    )
    leaves = [(n.kind, n.name) for n in graph.nodes if n.kind in ("parameter", "input")]
    assert leaves == [("parameter", "main/idle"), ("parameter", "main/w"), ("input", "0/image")]
    assert operations(graph)[-3:] == [
        ("mul", "main/block/scale"),
        ("sub", "main/block"),
        ("relu", "main/block"),
    ]
    assert [graph.nodes[root][3:5] for root in graph.roots] == [((4, 3), "float32")]


def test_a_scans_body_is_drawn_once_and_a_branch_is_noted():
    def recurrence(w, x):
        def step(h, row):
            return jax.checkpoint(jnp.tanh)(h * w + row), h

        _, states = jax.lax.scan(step, jnp.zeros(3), x)
        return states, jax.lax.cond(w[0] > 0, jnp.sin, jnp.cos, w)

    graph = trace(recurrence, W, np.ones((2000, 3)))
    inside = [name for name, scope in operations(graph) if scope == "main/scan"]
    assert inside == ["slice", "mul", "add", "tanh", "next step", "stack"]
    assert graph.modules == {"main/scan": "scan of 2000 steps"}
    assert graph.nodes[graph.roots[0]].shape == (2000, 3)
    assert graph.notes == ("Each cond is one operation: its body is not shown.",)
    reached, fringe = set(), [graph.roots[0]]
    while fringe:
        reached.add(graph.nodes[place := fringe.pop()].name)
        fringe += graph.nodes[place].inputs
    assert "main/params" in reached, "the weights reach the states through the carry"
