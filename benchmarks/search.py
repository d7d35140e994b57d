"""What the search for changed values costs, for a PyTorch model of 5,000 modules.

The model is 1,000 blocks of a linear layer, a layer norm, a dropout and an activation, each block
with a counter that has changed. A save's cost is `trainer.state_dict()` less the updater's own
`state_dict()`. The search itself is made once a run, and once for each isolated block.
"""

import harness

# isort: split
import tempfile

import torch
from torch import nn

import treadle
from treadle_torch import StandardUpdater


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.line, self.norm = nn.Linear(4, 4), nn.LayerNorm(4)
        self.drop, self.act, self.calls = nn.Dropout(0.1), nn.GELU(), 0

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self.calls += 1
        return x + self.act(self.drop(self.norm(self.line(x))))


def build() -> treadle.Trainer:
    model = nn.Sequential(*(Block() for _ in range(1000)))
    updater = StandardUpdater(model, torch.optim.Adam(model.parameters()), nn.MSELoss())
    return treadle.Trainer(updater, [(torch.ones(2, 4), torch.ones(2, 4))], "1 epoch")


def isolated(trainer: treadle.Trainer) -> None:
    with trainer.isolated():
        pass


if __name__ == "__main__":
    trainer = build()
    with tempfile.TemporaryDirectory() as trainer.out:
        trainer.run()
    with trainer.prepared():
        assert len(trainer.state_dict()["changed"]["updater"]) == 1000
        contenders = {
            "own": harness.timed(trainer.updater.state_dict),
            "whole": harness.timed(trainer.state_dict),
            "isolated": harness.timed(lambda: isolated(trainer)),
        }
        times = harness.race(contenders, rounds=7)
    added = times["whole"] - times["own"]
    rows = [
        ["the updater's own state", harness.seconds(times["own"]), ""],
        ["added to a save", harness.seconds(added), harness.bar(added, at_most=0.2)],
        ["an isolated block", harness.seconds(times["isolated"]), ""],
    ]
    harness.table(["5,000 modules", "Time", "Seconds"], rows)
