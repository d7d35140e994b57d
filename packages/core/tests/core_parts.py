"""Small real parts from which the core's tests build trainers."""

import copy
import random

import numpy as np

import treadle
from treadle import hookimpl


class Noting(treadle.Updater):
    """Notes each batch together with random draws, so any slip in a resume shows."""

    def __init__(self, batches_per_step=1):
        self.batches_per_step = batches_per_step
        self.seen, self.draws = [], []

    def update(self, batch):
        self.seen.append(
            [np.asarray(part).tolist() for part in batch]
            if self.batches_per_step > 1
            else np.asarray(batch).tolist()
        )
        self.draws.append(random.random() + np.random.rand())
        treadle.report({"loss": self.draws[-1]})

    def evaluate(self, batch):
        treadle.report({"loss": np.random.rand(), "train": treadle.config.train})

    def state_dict(self):
        return {"seen": self.seen, "draws": self.draws}

    def load_state_dict(self, state):
        self.seen, self.draws = list(state["seen"]), list(state["draws"])


def plugin(**hooks):
    """A plugin whose hooks are these functions."""
    methods = {name: staticmethod(hookimpl(function)) for name, function in hooks.items()}
    return type("Plugin", (), methods)()


class Recording:
    @hookimpl
    def on_report(self, trainer, observation):
        trainer.log.record({key: report.value for key, report in observation.items()})


class Keeping:
    """Keeps the state after every iteration, and restores the one that it is given."""

    def __init__(self, state=None):
        self.state, self.states = state, []

    @hookimpl
    def restore(self, trainer):
        if self.state:
            trainer.load_state_dict(copy.deepcopy(self.state))

    @hookimpl
    def after_iteration(self, trainer):
        self.states.append(copy.deepcopy(trainer.state_dict()))


class Stream:
    """Data without a length, which draws from the global generator as it goes."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        for index in np.random.permutation(self.size):
            yield index + np.random.rand()


def rows(out="result"):
    return [{k: v for k, v in row.items() if k != "elapsed"} for row in treadle.read_log(out)]
