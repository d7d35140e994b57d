"""The monitoring plugins on each real engine."""

import gc
import itertools
import json
import random
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import treadle
import treadle_jax
import treadle_monitoring as watch
import treadle_numpy as tn
import treadle_torch
from treadle import SerialIterator, Trainer, arrays
from treadle_checkpoint import Checkpoint
from treadle_graphdump import DumpGraph
from treadle_monitoring._commands import evaluate

ENGINES = ["numpy", "torch", "jax"]


def examples(count=24):
    x = np.random.default_rng(count).normal(size=(count, 3)).astype(np.float32)
    return x, (x.sum(1) > 0).astype(np.int64)


class Marked(tn.Module):
    def forward(self, x):
        return treadle.tag(tn.functions.relu(x), "hidden")


class TorchMarked(torch.nn.Module):
    def forward(self, x):
        return treadle.tag(x.relu_(), "hidden")


def jax_loss(params, state, batch, key):
    x, y = batch
    h = x @ params["first"]["weight"]
    mean, variance = state["mean"], state["variance"]
    if treadle.config.train:
        mean, variance = h.mean(0), h.var(0)
        state = jax.tree.map(
            lambda a, b: 0.9 * a + 0.1 * b, state, {"mean": mean, "variance": variance}
        )
    h = treadle.tag(jax.nn.relu((h - mean) / jnp.sqrt(variance + 1e-5)), "hidden")
    if treadle.config.train:
        h = h * jax.random.bernoulli(key, 0.75, h.shape) / 0.75
    scores = h @ params["last"]["weight"]
    return optax.softmax_cross_entropy_with_integer_labels(scores, y).mean(), state


def updater_for(engine, **options):
    """A network with batch norm and dropout."""
    if engine == "numpy":
        layers = tn.Linear(8), tn.BatchNorm(), Marked(), tn.Dropout(0.25), tn.Linear(2)
        return tn.StandardUpdater(tn.Classifier(tn.Sequential(*layers)), tn.SGD(lr=0.1), **options)
    if engine == "torch":
        nn = torch.nn
        layers = (
            nn.Linear(3, 8),
            nn.BatchNorm1d(8),
            TorchMarked(),
            nn.Dropout(0.25),
            nn.Linear(8, 2),
        )
        model = nn.Sequential(*layers)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        return treadle_torch.StandardUpdater(model, optimizer, nn.CrossEntropyLoss(), **options)
    shapes = {"first": (3, 8), "last": (8, 2)}
    params = {
        name: {"weight": jnp.array(np.random.randn(*s), "float32")} for name, s in shapes.items()
    }
    state = {"mean": jnp.zeros(8), "variance": jnp.ones(8)}
    optimizer = optax.inject_hyperparams(optax.sgd)(learning_rate=0.1)
    return treadle_jax.StandardUpdater(jax_loss, params, optimizer, state=state, **options)


def loader(engine, data):
    if engine == "torch":
        return DataLoader(TensorDataset(*map(torch.from_numpy, data)), 4, shuffle=True)
    return SerialIterator(data, 4, shuffle=True)


def train(engine, out, *plugins, data=None, budget="2 epochs", **options):
    treadle.seed(0)
    trainer = Trainer(
        updater_for(engine, **options),
        data or loader(engine, examples()),
        budget,
        out=out,
        eval_data={"validation": loader(engine, examples(8))},
        plugins=plugins,
    )
    trainer.run()
    return trainer


def weights(trainer):
    model = trainer.updater.state_dict()["model"]
    return {name: arrays.to_host(value).copy() for name, value in model.items()}


def untimed(trainer):
    timed = ("elapsed", "time/")
    return [{k: v for k, v in row.items() if not k.startswith(timed)} for row in trainer.log]


def assert_same(engine, found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        if engine == "jax":  # reading gradients changes the compiled program
            np.testing.assert_allclose(found[name], value, 1e-4, 1e-5, err_msg=name)
        else:
            assert found[name].tobytes() == value.tobytes(), name


def every_plugin():
    return [
        watch.TrainingDataMonitoring(trigger="4 iterations"),
        watch.Evaluator("5 iterations", at_start=True),
        watch.Probe(trigger="3 iterations"),
        watch.Statistics("2 iterations"),
        watch.NanGuard(skip=True),
        watch.Timing(),
        watch.Print(),
        watch.Progress(trigger="1 iteration"),
        watch.Plot("*/loss", out_name="curves.svg"),
        watch.TensorBoard("*/loss"),
        DumpGraph("main/loss"),
        Checkpoint("7 iterations"),
    ]


@pytest.mark.parametrize("engine", ENGINES)
def test_observing_changes_nothing_in_any_order(tmp_path, engine):
    reference = weights(train(engine, tmp_path / "none"))
    logs = []
    for seed in range(2 if engine == "jax" else 3):
        plugins = every_plugin()
        random.Random(seed).shuffle(plugins)
        trainer = train(engine, tmp_path / str(seed), *plugins)
        assert_same(engine, weights(trainer), reference)
        logs.append(untimed(trainer))
    assert all(log == logs[0] for log in logs)
    assert {"total_step_norm", "lr", "validation/main/loss"} <= trainer.log.last.keys()


@pytest.mark.parametrize("engine", ENGINES[:2])
def test_each_plugin_alone_changes_nothing(tmp_path, engine):
    reference = weights(train(engine, tmp_path / "none"))
    for number, plugin in enumerate(every_plugin()[:8]):
        assert_same(engine, weights(train(engine, tmp_path / str(number), plugin)), reference)


def test_on_jax_monitor_and_evaluate_change_no_bit(tmp_path):
    watched = train("jax", tmp_path / "watched", *every_plugin()[:2])
    np.testing.assert_equal(weights(watched), weights(train("jax", tmp_path / "none")))


@pytest.mark.parametrize("engine", ENGINES)
def test_a_resume_with_every_plugin_gives_the_same_log(tmp_path, engine):
    reference = train(engine, tmp_path / "whole", *every_plugin())
    stop = treadle.FinishAfter({"at": "7 iterations"})
    assert train(engine, tmp_path / "cut", *every_plugin(), stop).iteration == 7
    resumed = train(engine, tmp_path / "cut", *every_plugin())
    assert untimed(resumed) == untimed(reference)
    np.testing.assert_equal(weights(resumed), weights(reference))


@pytest.mark.parametrize("engine", ENGINES)
def test_probe_and_statistics_agree_with_the_weights(tmp_path, engine):
    probe = watch.Probe(trigger="1 iteration", roles=["tagged", "weight"])
    plugins = probe, watch.Statistics("1 iteration")
    trainer = train(engine, tmp_path, *plugins, budget="1 iteration", accumulate=2, clip_norm=0.01)
    row = trainer.log[1]
    (hidden,) = [key.removesuffix("min") for key in row if key.endswith("hidden/min")]
    assert row[f"{hidden}min"] == 0 and 0.2 < row[f"{hidden}zeros"] < 0.8
    for name, value in trainer.updater.parameters().items():
        if name.endswith("weight"):
            assert row[f"probe/{name}/std"] == pytest.approx(arrays.to_host(value).std(), abs=1e-6)
    assert row["total_gradient_norm"] > 0.1
    assert row["total_step_norm"] == pytest.approx(0.1 * 0.01, rel=1e-2)
    assert (row["lr"], row["batch/0/shape"]) == (pytest.approx(0.1), [8, 3])


@pytest.mark.parametrize("engine", ENGINES[:2])
def test_a_probe_sees_an_output_before_it_is_changed_in_place(tmp_path, engine):
    probe = watch.Probe(modules=["BatchNorm", torch.nn.BatchNorm1d], roles="output")
    row = train(engine, tmp_path, probe, budget="1 epoch").log.last
    assert [value < 0 for key, value in row.items() if key.endswith("/1/output/min")] == [True]


def batches_with_a_nan():
    batches = [(x.copy(), y) for x, y in SerialIterator(examples(32), 4)]
    batches[6][0][1, 2] = np.nan
    return batches


@pytest.mark.parametrize("engine", ENGINES)
def test_a_nan_in_batch_7_is_named_and_is_in_no_checkpoint(tmp_path, engine):
    plugins = Checkpoint("1 iteration", keep=1), watch.NanGuard()
    with pytest.raises(watch.NotFiniteError, match=r"iteration 7: main/loss is nan.*field '0'"):
        train(engine, tmp_path, *plugins, data=batches_with_a_nan())
    saved = train(engine, tmp_path, Checkpoint(), data=batches_with_a_nan(), budget="1 iteration")
    assert saved.iteration == 6
    assert all(np.isfinite(value).all() for value in weights(saved).values())


@pytest.mark.parametrize("engine", ENGINES)
def test_the_guard_names_the_layer_that_makes_the_nan(tmp_path, engine):
    """Only in training mode, in which the inputs are centred, is any of them negative."""

    class NumpyLog(tn.Module):
        def forward(self, x):
            with np.errstate(invalid="ignore"):
                return tn.functions.log(x)

    class TorchLog(torch.nn.Module):
        def forward(self, x):
            return x.log()

    def loss(params, batch, key):
        with jax.named_scope("0"):
            x = (batch[0] - batch[0].mean(0) * treadle.config.train) @ params["w"]
        with jax.named_scope("1"):
            x = jnp.log(x)
        return x.mean()

    if engine == "numpy":
        model = tn.Classifier(tn.Sequential(tn.BatchNorm(3), NumpyLog(), tn.Linear(2)))
        updater = tn.StandardUpdater(model, tn.SGD())
    elif engine == "torch":
        model = torch.nn.Sequential(torch.nn.BatchNorm1d(3), TorchLog(), torch.nn.Linear(3, 2))
        optimizer = torch.optim.SGD(model.parameters())
        updater = treadle_torch.StandardUpdater(model, optimizer, torch.nn.CrossEntropyLoss())
    else:
        updater = treadle_jax.StandardUpdater(loss, {"w": jnp.eye(3)}, optax.sgd(0.1))
    x, y = examples()
    trainer = Trainer(updater, [(x + 9, y)], "1 epoch", out=tmp_path, plugins=[watch.NanGuard()])
    with pytest.raises(watch.NotFiniteError, match=r"is of main(/predictor)?/1( \(\w+Log\))?\.\n"):
        trainer.run()


@pytest.mark.parametrize("engine", ENGINES)
def test_a_skipped_step_leaves_weights_and_running_statistics(tmp_path, engine):
    found = []
    for budget in ("6 iterations", "7 iterations"):
        guard = watch.NanGuard(skip=True)
        trainer = train(engine, tmp_path, guard, data=batches_with_a_nan(), budget=budget)
        found.append(weights(trainer))
    assert trainer.log.last == {"nan-guard/skipped": 1}
    np.testing.assert_equal(*found)


def test_a_first_step_that_spoils_lazy_buffers_is_not_skipped_silently(tmp_path):
    with pytest.raises(watch.NotFiniteError, match="iteration 1 cannot be skipped"):
        train("numpy", tmp_path, watch.NanGuard(skip=True), data=batches_with_a_nan()[6:])


def test_the_host_reads_a_tensor_only_when_a_row_is_written(tmp_path):
    reads = set()
    reading = {"item", "numpy", "tolist", "cpu", "__float__", "__bool__", "__array__", "__format__"}

    class Counted(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function.__name__ in reading:
                reads.add(trainer.iteration)
            return super().__torch_function__(function, types, args, kwargs)

    class Reporting(treadle.Updater):
        def update(self, batch):
            value, weight = (torch.tensor(x).as_subclass(Counted) for x in (float(batch), 2))
            treadle.report({"loss": value}, weight=weight)

    monitor = watch.TrainingDataMonitoring(trigger=["600 iterations", {"at": "50 iterations"}])
    plugins = monitor, watch.Progress(), watch.Print()
    trainer = Trainer(Reporting(), range(600), "1 epoch", out=tmp_path, plugins=plugins)
    trainer.run()
    assert reads == {50, 600}
    assert [row["main/loss"] for row in trainer.log] == [24.5, 324.5]


@pytest.mark.parametrize("keep_graph", [False, True])
@pytest.mark.parametrize("engine", ENGINES[:2])
def test_no_activation_outlives_its_step(tmp_path, engine, keep_graph):
    activations = []

    class Checking(treadle.Updater):
        def update(self, batch):
            assert all(alive() is None for alive in activations[-2:-1])
            if engine == "torch":
                held = torch.ones(3, requires_grad=True) * 2
                loss = (held * held).sum()
            else:
                hidden = tn.Parameter(np.ones(3)) * 2
                held, loss = hidden.data, (hidden * hidden).sum()
            activations.append(weakref.ref(held))
            treadle.report({"loss": loss})

    plugins = [watch.TrainingDataMonitoring(), watch.Progress()]
    trainer = Trainer(Checking(), range(1000), "1 epoch", out=tmp_path, plugins=plugins)
    gc.disable()
    try:
        with treadle.using_config("keep_graph_on_report", keep_graph):
            trainer.run()
    finally:
        gc.enable()
    assert trainer.log.last == {"main/loss": 12}


FACTORY = """
import numpy as np, treadle, treadle_numpy as tn

def build():
    x = np.random.randn(60, 3).astype("float32")
    y = np.random.randint(2, size=60)
    model = tn.Classifier(tn.Sequential(tn.Linear(8), tn.BatchNorm(), tn.Dropout(), tn.Linear(2)))
    parts = [treadle.SerialIterator((x[i::3], y[i::3]), 5, shuffle=True) for i in range(3)]
    streams = {"validation": parts[1], "test": parts[2]}
    return treadle.Trainer(tn.StandardUpdater(model, tn.Adam(lr=0.1)), parts[0], eval_data=streams)
"""
TABLES = [
    '[plugins.evaluate]\ntrigger = "10 iterations"\nstreams = "validation"',
    '[plugins.best]\nuse = "checkpoint"\ntrigger = { min = "validation/main/loss" }\nkeep = 1',
    '[plugins.monitor]\ntrigger = "10 iterations"',
]


def configure(folder, tables):
    (folder / "scored.py").write_text(FACTORY)
    head = 'seed = 0\nbudget = "60 iterations"\n[experiment]\nfactory = "scored:build"'
    (folder / "train.toml").write_text("\n".join([head, *tables]))
    return str(folder / "train.toml")


@pytest.mark.parametrize("tables", list(itertools.permutations(TABLES)), ids=range(6))
def test_the_best_checkpoint_evaluated_again_gives_its_score(tmp_path, capsys, tables):
    config = configure(tmp_path, tables)
    trainer = treadle.load_config(config)
    trainer.run()
    best, rows_since = trainer.log.best("validation/main/loss", "min")
    assert rows_since > 0

    def files():
        return {path: path.stat().st_mtime_ns for path in trainer.out.rglob("*")}

    before = files()
    (path,) = trainer.out.glob("checkpoints/best-*")
    evaluate([config, "--from", str(path), "--json"])
    scores = json.loads(capsys.readouterr().out)
    assert scores["validation/main/loss"] == best
    assert "test/main/accuracy" in scores
    assert files() == before


def test_a_misspelt_best_key_lists_the_keys_there_are(tmp_path):
    config = configure(tmp_path, [table.replace("main/loss", "main/los") for table in TABLES])
    with pytest.raises(treadle.ConfigError, match="validation/main/accuracy, validation/main/loss"):
        treadle.load_config(config).run()


@pytest.mark.parametrize(("tables", "message"), [(TABLES, "no run in"), ([], "no plugin")])
def test_evaluate_says_when_there_is_nothing_to_load(tmp_path, tables, message):
    with pytest.raises(treadle.ConfigError, match=message):
        evaluate([configure(tmp_path, tables)])
    assert not (tmp_path / "result").exists()
