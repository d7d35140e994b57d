"""What the trainer adds to reading a batch: exact resumes need notes on how each pass was read.

The step is a 784-128-10 network with dropout on batches of 64. Both sides read the same data,
and call the same step. An endless generator costs most, as it shares dropout's random generator.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import harness

# isort: split
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import treadle

STEPS = 200
EXAMPLES = TensorDataset(torch.randn(64 * STEPS, 784), torch.randint(10, (64 * STEPS,)))


class Step(treadle.Updater):
    def __init__(self) -> None:
        self.net = nn.Sequential(nn.Linear(784, 128), nn.Dropout(0.1), nn.Linear(128, 10))
        self.sgd = torch.optim.SGD(self.net.parameters(), 0.01)

    def update(self, batch: Any) -> None:
        self.sgd.zero_grad()
        nn.functional.cross_entropy(self.net(batch[0]), batch[1]).backward()
        self.sgd.step()


class Span:
    """Times the steps alone, without the start and the end of the run."""

    @treadle.hookimpl
    def before_epoch(self) -> None:
        self.began = harness.clock()

    @treadle.hookimpl
    def after_epoch(self) -> None:
        self.seconds = harness.clock() - self.began


def loader() -> Iterable[Any]:
    return DataLoader(EXAMPLES, 64, shuffle=True)


def endless() -> Iterator[Any]:
    while True:
        yield from loader()


def ours(data: Callable[[], Iterable[Any]]) -> float:
    with tempfile.TemporaryDirectory() as out:
        options: Any = {"out": out, "epoch_length": STEPS, "plugins": [span := Span()]}
        treadle.Trainer(Step(), data(), "1 epoch", **options).run()
        return span.seconds / STEPS


def by_hand(data: Callable[[], Iterable[Any]]) -> float:
    step = Step()
    return harness.timed(lambda: [step.update(x) for x in islice(data(), STEPS)], STEPS)()


if __name__ == "__main__":
    rows = []
    for case, data in (("DataLoader", loader), ("endless generator around it", endless)):
        contenders = {"treadle": lambda d=data: ours(d), "by hand": lambda d=data: by_hand(d)}
        a, b = harness.race(contenders).values()
        rows.append([case, harness.seconds(a), harness.seconds(b), harness.bar(a / b)])
    harness.table(["Data", "Treadle", "By hand", "Ratio"], rows)
