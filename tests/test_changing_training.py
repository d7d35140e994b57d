"""Freezing and recomputing, in the corners that the conformance suite's network lacks."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from numpy.testing import assert_equal
from torch import nn

import treadle
import treadle_jax
import treadle_numpy as tn
import treadle_torch
from treadle import ConfigError, arrays
from treadle.testing._reference import plugin
from treadle_checkpoint import Checkpoint
from treadle_numpy import functions as F

RANDOM = np.random.default_rng(0)
DATA = [tuple(RANDOM.normal(size=(6, n)).astype("float32") for n in (3, 2)) for _ in range(6)]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Restless:
    """What research code keeps beside its layers. Each of them affects the loss."""

    def start(self):
        self.calls, self.history, self.own = 0, [], np.random.default_rng(0)
        self.level = np.ones(1, "float32")

    def factor(self):
        self.calls += 1
        self.history.append(self.own.random())
        self.level *= 0.9
        return self.calls / 5 + sum(self.history) / 4 + float(self.level[0]) + np.random.rand()


class NumpyNet(tn.Module, Restless):
    def __init__(self):
        self.start()
        self.a, self.norm, self.b = tn.Linear(4), tn.BatchNorm(), tn.Linear(2)

    def forward(self, x, y):
        return F.squared_error(self.b(F.dropout(self.norm(self.a(x)), 0.3)), y) * self.factor()


class TorchNet(nn.Module, Restless):
    def __init__(self):
        super().__init__()
        self.start()
        self.a, self.norm = nn.Linear(3, 4), nn.BatchNorm1d(4, momentum=None)
        self.b = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 2))

    def forward(self, x, y):
        hidden = nn.functional.dropout(self.norm(self.a(x)), 0.3)
        return (self.b(hidden) - y).square().mean() * self.factor()


def on_numpy():
    return tn.StandardUpdater(NumpyNet(), tn.AdamW(0.05, weight_decay=0.1))


def on_torch(**options):
    model = TorchNet()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05, weight_decay=0.1)
    return treadle_torch.StandardUpdater(model, optimizer, device="cpu", **options)


def in_half_precision():
    return on_torch(precision="fp16")


def on_jax():
    def loss(params, batch, key):
        return jnp.mean((batch[0] @ params["a"]["weight"] @ params["weight"] - batch[1]) ** 2)

    params = {"a": {"weight": np.eye(3, 4)}, "weight": np.eye(4, 2)}
    optimizer = optax.inject_hyperparams(optax.adamw)(0.05, weight_decay=0.1)
    return treadle_jax.StandardUpdater(loss, params, optimizer)


def trained(make, *plugins, budget="2 epochs", out="result"):
    treadle.seed(0)
    treadle.Trainer(updater := make(), DATA, budget, out=out, plugins=plugins).run()
    return updater


def state_of(updater):
    state = updater.state_dict()
    return {path: arrays.to_host(x).copy() for path, x in arrays.fields(state) if "key" not in path}


@pytest.mark.parametrize("make", [on_numpy, on_torch, in_half_precision])
def test_recomputing_at_the_same_weights_changes_no_bit(make):
    def again(trainer):
        if trainer.iteration % 2:
            trainer.updater.recompute_gradients()

    required = plugin(setup=lambda trainer: trainer.require("recompute_gradients"))
    plain, repeated = trained(make), trained(make, required, plugin(transform_gradients=again))
    assert_equal(state_of(repeated), state_of(plain))
    assert (repeated.model.calls, repeated.model.history) == (12, plain.model.history)


@pytest.mark.parametrize("first", [0, 2])
def test_a_plugin_that_starts_late_without_require_moves_nothing_twice_and_is_told(first, caplog):
    def again(trainer):
        if trainer.iteration >= first:
            trainer.updater.recompute_gradients()

    with caplog.at_level(logging.WARNING, "treadle"):
        model = trained(on_numpy, plugin(transform_gradients=again)).model
    assert model.calls == 12
    assert caplog.text.count('require("recompute_gradients")') == bool(first)
    assert np.array_equal(model.a.weight.data, trained(on_numpy).model.a.weight.data) != bool(first)


def test_an_array_too_large_to_put_back_is_named(monkeypatch):
    def make():
        updater = on_numpy()
        updater.model.level = np.ones(100_000)
        return updater

    monkeypatch.setattr("treadle._state.repeat.ROOM", 1000)
    again = plugin(transform_gradients=lambda trainer: trainer.updater.recompute_gradients())
    with pytest.warns(treadle.TreadleWarning, match="changed modules/main/level again"):
        trained(make, again, budget="1 iteration")


def test_an_overflow_in_the_second_pass_skips_the_update_and_lowers_the_scale():
    def overflow(trainer):
        here = arrays.copy(trainer.updater.parameters()["main/norm/weight"])
        trainer.updater.set_parameters({"main/norm/weight": here * 1e6})
        trainer.updater.recompute_gradients()
        trainer.updater.set_parameters({"main/norm/weight": here})
        passes.append(all(g.isfinite().all() for g in trainer.updater.gradients().values()))

    passes = []
    updater = trained(in_half_precision, plugin(transform_gradients=overflow))
    assert passes and all(passes) and not updater.optimizer.state
    assert updater.state_dict()["optimizers"]["main"]["scaler"]["scale"] == 2**16 / 2**12


def test_a_step_that_cannot_be_repeated_says_why():
    class Computed(treadle_torch.TorchUpdater):
        def update(self, batch):
            self.step("main", model(*self.to_device(batch)))

    def again(trainer):
        trainer.updater.recompute_gradients()

    model = TorchNet()
    optimizers = {"main": torch.optim.SGD(model.parameters(), 0.1)}
    with pytest.raises(ConfigError, match="as a function of the batch"):
        trained(lambda: Computed({"main": model}, optimizers), plugin(transform_gradients=again))
    with pytest.raises(treadle.TreadleError, match="called in transform_gradients"):
        trained(on_numpy, plugin(before_update=again))


@pytest.mark.parametrize("make", [on_numpy, on_torch, on_jax])
def test_under_adamw_only_what_is_frozen_stands_still_and_a_checkpoint_keeps_it_so(make):
    def freeze(trainer):
        if trainer.iteration == 3:
            trainer.updater.freeze("main/a")

    def plugins():
        return plugin(after_step=freeze), Checkpoint("1 iteration", frozen=False)

    then = state_of(trained(make, *plugins(), budget="3 iterations"))
    resumed, whole = (state_of(trained(make, *plugins(), out=out)) for out in ("result", "whole"))
    assert_equal(resumed, whole)
    weights = [path for path in whole if "weight" in path and "hyperparams" not in path]
    still = [path for path in weights if np.array_equal(whole[path], then[path])]
    frozen = [path for path in weights if "/a/weight" in path.replace(".", "/")]
    assert len(frozen) >= 3 and set(frozen) <= set(still)  # with Adam's two averages
    assert not [path for path in still if path not in frozen and path.startswith("optimizers")]


def test_jax_compiles_once_for_each_set_of_frozen_parameters(caplog):
    def alternate(trainer):
        updater = trainer.updater
        (updater.freeze if trainer.iteration % 2 else updater.unfreeze)("main/a")

    with jax.log_compiles():
        trained(on_jax, plugin(before_step=alternate))
    assert sum("Compiling jit(_step)" in line for line in caplog.messages) == 2


def test_a_parameter_that_no_optimizer_has_cannot_be_unfrozen():
    model = TorchNet()
    model.a.requires_grad_(False)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
    with pytest.raises(ConfigError, match="main/a/weight cannot be unfrozen"):
        treadle_torch.StandardUpdater(model, optimizer).unfreeze("*")
