"""A loop with `steps()` and without, and a LightningModule under Treadle and under `fit`.

Each trains a network of two layers on 500 batches that are in memory, for two epochs. The module
logs its loss at every step. Lightning has no logger, bar, checkpoint or summary, and Treadle has
no plugin. Starting and ending the run is timed too.
"""

import contextlib
import logging
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any

import harness

# isort: split
import lightning
import torch
from torch import nn

import treadle
from treadle_torch import TorchUpdater
from treadle_torch.lightning import LightningUpdater

BATCHES, EPOCHS = 500, 2
QUIET = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")


class Batches:
    def __init__(self, width: int) -> None:
        self.batch = torch.randn(32, width), torch.randint(10, (32,))

    def __len__(self) -> int:
        return BATCHES

    def __iter__(self) -> Iterator[Any]:
        return iter([self.batch] * BATCHES)


class Module(lightning.LightningModule):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.01)


def fit(width: int) -> None:
    trainer = lightning.Trainer(max_epochs=EPOCHS, accelerator="cpu", **dict.fromkeys(QUIET, False))
    trainer.fit(Module(width), Batches(width))


def ours(width: int) -> None:
    with tempfile.TemporaryDirectory() as out:
        updater = LightningUpdater(Module(width))
        treadle.Trainer(updater, Batches(width), (EPOCHS, "epoch"), out=out).run()


def loop(width: int, with_steps: bool) -> None:
    net, data = Module(width).net, Batches(width)
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    with tempfile.TemporaryDirectory() as out:
        block: Any = contextlib.nullcontext(batch for _ in range(EPOCHS) for batch in data)
        if with_steps:
            updater = TorchUpdater({"net": net}, {"sgd": optimizer})
            block = treadle.Trainer(updater, data, (EPOCHS, "epoch"), out=out).steps()
        with block as steps:
            for x, y in steps:
                optimizer.zero_grad()
                nn.functional.cross_entropy(net(x), y).backward()
                optimizer.step()


def row(width: int) -> list[object]:
    runs = {"plain": (loop, False), "steps": (loop, True), "fit": (fit,), "ours": (ours,)}
    contenders = {
        name: harness.timed(lambda run=run, rest=rest: run(width, *rest), BATCHES * EPOCHS)
        for name, (run, *rest) in runs.items()
    }
    times = harness.race(contenders, rounds=7)
    plain, steps, theirs, own = map(harness.seconds, times.values())
    ratios = times["steps"] / times["plain"], times["ours"] / times["fit"]
    return [
        width,
        plain,
        steps,
        harness.bar(ratios[0]),
        theirs,
        own,
        harness.bar(ratios[1], at_most=1),
    ]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    header = [
        "Width",
        "Plain loop",
        "With `steps()`",
        "Ratio",
        "`fit`",
        "`LightningUpdater`",
        "Ratio",
    ]
    harness.table(header, [row(32), row(256)])
