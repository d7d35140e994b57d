"""A small trainer that draws from every generator, and needs no engine."""

import random

import numpy as np

import treadle
from treadle import SerialIterator, Trainer, hookimpl


class Descent(treadle.Updater):
    """Noisy least squares with momentum, beside a frozen table."""

    def __init__(self, width=3):
        self.model = {"w": np.random.randn(width), "table": np.random.randn(2000)}
        self.momentum, self.noise, self.seen = np.zeros(width), np.random.default_rng(1), []

    def update(self, batch):
        (x,) = batch
        w = self.model["w"]
        self.seen.append(x.tolist())
        error = w - x.mean() * self.model["table"][0] + self.noise.normal() + np.random.rand()
        self.momentum *= 0.5
        self.momentum += error + random.random()
        w -= 0.1 * self.momentum
        self.last = {"loss": float(error @ error), "batch": x.tolist()}

    def frozen(self):
        return ["table"]

    def state_dict(self):
        return {"model": self.model, "momentum": self.momentum}

    def load_state_dict(self, state):
        for key, value in state["model"].items():
            self.model[key][...] = value
        if "momentum" in state:
            self.momentum[...] = state["momentum"]


class Record:
    @hookimpl
    def on_report(self, trainer):
        trainer.log.record(trainer.updater.last)


class Scores:
    """Records one score an iteration."""

    def __init__(self, scores):
        self.scores = scores

    @hookimpl
    def on_report(self, trainer):
        trainer.log.record({"score": self.scores[trainer.iteration - 1]})


class Holder:
    """A plugin whose state is whatever it is given."""

    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class At:
    """Calls `action` in the middle of one iteration."""

    def __init__(self, iteration, action):
        self.iteration, self.action = iteration, action

    @hookimpl
    def after_step(self, trainer):
        if trainer.iteration == self.iteration:
            self.action(trainer)


class Crash(Exception):
    pass


def crash(trainer):
    raise Crash


def stop(trainer):
    trainer.request_stop("a test")


def build(batch_size=4, examples=23, seed=0, **unused):
    treadle.seed(seed)
    data = SerialIterator((np.arange(float(examples)),), batch_size, shuffle=True)
    return Trainer(Descent(), data, plugins=[Record()])


def make(out, steps, *plugins, seed=0, examples=23, **named):
    trainer = build(seed=seed, examples=examples)
    trainer.out, trainer.budget = out, (steps, "iteration")
    for plugin in plugins:
        trainer.extend(plugin)
    for name, plugin in named.items():
        trainer.extend(plugin, name)
    return trainer


def run(*args, **kwargs):
    trainer = make(*args, **kwargs)
    trainer.run()
    return trainer


def outcome(trainer):
    rows = [{k: v for k, v in row.items() if k != "elapsed"} for row in trainer.log]
    return {k: v.tobytes() for k, v in trainer.updater.model.items()}, rows


def files(out):
    return sorted(path.name for path in (out / "checkpoints").iterdir())


def name(iteration, series="checkpoint"):
    return f"{series}-{iteration:08d}.safetensors"


def path(out, iteration, series="checkpoint"):
    return out / "checkpoints" / name(iteration, series)


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
