"""A small network on the digits, with the PyTorch engine."""

import torch
from data import load
from torch import Tensor, nn
from torch.nn import functional as F

from treadle import SerialIterator, Trainer
from treadle_torch import StandardUpdater


def loss(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    return {
        "loss": F.cross_entropy(logits, labels),
        "accuracy": (logits.argmax(1) == labels).float().mean(),
    }


def build(hidden: int = 64, batch_size: int = 32, lr: float = 3e-3) -> Trainer:
    train, validation = load()
    model = nn.Sequential(nn.Linear(64, hidden), nn.ReLU(), nn.Linear(hidden, 10))
    return Trainer(
        StandardUpdater(model, torch.optim.Adam(model.parameters(), lr), loss),
        SerialIterator(train, batch_size, shuffle=True),
        eval_data={"validation": SerialIterator(validation, 256)},
    )
