"""A binary TreeLSTM (Tai, Socher and Manning, 2015) on the NumPy engine."""

from typing import Any

from treebank import CLASSES, loom_ops

import treadle
from treadle_loom import Loom, Schedule
from treadle_numpy import Embedding, Linear, Module, Optimizer, StandardUpdater, Variable
from treadle_numpy import functions as F
from treadle_numpy.initializers import Gaussian
from treadle_numpy.rules import AdaGrad, Scale


class TreeLSTM(Module):
    def __init__(self, words: int, size: int, dropout: float) -> None:
        self.embed = Embedding(words, size, weight_init=Gaussian(0.1))
        self.leaf_gates = Linear(3 * size, in_size=size)
        self.cell_gates = Linear(5 * size, in_size=2 * size)
        self.classify = Linear(CLASSES, in_size=size)
        self.dropout = dropout
        self.loom = Loom(loom_ops(self.leaf, self.cell, size), engine="numpy")

    def leaf(self, words: Variable) -> tuple[Variable, Variable]:
        i, o, u = F.split(self.leaf_gates(F.dropout(self.embed(words), self.dropout)), 3, 1)
        c = F.sigmoid(i) * F.tanh(u)
        return F.sigmoid(o) * F.tanh(c), c

    def cell(
        self, left_h: Variable, left_c: Variable, right_h: Variable, right_c: Variable
    ) -> tuple[Variable, Variable]:
        i, left, right, o, u = F.split(self.cell_gates(F.concatenate([left_h, right_h], 1)), 5, 1)
        c = F.sigmoid(i) * F.tanh(u) + F.sigmoid(left) * left_c + F.sigmoid(right) * right_c
        return F.sigmoid(o) * F.tanh(c), c

    def forward(self, roots: Any, labels: Any, schedule: Schedule) -> Variable:
        scores = self.classify(F.dropout(self.loom.run(schedule), self.dropout))
        right = scores.data.argmax(1) == labels
        treadle.report({"root_accuracy": right[roots].mean()})
        treadle.report({"node_accuracy": right.mean()}, weight=len(labels))
        return F.cross_entropy(scores, labels)


def updater(model: TreeLSTM, lr: float) -> StandardUpdater:
    return StandardUpdater(model, Optimizer(AdaGrad(), Scale(lr)))
