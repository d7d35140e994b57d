"""Small updaters and worlds that need nothing but the core."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import treadle
from treadle import SerialIterator, Trainer


class Echo(treadle.Updater):
    """Reports each batch, which is a dict of values, with its "weight" if it has one."""

    def update(self, batch):
        values = {key: value for key, value in batch.items() if key != "weight"}
        treadle.report(values, weight=batch.get("weight", 1))

    evaluate = update

    def state_dict(self):
        return {}


class Averager(Echo):
    """Reports the mean of each batch, which is an array."""

    def update(self, batch):
        treadle.report({"loss": batch.mean()})

    evaluate = update


class Line(treadle.Updater):
    """Least squares by gradient descent, with a running mean of its inputs as a buffer."""

    def __init__(self, lr=0.1, clip=np.inf):
        self.w, self.b, self.seen = np.array([1.0, -2.0]), np.array([0.5]), np.zeros(2)
        self.lr, self.clip = lr, clip

    def loss(self, batch):
        error = treadle.tag(batch["x"] @ self.w + self.b, "guess") - batch["y"]
        treadle.report({"loss": np.mean(error**2)})
        return error

    def update(self, batch):
        error = self.loss(batch)
        self.seen += 0.1 * (batch["x"].mean(0) - self.seen)
        self.grads = {
            "main/w": 2 * error @ batch["x"] / len(error),
            "main/b": 2 * error.mean()[None],
        }
        if self.gradient_hooks():
            for name, value in self.parameters().items():
                value -= self.lr * self.grads[name].clip(-self.clip, self.clip)

    def evaluate(self, batch):
        self.loss(batch)

    def parameters(self):
        return {"main/w": self.w, "main/b": self.b}

    def gradients(self):
        return self.grads

    def hyperparameters(self):
        return {"lr": self.lr, "momentum": 0.0}

    def state_dict(self):
        return {"model": {"w": self.w, "b": self.b, "seen": self.seen}}

    def load_state_dict(self, state):
        vars(self).update(copy.deepcopy(state["model"]))


def points(count=40):
    x = np.random.default_rng(0).normal(size=(count, 2))
    return {"x": x, "y": x @ [2.0, 1.0]}


def fit(out, *plugins, data=None, budget="2 epochs", updater=None):
    """A trainer of ten steps an epoch."""
    batches = SerialIterator(data or points(), 4)
    held_out = {"validation": SerialIterator(points(10), 4)}
    return Trainer(updater or Line(), batches, budget, out=out, eval_data=held_out, plugins=plugins)


def echo(out, batches, *plugins, budget="1 epoch", **options):
    return Trainer(Echo(), batches, budget, out=out, plugins=plugins, **options)


def rows(trainer):
    """The log without its times."""
    return [{key: value for key, value in row.items() if key != "elapsed"} for row in trainer.log]


def run(trainer):
    trainer.run()
    return rows(trainer)


class Saver:
    """Keeps the state after every iteration, or gives one back."""

    def __init__(self, state=None):
        self.state, self.states = state, {}

    @treadle.hookimpl
    def restore(self, trainer):
        if self.state:
            trainer.load_state_dict(copy.deepcopy(self.state))

    @treadle.hookimpl
    def after_iteration(self, trainer):
        self.states[trainer.iteration] = copy.deepcopy(trainer.state_dict())


class Rank(treadle.World):
    """One of several threads that train together."""

    def __init__(self, rank, slots, barrier):
        self.rank, self.size, self.slots, self.meeting = rank, len(slots), slots, barrier

    def gather(self, value):
        self.slots[self.rank] = value
        self.meeting.wait()
        values = copy.deepcopy(self.slots)
        self.meeting.wait()
        return values

    def sum(self, array):
        return sum(self.gather(array))


def together(size, make):
    """Run `make(rank)`'s trainers as one world. Returns them and what each raised."""
    slots, barrier = [None] * size, threading.Barrier(size, timeout=20)
    trainers = [make(rank) for rank in range(size)]
    for rank, trainer in enumerate(trainers):
        trainer.world = Rank(rank, slots, barrier)
    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(trainer.run) for trainer in trainers]
    return trainers, [future.exception() for future in futures]
