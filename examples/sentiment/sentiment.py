"""Five-class sentiment from parse trees. Each tree is scheduled once, and batches are merged."""

import importlib
from pathlib import Path
from typing import Any, Literal

import numpy as np
import treebank

from treadle import SerialIterator, Trainer
from treadle_loom import Schedule


def collate(examples: list[tuple[list[int], Schedule]]) -> tuple[Any, Any, Schedule]:
    """Where each tree's root is among the batch's nodes, every node's label, and the schedule."""
    labels, schedules = zip(*examples, strict=True)
    roots = np.cumsum([len(each) for each in labels]) - 1
    return roots, np.concatenate(labels), Schedule.merge(schedules)


def build(
    data: Path,
    engine: Literal["numpy", "torch"] = "numpy",
    held_out: Literal["dev", "test"] = "dev",
    size: int = 128,
    dropout: float = 0.5,
    lr: float = 0.05,
    batch_size: int = 32,
) -> Trainer:
    train = treebank.read(data / "train.txt")
    ids = treebank.vocabulary(train)
    parts = importlib.import_module(f"tree_{engine}")
    model = parts.TreeLSTM(len(ids) + 1, size, dropout)

    def examples(trees: list[treebank.Tree]) -> list[tuple[list[int], Schedule]]:
        made = []
        for tree in trees:
            weaver = model.loom.weaver()
            hidden = treebank.weave(weaver, treebank.encode(tree, ids))
            made.append((tree.labels, weaver.schedule(hidden)))
        return made

    scored = examples(treebank.read(data / f"{held_out}.txt"))
    return Trainer(
        parts.updater(model, lr),
        SerialIterator(examples(train), batch_size, shuffle=True, collate=collate),
        eval_data={held_out: SerialIterator(scored, 256, collate=collate)},
    )
