"""Two one-thread ranks under torchrun: Treadle beside a hand-written DistributedDataParallel loop.

Both train the same network with Adam on gloo over loopback, from a DataLoader with a
DistributedSampler. The hand-written loop has DistributedDataParallel's defaults and sums its loss
for a line an epoch; Treadle runs `monitor`. They take turns, two epochs each, in the same two
processes, and the figure is rank 0's median time a step in the second. It needs two idle cores.

The tiny network, which one process trains faster than two, shows the fixed cost of a step's
exchanges.
"""

import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable

import harness

# isort: split
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import treadle
import treadle_torch
from treadle_monitoring import TrainingDataMonitoring

# Layer widths, batch size a rank, steps an epoch, and the bar.
CASES = [((784, 1024, 1024, 10), 256, 10, 1.05), ((64, 64, 10), 32, 50, 1.25)]


def parts(
    widths: tuple[int, ...], batch_size: int, steps: int, shard: Callable | None
) -> tuple[nn.Module, torch.optim.Optimizer, DataLoader]:
    torch.manual_seed(0)
    count = 2 * batch_size * steps
    dataset = TensorDataset(torch.randn(count, widths[0]), torch.randint(10, (count,)))
    layers = [f for n, m in itertools.pairwise(widths) for f in (nn.Linear(n, m), nn.ReLU())]
    model = nn.Sequential(*layers[:-1])
    model = shard(model) if shard else model
    loader = DataLoader(dataset, batch_size, sampler=DistributedSampler(dataset))
    return model, torch.optim.Adam(model.parameters(), 1e-4), loader


def by_hand(*case, shard=None) -> Callable[[], float]:
    model, optimizer, loader = parts(*case, shard)
    wrapped, epochs = model if shard else DistributedDataParallel(model), itertools.count()

    def epoch() -> float:
        loader.sampler.set_epoch(next(epochs))
        total = torch.zeros(())
        for x, y in loader:
            optimizer.zero_grad()
            loss = F.cross_entropy(wrapped(x), y)
            loss.backward()
            optimizer.step()
            total += loss.detach()
        dist.all_reduce(total)
        return total.item()

    def second_epoch() -> float:
        epoch()
        return harness.timed(epoch, len(loader))()

    return second_epoch


class Stopwatch:
    """Times a run's second epoch. The first has checks that a real job pays for only once."""

    def __init__(self) -> None:
        self.ends: list[float] = []

    @treadle.hookimpl
    def on_log(self) -> None:
        self.ends.append(harness.clock())


def by_treadle(out: str, *case, shard=None) -> Callable[[], float]:
    model, optimizer, loader = parts(*case, shard)
    updater, watch = treadle_torch.StandardUpdater(model, optimizer, F.cross_entropy), Stopwatch()
    trainer = treadle.Trainer(updater, loader, out=out, plugins=[TrainingDataMonitoring(), watch])

    def epoch() -> float:
        trainer.budget = (trainer.epoch + 2, "epoch")
        trainer.run()
        return (watch.ends[-1] - watch.ends[-2]) / len(loader)

    return epoch


def main(folder: str) -> None:
    world, rows = treadle_torch.join(), []
    for number, (*case, bar) in enumerate(CASES):
        contenders = {"hand": by_hand(*case), "treadle": by_treadle(f"{folder}/{number}", *case)}
        hand, ours = harness.race(contenders, rounds=25).values()
        name = f"{'-'.join(map(str, case[0]))}, batch {case[1]} a rank"
        times = map(harness.seconds, (hand, ours))
        rows.append((name, *times, harness.bar(ours / hand, at_most=bar)))
    if world.rank == 0:
        harness.table(("Two ranks, a step", "Hand-written DDP", "Treadle", "Ratio"), rows)


def torchrun(*arguments: str) -> None:
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    subprocess.run([*command, *arguments], check=True, env=os.environ | loopback)


if __name__ == "__main__":
    if "RANK" in os.environ:
        main(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as out:
            torchrun(__file__, out)
