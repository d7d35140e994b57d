"""The JAX engine under the real plugins, against a loop written by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from numpy.testing import assert_allclose, assert_equal

import treadle
from treadle_checkpoint import Checkpoint
from treadle_graphdump import DumpGraph
from treadle_jax import StandardUpdater
from treadle_monitoring import Evaluator, TrainingDataMonitoring

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(24, 4)).astype("float32"), RANDOM.integers(3, size=24)
BATCHES = [(X[i : i + 8], Y[i : i + 8]) for i in range(0, 24, 8)]
PARAMS = {
    "l1": RANDOM.normal(size=(4, 6)).astype("float32"),
    "l2": RANDOM.normal(size=(6, 3)).astype("float32"),
}
OPTIMIZER = optax.adam(0.05)


def loss(params, mean, batch, key):
    hidden = jax.nn.relu(batch[0] @ params["l1"])
    if treadle.config.train:
        mean = 0.9 * mean + 0.1 * hidden.mean(0)
        hidden *= jax.random.bernoulli(key, 0.8, hidden.shape) / 0.8
    logits = (hidden - jax.lax.stop_gradient(mean)) @ params["l2"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean(), mean


def trained(out, plugins, budget="3 epochs", data=BATCHES, seed=5):
    treadle.seed(seed)
    updater = StandardUpdater(loss, PARAMS, OPTIMIZER, state=jnp.zeros(6))
    treadle.Trainer(updater, data, budget, out=out, eval_data={"v": data}, plugins=plugins).run()
    return jax.tree.map(np.asarray, (updater.params, updater.state))


def three():
    monitor = TrainingDataMonitoring(trigger="1 iteration")
    return [DumpGraph("main/loss"), monitor, Evaluator(), Checkpoint(trigger="2 iterations")]


def test_a_run_with_the_three_plugins_equals_a_jitted_loop_by_hand(tmp_path):
    @jax.jit
    def step(params, mean, state, batch, key):
        (value, mean), gradients = jax.value_and_grad(loss, has_aux=True)(params, mean, batch, key)
        updates, state = OPTIMIZER.update(gradients, state)
        return optax.apply_updates(params, updates), mean, state, value

    params, mean, state, losses = PARAMS, jnp.zeros(6), OPTIMIZER.init(PARAMS), []
    for n, batch in enumerate(BATCHES * 3):
        key = jax.random.fold_in(jax.random.key(5), n)
        params, mean, state, value = step(params, mean, state, batch, key)
        losses.append(value)

    ours = trained(tmp_path, three())
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-5, atol=1e-6), ours, (params, mean))
    assert_allclose([row["main/loss"] for row in treadle.read_log(tmp_path)], losses, rtol=1e-5)
    assert "main/l1" in (tmp_path / "cg.dot").read_text()


def test_plugins_a_resume_and_a_pytorch_loader_each_change_no_bit(tmp_path):
    plain = trained(tmp_path / "plain", [])
    trained(tmp_path / "resumed", three(), "4 iterations")
    assert_equal(trained(tmp_path / "resumed", three(), seed=6), plain)
    dataset = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    loader = torch.utils.data.DataLoader(dataset, 8)
    assert_equal(trained(tmp_path / "loader", [], data=loader), plain)
