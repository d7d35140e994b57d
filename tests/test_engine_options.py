"""The three engines take the same options, and keep generators where checkpoints expect them."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import optax
import pytest
import torch

import treadle
import treadle_jax
import treadle_numpy as tn
import treadle_torch
from treadle import ConfigError, StepOptions
from treadle_numpy.rules import Restrict, Scale, StepRule

GRADIENT = np.array([3, 4], np.float32)


class NumpyDot(tn.Module):
    def __init__(self):
        self.w = tn.Parameter(np.zeros(2, np.float32))

    def forward(self, x):
        return (self.w * x).sum()


class TorchDot(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(2))

    def forward(self, x):
        return (self.w * x).sum()


def on_numpy(**options):
    return tn.StandardUpdater(NumpyDot(), tn.SGD(1.0), **options)


def on_torch(**options):
    model = TorchDot()
    return treadle_torch.StandardUpdater(model, torch.optim.SGD(model.parameters(), 1.0), **options)


def on_jax(**options):
    def loss(params, x, key):
        return (params["w"] * x).sum()

    optimizer = optax.inject_hyperparams(optax.sgd)(1.0)
    return treadle_jax.StandardUpdater(loss, {"w": np.zeros(2, np.float32)}, optimizer, **options)


@pytest.fixture(params=[on_numpy, on_torch, on_jax])
def build(request):
    return request.param


def step_of(updater):
    updater.update(GRADIENT)
    return -treadle.arrays.to_host(updater.parameters()["main/w"])


@pytest.mark.parametrize(
    "limit",
    [
        2,
        2.5,
        np.float32(2.5),
        np.float64(2.5),
        np.int64(2),
        Fraction(5, 2),
        math.inf,
        np.half("inf"),
    ],
    ids=repr,
)
def test_clip_norm_is_any_number_above_zero(build, limit):
    expected = GRADIENT * min(1, float(limit) / 5)
    np.testing.assert_allclose(step_of(build(clip_norm=limit)), expected, rtol=1e-5)


@pytest.mark.parametrize("limit", [0, -math.inf, math.nan, np.float32(-1), "1", [1.0]], ids=repr)
def test_any_other_clip_norm_is_refused(build, limit):
    with pytest.raises(ConfigError, match="clip_norm is a number above 0"):
        build(clip_norm=limit)


@pytest.mark.parametrize("weight", [2, np.float32(2), np.array([2]), torch.tensor([2])], ids=repr)
def test_a_weight_is_a_number_or_an_array_of_one(build, weight):
    np.testing.assert_allclose(step_of(build(weight=lambda batch: weight)), GRADIENT)
    assert not step_of(build(weight=lambda batch: weight * 0)).any()


@pytest.mark.parametrize("weight", [None, -1, math.inf, math.nan, "many", GRADIENT], ids=repr)
def test_any_other_weight_is_refused(build, weight):
    with pytest.raises(ConfigError, match="must give one number"):
        step_of(build(weight=lambda batch: weight))


def test_a_hyperparameter_is_set_by_name_and_a_wrong_name_gets_a_hint(build):
    updater = build()
    updater.set_hyperparameter("lr", np.float32(0.5))
    assert updater.hyperparameters()["lr"] == 0.5
    np.testing.assert_allclose(step_of(updater), GRADIENT / 2)
    with pytest.raises(ConfigError, match="Did you mean 'lr'"):
        updater.set_hyperparameter("lrr", 0.1)


def test_an_optimizers_name_and_a_key_may_both_hold_slashes():
    by_optimizer = {"net/head": {"0/lr": 1}, "net": {}}
    assert StepOptions.hyperparameters(by_optimizer) == {"net/head/0/lr": 1}
    assert StepOptions.locate("net/head/0/lr", by_optimizer) == ("net/head", "0/lr")


def assert_restored(updater, out, generators):
    """A state that names these generators as the first release did sets them, and all are saved."""
    trainer = treadle.Trainer(updater, [GRADIENT], "1 iteration", out=out)
    trainer.run()
    state = trainer.state_dict()
    old = {
        path: np.random.default_rng(n).bit_generator.state for n, path in enumerate(generators, 1)
    }
    trainer.load_state_dict(state | {"random": old})
    assert {path: each.bit_generator.state for path, each in generators.items()} == old
    saved = [each for each in trainer.state_dict()["random"].values() if "bit_generator" in each]
    assert all(each in saved for each in old.values())


def test_a_generator_in_weight_is_found_by_its_first_path(build, tmp_path):
    generator = np.random.default_rng(0)
    updater = build(weight=lambda batch: generator.random())
    assert_restored(updater, tmp_path, {"/updater/_weight/__closure__/0/value": generator})


def test_generators_in_numpy_initialisers_and_rules_are_found_by_their_first_paths(tmp_path):
    @dataclass
    class Drawing(StepRule):
        def __post_init__(self):
            self.rng = np.random.default_rng(0)

        def __call__(self, shape, generator):
            return self.rng.random(shape)

        def transform(self, step):
            pass

    class Net(NumpyDot):
        weight_init = Drawing()

        def __init__(self):
            self.w = tn.Parameter(shape=(2,), inherit="weight")
            self.v = tn.Parameter(shape=(2,), init=own)

    own, first, second = Drawing(), Drawing(), Drawing()
    optimizer = tn.Optimizer(first, Restrict(second), Scale(0.1))
    generators = {
        "/updater/_main/w/_init/rng": Net.weight_init.rng,
        "/updater/_main/v/_init/rng": own.rng,
        "/updater/_optimizers/main/_rules/0/rng": first.rng,
        "/updater/_optimizers/main/_links/1/rule/rng": second.rng,
    }
    assert_restored(tn.StandardUpdater(Net(), optimizer), tmp_path, generators)
