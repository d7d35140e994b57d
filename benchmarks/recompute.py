"""A step of sharpness-aware minimisation on PyTorch, beside the same step written by hand.

The plugin is `examples/recipes`'s. The loop by hand also repeats the dropout masks and puts the
buffers back. The models are stacks of Linear or Conv2d, batch norm, ReLU and dropout, trained with
SGD on one batch of 64. Starting and ending the run is timed too.
"""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import harness

# isort: split
import torch
from torch import nn

import treadle
import treadle_torch

sys.path.insert(0, str(Path(__file__).parents[1] / "examples/recipes/src"))
from treadle_recipes import SharpnessAware


def dense() -> nn.Module:
    block = (nn.Linear(128, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout(0.1))
    return nn.Sequential(*block)


def convolutional() -> nn.Module:
    block = (nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.Dropout2d(0.1))
    return nn.Sequential(*block)


def ours(model: nn.Module, x: torch.Tensor, steps: int) -> None:
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    updater = treadle_torch.StandardUpdater(model, optimizer, nn.functional.mse_loss, device="cpu")
    with tempfile.TemporaryDirectory() as out:
        plugins = [SharpnessAware(0.05)]
        treadle.Trainer(updater, [(x, x)] * steps, "1 epoch", out=out, plugins=plugins).run()


def by_hand(model: nn.Module, x: torch.Tensor, steps: int) -> None:
    optimizer = torch.optim.SGD(parameters := list(model.parameters()), 0.01)
    changing = [*parameters, *model.buffers()]
    for _ in range(steps):
        draws = torch.get_rng_state()
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), x).backward()
        with torch.no_grad():
            kept = [each.clone() for each in changing]
            scale = 0.05 / torch.stack([p.grad.norm() for p in parameters]).norm()
            for p in parameters:
                p += p.grad * scale
        torch.set_rng_state(draws)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), x).backward()
        with torch.no_grad():
            for each, value in zip(changing, kept, strict=True):
                each.copy_(value)
        optimizer.step()


CASES: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...], int]] = {
    "4 dense blocks of 128": (dense, (64, 128), 40),
    "4 convolutional blocks of 32 channels, 16 by 16": (convolutional, (64, 32, 16, 16), 4),
}

if __name__ == "__main__":
    rows = []
    for case, (block, shape, steps) in CASES.items():
        given = nn.Sequential(*(block() for _ in range(4))), torch.randn(shape), steps
        sides = {f.__name__: harness.timed(partial(f, *given), steps) for f in (ours, by_hand)}
        a, b = harness.race(sides, rounds=5).values()
        rows.append([case, harness.seconds(a), harness.seconds(b), harness.bar(a / b)])
    harness.table(["Model", "Treadle", "By hand", "Ratio"], rows)
