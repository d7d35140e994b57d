"""A binary TreeLSTM (Tai, Socher and Manning, 2015) on PyTorch."""

import torch
from torch import Tensor, nn
from treebank import CLASSES, loom_ops

import treadle
from treadle_loom import Loom, Schedule
from treadle_torch import StandardUpdater


class TreeLSTM(nn.Module):
    def __init__(self, words: int, size: int, dropout: float) -> None:
        super().__init__()
        self.embed = nn.Embedding(words, size)
        nn.init.normal_(self.embed.weight, std=0.1)
        self.leaf_gates = nn.Linear(size, 3 * size)
        self.cell_gates = nn.Linear(2 * size, 5 * size)
        self.classify = nn.Linear(size, CLASSES)
        self.dropout = nn.Dropout(dropout)
        self.loom = Loom(loom_ops(self.leaf, self.cell, size), engine="torch")

    def leaf(self, words: Tensor) -> tuple[Tensor, Tensor]:
        return self.from_vectors(self.dropout(self.embed(words)))

    def from_vectors(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        i, o, u = self.leaf_gates(vectors).chunk(3, 1)
        c = i.sigmoid() * u.tanh()
        return o.sigmoid() * c.tanh(), c

    def cell(
        self, left_h: Tensor, left_c: Tensor, right_h: Tensor, right_c: Tensor
    ) -> tuple[Tensor, Tensor]:
        i, left, right, o, u = self.cell_gates(torch.cat([left_h, right_h], 1)).chunk(5, 1)
        c = i.sigmoid() * u.tanh() + left.sigmoid() * left_c + right.sigmoid() * right_c
        return o.sigmoid() * c.tanh(), c

    def forward(self, roots: Tensor, labels: Tensor, schedule: Schedule) -> Tensor:
        scores = self.classify(self.dropout(self.loom.run(schedule)))
        labels = torch.as_tensor(labels)
        right = (scores.argmax(1) == labels).float()
        treadle.report({"root_accuracy": right[roots].mean()})
        treadle.report({"node_accuracy": right.mean()}, weight=len(labels))
        return nn.functional.cross_entropy(scores, labels)


def updater(model: TreeLSTM, lr: float) -> StandardUpdater:
    return StandardUpdater(model, torch.optim.Adagrad(model.parameters(), lr, fused=True))
