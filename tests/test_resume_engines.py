"""Checkpoints with each engine's own state, beside the monitoring plugins."""

import itertools
import random
import subprocess
import sys
from collections import namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import resume_experiments
import torch
from resume_experiments import configure, examples, rows, weights
from safetensors.torch import load_file, save_file
from torch import nn

import treadle
import treadle_torch
from treadle import ConfigError, FinishAfter, SerialIterator, Trainer
from treadle_checkpoint import Checkpoint
from treadle_monitoring import Evaluator, TrainingDataMonitoring

each_engine = pytest.mark.parametrize("engine", ["numpy", "torch", "jax"])


def load(folder, engine, out, *changes):
    alone = ["experiment.workers=0"] * (engine == "torch")
    return treadle.load_config(configure(folder, engine), [*alone, *changes], out=folder / out)


def run(*args):
    trainer = load(*args)
    trainer.run()
    return trainer


@each_engine
def test_a_resume_from_any_kind_of_step_is_exact(tmp_path, engine):
    parts = load(tmp_path, engine, "unwatched")
    unwatched = Trainer(parts.updater, parts.data, "4 epochs", out=tmp_path / "unwatched")
    unwatched.run()
    reference = run(tmp_path, engine, "reference")
    assert weights(reference) == weights(unwatched)
    for step in (6, 9, 24) if engine == "jax" else range(1, 25):
        trainer = run(
            tmp_path, engine, "run", f'plugins.finish-after.trigger={{at="{step} iterations"}}'
        )
        assert trainer.iteration == step
    assert (weights(trainer), rows(trainer.out)) == (weights(reference), rows(reference.out))


class Crash(Exception):
    pass


def crash_at(iteration):
    def trigger(trainer):
        if trainer.iteration == iteration:
            raise Crash

    return FinishAfter(trigger)


def test_a_window_that_spans_the_checkpoint_and_half_a_line_are_both_mended(tmp_path):
    changes = ["plugins.checkpoint.trigger=10 iterations", "plugins.best.trigger=[]"]
    reference = run(tmp_path, "numpy", "reference", *changes)
    killed = load(tmp_path, "numpy", "run", *changes)
    killed.extend(crash_at(17))
    with pytest.raises(Crash):
        killed.run()
    with killed.log.path.open("a") as log:
        log.write('{"iteration": 18, "epo')
    assert rows(run(tmp_path, "numpy", "run", *changes).out) == rows(reference.out)


@each_engine
def test_a_changed_model_is_an_error_with_the_path_and_both_shapes(tmp_path, engine):
    run(tmp_path, engine, "run", "budget=4 iterations")
    changes = ["experiment.hidden=7", 'plugins.checkpoint.allow_changes=["hidden"]']
    with pytest.raises(
        ConfigError, match=r"does not fit.*(weight|w1|mean).*8.*7|does not fit.*7.*8"
    ):
        run(tmp_path, engine, "run", *changes)


@each_engine
def test_init_from_takes_a_checkpoint_or_plain_weights(tmp_path, engine):
    old = run(tmp_path, engine, "old", "budget=4 iterations")
    for ending in (".safetensors", ".model.safetensors"):
        file = old.out / "checkpoints" / f"checkpoint-00000004{ending}"
        trainer = load(
            tmp_path, engine, ending[1:], f"plugins.checkpoint.init_from={file}", "seed=1"
        )
        trainer.extend(StopAtOnce())
        trainer.run()
        assert (trainer.iteration, weights(trainer)) == (0, weights(old))


class StopAtOnce:
    @treadle.hookimpl
    def before_training(self, trainer):
        trainer.request_stop("only the start matters")


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_the_best_checkpoint_gives_its_recorded_score_in_any_order(tmp_path, order):
    key = "validation/main/loss"

    def build(*plugins):
        treadle.seed(0)
        trainer = resume_experiments.numpy_run()
        trainer.budget, trainer.out = "10 epochs", tmp_path
        for name, plugin in plugins:
            trainer.extend(plugin, name)
        return trainer

    plugins = [
        ("evaluate", Evaluator("10 iterations")),
        ("best", Checkpoint({"max": key}, keep=1)),  # the worst, which is not the last
        ("checkpoint", Checkpoint("10 iterations")),
    ]
    build(*(plugins[place] for place in order)).run()
    (file,) = (tmp_path / "checkpoints").glob("best-*")
    again = build(("evaluate", Evaluator()), ("checkpoint", Checkpoint()))
    with again.prepared():
        again.hook.evaluate_load(trainer=again, path=file)
        score = again.plugins["evaluate"].evaluate(again)[key]
    assert score == max(row[key] for row in rows(tmp_path))
    assert again.iteration < 60


class Rates(list):
    @treadle.hookimpl
    def before_update(self, trainer):
        self.append(trainer.updater.hyperparameters()["lr"])


@pytest.mark.parametrize("checkpoint_first", [True, False])
def test_the_rate_drops_at_the_same_step_after_a_resume(tmp_path, checkpoint_first):
    def rates(out, epochs):
        model, seen = nn.Linear(5, 3), Rates()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        updater = treadle_torch.StandardUpdater(
            model,
            optimizer,
            nn.CrossEntropyLoss(),
            scheduler=torch.optim.lr_scheduler.MultiStepLR(optimizer, [3]),
            scheduler_step="epoch",
        )
        plugins = [seen, TrainingDataMonitoring(), Checkpoint()][:: 1 - 2 * checkpoint_first]
        data = SerialIterator(examples(8), 4)
        Trainer(updater, data, (epochs, "epoch"), out=tmp_path / out, plugins=plugins).run()
        return list(seen)

    reference = rates("reference", 5)
    assert reference == pytest.approx([0.1] * 6 + [0.01] * 4)
    assert rates("run", 3) + rates("run", 5) == reference


def torch_trainer(model, out, steps, saver, **options):
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(trainable, 0.01)
    updater = treadle_torch.StandardUpdater(model, optimizer, nn.CrossEntropyLoss(), **options)
    data = SerialIterator(examples(12), 4, shuffle=True)
    trainer = Trainer(updater, data, (steps, "iteration"), out=out, plugins=[saver])
    trainer.run()
    return trainer


def tied():
    model = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Linear(5, 5))
    model[2].weight = model[0].weight
    model.register_buffer("half_width", torch.randn(3, 4).to(torch.bfloat16).T)
    model.register_buffer("mask", torch.rand(2) > 0.5)
    return model


def test_plain_weights_load_without_treadle_tied_ones_too(tmp_path):
    model, fresh = tied(), tied()
    torch_trainer(model, tmp_path, 4, Checkpoint(save_separately=["model"]))
    fresh.load_state_dict(load_file(tmp_path / "checkpoints/checkpoint-00000004.model.safetensors"))
    torch.testing.assert_close(fresh.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_init_from_takes_weights_that_pytorch_saved(tmp_path):
    saved = {key: value.clone().contiguous() for key, value in tied().state_dict().items()}
    save_file(saved, tmp_path / "weights.safetensors")
    model = tied()
    torch_trainer(model, tmp_path, 1, Checkpoint(init_from=tmp_path / "weights.safetensors"))
    assert torch.equal(model.half_width, saved["half_width"])


def test_the_loss_scaler_resumes(tmp_path):
    def train(out, steps):
        treadle.seed(0)
        return torch_trainer(nn.Linear(5, 3), tmp_path / out, steps, Checkpoint(), precision="fp16")

    train("run", 3)
    states = [train(out, 7).updater.state_dict() for out in ("run", "reference")]
    assert "scale" in repr(states[0])
    assert repr(states[0]) == repr(states[1])


def test_fine_tuning_stores_little_and_resumes_exactly(tmp_path):
    def train(out, steps, seed=0, **options):
        treadle.seed(seed)
        base = nn.Sequential(nn.Linear(5, 400), nn.Linear(400, 400)).requires_grad_(False)
        model = nn.Sequential(base, nn.Dropout(0.2), nn.Linear(400, 3))
        return torch_trainer(model, tmp_path / out, steps, Checkpoint(keep=1, **options))

    train("run", 2, frozen=False)
    assert weights(train("run", 5, frozen=False)) == weights(train("reference", 5))
    small, whole = (next(tmp_path.glob(f"{out}/checkpoints/*")) for out in ("run", "reference"))
    assert small.stat().st_size < whole.stat().st_size / 10
    with pytest.raises(ConfigError, match=r"0\.0\.weight was \w+ and is now"):
        train("run", 6, seed=1, frozen=False)


Moments = namedtuple("Moments", "mean count")


class Holder:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return self.value

    def load_state_dict(self, state):
        self.value = state


def test_random_states_keys_and_bfloat16_come_back_and_need_no_framework_to_inspect(tmp_path):
    state = {
        1: random.Random(1).getstate(),
        2: np.random.RandomState(2).get_state(),
        3: np.random.default_rng(3).bit_generator.state,
        "torch": Moments(torch.get_rng_state(), torch.randn(2, 3).to(torch.bfloat16)),
        "jax": (jax.random.key(7), jnp.arange(3, dtype=jnp.bfloat16), jnp.int32(4)),
        "host": np.arange(3).astype(jnp.bfloat16),
    }
    for holder in (Holder(state), Holder()):
        trainer = load(tmp_path, "numpy", "run", "budget=4 iterations")
        trainer.extend(holder)
        trainer.run()
    back = holder.value
    assert (back[1], back[3], type(back["torch"])) == (state[1], state[3], Moments)
    np.testing.assert_equal(back[2], state[2])
    torch.testing.assert_close(back["torch"], state["torch"], rtol=0, atol=0)
    for mine, saved in zip(
        [*back["jax"], back["host"]], [*state["jax"], state["host"]], strict=True
    ):
        assert (type(mine), mine.dtype) == (type(saved), saved.dtype) and (mine == saved).all()

    script = (
        "import runpy, sys; sys.modules.update(torch=None, jax=None, ml_dtypes=None);"
        "runpy.run_module('treadle', run_name='__main__')"
    )
    command = [sys.executable, "-c", script, "inspect", trainer.out]
    shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert all(part in shown for part in ("bfloat16", f"jax {jax.__version__}", "is valid"))
