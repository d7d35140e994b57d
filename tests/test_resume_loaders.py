"""PyTorch's loaders across a resume, and across a signal that kills their workers."""

import gc
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from resume_experiments import Jittered, configure, rows, weights
from torch import nn
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import treadle
from treadle import Trainer, TreadleWarning
from treadle_checkpoint import Checkpoint
from treadle_torch import StandardUpdater

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*fork.*:RuntimeWarning"),  # JAX's, after other tests
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:'set_vital' is deprecated"),  # inside torchdata
]


@pytest.fixture(autouse=True)
def impatient_loaders(monkeypatch):
    """PyTorch waits five seconds for each worker of a pass that is collected in a cycle."""
    monkeypatch.setattr("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.1)
    yield
    gc.collect()


class Augmented(Jittered):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return torch.from_numpy(x) + torch.randn(5) / 10, y


class Counted(Jittered):
    treadle_ignore = ("reads",)
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return self.x[index], self.y[index]


def train(loader, out, steps):
    treadle.seed(0)
    model = nn.Sequential(nn.Linear(5, 8), nn.Dropout(0.3), nn.Linear(8, 3))
    updater = StandardUpdater(
        model, torch.optim.SGD(model.parameters(), 0.1), nn.CrossEntropyLoss()
    )
    trainer = Trainer(updater, loader(), (steps, "iteration"), out=out, plugins=[Checkpoint()])
    trainer.run()
    return trainer


LOADERS = {
    "alone": lambda: DataLoader(Augmented(), 4, shuffle=True),
    "workers": lambda: DataLoader(Augmented(), 4, shuffle=True, num_workers=2),
    "generator": lambda: DataLoader(
        Augmented(), 4, shuffle=True, num_workers=1, generator=torch.Generator().manual_seed(1)
    ),
    "stateful": lambda: StatefulDataLoader(Augmented(), 4, shuffle=True),
    "stateful workers": lambda: StatefulDataLoader(Counted(), 4, shuffle=True, num_workers=2),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_resumes_exactly_in_and_between_epochs(tmp_path, kind):
    reference = train(LOADERS[kind], tmp_path / "reference", 16)
    for steps in (2, 6, 9, 11, 12, 16):
        trainer = train(LOADERS[kind], tmp_path / "run", steps)
    assert weights(trainer) == weights(reference)


def test_a_stateful_loader_is_sought_and_not_replayed(tmp_path, caplog):
    for steps in (9, 10):
        trainer = train(lambda: StatefulDataLoader(Counted(), 4, shuffle=True), tmp_path, steps)
    assert trainer.data.dataset.reads == 4
    assert "replaying" not in caplog.text


def test_persistent_workers_are_said_to_be_inexact(tmp_path):
    def loader():
        return DataLoader(Augmented(), 4, num_workers=1, persistent_workers=True)

    train(loader, tmp_path, 8)
    with pytest.warns(TreadleWarning, match="not exact") as said:
        train(loader, tmp_path, 9)
    assert any("persistent workers" in str(warning.message) for warning in said)


def test_a_stateful_loaders_workers_are_said_to_lose_their_random_state(tmp_path, caplog):
    for steps in (8, 9):
        train(lambda: StatefulDataLoader(Augmented(), 4, num_workers=1), tmp_path, steps)
    assert "does not save its workers' random state" in caplog.text


TERMINATED = """
import atexit, os, pathlib, signal, time
import resume_experiments, torch, treadle

armed = pathlib.Path(__file__).with_name("armed")


def terminate(where):
    if where == os.environ["DURING"]:
        try:
            armed.unlink()
        except FileNotFoundError:
            return
        os.killpg(0, signal.SIGTERM)
        time.sleep(0.3)


class Reads:
    def __init__(self, dataset, where):
        self.dataset, self.where = dataset, where

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        terminate(self.where)
        return self.dataset[index]


class Arm:
    @treadle.hookimpl
    def before_update(self, trainer):
        if trainer.iteration == 5:
            armed.touch()
            terminate("step")


def build():
    trainer = resume_experiments.torch_run()
    vars(trainer.data)["dataset"] = Reads(trainer.data.dataset, "fetch")
    held_out = Reads(list(zip(*resume_experiments.examples(9))), "evaluation")
    trainer.eval_data["validation"] = torch.utils.data.DataLoader(held_out, 5, num_workers=1)
    trainer.extend(Arm())
    if os.environ["DURING"]:
        earlier = signal.getsignal(signal.SIGTERM)
        atexit.register(lambda: print("back:", signal.getsignal(signal.SIGTERM) == earlier))
    return trainer
"""


@pytest.mark.parametrize(("during", "saved"), [("step", 6), ("fetch", 6), ("evaluation", 8)])
def test_sigterm_to_the_whole_group_leaves_a_completed_step(tmp_path, monkeypatch, during, saved):
    (tmp_path / "terminated.py").write_text(TERMINATED)
    config = configure(tmp_path, "torch")
    changes = ["experiment.factory=terminated:build", "plugins.checkpoint.trigger=99 iterations"]
    changes.append("budget=10 iterations")
    result = subprocess.run(
        [sys.executable, "-m", "treadle", "run", config, *(f"--set={each}" for each in changes)],
        env=os.environ | {"DURING": during, "PYTHONPATH": str(Path(__file__).parent)},
        start_new_session=True,  # a group of its own, which is all that the signal reaches
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert (result.returncode, result.stdout) == (128 + signal.SIGTERM, "back: True\n"), (
        result.stderr
    )
    assert (tmp_path / f"result/checkpoints/checkpoint-{saved:08d}.safetensors").exists()

    monkeypatch.setenv("DURING", "")
    endings = []
    for out in (tmp_path / "result", tmp_path / "reference"):
        trainer = treadle.load_config(config, changes, out=out)
        trainer.run()
        endings.append((weights(trainer), rows(out)))
    assert endings[0] == endings[1]
