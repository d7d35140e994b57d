"""The PyTorch engine with the real plugins."""

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import treadle
from treadle_checkpoint import Checkpoint
from treadle_graphdump import DumpGraph
from treadle_monitoring import Evaluator, Probe, Statistics, TrainingDataMonitoring
from treadle_torch import StandardUpdater


def parts():
    torch.manual_seed(0)
    dataset = TensorDataset(torch.randn(23, 1, 4, 4), torch.arange(23) % 3)
    model = nn.Sequential(
        nn.Conv2d(1, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Dropout(),
        nn.Flatten(),
        nn.Linear(16, 3),
    )
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2])
    return model, optimizer, scheduler, DataLoader(dataset, 4, shuffle=True)


def by_hand():
    model, optimizer, scheduler, loader = parts()
    for _ in range(3):
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        scheduler.step()
    return model.state_dict()


def by_treadle(out, budget, wrap=lambda model: model):
    model, optimizer, scheduler, loader = parts()
    updater = StandardUpdater(
        wrap(model), optimizer, F.cross_entropy, scheduler=scheduler, scheduler_step="epoch"
    )
    plugins = [
        Checkpoint("5 iterations", save_separately=["model"]),
        DumpGraph("main/loss"),
        TrainingDataMonitoring(trigger="4 iterations"),
        Evaluator("4 iterations"),
        Statistics(trigger="3 iterations"),
        Probe(trigger="2 iterations"),
    ]
    validation = {"validation": DataLoader(loader.dataset, 8, shuffle=True)}
    treadle.Trainer(updater, loader, budget, out=out, eval_data=validation, plugins=plugins).run()
    return model.state_dict()


@pytest.mark.parametrize("stops", [[], [6], [1, 8, 12]])
def test_watched_stopped_and_resumed_it_is_the_hand_written_loop_bit_for_bit(stops, tmp_path):
    for stop in stops:
        by_treadle(tmp_path, (stop, "iteration"))
    torch.testing.assert_close(by_treadle(tmp_path, "3 epochs"), by_hand(), rtol=0, atol=0)
    assert "Conv2d" in (tmp_path / "cg.dot").read_text()


def test_a_compiled_models_files_load_into_the_plain_one(tmp_path):
    trained = by_treadle(tmp_path, "2 iterations", lambda m: torch.compile(m, backend="aot_eager"))
    assert "opaque" in (tmp_path / "cg.dot").read_text()
    model = parts()[0]
    model.load_state_dict(safetensors.torch.load_file(max(tmp_path.rglob("*model*.safetensors"))))
    torch.testing.assert_close(model.state_dict(), trained, rtol=0, atol=0)
    torch.testing.assert_close(by_treadle(tmp_path, "3 epochs"), by_hand(), rtol=0, atol=1e-3)
