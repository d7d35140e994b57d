"""An attention model that reverses each word of a line: "the cat" becomes "eht tac"."""

from pathlib import Path
from typing import Any

import lines
import numpy as np
from matplotlib.figure import Figure

from treadle import SerialIterator, Trainer, config, report
from treadle_numpy import Adam, Embedding, GRUCell, Module, StandardUpdater, Variable, no_grad
from treadle_seq2seq import Bidirectional, ContentAttention, Hypothesis, SequenceGenerator


class Reverser(Module):
    def __init__(self, size: int) -> None:
        symbols, half = len(lines.ALPHABET), size // 2
        self.embedding = Embedding(symbols, 32)
        self.encoder = Bidirectional(GRUCell(half), GRUCell(half))
        self.generator = SequenceGenerator(
            symbols, GRUCell(size), ContentAttention(half), embedding_size=32
        )

    def forward(self, sources: Any, targets: Any, mask: Any) -> Variable:
        padding = None if mask.all() else mask  # most batches have none, and go faster without
        annotations, _ = self.encoder(self.embedding(sources), padding)
        total = self.generator.costs(targets, padding, annotations, padding).sum()
        report({"cost_per_character": total.data / mask.sum()}, weight=mask.sum())
        if not config.train:
            greedy = self.generator.sample(
                annotations, padding, max_length=mask.shape[1], temperature=0
            )
            report({"exact": ((greedy.symbols == targets) | ~mask).all(1).mean()})
        return total / len(sources)

    @no_grad()
    def decode(self, line: str, width: int) -> list[Hypothesis]:
        annotations, _ = self.encoder(self.embedding(np.array([lines.encode(line)])))
        limit = 3 * len(line) + 1
        return self.generator.search(annotations[0], end=lines.END, max_length=limit, width=width)


def text(hypothesis: Hypothesis) -> str:
    return "".join(lines.ALPHABET[symbol] for symbol in hypothesis.symbols).removesuffix("\n")


def attention(trainer: Trainer, line: str = "the quick brown fox") -> dict[str, Figure | str]:
    """For `show`: where the model looks as it writes each character, and what it writes."""
    model = trainer.updater.model
    annotations, _ = model.encoder(model.embedding(np.array([lines.encode(line)])))
    greedy = model.generator.sample(annotations, max_length=len(line), temperature=0)
    written = "".join(lines.ALPHABET[symbol] for symbol in greedy.symbols[0]).replace("\n", "¶")
    figure = Figure(figsize=(3.6, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel="read", ylabel="written")
    axes.imshow(greedy.weights[0], cmap="gray_r", vmin=0, vmax=1)
    axes.set_xticks(range(len(line) + 1), [*line, "¶"])
    axes.set_yticks(range(len(written)), [*written])
    return {"attention": figure, "sample": f"{line}\n{written}"}


def build(data: Path, size: int = 96, lr: float = 0.005, batch_size: int = 32) -> Trainer:
    train, unseen = lines.read(data)
    return Trainer(
        StandardUpdater(Reverser(size), Adam(lr=lr, beta2=0.99), clip_norm=10),
        SerialIterator(lines.grouped(train, batch_size), 1, shuffle=True, collate=lines.collate),
        eval_data={
            "held_out": SerialIterator(lines.grouped(unseen, 100), 1, collate=lines.collate)
        },
    )
