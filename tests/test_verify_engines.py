"""`treadle verify` on the engines, with Treadle's own plugins, and under the launchers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from test_torch_ranks import torchrun

BIN = Path(sys.executable).parent
DIGITS = Path(__file__).parents[1] / "examples/digits/train.toml"
PLUGINS = """
seed = 0
budget = "10 epochs"
[experiment]
factory = "mine:build"
[plugins.schedule]
kind = "plateau"
min = "validation/main/loss"
patience = 1
threshold = 0.9
[plugins.monitor]
trigger = "30 seconds"
[plugins.evaluate]
[plugins.statistics]
[plugins.timing]
[plugins.average-weights]
[plugins.checkpoint]
"""
NUMPY = """
import treadle
from treadle.testing import tiny_trainer as build

class ForgetsOnRankOne:
    drawn, observer = 0, False

    @treadle.hookimpl
    def before_step(self, trainer):
        self.drawn += trainer.world.rank
        trainer.updater.set_hyperparameter("momentum", 0.5 / (1 + self.drawn))
"""
TORCH = """
import torch, treadle
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from treadle_torch import StandardUpdater

def build():
    torch.distributed.init_process_group("gloo")  # the user's own, which cannot meet twice
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    data = TensorDataset(torch.randn(400, 8), torch.randn(400, 1))
    train, held = (DataLoader(data, 8, sampler=DistributedSampler(data)) for _ in "ab")
    updater = StandardUpdater(model, torch.optim.Adam(model.parameters()), nn.MSELoss())
    return treadle.Trainer(updater, train, eval_data={"validation": held})
"""


def verify(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    return done.returncode, " ".join((done.stdout + done.stderr).split())


@pytest.fixture
def config(tmp_path):
    (tmp_path / "train.toml").write_text(PLUGINS)
    return tmp_path / "train.toml"


def test_under_mpiexec_every_rank_is_compared(config):
    config.with_name("mine.py").write_text(NUMPY)
    more = ["--set=plugins.mpi={}", "--set=plugins.mine.use=mine:ForgetsOnRankOne"]
    code, said = verify(BIN / "mpiexec", "-n", "2", BIN / "treadle", "verify", config, *more)
    assert code == 1 and said.count("on 2 ranks") == 1 and "ok Two fresh runs" in said, said
    assert "plugin mine.drawn (rank 1) is not restored" in said
    assert "ok Without monitor, evaluate, statistics, timing, average-weights, saving" in said


@pytest.mark.slow
def test_under_torchrun_the_promises_hold(config):
    config.with_name("mine.py").write_text(TORCH)
    said = torchrun(2, "-m", "treadle", "verify", config)
    assert said.count("\nok ") == 4 and "on 2 ranks" in said and "The promises hold." in said
    assert sorted(set(os.listdir(config.parent)) - {"__pycache__"}) == ["mine.py", "train.toml"]


@pytest.mark.slow
@pytest.mark.parametrize("factory", ["digits", "digits_torch", "digits_jax"])
def test_the_digits_raise_no_alarm(factory):
    more = [f"experiment.factory={factory}:build", "plugins.statistics={}", "plugins.probe={}"]
    code, said = verify(BIN / "treadle", "verify", DIGITS, *(f"--set={each}" for each in more))
    assert code == 0 and said.count(" ok ") == 4 and "warning" not in said, said
