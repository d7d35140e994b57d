"""How long graphs take to write and to draw.

Writing is `dump_graph(loss, path, picture=False)` on a NumPy-engine recurrence that calls a module
at each step: the walk over the tape and the whole DOT file. It is timed again with the picture, and
on a chain of operations in random order, where the search for repeats is the longest.

Drawing is what `DumpGraph` does after the first step: the engine's walk, the DOT file, every trial
layout and the SVG. It is wall time whatever the clock, since most of it is spent in `dot`.

`python benchmarks/graphs.py FOLDER` keeps the four models' pictures there, as PNG.
"""

import harness  # isort: skip

import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from torch import nn

import treadle_jax
import treadle_numpy as tn
import treadle_torch
from treadle import Trainer
from treadle_graphdump import DumpGraph, dump_graph
from treadle_numpy import functions as F


class BasicBlock(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = 1 if before == after else 2
        self.conv1 = nn.Conv2d(before, after, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(after)
        self.conv2 = nn.Conv2d(after, after, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(after)
        self.shortcut = nn.Identity() if stride == 1 else nn.Conv2d(before, after, 1, stride)

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (y + self.shortcut(x)).relu()


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 1, 1), nn.BatchNorm2d(16), nn.ReLU())
        self.stage1, self.stage2, self.stage3 = (
            nn.Sequential(BasicBlock(a, b), *(BasicBlock(b, b) for _ in range(4)))
            for a, b in ((16, 16), (16, 32), (32, 64))
        )
        self.head = nn.Linear(64, 10)

    def forward(self, x):
        return self.head(self.stage3(self.stage2(self.stage1(self.stem(x)))).mean((2, 3)))


def residual_cnn():
    model = ResNet()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    updater = treadle_torch.StandardUpdater(model, optimizer, nn.CrossEntropyLoss())
    return updater, (torch.randn(8, 3, 32, 32), torch.randint(10, (8,)))


def transformer():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 256, batch_first=True), 6)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    updater = treadle_torch.StandardUpdater(model, optimizer, nn.MSELoss())
    return updater, (torch.randn(8, 20, 64), torch.randn(8, 20, 64))


class Recurrence(tn.Module):
    def __init__(self):
        self.read, self.recur, self.head = tn.Linear(32), tn.Linear(32), tn.Linear(10)

    def forward(self, x):
        state = np.zeros((len(x), 32), np.float32)
        for step in range(x.shape[1]):
            state = F.tanh(self.read(x[:, step]) + self.recur(state))
        return self.head(state)


def recurrence():
    batch = np.ones((8, 200, 16), np.float32), np.zeros(8, np.int64)
    return tn.StandardUpdater(tn.Classifier(Recurrence()), tn.SGD(lr=0.1)), batch


def jax_network():
    def dense(before, after):
        return {"w": np.full((before, after), 0.01, "f"), "b": np.zeros(after, "f")}

    def apply(name, layers, x):
        with jax.named_scope(name):
            return x @ layers[name]["w"] + layers[name]["b"]

    def loss(params, batch, key):
        x = apply("embed", params, batch[0])
        for name in (f"block{number}" for number in range(4)):
            with jax.named_scope(name):
                with jax.named_scope("norm"):
                    y = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)
                x += apply("down", params[name], jax.nn.relu(apply("up", params[name], y)))
        scores = apply("head", params, x)
        with jax.named_scope("loss"):
            return optax.softmax_cross_entropy_with_integer_labels(scores, batch[1]).mean()

    params = {f"block{i}": {"up": dense(64, 256), "down": dense(256, 64)} for i in range(4)}
    params |= {"embed": dense(16, 64), "head": dense(64, 10)}
    batch = np.ones((8, 16), np.float32), np.zeros(8, np.int32)
    return treadle_jax.StandardUpdater(loss, params, optax.sgd(0.1)), batch


MODELS = {
    "residual CNN (PyTorch)": residual_cnn,
    "6-layer TransformerEncoder (PyTorch)": transformer,
    "200-step recurrence (NumPy)": recurrence,
    "residual MLP (JAX)": jax_network,
}


class TimedDump(DumpGraph):
    def _dump(self, trainer, observation):
        self.seconds = []
        for _ in range(3):
            start = time.perf_counter()
            super()._dump(trainer, observation)
            self.seconds.append(time.perf_counter() - start)


def drawing_time(build, out, format):
    updater, batch = build()
    dump = TimedDump("main/loss", f"{build.__name__}.{format}")
    Trainer(updater, [batch], "1 iteration", out=out, plugins=[dump]).run()
    return statistics.median(dump.seconds)


class Loop(tn.Module):
    def __init__(self):
        self.layer = tn.Linear(4)

    def forward(self, x, steps):
        for _ in range(steps):
            x = F.tanh(self.layer(x))
        return x


def regular(operations):
    return Loop()(np.ones((2, 4), np.float32), operations // 2)


def irregular(operations):
    x, choose = tn.Parameter(np.eye(4, dtype=np.float32)), random.Random(0).choice
    for _ in range(operations):
        x = choose((F.tanh, F.relu, F.sigmoid, F.softmax, F.transpose, F.log_softmax))(x)
    return x


def writing_times(build, path, picture):
    def contender(operations):
        def once():  # built anew, or the large graph would slow the collector for the small one
            value = build(operations)
            return harness.timed(lambda: dump_graph(value, path, picture=picture))()

        return once

    return harness.race({"small": contender(10_000), "large": contender(100_000)}, rounds=2)


def under(seconds, limit=5):
    verdict = "met" if seconds < limit else "**missed**"
    return f"{harness.seconds(seconds)} (bar < {limit} s: {verdict})"


def main():
    with tempfile.TemporaryDirectory() as folder:
        rows = []
        for name, build, picture in (
            ("recurrence, DOT", regular, False),
            ("recurrence, DOT and SVG", regular, True),
            ("random chain, DOT and SVG", irregular, True),
        ):
            times = writing_times(build, Path(folder, "cg.dot"), picture)
            small, large = times["small"], times["large"]
            rows.append((name, harness.seconds(small), under(large), harness.bar(large / small)))
        harness.table(("Graph", "10,000 operations", "100,000", "Ratio (linear: 10)"), rows)
        out, format = (sys.argv[1], "png") if sys.argv[1:] else (folder, "svg")
        rows = [(name, under(drawing_time(build, out, format))) for name, build in MODELS.items()]
        harness.table(("Model", "Drawn in"), rows)


if __name__ == "__main__":
    main()
