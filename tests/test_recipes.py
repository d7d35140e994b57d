"""The example package's plugins, on three engines, against loops written by hand in PyTorch."""

import importlib
import sys
import tomllib
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from torch import nn

import treadle
import treadle_jax
import treadle_numpy as tn
import treadle_torch
from treadle.testing import check_plugin
from treadle_numpy import functions as F

PACKAGE = Path(__file__).parents[1] / "examples/recipes"
sys.path.insert(0, str(PACKAGE / "src"))
PROJECT = tomllib.loads((PACKAGE / "pyproject.toml").read_text())["project"]
RANDOM = np.random.default_rng(0)
DATA = [tuple(RANDOM.normal(size=(6, n)).astype("float32") for n in (3, 2)) for _ in range(3)]


def recipe(name, **options):
    module, _, cls = PROJECT["entry-points"]["treadle.plugins"][name].partition(":")
    return getattr(importlib.import_module(module), cls)(**options)


def network(noisy=False):
    torch.manual_seed(0)
    middle = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Tanh()) if noisy else nn.Tanh()
    return nn.Sequential(nn.Linear(3, 4), middle, nn.Linear(4, 2))


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.05)


def backward(model, x, y):
    model.zero_grad()
    nn.functional.mse_loss(model(x), y).backward()


def mixup(model, step, x, y):
    share, others = np.random.beta(0.5, 0.5), np.random.permutation(len(x))
    backward(model, share * x + (1 - share) * x[others], share * y + (1 - share) * y[others])


def unfreezing(model, step, x, y):
    model[2].weight.requires_grad_(step >= 2)
    model[0].requires_grad_(step >= 4)
    backward(model, x, y)


def sam(model, step, x, y):
    draws = torch.get_rng_state()
    backward(model, x, y)
    kept = {name: value.clone() for name, value in model.state_dict().items()}
    norm = torch.stack([p.grad.norm() for p in model.parameters()]).norm()
    for p in model.parameters():
        p.data += 0.3 * p.grad / norm
    torch.set_rng_state(draws)
    backward(model, x, y)
    model.load_state_dict(kept)


RECIPES = {
    "mixup": ({"alpha": 0.5}, mixup),
    "gradual-unfreezing": (
        {"groups": ["main/2/weight", "main/0"], "trigger": "2 iterations"},
        unfreezing,
    ),
    "sam": ({"rho": 0.3}, sam),
}


class Scored(tn.Sequential):
    def forward(self, x, y):
        return ((super().forward(x) - y) ** 2).mean()


def on_numpy(model):
    ours = Scored(tn.Linear(4), F.tanh, tn.Linear(2))
    ours.load_state_dict({k.replace(".", "/"): v.numpy() for k, v in model.state_dict().items()})
    return tn.StandardUpdater(ours, tn.SGD(0.1, 0.9, weight_decay=0.05))


def on_torch(model):
    return treadle_torch.StandardUpdater(model, sgd(model), nn.functional.mse_loss, device="cpu")


def on_jax(model):
    def loss(params, batch, key):
        (x, y), first, last = batch, params["0"], params["2"]
        hidden = jnp.tanh(x @ first["weight"].T + first["bias"])
        return jnp.mean((hidden @ last["weight"].T + last["bias"] - y) ** 2)

    params = {i: {k: v.numpy() for k, v in model[int(i)].state_dict().items()} for i in "02"}
    optimizer = optax.chain(optax.add_decayed_weights(0.05), optax.sgd(0.1, 0.9))
    return treadle_jax.StandardUpdater(loss, params, optimizer)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("engine", [on_numpy, on_torch, on_jax])
def test_a_recipe_trains_as_the_loop_by_hand_does(tmp_path, engine, name):
    (options, by_hand), noisy = RECIPES[name], engine is on_torch
    optimizer = sgd(model := network(noisy))
    treadle.seed(1)
    for step, batch in enumerate(DATA * 2):
        by_hand(model, step, *map(torch.tensor, batch))
        optimizer.step()

    updater = engine(network(noisy))
    treadle.seed(1)
    treadle.Trainer(
        updater, DATA, "2 epochs", out=tmp_path, plugins=[recipe(name, **options)]
    ).run()
    ours = {k.replace("/", "."): v for k, v in updater.state_dict()["model"].items()}
    for key, value in model.state_dict().items():
        np.testing.assert_allclose(ours[key], value, 1e-4, 1e-5, err_msg=key)


@pytest.mark.parametrize("engine", [None, "numpy", "torch", "jax"])
def test_the_recipes_keep_treadles_promises_together(engine):
    def unfreezing():
        return recipe("gradual-unfreezing", groups=["main/weight"], trigger="5 iterations")

    beside = [lambda: recipe("mixup"), unfreezing]
    check_plugin(lambda: recipe("sam"), beside=beside, observer=False, engine=engine)


def test_mixup_keeps_integer_labels_and_favours_their_examples():
    treadle.seed(0)
    labels, plugin = np.arange(50), recipe("mixup", alpha=1.0)
    mixed = [plugin.transform_batch((np.eye(50), labels)) for _ in range(400)]
    assert all(y is labels for _, y in mixed)
    assert np.mean([x.diagonal() for x, _ in mixed]) == pytest.approx(2 / 3, abs=0.04)
