"""Hand-written loops over `trainer.steps()`, on every engine, against the loops that they were."""

import contextlib
import copy

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import treadle
import treadle_jax
import treadle_numpy
from treadle import ConfigError, SerialIterator, Trainer, TreadleWarning
from treadle_checkpoint import Checkpoint
from treadle_graphdump import DumpGraph
from treadle_monitoring import NanGuard, Statistics, Timing, TrainingDataMonitoring
from treadle_torch import StandardUpdater, TorchUpdater

X = np.random.default_rng(0).normal(size=(20, 3)).astype("float32")
Y = (X.sum(1) > 0).astype("int64")


class Killed(Exception):
    pass


class Kill:
    def __init__(self, at):
        self.at = at

    @treadle.hookimpl
    def after_step(self, trainer):
        if trainer.iteration == self.at:
            raise Killed


class Halve:
    @treadle.hookimpl
    def transform_gradients(self, trainer):
        trainer.updater.set_gradients({k: g / 2 for k, g in trainer.updater.gradients().items()})

    @treadle.hookimpl
    def before_update(self, trainer):
        if trainer.iteration == 1:
            trainer.skip_update()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def batches(updater, data, plugins, **options):
    """The Treadle way, or with no plugins the plain one."""
    if plugins is None:
        return contextlib.nullcontext(batch for _ in range(2) for batch in data)
    return Trainer(updater(), data, "2 epochs", plugins=plugins, **options).steps()


def torch_loop(plugins, fused=False):
    """It accumulates over three batches, and keeps a scaler, a scheduler and an average."""
    treadle.seed(0)
    data = DataLoader(TensorDataset(torch.tensor(X), torch.tensor(Y)), 4, shuffle=True)
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, fused=fused)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.7**step)
    scaler, average, step = torch.amp.GradScaler("cpu", growth_interval=2), copy.deepcopy(model), 0
    with batches(lambda: TorchUpdater({"net": model}, {"adam": optimizer}), data, plugins) as steps:
        for x, y in steps:
            loss = nn.functional.cross_entropy(model(x), y)
            treadle.report({"loss": loss})
            scaler.scale(loss).backward()
            if (step := step + 1) % 3:
                continue
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scheduler.step()
            for mean, parameter in zip(average.parameters(), model.parameters(), strict=True):
                mean.data.lerp_(parameter.data, 0.5)
    weights = [*model.state_dict().values(), *average.parameters()]
    return [each.tolist() for each in weights], scaler.get_scale(), step


def fused_loop(plugins):
    return torch_loop(plugins, fused=True)


def numpy_loop(plugins):
    treadle.seed(0)
    model, optimizer, step = (
        treadle_numpy.Classifier(treadle_numpy.Linear(2)),
        treadle_numpy.Adam(),
        0,
    )
    data = SerialIterator((X, Y), 4, shuffle=True)
    parts = {"net": model}, {"adam": optimizer}
    with batches(lambda: treadle_numpy.NumpyUpdater(*parts), data, plugins) as steps:
        for x, y in steps:
            (loss := model(x, y)).backward()
            treadle.report({"loss": loss})
            if (step := step + 1) % 3 == 0:
                optimizer.update(model)
                model.clear_gradients()
    return [each.data.tolist() for each in model.parameters().values()]


ADAM = optax.adam(0.1)


@eqx.filter_jit
def train_step(model, state, x, key):
    noisy = x + jax.random.normal(key, x.shape)
    loss, gradients = eqx.filter_value_and_grad(lambda m: jax.vmap(m)(noisy).var())(model)
    updates, state = ADAM.update(gradients, state)
    return eqx.apply_updates(model, updates), state, loss


def jax_loop(plugins):
    treadle.seed(0)
    model, key = eqx.nn.MLP(3, 1, 4, 1, key=jax.random.key(0)), jax.random.key(1)
    state = ADAM.init(eqx.filter(model, eqx.is_array))
    with batches(treadle.Updater, SerialIterator(X, 4, shuffle=True), plugins) as steps:
        for x in steps:
            key, now = jax.random.split(key)
            model, state, loss = train_step(model, state, x, now)
            treadle.report({"loss": loss})
    return [each.tolist() for each in jax.tree.leaves(eqx.filter(model, eqx.is_array))]


@pytest.mark.parametrize("loop", [torch_loop, fused_loop, numpy_loop, jax_loop])
def test_a_watched_and_killed_loop_ends_with_the_plain_loops_weights(loop, caplog):
    def plugins(at):
        watching = [TrainingDataMonitoring(trigger="1 iteration"), Timing()]
        if loop is not jax_loop:
            watching += [Statistics(trigger="1 iteration"), NanGuard(), DumpGraph("main/loss")]
        return [*watching, Checkpoint("1 iteration"), Kill(at)]

    for at in (5, 6, 9):
        with pytest.raises(Killed):
            loop(plugins(at))
    assert loop(plugins(None)) == loop(None) == loop(plugins(None))
    assert [row["iteration"] for row in treadle.read_log("result")] == list(range(1, 11))
    assert "not exact" not in caplog.text


def line(make=torch.optim.SGD, **options):
    torch.manual_seed(0)
    model = nn.Linear(3, 1)
    return model, make(model.parameters(), lr=0.1, **options)


DATA = [(torch.tensor(X), torch.ones(20, 1))] * 3


@pytest.mark.parametrize("how", ["plain", "closure", "fused", "backward", "step", "update"])
def test_every_way_to_step_gets_the_gradient_hooks_clipping_and_the_scheduler(how):
    def build():
        model, optimizer = line(momentum=0.9, fused=how == "fused")
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        options = {"clip_norm": 0.5, "scheduler": scheduler, "scheduler_step": "iteration"}
        updater = StandardUpdater(model, optimizer, nn.MSELoss(), **options)
        return model, optimizer, Trainer(updater, DATA, "1 epoch", plugins=[Halve()])

    expected, _, ran = build()
    ran.run()
    model, optimizer, trainer = build()
    scaler = torch.amp.GradScaler("cpu", enabled=how == "fused")

    def closure():
        optimizer.zero_grad()
        scaler.scale(loss := nn.functional.mse_loss(model(x), y)).backward()
        return loss

    with trainer.steps() as steps:
        for x, y in steps:
            if how == "closure":
                assert optimizer.step(closure) > 0
            elif how == "update":
                trainer.updater.update((x, y))
            elif how == "step":
                trainer.updater.step("main", nn.functional.mse_loss(model(x), y))
            else:
                loss = nn.functional.mse_loss(model(x), y)
                trainer.updater.backward("main", loss) if how == "backward" else closure()
                scaler.step(optimizer)
                scaler.update()
    assert torch.equal(model.weight, expected.weight) and optimizer.param_groups[0]["lr"] == 0.025


@pytest.mark.parametrize(("place", "saved"), [("top", 1), ("middle", None), ("end", 2)])
def test_a_break_saves_only_whole_iterations(place, saved, tmp_path):
    def loop(place):
        model, optimizer = line(torch.optim.LBFGS, max_iter=2)
        updater = TorchUpdater({"net": model}, {"lbfgs": optimizer})
        trainer = Trainer(updater, DATA, "1 epoch", plugins=[Checkpoint()])

        def closure():
            optimizer.zero_grad()
            (loss := nn.functional.mse_loss(model(x), y)).backward()
            return loss

        with trainer.steps(restart=place is None) as steps:
            for x, y in steps:  # noqa: B007
                here = trainer.iteration == 1 and place
                if here == "top" or (closure() and here == "middle"):
                    break
                optimizer.step(closure)
                if here == "end":
                    break
        return model.weight.tolist()

    loop(place)
    files = [int(file.stem[-8:]) for file in tmp_path.glob("result/checkpoints/*")]
    assert files == [saved] * bool(saved)
    assert loop("nowhere") == loop(None)


def test_a_scheduler_that_is_stepped_twice_or_made_too_late_is_pointed_out():
    def loop(late, plugins):
        model, optimizer = line()
        given = {} if late else {"adam": torch.optim.lr_scheduler.StepLR(optimizer, 1)}
        parts = {"net": model}, {"adam": optimizer}
        updater = TorchUpdater(*parts, schedulers=given, scheduler_step="iteration")
        with Trainer(updater, DATA, "1 epoch", plugins=plugins).steps() as steps:
            make = torch.optim.lr_scheduler.LambdaLR
            scheduler = make(optimizer, lambda step: 0.5**step) if late else given["adam"]
            for x, _ in steps:
                model(x).sum().backward()
                optimizer.step()
                scheduler.step()

    with pytest.raises(ConfigError, match="and so does your loop"):
        loop(False, [])
    with pytest.raises(Killed):
        loop(True, [Checkpoint("1 iteration"), Kill(3)])
    with pytest.warns(TreadleWarning, match="not exact.*Move it above the block"):
        loop(True, [Checkpoint()])


def test_on_jax_the_updaters_step_serves_plugins_that_need_gradients():
    def loss(params, batch, key):
        return params["w"] * batch

    updater = treadle_jax.JaxUpdater({"w": 0.0}, {"w": optax.sgd(1.0)})
    trainer = Trainer(updater, [2.0, 4.0, 8.0, 16.0], plugins=[Halve()])
    with trainer.steps() as steps:
        for batch in steps:
            if batch == 16:
                break
            updater.step("w", loss, batch)
    assert (updater.params["w"], trainer.iteration) == (-5, 3)


def test_sparse_gradients_are_clipped_as_dense_ones_are():
    def train(sparse):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(5, 3, sparse=sparse), nn.Linear(3, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        updater = StandardUpdater(model, optimizer, nn.MSELoss(), clip_norm=0.1, accumulate=2)
        data = [(torch.tensor([0, 1, 1]), torch.ones(3, 1))] * 6
        Trainer(
            updater,
            data,
            "1 epoch",
            plugins=[Statistics(trigger="1 iteration"), NanGuard(), Halve()],
        ).run()
        return model[0].weight

    torch.testing.assert_close(train(True), train(False))


def test_lookahead_trains_as_optax_does_and_says_what_it_needs():
    def loss(params, batch, key):
        return (params.fast["w"] - batch) ** 2

    optimizer = optax.lookahead(optax.sgd(0.1), 2, 0.5)
    params = optax.LookaheadParams.init_synced({"w": np.float32(1)})
    updater, state = treadle_jax.StandardUpdater(loss, params, optimizer), optimizer.init(params)
    Trainer(updater, [3.0], "3 epochs").run()
    for _ in range(3):
        updates, state = optimizer.update(jax.grad(loss)(params, 3.0, 0).fast, state, params)
        params = optax.apply_updates(params, updates)
    np.testing.assert_allclose(jax.tree.leaves(updater.params), jax.tree.leaves(params), 1e-6)
    with pytest.raises(ConfigError, match=r"needs optax\.LookaheadParams"):
        treadle_jax.StandardUpdater(loss, {"w": 1.0}, optimizer)
