"""An experiment that takes its time for as long as a test wants, and how to watch it."""

import os
import sys
import time
from pathlib import Path

import numpy as np
import safetensors.numpy

import treadle

#: What a job needs to find this module and the programs beside Python.
VARIABLES = {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "PYTHONPATH": str(Path(__file__).parent),
    "OMP_NUM_THREADS": "1",
}
CONFIG = """
seed = 0
budget = "60 iterations"
[experiment]
factory = "jobs:{factory}"
[plugins.pace]
use = "jobs:Pace"
[plugins.monitor]
trigger = "1 iteration"
[plugins.checkpoint]
trigger = {trigger}
save_separately = ["model"]
"""


def examples():
    x = np.random.default_rng(0).normal(size=(200, 8)).astype("float32")
    return x, (x.sum(1) > 0).astype("int64")


def on_numpy():
    import treadle_numpy as nn

    dropout = lambda h: nn.functions.dropout(h, 0.2)  # noqa: E731
    model = nn.Classifier(nn.Sequential(nn.Linear(16), dropout, nn.Linear(2)))
    data = treadle.SerialIterator(examples(), 8, shuffle=True)
    return treadle.Trainer(nn.StandardUpdater(model, nn.Adam()), data)


class Slowly:
    """On rank 1, each example takes a while as long as the file `slow` exists."""

    def __len__(self):
        return 200

    def __getitem__(self, index):
        time.sleep(0.1 * os.path.exists("slow") * int(os.environ["RANK"]))
        x, y = examples()
        return x[index] + np.float32(np.random.rand()), y[index]


def on_torch(workers: int = 0):
    import torch
    from torch import nn

    import treadle_torch

    world, model = (
        treadle_torch.join(),
        nn.Sequential(nn.Linear(8, 16), nn.Dropout(), nn.Linear(16, 2)),
    )
    data = treadle.SerialIterator(examples(), 8, shuffle=True)
    if workers:
        sampler = torch.utils.data.DistributedSampler(Slowly(), world.size, world.rank)
        data = torch.utils.data.DataLoader(Slowly(), 4, sampler=sampler, num_workers=workers)
    optimizer = torch.optim.Adam(model.parameters())
    return treadle.Trainer(
        treadle_torch.StandardUpdater(model, optimizer, nn.CrossEntropyLoss()), data
    )


class Pace:
    """From iteration 12 on, a step takes two seconds while the file `hold` exists."""

    @treadle.hookimpl
    def after_step(self, trainer):
        if trainer.iteration >= 12 and os.path.exists("hold"):
            Path("held").touch()
            time.sleep(2)


def configure(folder, factory, more="", trigger="[]"):
    """With no trigger, only a stop or the end saves."""
    folder.mkdir(exist_ok=True)
    (folder / "train.toml").write_text(CONFIG.format(factory=factory, trigger=trigger) + more)
    return folder


def saved(folder):
    paths = folder.glob("result/checkpoints/*[0-9].safetensors")
    return sorted(int(path.stem.split("-")[1]) for path in paths)


def outcome(folder):
    weights = folder / "result/checkpoints/checkpoint-00000060.model.safetensors"
    rows = [row | {"elapsed": 0} for row in treadle.read_log(folder / "result")]
    return {key: a.tobytes() for key, a in safetensors.numpy.load_file(weights).items()}, rows


def until(condition, explain=str, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.3)
