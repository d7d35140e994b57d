"""Experiments and plugins for the commands that run a config, most of them with one fault."""

import itertools
import os
import time
from pathlib import Path

import numpy as np

import treadle
from treadle import SerialIterator, Trainer, hookimpl
from treadle._cli import main
from treadle.testing import TinyUpdater


def batch_of(number):
    x = np.random.default_rng(number).normal(size=(4, 3))
    return x, x @ [1.0, 2.0, -1.0]


class Huge:
    """Far too long to read."""

    def __len__(self):
        return 10**12

    def __iter__(self):
        return map(batch_of, itertools.count(np.random.randint(1000)))


class ForgetsItsPasses(Huge):
    def __iter__(self):
        os.environ["PASSES"] = os.environ.get("PASSES", "") + "1"  # where no search looks
        return map(batch_of, itertools.count(int(os.environ["PASSES"])))


class StaysAtItsEnd:
    """Its state is wrong only after the last batch of a pass."""

    passes = place = 0

    def __len__(self):
        return 30

    def __iter__(self):
        while self.place < 30:
            self.place += 1
            yield batch_of(100 * self.passes + self.place)
        self.passes, self.place = self.passes + 1, 0

    def state_dict(self):
        return {"place": self.place, "passes": self.passes if self.place else 0}

    def load_state_dict(self, state):
        vars(self).update(state)


class Unseeded:
    def __init__(self):
        self.rng = np.random.default_rng()

    def __iter__(self):
        return (batch_of(self.rng.integers(10**9)) for _ in range(3))


def build(data="small", budget="100 epochs"):
    x, y = map(np.concatenate, zip(*map(batch_of, range(20)), strict=True))
    makers = {
        "small": lambda: SerialIterator((x, y), 4, shuffle=True),
        "generator": lambda: (batch_of(np.random.randint(99)) for _ in range(50)),
    }
    data = makers.get(data, globals().get(data))()
    return Trainer(TinyUpdater(), data, budget, eval_data={"validation": Huge()})


class Loss:
    observer = True

    @hookimpl
    def on_report(self, trainer, observation):
        values = {"main/loss": observation["main/loss"].value, "time/now": time.time()}
        trainer.log.record(values | {"process": os.getpid()})


class Score:
    """Reads all the validation data, on a trigger that no short run would reach."""

    def __init__(self, isolated=True):
        self.trigger, self.isolated = treadle.Trigger("1000 iterations"), isolated

    @hookimpl
    def on_report(self, trainer):
        if self.trigger(trainer) and self.isolated:
            with trainer.isolated():
                trainer.log.record(self.score(trainer))
        elif self.trigger(trainer):
            trainer.log.record(self.score(trainer))

    def score(self, trainer):
        seen = [trainer.observe(batch, "validation") for batch in trainer.eval_data["validation"]]
        return {"validation/main/loss": sum(x["validation/main/loss"].value for x in seen)}


class Follow:
    """Steers by what an observer has logged, and does not say so."""

    @hookimpl
    def before_step(self, trainer):
        score = trainer.log.last.get("validation/main/loss", 0)
        trainer.updater.set_hyperparameter("lr", 0.05 / (1 + score))


class Clamp:
    @hookimpl
    def after_step(self, trainer):
        trainer.updater.parameters()["main/bias"][...] = np.random.rand()


class ClampThatClaimsToObserve(Clamp):
    observer = True


class WarmUp:
    """Counts steps, and has no state_dict."""

    def __init__(self):
        self.steps = 0

    @hookimpl
    def before_step(self, trainer):
        self.steps += 1
        trainer.updater.set_hyperparameter("lr", 0.001 * self.steps)


class Resets:
    """Its count would matter only much later."""

    count = 0

    @hookimpl
    def before_training(self):
        self.count = 0

    @hookimpl
    def after_step(self):
        self.count += 1

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Uploads:
    external = True

    @hookimpl
    def before_training(self):
        Path("uploaded").touch()


class Crashes:
    @hookimpl
    def after_step(self):
        raise RuntimeError("planted \x1b[2J")


def config(*plugins, seed="seed = 0", more="", **options):
    """Write train.toml in the working folder."""
    lines = [seed, 'out = "result"', "[experiment]", 'factory = "checkpoint_experiments:build"']
    lines += [f'{key} = "{value}"' for key, value in options.items()]
    for name in plugins:
        lines += [f"[plugins.{name}]", f'use = "checkpoint_experiments:{name}"']
    Path("train.toml").write_text("\n".join([*lines, more]))
    return "train.toml"


class Mean:
    """Logs the mean loss since its last row."""

    def __init__(self, trigger: treadle.TriggerSpec = "1 epoch", key="mean"):
        self.trigger, self.key, self.losses = treadle.Trigger(trigger), key, []

    @hookimpl
    def on_report(self, trainer, observation):
        self.losses.append(observation["main/loss"].value)
        if self.trigger(trainer):
            trainer.log.record({self.key: float(np.mean(self.losses))})
            self.losses = []

    def state_dict(self):
        return {"losses": list(self.losses)}

    def load_state_dict(self, state):
        self.losses = list(state["losses"])


def command(capsys, *arguments):
    """Its exit code, and what it printed on one line."""
    capsys.readouterr()
    code = main([str(each) for each in arguments])
    return code, " ".join("".join(capsys.readouterr()).split())
