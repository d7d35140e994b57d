"""The three promises on a real GPU, and what can go wrong only there."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest
import torch
from resume_experiments import configure, examples, rows
from torch import nn
from torch.nn import functional as F

import treadle
import treadle_monitoring as watch
from treadle import SerialIterator, Trainer
from treadle_checkpoint import Checkpoint
from treadle_graphdump import DumpGraph
from treadle_schedule import AverageWeights
from treadle_torch import StandardUpdater

pytestmark = pytest.mark.gpu
HALVES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


@pytest.fixture(autouse=True)
def deterministic_kernels(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


def need_jax_on_the_gpu():
    if jax.default_backend() != "gpu":
        pytest.skip("JAX finds no GPU")


def convolutional():
    shape = nn.Linear(5, 16), nn.Unflatten(1, (1, 4, 4))
    middle = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout()
    return nn.Sequential(*shape, *middle, nn.Flatten(), nn.Linear(16, 3))


def attending():
    encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    return nn.Sequential(
        nn.Linear(5, 64), nn.Unflatten(1, (4, 16)), encoder, nn.Flatten(), nn.Linear(64, 3)
    )


class Recurrent(nn.Module):
    """cuDNN draws the masks between its layers from a state of its own."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 3, num_layers=2, dropout=0.5, batch_first=True)

    def forward(self, x):
        return self.lstm(x[..., None])[0][:, -1]


def parts(network, **adam):
    treadle.seed(0)
    model = network().cuda()
    data = torch.utils.data.TensorDataset(*map(torch.from_numpy, examples(24)))
    loader = torch.utils.data.DataLoader(data, 4, shuffle=True, pin_memory=True)
    return model, torch.optim.AdamW(model.parameters(), 0.01, **adam), loader


def by_hand(network, precision="fp32", **adam):
    model, optimizer, loader = parts(network, **adam)
    scaler = torch.amp.GradScaler(enabled=precision == "fp16")
    for _ in range(2):
        for x, y in loader:
            optimizer.zero_grad()
            with torch.autocast("cuda", HALVES[precision], enabled=precision != "fp32"):
                loss = F.cross_entropy(model(x.cuda()), y.cuda())
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    return model.state_dict()


def watched(out, network, precision="fp32", budget="2 epochs", **adam):
    model, optimizer, loader = parts(network, **adam)
    plugins = [
        watch.TrainingDataMonitoring(trigger="4 iterations"),
        watch.Evaluator("5 iterations"),
        watch.Probe(trigger="3 iterations"),
        watch.Statistics("2 iterations"),
        watch.NanGuard(),
        watch.Timing(),
        AverageWeights(decay=0.5),
        DumpGraph("main/loss"),
        Checkpoint("7 iterations"),
    ]
    updater = StandardUpdater(model, optimizer, F.cross_entropy, precision=precision)
    streams = {"validation": SerialIterator(examples(9), 5)}
    Trainer(updater, loader, budget, out=out, eval_data=streams, plugins=plugins).run()
    return model.state_dict()


def assert_same(one, other, tolerance=0.0):
    torch.testing.assert_close(one, other, rtol=0, atol=tolerance)


@pytest.mark.parametrize("network", [convolutional, attending])
@pytest.mark.parametrize("precision", HALVES)
@pytest.mark.parametrize("adam", [{}, {"fused": True}], ids=["foreach", "fused"])
def test_watched_and_resumed_it_is_the_hand_written_loop(tmp_path, network, precision, adam):
    watched(tmp_path, network, precision, "8 iterations", **adam)
    assert_same(watched(tmp_path, network, precision, **adam), by_hand(network, precision, **adam))


def test_watching_leaves_cudnns_own_dropout_alone(tmp_path):
    assert_same(watched(tmp_path, Recurrent), by_hand(Recurrent))


def test_a_resume_says_that_cudnns_own_dropout_is_not_exact(tmp_path, caplog):
    watched(tmp_path, Recurrent, budget="8 iterations")
    assert "not exact" not in caplog.text
    assert not torch.equal(
        *(each["lstm.bias_hh_l0"] for each in (watched(tmp_path, Recurrent), by_hand(Recurrent)))
    )
    assert "not exact" in caplog.text and "main/lstm" in caplog.text


class NeverWaits:
    """From the second step to the last, waiting for the GPU is an error."""

    @treadle.hookimpl
    def after_step(self, trainer):
        torch.cuda.set_sync_debug_mode("default" if trainer.is_last else "error")

    @treadle.hookimpl
    def finalize(self):
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("data", ["arrays", "pinned"])
@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "clip_norm": 1, "precision": "bf16"}])
def test_between_rows_the_loop_never_waits_for_the_gpu(tmp_path, data, options):
    model, optimizer, loader = parts(convolutional)
    plugins = [
        watch.TrainingDataMonitoring(trigger="300 iterations"),
        AverageWeights(decay=0.5),
        Checkpoint("300 iterations"),
        NeverWaits(),
    ]
    updater = StandardUpdater(model, optimizer, F.cross_entropy, **options)
    batches = loader if data == "pinned" else SerialIterator(examples(24), 4, shuffle=True)
    trainer = Trainer(updater, batches, "300 iterations", out=tmp_path, plugins=plugins)
    trainer.run()
    assert 0 < trainer.log[300]["main/loss"] < 1


@pytest.mark.filterwarnings("ignore")  # the compiler's own
@pytest.mark.parametrize("accumulate", [1, 3])
def test_cuda_graphs_overwrite_no_report_or_gradient(tmp_path, accumulate):
    class Whole(nn.Sequential):
        def forward(self, x, y):
            treadle.report({"size": (scores := super().forward(x)).square().mean()})
            return F.cross_entropy(scores, y)

    def train(out, wrap):
        model, optimizer, loader = parts(lambda: Whole(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3)))
        updater = StandardUpdater(wrap(model), optimizer, accumulate=accumulate)
        plugins = [watch.TrainingDataMonitoring(), watch.Evaluator(), Checkpoint()]
        plugins += [DumpGraph("main/loss")] * (accumulate == 1)
        streams = {"validation": SerialIterator(examples(12), 4)}
        Trainer(updater, loader, "4 epochs", out=out, eval_data=streams, plugins=plugins).run()
        assert not any("clone" in file.read_text() for file in out.glob("*.dot"))
        return model.state_dict()

    graphed = train(
        tmp_path / "graphed", lambda model: torch.compile(model, mode="reduce-overhead")
    )
    assert_same(graphed, train(tmp_path / "eager", lambda model: model), 1e-4)
    assert rows(tmp_path / "graphed") == [
        pytest.approx(r, abs=1e-4) for r in rows(tmp_path / "eager")
    ]


@pytest.mark.parametrize("engine", ["torch", "jax"])
def test_a_run_moves_to_a_machine_without_a_gpu_and_back(tmp_path, engine):
    if engine == "jax":
        need_jax_on_the_gpu()
    config = configure(tmp_path, engine)
    auto = ["experiment.device=auto", "experiment.workers=0"] * (engine == "torch")

    def on_the_gpu(steps):
        trainer = treadle.load_config(config, [*auto, f"budget={steps} iterations"])
        trainer.run()
        return trainer

    on_the_gpu(8)
    hidden = {
        "CUDA_VISIBLE_DEVICES": "",
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": str(Path(__file__).parent),
    }
    changes = [f"--set={change}" for change in (*auto, "budget=16 iterations")]
    command = [sys.executable, "-m", "treadle", "run", config, *changes]
    done = subprocess.run(command, env=os.environ | hidden, capture_output=True, text=True)
    assert done.returncode == 0 and "checkpoint-00000008" in done.stderr, done.stderr
    trainer = on_the_gpu(24)
    assert all("cuda" in str(p.device) for p in trainer.updater.parameters().values())
    assert [row["iteration"] for row in rows(trainer.out) if "validation/main/loss" in row] == [
        4,
        8,
        12,
        16,
        20,
        24,
    ]


LARGE_JAX_RUN = """
import sys, jax, numpy as np, optax, treadle, treadle_checkpoint, treadle_jax

params = {str(i): np.ones((1024, 1024), "float32") for i in range(32)}
loss = lambda params, x, key: sum((x * w).mean() for w in params.values())
updater = treadle_jax.StandardUpdater(loss, params, optax.adam(1e-3))
plugins = [treadle_checkpoint.Checkpoint()]
treadle.Trainer(updater, [np.ones(1024, "float32")], sys.argv[1], plugins=plugins).run()
print(jax.devices("gpu")[0].memory_stats()["peak_bytes_in_use"])
"""


def test_a_jax_resume_needs_no_more_of_the_gpus_memory_than_the_run_did(tmp_path):
    need_jax_on_the_gpu()
    first, resumed = (
        int(subprocess.check_output([sys.executable, "-c", LARGE_JAX_RUN, budget], cwd=tmp_path))
        for budget in ("2 iterations", "4 iterations")
    )
    assert resumed < 1.1 * first
